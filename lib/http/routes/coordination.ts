import * as z from 'zod';
import { nameSchema } from '../../coordination/options.ts';
import type { Line } from '../../library/line.ts';
import { forbidden } from '../access.ts';
import { nextCursor, pageQuery, takePage } from '../pages.ts';
import { type Call, type Route, route } from '../route.ts';

/** A barrier's status can name a thousand members several times over, and a page must fit in a response. */
const BARRIERS_PER_PAGE = 10;

const params = z.object({ name: nameSchema });
const names = z.array(z.string());
const totals = z.record(z.string(), z.number());
const lockCaller = z.object({ host: z.string(), pid: z.int(), since: z.date() });

const barrier = z.object({
  name: z.string(),
  parties: z.int().optional().describe('Left out if the barrier is not in use.'),
  waiting: z.int(),
  inside: z.int(),
  rounds: z.array(
    z.object({
      number: z.int(),
      state: z.enum(['gathering', 'open', 'finished', 'broken', 'reset']),
      since: z.date(),
      members: names,
      awaited: names.describe('Who has yet to arrive, if the parties are names, or to leave.'),
      lost: names,
    }),
  ),
  totals,
});

const lock = z.object({
  name: z.string(),
  holder: lockCaller.extend({ fencingToken: z.int() }).optional(),
  waiters: z.array(lockCaller),
  totals,
});

/** Barriers and locks belong to no queue, so a token for some queues sees none. */
function lineOf({ caller, line }: Call): Promise<Line> {
  if (caller.queues) throw forbidden('Barriers and locks need a token that is good for every queue.');
  return line();
}

export const coordinationRoutes: Route[] = [
  route({
    name: 'listBarriers',
    summary: `List barriers, at most ${BARRIERS_PER_PAGE} a page`,
    method: 'GET',
    path: '/barriers',
    scope: 'read',
    query: pageQuery,
    status: 200,
    response: z.object({ barriers: z.array(barrier), next: nextCursor }),
    async handle(call) {
      const { after, limit } = call.query;
      const listing = (await lineOf(call)).listBarriers({ after });
      const { items, next } = await takePage(listing, Math.min(limit, BARRIERS_PER_PAGE), ({ name }) => name);
      return { barriers: items, next };
    },
  }),

  route({
    name: 'getBarrier',
    summary: 'See who is at a barrier, and who is missing',
    method: 'GET',
    path: '/barriers/{name}',
    scope: 'read',
    params,
    status: 200,
    response: barrier,
    handle: async (call) => (await lineOf(call)).barrier(call.params.name).status(),
  }),

  route({
    name: 'resetBarrier',
    summary: 'Break every round of a barrier that has a member',
    method: 'POST',
    path: '/barriers/{name}/reset',
    scope: 'admin',
    params,
    status: 200,
    response: z.object({ rounds: z.int().describe('How many it broke.') }),
    handle: async ({ params, line }) => ({ rounds: await (await line()).barrier(params.name).reset() }),
  }),

  route({
    name: 'listLocks',
    summary: 'List locks',
    method: 'GET',
    path: '/locks',
    scope: 'read',
    query: pageQuery,
    status: 200,
    response: z.object({ locks: z.array(lock), next: nextCursor }),
    async handle(call) {
      const { after, limit } = call.query;
      const { items, next } = await takePage((await lineOf(call)).listLocks({ after }), limit, ({ name }) => name);
      return { locks: items, next };
    },
  }),

  route({
    name: 'getLock',
    summary: 'See who holds a lock, and who waits for it',
    method: 'GET',
    path: '/locks/{name}',
    scope: 'read',
    params,
    status: 200,
    response: lock,
    handle: async (call) => (await lineOf(call)).lock(call.params.name).status(),
  }),

  route({
    name: 'resetLock',
    summary: 'Take a lock from its holder',
    method: 'POST',
    path: '/locks/{name}/reset',
    scope: 'admin',
    params,
    status: 200,
    response: z.object({ evicted: z.boolean().describe('Whether it had a holder.') }),
    handle: async ({ params, line }) => ({ evicted: await (await line()).lock(params.name).reset() }),
  }),
];
