import { expect, test } from 'vitest';
import { LIMITS } from '../../lib/core/limits.ts';
import { PermanentError, RetryAfter } from '../../lib/index.ts';
import { until } from '../harness/line.ts';
import { aborted, drained, fill, HOUR_MS, numbered, settled, testQueue } from './fixture.ts';

test('retries wait longer each time, and the last failure blocks the queue with its error', async () => {
  const { queue } = await testQueue({ maxAttempts: 4, retryDelayMs: 40 });
  const [id] = await fill(queue, ['a', 'b']);
  const times: number[] = [];
  const exhausted: boolean[] = [];
  queue
    .consume(({ attempt }) => {
      times.push(performance.now());
      throw new Error(`Attempt\n${attempt}`);
    })
    .on('failed', (_message, _error, last) => exhausted.push(last));
  await until(() => exhausted.length === 4);
  expect(exhausted).toEqual([false, false, false, true]);
  for (const [index, least] of [40, 80, 160].entries()) {
    expect((times[index + 1] as number) - (times[index] as number)).toBeGreaterThanOrEqual(least - 1);
  }
  expect(await queue.blocked()).toMatchObject([{ id, attempts: 4, error: 'Attempt 4' }]);
});

test('RetryAfter sets the delay, and PermanentError skips the retries', async () => {
  const { queue } = await testQueue({ retryDelayMs: HOUR_MS, onExhausted: 'dead-letter' });
  await fill(queue, ['a']);
  const times: number[] = [];
  queue.consume(({ attempt }) => {
    times.push(performance.now());
    throw attempt === 1 ? new RetryAfter(100) : new PermanentError('Never');
  });
  await settled(queue, { dead: 1, waiting: 0 });
  expect((times[1] as number) - (times[0] as number)).toBeGreaterThanOrEqual(99);
  expect(await queue.deadLetters()).toMatchObject([{ attempts: 2, error: 'Never' }]);
});

test('a handler may throw anything', async () => {
  const { queue } = await testQueue({ ordering: 'none', maxAttempts: 1 });
  const thrown = [undefined, null, Object.create(null), Symbol('s'), '\0\ud800'.repeat(1000)];
  await fill(queue, numbered(thrown.length));
  await queue.drain(async ({ json }) => Promise.reject(thrown[await json<number>()]));
  expect(await queue.stats()).toMatchObject({ dead: thrown.length, waiting: 0 });
});

test('a handler past handlerTimeoutMs is aborted and charged, and one that hangs does not keep its slot', async () => {
  const { queue } = await testQueue({ handlerTimeoutMs: 100, retryDelayMs: 0 });
  await fill(queue, ['a']);
  const reasons: unknown[] = [];
  const result = await queue.drain(async (message) => {
    if (message.attempt > 1) return;
    await aborted(message);
    reasons.push(message.signal.reason.code);
    await new Promise(() => {});
  });
  expect(reasons).toEqual(['TIMEOUT']);
  expect(result).toEqual({ completed: 1, failed: 1, remaining: 0 });
});

test('what is stored of a message does not grow as it fails 1,000 times', async () => {
  const { queue, tree, stored } = await testQueue({ maxAttempts: 2000, retryDelayMs: 0 });
  await fill(queue, ['a']);
  const sizes: number[] = [];
  await queue.drain(async ({ attempt }) => {
    if (attempt === 2 || attempt === 1001) {
      sizes.push((await tree(stored.paths.partitions)).reduce((sum, { bytes }) => sum + bytes + 100, 0));
    }
    if (attempt <= 1000) throw new Error('Again');
  });
  // Two counters have gained a byte each.
  expect(sizes[1]).toBeLessThanOrEqual((sizes[0] as number) + 2);
});

test('a none queue flows with more failing messages than its ledger holds, and counts their attempts', async () => {
  const { queue } = await testQueue({ ordering: 'none', retryDelayMs: HOUR_MS });
  const failing = LIMITS.activeGroups + 200;
  await fill(queue, numbered(failing));
  const result = await queue.drainBatch(() => Promise.reject(new Error('Down')), { maxMessages: 1000 });
  expect(result).toMatchObject({ completed: 0, failed: failing });
  await fill(queue, ['good']);
  expect(await drained(queue)).toEqual(['good']);
  expect(await queue.stats()).toMatchObject({ delayed: failing, waiting: 0 });
});

test('a retry that waited in the timers keeps its id and its attempts', async () => {
  const { queue, proxied } = await testQueue({ ordering: 'none', retryDelayMs: HOUR_MS, maxAttempts: 2 });
  const [id] = await fill(queue, ['a']);
  await queue.drain(() => Promise.reject(new Error('Down')));
  expect(await queue.stats()).toMatchObject({ delayed: 1, waiting: 0 });
  const later = await proxied();
  later.zookeeper.shiftTime(2 * HOUR_MS);
  await later.queue.drain(() => Promise.reject(new Error('Still down')));
  expect(await queue.deadLetters()).toMatchObject([{ id, attempts: 2, error: 'Still down' }]);
});
