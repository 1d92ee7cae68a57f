import { expect, test } from 'vitest';
import { Coalescer, coalesceByKey } from '../../lib/core/coalescer.ts';
import { type Deadline, sleep, timeLeft } from '../../lib/core/deadline.ts';
import { BucketlineError } from '../../lib/core/errors.ts';

test('callers share a call only if it began after they asked', async () => {
  const share = coalesceByKey();
  let calls = 0;
  let later: Promise<number>[] = [];
  const read = (): Promise<number> =>
    share('a', 1000, async () => {
      if (calls === 0) later = [read(), read()];
      return ++calls;
    });
  expect(await Promise.all([read(), read()])).toEqual([1, 1]);
  expect(await Promise.all(later)).toEqual([2, 2]);
  expect(await read()).toBe(3);
});

test('a shared call that failed is not remembered', async () => {
  const share = coalesceByKey();
  let fails = true;
  const read = () => share('a', 1000, async () => (fails ? Promise.reject(new Error('down')) : 'up'));
  expect(await Promise.allSettled([read(), read()])).toMatchObject(Array(2).fill({ status: 'rejected' }));
  fails = false;
  expect(await read()).toBe('up');
});

test('a batch holds the calls of one key, in order and up to its limit', async () => {
  const coalescer = new Coalescer<number, string>(async (key, items) => items.map(() => key + items.join('')), 2);
  const calls = ['a', 'b', 'a', 'a'].map((key, index) => coalescer.add(key, index, 1000));
  expect(await Promise.all(calls)).toEqual(['a02', 'b1', 'a02', 'a3']);
});

test('a call keeps the rest of its time when an older call of its batch runs out', async () => {
  const share = coalesceByKey();
  const work = async (deadline: Deadline) => {
    if (timeLeft(deadline) > 1000) return 'answered';
    while (timeLeft(deadline) > 0) await sleep(1);
    throw new BucketlineError('UNAVAILABLE', 'No answer.');
  };
  expect(await Promise.allSettled([share('a', 5, work), share('a', 600_000, work)])).toMatchObject([
    { reason: { code: 'UNAVAILABLE' } },
    { value: 'answered' },
  ]);
});
