import { crc32 } from 'node:zlib';
import {
  AbortMultipartUploadCommand,
  type CompletedPart,
  CompleteMultipartUploadCommand,
  CreateMultipartUploadCommand,
  UploadPartCommand,
} from '@aws-sdk/client-s3';
import { within } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { type Connection, silenceWhileSending } from './connection.ts';
import { isNamed } from './failures.ts';
import { headObject, putObject } from './objects.ts';
import type { StoredBody } from './types.ts';

// The smallest part that S3 takes. Its limit of 10,000 parts is then ten times the largest body.
const PART_BYTES = 5 * 2 ** 20;
const PARTS_IN_FLIGHT = 3;
const COMPLETION_SILENCE_MS = 60_000;
const CLEAN_UP_MS = 3000;

type Source = AsyncIterable<Uint8Array | string>;

interface Started {
  UploadId: string | undefined;
  ChecksumAlgorithm: 'CRC32' | undefined;
}

/** Stores one stream: by a single put if it fits in one part, and otherwise by a multipart upload. */
export class Upload {
  readonly #s3: Connection;
  readonly #target: { Bucket: string; Key: string };
  readonly #failed = new AbortController();
  readonly #parts: CompletedPart[] = [];
  /** Each gives its buffer back to be filled again, which keeps memory flat without waiting for the collector. */
  readonly #inFlight: Promise<Buffer>[] = [];
  #partCount = 0;
  #started: Promise<Started> | undefined;

  constructor(s3: Connection, key: string) {
    this.#s3 = s3;
    this.#target = { Bucket: s3.bucket, Key: key };
  }

  async run(source: Source, maxBytes: number, signal?: AbortSignal): Promise<StoredBody> {
    signal?.throwIfAborted();
    const failed = this.#failed.signal;
    const onAbort = (): void => this.#failed.abort(signal?.reason);
    signal?.addEventListener('abort', onAbort);
    try {
      // A failure must not wait for the source's next chunk, which may never come.
      return await new Promise<StoredBody>((resolve, reject) => {
        failed.addEventListener('abort', () => reject(failed.reason));
        this.#store(source, maxBytes).then(resolve, reject);
      });
    } catch (error) {
      this.#failed.abort(error);
      // The first error is the one to report. Parts that stay behind are left to the S3 bucket's lifecycle rule.
      await this.#discardParts().catch(() => {});
      throw error;
    } finally {
      signal?.removeEventListener('abort', onAbort);
    }
  }

  async #store(source: Source, maxBytes: number): Promise<StoredBody> {
    const { signal } = this.#failed;
    const key = this.#target.Key;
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
      await putObject(this.#s3, key, buffer.subarray(0, filled), { signal, openEnded: true });
    }
    return { key, size, checksum };
  }

  /** It takes no signal: an upload whose id never arrived could not be aborted. */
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
    const patience = { signal: this.#failed.signal, openEnded: true, silenceMs: silenceWhileSending(bytes.length) };
    const sent = this.#s3
      .call(patience, ({ request }) => this.#s3.client.send(new UploadPartCommand(input), request('put')))
      .then(
        ({ ETag, ChecksumCRC32 }) => {
          this.#parts[PartNumber - 1] = { PartNumber, ETag, ChecksumCRC32 };
        },
        (error) => this.#failed.abort(error),
      );
    this.#inFlight.push(sent.then(() => bytes));
  }

  async #complete(size: number): Promise<void> {
    const { signal } = this.#failed;
    const { UploadId } = await this.#start();
    await Promise.all(this.#inFlight);
    await this.#s3.call({ signal, openEnded: true, silenceMs: COMPLETION_SILENCE_MS }, async ({ request }) => {
      const input = { ...this.#target, UploadId, MultipartUpload: { Parts: this.#parts } };
      try {
        await this.#s3.client.send(new CompleteMultipartUploadCommand(input), request('put'));
      } catch (error) {
        // An attempt whose reply was lost may have completed it.
        const stored = isNamed(error, 'NoSuchUpload') && (await headObject(this.#s3, input.Key, { signal }));
        if (!stored || stored.size !== size) throw error;
      }
    });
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
  throw new BucketlineError(
    'INVALID_INPUT',
    `A body's stream must give bytes or text, but gave a ${typeof chunk} value.`,
  );
}
