import { createHash, type Hash, hash } from 'node:crypto';
import { crc32 } from 'node:zlib';
import { onAbort } from '../core/abort.ts';
import { requireBodySize } from '../core/enqueue-errors.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { HOUR_MS, LIMITS } from '../core/limits.ts';
import { NO_BYTES } from '../core/record.ts';
import { markAsRead } from '../core/streams.ts';
import type { Upload } from '../core/types.ts';
import { newId, objectKey } from '../storage/layout.ts';
import { type Objects, QUICK_WRITE_MS, SLOW_WRITE_MS } from '../storage/messages/objects.ts';
import type { MessageHeader } from '../storage/messages/segment.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { BodySource, Draft } from './draft.ts';
import type { StreamProgress, UploadSlots } from './upload-slots.ts';

const UPLOAD_URL_MS = HOUR_MS;

/** A body that is ready for a segment: its bytes, or the object that holds them. */
export class Content {
  readonly body: Buffer;
  readonly object: string | undefined;
  readonly size: number;
  readonly checksum: number | undefined;
  readonly etag: string | undefined;
  readonly digest: string | undefined;

  constructor(body: Buffer, { size, checksum, etag, digest }: Facts, object?: string) {
    this.body = body;
    this.object = object;
    this.size = size;
    this.checksum = checksum;
    this.etag = etag;
    this.digest = digest;
  }
}

interface Facts extends Pick<MessageHeader, 'size' | 'checksum' | 'etag'> {
  /** Tells equal bodies from different ones. Only a message with an idempotency key has it. */
  digest?: string;
}

export function isSmall(draft: Draft): draft is Draft & { source: Buffer } {
  // A large buffer that is still its caller's has a checksum, and becomes empty if its caller transfers it.
  const { source, checksum } = draft;
  return Buffer.isBuffer(source) && source.length <= LIMITS.sharedBodyBytes && checksum === undefined;
}

/** Makes the bodies of one queue's messages ready for their segments. */
export class Bodies {
  readonly #queue: QueueMetadata;
  readonly #objects: Objects;
  readonly #slots: UploadSlots;

  constructor(queue: QueueMetadata, objects: Objects, slots: UploadSlots) {
    this.#queue = queue;
    this.#objects = objects;
    this.#slots = slots;
  }

  /** Gives a small body at once, and a large one when it is in S3. */
  contentOf(draft: Draft, progress: StreamProgress = {}): Content | Promise<Content> {
    if (isSmall(draft)) return new Content(draft.source, factsOf(draft.source, draft));
    const { source } = draft;
    const queue = this.#queue;
    if ('upload' in source) return uploaded(queue, source.upload);
    if (Buffer.isBuffer(source) && source.length <= LIMITS.promptBodyBytes) {
      return this.#store(draft, QUICK_WRITE_MS, (key) => putWhole(queue, key, source, draft));
    }
    const forMs = Buffer.isBuffer(source) ? QUICK_WRITE_MS : SLOW_WRITE_MS;
    return this.#slots.run(progress, () =>
      this.#store(draft, forMs, (key) => putInParts(queue, key, source, draft, progress)),
    );
  }

  /** Gives up the object of a body that will not be committed. A caller's own upload is left for it to try again with. */
  abandon({ source }: Draft, content: Content | undefined): void {
    if (content?.object && !('upload' in source)) void this.#objects.abandon([content.object]);
  }

  /** Lets a caller put a body in S3 itself. */
  async createUpload(size: number): Promise<Upload> {
    const queue = this.#queue;
    requireBodySize(size);
    const upload = newId();
    await this.#objects.announce([upload], SLOW_WRITE_MS, queue.deadline());
    const key = objectKey(queue, upload);
    const { url, headers } = await queue.stores.s3.presignUpload(key, { size, expiresInMs: UPLOAD_URL_MS });
    return { upload, url, headers, expiresAt: new Date(Date.now() + UPLOAD_URL_MS) };
  }

  /** Gives a body an object of its own, which is announced first and abandoned if it is not written. */
  async #store(draft: Draft, forMs: number, put: (key: string) => Promise<Facts>): Promise<Content> {
    const object = newId();
    await this.#objects.announce([object], forMs, this.#queue.deadline(draft.signal));
    try {
      const facts = await put(objectKey(this.#queue, object));
      if (draft.checksum !== undefined && facts.checksum !== draft.checksum) throw changed();
      return new Content(NO_BYTES, facts, object);
    } catch (error) {
      void this.#objects.abandonWrite(object);
      // Reading a buffer that was transferred throws a TypeError.
      throw draft.checksum !== undefined && error instanceof TypeError ? changed() : error;
    }
  }
}

function changed(): BucketlineError {
  const message = 'The body changed before it was stored. Leave it alone until its call ends.';
  return new BucketlineError('INVALID_INPUT', message);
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
  source: BodySource,
  draft: Draft,
  progress: StreamProgress,
): Promise<Facts> {
  if (progress.failure) throw progress.failure;
  if (!Buffer.isBuffer(source)) markAsRead(source);
  const digest = draft.idempotencyKey === undefined ? undefined : createHash('sha256');
  const chunks = hashing(Buffer.isBuffer(source) ? [source] : source, digest, progress);
  const stopped = new AbortController();
  progress.stop = () => stopped.abort(progress.failure ?? draft.signal?.reason);
  using _ = onAbort(draft.signal, progress.stop);
  const limits = { maxBytes: LIMITS.bodyBytes, signal: stopped.signal };
  const { size, checksum } = await queue.stores.s3.upload(key, chunks, limits);
  return { size, checksum, digest: digest?.digest('base64url') };
}

function factsOf(bytes: Buffer, { idempotencyKey }: Draft): Facts {
  return { size: bytes.length, checksum: crc32(bytes), digest: idempotencyKey && hash('sha256', bytes, 'base64url') };
}

async function uploaded(queue: QueueMetadata, object: string): Promise<Content> {
  const facts = await queue.stores.s3.head(objectKey(queue, object), queue.deadline());
  if (facts) return new Content(NO_BYTES, { ...facts, digest: facts.etag }, object);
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
    // The source of a web stream, such as the writer of a transform, may fill the buffer again while it is stored.
    yield chunks instanceof ReadableStream ? Buffer.from(chunk) : chunk;
    progress.starvedSince = performance.now();
  }
  progress.starvedSince = undefined;
}
