import { deepStrictEqual, equal, ok } from 'node:assert/strict';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { LIMITS } from '../../lib/core/limits.ts';
import { claim, type Part } from '../../lib/ledger/claim.ts';
import { beginChange, emptyLedger } from '../../lib/ledger/ledger.ts';
import { FAILURES_PER_CHANGE, retryDelay, settle } from '../../lib/ledger/settle.ts';
import { compareWithModel, demandOf, policyOf } from './play.ts';

test.each(['strict', 'group', 'none'] as const)('the rules of a %s queue agree with a plain model', (ordering) => {
  compareWithModel(ordering, { seed: 1, numRuns: 100 });
});

test('when groups are lost at any moment, no message is passed over and the known ones keep their order', () => {
  const message = fc.record({ group: fc.constantFrom('a', 'b', 'c'), lostAt: fc.nat(30) });
  const property = fc.property(
    fc.array(message, { maxLength: 30, size: 'max' }),
    fc.integer({ min: 1, max: 3 }),
    (log, size) => {
      const policy = policyOf('group');
      const change = beginChange(emptyLedger());
      const delivered: number[] = [];
      for (let round = 0; round === 0 || change.ledger.backlogs.length > 0 || delivered.length < log.length; round++) {
        ok(round < 200, 'it comes to an end');
        const groupAt = (_: number, offset: number) =>
          (log[offset]?.lostAt ?? 0) <= round ? null : log[offset]?.group;
        const { claims } = claim(change, demandOf(4, size), { ends: [log.length], groupAt }, policy, 0);
        const parts = claims.flatMap((claim) => claim.parts.map((part) => ({ ...claim, ...part })));
        delivered.push(...parts.flatMap(({ offsets }) => offsets));
        const done = parts.map((part) => ({
          ...part,
          finished: part.offsets.length,
          next: Math.max(...part.offsets) + 1,
        }));
        settle(change, done, policy, { now: 0, random: () => 0 });
        if (parts.length === 0) break;
      }
      equal(new Set(delivered).size, log.length);
      for (const group of 'abc') {
        const known = delivered.filter((offset) => log[offset]?.group === group && log[offset].lostAt === 30);
        deepStrictEqual(
          known,
          [...new Set(known)].sort((a, b) => a - b),
        );
      }
    },
  );
  fc.assert(property, { seed: 2, numRuns: 300 });
});

test('a full ledger starts no new group, and makes room as soon as one finishes', () => {
  const policy = policyOf('none');
  const change = beginChange(emptyLedger());
  const take = () => claim(change, demandOf(5000), { ends: [5000], groupAt: () => null }, policy, 0).claims;
  const outcomes = take().map((claim) => ({ ...claim, ...(claim.parts[0] as Part), finished: 1, next: 5000 }));
  expect(outcomes).toHaveLength(LIMITS.activeGroups);
  expect(take()).toEqual([]);
  settle(change, outcomes.slice(0, 1), policy, { now: 0, random: () => 0 });
  expect(take()).toHaveLength(1);

  const failures = outcomes.slice(1).map((outcome) => ({ ...outcome, finished: 0, failure: { error: 'no' } }));
  expect(settle(change, failures, policy, { now: 0, random: () => 0 })).toHaveLength(FAILURES_PER_CHANGE);
});

test('a delay doubles, has jitter even at its ceiling, and stays within both settings', () => {
  const policy = { ...policyOf('strict'), retryDelayMs: 1000, maxRetryDelayMs: 10_000 };
  const delays = (random: number) => [1, 2, 3, 4, 5, 1e6].map((attempt) => retryDelay(attempt, policy, random));
  expect(delays(0)).toEqual([1000, 2000, 4000, 8000, 8000, 8000]);
  expect(delays(1)).toEqual([1250, 2500, 5000, 10_000, 10_000, 10_000]);
  expect(retryDelay(1, { ...policy, maxRetryDelayMs: 1000 }, 0)).toBe(1000);
});
