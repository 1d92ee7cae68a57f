import { expect, test } from 'vitest';
import { PermanentError } from '../../lib/index.ts';
import { partitionOf } from '../../lib/storage/layout.ts';
import { until } from '../harness/line.ts';
import { drained, fill, numbered, settled, testQueue, texts } from './fixture.ts';

test('a retry keeps its place in its group, and another group does not wait for it', async () => {
  const { queue } = await testQueue({ ordering: 'group', retryDelayMs: 3_600_000 });
  await fill(queue, ['gA', 'gB', 'gC', 'hX']);
  const seen: string[] = [];
  queue.consume(async (message) => {
    if (seen.push(await message.text()) === 1) throw new Error('Not yet');
  });
  await until(() => seen.includes('hX'));
  await queue.retry();
  await settled(queue);
  expect(seen).toEqual(['gA', 'hX', 'gA', 'gB', 'gC']);
});

test.each(['strict', 'group', 'none'] as const)('a %s queue starts higher priorities first', async (ordering) => {
  const { queue } = await testQueue({ ordering });
  await fill(queue, ['a0', 'b0']);
  await fill(queue, ['a9', 'b9'], { priority: 9 });
  await fill(queue, ['b5'], { priority: 5 });
  expect(await drained(queue)).toEqual(['a9', 'b9', 'b5', 'a0', 'b0']);
});

test('workers on several partitions run each message once, in order, and one at a time in its group', async () => {
  const { queue, elsewhere } = await testQueue({ ordering: 'group', partitions: 4 });
  const groups = [...'abcdefghijkl'];
  const bodies = numbered(20).flatMap((number) => groups.map((group) => group + number));
  const running = new Set();
  const seen: { body: string; token: number; alone: boolean }[] = [];
  for (const each of [queue, await elsewhere(), await elsewhere()]) {
    each.consume(
      async ({ group, fencingToken, text }) => {
        const alone = !running.has(group);
        running.add(group);
        seen.push({ body: await text(), token: fencingToken, alone });
        await new Promise(setImmediate);
        running.delete(group);
      },
      { concurrency: 3 },
    );
  }
  await fill(queue, bodies);
  await settled(queue);
  expect(seen.filter(({ alone }) => !alone)).toEqual([]);
  for (const group of groups) {
    const own = seen.filter(({ body }) => body[0] === group);
    expect(own.map(({ body }) => body)).toEqual(numbered(20, group));
    expect(own.every(({ token }, index) => token > (own[index - 1]?.token ?? 0))).toBe(true);
  }
});

const inPartition = (index: number) => [...'abcdefghijklmnop'].filter((group) => partitionOf(group, 2) === index);

test('a partition that never runs dry does not starve another', async () => {
  const { queue } = await testQueue({ ordering: 'group', partitions: 2, inlineBytes: 4096 });
  const [[busy = ''], [quiet = '']] = [inPartition(0), inPartition(1)];
  await fill(queue, [busy, busy]);
  const seen: unknown[] = [];
  queue.consume(async ({ group }) => {
    seen.push(group);
    if (!seen.includes(quiet)) await fill(queue, seen.length === 3 ? [busy, quiet] : [busy]);
  });
  await settled(queue);
  expect(seen.filter((group) => group === quiet)).toHaveLength(1);
});

test('each slot that one partition gives up goes to another that has work', async () => {
  const { queue } = await testQueue({ ordering: 'group', partitions: 2 });
  const finishes: (() => void)[] = [];
  await fill(queue, inPartition(0).slice(0, 2));
  queue.consume(() => new Promise<void>((finish) => finishes.push(finish)), { concurrency: 3 });
  await until(() => finishes.length === 2);
  await fill(queue, inPartition(1).slice(0, 3));
  await until(() => finishes.length === 3);
  for (const index of [0, 1]) {
    finishes[index]?.();
    // Sooner than the slow re-read, which would hide a lost wake-up.
    await until(() => finishes.length === 4 + index, 8000);
    await settled(queue, { inFlight: 3 });
  }
});

test('what follows a failed message in a batch comes again at no cost, and other groups finish', async () => {
  const { queue } = await testQueue({ ordering: 'group', retryDelayMs: 0 });
  const [, , second] = await fill(queue, ['a1', 'b1', 'a2', 'a3', 'b2']);
  const batches: string[][] = [];
  const result = await queue.drainBatch(async (messages) => {
    batches.push((await texts(messages)).map((body, index) => `${body}/${messages[index]?.attempt}`));
    return batches.length === 1 ? { failed: [second as string] } : undefined;
  });
  expect(batches.map((batch) => batch.sort())).toEqual([
    ['a1/1', 'a2/1', 'a3/1', 'b1/1', 'b2/1'],
    ['a2/2', 'a3/1'],
  ]);
  expect(result).toEqual({ completed: 5, failed: 1, remaining: 0 });
});

test.each([[true], [null], [{ failed: ['another'] }], [{ batchItemFailures: [] }]])(
  'a batch whose handler returns %j is failed, not lost',
  async (answer) => {
    const { queue } = await testQueue({ maxAttempts: 1 });
    await fill(queue, ['a', 'b']);
    expect(await queue.drainBatch(() => answer as never)).toEqual({ completed: 0, failed: 1, remaining: 2 });
    expect(await queue.blocked()).toMatchObject([{ error: expect.stringContaining('INVALID_INPUT') }]);
  },
);

test('an exhausted group with 5,000 behind it stops only itself, in small znodes, and resumes in order', async () => {
  const { queue, tree } = await testQueue({ ordering: 'group' });
  const bodies = numbered(5001, 'a');
  await fill(queue, [...bodies.slice(0, 2500), 'b0', ...bodies.slice(2500), 'b1']);
  const seen: string[] = [];
  await queue.drain(async ({ group, text }) => {
    if (group === 'a') throw new PermanentError('No');
    seen.push(await text());
  });
  expect(seen).toEqual(['b0', 'b1']);
  expect(await queue.stats()).toMatchObject({ waiting: 5001, blockedGroups: 1 });
  expect((await tree()).filter(({ bytes }) => bytes > 16 * 1024)).toEqual([]);
  expect(await queue.retry()).toBe(1);
  expect(await drained(queue, 300)).toEqual(bodies);
});

test('with 2,000 stuck groups the others still flow', async () => {
  const { queue } = await testQueue({ ordering: 'group' });
  const stuck = numbered(2000, 'stuck').map((group) => ({ body: '', group }));
  await queue.enqueueBatch([...stuck, ...stuck]);
  await queue.drainBatch(() => Promise.reject(new PermanentError('No')), { maxMessages: 1000 });
  await fill(queue, ['a0', 'a1']);
  expect(await drained(queue)).toEqual(['a0', 'a1']);
  expect(await queue.stats()).toMatchObject({ waiting: 4000, blockedGroups: 2000 });
  expect(await queue.purge()).toBe(4000);
});
