import { once } from 'node:events';
import { request } from 'node:http';
import { json } from 'node:stream/consumers';
import { afterEach, expect, onTestFinished, test, vi } from 'vitest';
import { until } from '../harness/line.ts';
import { ADMIN, testQueue } from './fixture.ts';

const MIB = 1024 * 1024;
const LARGE = Buffer.alloc(4_000_000);

afterEach(() => vi.restoreAllMocks());

/** Sends a POST's headers and its first byte, and then nothing. */
function stalledPost(url, headers) {
  const outgoing = request(url, { method: 'POST', headers, agent: false }).on('error', () => {});
  onTestFinished(() => void outgoing.destroy());
  outgoing.write('{');
  return outgoing;
}

/** Makes the calls of one of the queue's methods wait until `resume`, unless `passes` picks them. */
function holding(queue, method, passes = (_) => false) {
  const original = queue[method];
  let resume;
  const resumed = new Promise((resolve) => (resume = resolve));
  const held = [];
  vi.spyOn(Object.getPrototypeOf(queue), method).mockImplementation(async function (...args) {
    if (!passes(args[0])) {
      held.push(args[0]);
      await resumed;
    }
    return original.apply(this, args);
  });
  onTestFinished(resume);
  return { held, resume };
}

test('the route, token, scope and query are checked before the body is asked for', async () => {
  const { url, token } = await testQueue();
  const bearer = (value) => ({ authorization: `Bearer ${value}` });
  for (const [path, headers, status] of [
    ['/nowhere', {}, 404],
    ['/queues/q/messages', {}, 401],
    ['/queues/q/batches', bearer('wrong'), 401],
    ['/queues/q/messages', bearer(await token(['read'])), 403],
    ['/queues/q/messages', bearer(await token(['enqueue'], ['other'])), 403],
    ['/queues/q/messages?priority=10', bearer(ADMIN), 400],
    ['/queues/q/messages', { ...bearer(ADMIN), 'content-encoding': 'gzip' }, 415],
  ]) {
    const outgoing = stalledPost(url + path, { ...headers, 'content-length': 4_000_000, expect: '100-continue' });
    const first = await Promise.race([once(outgoing, 'response'), once(outgoing, 'continue')]);
    expect(first[0]?.statusCode, path).toBe(status);
  }
});

test('large bodies fill a bounded memory, past which they get 429 while small ones pass', async () => {
  const { call, queue } = await testQueue();
  const { held, resume } = holding(queue, 'enqueue', (body) => body.length < 10);
  const bodyOf = (index) => (index % 2 ? LARGE : new Blob([LARGE]).stream());
  const posts = Array.from({ length: 16 }, (_, index) =>
    call('POST /queues/q/messages', { body: bodyOf(index), duplex: 'half' }),
  );
  await until(() => held.length >= 8);
  expect((await call('POST /queues/q/messages', { body: 'small' })).status).toBe(202);
  expect(await Promise.race(posts)).toMatchObject({ status: 429, body: { code: 'OVERLOADED' } });
  expect(held.length * LARGE.length).toBeLessThanOrEqual(48 * MIB);

  resume();
  const stored = (await Promise.all(posts)).filter(({ status }) => status === 202).length;
  expect((await queue.stats()).waiting).toBe(stored + 1);
});

test('a batch of many small messages counts for the memory that it takes once it is parsed', async () => {
  const { call, queue } = await testQueue();
  const { held, resume } = holding(queue, 'enqueueBatch');
  const batch = { json: { messages: Array(10_000).fill({ body: '' }) } };
  const posts = Array.from({ length: 12 }, () => call('POST /queues/q/batches', batch));
  expect((await Promise.race(posts)).status).toBe(429);
  expect(held.length).toBeLessThan(6);
  resume();
  await Promise.all(posts);
});

test.each([
  ['with a token', '/messages', { authorization: `Bearer ${ADMIN}`, 'content-length': 4_000_000 }],
  ['of webhooks', '/webhooks', {}],
])('stalled senders %s give way to those that wait for memory', async (_, path, headers) => {
  const { url, call } = await testQueue();
  const stalled = Array.from({ length: 20 }, () => stalledPost(`${url}/queues/q${path}`, headers));
  const [refusal] = await Promise.race(stalled.map((outgoing) => once(outgoing, 'response')));
  expect(await json(refusal)).toMatchObject({ code: 'OVERLOADED', detail: expect.stringContaining('slowly') });
  expect((await call('POST /queues/q/messages', { body: LARGE })).status).toBe(202);
});

test('listings take turns, and a lease whose bodies find no room costs no attempt', async () => {
  const { call, queue } = await testQueue();
  await queue.enqueue(Buffer.alloc(500_000));
  let resume;
  const resumed = new Promise((resolve) => (resume = resolve));
  onTestFinished(resume);
  let reading = 0;
  vi.spyOn(Object.getPrototypeOf(queue), 'peek').mockImplementation(async function* () {
    reading++;
    yield* await resumed.then(() => []);
  });
  const listings = Array.from({ length: 60 }, () => call('GET /queues/q/messages?limit=8'));
  await until(() => reading >= 48);
  expect((await call('POST /queues/q/leases', { json: { leaseMs: 10_000 } })).status).toBe(429);
  expect(reading).toBe(48);

  resume();
  await Promise.all(listings);
  expect((await call('POST /queues/q/leases')).body.messages).toMatchObject([{ attempt: 1 }]);
});

test('JSON is refused for its number of values however they are nested', async () => {
  const { call } = await testQueue();
  const body = `{"messages":[${Array(20_000).fill(`${'['.repeat(50)}${']'.repeat(50)}`)}]}`;
  expect(await call('POST /queues/q/batches', { body })).toMatchObject({ status: 413 });
});

test('concurrent polls of one queue claim a bounded number of messages', async () => {
  const { call, queue } = await testQueue();
  const { held, resume } = holding(queue, 'lease');
  const poll = () => call('POST /queues/q/leases', { json: { maxMessages: 100 } });
  const polls = Array.from({ length: 4 }, poll);
  await until(() => held.length === 4);
  resume();
  await Promise.all(polls);
  await poll();
  expect(held.map(({ maxMessages }) => maxMessages)).toEqual([100, 100, 1, 1, 100]);
});
