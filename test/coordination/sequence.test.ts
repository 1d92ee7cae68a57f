import { expect, test } from 'vitest';
import { COORDINATION_LIMITS } from '../../lib/coordination/limits.ts';
import { NUMBERS_PER_COUNTER } from '../../lib/coordination/sequence.ts';
import { proxied, testLine, testRoot } from '../harness/line.ts';
import { failure, fillShard, peer, range, sweepAhead, unreliable, writes, YEAR_MS, znodesOf } from './fixture.ts';

test('concurrent calls share one write, and are numbered in call order from 1', async () => {
  const { line: faulty, zk: proxy } = await proxied(testRoot());
  expect(await faulty.sequence('ids').next()).toBe(1);
  const before = proxy.counts.transactions;
  const numbers = await Promise.all(range(500).map(() => faulty.sequence('ids').next()));
  expect(numbers).toEqual(range(500).map((index) => index + 2));
  expect(proxy.counts.transactions - before).toBe(1);
});

test('a call that begins after another returned gets a greater number, whatever is lost', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root);
  const faults = unreliable(proxy, 7, 4);
  const seen: number[] = [];
  await Promise.all(
    [line, line, await peer(line), faulty, faulty].map(async (one) => {
      for (const _ of range(30)) {
        const highest = Math.max(0, ...seen);
        const number = await one.sequence('ids').next();
        expect(number).toBeGreaterThan(highest);
        seen.push(number);
      }
    }),
  );
  expect(new Set(seen).size).toBe(150);
  expect(faults.count).toBeGreaterThan(0);
});

test('the numbers of a write whose reply was lost are passed over', async () => {
  const { line: faulty, zk: proxy } = await proxied(testRoot());
  await faulty.sequence('ids').next();
  void proxy.loseReply(writes('set', '/sequences/'));
  expect(await faulty.sequence('ids').next()).toBe(3);
});

test('a sequence goes on past 2³¹ and 2³², and no sweep starts it again', async () => {
  const line = await testLine();
  const ids = line.sequence('ids');
  for (const edge of [2 ** 31, 2 ** 32]) {
    const numbers = [await ids.next({ above: edge - 2 }), await ids.next(), await ids.next({ above: 5 })];
    expect(numbers).toEqual([edge - 1, edge, edge + 1]);
  }
  await sweepAhead(line, YEAR_MS);
  expect(await (await peer(line)).sequence('ids').next()).toBe(2 ** 32 + 2);
});

test('a counter gives way to the next without a gap or a repeat, while two connections draw', async () => {
  const line = await testLine({ timeoutMs: 60_000 });
  const other = await testLine({ root: line.root, timeoutMs: 60_000 });
  const half = NUMBERS_PER_COUNTER / 2 + 2000;
  const calls = [line, other].flatMap((one) => range(half).map(() => one.sequence('ids').next()));
  const numbers = new Set(await Promise.all(calls));
  expect([numbers.size, Math.max(...numbers)]).toEqual([2 * half, 2 * half]);
  const paths = await znodesOf(line, 'sequences', 'ids');
  expect(paths).toHaveLength(3);
  expect(Number(paths[1]?.split('/').at(-1))).toBeGreaterThanOrEqual(NUMBERS_PER_COUNTER);
});

test('a counter that was closed by a caller that then died is replaced by the next caller', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root);
  await line.sequence('ids').next();
  const lost = proxy.loseReply(writes('delete', '-open'), { thenDown: true });
  const dying = failure(faulty.sequence('ids').next({ above: 100 }));
  await lost;
  await faulty.close();
  expect(await dying).toMatchObject({ code: 'UNAVAILABLE' });
  expect(await line.sequence('ids').next()).toBe(2);
});

test('any text is a name of its own', async () => {
  const line = await testLine();
  const names = ['a', 'A', 'a/b', '..', '.', '\0', '😀', 'x'.repeat(256)];
  expect(await Promise.all(names.map((name) => line.sequence(name).next()))).toEqual(names.map(() => 1));
  for (const name of ['', 'x'.repeat(257), '\ud800']) expect(() => line.sequence(name)).toThrow(/1 to 256 bytes/);
  await expect(line.sequence('a').next({ step: 2 } as never)).rejects.toMatchObject({ code: 'INVALID_INPUT' });
});

test('a name too many is refused', async () => {
  const line = await testLine();
  await fillShard(line, 'sequences', 'ids', COORDINATION_LIMITS.children);
  await expect(line.sequence('ids').next()).rejects.toMatchObject({ code: 'OVERLOADED' });
});

test('calls fail while ZooKeeper is away, and work when it is back', async () => {
  const { line: faulty, zk: proxy } = await proxied(testRoot(), { timeoutMs: 1500 });
  proxy.down();
  const outcomes = await Promise.allSettled(range(3).map(() => faulty.sequence('ids').next()));
  expect(outcomes).toMatchObject(range(3).map(() => ({ reason: { code: 'UNAVAILABLE' } })));
  proxy.up();
  await expect.poll(() => faulty.sequence('ids').next(), { timeout: 30_000 }).toBeGreaterThan(0);
});
