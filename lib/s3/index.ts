import type { Readable } from 'node:stream';
import { CopyObjectCommand, DeleteObjectsCommand, ListObjectsV2Command, type S3Client } from '@aws-sdk/client-s3';
import type { Deadline } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { Connection, type RequestKind } from './connection.ts';
import { Download } from './download.ts';
import { isNamed } from './failures.ts';
import { type ExpiryRule, expiring, readLifecycle } from './lifecycle.ts';
import { getObject, headObject, type ObjectFacts, putObject } from './objects.ts';
import { type PresignedUpload, presignDownload, presignUpload } from './presign.ts';
import type { Listing, StoredBody } from './types.ts';
import { Upload } from './upload.ts';

export type { S3Client };

const KEYS_PER_DELETE = 1000;

/**
 * The objects in one S3 bucket. A failure that may pass is retried until the call's deadline, and is then
 * `UNAVAILABLE`. So is a missing S3 bucket, at once. Missing or refused credentials are `UNAUTHORIZED`.
 */
export class S3Store {
  readonly bucket: string;
  /** Requests made, retries and the parts of an upload included. */
  readonly counters: Record<RequestKind, number>;
  readonly #s3: Connection;

  /** `timeoutMs` is for a call that has no deadline, and for the retries of a transfer. */
  constructor(options: { bucket: string; client?: S3Client; timeoutMs?: number }) {
    this.#s3 = new Connection(options.bucket, options.client, options.timeoutMs);
    this.bucket = options.bucket;
    this.counters = this.#s3.counters;
  }

  put(key: string, bytes: Uint8Array, deadline: Deadline = {}): Promise<void> {
    return putObject(this.#s3, key, bytes, deadline);
  }

  /** Gives `undefined` only for a missing key. */
  get(key: string, deadline: Deadline = {}): Promise<Buffer | undefined> {
    return getObject(this.#s3, key, deadline);
  }

  head(key: string, deadline: Deadline = {}): Promise<ObjectFacts | undefined> {
    return headObject(this.#s3, key, deadline);
  }

  /** Stores a stream in flat memory, for as long as it takes. An error of the stream is thrown as it is. */
  upload(
    key: string,
    body: AsyncIterable<Uint8Array | string>,
    options: { maxBytes: number; signal?: AbortSignal },
  ): Promise<StoredBody> {
    return new Upload(this.#s3, key).run(body, options.maxBytes, options.signal);
  }

  /** Asks for nothing until it is read. A missing or changed object is `CORRUPT_PAYLOAD`, before the last chunk. */
  download(body: StoredBody, signal?: AbortSignal): Readable {
    return new Download(this.#s3, body, signal);
  }

  /**
   * Copies up to 5 GiB inside S3, and gives false if the source is missing. S3 answers when it has finished, so a
   * large object needs a deadline to match.
   */
  copy(from: string, to: string, deadline: Deadline = {}): Promise<boolean> {
    const CopySource = `${this.bucket}/${from}`.split('/').map(encodeURIComponent).join('/');
    return this.#s3.call({ ...deadline, silenceMs: Infinity }, async ({ request }) => {
      try {
        await this.#s3.client.send(
          new CopyObjectCommand({ Bucket: this.bucket, Key: to, CopySource }),
          request('copy'),
        );
        return true;
      } catch (error) {
        if (isNamed(error, 'NoSuchKey')) return false;
        throw error;
      }
    });
  }

  /** Pages in the order of their keys. Without a deadline, each page gets the default one. */
  async *list(prefix: string, deadline: Deadline = {}): AsyncIterable<Listing> {
    const input = { Bucket: this.bucket, Prefix: prefix };
    let ContinuationToken: string | undefined;
    do {
      const page = await this.#s3.call(deadline, ({ request }) =>
        this.#s3.client.send(new ListObjectsV2Command({ ...input, ContinuationToken }), request('list')),
      );
      yield { objects: (page.Contents ?? []).map(({ Key = '', Size = 0 }) => ({ key: Key, size: Size })) };
      ContinuationToken = page.NextContinuationToken;
    } while (ContinuationToken);
  }

  /** A key that is already gone is no error. Without a deadline, each thousand keys get the default one. */
  async delete(keys: string[], deadline: Deadline = {}): Promise<void> {
    for (let start = 0; start < keys.length; start += KEYS_PER_DELETE) {
      const Objects = keys.slice(start, start + KEYS_PER_DELETE).map((Key) => ({ Key }));
      await this.#s3.call(deadline, async ({ request }) => {
        const command = new DeleteObjectsCommand({ Bucket: this.bucket, Delete: { Objects, Quiet: true } });
        const { Errors = [] } = await this.#s3.client.send(command, request('delete'));
        // S3 answers 200 and lists the keys that it kept.
        const kept = Errors.find(({ Code }) => Code !== 'NoSuchKey');
        if (kept) throw Object.assign(new Error(`${kept.Key} was not deleted: ${kept.Message}`), { name: kept.Code });
      });
    }
  }

  /** Deletes everything in a folder, and gives the number of objects. */
  async deletePrefix(prefix: string, deadline: Deadline = {}): Promise<number> {
    if (!prefix.endsWith('/') || prefix.startsWith('/')) {
      throw new BucketlineError(
        'INVALID_INPUT',
        `Will not delete the prefix ${quote(prefix)}: it must be a folder's name followed by a slash.`,
      );
    }
    let deleted = 0;
    for await (const { objects } of this.list(prefix, deadline)) {
      const keys = objects.map(({ key }) => key);
      await this.delete(keys, deadline);
      deleted += keys.length;
    }
    return deleted;
  }

  /** A PUT of exactly `size` bytes that cannot replace an object. */
  presignUpload(key: string, options: { size: number; expiresInMs: number }): Promise<PresignedUpload> {
    return presignUpload(this.#s3, key, options.size, options.expiresInMs);
  }

  presignDownload(key: string, options: { expiresInMs: number; contentType?: string }): Promise<string> {
    return presignDownload(this.#s3, key, options.expiresInMs, options.contentType);
  }

  /** The enabled lifecycle rules that would expire or archive current objects. */
  async expiryRules(deadline: Deadline = {}): Promise<ExpiryRule[]> {
    return expiring(await readLifecycle(this.#s3, deadline));
  }

  /** Later calls and retries fail. A client that was passed in stays usable. */
  close(): void {
    this.#s3.close();
  }
}
