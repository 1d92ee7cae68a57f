import { randomInt } from 'node:crypto';
import { Readable } from 'node:stream';
import type { Context } from '../../context.ts';
import { BucketlineError, hasCode } from '../../errors.ts';
import { quote } from '../../input.ts';
import type { Refused } from '../../receipts.ts';
import type { Wait } from '../../wait.ts';
import type { Op } from '../../zookeeper/index.ts';
import { BatchError, inBatch } from '../errors.ts';
import { partitionOf } from '../layout.ts';
import { LIMITS } from '../limits.ts';
import type { Log } from '../log/log.ts';
import type { MessageOptions } from '../options.ts';
import type { Partition } from '../partition.ts';
import { QueueName } from '../queue-name.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { BatchOutcome, Body, Enqueued } from '../types.ts';
import { commitSegment } from './commit.ts';
import { contentOf } from './content.ts';
import { type Draft, draftOf } from './draft.ts';
import { type Chain, Outbox } from './outbox.ts';

const outboxes = new WeakMap<object, Outbox>();
let nextPartition = randomInt(LIMITS.partitions);

export async function enqueue(name: QueueName, draft: Draft): Promise<Enqueued> {
  holdErrors(draft);
  return name.use(async (queue) => {
    const refusal = refusalOf(queue, draft);
    if (refusal) return refuse(queue, refusal);
    const outcome = await send(queue, draft, undefined);
    if ('error' in outcome) throw outcome.error;
    return outcome;
  });
}

export async function enqueueBatch(name: QueueName, messages: unknown): Promise<Enqueued[]> {
  if (!Array.isArray(messages))
    throw new BucketlineError('INVALID_INPUT', 'A batch is an array of { body, ...options }.');
  const drafts = Array.from(messages, (message: unknown, index) => {
    try {
      if (typeof message !== 'object' || message === null)
        throw new BucketlineError('INVALID_INPUT', 'It is not an object.');
      const { body, ...options } = message as { body: unknown };
      return draftOf(body, options);
    } catch (error) {
      throw inBatch(error as BucketlineError, index);
    }
  });
  drafts.forEach(holdErrors);

  return name.use(async (queue) => {
    for (const [index, draft] of drafts.entries()) {
      const refusal = refusalOf(queue, draft);
      if (refusal) return refuse(queue, inBatch(refusal, index));
    }
    const chains = new Map<string | number, Chain>();
    const outcomes = await Promise.all(
      drafts.map((draft, index) => {
        const { ordering } = queue.settings;
        const group = ordering === 'none' ? index : ordering === 'group' ? (draft.group ?? '') : '';
        const chain = chains.get(group) ?? {};
        chains.set(group, chain);
        return send(queue, draft, chain);
      }),
    );
    const errors = outcomes.filter((outcome) => 'error' in outcome).map(({ error }) => error);
    const cause = errors.find(({ code }) => code === 'OUTCOME_UNKNOWN') ?? errors[0];
    if (cause) throw new BatchError(outcomes, cause);
    return outcomes as Enqueued[];
  });
}

/** Enqueues a message in one transaction with other ops, so that either all happen or none does. */
export function enqueueWith(
  context: Context,
  queueName: string,
  body: Body,
  options: MessageOptions,
  ops: Op[],
  wait: Wait,
): Promise<Enqueued | Refused> {
  const draft = draftOf(body, options);
  return new QueueName(context, queueName).use(async (queue) => {
    const refusal = refusalOf(queue, draft);
    if (refusal) return refuse(queue, refusal);
    const content = await contentOf(queue, draft);
    const result = await commitSegment(logFor(queue, draft), isDelayed(queue, draft), [{ draft, content }], ops, wait);
    const outcome = Array.isArray(result) ? (result[0] as BatchOutcome) : result;
    if ('error' in outcome) throw outcome.error;
    return outcome;
  });
}

function send(queue: StoredQueue, draft: Draft, chain: Chain | undefined): Promise<BatchOutcome> {
  const log = logFor(queue, draft);
  const delayed = isDelayed(queue, draft);
  const destination = delayed ? log.timers : log;
  const outbox = outboxes.get(destination) ?? new Outbox(log, delayed);
  outboxes.set(destination, outbox);
  return new Promise((settle) => outbox.add({ draft, chain, settle }));
}

function logFor({ settings, partitions }: StoredQueue, { group, priority }: Draft): Log {
  const byGroup = settings.ordering === 'group' && group !== undefined;
  const index = byGroup ? partitionOf(group, partitions.length) : nextPartition++ % partitions.length;
  return (partitions[index] as Partition).log(priority);
}

function isDelayed({ clock }: StoredQueue, { delayMs = 0, deliverAt }: Draft): boolean {
  return deliverAt ? deliverAt.getTime() > clock.earliest() : delayMs > 0;
}

/** What only the queue can tell is wrong with a message. */
function refusalOf({ settings, name, clock }: StoredQueue, { group, deliverAt }: Draft): BucketlineError | undefined {
  if (settings.ordering === 'group' && group === undefined) {
    return new BucketlineError(
      'INVALID_INPUT',
      `Queue ${quote(name)} is ordered by group, so a message needs a "group".`,
    );
  }
  if (deliverAt && deliverAt.getTime() > clock.latest() + LIMITS.delayMs) {
    return new BucketlineError('INVALID_INPUT', '"deliverAt" may be at most 366 days ahead.');
  }
  return undefined;
}

/** The name may belong to a queue of another kind by now, in which case the reload has the call run again. */
async function refuse(queue: StoredQueue, refusal: BucketlineError): Promise<never> {
  await queue.reload(queue.wait()).catch((error: unknown) => {
    if (hasCode(error, 'NOT_FOUND')) throw error;
  });
  throw refusal;
}

/** A stream that fails before it is read would end the process. Reading it throws the same error. */
function holdErrors({ source }: Draft): void {
  if (source instanceof Readable) source.on('error', () => {});
}
