import { randomBytes } from 'node:crypto';
import { getEventListeners } from 'node:events';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { crc32 } from 'node:zlib';
import type { GetObjectOutput } from '@aws-sdk/client-s3';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { S3Store } from '../../lib/s3/index.ts';
import { bucket, CLIENTS, collect, inChunks, setUp } from './fixture.ts';

const MIB = 2 ** 20;
const large = randomBytes(21 * MIB);
const twoParts = large.subarray(0, 6 * MIB);
const small = large.subarray(0, 500_000);
const maxBytes = large.length;

describe.each(CLIENTS)('with %s', (client) => {
  test('a stream of several parts survives a failed part, a lost completion and cut downloads', async () => {
    const { payloads, proxy, folder } = await setUp(client);
    proxy.fail(503, { times: 1, match: ({ query }) => query.partNumber === '2' });
    const stop = proxy.onRequest(async ({ operation }, forward) => {
      if (operation !== 'CompleteMultipartUpload') return 'pass';
      stop();
      await forward();
      return 'drop';
    });
    const stored = await payloads.upload(`${folder}a`, inChunks(large), { maxBytes });
    expect(stored).toEqual({ key: `${folder}a`, size: large.length, checksum: crc32(large) });

    proxy.cutBody({ times: 2 });
    expect((await buffer(payloads.download(stored))).equals(large)).toBe(true);
    const ranges = proxy.requests
      .filter(({ operation }) => operation === 'GetObject')
      .map(({ headers }) => headers.range);
    expect(ranges).toEqual([undefined, expect.stringMatching(/^bytes=[1-9]/), expect.stringMatching(/^bytes=[1-9]/)]);
  });

  test('a cut download of a small body resumes', async () => {
    const { payloads, proxy, folder } = await setUp(client);
    const stored = await payloads.upload(`${folder}a`, inChunks(small), { maxBytes });
    proxy.cutBody({ times: 1 });
    expect((await buffer(payloads.download(stored))).equals(small)).toBe(true);
  });
});

test.each([
  ['no bytes', [], Buffer.alloc(0)],
  ['text and bytes', ['é', '', new Uint8Array(0), new Uint8Array([33])], Buffer.from('é!')],
  ['exactly one part', [large.subarray(0, 5 * MIB)], large.subarray(0, 5 * MIB)],
])('a stream of %s takes one request each way, and the download waits to be read', async (_, chunks, bytes) => {
  const { payloads, folder, operations } = await setUp();
  const stored = await payloads.upload(`${folder}a`, Readable.from(chunks), { maxBytes: bytes.length });
  expect(stored.checksum).toBe(crc32(bytes));
  const download = payloads.download(stored);
  await payloads.head(stored.key);
  expect((await buffer(download)).equals(bytes)).toBe(true);
  expect(operations()).toEqual(['PutObject', 'HeadObject', 'GetObject']);
});

describe('a failed upload is aborted and stores nothing', () => {
  const reason = new Error('the disk failed');
  const controller = new AbortController();
  async function* thenThis(ending: () => unknown) {
    yield twoParts;
    yield (await ending()) as Buffer;
  }

  test.each([
    ['one byte past the limit', () => Buffer.alloc(1), { code: 'TOO_LARGE' }],
    ['a chunk that is not bytes', () => 7, { code: 'INVALID_INPUT' }],
    ['an error of the source', () => Promise.reject(reason), reason],
    ['a refused part, while the source is waiting', () => new Promise(() => {}), { code: 'UNAUTHORIZED' }],
    ['an abort, while the source is waiting', () => new Promise(() => controller.abort(reason)), reason],
  ])('after %s', async (name, ending, expected) => {
    const { payloads, proxy, folder } = await setUp();
    if (name.includes('refused')) proxy.fail(403, { match: 'UploadPart' });
    const aborts: number[] = [];
    proxy.onRequest(async ({ operation }, forward) => {
      if (operation === 'AbortMultipartUpload') aborts.push(await forward());
    });
    const options = { maxBytes: twoParts.length, signal: name.includes('abort') ? controller.signal : undefined };
    const error = await payloads.upload(`${folder}a`, thenThis(ending), options).catch((error) => error);
    if (expected === reason) expect(error).toBe(reason);
    else expect(error).toMatchObject(expected);
    expect(aborts).toEqual([204]);
    expect(await payloads.head(`${folder}a`)).toBeUndefined();
  });
});

test.each([
  ['is missing', { key: 'nowhere' }],
  ['is longer', { size: small.length - 1 }],
  ['is shorter', { size: small.length + 1 }],
  ['has other bytes', { checksum: 1 }],
  ['has another etag', { checksum: undefined, etag: '"other"' }],
  ['has nothing to be checked against', { checksum: undefined }],
])('a download whose object %s fails before its last chunk', async (_, change) => {
  const { payloads, folder } = await setUp();
  const body = { ...(await payloads.upload(`${folder}a`, inChunks(small), { maxBytes })), ...change };
  let received = 0;
  const download = payloads.download(body).on('data', (chunk) => {
    received += chunk.length;
  });
  await expect(new Promise((end, fail) => download.on('end', end).on('error', fail))).rejects.toMatchObject({
    code: 'CORRUPT_PAYLOAD',
  });
  expect(received).toBeLessThan(Math.min(body.size, small.length));
});

test('a download never joins the halves of two objects', async () => {
  const { payloads, proxy, folder } = await setUp();
  const key = `${folder}a`;
  await payloads.put(key, small);
  const body = { key, size: small.length, etag: (await payloads.head(key))?.etag };
  expect((await buffer(payloads.download(body))).equals(small)).toBe(true);
  proxy.cutBody({ times: 1 });
  proxy.onRequest(async ({ headers }) => {
    if (headers.range) await payloads.put(key, randomBytes(small.length));
  });
  await expect(collect(payloads.download(body))).rejects.toThrow(/was replaced/);
});

async function presignedBody() {
  const fixture = await setUp();
  const key = `${fixture.folder}a`;
  await fixture.payloads.put(key, small);
  return { ...fixture, body: { key, size: small.length, etag: (await fixture.payloads.head(key))?.etag as string } };
}

/** A store whose replies to GET pass through `change`. */
function storeWith(proxy: Awaited<ReturnType<typeof setUp>>['proxy'], change: (reply: GetObjectOutput) => unknown) {
  const client = proxy.client();
  client.middlewareStack.add(
    (next) => async (args) => {
      const result = await next(args);
      await change(result.output);
      return result;
    },
    { step: 'initialize' },
  );
  return new S3Store({ bucket, client });
}

test('other bytes under the right etag fail a download', async () => {
  const { proxy, body } = await presignedBody();
  const payloads = storeWith(proxy, async (reply) => {
    await buffer(reply.Body as Readable);
    reply.Body = Readable.from([randomBytes(small.length)]);
  });
  await expect(collect(payloads.download(body))).rejects.toMatchObject({ code: 'CORRUPT_PAYLOAD' });
});

test.each([
  { ServerSideEncryption: 'aws:kms' },
  { SSECustomerAlgorithm: 'AES256' },
  { StorageClass: 'EXPRESS_ONEZONE' },
])('an etag that is no digest of the bytes is only compared (%j)', async (facts) => {
  const { proxy, body } = await presignedBody();
  const etag = `"${'0'.repeat(32)}"`;
  const payloads = storeWith(proxy, (reply) => Object.assign(reply, facts, { ETag: etag }));
  expect((await buffer(payloads.download({ ...body, etag }))).equals(small)).toBe(true);
});

test('a resumed download refuses a reply that starts elsewhere than it asked', async () => {
  const { proxy, body } = await presignedBody();
  proxy.cutBody({ times: 1 });
  const payloads = storeWith(proxy, async (reply) => {
    reply.ServerSideEncryption = 'aws:kms';
    if (!reply.ContentRange) return;
    const { length } = await buffer(reply.Body as Readable);
    reply.ContentRange = `bytes 0-${length - 1}/${small.length}`;
    reply.Body = Readable.from([small.subarray(0, length)]);
  });
  await expect(collect(payloads.download(body))).rejects.toMatchObject({ code: 'CORRUPT_PAYLOAD' });
});

test.each([1000, small.length + 1000])(
  'an object replaced by one of %i bytes fails a resumed download',
  async (size) => {
    const { payloads, proxy, body } = await presignedBody();
    proxy.cutBody({ times: 1 });
    proxy.onRequest(async ({ headers }) => {
      if (headers.range) await payloads.put(body.key, randomBytes(size));
    });
    await expect(collect(payloads.download(body))).rejects.toMatchObject({ code: 'CORRUPT_PAYLOAD' });
  },
);

test('any number of transfers share a signal with no warning, and leave no listener on it', async () => {
  const warned = vi.spyOn(process, 'emitWarning');
  onTestFinished(() => warned.mockRestore());
  const { payloads, folder } = await setUp();
  const { signal } = new AbortController();
  const transfers = Array.from({ length: 12 }, async (_, index) => {
    const stored = await payloads.upload(`${folder}${index}`, inChunks(small), { maxBytes, signal });
    await Promise.all([collect(payloads.download(stored, signal)), payloads.head(stored.key, { signal })]);
  });
  await Promise.all(transfers);
  expect(warned).not.toHaveBeenCalled();
  expect(getEventListeners(signal, 'abort')).toEqual([]);
});

test("an abort fails a download with the signal's reason, and leaves an unread one quiet", async () => {
  const { payloads, proxy } = await setUp();
  const controller = new AbortController();
  const reason = new Error('shutting down');
  const body = { key: 'a', size: 1 };
  const unread = payloads.download(body, controller.signal);
  proxy.onRequest(() => new Promise(() => controller.abort(reason)));
  await expect(collect(payloads.download(body, controller.signal))).rejects.toBe(reason);
  expect(unread.errored).toBeNull();
  await expect(collect(unread)).rejects.toBe(reason);
});

test.each(['drop', 'silence'])('transfers give up when all that they meet is %s', async (fault) => {
  const { payloads, proxy } = await setUp();
  vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout', 'performance'], shouldAdvanceTime: true });
  onTestFinished(() => void vi.useRealTimers());
  proxy.onRequest(() => {
    vi.advanceTimersByTime(fault === 'drop' ? 3000 : 20_000);
    return fault === 'drop' ? 'drop' : new Promise(() => {});
  });
  await expect(collect(payloads.download({ key: 'a', size: 1 }))).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  await expect(payloads.upload('a', inChunks(small), { maxBytes })).rejects.toMatchObject({ code: 'UNAVAILABLE' });
});
