import * as z from 'zod';
import { hashOf } from '../../coordination/named-nodes.ts';
import { type ArriveOptions, arriveOptionsSchema, fanInOptionsSchema, nameSchema } from '../../coordination/options.ts';
import { hasCode } from '../../core/errors.ts';
import type { Arrived, FanInStatus, FanInSummary, RefusedArrival } from '../../core/fan-in-types.ts';
import { wakeIfIdle } from '../../lambda/wake.ts';
import type { Line } from '../../library/line.ts';
import { assertSees, type Caller, sees } from '../access.ts';
import { assertSeesFanIn, assertSeesFanIns } from '../fan-in-access.ts';
import { HTTP_LIMITS } from '../limits.ts';
import { nextCursor, pageOfAll, pageQuery, takePage } from '../pages.ts';
import { json } from '../reply.ts';
import { type Call, type Route, route } from '../route.ts';

const params = z.object({ name: nameSchema });

const summarySchema = z.object({
  name: z.string(),
  queue: z.string(),
  group: z.string().optional(),
  parties: z.int(),
  arrived: z.int(),
  failed: z.int(),
  outcome: z.enum(['complete', 'failed', 'timeout']).optional().describe('Set once its message is enqueued.'),
  createdAt: z.date(),
  timesOutAt: z.date(),
});

const arrivalSchema = z.object({
  member: z.string(),
  failed: z.boolean(),
  result: z.unknown().optional(),
  error: z.string().optional(),
});

const statusSchema = summarySchema.extend({
  arrivals: z.array(arrivalSchema),
  missing: z.array(z.string()),
  resultsOmitted: z.literal(true).optional().describe('The results are too large, or the token may not read.'),
});

const arrivedSchema = z.object({
  duplicate: z.boolean().describe('The member had arrived before, and its first arrival stands.'),
  late: z.boolean().describe('The fan-in was full or had timed out, so this arrival does not count.'),
});

/** What members report is data, which only a reader may see. A producer learns who has arrived. */
function statusView(caller: Caller, status: FanInStatus): z.output<typeof statusSchema> {
  if (!caller.admin && !caller.scopes.includes('read')) {
    const arrivals = status.arrivals.map(({ member, failed }) => ({ member, failed }));
    return { ...status, arrivals, resultsOmitted: true };
  }
  if (Buffer.byteLength(JSON.stringify(status.arrivals)) <= HTTP_LIMITS.fanInResultBytes) return status;
  return { ...status, arrivals: status.arrivals.map(({ result: _, ...arrival }) => arrival), resultsOmitted: true };
}

async function arrive(call: Call<{ name: string }>, member: string, options: ArriveOptions): Promise<Arrived> {
  const line = await call.line();
  await assertSeesFanIn(await call.stores(), call.caller, call.params.name);
  const arrived = await line.fanIn(call.params.name).arrive(member, options);
  await wakeIfIdle(call.runtime);
  return arrived;
}

async function* visibleFanIns(line: Line, caller: Caller, after?: string): AsyncIterable<FanInSummary> {
  for await (const fanIn of line.listFanIns({ after })) if (sees(caller, fanIn.queue)) yield fanIn;
}

/** Oldest first. The names are hashed so that a cursor stays short. */
function cursorOf({ refusedAt, name, member }: RefusedArrival): string {
  return `${refusedAt.toISOString()}-${hashOf(JSON.stringify([name, member]))}`;
}

export const fanInRoutes: Route[] = [
  route({
    name: 'createFanIn',
    summary: 'Create a fan-in, which enqueues one message once its parties have arrived',
    method: 'PUT',
    path: '/fan-ins/{name}',
    scope: 'enqueue',
    params,
    body: fanInOptionsSchema,
    status: [201, 200],
    response: statusSchema,
    async handle({ params, body, caller, line, stores }) {
      assertSees(caller, body.queue);
      await assertSeesFanIns(await stores(), caller, [body]);
      // The conflict with another queue's fan-in of this name would describe it.
      await assertSeesFanIn(await stores(), caller, params.name).catch((error: unknown) => {
        if (!hasCode(error, 'NOT_FOUND')) throw error;
      });
      const fanIn = await (await line()).createFanIn(params.name, body);
      return json(fanIn.created ? 201 : 200, statusView(caller, await fanIn.status()));
    },
  }),

  route({
    name: 'arrive',
    summary: "Arrive at a fan-in. A member's first arrival stands",
    method: 'POST',
    path: '/fan-ins/{name}/arrivals/{member}',
    scope: 'enqueue',
    params: params.extend({ member: nameSchema }),
    body: arriveOptionsSchema,
    status: 200,
    response: arrivedSchema,
    handle: (call) => arrive(call, call.params.member, call.body),
  }),

  route({
    name: 'arriveAs',
    summary: 'Arrive under a name that a path cannot carry through API Gateway, such as one with a slash',
    method: 'POST',
    path: '/fan-ins/{name}/arrivals',
    scope: 'enqueue',
    params,
    body: arriveOptionsSchema.unwrap().extend({ member: nameSchema }),
    status: 200,
    response: arrivedSchema,
    handle(call) {
      const { member, ...options } = call.body;
      return arrive(call, member, options);
    },
  }),

  route({
    name: 'getFanIn',
    summary: 'Read who has arrived at a fan-in',
    method: 'GET',
    path: '/fan-ins/{name}',
    scope: ['read', 'enqueue'],
    params,
    status: 200,
    response: statusSchema,
    async handle({ params, caller, line, stores }) {
      await assertSeesFanIn(await stores(), caller, params.name);
      return statusView(caller, await (await line()).fanIn(params.name).status());
    },
  }),

  route({
    name: 'listFanIns',
    summary: 'List fan-ins',
    method: 'GET',
    path: '/fan-ins',
    scope: 'read',
    query: pageQuery,
    status: 200,
    response: z.object({ fanIns: z.array(summarySchema), next: nextCursor }),
    async handle({ query: { after, limit }, caller, line }) {
      const { items, next } = await takePage(visibleFanIns(await line(), caller, after), limit, ({ name }) => name);
      return { fanIns: items, next };
    },
  }),

  route({
    name: 'deleteFanIn',
    summary: 'Delete a fan-in. If it has not enqueued its message, it never will',
    method: 'DELETE',
    path: '/fan-ins/{name}',
    scope: 'admin',
    params,
    status: 204,
    handle: async ({ params, line }) => (await line()).fanIn(params.name).delete(),
  }),

  route({
    name: 'listRefusedArrivals',
    summary: 'List the finished messages that their fan-ins could not count',
    method: 'GET',
    path: '/refused-arrivals',
    scope: 'admin',
    query: pageQuery,
    status: 200,
    response: z.object({
      arrivals: z.array(arrivalSchema.extend({ name: z.string(), reason: z.string(), refusedAt: z.date() })),
      next: nextCursor,
    }),
    async handle({ query, line }) {
      const { items, next } = await pageOfAll(await (await line()).listRefusedArrivals(), query, cursorOf);
      return { arrivals: items, next };
    },
  }),
];
