import { Readable } from 'node:stream';
import { crc32 } from 'node:zlib';
import { GetObjectCommand } from '@aws-sdk/client-s3';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { Attempt, Connection } from './connection.ts';
import { isNamed } from './failures.ts';
import { chunksOf } from './objects.ts';
import type { StoredBody } from './types.ts';

/**
 * A stored body as a stream. Each chunk has a deadline of its own, which runs only while the reader is waiting, so a
 * slow reader is never cut off. A reader who gets the last byte has got the right bytes.
 */
export class Download extends Readable {
  readonly #s3: Connection;
  readonly #body: StoredBody;
  readonly #signal: AbortSignal | undefined;
  readonly #destroyed = new AbortController();
  readonly #onAbort = (): void => void this.destroy(this.#signal?.reason);
  #reply: { stream: Readable; chunks: AsyncGenerator<Buffer, void> } | undefined;
  #etag: string | undefined;
  #offset = 0;
  #checksum = 0;

  constructor(s3: Connection, body: StoredBody, signal?: AbortSignal) {
    super();
    this.#s3 = s3;
    this.#body = body;
    this.#signal = signal;
    this.#etag = body.etag;
  }

  override _read(): void {
    // Not before the first read: an error on a stream that nobody has touched would end the process.
    this.#signal?.addEventListener('abort', this.#onAbort);
    this.#advance().catch((error) => this.destroy(error));
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.#signal?.removeEventListener('abort', this.#onAbort);
    this.#destroyed.abort();
    // A reply that was read to its end keeps its connection for the next request.
    if (this.readableEnded) this.#reply?.chunks.next().catch(() => {});
    else this.#reply?.stream.destroy();
    done(error);
  }

  async #advance(): Promise<void> {
    this.#signal?.throwIfAborted();
    const chunk = await this.#s3.call({ signal: this.#destroyed.signal }, (attempt) => this.#nextChunk(attempt));
    if (chunk) {
      this.#offset += chunk.length;
      this.#checksum = crc32(chunk, this.#checksum);
    }
    const { size, checksum = this.#checksum } = this.#body;
    const last = !chunk || this.#offset >= size;
    if (last && this.#offset !== size) throw this.#corrupt(`has ${this.#offset} bytes where ${size} were stored`);
    if (last && this.#checksum !== checksum) throw this.#corrupt('does not match its checksum');
    if (chunk) this.push(chunk);
    if (last) this.push(null);
  }

  async #nextChunk(attempt: Attempt): Promise<Buffer | undefined> {
    const reply = this.#reply ?? (await this.#open(attempt));
    // The reply is kept only if it yields in time. Otherwise the next attempt asks for the rest.
    this.#reply = undefined;
    const drop = (): void => void reply.stream.destroy();
    attempt.signal.addEventListener('abort', drop);
    const { value } = await reply.chunks.next();
    attempt.signal.throwIfAborted();
    this.#reply = reply;
    return value ?? undefined;
  }

  async #open(attempt: Attempt): Promise<{ stream: Readable; chunks: AsyncGenerator<Buffer, void> }> {
    const { key, size } = this.#body;
    const offset = this.#offset;
    const command = new GetObjectCommand({
      Bucket: this.#s3.bucket,
      Key: key,
      Range: offset > 0 ? `bytes=${offset}-` : undefined,
    });
    const reply = await this.#s3.client.send(command, attempt.request('get')).catch((error) => {
      if (isNamed(error, 'NoSuchKey')) throw this.#corrupt('is missing');
      throw isNamed(error, 'InvalidRange') ? this.#corrupt('was replaced') : error;
    });
    const stream = reply.Body as Readable;
    const found = offset + (reply.ContentLength ?? size - offset);
    // A body with no etag of its own must still be the same object after a cut.
    this.#etag ??= reply.ETag;
    if (found === size && reply.ETag === this.#etag) return { stream, chunks: chunksOf(stream, size - offset) };
    stream.destroy();
    throw this.#corrupt(found === size ? 'was replaced' : `has ${found} bytes where ${size} were stored`);
  }

  #corrupt(what: string): BucketlineError {
    return new BucketlineError(
      'CORRUPT_PAYLOAD',
      `The object ${quote(this.#body.key)} in the S3 bucket ${quote(this.#s3.bucket)} ${what}. Check that no lifecycle rule or other program changes its objects.`,
    );
  }
}
