import { Readable } from 'node:stream';
import { inBatch } from '../core/enqueue-errors.ts';
import { BucketlineError, messageOf } from '../core/errors.ts';
import { parseInput } from '../core/input.ts';
import { refuseLoss } from '../core/json.ts';
import { LIMITS } from '../core/limits.ts';
import { type EnqueueOptions, enqueueOptionsSchema } from '../core/options.ts';

const BYTES = 'application/octet-stream';

export type Source = Buffer | AsyncIterable<Uint8Array | string>;

/** A message as its caller gave it, checked. */
export interface Draft extends EnqueueOptions {
  contentType: string;
  priority: number;
  /** Its bytes, or the id of the upload that holds them. */
  source: Source | { upload: string };
}

export function draftOf(body: unknown, options: unknown): Draft {
  const { source, contentType } = sourceOf(body);
  const draft = draftFrom(source, contentType, options);
  // A stream that fails before it is read would end the process. Reading it throws the same error.
  if (source instanceof Readable) source.on('error', () => {});
  return draft;
}

/** Checks a whole batch, so that one invalid message refuses the call before anything is stored. */
export function draftsOf(messages: unknown): Draft[] {
  if (!Array.isArray(messages)) throw invalid('A batch is an array of { body, ...options }.');
  return Array.from(messages, (message: unknown, index) => {
    try {
      if (typeof message !== 'object' || message === null) throw invalid('It is not an object.');
      const { body, ...options } = message as { body: unknown };
      return draftOf(body, options);
    } catch (error) {
      throw inBatch(error as BucketlineError, index);
    }
  });
}

export function uploadDraft(upload: unknown, options: unknown): Draft {
  if (typeof upload !== 'string' || !/^[0-9a-f]{24}$/.test(upload)) {
    throw invalid('Invalid upload: give the "upload" that creating it returned.');
  }
  const draft = draftFrom({ upload }, BYTES, options);
  // An upload can be enqueued once, so a repeated call is a retry.
  return { ...draft, idempotencyKey: draft.idempotencyKey ?? `upload:${upload}` };
}

function draftFrom(source: Draft['source'], contentType: string, given: unknown): Draft {
  const options = parseInput(enqueueOptionsSchema, given, 'enqueue option');
  if (options.delayMs !== undefined && options.deliverAt !== undefined) {
    throw invalid('Give "delayMs" or "deliverAt", not both.');
  }
  // The schema would drop it without a word.
  if (options.attributes && Object.hasOwn((given as EnqueueOptions).attributes ?? {}, '__proto__')) {
    throw invalid('Invalid enqueue option "attributes": a name may be any text but "__proto__".');
  }
  if (options.attributes && Object.keys(options.attributes).length === 0) options.attributes = undefined;
  return Object.assign(options, {
    source,
    contentType: options.contentType ?? contentType,
    priority: options.priority ?? 0,
  });
}

function sourceOf(body: unknown): { source: Source; contentType: string } {
  if (typeof body === 'string') {
    if (!body.isWellFormed()) throw invalid('The body has half a surrogate pair, which UTF-8 cannot hold. Send bytes.');
    return { source: Buffer.from(body), contentType: 'text/plain; charset=utf-8' };
  }
  if (ArrayBuffer.isView(body)) {
    return { source: held(Buffer.from(body.buffer, body.byteOffset, body.byteLength)), contentType: BYTES };
  }
  if (body instanceof ArrayBuffer) return { source: held(Buffer.from(body)), contentType: BYTES };
  if (body instanceof Blob) return { source: body.stream(), contentType: body.type || BYTES };
  if (typeof body === 'object' && body !== null && Symbol.asyncIterator in body) {
    return { source: body as Source, contentType: BYTES };
  }
  return { source: Buffer.from(jsonOf(body)), contentType: 'application/json' };
}

/** A copy, because a caller that does not await may fill its buffer again. A large body is not worth the memory. */
function held(bytes: Buffer): Buffer {
  return bytes.length <= LIMITS.sharedBodyBytes ? Buffer.from(bytes) : bytes;
}

function jsonOf(body: unknown): string {
  let json: string | undefined;
  try {
    json = JSON.stringify(body, refuseLoss);
  } catch (cause) {
    throw invalid(`The body is not a JSON value: ${messageOf(cause)}.`, cause);
  }
  if (json === undefined) throw invalid(`A body is bytes, a string, a stream or a JSON value, not ${typeof body}.`);
  return json;
}

function invalid(message: string, cause?: unknown): BucketlineError {
  return new BucketlineError('INVALID_INPUT', message, { cause });
}
