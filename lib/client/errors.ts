import { BucketlineError, ERROR_CODES, type ErrorCode } from '../core/errors.ts';
import type { BatchOutcome, Enqueued } from './types.ts';

interface Failure {
  code: ErrorCode;
  detail: string;
}

interface Problem extends Failure {
  id?: string;
  results?: (Enqueued | { error: Failure })[];
}

/** What a gateway, a proxy or S3 means by a status, since they send no problem document. */
const CODE_OF_STATUS: Record<number, ErrorCode> = {
  401: 'UNAUTHORIZED',
  403: 'UNAUTHORIZED',
  404: 'NOT_FOUND',
  408: 'TIMEOUT',
  413: 'TOO_LARGE',
  414: 'TOO_LARGE',
  429: 'OVERLOADED',
  431: 'TOO_LARGE',
};

/** The API, or something in front of it, answered with an error. */
export class ResponseError extends BucketlineError {
  readonly status: number;
  /** With `CONFLICT`, the message that holds the idempotency key. */
  readonly id: string | undefined;
  readonly results: BatchOutcome[] | undefined;

  /** @internal */
  constructor(status: number, text: string) {
    const { code, detail, id, results } = problemIn(text) ?? {
      code: CODE_OF_STATUS[status] ?? (status >= 500 ? 'OUTCOME_UNKNOWN' : 'INVALID_INPUT'),
      detail: `The answer was ${status}, and not from bucketline: ${JSON.stringify(text.slice(0, 200))}`,
    };
    super(code, detail);
    this.status = status;
    this.id = id;
    this.results = results?.map((result) =>
      'error' in result ? { error: new BucketlineError(result.error.code, result.error.detail) } : result,
    );
  }
}

function problemIn(text: string): Problem | undefined {
  try {
    const problem = JSON.parse(text) as Problem;
    return ERROR_CODES.includes(problem.code) ? problem : undefined;
  } catch {
    return undefined;
  }
}

export function invalid(message: string): BucketlineError {
  return new BucketlineError('INVALID_INPUT', message);
}

export function refuseUnknown(options: object): void {
  const [name] = Object.keys(options);
  if (name !== undefined) throw invalid(`There is no option ${JSON.stringify(name)}.`);
}
