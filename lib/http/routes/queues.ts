import * as z from 'zod';
import { CAUSE_KINDS, type Diagnosis, LIMIT_NAMES } from '../../admin/diagnosis.ts';
import { gauges, stats, survey } from '../../admin/stats.ts';
import { why } from '../../admin/why/index.ts';
import { probeS3 } from '../../admin/why/read.ts';
import { within } from '../../core/deadline.ts';
import { sourceSchema, targetSchema } from '../../core/endpoints.ts';
import { hasCode, messageOf } from '../../core/errors.ts';
import { pauseOptionsSchema, whyOptionsSchema } from '../../core/options.ts';
import { rateSchema, settingsSchema } from '../../core/settings.ts';
import type { QueueInfo, Stats } from '../../core/types.ts';
import type { Connection } from '../../library/connect.ts';
import type { Line } from '../../library/line.ts';
import type { Queue } from '../../library/queue.ts';
import { QUEUES } from '../../storage/layout.ts';
import { actionsSchema, causeActions, queueActions } from '../actions.ts';
import type { Caller } from '../pipeline/access.ts';
import { nextCursor, numeric, pageQuery, takePage } from '../pipeline/fields.ts';
import { json } from '../pipeline/reply.ts';
import { type Route, route } from '../pipeline/route.ts';

const shownSettings = settingsSchema
  .unwrap()
  .required()
  .extend({
    handlerTimeoutMs: z.int().optional(),
    maxConcurrency: z.int().optional(),
    rateLimit: rateSchema.unwrap().optional(),
    groupConcurrency: z.int().optional(),
    groupRateLimit: rateSchema.unwrap().optional(),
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
    pausedGroups: z.array(z.string()).optional(),
    workers: z.int(),
    buckets: z.int(),
  }),
  actions: actionsSchema,
});

const verdictSchema = z.object({
  moving: z.boolean().optional().describe('Left out if `why` failed. `summary` is then its error.'),
  summary: z.string(),
  kinds: z.array(z.enum(CAUSE_KINDS)),
});

const subjectSchema = z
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

const causeSchema = subjectSchema.extend({
  kind: z.enum(CAUSE_KINDS),
  limit: z.enum(LIMIT_NAMES).optional().describe('What the messages wait for, if the kind is `limit`.'),
  sentence: z.string(),
  command: z.string().optional().describe('A shell line that mends it.'),
  alternative: z.string().optional().describe('A shell line that gives the message up.'),
  remedies: z
    .array(z.object({ call: z.string(), id: z.string().optional(), group: z.string().optional() }))
    .optional()
    .describe('The same two as calls on the queue.'),
  actions: actionsSchema,
});

const eventsSchema = z
  .array(z.object({ at: z.date(), kind: z.string(), detail: z.string() }))
  .describe('Newest first.');

type QueueView = z.output<typeof queueSchema>;
type Verdict = z.output<typeof verdictSchema>;

/** Only the admin sees a target's headers, because they hold its credentials. */
function viewOf({ name, createdAt, settings }: QueueInfo, stats: Stats, caller: Caller): QueueView {
  const target = settings.target && !caller.admin ? { ...settings.target, headers: undefined } : settings.target;
  return { name, createdAt, settings: { ...settings, target }, stats, actions: queueActions(caller, name, stats) };
}

async function queueView(queue: Queue, caller: Caller): Promise<QueueView> {
  return viewOf(await queue.info(), await queue.stats(), caller);
}

/** The queues of a page share one catch-up with ZooKeeper and one probe of S3, and each is surveyed once. */
async function pageViews(
  { stores, queues }: Pick<Connection, 'stores' | 'queues'>,
  caller: Caller,
  infos: QueueInfo[],
  withWhy: boolean | undefined,
): Promise<(QueueView & { why?: Verdict })[]> {
  await stores.zookeeper.stat(QUEUES, { ...within(stores.timeoutMs), fresh: true });
  const { hungAfterMs } = whyOptionsSchema.parse({});
  let probing: ReturnType<typeof probeS3> | undefined;
  const probe: typeof probeS3 = (queue) => (probing ??= probeS3(queue));
  const views = infos.map((info) =>
    queues.use(info.name, async (parts) => {
      const { queue, partitions, deadLetters } = parts;
      const deadline = queue.deadline();
      await queue.reload(deadline);
      const surveying = survey(partitions, deadline);
      const [figures, verdict] = await Promise.all([
        stats(queue, surveying, deadLetters, deadline),
        withWhy ? verdictOf(why(parts, hungAfterMs, surveying, probe)) : undefined,
      ]);
      return { ...viewOf(info, figures, caller), why: verdict };
    }),
  );
  return (await Promise.all(views.map((view) => view.catch(unlessMissing)))).filter((view) => view !== undefined);
}

/** A queue that cannot be diagnosed must not hide the others of its list. */
function verdictOf(diagnosing: Promise<Diagnosis>): Promise<Verdict> {
  return diagnosing.then(
    ({ moving, summary, causes }) => ({ moving, summary, kinds: [...new Set(causes.map(({ kind }) => kind))] }),
    (error: unknown) => ({ summary: messageOf(error), kinds: [] }),
  );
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
  route('GET /queues', {
    name: 'listQueues',
    summary: 'List queues, by name',
    scope: 'read',
    query: pageQuery.extend({ why: z.stringbool().optional().describe('Add what `why` says of each.') }),
    response: z.object({ queues: z.array(queueSchema.extend({ why: verdictSchema.optional() })), next: nextCursor }),
    async handle({ query, caller, line, stores, queues }) {
      const { infos, next } = await takePage(
        'infos',
        visibleQueues(line, caller, query.after),
        query.limit,
        ({ name }) => name,
      );
      return { queues: await pageViews({ stores, queues }, caller, infos, query.why), next };
    },
  }),

  route('GET /queues/{queue}', {
    name: 'getQueue',
    summary: "Read a queue's settings and figures",
    scope: 'read',
    response: queueSchema,
    handle: ({ queue, caller }) => queueView(queue, caller),
  }),

  route('PUT /queues/{queue}', {
    name: 'createQueue',
    summary: 'Create a queue. Repeating it with the same settings is harmless',
    scope: 'admin',
    body: settingsSchema,
    statuses: [201, 200],
    response: queueSchema,
    wakesDrain: false,
    async handle({ params, body, caller, line }) {
      const queue = await line.createQueue(params.queue, body);
      return json(queue.created ? 201 : 200, await queueView(queue, caller));
    },
  }),

  route('PATCH /queues/{queue}', {
    name: 'updateQueue',
    summary: 'Change some settings. `null` removes an optional one',
    scope: 'admin',
    body: settingsSchema,
    response: queueSchema,
    async handle({ queue, body, caller }) {
      await queue.update(body);
      return queueView(queue, caller);
    },
  }),

  route('DELETE /queues/{queue}', {
    name: 'deleteQueue',
    summary: 'Delete a queue and its messages',
    scope: 'admin',
    wakesDrain: false,
    handle: ({ params, line }) => line.deleteQueue(params.queue),
  }),

  route('POST /queues/{queue}/pause', {
    name: 'pause',
    summary: 'Stop handing out messages, or those of one group',
    scope: 'admin',
    body: pauseOptionsSchema,
    handle: ({ queue, body }) => queue.pause(body),
  }),

  route('POST /queues/{queue}/resume', {
    name: 'resume',
    summary: 'Hand out messages again, or those of one group',
    scope: 'admin',
    body: pauseOptionsSchema,
    handle: ({ queue, body }) => queue.resume(body),
  }),

  route('GET /queues/{queue}/why', {
    name: 'why',
    summary: 'Learn why a queue is not moving, and what mends it',
    scope: 'read',
    query: z.strictObject({ hungAfterMs: numeric(z.int().min(0)).optional() }),
    response: z.object({
      queue: z.string(),
      at: z.date(),
      moving: z.boolean(),
      summary: z.string(),
      causes: z.array(causeSchema),
      running: z.array(subjectSchema),
      history: eventsSchema,
    }),
    async handle({ queue, query, caller }) {
      const diagnosis = await queue.why(query);
      const causes = diagnosis.causes.map((cause) => ({ ...cause, actions: causeActions(caller, queue.name, cause) }));
      return { ...diagnosis, causes };
    },
  }),

  route('GET /queues/{queue}/totals', {
    name: 'getTotals',
    summary: "Read a queue's counters, which are those of the metrics",
    scope: 'read',
    response: z.object({ enqueued: z.int(), finished: z.int(), failedAttempts: z.int() }),
    async handle({ queues, params }) {
      const { enqueued, finished, failedAttempts } = await gauges(await queues.current(params.queue));
      return { enqueued, finished, failedAttempts };
    },
  }),

  route('GET /queues/{queue}/history', {
    name: 'getHistory',
    summary: "List the latest takeovers, timeouts and operators' actions",
    scope: 'read',
    response: z.object({ events: eventsSchema }),
    handle: async ({ queue }) => ({ events: await queue.history() }),
  }),

  route('GET /queues/{queue}/timeline', {
    name: 'getTimeline',
    summary: "Read a queue's dated buckets, with the drain's position",
    scope: 'read',
    response: z.object({
      periods: z.array(z.object({ name: z.string(), finished: z.int(), lagging: z.int(), unread: z.int() })),
      position: z.string().optional().describe('The first period that the drain has not got through.'),
    }),
    handle: ({ queue }) => queue.timeline(),
  }),
];
