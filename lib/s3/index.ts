import { getFips, hash } from 'node:crypto';
import type { Readable } from 'node:stream';
import {
  CopyObjectCommand,
  DeleteObjectsCommand,
  GetBucketLifecycleConfigurationCommand,
  GetObjectCommand,
  HeadObjectCommand,
  type LifecycleRule,
  ListObjectsV2Command,
  PutObjectCommand,
  type S3Client,
} from '@aws-sdk/client-s3';
import type { Deadline } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import {
  type RequestAttempt,
  type RequestKind,
  type S3Deadline,
  S3Requests,
  silenceWhileSending,
} from './connection.ts';
import { chunksOf, Download, type StoredBody } from './download.ts';
import { Interrupted, ignoring, isNamed } from './failures.ts';
import { HEDGE_HEADER } from './hedging.ts';
import { StreamUpload } from './upload.ts';

export { createClient } from './connection.ts';
export type { S3Client, StoredBody };

/** `modifiedAt` is on S3's clock, and may be rounded to a second. */
export type ListedObject = { key: string; size: number; modifiedAt: number };
export type ExpiryRule = { id: string; prefix: string };
/** The PUT must carry the `headers`, which the signature covers. */
export type PresignedUpload = { url: string; headers: Record<string, string> };

const KEYS_PER_DELETE = 1000;

/**
 * The objects in one S3 bucket. A transient failure is retried until the call's deadline, and is then
 * `UNAVAILABLE`. A missing S3 bucket is `UNAVAILABLE` at once. Missing or refused credentials are `UNAUTHORIZED`.
 */
export class S3Store {
  readonly bucket: string;
  /** The number of requests made, including retries and the parts of an upload. Hedges are counted apart. */
  readonly counters: Record<RequestKind, number>;
  readonly #s3: S3Requests;

  /**
   * `timeoutMs` is for a call that has no deadline, and for the retries of a transfer.
   * @internal
   */
  constructor(options: {
    bucket: string;
    client?: S3Client;
    timeoutMs?: number;
    afterStalls?(endsAt: number): number;
  }) {
    this.#s3 = new S3Requests(options.bucket, options.client, options.timeoutMs, options.afterStalls);
    this.bucket = options.bucket;
    this.counters = this.#s3.counters;
  }

  /**
   * Sets the check that this is the right S3 bucket. Every call waits for it, and fails with it, until it has given true. It is
   * made again before an object is reported missing, since an address can come to mean another server.
   */
  identifyBy(check: () => Promise<boolean>): void {
    this.#s3.identity = check;
  }

  /** Makes that check now, unless it has passed. */
  identify(deadline: Deadline): Promise<void> {
    return this.#s3.call(deadline, async () => {});
  }

  /** A hedged PUT may land a second time, later. So its key must never get other bytes, and be swept if it is left. */
  async put(key: string, bytes: Uint8Array, deadline: S3Deadline = {}, { hedged = false } = {}): Promise<void> {
    const hedge = hedged ? ({ kind: 'put', bytes: bytes.length } as const) : undefined;
    await this.#s3.call({ silenceMs: silenceWhileSending(bytes.length), hedge, ...deadline }, (attempt) => {
      const input = { Bucket: this.bucket, Key: key, Body: bytes };
      if (!attempt.isHedge) return this.#s3.client.send(new PutObjectCommand(input), attempt.request('put'));
      // A hedge that loses must not touch what the first try has stored.
      const command = new PutObjectCommand({ ...input, IfNoneMatch: '*' });
      markAsHedge(command);
      return this.#s3.client.send(command, attempt.request('put')).catch(ignoring('PreconditionFailed'));
    });
  }

  /** Gives `undefined` only for a missing key. A range ends before `end`, or where the object does. */
  get(key: string, deadline: S3Deadline = {}, range?: { start: number; end: number }): Promise<Buffer | undefined> {
    return this.#s3.call({ hedge: { kind: 'get', bytes: 0 }, ...deadline }, async (attempt) => {
      const bytes = await this.#read(key, attempt, range && `bytes=${range.start}-${range.end - 1}`);
      if (!bytes && !deadline.unchecked) await this.#s3.identify();
      return bytes;
    });
  }

  head(key: string, deadline: Deadline = {}): Promise<{ size: number; etag: string } | undefined> {
    return this.#s3.call(deadline, async (attempt) => {
      const command = new HeadObjectCommand({ Bucket: this.bucket, Key: key });
      const reply = await this.#s3.client.send(command, attempt.request('head')).catch(ignoring('NotFound'));
      if (reply) return { size: reply.ContentLength ?? 0, etag: reply.ETag ?? '' };
      // A reply to HEAD has no body, so only a GET can tell a missing key from a missing S3 bucket.
      if (await this.#read(key, attempt, 'bytes=0-0')) throw new Interrupted('the object had just appeared');
      return undefined;
    });
  }

  /** Stores a stream in flat memory, for as long as it takes. An error of the stream is thrown as it is. */
  upload(
    key: string,
    body: AsyncIterable<Uint8Array | string>,
    options: { maxBytes: number; signal?: AbortSignal },
  ): Promise<StoredBody> {
    return new StreamUpload(this.#s3, key).run(body, options.maxBytes, options.signal);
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
      const command = new CopyObjectCommand({ Bucket: this.bucket, Key: to, CopySource });
      return (await this.#s3.client.send(command, request('copy')).catch(ignoring('NoSuchKey'))) !== undefined;
    });
  }

  /** Yields pages in the order of their keys, from those after `after`. Without a deadline, each page gets the default one. */
  async *list(prefix: string, deadline: S3Deadline = {}, after?: string): AsyncIterable<{ objects: ListedObject[] }> {
    const input = { Bucket: this.bucket, Prefix: prefix, StartAfter: after };
    let ContinuationToken: string | undefined;
    let objects: ListedObject[] = [];
    let unordered = false;
    do {
      const page = await this.#s3.call(deadline, ({ request }) =>
        this.#s3.client.send(new ListObjectsV2Command({ ...input, ContinuationToken }), request('list')),
      );
      for (const { Key = '', Size = 0, LastModified } of page.Contents ?? []) {
        unordered ||= Key < (objects.at(-1)?.key ?? '');
        objects.push({ key: Key, size: Size, modifiedAt: Number(LastModified) });
      }
      ContinuationToken = page.NextContinuationToken;
      // Some S3-compatible stores list in another order. Their listing is read to its end, and sorted here.
      if (unordered && ContinuationToken) continue;
      yield { objects: unordered ? objects.sort((a, b) => (a.key < b.key ? -1 : 1)) : objects };
      objects = [];
    } while (ContinuationToken);
  }

  async listAll(prefix: string, deadline: S3Deadline = {}): Promise<ListedObject[]> {
    const pages: ListedObject[][] = [];
    for await (const { objects } of this.list(prefix, deadline)) pages.push(objects);
    return pages.flat();
  }

  /** A key that is already gone is no error. Without a deadline, each thousand keys get the default one. */
  async delete(keys: string[], deadline: Deadline = {}): Promise<void> {
    for (let start = 0; start < keys.length; start += KEYS_PER_DELETE) {
      const Objects = keys.slice(start, start + KEYS_PER_DELETE).map((Key) => ({ Key }));
      await this.#s3.call(deadline, async ({ request }) => {
        const command = new DeleteObjectsCommand({ Bucket: this.bucket, Delete: { Objects, Quiet: true } });
        // Some S3-compatible stores take no other checksum here. Node cannot compute an MD5 in FIPS mode.
        if (!getFips()) replaceChecksums(command, (body) => ({ 'content-md5': hash('md5', body, 'base64') }));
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
      const message = `Will not delete the prefix ${quote(prefix)}: it must be a folder's name followed by a slash.`;
      throw new BucketlineError('INVALID_INPUT', message);
    }
    let deleted = 0;
    for await (const { objects } of this.list(prefix, deadline)) {
      const keys = objects.map(({ key }) => key);
      await this.delete(keys, deadline);
      deleted += keys.length;
    }
    return deleted;
  }

  /** Signs a PUT of exactly `size` bytes that cannot replace an object. */
  async presignUpload(
    key: string,
    { size, expiresInMs }: { size: number; expiresInMs: number },
  ): Promise<PresignedUpload> {
    const headers = { 'content-length': String(size), 'if-none-match': '*' };
    const command = new PutObjectCommand({ Bucket: this.bucket, Key: key, ContentLength: size, IfNoneMatch: '*' });
    // A client with the SDK's defaults would sign the checksum of the body that it sees, which is empty.
    replaceChecksums(command, () => ({}));
    return { url: await this.#presign(command, expiresInMs, new Set(Object.keys(headers))), headers };
  }

  presignDownload(key: string, options: { expiresInMs: number; contentType?: string }): Promise<string> {
    const command = new GetObjectCommand({ Bucket: this.bucket, Key: key, ResponseContentType: options.contentType });
    return this.#presign(command, options.expiresInMs);
  }

  /** Gives the enabled lifecycle rules that would expire or archive current objects. */
  async expiryRules(deadline: Deadline = {}): Promise<ExpiryRule[]> {
    const lifecycle = await this.#s3.call(deadline, ({ request }) =>
      this.#s3.client
        .send(new GetBucketLifecycleConfigurationCommand({ Bucket: this.bucket }), request('get'))
        .catch(ignoring('NoSuchLifecycleConfiguration', 'NotImplemented')),
    );
    return expiring(lifecycle?.Rules ?? []);
  }

  /** Calls fail, those under way too. A client that was passed in stays usable. */
  close(): void {
    this.#s3.close();
  }

  async #read(key: string, attempt: RequestAttempt, Range?: string): Promise<Buffer | undefined> {
    try {
      const command = new GetObjectCommand({ Bucket: this.bucket, Key: key, Range });
      if (attempt.isHedge) markAsHedge(command);
      const reply = await this.#s3.client.send(command, attempt.request('get'));
      const chunks: Buffer[] = [];
      for await (const chunk of chunksOf(reply.Body as Readable, reply.ContentLength)) {
        chunks.push(chunk);
        attempt.progress();
      }
      return Buffer.concat(chunks);
    } catch (error) {
      if (isNamed(error, 'NoSuchKey')) return undefined;
      if (isNamed(error, 'InvalidRange')) return Buffer.alloc(0);
      throw error;
    }
  }

  async #presign(command: GetObjectCommand | PutObjectCommand, ms: number, headers?: Set<string>): Promise<string> {
    // The presigner is loaded on use, to keep it out of a function's cold start.
    const { getSignedUrl } = await import('@aws-sdk/s3-request-presigner');
    const options = { expiresIn: Math.ceil(ms / 1000), signableHeaders: headers };
    return this.#s3.call({}, () => getSignedUrl(this.#s3.client, command, options));
  }
}

type Request = { headers: Record<string, string>; body: string };
type ChangedCommand = GetObjectCommand | PutObjectCommand | DeleteObjectsCommand;

function beforeSigning(command: ChangedCommand, change: (request: Request) => void): void {
  (command as PutObjectCommand).middlewareStack.add(
    (next) => (args) => {
      change(args.request as Request);
      return next(args);
    },
    { step: 'build', priority: 'low' },
  );
}

/** Takes the SDK's checksum headers off a request, and adds the given ones. */
function replaceChecksums(command: ChangedCommand, headersFor: (body: string) => Record<string, string>): void {
  beforeSigning(command, ({ headers, body }) => {
    for (const name of Object.keys(headers)) if (name.includes('checksum')) delete headers[name];
    Object.assign(headers, headersFor(body));
  });
}

function markAsHedge(command: ChangedCommand): void {
  beforeSigning(command, ({ headers }) => Object.assign(headers, { [HEDGE_HEADER]: '1' }));
}

/** Picks the rules that would take a payload away. One that asks for a tag cannot, since payloads have none. */
export function expiring(rules: LifecycleRule[]): ExpiryRule[] {
  return rules.flatMap(({ ID = '', Status, Filter, Prefix, Expiration, Transitions = [] }) => {
    if (Status !== 'Enabled' || Filter?.Tag?.Key || Filter?.And?.Tags?.length) return [];
    // An object in these classes cannot be read until it is restored. The others are only cheaper.
    const archives = Transitions.some(
      ({ StorageClass }) => StorageClass === 'GLACIER' || StorageClass === 'DEEP_ARCHIVE',
    );
    if (!archives && Expiration?.Days === undefined && Expiration?.Date === undefined) return [];
    return { id: ID, prefix: Filter?.And?.Prefix ?? Filter?.Prefix ?? Prefix ?? '' };
  });
}
