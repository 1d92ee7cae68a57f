import { randomBytes, randomInt } from 'node:crypto';
import type { Deadline } from '../core/deadline.ts';
import { BucketlineError, hasCode } from '../core/errors.ts';
import type { Commit, CommitOptions, Op, ZooKeeper } from './index.ts';
import { pinned } from './pending-calls.ts';

const PERIOD_MS = 5 * 60_000;
/** A marker is used during its own period and kept for two more, far longer than any write stays in doubt. */
const PERIODS_KEPT = 3;
const SHARDS = 16;
const MARKERS_PER_SHARD = 4000;
/** A burst of writes from one process moves on to the next shard after taking this many markers. */
const MARKERS_PER_TURN = 100;
const VOID = Buffer.from('void');

export type Refused = Extract<Commit, { outcome: 'refused' }>;
/** `results` is missing when the reply was lost and only the marker told. */
export type Settled =
  Refused | { outcome: 'committed'; results?: Extract<Commit, { outcome: 'committed' }>['results'] };

interface Marker {
  path: string;
  period: number;
  version: number;
}

/**
 * Makes a transaction happen once and tells whether it did, even when its reply is lost.
 *
 * Each transaction also advances the version of a marker, a znode that no other write is using. After a lost reply
 * the writer tries to void that same version. Only one of the two can succeed, so the marker then shows which did.
 */
export class CommitMarkers {
  readonly #zookeeper: ZooKeeper;
  readonly #free: Marker[] = [];
  /** These belong to writes whose outcome was never learnt, and which could still be on their way. */
  readonly #doubtful = new Set<Marker>();
  #made = randomInt(SHARDS) * MARKERS_PER_TURN;

  /** @internal */
  constructor(zookeeper: ZooKeeper) {
    this.#zookeeper = zookeeper;
  }

  /** Throws `OUTCOME_UNKNOWN` if the answer cannot be had in time. Any other error means that nothing was changed. */
  async commit(ops: Op[], options: CommitOptions = {}): Promise<Settled> {
    const deadline = { endsAt: pinned(options).endsAt, signal: options.signal, session: options.session };
    if (this.#doubtful.size > 0) await this.#voidDoubtful(deadline);
    for (;;) {
      const marker = await this.#take(deadline);
      const advance: Op = { op: 'set', path: marker.path, version: marker.version };
      const commit = await this.#zookeeper.commit([advance, ...ops], deadline).catch((error: unknown) => {
        this.#free.push(marker);
        throw error;
      });
      if (commit.outcome === 'refused') {
        if (commit.op === advance) continue;
        this.#free.push(marker);
        return { ...commit, index: commit.index - 1 };
      }
      const applied = commit.outcome === 'committed' || (await this.#wasApplied(marker, deadline));
      marker.version++;
      this.#free.push(marker);
      if (commit.outcome === 'committed') return { outcome: 'committed', results: commit.results.slice(1) };
      if (applied) return { outcome: 'committed' };
    }
  }

  /** Removes the markers that no writer can still be asking about. */
  async expire(deadline: Deadline): Promise<void> {
    const shards = await this.#zookeeper.children('/receipts', deadline);
    if (!shards?.length) return;
    const oldest = (await this.#period(deadline)) - PERIODS_KEPT + 1;
    const expired = shards.filter((shard) => Number.parseInt(shard, 10) < oldest);
    await Promise.all(expired.map((shard) => this.#zookeeper.remove(`/receipts/${shard}`, deadline)));
  }

  /** Once this resolves, the write that used the marker has happened or never will. It gives true if it never will. */
  async #void({ path, version }: Marker, deadline: Deadline): Promise<boolean> {
    for (;;) {
      const { outcome } = await this.#zookeeper.commit([{ op: 'set', path, version, data: VOID }], pinned(deadline));
      if (outcome !== 'unknown') return outcome === 'committed';
    }
  }

  /** Keeps a write that was given up from landing after one that was made later. */
  async #voidDoubtful(deadline: Deadline): Promise<void> {
    for (const marker of this.#doubtful) {
      await this.#void(marker, deadline);
      this.#doubtful.delete(marker);
    }
  }

  async #wasApplied(marker: Marker, deadline: Deadline): Promise<boolean> {
    let cause: unknown;
    try {
      if (await this.#void(marker, deadline)) return false;
      const node = await this.#zookeeper.get(marker.path, { ...pinned(deadline), fresh: true });
      if (node) return !node.data.equals(VOID);
    } catch (error) {
      this.#doubtful.add(marker);
      cause = error;
    }
    throw new BucketlineError(
      'OUTCOME_UNKNOWN',
      'ZooKeeper was lost after the write was sent, so it may or may not be stored. ' +
        'An enqueue is safe to repeat under the same idempotency key.',
      { cause },
    );
  }

  async #take(deadline: Deadline): Promise<Marker> {
    const period = await this.#period(deadline);
    for (let marker = this.#free.pop(); marker; marker = this.#free.pop()) {
      if (marker.period >= period) return marker;
    }
    const shard = `/receipts/${period}-${Math.floor(this.#made++ / MARKERS_PER_TURN) % SHARDS}`;
    const stat = await this.#zookeeper.stat(shard, deadline);
    if (!stat) {
      await this.#zookeeper.ensure(shard, deadline);
      // Whoever opens a period clears the old ones, so that they stay few where no sweeper runs.
      await this.expire(deadline).catch((error: unknown) => {
        if (!hasCode(error, 'UNAVAILABLE')) throw error;
      });
    } else if (stat.numChildren >= MARKERS_PER_SHARD) {
      throw new BucketlineError('OVERLOADED', 'Too many processes are writing at once. Try again in a few minutes.');
    }
    const path = `${shard}/${randomBytes(12).toString('hex')}`;
    const created = await this.#zookeeper.commit([{ op: 'create', path }], deadline);
    return created.outcome === 'committed' ? { path, period, version: 0 } : this.#take(deadline);
  }

  async #period(deadline: Deadline): Promise<number> {
    return Math.floor((await this.#zookeeper.clock(deadline)).earliest() / PERIOD_MS);
  }
}
