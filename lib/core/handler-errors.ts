import { BucketlineError } from './errors.ts';
import { LIMITS } from './limits.ts';

// What handlers throw. The edge client shares this file, so it imports no schema and nothing of Node's.

/** Throw it from a handler when no retry could help. The message is exhausted at once. */
export class PermanentError extends Error {
  override name = 'PermanentError';
}

/** Throw it from a handler to choose when the next attempt comes. It still counts as an attempt. */
export class RetryAfter extends Error {
  override name = 'RetryAfter';
  readonly delayMs: number;

  constructor(delayMs: number, message = `The handler asked for a retry in ${delayMs} ms.`, options?: ErrorOptions) {
    super(message, options);
    if (!Number.isFinite(delayMs)) {
      throw new BucketlineError('INVALID_INPUT', 'Invalid retry delay: give a number of milliseconds.');
    }
    this.delayMs = Math.min(Math.max(delayMs, 0), LIMITS.delayMs);
  }
}
