import * as z from 'zod';
import { messageOptionsSchema } from '../../core/options.ts';
import { queueParams } from '../fields.ts';
import { nextCursor, pageOfAll, pageQuery, takePage } from '../pages.ts';
import { type Route, route } from '../route.ts';
import { listedSchema, listedViewOf } from '../views.ts';

/** Blocked messages and dead letters are listed alike. */
function failedListing(name: string, path: string, summary: string, list: 'blocked' | 'deadLetters'): Route {
  return route({
    name,
    summary,
    method: 'GET',
    path: `/queues/{queue}/${path}`,
    scope: 'read',
    params: queueParams,
    query: pageQuery,
    status: 200,
    response: z.object({
      messages: z.array(listedSchema.extend({ error: z.string(), failedAt: z.date() })),
      next: nextCursor,
    }),
    async handle({ params, query: { after, limit }, line }) {
      const listing = (await line()).queue(params.queue)[list]({ after });
      const { items, next } = await takePage(listing, limit, ({ cursor }) => cursor);
      const views = items.map(async (item) => ({
        ...(await listedViewOf(item)),
        error: item.error,
        failedAt: item.failedAt,
      }));
      return { messages: await Promise.all(views), next };
    },
  });
}

export const listingRoutes: Route[] = [
  route({
    name: 'peek',
    summary: 'List unfinished messages without taking them',
    method: 'GET',
    path: '/queues/{queue}/messages',
    scope: 'read',
    params: queueParams,
    query: pageQuery.extend({ group: messageOptionsSchema.shape.group }),
    status: 200,
    response: z.object({
      messages: z.array(listedSchema.extend({ state: z.enum(['waiting', 'in-flight', 'retrying', 'blocked']) })),
      next: nextCursor,
    }),
    async handle({ params, query, line }) {
      const listing = (await line()).queue(params.queue).peek({ ...query, limit: query.limit + 1 });
      const { items, next } = await takePage(listing, query.limit, ({ cursor }) => cursor);
      const views = items.map(async (item) => ({ ...(await listedViewOf(item)), state: item.state }));
      return { messages: await Promise.all(views), next };
    },
  }),

  failedListing('listBlocked', 'blocked', 'List the exhausted messages that block their groups', 'blocked'),
  failedListing('listDeadLetters', 'dead-letters', 'List dead letters', 'deadLetters'),

  route({
    name: 'listWorkers',
    summary: 'List the workers that hold a session',
    method: 'GET',
    path: '/queues/{queue}/workers',
    scope: 'read',
    params: queueParams,
    query: pageQuery,
    status: 200,
    response: z.object({
      workers: z.array(z.object({ id: z.string(), host: z.string(), pid: z.int(), since: z.date() })),
      next: nextCursor,
    }),
    async handle({ params, query, line }) {
      const all = await (await line()).queue(params.queue).workers();
      const { items, next } = await pageOfAll(all, query, ({ id }) => id);
      return { workers: items.map(({ id, host, pid, since }) => ({ id, host, pid, since })), next };
    },
  }),
];
