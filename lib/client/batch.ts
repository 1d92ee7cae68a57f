import { BatchError, inBatch } from '../core/enqueue-errors.ts';
import { BucketlineError, hasCode } from '../core/errors.ts';
import { invalid, ResponseError } from './errors.ts';
import { type Endpoint, type Prepared, prepare, REQUEST_BYTES, resultOf, send, weightOf } from './producer.ts';
import type { Abortable, BatchMessage, BatchOutcome, Enqueued } from './types.ts';

const MESSAGES_PER_REQUEST = 1000;

/** In as many requests as the limits need, one after another, so that order holds and a failure leaves no gap. */
export async function enqueueBatch(
  endpoint: Endpoint,
  batch: BatchMessage[],
  { signal }: Abortable,
): Promise<Enqueued[]> {
  const messages = await prepareAll(batch);
  const stored: Enqueued[] = [];
  for (const request of requestsOf(messages)) {
    let tried: BatchOutcome[] = [];
    const onFailure = (error: BucketlineError): void => {
      const told = error instanceof ResponseError ? error.results : undefined;
      tried = request.map((message, index) => {
        const outcome = surer(tried[index], told?.[index] ?? { error });
        return 'id' in outcome ? resultOf(message, outcome) : outcome;
      });
    };
    try {
      stored.push(...(await send(endpoint, request, { signal, onFailure })));
    } catch (error) {
      const known = [...stored, ...tried];
      throw known.some(mayBeStored) ? failedPartWay(known, messages.length, causeOf(error, stored.length)) : error;
    }
  }
  return stored;
}

async function prepareAll(batch: BatchMessage[]): Promise<Prepared[]> {
  if (!Array.isArray(batch) || Array.from(batch).some((message) => typeof message !== 'object' || !message)) {
    throw invalid('A batch is an array of { body, ...options }.');
  }
  const prepareAt = (message: BatchMessage, index: number): Promise<Prepared> =>
    prepare(message).catch((error: unknown) => {
      throw error instanceof BucketlineError ? inBatch(error, index) : error;
    });
  return Promise.all(batch.map(prepareAt));
}

function requestsOf(messages: Prepared[]): Prepared[][] {
  const requests: Prepared[][] = [];
  let bytes = Infinity;
  for (const message of messages) {
    const weight = weightOf(message);
    if (bytes + weight > REQUEST_BYTES || requests.at(-1)?.length === MESSAGES_PER_REQUEST) {
      requests.push([]);
      bytes = 0;
    }
    requests.at(-1)?.push(message);
    bytes += weight;
  }
  return requests;
}

/** A message that one try stored, or may have, stays so whatever failure a later try reports. */
function surer(earlier: BatchOutcome | undefined, later: BatchOutcome): BatchOutcome {
  if (!earlier || !mayBeStored(earlier)) return later;
  return 'id' in earlier || 'error' in later ? earlier : later;
}

function mayBeStored(outcome: BatchOutcome): boolean {
  return 'id' in outcome || isInDoubt(outcome);
}

function isInDoubt(outcome: BatchOutcome): boolean {
  return 'error' in outcome && hasCode(outcome.error, 'OUTCOME_UNKNOWN');
}

/** What ended the batch. The server speaks of one request, which began at `start`, so its words are put right. */
function causeOf(error: unknown, start: number): BucketlineError {
  if (!(error instanceof BucketlineError)) {
    return new BucketlineError('UNAVAILABLE', 'The call was aborted.', { cause: error });
  }
  const text = error.message
    .replace(/^\d+ of \d+ messages were stored\. /, '')
    .replace(
      /^Nothing was stored, because of the message at index (\d+)/,
      (_, index) => `The rest were refused because of the message at index ${start + Number(index)}`,
    );
  return text === error.message ? error : new BucketlineError(error.code, text, { cause: error });
}

/** As in the library, the code is `OUTCOME_UNKNOWN` if any message is in doubt. */
function failedPartWay(known: BatchOutcome[], total: number, cause: BucketlineError): BatchError {
  const unsent = {
    error: new BucketlineError('UNAVAILABLE', 'It was not sent, because the batch had failed by then.'),
  };
  const results = Array.from({ length: total }, (_, index) => known[index] ?? unsent);
  const code = known.some(isInDoubt) ? 'OUTCOME_UNKNOWN' : cause.code;
  return new BatchError(results, code === cause.code ? cause : new BucketlineError(code, cause.message, { cause }));
}
