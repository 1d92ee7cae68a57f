import { expect, test } from 'vitest';
import { COORDINATION_LIMITS } from '../../lib/coordination/limits.ts';
import type { FanInMessage, Line } from '../../lib/index.ts';
import { proxied, testLine, testRoot } from '../harness/line.ts';
import { passRounds, runTree } from './crowd.ts';
import { failure, peer, range, sweepAhead, YEAR_MS, zookeeperOf } from './fixture.ts';
import { measureRounds } from './traffic.ts';

const LONG = { timeout: 300_000 };
const PATIENT = { timeoutMs: 60_000, sessionTimeoutMs: 30_000 };
const HALF_A_FRAME = 2 ** 19;
const names = (bytes: number) => range(COORDINATION_LIMITS.parties).map((index) => String(index).padEnd(bytes, 'x'));

test('a round of 1,000 parties costs about ten times one of 100', LONG, async () => {
  const [small, large] = await measureRounds([100, 1000], () => 10, 5);
  console.log({ small, large });
  for (const cost of ['requests', 'bytes', 'notifications'] as const)
    expect(large?.[cost]).toBeLessThan(12 * Number(small?.[cost]));
});

test('with a connection for each party, a round of 400 costs about ten times one of 40', LONG, async () => {
  const [small, large] = await measureRounds([40, 400], (parties) => parties, 3);
  console.log({ small, large });
  for (const cost of ['requests', 'bytes', 'notifications'] as const)
    expect(large?.[cost]).toBeLessThan(12 * Number(small?.[cost]));
});

test.each([48, COORDINATION_LIMITS.nameBytes])(
  '1,000 parties with names of %i bytes stay under half a frame',
  LONG,
  async (bytes) => {
    const { line: faulty, zk: proxy } = await proxied(testRoot(), PATIENT);
    const parties = names(bytes);
    await passRounds([faulty], 'b', parties, 1);
    const barrier = faulty.barrier('b', { parties });
    const errors = await Promise.all(
      parties.slice(1).map((member) => failure(barrier.enter({ member, timeoutMs: 2000 }))),
    );
    for (const error of errors) expect(error.missing).toContain(parties[0]);
    console.log({ bytes, largestFrame: proxy.counts.largestFrame });
    expect(proxy.counts.largestFrame).toBeLessThan(HALF_A_FRAME);
  },
);

test('1,000 results of the largest size reach one message, under half a frame at a time', LONG, async () => {
  const { line: faulty, zk: proxy } = await proxied(testRoot(), PATIENT);
  const out = await faulty.createQueue('out');
  const parties = names(COORDINATION_LIMITS.nameBytes);
  const result = 'r'.repeat(COORDINATION_LIMITS.resultBytes - 2);
  const fanIn = await faulty.createFanIn('f', { parties, queue: 'out' });
  await Promise.all(parties.map((member) => fanIn.arrive(member, { result })));
  const bodies: FanInMessage[] = [];
  await out.drain(async (message) => void bodies.push(await message.json()));
  expect(bodies.map(({ arrivals }) => arrivals)).toEqual([
    parties.map((member) => ({ member, failed: false, result })),
  ]);
  expect((await sweepAhead(faulty, YEAR_MS)).removedFanIns).toBe(1);
  console.log({ largestFrame: proxy.counts.largestFrame });
  expect(proxy.counts.largestFrame).toBeLessThan(HALF_A_FRAME);
});

test('a tree over 10,000 members, with every arrival sent twice, enqueues one final message', LONG, async () => {
  const line = await testLine();
  expect(await runTree([line, await peer(line)], 10, 1000)).toEqual([10_000]);
});

test('a caller that gave up while ZooKeeper was away does not keep what it wins later', LONG, async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 60_000 });
  const held = await line.lock('l').acquire();
  const acquiring = failure(faulty.lock('l').acquire({ timeoutMs: 2000 }));
  const entering = failure(faulty.barrier('b', { parties: 2 }).enter({ member: 'a', timeoutMs: 2000 }));
  await expect.poll(async () => (await line.lock('l').status()).waiters).toHaveLength(1);
  await expect.poll(async () => (await line.barrier('b').status()).waiting).toBe(1);
  proxy.down();
  expect([await acquiring, await entering]).toMatchObject([{ code: 'UNAVAILABLE' }, { code: 'UNAVAILABLE' }]);
  await held.release();
  const round = await line.barrier('b', { parties: 2 }).enter();
  proxy.up();
  await expect(round.leave({ timeoutMs: 20_000 })).rejects.toMatchObject({ lost: ['a'] });
  expect((await line.lock('l').acquire({ timeoutMs: 20_000 })).fencingToken).toBeGreaterThan(1);
});

test('500 connections that come at the same moment do not make each other give up', LONG, async () => {
  const line = await testLine();
  const out = await line.createQueue('out');
  await line.createFanIn('f', { parties: 500, queue: 'out' });
  const lines: Line[] = [];
  for (const _ of range(500)) lines.push(await peer(line));
  const writes = () => lines.reduce((sum, one) => sum + zookeeperOf(one).counters.writes, 0);
  async function together(what: string, call: (line: Line, index: number) => Promise<unknown>) {
    const [before, began] = [writes(), performance.now()];
    const results = await Promise.all(lines.map(call));
    console.log(what, { ms: Math.round(performance.now() - began), writes: writes() - before });
    expect(writes() - before).toBeLessThan(500 * 10);
    return new Set(results);
  }

  await together('arrivals', (one, member) => one.fanIn('f').arrive(`${member}`));
  expect((await out.stats()).waiting).toBe(1);
  expect((await together('numbers', (one) => one.sequence('ids').next())).size).toBe(500);
  const tokens = await together('locks', async (one) => {
    const held = await one.lock('l').acquire();
    await held.release();
    return held.fencingToken;
  });
  expect(tokens.size).toBe(500);
  await Promise.all(lines.map((one) => one.close()));
});
