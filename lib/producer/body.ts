import { createHash, type Hash, hash } from 'node:crypto';
import { crc32 } from 'node:zlib';
import { requireBodySize } from '../core/enqueue-errors.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { HOUR_MS, LIMITS } from '../core/limits.ts';
import type { Upload } from '../core/types.ts';
import { newId, objectKey } from '../storage/layout.ts';
import type { Objects } from '../storage/objects.ts';
import { QUICK_WRITE_MS, SLOW_WRITE_MS } from '../storage/objects.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { type MessageHeader, NO_BYTES } from '../storage/segment.ts';
import type { Draft, Source } from './draft.ts';

const UPLOAD_URL_MS = HOUR_MS;
/** Marks a stream that has been read. Read a second time, it would give what is left of it and seem whole. */
const SPENT = Symbol.for('bucketline.spentStream');

/** A body that is ready for a segment: its bytes, or the object that holds them. */
export interface Content extends Pick<MessageHeader, 'size' | 'checksum' | 'etag' | 'object'> {
  body: Buffer;
  /** Tells equal bodies from different ones. Only a message with an idempotency key has it. */
  digest?: string;
}

type Facts = Pick<Content, 'size' | 'checksum' | 'digest'>;

/** Tells a stream that has stopped giving from one that S3 is slow to take. */
export interface StreamProgress {
  /** Since when the stream's next chunk has been awaited. */
  starvedSince?: number;
  /** Once its message has failed, the stream is read no further. */
  failure?: BucketlineError;
}

export function isSmall(source: Draft['source']): source is Buffer {
  return Buffer.isBuffer(source) && source.length <= LIMITS.sharedBodyBytes;
}

/** Gives a small body at once, and a large one when it is in S3. */
export function contentOf(
  queue: QueueMetadata,
  objects: Objects,
  draft: Draft,
  progress: StreamProgress = {},
): Content | Promise<Content> {
  const { source } = draft;
  if ('upload' in source) return uploaded(queue, source.upload);
  if (!isSmall(source)) return store(queue, objects, source, draft, progress);
  const { size, checksum, digest } = factsOf(source, draft);
  return { body: source, size, checksum, digest };
}

/** Lets a caller put a body in S3 itself. */
export async function createUpload(queue: QueueMetadata, objects: Objects, size: number): Promise<Upload> {
  requireBodySize(size);
  const upload = newId();
  await objects.announce([upload], SLOW_WRITE_MS, queue.deadline());
  const key = objectKey(queue, upload);
  const { url, headers } = await queue.stores.s3.presignUpload(key, { size, expiresInMs: UPLOAD_URL_MS });
  return { upload, url, headers, expiresAt: new Date(Date.now() + UPLOAD_URL_MS) };
}

/** Gives a body an object of its own, which is announced first and abandoned if it is not written. */
async function store(
  queue: QueueMetadata,
  objects: Objects,
  source: Source,
  draft: Draft,
  progress: StreamProgress,
): Promise<Content> {
  const object = newId();
  const key = objectKey(queue, object);
  const inMemory = Buffer.isBuffer(source);
  await objects.announce([object], inMemory ? QUICK_WRITE_MS : SLOW_WRITE_MS, queue.deadline(draft.signal));
  try {
    const prompt = inMemory && source.length <= LIMITS.promptBodyBytes;
    const facts = await (prompt
      ? putWhole(queue, key, source, draft)
      : putInParts(queue, key, source, draft, progress));
    if (draft.checksum !== undefined && facts.checksum !== draft.checksum) {
      throw new BucketlineError(
        'INVALID_INPUT',
        'The body changed before it was stored. Leave it alone until its call ends.',
      );
    }
    return { ...facts, body: NO_BYTES, object };
  } catch (error) {
    void objects.abandonWrite(object);
    throw error;
  }
}

async function putWhole(queue: QueueMetadata, key: string, source: Buffer, draft: Draft): Promise<Facts> {
  // A buffer that is still its caller's could change between the PUT and the checksum.
  const bytes = draft.checksum === undefined ? source : Buffer.from(source);
  await queue.stores.s3.put(key, bytes, queue.deadline(draft.signal));
  return factsOf(bytes, draft);
}

async function putInParts(
  queue: QueueMetadata,
  key: string,
  source: Source,
  draft: Draft,
  progress: StreamProgress,
): Promise<Facts> {
  if (SPENT in source) {
    throw new BucketlineError('INVALID_INPUT', "The body's stream has been read already. Open it again.");
  }
  if (!Buffer.isBuffer(source)) Reflect.defineProperty(source, SPENT, { value: true });
  const digest = draft.idempotencyKey === undefined ? undefined : createHash('sha256');
  const chunks = hashing(Buffer.isBuffer(source) ? [source] : source, digest, progress);
  const limits = { maxBytes: LIMITS.bodyBytes, signal: draft.signal };
  const { size, checksum } = await queue.stores.s3.upload(key, chunks, limits);
  return { size, checksum, digest: digest?.digest('base64url') };
}

function factsOf(bytes: Buffer, { idempotencyKey }: Draft): Facts {
  return { size: bytes.length, checksum: crc32(bytes), digest: idempotencyKey && hash('sha256', bytes, 'base64url') };
}

async function uploaded(queue: QueueMetadata, object: string): Promise<Content> {
  const facts = await queue.stores.s3.head(objectKey(queue, object), queue.deadline());
  if (facts) return { body: NO_BYTES, object, size: facts.size, etag: facts.etag, digest: facts.etag };
  throw new BucketlineError('NOT_FOUND', `Upload ${quote(object)} has no body. PUT the body to its URL first.`);
}

async function* hashing(
  chunks: Iterable<Buffer> | AsyncIterable<unknown>,
  digest: Hash | undefined,
  progress: StreamProgress,
): AsyncIterable<Uint8Array | string> {
  progress.starvedSince = performance.now();
  for await (const chunk of chunks) {
    progress.starvedSince = undefined;
    if (progress.failure) throw progress.failure;
    if (typeof chunk !== 'string' && !(chunk instanceof Uint8Array)) {
      throw new BucketlineError('INVALID_INPUT', `A body's stream must give bytes or strings, not ${typeof chunk}.`);
    }
    if (typeof chunk === 'string' && !chunk.isWellFormed()) {
      throw new BucketlineError(
        'INVALID_INPUT',
        "A string in the body's stream has half a surrogate pair. Send bytes.",
      );
    }
    digest?.update(chunk);
    // A web stream pulls its next chunk while this one is stored, and its source may reuse the buffer for that.
    yield chunks instanceof ReadableStream ? Buffer.from(chunk) : chunk;
    progress.starvedSince = performance.now();
  }
  progress.starvedSince = undefined;
}
