import { randomBytes } from 'node:crypto';
import { expect, test } from 'vitest';
import { testS3 } from '../admin/diagnosis-fixture.ts';
import { testLine, until } from '../harness/line.ts';
import { largeKeys, testQueue } from '../http/fixture.ts';
import { consuming, emptied, remoteOf } from './fixture.ts';

const LARGE = randomBytes(600_000);
const CORRUPT = { code: 'CORRUPT_PAYLOAD' };

const STORED = {
  enqueued: (queue) => queue.enqueue(LARGE),
  async uploaded(queue) {
    const { upload, url, headers } = await queue.createUpload({ size: LARGE.length });
    await fetch(url, { method: 'PUT', headers, body: LARGE });
    await queue.enqueueUpload(upload);
  },
};

const DAMAGE = {
  replaced: (s3, key) => s3.put(key, randomBytes(LARGE.length)),
  shortened: (s3, key) => s3.put(key, LARGE.subarray(1)),
  lengthened: (s3, key) => s3.put(key, Buffer.concat([LARGE, LARGE])),
  emptied: (s3, key) => s3.put(key, Buffer.alloc(0)),
  deleted: (s3, key) => s3.delete([key]),
};

/** A server whose presigned addresses lead through a proxy that can fail. */
async function behindProxy(settings) {
  const s3 = await testS3();
  const api = await testQueue(settings, { line: await testLine({ s3: s3.client() }) });
  await api.queue.enqueue(LARGE);
  return { ...api, s3, presigned: { match: ({ query }) => 'X-Amz-Signature' in query } };
}

test.each(Object.keys(STORED))('every reader of a large body that was %s checks it', async (stored) => {
  const { url, line, queue } = await testQueue();
  await STORED[stored](queue);
  const [message] = await remoteOf(url).lease();
  expect(LARGE.equals(await message.bytes())).toBe(true);
  const [key] = await largeKeys(line);
  for (const [name, damage] of Object.entries(DAMAGE)) {
    await damage(line.stores.s3, key);
    for (const reader of ['bytes', 'text', 'json'])
      await expect(message[reader](), name).rejects.toMatchObject(CORRUPT);
    let given = 0;
    const streaming = async () => {
      for await (const chunk of await message.stream()) given += chunk.length;
    };
    await expect(streaming(), name).rejects.toMatchObject(CORRUPT);
    expect(given).toBeLessThan(LARGE.length);
  }
});

test('a small body that was changed on its way is refused', async () => {
  const { url, queue } = await testQueue();
  await queue.enqueue('one');
  const altering = async (...args) =>
    new Response((await (await fetch(...args)).text()).replace(btoa('one'), btoa('two')));
  const [message] = await remoteOf(url, { fetch: altering }).lease();
  await expect(message.text()).rejects.toMatchObject(CORRUPT);
});

test('a damaged body exhausts its message at once, even if the handler swallows the error', async () => {
  const { url, line, queue } = await testQueue({ onExhausted: 'dead-letter' });
  await queue.enqueue(LARGE);
  await DAMAGE.replaced(line.stores.s3, (await largeKeys(line))[0]);
  const errors = [];
  consuming(remoteOf(url), (message) => message.bytes().catch(() => {}), { onError: (error) => errors.push(error) });
  await emptied(queue);
  expect(await queue.deadLetters()).toMatchObject([{ attempts: 1, error: expect.stringMatching(/^CORRUPT_PAYLOAD/) }]);
  expect(errors).toMatchObject([CORRUPT]);
});

test('an outage of S3 costs no attempt, whatever the handler makes of the error', async () => {
  const { url, queue, s3, presigned } = await behindProxy({ maxAttempts: 1 });
  s3.fail(503, presigned);
  const attempts = [];
  const handler = async (message) => {
    if (attempts.push(message.attempt) === 2) s3.up();
    await message.bytes().catch(() => Promise.reject(new Error('something else')));
  };
  consuming(remoteOf(url), handler, { onError() {} });
  await until(async () => attempts.length === 2 || (await queue.stats()).blockedGroups > 0);
  expect(attempts).toEqual([1, 1]);
  await emptied(queue);
});

test('a download that is cut goes on where it stopped', async () => {
  const { url, s3, presigned } = await behindProxy({});
  const [message] = await remoteOf(url).lease();
  s3.cutBody({ ...presigned, times: 2 });
  expect(LARGE.equals(await message.bytes())).toBe(true);
});

test('a download that gets no answer ends', async () => {
  const { url, s3 } = await behindProxy({});
  const [message] = await remoteOf(url, { timeoutMs: 2000 }).lease();
  s3.silence();
  await expect(message.bytes()).rejects.toMatchObject({ code: 'UNAVAILABLE' });
});

test('a body is read after the credentials that signed its first address have ended', async () => {
  const { url, queue } = await testQueue();
  await queue.enqueue(LARGE);
  const expiring = async (address, init) => {
    if (address.includes('first=')) return new Response('<Code>ExpiredToken</Code>', { status: 400 });
    const response = await fetch(address, init);
    return address.endsWith('/leases') ? new Response((await response.text()).replace('?', '?first=&')) : response;
  };
  const [message] = await remoteOf(url, { fetch: expiring }).lease();
  expect(LARGE.equals(await message.bytes())).toBe(true);
});
