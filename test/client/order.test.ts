import { Readable } from 'node:stream';
import { createClient } from 'bucketline/client';
import { expect, test } from 'vitest';
import { HTTP_LIMITS } from '../../lib/core/http-limits.ts';
import { override } from '../harness/queue.ts';
import { refillingStreams } from '../harness/streams.ts';
import { ADMIN, received, testQueue } from '../http/fixture.ts';
import { refusal, remoteOf, scripted } from './fixture.ts';

const codesOf = async (calls) =>
  (await Promise.allSettled(calls)).map(({ reason }) => reason?.code ?? reason ?? 'stored');
const textsOf = async (queue) => (await received(queue)).map(({ text }) => text.slice(0, 8).trim());

test('calls that are not awaited keep their order, through any handle, in few requests', async () => {
  const { url, queue } = await testQueue();
  let requests = 0;
  const failingOnce = (...args) => (++requests === 1 ? Promise.reject(new TypeError('fetch failed')) : fetch(...args));
  const client = createClient({ url, token: ADMIN, fetch: failingOnce });
  const numbers = Array.from({ length: 100 }, (_, index) => `${index}`);
  const results = await Promise.all([
    client.queue('q').enqueue('large'.padEnd(5_000_000)),
    client.queue('q').enqueue(new Blob(['stream']).stream()),
    client.queue('q').enqueueBatch([{ body: 'a' }, { body: 'b' }]),
    ...numbers.map((body) => client.queue('q').enqueue(body, { group: body })),
  ]);
  const messages = await received(queue);
  expect(messages.map(({ text }) => text.trim())).toEqual(['large', 'stream', 'a', 'b', ...numbers]);
  expect(messages.map(({ id }) => ({ id, duplicate: false }))).toEqual(results.flat());
  expect(requests).toBeLessThan(12);
});

test('when an outage fails a call, the calls behind it fail without being sent', async () => {
  const { remote, sent, settled } = scripted(refusal(503, 'UNAVAILABLE', '1'));
  const first = remote.enqueue('a', { group: 'g', idempotencyKey: 'a' });
  const behind = [remote.enqueueBatch([{ body: 'b', group: 'g' }]), remote.enqueue('c', { group: 'g' })];
  expect(await settled(codesOf([first, ...behind]))).toEqual(Array(3).fill('UNAVAILABLE'));
  expect(new Set(sent.map(({ key }) => key))).toEqual(new Set(['a']));
});

test('a call that is refused or aborted fails alone, with its own error', async () => {
  const { url, queue } = await testQueue({ ordering: 'group' });
  const remote = remoteOf(url);
  const group = 'g';
  const { id } = await remote.enqueue('first', { group, idempotencyKey: 'k' });
  const caller = new AbortController();
  const calls = [
    remote.enqueue('a', { group }),
    remote.enqueue('no group'),
    remote.enqueue('aborted', { group, signal: caller.signal }),
    remote.enqueue(new Map(), { group }),
    remote.enqueue('b', { group }),
  ];
  caller.abort('aborted');
  expect(await codesOf(calls)).toEqual(['stored', 'INVALID_INPUT', 'aborted', 'INVALID_INPUT', 'stored']);

  const [c, conflict, d] = await Promise.allSettled(
    ['c', 'k', 'd'].map((key) => remote.enqueue(key, { group, idempotencyKey: key })),
  );
  expect([c.value, conflict.reason, d.value]).toMatchObject([
    { duplicate: false },
    { code: 'CONFLICT', id },
    { duplicate: false },
  ]);
  expect(await textsOf(queue)).toEqual(['first', 'a', 'b', 'c', 'd']);
});

test('a call stores what its buffer and options held when it was made', async () => {
  const { url, queue } = await testQueue();
  const remote = remoteOf(url);
  const buffer = Buffer.alloc(600_000);
  const attributes = {};
  const calls = [...'abc'].map((letter, index) => {
    attributes.letter = letter;
    buffer.fill(letter);
    return index === 1 ? remote.enqueueBatch([{ body: buffer, attributes }]) : remote.enqueue(buffer, { attributes });
  });
  await Promise.all(calls);
  expect((await received(queue)).map(({ text, attributes }) => text.at(-1) + attributes.letter)).toEqual([
    'aa',
    'bb',
    'cc',
  ]);
});

test.each([
  ['large', () => new Uint8Array(3_000_000), 50],
  ['small', () => '', 20_100],
])('past a bound on the %s messages that it holds, the client refuses all later calls', async (_, bodyOf, count) => {
  const stored = { id: 'a', duplicate: false };
  const fetch = async () => Response.json({ ...stored, results: Array(1000).fill(stored) });
  const remote = remoteOf('http://127.0.0.1:1', { fetch });
  const codes = await codesOf([...Array.from({ length: count }, () => remote.enqueue(bodyOf())), remote.enqueue('')]);
  expect(codes.filter((code, index) => code !== codes[index - 1])).toEqual(['stored', 'OVERLOADED']);
  expect(await remote.enqueue(new Uint8Array(1))).toEqual(stored);
});

test('a stream that gives nothing does not hold up the calls behind it for ever', async () => {
  const { remote, sent, settled } = scripted(() => Response.json({ id: 'a', duplicate: false }));
  const calls = [remote.enqueue(new ReadableStream()), remote.enqueue('behind')];
  expect(await settled(codesOf(calls))).toEqual(['UNAVAILABLE', 'UNAVAILABLE']);
  expect(sent).toEqual([]);
});

test('a stream may use one buffer for all its chunks', async () => {
  const { url, queue } = await testQueue();
  const streams = (await refillingStreams(2))();
  await remoteOf(url).enqueueBatch(streams.map((body) => ({ body })));
  expect(await textsOf(queue)).toEqual(streams.map(() => 'aabbcc'));
});

test('a stream that is sent again is refused, and is not stored as an empty body', async () => {
  const { url, queue } = await testQueue();
  const remote = remoteOf(url);
  for (const stream of [Readable.from(['node']), new Blob(['web']).stream()]) {
    await remote.enqueue(stream);
    expect(await codesOf([remote.enqueue(stream)])).toEqual(['INVALID_INPUT']);
  }
  expect(await textsOf(queue)).toEqual(['node', 'web']);
});

test('a batch that takes several requests stores its higher priorities first', async () => {
  const { url, queue } = await testQueue();
  const seen = [];
  const drainingAfterEach = async (...args) => {
    const response = await fetch(...args);
    seen.push(...(await received(queue)));
    return response;
  };
  const batch = Array.from({ length: 1001 }, (_, index) => ({ body: `${index}`, priority: index === 1000 ? 9 : 0 }));
  const results = await remoteOf(url, { fetch: drainingAfterEach }).enqueueBatch(batch);
  expect(seen.slice(0, 2).map(({ text }) => text)).toEqual(['1000', '0']);
  expect(seen.map(({ text }) => results[text].id)).toEqual(seen.map(({ id }) => id));
});

test('a caller that retries a refused call at once does not keep the earlier ones from being answered', async () => {
  override(HTTP_LIMITS, { clientMessages: 1 });
  const { url, queue } = await testQueue();
  const remote = remoteOf(url);
  const first = remote.enqueue('first');
  for (let tries = 0; tries < 100_000; tries++) {
    if ((await codesOf([remote.enqueue('second')]))[0] === 'stored') break;
  }
  await first;
  expect(await textsOf(queue)).toEqual(['first', 'second']);
});
