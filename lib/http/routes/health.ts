import * as z from 'zod';
import { contextOf } from '../../line.ts';
import { probeStores } from '../probes.ts';
import { HttpError } from '../problems.ts';
import { type Route, route } from '../route.ts';

export const healthRoute: Route = route({
  name: 'getHealth',
  summary: 'Check that ZooKeeper and S3 answer',
  method: 'GET',
  path: '/healthz',
  scope: 'public',
  status: 200,
  response: z.object({ status: z.literal('ok') }),
  async handle({ runtime, line }) {
    const failed = (await probeStores(contextOf(await line()))).filter(({ error }) => error !== undefined);
    for (const { store, error } of failed) runtime.logger.warn({ store, error }, 'A health probe failed');
    const stores = failed.map(({ store }) => store).join(' and ');
    if (stores) throw new HttpError(503, 'UNAVAILABLE', `${stores} cannot be used.`);
    return { status: 'ok' as const };
  },
});
