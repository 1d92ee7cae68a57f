import { type Deadline, sleep, timeLeft } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { decodeRecord, encodeRecord } from '../core/record.ts';
import type { Op, ReadOptions, ZooKeeper } from './index.ts';

/** Versions are 32 bits wide and -1 means "any", so a busy node is made anew long before it gets there. */
const RENEW_AT_VERSION = 2 ** 30;

/** A value as it was read, with the version that a compare-and-set needs. */
export interface Versioned<T> {
  value: T;
  version: number;
}

export async function readRecord<T>(
  zookeeper: ZooKeeper,
  path: string,
  options: ReadOptions,
): Promise<Versioned<T> | undefined> {
  const node = await zookeeper.get(path, options);
  return node && { value: decodeRecord<T>(node.data, `The znode ${path}`), version: node.stat.version };
}

export function createRecord(path: string, value: unknown): Op {
  return { op: 'create', path, data: encodeRecord(value) };
}

/**
 * A compare-and-set of a childless node that may be written without end. For a stale writer to be fooled by the
 * renewal, it would have to sleep through a billion writes between its read and its commit.
 */
export function replace(path: string, version: number, data: Buffer): Op[] {
  if (version < RENEW_AT_VERSION) return [{ op: 'set', path, version, data }];
  return [
    { op: 'delete', path, version },
    { op: 'create', path, data },
  ];
}

export function versionAfterReplace(version: number): number {
  return version < RENEW_AT_VERSION ? version + 1 : 0;
}

/** Unlike `ensure` it makes no parent, so it cannot bring back part of something that was deleted. */
export async function createIfMissing(zookeeper: ZooKeeper, path: string, deadline: Deadline): Promise<void> {
  for (;;) {
    if ((await zookeeper.commit([{ op: 'create', path }], deadline)).outcome !== 'unknown') return;
  }
}

/**
 * Repeats an optimistic change until it returns something, pausing longer as it keeps losing to other writers.
 * `what` completes "Gave up trying to".
 */
export async function retryOnConflict<T>(
  what: string,
  deadline: Deadline,
  attempt: () => Promise<T | undefined>,
): Promise<T> {
  const endsAt = performance.now() + timeLeft(deadline);
  for (let losses = 0; ; losses++) {
    const result = await attempt();
    if (result !== undefined) return result;
    if (losses > 1) await sleep(Math.random() * Math.min(2 ** (losses - 1), 50), deadline.signal);
    deadline.signal?.throwIfAborted();
    // A blocked event loop can use up all the time during one try, so the first few are always made.
    if (losses > 1 && performance.now() >= endsAt) {
      throw new BucketlineError('UNAVAILABLE', `Gave up trying to ${what}: other writers kept coming first.`);
    }
  }
}
