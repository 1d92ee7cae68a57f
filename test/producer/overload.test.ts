import { setImmediate } from 'node:timers/promises';
import { expect, test } from 'vitest';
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
