import * as z from 'zod';
import { sourceSchema, targetSchema } from '../../core/endpoints.ts';
import { hasCode } from '../../core/errors.ts';
import { type Settings, settingsSchema } from '../../core/settings.ts';
import type { QueueInfo } from '../../core/types.ts';
import { wakeIfIdle } from '../../lambda/wake.ts';
import type { Line } from '../../library/line.ts';
import type { Caller } from '../access.ts';
import { queueParams } from '../fields.ts';
import { nextCursor, pageQuery, takePage } from '../pages.ts';
import { json } from '../reply.ts';
import { type Route, route } from '../route.ts';

const shownSettings = settingsSchema
  .unwrap()
  .required()
  .extend({
    handlerTimeoutMs: z.int().optional(),
    target: targetSchema
      .unwrap()
      .extend({ headers: z.record(z.string(), z.string()).optional().describe('Only the admin sees them.') })
      .optional(),
    source: sourceSchema.optional(),
  });

const queueSchema = z.object({
  name: z.string(),
  createdAt: z.date(),
  settings: shownSettings,
  stats: z.object({
    waiting: z.int(),
    inFlight: z.int(),
    delayed: z.int(),
    dead: z.int(),
    blockedGroups: z.int(),
    oldestAgeMs: z.number(),
    paused: z.boolean(),
    workers: z.int(),
    buckets: z.int(),
  }),
});

/** A target's headers hold its credentials. */
function settingsFor(caller: Caller, settings: Settings): z.output<typeof shownSettings> {
  if (caller.admin || !settings.target) return settings;
  const { headers: _, ...target } = settings.target;
  return { ...settings, target };
}

async function queueView(line: Line, caller: Caller, name: string): Promise<z.output<typeof queueSchema>> {
  return withStats(line, caller, await line.queue(name).info());
}

async function withStats(line: Line, caller: Caller, info: QueueInfo): Promise<z.output<typeof queueSchema>> {
  const { name, createdAt, settings } = info;
  return { name, createdAt, settings: settingsFor(caller, settings), stats: await line.queue(name).stats() };
}

/** The queues that exist and that the caller may see, by name. */
async function* visibleQueues(line: Line, caller: Caller, after?: string): AsyncIterable<QueueInfo> {
  if (!caller.queues) return yield* line.listQueues({ after });
  const names = caller.queues.filter((name) => name > (after ?? ''));
  const infos = await Promise.all(names.map((name) => line.queue(name).info().catch(unlessMissing)));
  yield* infos.filter((info) => info !== undefined);
}

function unlessMissing(error: unknown): undefined {
  if (!hasCode(error, 'NOT_FOUND')) throw error;
}

export const queueRoutes: Route[] = [
  route({
    name: 'listQueues',
    summary: 'List queues, by name',
    method: 'GET',
    path: '/queues',
    scope: 'read',
    query: pageQuery,
    status: 200,
    response: z.object({ queues: z.array(queueSchema), next: nextCursor }),
    async handle({ query, caller, line }) {
      const open = await line();
      const { items, next } = await takePage(visibleQueues(open, caller, query.after), query.limit, ({ name }) => name);
      const queues = await Promise.all(items.map((info) => withStats(open, caller, info).catch(unlessMissing)));
      return { queues: queues.filter((queue) => queue !== undefined), next };
    },
  }),

  route({
    name: 'getQueue',
    summary: "Read a queue's settings and figures",
    method: 'GET',
    path: '/queues/{queue}',
    scope: 'read',
    params: queueParams,
    status: 200,
    response: queueSchema,
    handle: async ({ params, caller, line }) => queueView(await line(), caller, params.queue),
  }),

  route({
    name: 'createQueue',
    summary: 'Create a queue. Repeating it with the same settings is harmless',
    method: 'PUT',
    path: '/queues/{queue}',
    scope: 'admin',
    params: queueParams,
    body: settingsSchema,
    status: [201, 200],
    response: queueSchema,
    async handle({ params, body, caller, line }) {
      const { created } = await (await line()).createQueue(params.queue, body);
      return json(created ? 201 : 200, await queueView(await line(), caller, params.queue));
    },
  }),

  route({
    name: 'updateQueue',
    summary: 'Change some settings. `null` removes an optional one',
    method: 'PATCH',
    path: '/queues/{queue}',
    scope: 'admin',
    params: queueParams,
    body: settingsSchema,
    status: 200,
    response: queueSchema,
    async handle({ params, body, caller, runtime, line }) {
      await (await line()).queue(params.queue).update(body);
      await wakeIfIdle(runtime, params.queue);
      return queueView(await line(), caller, params.queue);
    },
  }),

  route({
    name: 'deleteQueue',
    summary: 'Delete a queue and its messages',
    method: 'DELETE',
    path: '/queues/{queue}',
    scope: 'admin',
    params: queueParams,
    status: 204,
    handle: async ({ params, line }) => (await line()).deleteQueue(params.queue),
  }),
];
