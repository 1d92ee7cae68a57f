import { BucketlineError, type ErrorCode } from '../core/errors.ts';

export const EXIT = {
  failed: 1,
  usage: 2,
  notFound: 3,
  conflict: 4,
  unavailable: 5,
  outcomeUnknown: 6,
  unauthorized: 7,
  stuck: 8,
  timeout: 9,
  lost: 10,
  // These three are the shell's.
  cannotRun: 126,
  noSuchCommand: 127,
  interrupted: 130,
} as const;

const STATUS_OF_CODE: Record<ErrorCode, number> = {
  INVALID_INPUT: EXIT.usage,
  TOO_LARGE: EXIT.usage,
  NOT_FOUND: EXIT.notFound,
  CONFLICT: EXIT.conflict,
  UNAVAILABLE: EXIT.unavailable,
  OVERLOADED: EXIT.unavailable,
  OUTCOME_UNKNOWN: EXIT.outcomeUnknown,
  UNAUTHORIZED: EXIT.unauthorized,
  CORRUPT_PAYLOAD: EXIT.failed,
  UNSUPPORTED_FORMAT: EXIT.failed,
  TIMEOUT: EXIT.timeout,
  LEASE_LOST: EXIT.lost,
  BARRIER_BROKEN: EXIT.lost,
};

/** Ends the command with this line and this exit status. */
export class Failure extends Error {
  override name = 'Failure';
  readonly status: number;

  constructor(status: number, message: string) {
    super(message);
    this.status = status;
  }
}

export function statusOf(error: unknown): number {
  if (error instanceof Failure) return error.status;
  return error instanceof BucketlineError ? STATUS_OF_CODE[error.code] : EXIT.failed;
}
