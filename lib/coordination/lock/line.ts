import { posix } from 'node:path';
import type { Deadline } from '../../core/deadline.ts';
import { quote } from '../../core/input.ts';
import { decodeRecord, encodeRecord } from '../../core/record.ts';
import type { Op, ReadOptions, ZooKeeper } from '../../zookeeper/index.ts';
import { retryOnConflict } from '../../zookeeper/records.ts';
import { LIMITS } from '../limits.ts';
import {
  changeState,
  childPaths,
  chunks,
  createNamed,
  deleteNamed,
  directoryOf,
  type NamedNode,
  type NamedState,
  prepareShard,
  randomId,
  readNamed,
} from '../named-nodes.ts';

/** Sequence suffixes are 32 bits wide, so the line goes on under a new parent after this many callers. */
export const CALLERS_PER_GENERATION = 10_000;
const SUFFIX_DIGITS = 10;

export interface LockState extends NamedState {
  /** The parent that callers join now. Earlier ones are closed, and their waiters come first. */
  generation: number;
  /** The latest fencing token. */
  token: number;
  /** Who got that token, until it releases. If its node is gone, it expired. */
  holder?: { path: string; since: number };
  acquisitions: number;
  waitedMs: number;
  expiries: number;
}

type FoundLock = NamedNode<LockState>;

/** Where a caller joins a lock's line. The parent is open while its version is 0. */
export interface Tail {
  dir: string;
  instance: string;
  parent: string;
  length: number;
}

/** The end of a lock's line. It makes the lock, or its next generation, if need be. */
export function findTail(zookeeper: ZooKeeper, name: string, deadline: Deadline): Promise<Tail> {
  const dir = directoryOf('locks', name);
  return retryOnConflict(`join lock ${quote(name)}`, deadline, async () => {
    const lock =
      (await readNamed<LockState>(zookeeper, dir, deadline)) ?? (await create(zookeeper, dir, name, deadline));
    if (!lock) return undefined;
    const { generation } = lock.state;
    const parent = `${lock.instance}/${generation}`;
    const stat = await zookeeper.stat(parent, deadline);
    if (!stat) return undefined;
    if (stat.childrenCreated < CALLERS_PER_GENERATION) {
      return { dir, instance: lock.instance, parent, length: stat.numChildren };
    }
    const next: Op = { op: 'create', path: `${lock.instance}/${generation + 1}` };
    const moved = await zookeeper.commit(
      [...changeState(lock, { generation: generation + 1 }), { op: 'set', path: parent }, next],
      deadline,
    );
    if (moved.outcome !== 'committed') return undefined;
    // Those that still have a waiter refuse to go, and are tried again next time.
    for (const path of await childPaths(zookeeper, lock.instance, deadline)) {
      if (Number(posix.basename(path)) <= generation) await zookeeper.commit([{ op: 'delete', path }], deadline);
    }
    return undefined;
  });
}

/** The paths of a lock's callers, first come first. */
export async function readLine(zookeeper: ZooKeeper, instance: string, options: ReadOptions): Promise<string[]> {
  const parents = await childPaths(zookeeper, instance, options);
  parents.sort((a, b) => Number(posix.basename(a)) - Number(posix.basename(b)));
  const lines = await Promise.all(parents.map((parent) => childPaths(zookeeper, parent, options)));
  const place = (path: string): number => Number(path.slice(-SUFFIX_DIGITS));
  return lines.flatMap((line) => line.sort((a, b) => place(a) - place(b)));
}

/** Removes a lock that has no caller and has not changed since `idleSince`. Says whether it did. */
export async function removeIfIdle(
  zookeeper: ZooKeeper,
  dir: string,
  idleSince: number,
  deadline: Deadline,
): Promise<boolean> {
  const lock = await readNamed<LockState>(zookeeper, dir, deadline);
  if (!lock || lock.changedAt > idleSince) return false;
  const parents = await childPaths(zookeeper, lock.instance, deadline);
  const remove = [...parents.map((path): Op => ({ op: 'delete', path })), ...deleteNamed(lock)];
  for (;;) {
    const { floor, guard } = await readFloor(zookeeper, dir, deadline);
    const keep: Op = lock.state.token > floor ? { ...guard, op: 'set', data: encodeRecord(lock.state.token) } : guard;
    const commit = await zookeeper.commit([...remove, keep], deadline);
    if (commit.outcome !== 'refused' || commit.op !== keep) return commit.outcome === 'committed';
  }
}

async function create(
  zookeeper: ZooKeeper,
  dir: string,
  name: string,
  deadline: Deadline,
): Promise<FoundLock | undefined> {
  await makeRoom(zookeeper, posix.dirname(dir), deadline);
  await prepareShard(zookeeper, dir, name, deadline);
  const { floor, guard } = await readFloor(zookeeper, dir, deadline);
  const id = randomId();
  const state: LockState = { name, id, generation: 0, token: floor, acquisitions: 0, waitedMs: 0, expiries: 0 };
  await zookeeper.commit([guard, ...createNamed(dir, state), { op: 'create', path: `${dir}/${id}/0` }], deadline);
  return readNamed(zookeeper, dir, deadline);
}

/** A program that locks each order or customer once would fill a shard with idle locks, so those give way. */
async function makeRoom(zookeeper: ZooKeeper, shard: string, deadline: Deadline): Promise<void> {
  if (((await zookeeper.stat(shard, deadline))?.numChildren ?? 0) < LIMITS.children) return;
  const dirs = await childPaths(zookeeper, shard, deadline);
  for (const chunk of chunks(dirs)) {
    const removed = await Promise.all(chunk.map((dir) => removeIfIdle(zookeeper, dir, Infinity, deadline)));
    if (removed.includes(true)) return;
  }
}

/** A shard outlives its locks and remembers the highest token of those removed. A new lock starts from there. */
async function readFloor(
  zookeeper: ZooKeeper,
  dir: string,
  deadline: Deadline,
): Promise<{ floor: number; guard: Extract<Op, { op: 'check' }> }> {
  const path = posix.dirname(dir);
  const shard = await zookeeper.get(path, deadline);
  const version = shard?.stat.version ?? 0;
  const floor = shard?.data.length ? decodeRecord<number>(shard.data, `The znode ${path}`) : 0;
  return { floor, guard: { op: 'check', path, version } };
}
