import { crc32 } from 'node:zlib';
import {
  AbortMultipartUploadCommand,
  type CompletedPart,
  CompleteMultipartUploadCommand,
  CreateMultipartUploadCommand,
  HeadObjectCommand,
  PutObjectCommand,
  UploadPartCommand,
} from '@aws-sdk/client-s3';
import { onAbort, unlessAborted } from '../core/abort.ts';
import { within } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { type S3Requests, silenceWhileSending } from './connection.ts';
import type { StoredBody } from './download.ts';
import { ignoring, isNamed } from './failures.ts';

// This is the smallest part that S3 takes. Its limit of 10,000 parts is then ten times the largest body.
const PART_BYTES = 5 * 2 ** 20;
const PARTS_IN_FLIGHT = 3;
const COMPLETION_SILENCE_MS = 60_000;
const CLEAN_UP_MS = 3000;

type Source = AsyncIterable<Uint8Array | string>;

interface Started {
  UploadId: string | undefined;
  ChecksumAlgorithm: 'CRC32' | undefined;
}

/**
 * Stores one stream: by a single put if it fits in one part, and otherwise by a multipart upload.
 *
 * The `Upload` of @aws-sdk/lib-storage does not fit. It gives its requests no signal, so a silent one can be neither
 * timed out nor aborted. It reports a failed part only when the source has ended, and after an abort it cleans up only
 * when the source next yields. It also holds the source's chunks uncopied, so a reused buffer would store wrong bytes.
 */
export class StreamUpload {
  readonly #s3: S3Requests;
  readonly #target: { Bucket: string; Key: string };
  readonly #failed = new AbortController();
  readonly #parts: CompletedPart[] = [];
  /** Each part gives its buffer back to be filled again, which keeps memory flat without waiting for the collector. */
  readonly #inFlight: Promise<Buffer>[] = [];
  #partCount = 0;
  #started: Promise<Started> | undefined;

  constructor(s3: S3Requests, key: string) {
    this.#s3 = s3;
    this.#target = { Bucket: s3.bucket, Key: key };
  }

  async run(source: Source, maxBytes: number, signal?: AbortSignal): Promise<StoredBody> {
    signal?.throwIfAborted();
    using _ = onAbort(signal, () => this.#failed.abort(signal?.reason));
    try {
      // A failure must not wait for the source's next chunk, which may never come.
      return await unlessAborted(this.#failed.signal, this.#store(source, maxBytes));
    } catch (error) {
      this.#failed.abort(error);
      // The first error is the one to report. Parts that stay behind are left to the S3 bucket's lifecycle rule.
      await this.#discardParts().catch(() => {});
      throw error;
    }
  }

  async #store(source: Source, maxBytes: number): Promise<StoredBody> {
    const { signal } = this.#failed;
    const { client } = this.#s3;
    let buffer: Buffer = Buffer.allocUnsafe(PART_BYTES);
    let filled = 0;
    let size = 0;
    let checksum = 0;
    for await (const chunk of source) {
      signal.throwIfAborted();
      let bytes = bytesOf(chunk);
      size += bytes.length;
      if (size > maxBytes) {
        throw new BucketlineError('TOO_LARGE', `The body is larger than the limit of ${maxBytes} bytes.`);
      }
      while (bytes.length > 0) {
        if (filled === PART_BYTES) {
          await this.#send(buffer);
          const free = this.#inFlight.length === PARTS_IN_FLIGHT ? await this.#inFlight.shift() : undefined;
          signal.throwIfAborted();
          buffer = free ?? Buffer.allocUnsafe(PART_BYTES);
          filled = 0;
        }
        const piece = bytes.subarray(0, PART_BYTES - filled);
        buffer.set(piece, filled);
        filled += piece.length;
        checksum = crc32(piece, checksum);
        bytes = bytes.subarray(piece.length);
      }
    }
    if (this.#started) {
      await this.#send(buffer.subarray(0, filled));
      await this.#complete(size);
    } else {
      const input = { ...this.#target, Body: buffer.subarray(0, filled) };
      await this.#transfer(silenceWhileSending(filled), (options) => client.send(new PutObjectCommand(input), options));
    }
    return { key: this.#target.Key, size, checksum };
  }

  /** Makes a request that has no deadline until it first fails, and that stops when the upload has failed. */
  #transfer<T>(silenceMs: number, send: (options: { abortSignal: AbortSignal }) => Promise<T>): Promise<T> {
    const options = { signal: this.#failed.signal, openEnded: true, silenceMs };
    return this.#s3.call(options, ({ request }) => send(request('put')));
  }

  /** Starts the multipart upload, once. It takes no signal, because an upload can be aborted only by its id. */
  #start(): Promise<Started> {
    const { client } = this.#s3;
    this.#started ??= this.#s3.call({}, async ({ request }) => {
      // A client that adds a checksum to each part has to announce it.
      const adds = (await client.config.requestChecksumCalculation()) === 'WHEN_SUPPORTED';
      const ChecksumAlgorithm = adds ? 'CRC32' : undefined;
      const command = new CreateMultipartUploadCommand({ ...this.#target, ChecksumAlgorithm });
      return { UploadId: (await client.send(command, request('put'))).UploadId, ChecksumAlgorithm };
    });
    return this.#started;
  }

  /** Resolves once the part is on its way. */
  async #send(bytes: Buffer): Promise<void> {
    const PartNumber = ++this.#partCount;
    const input = { ...this.#target, ...(await this.#start()), PartNumber, Body: bytes };
    const sent = this.#transfer(silenceWhileSending(bytes.length), async (options) => {
      const { ETag, ChecksumCRC32 } = await this.#s3.client.send(new UploadPartCommand(input), options);
      this.#parts[PartNumber - 1] = { PartNumber, ETag, ChecksumCRC32 };
    });
    this.#inFlight.push(sent.catch((error) => this.#failed.abort(error)).then(() => bytes));
  }

  async #complete(size: number): Promise<void> {
    const { client } = this.#s3;
    const { UploadId } = await this.#start();
    await Promise.all(this.#inFlight);
    const input = { ...this.#target, UploadId, MultipartUpload: { Parts: this.#parts } };
    const options = { signal: this.#failed.signal, openEnded: true, silenceMs: COMPLETION_SILENCE_MS };
    await this.#s3.call(options, ({ request }) =>
      client.send(new CompleteMultipartUploadCommand(input), request('put')).catch(async (error) => {
        if (!isNamed(error, 'NoSuchUpload')) throw error;
        // An earlier attempt whose reply was lost may have completed the upload.
        const head = await client
          .send(new HeadObjectCommand(this.#target), request('head'))
          .catch(ignoring('NotFound'));
        if (head?.ContentLength !== size) throw error;
      }),
    );
  }

  async #discardParts(): Promise<void> {
    if (!this.#started) return;
    await this.#s3.call(within(CLEAN_UP_MS), async ({ request }) => {
      const { UploadId } = await this.#start();
      await this.#s3.client.send(new AbortMultipartUploadCommand({ ...this.#target, UploadId }), request('delete'));
    });
  }
}

function bytesOf(chunk: unknown): Uint8Array {
  if (typeof chunk === 'string') return Buffer.from(chunk);
  if (chunk instanceof Uint8Array) return chunk;
  const message = `A body's stream must give bytes or text, but gave a ${typeof chunk} value.`;
  throw new BucketlineError('INVALID_INPUT', message);
}
