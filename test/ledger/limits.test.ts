import fc from 'fast-check';
import { expect, test } from 'vitest';
import { DAY_MS } from '../../lib/core/limits.ts';
import { coarsened, reserve, type Starts, startsLeft } from '../../lib/ledger/rates.ts';
import { compareLimitsWithModel } from './play-limits.ts';

test.each(['group', 'none'] as const)('the limits of a %s queue agree with a plain model', (ordering) => {
  compareLimitsWithModel(ordering, { seed: 1, numRuns: 100 });
});

test('a parked group of a none queue starts its messages of every priority when it is resumed', () => {
  const script = [
    ['append', 9, 0, 0],
    ['pause', 0, 0, 0],
    ['append', 0, 0, 0],
    ['claim', 0, 0, 0],
  ];
  compareLimitsWithModel('none', { examples: [[{}, script, true]], numRuns: 1 });
});

test('a short hold does not replace a longer one, though its message started before groups mattered', () => {
  const script = [
    ['append', 0, 0, 1],
    ['claim', 2, 0, 0],
    ['settle', 0, 10, 2],
    ['settle', 0, 10, 1],
  ];
  compareLimitsWithModel('none', { examples: [[{}, script, true]], numRuns: 1 });
});

test('a rate of 100,000 a day is kept in about a hundred entries, and nearly all of it can be used', () => {
  const rate = { count: 100_000, perMs: DAY_MS };
  let [starts, longest, started]: [Starts, number, number] = [[], 0, 0];
  for (let now = 0; now < 10 * DAY_MS; now += 100_000) {
    const count = Math.min(120, startsLeft(starts, rate, now));
    if (count > 0) starts = reserve(starts, rate, now, count, now);
    [longest, started] = [Math.max(longest, starts.length), started + count];
  }
  expect(longest).toBeLessThanOrEqual(103);
  expect(started).toBeGreaterThan(0.98 * 10 * rate.count);
  expect(started).toBeLessThanOrEqual(10 * rate.count);
});

test('a coarsened log loses no start, and never allows more than the exact one', () => {
  const rate = { count: 10_000, perMs: 500 };
  const property = fc.property(fc.uniqueArray(fc.nat(1000)), fc.nat(1600), (times, now) => {
    const starts = times.sort((a, b) => a - b).map((at) => [at, (at % 7) + 1] as const);
    expect(coarsened(starts)).toHaveLength(Math.ceil(starts.length / 2));
    expect(startsLeft(coarsened(starts), rate, 0)).toBe(startsLeft(starts, rate, 0));
    expect(startsLeft(coarsened(starts), rate, now)).toBeLessThanOrEqual(startsLeft(starts, rate, now));
  });
  fc.assert(property, { seed: 2 });
});
