import { Coalescer, coalesceByKey } from '../core/coalescer.ts';
import { type Deadline, timeLeft } from '../core/deadline.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { Op } from '../zookeeper/index.ts';
import { extend } from './intervene.ts';
import { copyOf, type GroupBacklog, type Lease, type Ledger } from './ledger.ts';
import { type Outcome, settle } from './settle.ts';
import type { LedgerStore } from './store.ts';

export type Leased = GroupBacklog & { lease: Lease };

/** What the owner of a lease asks for: to keep it for so long from now, or to end it. */
export type LeaseCall = { extendMs: number } | Pick<Outcome, 'finished' | 'failure' | 'hold' | 'of'>;

interface Edit {
  owner: string;
  call: LeaseCall;
}

/** The lease's backlog after the call, nothing if the lease is lost, or that the write had no room for its failure. */
type Result = GroupBacklog | undefined | 'no room';

/** The pulled leases of one ledger, by their owners. Calls that come together share one read and one write. */
export class PulledLeases {
  readonly #queue: QueueMetadata;
  readonly #store: LedgerStore;
  readonly #edits = new Coalescer<Edit, Result>((_, edits, deadline) => this.#write(edits, [], deadline));
  readonly #share = coalesceByKey();
  #known: { ledger: Ledger; leases: Map<string, Leased> } | undefined;

  constructor(queue: QueueMetadata, store: LedgerStore) {
    this.#queue = queue;
    this.#store = store;
  }

  /** A lease as this connection last saw it. It may have ended since, but it is never another message's. */
  known(owner: string): Leased | undefined {
    const ledger = this.#store.last;
    if (ledger && ledger !== this.#known?.ledger) this.#known = { ledger, leases: leasesIn(ledger) };
    return this.#known?.leases.get(owner);
  }

  /** Reads fresh, since the lease may have been given or extended through another server a moment ago. */
  async current(owner: string, deadline: Deadline): Promise<Leased | undefined> {
    await this.#share('', timeLeft(deadline), (shared) => this.#store.read({ ...shared, fresh: true }));
    const now = await this.#queue.now(deadline);
    return unexpired(this.known(owner), now);
  }

  /** Gives the lease's backlog after the call, or nothing if the lease is lost. `ops` commit with it, or it is a `CONFLICT`. */
  async apply(owner: string, call: LeaseCall, ops: Op[], deadline: Deadline): Promise<GroupBacklog | undefined> {
    const edit = { owner, call };
    for (let isFresh = false; ; ) {
      // Ops may be refused, and must not take other calls with them.
      const result =
        ops.length > 0
          ? (await this.#write([edit], ops, deadline))[0]
          : await this.#edits.add('', edit, timeLeft(deadline));
      if (result === 'no room') continue;
      // Only a fresh read proves that a lease is lost.
      if (result || isFresh || !(await this.current(owner, deadline))) return result;
      isFresh = true;
    }
  }

  #write(edits: Edit[], more: Op[], deadline: Deadline): Promise<Result[]> {
    const queue = this.#queue;
    return this.#store.change(deadline, async (change, ops) => {
      const now = await queue.now(deadline);
      const leases = leasesIn(change.ledger);
      const results: Result[] = [];
      const endings: { place: number; outcome: Outcome }[] = [];
      for (const [place, { owner, call }] of edits.entries()) {
        const backlog = unexpired(leases.get(owner), now);
        results.push(backlog);
        if (!backlog) continue;
        if ('extendMs' in call) {
          extend(change, backlog, queue.clock.latest() + call.extendMs);
          results[place] = copyOf(backlog);
          continue;
        }
        // A later call for the same lease finds it ended.
        leases.delete(owner);
        const { group, priority, first, lease } = backlog;
        const outcome = { group, priority, owner, token: lease.token, next: first + call.finished, ...call };
        endings.push({ place, outcome });
      }
      const outcomes = endings.map(({ outcome }) => outcome);
      const verdicts = settle(change, outcomes, queue.settings, { now, random: Math.random });
      for (const { place } of endings.slice(verdicts.length)) results[place] = 'no room';
      ops.push(...more);
      return results;
    });
  }
}

/** An owner is a secret. A map compares hashes first, so its speed does not tell how much of a guess is right. */
function leasesIn({ backlogs }: Ledger): Map<string, Leased> {
  const leases = new Map<string, Leased>();
  for (const backlog of backlogs) if (backlog.lease?.pulled) leases.set(backlog.lease.owner, backlog as Leased);
  return leases;
}

function unexpired(backlog: Leased | undefined, now: number): Leased | undefined {
  return backlog && backlog.lease.deadline > now ? backlog : undefined;
}
