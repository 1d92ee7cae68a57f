import * as z from 'zod';
import { hasCode } from '../../core/errors.ts';
import { HTTP_LIMITS } from '../../core/http-limits.ts';
import { messageOptionsSchema } from '../../core/options.ts';
import type { MessageView } from '../../core/types.ts';
import { nextCursor, pageQuery, sortedAfter, takePage } from '../pipeline/fields.ts';
import { type Route, route } from '../pipeline/route.ts';

export const messageSchema = z.object({
  id: z.string(),
  group: z.string().optional(),
  priority: z.int(),
  attributes: z.record(z.string(), z.string()),
  contentType: z.string(),
  size: z.int(),
  enqueuedAt: z.date(),
  bodyBase64: z.string().optional(),
});

const listedSchema = messageSchema.extend({
  attempts: z.int(),
  previewBase64: z.string().optional().describe('The start of a body that is too large for a listing.'),
});

export function viewOf(message: MessageView): z.output<typeof messageSchema> {
  const { id, group, priority, attributes, contentType, size, enqueuedAt } = message;
  return { id, group, priority, attributes, contentType, size, enqueuedAt };
}

async function listedViewOf(message: MessageView & { attempts: number }): Promise<z.output<typeof listedSchema>> {
  const view = { ...viewOf(message), attempts: message.attempts };
  try {
    if (message.size > HTTP_LIMITS.listedBodyBytes) return { ...view, previewBase64: await preview(message) };
    return { ...view, bodyBase64: (await message.bytes()).toString('base64') };
  } catch (error) {
    // A damaged body is a reason to look at a listing, so it must not break one.
    if (hasCode(error, 'CORRUPT_PAYLOAD', 'NOT_FOUND')) return view;
    throw error;
  }
}

async function preview(message: MessageView): Promise<string> {
  let start = Buffer.alloc(0);
  for await (const chunk of await message.stream()) {
    start = Buffer.concat([start, chunk], Math.min(start.length + chunk.length, HTTP_LIMITS.listedBodyBytes));
    if (start.length === HTTP_LIMITS.listedBodyBytes) break;
  }
  return start.toString('base64');
}

/** Blocked messages and dead letters are listed alike. */
function failedListing(
  name: string,
  path: 'blocked' | 'dead-letters',
  summary: string,
  list: 'blocked' | 'deadLetters',
): Route {
  return route(`GET /queues/{queue}/${path}`, {
    name,
    summary,
    scope: 'read',
    query: pageQuery,
    response: z.object({
      messages: z.array(listedSchema.extend({ error: z.string(), failedAt: z.date() })),
      next: nextCursor,
    }),
    async handle({ queue, query: { after, limit } }) {
      const listing = queue[list]({ after });
      const { items, next } = await takePage('items', listing, limit, ({ cursor }) => cursor);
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
  route('GET /queues/{queue}/messages', {
    name: 'peek',
    summary: 'List unfinished messages without taking them',
    scope: 'read',
    query: pageQuery.extend({ group: messageOptionsSchema.shape.group }),
    response: z.object({
      messages: z.array(listedSchema.extend({ state: z.enum(['waiting', 'in-flight', 'retrying', 'blocked']) })),
      next: nextCursor,
    }),
    async handle({ queue, query }) {
      const listing = queue.peek({ ...query, limit: query.limit + 1 });
      const { items, next } = await takePage('items', listing, query.limit, ({ cursor }) => cursor);
      const views = items.map(async (item) => ({ ...(await listedViewOf(item)), state: item.state }));
      return { messages: await Promise.all(views), next };
    },
  }),

  failedListing('listBlocked', 'blocked', 'List the exhausted messages that block their groups', 'blocked'),
  failedListing('listDeadLetters', 'dead-letters', 'List dead letters', 'deadLetters'),

  route('GET /queues/{queue}/workers', {
    name: 'listWorkers',
    summary: 'List the workers that hold a session',
    scope: 'read',
    query: pageQuery,
    response: z.object({
      workers: z.array(z.object({ id: z.string(), host: z.string(), pid: z.int(), since: z.date() })),
      next: nextCursor,
    }),
    async handle({ queue, query }) {
      const workers = (await queue.workers()).map(({ id, host, pid, since }) => ({ id, host, pid, since }));
      const idOf = ({ id }: { id: string }): string => id;
      return takePage('workers', sortedAfter(workers, query.after, idOf), query.limit, idOf);
    },
  }),
];
