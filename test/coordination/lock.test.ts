import { once } from 'node:events';
import { posix } from 'node:path';
import { expect, test } from 'vitest';
import { COORDINATION_LIMITS } from '../../lib/coordination/limits.ts';
import { CALLERS_PER_GENERATION, LockStore } from '../../lib/coordination/lock-store.ts';
import { directoryOf } from '../../lib/coordination/named-nodes.ts';
import type { Line } from '../../lib/index.ts';
import type { Op } from '../../lib/zookeeper/index.ts';
import { proxied, testLine } from '../harness/line.ts';
import {
  eventually,
  failure,
  fillShard,
  peer,
  range,
  sweepAhead,
  unreliable,
  writes,
  YEAR_MS,
  znodesOf,
  zookeeperOf,
} from './fixture.ts';

const waiters = (line: Line, count: number) =>
  eventually(async () => expect((await line.lock('l').status()).waiters).toHaveLength(count));

async function useOnce(line: Line, name = 'l') {
  const held = await line.lock(name).acquire();
  await held.release();
  return held.fencingToken;
}

test('waiters are served in the order of their arrival, and a release wakes one', async () => {
  const line = await testLine();
  const others = await Promise.all(range(5).map(() => proxied(line.root)));
  const first = await line.lock('l').acquire();
  const turns = [];
  for (const { line: faulty } of others) {
    turns.push(faulty.lock('l').acquire());
    await waiters(line, turns.length);
  }
  await eventually(() =>
    expect(others.map(({ line: faulty }) => zookeeperOf(faulty).counters.watches)).not.toContain(0),
  );
  // Replies come in order, so after this one the server has each watch.
  await Promise.all(others.map(({ line: faulty }) => zookeeperOf(faulty).stat('/')));
  await first.release();
  await turns[0];
  expect(others.map(({ zk: proxy }) => proxy.counts.notifications)).toEqual([1, 0, 0, 0, 0]);
  for (const [index, turn] of turns.entries()) {
    const held = await turn;
    expect(held.fencingToken).toBe(first.fencingToken + index + 1);
    await held.release();
    expect(held.signal.aborted).toBe(false);
  }
});

test('calls on one connection are served in call order without being awaited', async () => {
  const line = await testLine();
  expect(await Promise.all(range(30).map(() => useOnce(line)))).toEqual(range(30).map((index) => index + 1));
});

test('a waiter that gives up is withdrawn, and the one behind it keeps waiting', async () => {
  const line = await testLine();
  const held = await line.lock('l').acquire({ timeoutMs: 0 });
  const cancel = new AbortController();
  const cancelled = failure(line.lock('l').acquire({ signal: cancel.signal }));
  const patient = line.lock('l').acquire();
  await waiters(line, 2);
  await expect(line.lock('l').acquire({ timeoutMs: 0 })).rejects.toMatchObject({ code: 'TIMEOUT' });
  cancel.abort('enough');
  expect(await cancelled).toBe('enough');
  expect(await (await peer(line)).lock('l').status()).toMatchObject({
    holder: { pid: process.pid, fencingToken: 1, since: expect.any(Date) },
    waiters: [{ pid: process.pid }],
    totals: { acquisitions: 1, timeouts: 1, expiries: 0 },
  });
  await held.release();
  await held.release();
  expect((await patient).fencingToken).toBe(2);
});

test.each([
  ['joining', writes('create', '/0/')],
  ['taking the token', writes('set', '/state')],
  ['releasing', writes('delete', '/0/')],
])('a lost reply or request while %s keeps the order and leaves nothing behind', async (_, match) => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root);
  for (const lose of [proxy.loseReply, proxy.loseRequest]) {
    const held = await line.lock('l').acquire();
    const lost = lose(match);
    const second = useOnce(faulty);
    await waiters(line, 1);
    const third = useOnce(line);
    await waiters(line, 2);
    proxy.cut();
    await held.release();
    expect([await second, await third]).toEqual([held.fencingToken + 1, held.fencingToken + 2]);
    await lost;
    expect(await line.lock('l').status()).toMatchObject({ holder: undefined, waiters: [], totals: { expiries: 0 } });
  }
});

test('a holder that is cut off is told before the next one gets a higher token', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 1500 });
  const held = await faulty.lock('l').acquire();
  proxy.down();
  const next = await line.lock('l').acquire();
  expect(held.signal.reason).toMatchObject({ code: 'LEASE_LOST' });
  expect(next.fencingToken).toBe(held.fencingToken + 1);
  proxy.up();
  await held.release();
  expect(await line.lock('l').status()).toMatchObject({ holder: { fencingToken: 2 }, totals: { expiries: 1 } });
});

test('a waiter whose session expires joins again by itself', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root);
  const held = await line.lock('l').acquire();
  const turn = useOnce(faulty);
  await waiters(line, 1);
  await proxy.expireSessions();
  await held.release();
  expect(await turn).toBe(2);
});

test('a release that ZooKeeper misses is made as soon as it is back', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root, { timeoutMs: 1500, sessionTimeoutMs: 60_000 });
  const held = await faulty.lock('l').acquire();
  proxy.down();
  await expect(held.release()).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  proxy.up();
  expect((await line.lock('l').acquire({ timeoutMs: 20_000 })).fencingToken).toBe(2);
});

test('a reset takes the lock from its holder and keeps the waiters in order', async () => {
  const line = await testLine();
  expect(await line.lock('l').reset()).toBe(false);
  const held = await line.lock('l').acquire();
  const lost = once(held.signal, 'abort');
  const next = (await peer(line)).lock('l').acquire();
  await waiters(line, 1);
  expect(await line.lock('l').reset()).toBe(true);
  await lost;
  expect((await next).fencingToken).toBe(2);
  await held.release();
  expect((await line.lock('l').status()).holder?.fencingToken).toBe(2);
});

test('closing a connection releases its locks and ends its waits', async () => {
  const line = await testLine();
  const other = await peer(line);
  const held = await other.lock('l').acquire();
  const waiting = failure(other.lock('l').acquire());
  await waiters(line, 1);
  await other.close();
  expect(held.signal.aborted).toBe(true);
  expect(await waiting).toMatchObject({ code: 'UNAVAILABLE' });
  await expect(other.lock('l').acquire()).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  expect(await line.lock('l').status()).toMatchObject({ holder: undefined, waiters: [], totals: { expiries: 0 } });
});

test('the sweeper removes only a lock that has long been idle, and its tokens go on rising', async () => {
  const line = await testLine();
  const held = await line.lock('l').acquire();
  expect((await sweepAhead(line, YEAR_MS)).removedLocks).toBe(0);
  await held.release();
  expect((await line.sweep()).removedLocks).toBe(0);
  const passes = await Promise.all([sweepAhead(line, YEAR_MS), sweepAhead(await peer(line), YEAR_MS)]);
  expect(passes[0].removedLocks + passes[1].removedLocks).toBe(1);
  expect(await znodesOf(line, 'locks', 'l')).toEqual([]);
  expect(await useOnce(line)).toBe(2);
});

test('a creation that was overtaken by a whole life of the lock does not reuse its tokens', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
  const remove = proxy.onRequest(async (request) => {
    if (!writes('create', '/state')(request)) return;
    remove();
    await useOnce(line);
    await sweepAhead(line, YEAR_MS);
  });
  expect(await useOnce(faulty)).toBe(2);
});

const openGeneration = (line: Line) =>
  new LockStore(zookeeperOf(line), directoryOf('locks', 'l')).openGeneration('l', {});

/** Uses up the sequence numbers of the parent that callers join now, and gives its path. */
async function wearOut(line: Line) {
  const zookeeper = zookeeperOf(line);
  const { parent } = await openGeneration(line);
  const churn = range(1000).flatMap((): Op[] => [
    { op: 'create', path: `${parent}/x` },
    { op: 'delete', path: `${parent}/x` },
  ]);
  for (const _ of range(CALLERS_PER_GENERATION / 1000)) await zookeeper.commit(churn);
  return parent;
}

test('a lock that always has a waiter moves to a new parent, in order', async () => {
  const line = await testLine();
  const zookeeper = zookeeperOf(line);
  const held = await line.lock('l').acquire();
  const early = useOnce(line);
  await waiters(line, 1);
  const parent = await wearOut(line);
  const late = useOnce(line);
  await waiters(line, 2);
  expect(await zookeeper.children(posix.dirname(parent))).toEqual(['0', '1']);
  await held.release();
  expect([await early, await late]).toEqual([2, 3]);
  expect((await sweepAhead(line, YEAR_MS)).removedLocks).toBe(1);
});

test('a release that overtakes the move to a new parent leaves the lock usable', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
  const held = await line.lock('l').acquire();
  const parent = await wearOut(line);
  proxy.onRequest((request) => (writes('set', parent)(request) ? held.release() : 'pass'));
  expect((await faulty.lock('l').acquire({ timeoutMs: 10_000 })).fencingToken).toBe(2);
  expect(await zookeeperOf(line).children(posix.dirname(parent), { fresh: true })).toEqual(['1']);
});

test('idle locks give way in a full shard, and held ones do not', async () => {
  const line = await testLine();
  const shardOf = (name: string) => posix.dirname(directoryOf('locks', name));
  const neighbour = String(range(5000).find((index) => shardOf(String(index)) === shardOf('l')));
  const held = await line.lock(neighbour).acquire();
  await fillShard(line, 'locks', 'l', COORDINATION_LIMITS.children - 1);
  await expect(line.lock('l').acquire()).rejects.toMatchObject({ code: 'OVERLOADED' });
  await held.release();
  expect(await useOnce(line)).toBe(2);
});

test('a caller too many is refused', async () => {
  const line = await testLine();
  const { parent } = await openGeneration(line);
  const join: Op = { op: 'create', path: `${parent}/x-`, ephemeral: true, sequential: true };
  await zookeeperOf(line).commit(range(COORDINATION_LIMITS.lockWaiters).map(() => join));
  await expect(line.lock('l').acquire()).rejects.toMatchObject({ code: 'OVERLOADED' });
});

test('locks are listed, and a listing goes on after a name', async () => {
  const line = await testLine();
  const names = range(20).map((index) => `lock/${index}`);
  await Promise.all(names.map((name) => line.lock(name).acquire()));
  const listed = (await line.listLocks()).map(({ name }) => name);
  expect([...listed].sort()).toEqual([...names].sort());
  expect((await line.listLocks({ after: listed[7] })).map(({ name }) => name)).toEqual(listed.slice(8));
  await expect(line.lock('l').acquire({ timeout: 5 } as never)).rejects.toMatchObject({ code: 'INVALID_INPUT' });
});

test('lost writes and two eager sweepers never make two holders or a repeated token', async () => {
  const line = await testLine();
  const others = await Promise.all(range(3).map(() => proxied(line.root)));
  const faults = others.map(({ zk: proxy }, index) => unreliable(proxy, index + 1, 8));
  const tokens: number[] = [];
  let [holders, running] = [0, true];
  const sweepers = range(2).map(async () => {
    while (running) await sweepAhead(line, YEAR_MS);
  });
  await Promise.all(
    others.map(async ({ line: faulty }) => {
      for (const _ of range(12)) {
        const held = await faulty.lock('l').acquire();
        expect(++holders).toBe(1);
        tokens.push(held.fencingToken);
        await line.lock('l').status();
        holders--;
        await held.release();
      }
    }),
  ).finally(() => {
    running = false;
    return Promise.all(sweepers);
  });
  expect(tokens).toEqual(range(36).map((index) => index + 1));
  expect(faults.reduce((sum, { count }) => sum + count, 0)).toBeGreaterThan(5);
});
