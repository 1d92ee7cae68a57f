import { BucketlineError, hasCode, messageOf } from '../../errors.ts';
import { PermanentError, RetryAfter } from '../../handler-errors.ts';
import type { Claim, Part } from '../ledger/claims.ts';
import type { Outcome } from '../ledger/settle.ts';
import type { StoredMessage } from '../log/segment.ts';
import type { Message } from '../types.ts';
import type { Ending } from './job.ts';

// From what a handler did to what the ledger is told.

export interface Item {
  stored: StoredMessage;
  message: Message;
  /** Without one, the message is handed back. */
  ending?: Ending;
  /** Why its body could not be read, if it could not. */
  fault?: Error;
}

export function isOutage(error: unknown): boolean {
  return hasCode(error, 'UNAVAILABLE', 'UNAUTHORIZED');
}

function isDamaged({ fault }: Item): boolean {
  return hasCode(fault, 'CORRUPT_PAYLOAD');
}

/** What follows a damaged message in its group has to wait for it. */
export function runnableOf(parts: Item[][]): Item[] {
  const runnable = parts.map((items) => (items.some(isDamaged) ? items.slice(0, items.findIndex(isDamaged)) : items));
  // Most claims have one part, and `flat` is slow.
  return runnable.length === 1 ? (runnable[0] as Item[]) : runnable.flat();
}

/** A failure does not count if S3 was down, or if what failed the batch was another message's damaged body. */
export function fairEnding(item: Item, ending: Ending, faults: Error[]): Ending | undefined {
  if ('result' in ending) return ending;
  if (isDamaged(item)) return { error: item.fault };
  return faults.some((fault) => isOutage(fault) || fault === ending.error) ? undefined : ending;
}

/** A group finishes in order, so nothing counts after its first message that did not. */
export function finishedOf(items: Item[]): Item[] {
  const unfinished = items.findIndex(({ ending }) => !ending || 'error' in ending);
  return unfinished === -1 ? items : items.slice(0, unfinished);
}

/** `items` is empty if the part could not be fetched. */
export function outcomeOf({ owner, token }: Claim, { group, priority, offsets }: Part, items: Item[]): Outcome {
  const finished = finishedOf(items).length;
  const next = offsets[finished] ?? (offsets.at(-1) ?? 0) + 1;
  const outcome: Outcome = { group, priority, owner, token, finished, next };
  const head = items[finished];
  if (!head?.ending || !('error' in head.ending)) return outcome;
  const { error } = head.ending;
  outcome.failure = {
    id: head.message.id,
    error: error instanceof BucketlineError ? `${error.code}: ${error.message}` : messageOf(error),
    permanent: isDamaged(head) || error instanceof PermanentError,
    retryAfterMs: error instanceof RetryAfter ? error.delayMs : undefined,
    earlierAttempts: head.stored.header.attempts,
  };
  return outcome;
}
