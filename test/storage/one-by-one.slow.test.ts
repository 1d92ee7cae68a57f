import { expect, test } from 'vitest';
import { testLine } from '../harness/line.ts';
import { drained, numbers, oneByOne, plain, znodes } from '../harness/queue.ts';

const PRODUCERS = 20;
const EACH = 5000;

test('100,000 messages sent one by one all drain, and no parent is wide', { timeout: 3_600_000 }, async () => {
  // Each producer awaits each message, so each gets an entry. Inline, because it is ZooKeeper that is on trial.
  const patient = { timeoutMs: 120_000, sessionTimeoutMs: 60_000 };
  const { line, queue } = await plain({ inlineBytes: 1024 }, patient);
  const producers = await Promise.all(numbers(PRODUCERS).map(() => testLine({ root: line.root, ...patient })));
  const started = performance.now();
  await Promise.all(producers.map((own, index) => oneByOne(own.queue('q'), numbers(EACH), { group: `${index}` })));
  const sentAt = performance.now();

  const tree = await znodes(line, '/');
  const buckets = tree.filter(({ path }) => /\/\d\d\/\d{6}$/.test(path));
  const entries = buckets.reduce((sum, { childrenCreated }) => sum + childrenCreated - 1, 0);
  const widest = tree.reduce((most, { numChildren }) => Math.max(most, numChildren), 0);
  const widestEver = Math.max(...buckets.map(({ childrenCreated }) => childrenCreated));
  await line.sweep();
  const swept = (await znodes(line, '/')).length;

  const drainedFrom = performance.now();
  const next = numbers(PRODUCERS).map(() => 0);
  const inOrder = await drained(queue, async ({ group, json }) => (await json()) === next[group]++);
  const seconds = [sentAt - started, performance.now() - drainedFrom].map((ms) => Math.round(ms / 1000));
  const dates = new Set(buckets.map(({ path }) => path.slice(-20, -10))).size;
  console.log({ seconds, dates, buckets: buckets.length, entries, widest, widestEver, znodes: tree.length, swept });

  expect(entries).toBe(PRODUCERS * EACH);
  expect(Math.max(widest, widestEver)).toBeLessThan(2100);
  expect(swept).toBeLessThan(1000);
  expect(next).toEqual(next.map(() => EACH));
  expect(inOrder.includes(false)).toBe(false);
});
