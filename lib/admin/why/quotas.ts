import { LIMITS } from '../../core/limits.ts';
import type { Cause } from '../diagnosis.ts';
import { counted, dateOf } from '../wording.ts';
import type { QueueState } from './read.ts';

export function fullQuotas(queueState: QueueState): Cause[] {
  const { name, now, settings, usage, partitions } = queueState;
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
  if (timers) causes.push(fullTimers(queueState, timers.nextDue));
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
function fullTimers({ name, now, settings }: QueueState, nextDue: number | null): Omit<Cause, 'kind'> {
  const full = 'The timers are full, so delayed messages are refused.';
  if ((nextDue ?? Infinity) <= now) {
    return { sentence: `${full} Some are due, and nothing has moved them.`, command: 'bucketline sweep' };
  }
  const sentence = `${full} There is room again when the next is due. Messages sent in one batch share a timer.`;
  const waiting = { sentence, nextAttemptAt: dateOf(nextDue) };
  if (settings.ordering !== 'none') return waiting;
  return { ...waiting, sentence: `${sentence} Retries among them can go now.`, command: `bucketline retry ${name}` };
}
