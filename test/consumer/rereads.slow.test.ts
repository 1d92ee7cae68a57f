import { expect, test } from 'vitest';
import { growthOverRereads } from './rereads.ts';

test("an idle worker's watches and heap stay flat through 10,000 re-reads", { timeout: 600_000 }, async () => {
  const { watches, heapBytes } = await growthOverRereads(10_000);
  expect(watches).toBe(0);
  expect(heapBytes).toBeLessThan(2_000_000);
});
