import { Coalescer } from '../../core/coalescer.ts';
import type { Deadline } from '../../core/deadline.ts';
import { BucketlineError } from '../../core/errors.ts';
import { parseInput, quote } from '../../core/input.ts';
import { decodeRecord } from '../../core/record.ts';
import type { ZooKeeper } from '../../zookeeper/index.ts';
import { LIMITS } from '../limits.ts';
import { changeState, directoryOf, readCounter, readNamed } from '../named-nodes.ts';
import { type WaitOptions, waitOptionsSchema } from '../options.ts';
import type { HeldLock, LockCaller, LockStatus } from '../types.ts';
import type { Waits } from '../waits.ts';
import { Acquisition } from './acquire.ts';
import { findTail, type LockState, readLine, type Tail } from './line.ts';
import type { Caller } from './place.ts';

export interface Lock {
  readonly name: string;
  /** Waits its turn. Throws `TIMEOUT` after `timeoutMs`, and is then out of the line. */
  acquire(options?: WaitOptions): Promise<HeldLock>;
  status(): Promise<LockStatus>;
  /** Takes the lock from its holder and lets the next in line have it. Says whether it had a holder. */
  reset(): Promise<boolean>;
}

/** The locks of one connection. */
export class Locks {
  readonly #waits: Waits;
  /** Callers that come together look for the tail once, and so join it in the order of their calls. */
  readonly #tails: Coalescer<void, Tail>;

  constructor(waits: Waits) {
    this.#waits = waits;
    this.#tails = new Coalescer(async (name, callers, deadline) => {
      const tail = await findTail(waits.stores.zookeeper, name, deadline);
      return callers.map((_, index) => ({ ...tail, length: tail.length + index }));
    });
  }

  named(name: string): Lock {
    const waits = this.#waits;
    const dir = directoryOf('locks', name);
    return {
      name,
      acquire: async (options = {}) =>
        new Acquisition(waits, name, () => this.#tail(name)).run(parseInput(waitOptionsSchema, options, 'lock option')),
      status: async () =>
        (await lockStatus(waits.stores.zookeeper, dir, waits.deadline())) ?? {
          name,
          holder: undefined,
          waiters: [],
          totals: { acquisitions: 0, waitedMs: 0, timeouts: 0, expiries: 0 },
        },
      reset: () => this.#evict(dir, waits.deadline()),
    };
  }

  async #tail(name: string): Promise<Tail> {
    const tail = await this.#tails.add(name, undefined, this.#waits.stores.timeoutMs);
    if (tail.length < LIMITS.lockWaiters) return tail;
    throw new BucketlineError('OVERLOADED', `Lock ${quote(name)} has ${LIMITS.lockWaiters} callers. Try again later.`);
  }

  async #evict(dir: string, deadline: Deadline): Promise<boolean> {
    const { zookeeper, markers } = this.#waits.stores;
    let path: string | undefined;
    for (;;) {
      const lock = await readNamed<LockState>(zookeeper, dir, { ...deadline, fresh: true });
      // Only the holder that was there first: one that took over meanwhile is not the one that was stuck.
      path ??= lock?.state.holder?.path;
      if (!lock || !path || lock.state.holder?.path !== path) return false;
      const commit = await markers.commit(
        [{ op: 'delete', path }, ...changeState(lock, { holder: undefined })],
        deadline,
      );
      if (commit.outcome === 'committed' || commit.index === 0) return commit.outcome === 'committed';
    }
  }
}

export async function lockStatus(
  zookeeper: ZooKeeper,
  dir: string,
  deadline: Deadline,
): Promise<LockStatus | undefined> {
  const before = await readNamed<LockState>(zookeeper, dir, { ...deadline, fresh: true });
  if (!before) return undefined;
  const line = await readLine(zookeeper, before.instance, deadline);
  const [timeouts, after, ...nodes] = await Promise.all([
    readCounter(zookeeper, dir, deadline),
    readNamed<LockState>(zookeeper, dir, deadline),
    ...line.map((path) => zookeeper.get(path, deadline)),
  ]);
  const { name, token, holder, acquisitions, waitedMs, expiries } = (after ?? before).state;
  const callers = new Map<string | undefined, LockCaller>();
  for (const [index, node] of nodes.entries()) {
    if (!node) continue;
    callers.set(line[index], { ...decodeRecord<Caller>(node.data, 'A lock waiter'), since: new Date(node.stat.ctime) });
  }
  const holding = holder && callers.get(holder.path);
  // The next holder will store this expiry. A holder that was named before and after the listing was not just
  // releasing.
  const expired = holder && holder.path === before.state.holder?.path && !line.includes(holder.path);
  return {
    name,
    holder: holding && { ...holding, since: new Date(holder.since), fencingToken: token },
    waiters: [...callers.values()].filter((caller) => caller !== holding),
    totals: { acquisitions, waitedMs, timeouts, expiries: expiries + (expired ? 1 : 0) },
  };
}
