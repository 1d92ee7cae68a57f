import { randomBytes } from 'node:crypto';
import { crc32 } from 'node:zlib';
import { afterEach, expect, test, vi } from 'vitest';
import { testS3 } from '../admin/diagnosis-fixture.ts';
import { testLine } from '../harness/line.ts';
import { largeKeys, testApi, testQueue } from './fixture.ts';

const LEASES = 'POST /queues/q/leases';
const LARGE = randomBytes(600_000);
const download = async (url) => Buffer.from(await (await fetch(url)).arrayBuffer());

afterEach(() => vi.useRealTimers());

test("a lease carries its body's CRC-32, or the ETag of a presigned upload", async () => {
  const { call, queue } = await testQueue({ ordering: 'none' });
  await queue.enqueueBatch([{ body: 'small' }, { body: LARGE }]);
  const { upload, url, headers } = await queue.createUpload({ size: LARGE.length });
  const etag = (await fetch(url, { method: 'PUT', headers, body: LARGE })).headers.get('etag');
  await queue.enqueueUpload(upload);
  const { messages } = (await call(LEASES, { json: { maxMessages: 3 } })).body;
  expect(messages).toMatchObject([{ checksum: crc32('small') }, { checksum: crc32(LARGE) }, { etag }]);
});

test("a large body's first address outlasts the lease that it came with", async () => {
  const { call, line, queue } = await testQueue();
  await queue.enqueue(LARGE);
  const { s3 } = line.stores;
  const presign = s3.presignDownload.bind(s3);
  s3.presignDownload = (...args) => {
    vi.setSystemTime(Date.now() - 86_400_000);
    return presign(...args).finally(() => vi.useRealTimers());
  };
  const [{ bodyUrl }] = (await call(LEASES)).body.messages;
  expect((await download(bodyUrl)).equals(LARGE)).toBe(true);
});

test('any instance signs a new address for a large body, for as long as the lease is held', async () => {
  const { call, line, queue } = await testQueue();
  const other = await testApi({ line: await testLine({ root: line.root }) });
  await queue.enqueue(LARGE);
  const [{ lease }] = (await call(LEASES)).body.messages;
  const extended = await other.call(`${LEASES}/${lease}/extend`);
  expect((await download(extended.headers.get('bucketline-body-url'))).equals(LARGE)).toBe(true);
  const { bodyUrl } = (await other.call(`GET /queues/q/leases/${lease}`)).body;
  expect((await download(bodyUrl)).equals(LARGE)).toBe(true);
  await call(`${LEASES}/${lease}/ack`);
  expect((await call(`GET /queues/q/leases/${lease}`)).body.code).toBe('LEASE_LOST');
});

test('while S3 is down a lease can be extended, and released at no cost in attempts', async () => {
  const { call, line, queue } = await testQueue({ maxAttempts: 1 });
  const s3 = await testS3();
  const other = await testApi({ line: await testLine({ root: line.root, s3: s3.client() }) });
  await queue.enqueue(LARGE);
  const [{ lease }] = (await call(LEASES)).body.messages;
  s3.silence();
  expect((await other.call(`${LEASES}/${lease}/extend`)).status).toBe(204);
  expect((await other.call(`${LEASES}/${lease}/release`)).status).toBe(204);
  expect((await other.call(`${LEASES}/${lease}/release`)).body.code).toBe('LEASE_LOST');
  expect((await call(LEASES, { json: { waitMs: 20_000 } })).body.messages).toMatchObject([{ attempt: 1 }]);
});

test('a listing shows no preview of a damaged body, wherever the damage is', async () => {
  const { call, line, queue } = await testQueue();
  await queue.enqueue(LARGE);
  const [key] = await largeKeys(line);
  await line.stores.s3.put(key, Buffer.concat([Buffer.from('other'), LARGE.subarray(5)]));
  await queue.enqueue(LARGE);
  const [damaged, sound] = (await call('GET /queues/q/messages')).body.messages;
  expect(damaged).not.toHaveProperty('previewBase64');
  expect(damaged.damaged).toBe(true);
  expect(sound.previewBase64).toBe(LARGE.subarray(0, 16_384).toString('base64'));
});

test("a failure's stack is listed with the blocked message and with the dead letter", async () => {
  const { call, queue } = await testQueue();
  const { id } = await queue.enqueue('one');
  const [{ lease }] = (await call(LEASES)).body.messages;
  await call(`${LEASES}/${lease}/fail`, { json: { error: 'no', stack: 'at here', permanent: true } });
  expect((await call('GET /queues/q/blocked')).body.messages).toMatchObject([{ stack: 'at here' }]);
  await queue.skip(id);
  expect((await call('GET /queues/q/dead-letters')).body.messages).toMatchObject([{ stack: 'at here' }]);
});
