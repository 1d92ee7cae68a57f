import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { BatchError, createClient, PermanentError, RetryAfter } from 'bucketline/client';
import { expect, test } from 'vitest';
import { ADMIN, ALL_BYTES, cuttingProxy, received, testQueue } from '../http/fixture.ts';
import { consuming, emptied, refusal, remoteOf, scripted } from './fixture.ts';

test('every kind of body and option arrives as the library would store it', async () => {
  const { url, queue } = await testQueue();
  const options = { group: 'a +&=é', attributes: { 'x.y': '50%' }, deliverAt: new Date(0) };
  const awkward = { idempotencyKey: ' clé\n', attributes: { long: 'é'.repeat(2000) } };
  const send = async (target, idempotencyKey) => {
    for (const body of ['é', '', { a: 1 }, null, ALL_BYTES.subarray(3), new Blob(['b'], { type: 'text/csv' })]) {
      await target.enqueue(body, options);
    }
    await target.enqueue(new Blob([ALL_BYTES]).stream());
    await target.enqueue('awkward', { ...awkward, idempotencyKey });
    return (await received(queue)).map(({ id, ...message }) => message);
  };
  expect(await send(remoteOf(`${url}/`), awkward.idempotencyKey)).toEqual(await send(queue, 'another'));
});

test('a batch is split to fit, and large bodies go through S3 in their place', async () => {
  const { url, queue } = await testQueue();
  const large = randomBytes(5_000_000);
  const bodies = [...Array.from({ length: 1100 }, (_, index) => Buffer.from(`${index}`)), large, ALL_BYTES];
  const results = await remoteOf(url).enqueueBatch(bodies.map((body) => ({ body })));
  const messages = await received(queue);
  expect(messages.map(({ id }) => ({ id, duplicate: false }))).toEqual(results);
  expect(messages.every(({ body }, index) => body.equals(bodies[index]))).toBe(true);
});

test('an answer that is cut off after the message was stored leaves one message', async () => {
  const { url, queue } = await testQueue();
  const cut = new Set();
  const remote = remoteOf(await cuttingProxy(url, ({ url: path }) => !cut.has(path) && cut.add(path)));
  const results = [
    await remote.enqueue('one'),
    ...(await remote.enqueueBatch([{ body: 'two' }])),
    await remote.enqueue(new Uint8Array(4_600_000)),
  ];
  expect((await received(queue)).map(({ id }) => ({ id, duplicate: false }))).toEqual(results);
});

test("errors have the library's codes", async () => {
  const { url, queue } = await testQueue();
  const remote = remoteOf(url);
  const { id } = await remote.enqueue('one', { idempotencyKey: 'k' });
  expect(await remote.enqueue('one', { idempotencyKey: 'k' })).toEqual({ id, duplicate: true });
  await expect(remote.enqueue('two', { idempotencyKey: 'k' })).rejects.toMatchObject({ code: 'CONFLICT', id });
  await expect(remoteOf(url, { token: 'wrong' }).enqueue('')).rejects.toMatchObject({ code: 'UNAUTHORIZED' });
  await expect(createClient({ url, token: ADMIN }).queue('r').enqueue('')).rejects.toMatchObject({ code: 'NOT_FOUND' });
  const invalid = [[undefined], [Promise.resolve()], ['\uD800'], ['', { grup: 1 }], ['', { group: '\uD800' }]];
  for (const [body, options] of [...invalid, ['', { priority: 11 }], ['', { attributes: { a: {} } }]]) {
    await expect(remote.enqueue(body, options)).rejects.toMatchObject({ code: 'INVALID_INPUT' });
  }
  expect(await received(queue)).toHaveLength(1);
});

test('a batch that fails part-way tells what became of each message, and sends no more', async () => {
  const { url, queue } = await testQueue();
  await queue.enqueue('first', { idempotencyKey: 'k' });
  const batch = [{ body: 'a' }, { body: 'other', idempotencyKey: 'k' }, { body: new Uint8Array(4_000_000) }];
  const error = await remoteOf(url)
    .enqueueBatch(batch)
    .catch((thrown) => thrown);
  expect(error).toBeInstanceOf(BatchError);
  expect(error).toMatchObject({
    code: 'CONFLICT',
    results: [{ duplicate: false }, { error: { code: 'CONFLICT' } }, { error: { code: 'UNAVAILABLE' } }],
  });
  expect((await received(queue)).map(({ text }) => text)).toEqual(['first', 'a']);
});

test('a retry waits for Retry-After, and keeps its key', async () => {
  const stored = () => Response.json({ id: 'a', duplicate: false }, { status: 202 });
  const { remote, sent, settled } = scripted(refusal(429, 'OVERLOADED', '7'), stored);
  expect(await settled(remote.enqueue('one'))).toEqual({ id: 'a', duplicate: false });
  expect(sent[1].at - sent[0].at).toBeGreaterThanOrEqual(7000);
  expect(sent[1].key).toBe(sent[0].key);
});

test.each([
  ['UNAVAILABLE', refusal(503, 'UNAVAILABLE', '1')],
  ['OUTCOME_UNKNOWN', () => Promise.reject(new TypeError('fetch failed'))],
  ['OUTCOME_UNKNOWN', () => new Response('Gateway Timeout', { status: 504 })],
])('a call that runs out of time says %s, by whether any try could have been stored (%#)', async (code, first) => {
  const { remote, sent, settled } = scripted(first, refusal(503, 'UNAVAILABLE', '1'));
  expect(await settled(remote.enqueue('one'))).toMatchObject({ code });
  expect(sent.at(-1).at - sent[0].at).toBeLessThan(30_000);
});

test('what one try of a batch stored is still reported when the later tries fail', async () => {
  const failure = { code: 'UNAVAILABLE', detail: 'down' };
  const results = [{ id: 'a', duplicate: false }, { error: failure }];
  const partly = () => Response.json({ ...failure, results }, { status: 503 });
  const { remote, settled } = scripted(partly, refusal(503, 'UNAVAILABLE', '1'));
  expect(await settled(remote.enqueueBatch([{ body: 'a' }, { body: 'b' }]))).toMatchObject({
    code: 'UNAVAILABLE',
    results: [{ id: 'a' }, { error: { code: 'UNAVAILABLE' } }],
  });
});

test('a consumer keeps each group in order through failures', async () => {
  const { url, queue } = await testQueue({ ordering: 'group', retryDelayMs: 600_000, onExhausted: 'dead-letter' });
  const large = 'x'.repeat(600_000);
  await queue.enqueueBatch(['a1', 'b1', 'a2', 'b2'].map((name) => ({ body: { name, large }, group: name[0] })));
  const seen = { a: [], b: [] };
  const handler = async (message) => {
    const { name } = await message.json();
    seen[message.group].push(name);
    if (name === 'a1' && message.attempt === 1) throw new RetryAfter(0);
    if (name === 'b1') throw new PermanentError('never');
  };
  consuming(remoteOf(url), handler, { concurrency: 2, onError() {} });
  await emptied(queue);
  expect(seen).toEqual({ a: ['a1', 'a1', 'a2'], b: ['b1', 'b2'] });
  expect(await queue.deadLetters()).toMatchObject([{ group: 'b', error: 'never' }]);
});

test('a lease is taken, extended and finished by hand', async () => {
  const { url, queue } = await testQueue();
  await queue.enqueue(ALL_BYTES);
  const remote = remoteOf(url);
  const [message] = await remote.lease();
  expect(Buffer.from(await new Response(await message.stream()).arrayBuffer())).toEqual(ALL_BYTES);
  expect((await remote.extend(message.lease, { leaseMs: 600_000 })) - message.leaseExpiresAt).toBeGreaterThan(500_000);
  await remote.ack(message.lease);
  await expect(remote.ack(message.lease)).rejects.toMatchObject({ code: 'LEASE_LOST' });
});

const leased = () => Response.json({ messages: [{ id: 'a', lease: 'l', bodyBase64: '' }] });
const noContent = () => new Response(null, { status: 204 });

test('a lease is extended for as long as its handler runs, and stop waits for the handler', async () => {
  const { remote, sent, settled } = scripted(leased, noContent);
  let aborted;
  const consumer = remote.consume(async ({ signal }) => {
    void consumer.stop();
    await new Promise((resolve) => setTimeout(resolve, 95_000));
    aborted = signal.aborted;
  });
  await settled(consumer.done);
  expect(aborted).toBe(false);
  expect(sent.map(({ verb }) => verb)).toEqual(['leases', ...Array(9).fill('extend'), 'ack']);
});

test("a handler's signal is aborted when its lease runs out with the API out of reach", async () => {
  const { remote, sent, settled } = scripted(leased, noContent, () => Promise.reject(new TypeError('fetch failed')));
  let lost;
  const consumer = remote.consume(async ({ signal }) => {
    void consumer.stop();
    await once(signal, 'abort');
    lost = { afterMs: Date.now() - sent[1].at, code: signal.reason.code };
  });
  await settled(consumer.done);
  expect(lost).toEqual({ afterMs: 30_000, code: 'LEASE_LOST' });
  expect(sent.map(({ verb }) => verb)).not.toContain('ack');
});

test("a handler's signal is aborted when its lease is taken away", async () => {
  const { url, queue } = await testQueue({ retryDelayMs: 0 });
  const { id } = await queue.enqueue('one');
  const errors = [];
  let runs = 0;
  const handler = async ({ signal }) => {
    if (++runs === 1) await Promise.all([once(signal, 'abort'), queue.release(id)]);
  };
  consuming(remoteOf(url), handler, { leaseMs: 7500, onError: (error) => errors.push(error) });
  await emptied(queue);
  expect(runs).toBe(2);
  expect(errors).toMatchObject([{ code: 'LEASE_LOST', cause: { status: 409 } }]);
});

test('a consumer ends when its token is refused', async () => {
  const { url, token } = await testQueue();
  const consumer = remoteOf(url, { token: await token(['read']) }).consume(() => {});
  await expect(consumer.done).rejects.toMatchObject({ code: 'UNAUTHORIZED', status: 403 });
});

test('an invalid message late in a long batch refuses it before anything is stored', async () => {
  const { url, queue } = await testQueue();
  const good = Array(1001).fill({ body: '' });
  for (const bad of [{ body: '', priority: 11 }, { body: '', group: null }, { body: new Map() }]) {
    await expect(remoteOf(url).enqueueBatch([...good, bad])).rejects.toMatchObject({
      code: 'INVALID_INPUT',
      message: expect.stringMatching(/^Nothing was stored, .* index 1001\./),
    });
  }
  expect((await queue.stats()).waiting).toBe(0);
});

test('what only the queue can refuse is named by its place in the whole batch, with what was stored', async () => {
  const { url, queue } = await testQueue({ ordering: 'group' });
  const error = await remoteOf(url)
    .enqueueBatch([...Array(1001).fill({ body: '', group: 'g' }), { body: '' }])
    .catch((thrown) => thrown);
  expect(error.message).toMatch(/^1000 of 1002 .* The rest .* index 1001/);
  expect(error.results.filter((result) => 'id' in result)).toHaveLength((await queue.stats()).waiting);
});

test.each([
  ['batches', ''],
  ['uploads/', new Uint8Array(4_000_000)],
])('a batch that is aborted during a POST to %s tells what is stored and what may be', async (step, body) => {
  const { url } = await testQueue();
  const caller = new AbortController();
  let requests = 0;
  const abortingFetch = (address, init) => {
    if (++requests > 1 && address.includes(`/q/${step}`)) caller.abort();
    return fetch(address, init);
  };
  const batch = [...Array(1000).fill({ body: '' }), { body }, { body: new Uint8Array(4_000_000) }];
  const error = await remoteOf(url, { fetch: abortingFetch })
    .enqueueBatch(batch, { signal: caller.signal })
    .catch((thrown) => thrown);
  expect(error).toBeInstanceOf(BatchError);
  expect(error.code).toBe('OUTCOME_UNKNOWN');
  expect(error.results.slice(999)).toMatchObject([
    { duplicate: false },
    { error: { code: 'OUTCOME_UNKNOWN' } },
    { error: { code: 'UNAVAILABLE' } },
  ]);
});

test('a client or a batch of the wrong shape is told the right one', async () => {
  const url = 'http://127.0.0.1:1';
  expect(() => createClient(url)).toThrow('{ url, token }');
  const queue = createClient({ url, token: ADMIN }).queue('q');
  for (const batch of [['a'], [null]]) await expect(queue.enqueueBatch(batch)).rejects.toThrow('{ body, ...options }');
});
