import type { Wait } from '../../wait.ts';
import type { Znode } from '../../zookeeper/index.ts';
import { LIMITS } from '../limits.ts';
import type { StoredQueue } from '../stored-queue.ts';
import { oldestKeyAt } from '../sweeper/keys.ts';
import type { Reading } from './reading.ts';
import type { Cause } from './types.ts';
import { counted, dateOf, earliest } from './words.ts';

/** A sharded quota is met as soon as one shard is full, so these are of the fullest. */
export interface Usage {
  deadLetters: number;
  keys: number;
  oldestKeyAt: number;
  uploads: number;
  /** Only if the uploads are full: when the first of them expires. */
  uploadExpiresAt: number | undefined;
}

export async function readUsage(queue: StoredQueue, wait: Wait): Promise<Usage> {
  const { context, paths, objects } = queue;
  const fullestShard = async (parent: string): Promise<Znode | undefined> => {
    const names = (await context.zookeeper.children(parent, wait)) ?? [];
    const shards = await Promise.all(names.map((name) => context.zookeeper.get(`${parent}/${name}`, wait)));
    return shards.filter((shard) => shard !== undefined).sort((a, b) => b.stat.numChildren - a.stat.numChildren)[0];
  };
  const [dead, keys, uploads] = await Promise.all([
    fullestShard(paths.dead),
    fullestShard(paths.keys),
    objects.count(wait),
  ]);
  const intents = uploads >= LIMITS.uploads ? await objects.expiries(wait) : [];
  return {
    deadLetters: dead?.stat.numChildren ?? 0,
    keys: keys?.stat.numChildren ?? 0,
    oldestKeyAt: keys ? oldestKeyAt(keys) : 0,
    uploads,
    uploadExpiresAt: earliest(intents.map(({ expiresAt }) => expiresAt)),
  };
}

export function fullQuotas(reading: Reading): Cause[] {
  const { name, now, settings, usage, partitions } = reading;
  const causes: Omit<Cause, 'kind'>[] = [];
  if (usage.deadLetters >= LIMITS.deadLettersPerShard) {
    causes.push({
      sentence: 'The dead letters are full, so exhausted messages block their groups.',
      command: `bucketline redrive ${name}`,
    });
  }
  // A producer that meets a full shard clears its expired keys by itself.
  const keyAgeMs = now - usage.oldestKeyAt;
  if (usage.keys >= LIMITS.keysPerShard && keyAgeMs < settings.dedupeWindowMs) {
    causes.push({
      sentence: 'The idempotency keys are full, so enqueues with a key are refused. A shorter window keeps fewer.',
      command: `bucketline update ${name} --dedupe-window-ms ${Math.max(1, Math.floor(keyAgeMs / 2))}`,
    });
  }
  const timers = partitions.flatMap((partition) => partition.timers).find((each) => each.timers >= LIMITS.timers);
  if (timers) causes.push(fullTimers(reading, timers.nextDue));
  // Likewise, one that finds the uploads full clears those that have expired.
  if ((usage.uploadExpiresAt ?? 0) > now) {
    causes.push({
      sentence:
        `${counted(usage.uploads, 'upload was', 'uploads were')} begun and not enqueued, so large bodies and ` +
        'delayed messages are refused. Each may still be wanted: enqueue them, or wait for the first to expire.',
      nextAttemptAt: dateOf(usage.uploadExpiresAt),
    });
  }
  return causes.map((cause) => ({ kind: 'quota', ...cause }));
}

/** Only due messages and retries can leave the timers without being early or lost. */
function fullTimers({ name, now, settings }: Reading, nextDue: number | null): Omit<Cause, 'kind'> {
  const full = 'The timers are full, so delayed messages are refused.';
  if ((nextDue ?? Infinity) <= now) {
    return { sentence: `${full} Some are due, and nothing has moved them.`, command: 'bucketline sweep' };
  }
  const sentence = `${full} There is room again when the next is due. Messages sent in one batch share a timer.`;
  const waiting = { sentence, nextAttemptAt: dateOf(nextDue) };
  if (settings.ordering !== 'none') return waiting;
  return { ...waiting, sentence: `${sentence} Retries among them can go now.`, command: `bucketline retry ${name}` };
}
