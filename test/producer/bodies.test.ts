import { randomBytes } from 'node:crypto';
import { Readable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { expect, test } from 'vitest';
import { LIMITS } from '../../lib/core/limits.ts';
import {
  batchOf,
  codeOf,
  DAY,
  drained,
  large,
  lowerLimits,
  MINUTE,
  numbers,
  objectKeys,
  plain,
  proxiedQueue,
} from '../harness/queue.ts';
import { refillingStreams } from '../harness/streams.ts';

async function uploaded(queue, body) {
  const { upload, url, headers } = await queue.createUpload({ size: body.length });
  expect((await fetch(url, { method: 'PUT', headers, body })).status).toBe(200);
  return upload;
}

test('every kind of body comes back byte for byte', async () => {
  const { queue } = await plain();
  const [bytes, multipart] = [Buffer.from(numbers(256).map(Number)), randomBytes(5 * 2 ** 20 + 1)];
  const bodies = [
    ['', ''],
    [Readable.from([]), ''],
    [bytes, bytes],
    [new Uint16Array(new Uint8Array(bytes).buffer, 2, 2), bytes.subarray(2, 6)],
    [new Blob([bytes]), bytes],
    [null, 'null'],
    [{ a: 'é' }, '{"a":"é"}'],
    [large('x').subarray(1), large('x').subarray(1)],
    [large('y'), large('y')],
    [Readable.from([multipart.subarray(0, 7), multipart.subarray(7)]), multipart],
  ];
  await queue.enqueueBatch(batchOf(bodies.map(([body]) => body)));
  const seen = await drained(queue, async (message) => buffer(await message.stream()));
  expect(seen.map((body, index) => body.equals(Buffer.from(bodies[index][1])))).toEqual(bodies.map(() => true));
});

test('a body past the limit is TOO_LARGE, and a stream cannot be sent twice', async () => {
  lowerLimits({ bodyBytes: 10 });
  const { queue } = await plain();
  const stream = Readable.from(['123456', '789012']);
  expect(await codeOf(queue.enqueue(stream))).toBe('TOO_LARGE');
  expect(await codeOf(queue.enqueue(stream))).toBe('INVALID_INPUT');
  expect(await codeOf(queue.createUpload({ size: 11 }))).toBe('TOO_LARGE');
  expect(await drained(queue)).toEqual([]);
});

test('a segment within inlineBytes never touches S3, delayed or not', async () => {
  const { s3, queue } = await proxiedQueue({ inlineBytes: 1024 });
  await queue.enqueue('now');
  await queue.enqueue('later', { delayMs: DAY });
  expect(await drained(queue)).toEqual(['now']);
  expect(s3.requests).toEqual([]);
  await queue.enqueue('x'.repeat(1024));
  expect(s3.requests.map(({ operation }) => operation)).toEqual(['PutObject']);
});

test('a producer that has not heard of a change of inlineBytes stores a readable message', async () => {
  const { queue, direct } = await proxiedQueue({ inlineBytes: 1024 });
  await queue.enqueue('a');
  await direct.update({ inlineBytes: 0 });
  await queue.enqueue('b');
  await direct.update({ inlineBytes: 1024 });
  await queue.enqueue('c');
  expect(await drained(direct)).toEqual(['a', 'b', 'c']);
});

test('an upload becomes one message, and only once it has a body', async () => {
  const { queue } = await plain();
  expect(await codeOf(queue.enqueueUpload((await queue.createUpload({ size: 1 })).upload))).toBe('NOT_FOUND');
  const upload = await uploaded(queue, 'body');
  const { id } = await queue.enqueueUpload(upload);
  expect(await queue.enqueueUpload(upload)).toEqual({ id, duplicate: true });
  const calls = [queue.enqueueUpload(upload, { idempotencyKey: 'other' }), queue.enqueue('neighbour')];
  expect(await Promise.all(calls.map(codeOf))).toEqual(['NOT_FOUND', 'no error']);
  expect(await drained(queue)).toEqual(['body', 'neighbour']);
});

test('an upload that is never enqueued is deleted after a day and not before', async () => {
  const { line, queue, travelTo } = await proxiedQueue();
  const upload = await uploaded(queue, 'body');
  await travelTo(Date.now() + DAY - MINUTE);
  expect((await line.sweep()).deletedObjects).toBe(0);
  await travelTo(Date.now() + DAY + MINUTE);
  expect((await line.sweep()).deletedObjects).toBe(1);
  expect(await objectKeys(line)).toEqual([]);
  expect(await codeOf(queue.enqueueUpload(upload))).toBe('NOT_FOUND');
});

test('uploads past the quota are OVERLOADED, also when they are asked for at once', async () => {
  lowerLimits({ uploads: 5 });
  const { queue, travelTo } = await proxiedQueue();
  const codes = await Promise.all(numbers(20).map(() => codeOf(queue.createUpload({ size: 1 }))));
  expect(codes.sort()).toEqual([...Array(15).fill('OVERLOADED'), ...Array(5).fill('no error')]);
  expect(await codeOf(queue.enqueue(large('x')))).toBe('OVERLOADED');
  await travelTo(Date.now() + DAY + MINUTE);
  expect(await codeOf(queue.enqueue(large('x')))).toBe('no error');
});

const letters = async (message) => [...new Set(await message.text())].join('');

test.each([
  ['a buffer', () => Buffer.alloc(600_000)],
  ['a typed array', () => new Uint32Array(LIMITS.promptBodyBytes / 4)],
  ['an ArrayBuffer', () => new ArrayBuffer(600_000)],
  ['a SharedArrayBuffer', () => new SharedArrayBuffer(600_000)],
])('%s that is filled again after each call is stored as it was at the call', async (_, make) => {
  const { queue } = await plain();
  const body = make();
  const bytes = Buffer.from(body.buffer ?? body);
  await Promise.all([...'abc'].map((letter) => bytes.fill(letter) && queue.enqueue(body)));
  expect(await drained(queue, letters)).toEqual(['a', 'b', 'c']);
});

test('a buffer too large to copy fails its call if it changes while it waits or uploads', async () => {
  const { s3, queue, direct } = await proxiedQueue();
  const body = Buffer.alloc(5 * LIMITS.promptBodyBytes + 1, 'a');
  const waiting = codeOf(queue.enqueue(body));
  body.fill('b');
  expect(await waiting).toBe('INVALID_INPUT');
  const stop = s3.onRequest(() => void body.fill('c'));
  expect(await codeOf(queue.enqueue(body))).toBe('INVALID_INPUT');
  stop();
  await queue.enqueue(body);
  expect(await drained(direct, async (message) => body.equals(await message.bytes()))).toEqual([true]);
});

test.each([2, 2 * 2 ** 20])('a stream may use one buffer of %i bytes for all its chunks', async (size) => {
  const { queue } = await plain();
  const streams = (await refillingStreams(size))();
  await queue.enqueueBatch(batchOf(streams));
  const whole = [...'abc'].map((letter) => letter.repeat(size)).join('');
  expect(await drained(queue, async (message) => (await message.text()) === whole)).toEqual(streams.map(() => true));
});

test('a buffer too large to copy fails its call if it is transferred away', async () => {
  const { queue } = await plain();
  const body = new Uint8Array(LIMITS.promptBodyBytes + 1);
  const call = codeOf(queue.enqueue(body));
  structuredClone(body, { transfer: [body.buffer] });
  expect(await call).toBe('INVALID_INPUT');
  expect(await drained(queue)).toEqual([]);
});

test('a value or an option that is changed after the call is stored as it was', async () => {
  const { queue } = await plain();
  const [body, options] = [{ n: 1 }, { attributes: { a: '1' }, group: 'g', deliverAt: new Date(0) }];
  const call = queue.enqueue(body, options);
  [body.n, options.attributes.a, options.group] = [2, '2', 'h'];
  options.deliverAt.setTime(Date.now() + DAY);
  await call;
  const seen = await drained(queue, async ({ json, attributes, group }) => [await json(), attributes, group]);
  expect(seen).toEqual([[{ n: 1 }, { a: '1' }, 'g']]);
});

test('a batch with more large bodies than are copied fails from the first that changes', async () => {
  lowerLimits({ pendingBytes: LIMITS.sharedBodyBytes });
  const { queue } = await plain();
  const bodies = [large('a'), large('b'), large('c')];
  const call = queue.enqueueBatch(batchOf(bodies)).catch((error) => error);
  for (const changed of [0, 2]) bodies[changed].fill('x');
  expect((await call).results.map(({ error }) => error?.code)).toEqual([undefined, undefined, 'INVALID_INPUT']);
  expect(await drained(queue, letters)).toEqual(['a', 'b']);
});
