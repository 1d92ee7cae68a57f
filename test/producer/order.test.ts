import { Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { until } from '../harness/line.ts';
import {
  batchOf,
  codeOf,
  drained,
  isAppend,
  large,
  lowerLimits,
  numbers,
  plain,
  proxiedQueue,
} from '../harness/queue.ts';

async function* gated(gate, text) {
  yield text;
  await gate;
}

function gate() {
  let open;
  return Object.assign(new Promise((resolve) => (open = resolve)), { open });
}

test('calls that are not awaited keep their order and share segments, whatever the handle or body', async () => {
  const { line, s3, direct } = await proxiedQueue();
  const slow = gate();
  const calls = numbers(300).map((text, index) => {
    if (index === 5) return line.queue('q').enqueue(gated(slow, text));
    if (index % 100 === 50) return line.queue('q').enqueue(Readable.from([text]));
    return index % 3 ? line.queue('q').enqueue(text) : line.queue('q').enqueueBatch([{ body: text }]);
  });
  await calls[4];
  await until(() => s3.requests.filter(({ key }) => key.includes('/objects/')).length === 3);
  expect(await drained(direct)).toEqual(numbers(5));
  slow.open();
  await Promise.all(calls);
  expect(await drained(direct)).toEqual(numbers(295, 5));
  expect(s3.requests.length).toBeLessThan(12);
});

test('a buffer may be filled again as soon as the call has been made', async () => {
  const { queue } = await plain();
  const buffer = Buffer.alloc(1);
  await Promise.all(numbers(10).map((digit) => queue.enqueue(buffer.fill(digit))));
  expect(await drained(queue)).toEqual(numbers(10));
});

test('more streams than the quota of uploads wait their turn', async () => {
  lowerLimits({ uploads: 33 });
  const { queue } = await plain();
  const slow = gate();
  const calls = [gated(slow, '0'), ...numbers(39, 1).map((text) => Readable.from([text]))].map((body) =>
    queue.enqueue(body),
  );
  slow.open();
  await Promise.all(calls);
  expect(await drained(queue)).toEqual(numbers(40));
});

test('a stream that stops giving holds later calls only until their deadline or signal', async () => {
  const { line, queue } = await plain();
  const [started, slow] = [gate(), gate()];
  async function* stalling() {
    started.open();
    yield* gated(slow, 'stream');
  }
  const stream = queue.enqueue(stalling());
  await started;
  const aborting = new AbortController();
  const aborted = queue.enqueue('aborted', { signal: aborting.signal }).catch((error) => error);
  const held = [queue.enqueue('held'), queue.enqueue(large('x')), queue.enqueueBatch(batchOf(numbers(3)))].map(codeOf);
  aborting.abort(new Error('No longer wanted'));
  expect(await aborted).toMatchObject({ code: 'UNAVAILABLE', cause: aborting.signal.reason });
  // Short only for now, so that a busy machine cannot fail the calls that should succeed.
  line.stores.timeoutMs = 200;
  expect(await Promise.all(held)).toEqual(['UNAVAILABLE', 'UNAVAILABLE', 'UNAVAILABLE']);
  line.stores.timeoutMs = 10_000;
  const after = queue.enqueue('after');
  slow.open();
  await Promise.all([stream, after]);
  expect(await drained(queue)).toEqual(['stream', 'after']);
});

test('a stream that fails or is aborted stores nothing, and those behind it go on', async () => {
  const { queue } = await plain();
  async function* broken() {
    yield 'half';
    throw new Error('The disk is gone');
  }
  const aborting = new AbortController();
  const calls = [
    queue.enqueue(broken()),
    queue.enqueue(gated(gate(), 'never'), { signal: aborting.signal }),
    queue.enqueue('next'),
  ].map(codeOf);
  await calls[0];
  aborting.abort();
  expect(await Promise.all(calls)).toEqual(['UNAVAILABLE', 'UNAVAILABLE', 'no error']);
  expect(await drained(queue)).toEqual(['next']);
});

test('calls keep their order into a queue that was deleted and created again under a warm connection', async () => {
  const { queue, other, direct } = await proxiedQueue();
  await queue.enqueue('old', { idempotencyKey: 'key' });
  await other.deleteQueue('q');
  await other.createQueue('q');
  const results = await Promise.all([
    queue.enqueueBatch(batchOf(numbers(1500))),
    queue.enqueue('1500', { idempotencyKey: 'key' }),
    queue.enqueue(Readable.from(['1501'])),
    queue.enqueueBatch(batchOf(['1502'])),
    queue.enqueue('1503'),
  ]);
  expect(results[1].duplicate).toBe(false);
  expect(await drained(direct)).toEqual(numbers(1504));
});

test.each([
  ['a batch, lower first', (queue) => queue.enqueueBatch([{ body: 'low' }, { body: 'high', priority: 9 }])],
  ['a batch, higher first', (queue) => queue.enqueueBatch([{ body: 'high', priority: 9 }, { body: 'low' }])],
  ['a long batch', (queue) => queue.enqueueBatch([...batchOf(numbers(1500)), { body: large('h'), priority: 9 }])],
  ['two calls', (queue) => Promise.all([queue.enqueue(large('h'), { priority: 9 }), queue.enqueue('low')])],
])('a lower priority is not stored before a higher one: %s', async (_, send) => {
  const { zk, s3, queue } = await proxiedQueue();
  const priorities = [];
  zk.onRequest((request) => {
    if (isAppend(request))
      priorities.push(request.ops.find(({ path }) => path.endsWith('/e-')).path.match(/log\/(\d)/)[1]);
  });
  s3.onRequest(({ key }) => (key.split('/')[3] === '9' ? sleep(200) : undefined));
  await send(queue);
  expect(priorities.join('')).toMatch(/^90+$/);
});

test('a higher priority does not wait for an earlier stream of a lower one', async () => {
  const { queue } = await plain();
  const slow = gate();
  const stream = queue.enqueue(gated(slow, 'stream'));
  await queue.enqueue('urgent', { priority: 1 });
  expect(await drained(queue)).toEqual(['urgent']);
  slow.open();
  await stream;
});

test('calls that wait behind a stream go by when each was due, a delay counting from its call', async () => {
  const { queue } = await plain();
  const slow = gate();
  const calls = [
    queue.enqueue(gated(slow, 'a')),
    queue.enqueueBatch([
      { body: 'd', delayMs: 300 },
      { body: 'c', deliverAt: new Date(Date.now() + 200) },
      { body: 'b' },
    ]),
  ];
  await sleep(500);
  calls.push(queue.enqueue('e'), queue.enqueue('g', { delayMs: 100 }), queue.enqueue('f', { deliverAt: new Date(0) }));
  await sleep(200);
  expect(await drained(queue)).toEqual([]);
  slow.open();
  await Promise.all(calls);
  expect((await drained(queue)).join('')).toBe('abcdefg');
});

test('a message that is due at its call keeps its place, however far ZooKeeper is', async () => {
  const { zk, through } = await proxiedQueue({ inlineBytes: 4096 });
  // A distant ZooKeeper leaves its time in doubt by as much.
  zk.delay(40);
  const queue = (await through()).queue('q');
  await queue.info();
  await queue.enqueueBatch([{ body: 'a', deliverAt: new Date() }, { body: 'b' }]);
  expect(await drained(queue)).toEqual(['a', 'b']);
});
