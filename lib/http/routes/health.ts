import * as z from 'zod';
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
  async handle({ runtime, stores }) {
    const failed = (await probeStores(await stores())).filter(({ error }) => error !== undefined);
    for (const { store, error } of failed) runtime.logger.warn({ store, error }, 'A health probe failed');
    const names = failed.map(({ store }) => store).join(' and ');
    if (names) throw new HttpError(503, 'UNAVAILABLE', `${names} cannot be used.`);
    return { status: 'ok' as const };
  },
});
