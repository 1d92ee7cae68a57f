export const ERROR_CODES = [
  'INVALID_INPUT',
  'TOO_LARGE',
  'NOT_FOUND',
  'CONFLICT',
  'UNAVAILABLE',
  'OUTCOME_UNKNOWN',
  'OVERLOADED',
  'UNAUTHORIZED',
  'CORRUPT_PAYLOAD',
  'UNSUPPORTED_FORMAT',
  'LEASE_LOST',
  'TIMEOUT',
  'BARRIER_BROKEN',
] as const;

export type ErrorCode = (typeof ERROR_CODES)[number];

/** Every error that bucketline throws. Branch on `code`, which is stable; `message` is for people. */
export class BucketlineError extends Error {
  override name = 'BucketlineError';
  readonly code: ErrorCode;

  constructor(code: ErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

export function hasCode(error: unknown, ...codes: ErrorCode[]): error is BucketlineError {
  return error instanceof BucketlineError && codes.includes(error.code);
}

/** Handlers may throw anything, so nothing here assumes an `Error`. */
export function messageOf(error: unknown): string {
  try {
    return String(error instanceof Error ? error.message : error);
  } catch {
    return 'A value that has no text form was thrown.';
  }
}
