import type { Context } from '../../context.ts';
import { hasCode, messageOf } from '../../errors.ts';
import { within } from '../../wait.ts';
import { readRecord } from '../../znodes.ts';
import type { QueueRecord } from '../catalog.ts';
import { DATA, queuePaths } from '../layout.ts';
import { firstUnfinished } from '../ledger/ledger.ts';
import { foldLog } from '../log/fold.ts';
import type { Partition } from '../partition.ts';
import { defer, deferrable, retireExhausted } from '../retire.ts';
import { StoredQueue } from '../stored-queue.ts';
import { moveDue } from '../timers/move.ts';
import type { SweepResult } from '../types.ts';
import { markFinished, raiseWatermark, sealIfQuiet } from './buckets.ts';
import { cleanLog } from './clean.ts';
import { expireKeys } from './keys.ts';
import { sweepTombstone } from './tombstone.ts';

const QUEUES_AT_ONCE = 8;

/**
 * One pass over every queue that ZooKeeper knows, adding to `result` as it goes. Each step is safe to repeat, to cut
 * short, and to run twice at once. A queue that fails does not keep the others from their turn.
 */
export async function sweepQueues(context: Context, result: SweepResult, signal?: AbortSignal): Promise<void> {
  const all = (await context.zookeeper.children(DATA, { ...within(context.timeoutMs, signal), fresh: true })) ?? [];
  // From a random one, so that passes which run out of time do not always leave the same queues.
  const start = Math.floor(Math.random() * all.length);
  const ids = [...all.slice(start), ...all.slice(0, start)];
  const errors: unknown[] = [];
  const work = async (): Promise<void> => {
    for (let id = ids.pop(); id !== undefined && !signal?.aborted; id = ids.pop()) {
      await sweepQueue(context, id, result, signal).catch((error: unknown) => {
        if (hasCode(error, 'NOT_FOUND') || signal?.aborted) return;
        context.logger.error({ queueId: id, error: messageOf(error) }, 'A queue could not be swept');
        errors.push(error);
        if (hasCode(error, 'UNAVAILABLE') && errors.length >= QUEUES_AT_ONCE) ids.length = 0;
      });
    }
  };
  await Promise.all(Array.from({ length: QUEUES_AT_ONCE }, work));
  if (errors.length > 0) throw errors[0];
}

async function sweepQueue(context: Context, id: string, result: SweepResult, signal?: AbortSignal): Promise<void> {
  const wait = within(context.timeoutMs, signal);
  const record = await readRecord<QueueRecord>(context.zookeeper, queuePaths(id).record, wait);
  if (record?.value.s3Bucket !== context.payloads.bucket) return;
  const add = (name: keyof SweepResult, count: number): void => {
    result[name] += count;
  };
  if (record.value.deletedAt !== undefined)
    return add('deletedObjects', await sweepTombstone(context, record.value, signal));

  const queue = new StoredQueue(context, record, await context.zookeeper.clock(wait));
  for (const partition of queue.partitions) {
    await finishMoves(partition, signal);
    const { ledger, writtenAt } = await partition.ledger.read(queue.wait(signal));
    for (const log of await partition.logs(queue.wait(signal))) {
      const finished = { offset: firstUnfinished(ledger, log.priority), at: writtenAt };
      await sealIfQuiet(log, finished, signal);
      await markFinished(log, finished, signal);
      add('deletedBuckets', await raiseWatermark(log, signal));
      add('deletedObjects', await cleanLog(log, signal));
      add('foldedBuckets', await foldLog(log, signal));
    }
  }
  add('expiredKeys', await expireKeys(queue, signal));
  add('deletedObjects', await queue.objects.sweep(signal));
}

/** What consumers do as they go, for when they died first or there are none. */
async function finishMoves(partition: Partition, signal?: AbortSignal): Promise<void> {
  const { queue } = partition;
  const { ledger } = await partition.ledger.read(queue.wait(signal));
  const now = await queue.now(queue.wait(signal));
  const exhausted = ledger.lags.filter(({ state, retryAt }) => state === 'exhausted' && retryAt <= now);
  await retireExhausted(partition, exhausted, signal);
  await defer(partition, deferrable(partition, ledger, now), signal);
  for (const log of await partition.logs(queue.wait(signal))) {
    await moveDue(log, signal);
    await log.timers.prune(queue.wait(signal));
  }
}
