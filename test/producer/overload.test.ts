import { PassThrough, Readable } from 'node:stream';
import { setImmediate } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { until } from '../harness/line.ts';
import { batchOf, codeOf, drained, lowerLimits, numbers, plain, proxiedQueue } from '../harness/queue.ts';

const accepted = (count, of) => numbers(of).map((index) => (index < count ? 'no error' : 'OVERLOADED'));

test.each(['pendingCalls', 'pendingMessages'])(
  'calls past %s are OVERLOADED, over all queues and before any is open',
  async (limit) => {
    lowerLimits({ [limit]: 10 });
    const { line, queue } = await plain();
    const queues = [queue, await line.createQueue('other')];
    const codes = await Promise.all(numbers(30).map((body) => codeOf(queues[body % 2].enqueue(body))));
    expect(codes).toEqual(accepted(11, 30));
    await queue.enqueue('later');
    expect(await drained(queue)).toEqual(['0', '2', '4', '6', '8', '10', 'later']);
  },
);

test('a small call does not slip in behind a large one that was refused', async () => {
  lowerLimits({ pendingBytes: 100_000 });
  const { line, queue } = await plain();
  const other = await line.createQueue('other');
  const send = (to, size) => codeOf(to.enqueue(Buffer.alloc(size)));
  const calls = [send(other, 60_000), send(other, 60_000), send(queue, 60_000), send(queue, 1)];
  expect(await Promise.all(calls)).toEqual(accepted(2, 4));
  expect(await drained(queue)).toEqual([]);
});

test('attributes count towards the cap on bytes', async () => {
  lowerLimits({ pendingBytes: 20_000 });
  const { queue } = await plain();
  const calls = numbers(5).map((body) => codeOf(queue.enqueue(body, { attributes: { a: 'v'.repeat(4000) } })));
  expect((await Promise.all(calls)).at(-1)).toBe('OVERLOADED');
});

test('a burst that goes on while room comes free leaves no gap, and is refused without waiting for S3', async () => {
  lowerLimits({ pendingMessages: 3 });
  const { s3, queue, direct } = await proxiedQueue();
  const first = queue.enqueue('0');
  let finish;
  const finished = new Promise((resolve) => (finish = resolve));
  while (s3.requests.length === 0) await setImmediate();
  s3.onRequest(() => finished);
  const rest = numbers(3, 1).map((body) => queue.enqueue(body));
  expect(await codeOf(queue.enqueue('refused'))).toBe('OVERLOADED');
  await first;
  expect(await codeOf(queue.enqueue('behind it'))).toBe('OVERLOADED');
  finish();
  await Promise.all(rest);
  expect(await drained(direct)).toEqual(numbers(4));
});

test('a batch that is larger than the cap is stored, and leaves room for other calls', async () => {
  lowerLimits({ pendingMessages: 10, pendingBytes: 10_000 });
  const { queue } = await plain();
  await Promise.all([queue.enqueue('0'), queue.enqueueBatch(batchOf(numbers(200, 1))), queue.enqueue('201')]);
  expect(await drained(queue)).toEqual(numbers(202));
});

test('a connection reads only so many streams at once, over all its queues and partitions', async () => {
  lowerLimits({ streamedUploads: 2 });
  const { line, queue } = await plain({ ordering: 'none', partitions: 4 });
  const queues = [queue, await line.createQueue('other')];
  let [reading, most] = [0, 0];
  async function* stream(text) {
    most = Math.max(most, ++reading);
    yield text;
    await queue.info();
    reading--;
  }
  await Promise.all(numbers(12).map((text) => queues[text % 2].enqueue(stream(text))));
  expect(most).toBeLessThanOrEqual(2);
  expect(await drained(queues[1])).toEqual(['1', '3', '5', '7', '9', '11']);
});

test('a stream that waits behind silent ones is OVERLOADED, and can be sent again', async () => {
  lowerLimits({ streamedUploads: 1 });
  const { line, queue } = await plain();
  const other = await line.createQueue('other');
  let speak;
  async function* silent() {
    yield await new Promise((resolve) => (speak = resolve));
  }
  const first = queue.enqueue(silent());
  await until(() => speak);
  const stream = Readable.from(['waited']);
  line.stores.timeoutMs = 1000;
  expect(await codeOf(other.enqueue(stream))).toBe('OVERLOADED');
  line.stores.timeoutMs = 10_000;
  speak('first');
  await Promise.all([first, other.enqueue(stream)]);
  expect(await drained(other)).toEqual(['waited']);
});

test('streams that wait for their turn fail with the one that finds S3 down, and not one after another', async () => {
  lowerLimits({ streamedUploads: 1 });
  const { s3, queue } = await proxiedQueue({ ordering: 'none', partitions: 4 }, { timeoutMs: 3000 });
  s3.down();
  const codes = await Promise.all(numbers(8).map((text) => codeOf(queue.enqueue(Readable.from([text])))));
  expect(codes).toEqual(Array(8).fill('UNAVAILABLE'));
  expect(new Set(s3.requests.map(({ key }) => key)).size).toBeLessThanOrEqual(2);
});

test('a silent stream whose call has failed leaves room for another', async () => {
  lowerLimits({ streamedUploads: 2 });
  const { queue } = await plain();
  const [first, behind] = [new PassThrough(), new PassThrough()];
  const calls = [first, behind].map((stream) => codeOf(queue.enqueue(stream)));
  expect(await calls[1]).toBe('UNAVAILABLE');
  await queue.enqueue(Readable.from(['urgent']), { priority: 1 });
  first.end('first');
  await calls[0];
  expect(await drained(queue)).toEqual(['urgent', 'first']);
});
