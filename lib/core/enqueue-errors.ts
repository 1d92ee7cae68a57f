import { BucketlineError, brand } from './errors.ts';
import { quote } from './input.ts';
import { LIMITS } from './limits.ts';
import type { BatchOutcome } from './message-types.ts';

// The edge client shares this file, so it imports no schema and nothing of Node's.

/** An idempotency key came again with other content. */
export class KeyConflictError extends BucketlineError {
  /** The message that holds the key. */
  readonly id: string;

  static {
    brand(KeyConflictError, 'KeyConflictError');
  }

  constructor(key: string, id: string) {
    super('CONFLICT', `The idempotency key ${quote(key)} was used for message ${id}, which has other content.`);
    this.id = id;
  }
}

/** Some of a batch was not stored. Its `code` is that of the first failure, or `OUTCOME_UNKNOWN` if any has that. */
export class BatchError extends BucketlineError {
  /** One for each message, in order. */
  readonly results: BatchOutcome[];

  static {
    brand(BatchError, 'BatchError');
  }

  constructor(results: BatchOutcome[], cause: BucketlineError) {
    const stored = results.filter((result) => 'id' in result).length;
    super(cause.code, `${stored} of ${results.length} messages were stored. ${cause.message}`, { cause });
    this.results = results;
  }
}

/** The refusal of a whole batch for one of its messages. The client finds the index in these words, to correct it. */
export function inBatch({ code, message }: BucketlineError, index: number): BucketlineError {
  return new BucketlineError(code, `Nothing was stored, because of the message at index ${index}. ${message}`);
}

export function requireBodySize(size: number): void {
  if (size > LIMITS.bodyBytes) {
    throw new BucketlineError('TOO_LARGE', `A body is at most ${LIMITS.bodyBytes} bytes (5 GiB), not ${size}.`);
  }
}
