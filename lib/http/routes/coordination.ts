import * as z from 'zod';
import type { Line } from '../../library/line.ts';
import { type Caller, forbidden } from '../pipeline/access.ts';
import { nextCursor, pageQuery, takePage } from '../pipeline/fields.ts';
import { type Route, route } from '../pipeline/route.ts';

/** A barrier's status can name a thousand members several times over, and a page must fit in a response. */
const BARRIERS_PER_PAGE = 10;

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
function lineOf({ caller, line }: { caller: Caller; line: Line }): Line {
  if (caller.queues) throw forbidden('Barriers and locks need a token that is good for every queue.');
  return line;
}

export const coordinationRoutes: Route[] = [
  route('GET /barriers', {
    name: 'listBarriers',
    summary: `List barriers, at most ${BARRIERS_PER_PAGE} a page`,
    scope: 'read',
    query: pageQuery,
    response: z.object({ barriers: z.array(barrier), next: nextCursor }),
    handle(call) {
      const { after, limit } = call.query;
      const listing = lineOf(call).listBarriers({ after });
      return takePage('barriers', listing, Math.min(limit, BARRIERS_PER_PAGE), ({ name }) => name);
    },
  }),

  route('GET /barriers/{name}', {
    name: 'getBarrier',
    summary: 'See who is at a barrier, and who is missing',
    scope: 'read',
    response: barrier,
    handle: (call) => lineOf(call).barrier(call.params.name).status(),
  }),

  route('POST /barriers/{name}/reset', {
    name: 'resetBarrier',
    summary: 'Break every round of a barrier that has a member',
    scope: 'admin',
    response: z.object({ rounds: z.int().describe('How many it broke.') }),
    handle: async ({ params, line }) => ({ rounds: await line.barrier(params.name).reset() }),
  }),

  route('GET /locks', {
    name: 'listLocks',
    summary: 'List locks',
    scope: 'read',
    query: pageQuery,
    response: z.object({ locks: z.array(lock), next: nextCursor }),
    handle(call) {
      const { after, limit } = call.query;
      return takePage('locks', lineOf(call).listLocks({ after }), limit, ({ name }) => name);
    },
  }),

  route('GET /locks/{name}', {
    name: 'getLock',
    summary: 'See who holds a lock, and who waits for it',
    scope: 'read',
    response: lock,
    handle: (call) => lineOf(call).lock(call.params.name).status(),
  }),

  route('POST /locks/{name}/reset', {
    name: 'resetLock',
    summary: 'Take a lock from its holder',
    scope: 'admin',
    response: z.object({ evicted: z.boolean().describe('Whether it had a holder.') }),
    handle: async ({ params, line }) => ({ evicted: await line.lock(params.name).reset() }),
  }),
];
