import fc from 'fast-check';
import { expect, test } from 'vitest';
import { divideRun } from '../../lib/push/targets.ts';

test('a successor is called before the last delivery may start, and never at the very start', () => {
  fc.assert(
    fc.property(fc.integer({ min: 100, max: 900_000 }), fc.integer({ min: 1, max: 840_000 }), (runMs, needMs) => {
      const { budgetMs, handoverMs } = divideRun(runMs, needMs);
      expect(budgetMs).toBeLessThan(handoverMs);
      expect(handoverMs).toBeLessThan(runMs);
    }),
    { seed: 1 },
  );
});

test("the deployed drain gives even the longest delivery all of its target's time", () => {
  expect(divideRun(898_000, 30_000)).toEqual({ budgetMs: 30_000, handoverMs: 50_000 });
  expect(divideRun(898_000, 840_000).budgetMs).toBe(840_000);
});
