import { setImmediate as settle } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { deliveryLimiter } from '../../lib/push/limiter.ts';
import { gate } from './target.ts';

/** Jobs are named by their queue's letter and a number. */
function jobs(limit: number) {
  const limiter = deliveryLimiter(limit);
  const running = new Map<string, () => void>();
  const start = (name: string, options = {}) => {
    const { open, opened } = gate();
    const deliver = () => {
      running.set(name, open);
      return opened;
    };
    return limiter.run(name[0], deliver, options);
  };
  const end = async (name: string) => {
    running.get(name)();
    running.delete(name);
    await settle();
  };
  return { limiter, start, end, running: () => [...running.keys()].sort() };
}

test('a queue that has taken every slot does not shut another out', async () => {
  const { start, end, running } = jobs(2);
  for (const name of ['a1', 'a2', 'a3', 'b1', 'b2']) start(name);
  expect(running()).toEqual(['a1', 'a2', 'b1']);
  await end('b1');
  expect(running()).toEqual(['a1', 'a2', 'b2']);
});

test('a freed slot goes to the queue that has the fewest', async () => {
  const { start, end, running } = jobs(4);
  for (const name of ['a1', 'a2', 'a3', 'b1', 'a4', 'b2']) start(name);
  await end('a1');
  expect(running()).toEqual(['a2', 'a3', 'b1', 'b2']);
  await end('b1');
  expect(running()).toEqual(['a2', 'a3', 'a4', 'b2']);
});

test('urgent deliveries pass ordinary ones up to twice the limit, and leave room for the first of another queue', () => {
  const { start, running } = jobs(2);
  for (const name of ['a1', 'a2', 'a3']) start(name);
  for (const name of ['b1', 'b2', 'b3']) start(name, { urgent: true });
  start('c1');
  expect(running()).toEqual(['a1', 'a2', 'b1', 'b2', 'c1']);
});

test('a delivery that is aborted while it waits never starts, and holds no slot', async () => {
  const { limiter, start, end, running } = jobs(1);
  const lease = new AbortController();
  start('a1');
  const waiting = start('a2', { patience: lease.signal });
  lease.abort(new Error('lease lost'));
  await expect(waiting).rejects.toThrow('lease lost');
  expect(limiter.idleMs).toBe(0);
  await end('a1');
  expect(running()).toEqual([]);
  expect(limiter.idleMs).toBeGreaterThan(0);
});

test('however many queues there are, a bounded number run, and the rest take turns', async () => {
  const { start, end, running } = jobs(1);
  for (const name of ['a1', 'b1', 'c1', 'd1', 'd2', 'e1']) start(name);
  expect(running()).toEqual(['a1', 'b1', 'c1']);
  await end('a1');
  expect(running()).toEqual(['b1', 'c1', 'd1']);
  await end('d1');
  expect(running()).toEqual(['b1', 'c1', 'e1']);
});
