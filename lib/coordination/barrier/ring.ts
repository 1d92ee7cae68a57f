import type { Op, ZooKeeper } from '../../zookeeper/index.ts';
import { increment } from '../named-nodes.ts';
import { type SessionDeadline, TIMED_OUT, type Waits, WatchWaiter } from '../waits.ts';
import type { Seated } from './entering.ts';
import { OPEN, presencePath, type RoundRecord, readRound, removePresence } from './rounds.ts';
import { type Attendance, neighbourOf } from './rules.ts';
import { trimRounds } from './sweep.ts';
import { review } from './transitions.ts';

/**
 * How a member's wait ended. If the round ended, it has the round's `record`, unless that was removed. If the member
 * gave up, it has what it had `seen` of the others, provided that it was by timing out.
 */
type Followed = { record: RoundRecord | undefined } | { seen: Attendance | undefined };

/**
 * An open round, as one member follows it. The members form a ring, in which each watches the next. One that goes wakes
 * only its watcher, which then looks at them all, so there is no counter whose own death would need noticing.
 */
export class Ring {
  readonly #waits: Waits;
  readonly #zookeeper: ZooKeeper;
  readonly #seated: Seated;
  readonly #parties: number;
  #neighbour: string;
  #done = false;
  /** This member may have been the last to be done, so it has to look at them all. */
  #mustReview = false;

  constructor(waits: Waits, seated: Seated, parties: number) {
    this.#waits = waits;
    this.#zookeeper = waits.stores.zookeeper;
    this.#seated = seated;
    this.#parties = parties;
    this.#neighbour = seated.neighbour;
  }

  /** Keeps the member's watch while it works, until the round ends or `over` is aborted. */
  watch(cancelled: AbortSignal, bound: SessionDeadline): Promise<Followed> {
    return this.#follow(cancelled, bound, false);
  }

  /** Says that the member is done, and waits until the round ends or `over` is aborted. */
  async leave(cancelled: AbortSignal, bound: SessionDeadline): Promise<Followed> {
    const { round, seat, session } = this.#seated;
    if (session === bound.session) {
      await this.#sayDone(bound);
    } else {
      // Once its node is gone, the member is done or lost for good, whatever its old session still had under way.
      await removePresence(this.#zookeeper, round, seat, bound);
      this.#mustReview = true;
    }
    return this.#follow(cancelled, bound, true);
  }

  /** Looks at all the members, and ends the round if one is lost or all are done. */
  review(): Promise<Attendance> {
    const { round, seat } = this.#seated;
    return this.#waits.share(`review ${round.path}`, async (deadline) => {
      const seen = await review(this.#zookeeper, round, seat, deadline);
      const ended = seen.lost.length > 0 || seen.awaited.length === 0;
      if (ended) this.#waits.detach(trimRounds(this.#zookeeper, round, this.#waits.deadline()));
      return seen;
    });
  }

  async #follow(cancelled: AbortSignal, bound: SessionDeadline, leaving: boolean): Promise<Followed> {
    const zookeeper = this.#zookeeper;
    const { round, seat } = this.#seated;
    const waiter = new WatchWaiter(zookeeper, [cancelled, bound.signal]);
    const watching = { ...bound, watch: waiter.watch };
    try {
      for (let seen: Attendance | undefined; leaving || !cancelled.aborted; ) {
        // In this order: a neighbour that went because the round had ended is no cause for a review.
        const [neighbour, record] = await Promise.all([
          zookeeper.stat(presencePath(round, this.#neighbour), watching),
          readRound(zookeeper, round, watching),
        ]);
        if (record?.phase !== 'open') return { record };
        const timedOut = cancelled.reason === TIMED_OUT;
        if (timedOut && seen?.awaited.length) {
          await zookeeper.commit([increment(round.dir)], bound);
          return { seen };
        }
        if (this.#mustReview || !neighbour || timedOut) {
          const now = await this.review();
          if (leaving) this.#mustReview = false;
          this.#neighbour = neighbourOf(seat, now.ring);
          if (timedOut) seen = now;
        } else if (cancelled.aborted) {
          break;
        } else {
          await waiter.sleep();
        }
      }
      return { seen: undefined };
    } finally {
      waiter[Symbol.dispose]();
    }
  }

  async #sayDone(bound: SessionDeadline): Promise<void> {
    const { round, seat } = this.#seated;
    const ops: Op[] = [
      { op: 'check', path: round.path, version: OPEN },
      { op: 'check', path: presencePath(round, seat) },
      { op: 'create', path: `${round.path}/done/${seat}` },
      // Written only for its reply, which counts the members that are done.
      { op: 'set', path: `${round.path}/done` },
    ];
    while (!this.#done) {
      const commit = await this.#zookeeper.commit(ops, bound);
      this.#done = commit.outcome !== 'unknown';
      const count = commit.outcome === 'committed' ? commit.results[3]?.stat?.numChildren : undefined;
      this.#mustReview = count === undefined || count >= this.#parties;
    }
  }
}
