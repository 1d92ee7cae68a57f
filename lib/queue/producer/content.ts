import { createHash, type Hash, hash } from 'node:crypto';
import { crc32 } from 'node:zlib';
import { BucketlineError } from '../../errors.ts';
import { quote } from '../../input.ts';
import { requireBodySize } from '../errors.ts';
import { newId } from '../layout.ts';
import { HOUR_MS, LIMITS } from '../limits.ts';
import { type MessageHeader, NO_BYTES } from '../log/segment.ts';
import { QUICK_WRITE_MS, SLOW_WRITE_MS } from '../objects.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { Upload } from '../types.ts';
import type { Draft, Source } from './draft.ts';

const UPLOAD_URL_MS = HOUR_MS;

/** Read a second time, a stream would give what is left of it and seem whole. */
const spentStreams = new WeakSet<object>();

/** A body that is ready for a segment: its bytes, or the object that holds them. */
export interface Content extends Pick<MessageHeader, 'size' | 'checksum' | 'etag' | 'object'> {
  body: Buffer;
  /** Tells equal bodies from different ones. Only a message with an idempotency key has it. */
  digest?: string;
}

type Facts = Pick<Content, 'size' | 'checksum' | 'digest'>;

/** Tells a stream that has stopped giving from one that S3 is slow to take. */
export interface Feed {
  /** Since when the stream's next chunk has been awaited. */
  starvedSince?: number;
}

export function isSmall(source: Draft['source']): source is Buffer {
  return Buffer.isBuffer(source) && source.length <= LIMITS.sharedBodyBytes;
}

/** Ready at once for a small body. A large one is ready when it is in S3. */
export function contentOf(queue: StoredQueue, draft: Draft, feed: Feed = {}): Content | Promise<Content> {
  const { source } = draft;
  if ('upload' in source) return uploaded(queue, source.upload);
  if (!isSmall(source)) return store(queue, source, draft, feed);
  const { size, checksum, digest } = factsOf(source, draft);
  return { body: source, size, checksum, digest };
}

/** Lets a caller put a body in S3 itself. */
export async function createUpload(queue: StoredQueue, size: number): Promise<Upload> {
  requireBodySize(size);
  const upload = newId();
  await queue.objects.announce([upload], SLOW_WRITE_MS, queue.wait());
  const key = queue.objects.key(upload);
  const { url, headers } = await queue.context.payloads.presignUpload(key, { size, expiresInMs: UPLOAD_URL_MS });
  return { upload, url, headers, expiresAt: new Date(Date.now() + UPLOAD_URL_MS) };
}

/** Gives a body an object of its own, which is announced first and abandoned if it is not written. */
async function store(queue: StoredQueue, source: Source, draft: Draft, feed: Feed): Promise<Content> {
  const object = newId();
  const key = queue.objects.key(object);
  const inMemory = Buffer.isBuffer(source);
  await queue.objects.announce([object], inMemory ? QUICK_WRITE_MS : SLOW_WRITE_MS, queue.wait(draft.signal));
  try {
    const prompt = inMemory && source.length <= LIMITS.promptBodyBytes;
    const facts = await (prompt ? putWhole(queue, key, source, draft) : putInParts(queue, key, source, draft, feed));
    return { ...facts, body: NO_BYTES, object };
  } catch (error) {
    void queue.objects.abandonWrite(object);
    throw error;
  }
}

async function putWhole(queue: StoredQueue, key: string, bytes: Buffer, draft: Draft): Promise<Facts> {
  await queue.context.payloads.put(key, bytes, queue.wait(draft.signal));
  return factsOf(bytes, draft);
}

async function putInParts(queue: StoredQueue, key: string, source: Source, draft: Draft, feed: Feed): Promise<Facts> {
  if (spentStreams.has(source)) {
    throw new BucketlineError('INVALID_INPUT', "The body's stream has been read already. Open it again.");
  }
  if (!Buffer.isBuffer(source)) spentStreams.add(source);
  const digest = draft.idempotencyKey === undefined ? undefined : createHash('sha256');
  const chunks = hashing(Buffer.isBuffer(source) ? [source] : source, digest, feed);
  const limits = { maxBytes: LIMITS.bodyBytes, signal: draft.signal };
  const { size, checksum } = await queue.context.payloads.upload(key, chunks, limits);
  return { size, checksum, digest: digest?.digest('base64url') };
}

function factsOf(bytes: Buffer, { idempotencyKey }: Draft): Facts {
  return { size: bytes.length, checksum: crc32(bytes), digest: idempotencyKey && hash('sha256', bytes, 'base64url') };
}

async function uploaded(queue: StoredQueue, object: string): Promise<Content> {
  const facts = await queue.context.payloads.head(queue.objects.key(object), queue.wait());
  if (facts) return { body: NO_BYTES, object, size: facts.size, etag: facts.etag, digest: facts.etag };
  throw new BucketlineError('NOT_FOUND', `Upload ${quote(object)} has no body. PUT the body to its URL first.`);
}

async function* hashing(
  chunks: Iterable<Buffer> | AsyncIterable<unknown>,
  digest: Hash | undefined,
  feed: Feed,
): AsyncIterable<Uint8Array | string> {
  feed.starvedSince = performance.now();
  for await (const chunk of chunks) {
    feed.starvedSince = undefined;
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
    yield chunk;
    feed.starvedSince = performance.now();
  }
  feed.starvedSince = undefined;
}
