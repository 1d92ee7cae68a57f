import * as z from 'zod';
import { CAUSE_KINDS } from '../../admin/diagnosis.ts';
import { numeric, queueParams } from '../fields.ts';
import { type Route, route } from '../route.ts';

const subject = z
  .object({
    since: z.date(),
    messageId: z.string(),
    group: z.string(),
    attempts: z.int(),
    lastError: z.string(),
    nextAttemptAt: z.date(),
    holder: z.object({ id: z.string(), host: z.string().optional(), pid: z.int().optional() }),
  })
  .partial();

const cause = subject.extend({
  kind: z.enum(CAUSE_KINDS),
  sentence: z.string(),
  command: z.string().optional().describe('A shell line that mends it.'),
  alternative: z.string().optional().describe('A shell line that gives the message up.'),
});

const events = z.array(z.object({ at: z.date(), kind: z.string(), detail: z.string() })).describe('Newest first.');

const reading = { method: 'GET', scope: 'read', params: queueParams, status: 200 } as const;

export const diagnosisRoutes: Route[] = [
  route({
    ...reading,
    name: 'why',
    summary: 'Learn why a queue is not moving, and what mends it',
    path: '/queues/{queue}/why',
    query: z.strictObject({ hungAfterMs: numeric(z.int().min(0)).optional() }),
    response: z.object({
      queue: z.string(),
      at: z.date(),
      moving: z.boolean(),
      summary: z.string(),
      causes: z.array(cause),
      running: z.array(subject),
      history: events,
    }),
    handle: async ({ params, query, line }) => (await line()).queue(params.queue).why(query),
  }),

  route({
    ...reading,
    name: 'getHistory',
    summary: "List the latest takeovers, timeouts and operators' actions",
    path: '/queues/{queue}/history',
    response: z.object({ events }),
    handle: async ({ params, line }) => ({ events: await (await line()).queue(params.queue).history() }),
  }),

  route({
    ...reading,
    name: 'getTimeline',
    summary: "Read a queue's dated buckets, with the drain's position",
    path: '/queues/{queue}/timeline',
    response: z.object({
      periods: z.array(z.object({ name: z.string(), finished: z.int(), lagging: z.int(), unread: z.int() })),
      position: z.string().optional().describe('The first period that the drain has not got through.'),
    }),
    handle: async ({ params, line }) => (await line()).queue(params.queue).timeline(),
  }),
];
