import { hostname } from 'node:os';
import { encodeRecord } from '../../core/record.ts';
import type { Op, ZooKeeper } from '../../zookeeper/index.ts';
import { changeState, childPaths, increment, randomId, readNamed } from '../named-nodes.ts';
import type { SessionDeadline } from '../waits.ts';
import type { LockState, Tail } from './line.ts';

/** One caller's ephemeral node in a lock's line. */
export interface Place extends Pick<Tail, 'dir' | 'instance'> {
  path: string;
  bound: SessionDeadline;
}

export interface Caller {
  host: string;
  pid: number;
}

/** Joins the line, unless its tail has been closed or removed meanwhile. */
export async function join(zookeeper: ZooKeeper, tail: Tail, bound: SessionDeadline): Promise<Place | undefined> {
  const prefix = `${tail.parent}/${randomId()}-`;
  const caller: Caller = { host: hostname(), pid: process.pid };
  const commit = await zookeeper.commit(
    [
      { op: 'check', path: tail.parent, version: 0 },
      { op: 'create', path: prefix, data: encodeRecord(caller), ephemeral: true, sequential: true },
    ],
    bound,
  );
  if (commit.outcome === 'refused') return undefined;
  const path =
    commit.outcome === 'committed'
      ? commit.results[1]?.path
      : (await childPaths(zookeeper, tail.parent, { ...bound, fresh: true })).find((one) => one.startsWith(prefix));
  return path === undefined ? undefined : { dir: tail.dir, instance: tail.instance, path, bound };
}

/** What the state becomes when the first in line takes the lock. */
function granted(state: LockState, path: string, now: number, waitedMs: number): Partial<LockState> {
  return {
    token: state.token + 1,
    holder: { path, since: now },
    acquisitions: state.acquisitions + 1,
    waitedMs: state.waitedMs + Math.round(waitedMs),
    expiries: state.expiries + (state.holder ? 1 : 0),
  };
}

/** Gives the first in line its fencing token, unless its node is gone. */
export async function takeToken(zookeeper: ZooKeeper, place: Place, waitedMs: number): Promise<number | undefined> {
  const { dir, path, bound } = place;
  const inLine: Op = { op: 'check', path };
  for (;;) {
    const lock = await readNamed<LockState>(zookeeper, dir, bound);
    if (!lock) return undefined;
    if (lock.state.holder?.path === path) return lock.state.token;
    const changes = granted(lock.state, path, (await zookeeper.clock(bound)).earliest(), waitedMs);
    const commit = await zookeeper.commit([inLine, ...changeState(lock, changes)], bound);
    if (commit.outcome === 'committed') return changes.token;
    if (commit.outcome === 'refused' && commit.op === inLine) return undefined;
  }
}

/** Takes a caller out of the line, whether it holds the lock or waits for it. */
export async function leave(zookeeper: ZooKeeper, { dir, path, bound }: Place, timedOut = false): Promise<void> {
  const remove: Op = { op: 'delete', path };
  for (;;) {
    const lock = await readNamed<LockState>(zookeeper, dir, bound);
    const release = lock?.state.holder?.path === path ? changeState(lock, { holder: undefined }) : [];
    const commit = await zookeeper.commit([remove, ...release, ...(timedOut ? [increment(dir)] : [])], bound);
    if (commit.outcome === 'committed' || (commit.outcome === 'refused' && commit.op === remove)) return;
  }
}
