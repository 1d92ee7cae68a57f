import { onAbort } from '../core/abort.ts';
import { parseInput, quote } from '../core/input.ts';
import type { Op, Session } from '../zookeeper/index.ts';
import { OPEN, type RoundRecord, type RoundStore } from './barrier-round.ts';
import { type MemberStates, neighbourOf } from './barrier-rules.ts';
import type { BarrierStore } from './barrier-store.ts';
import { BarrierBrokenError, BarrierTimeoutError } from './errors.ts';
import { commitUntilAnswered, increment } from './named-nodes.ts';
import { type Parties, type WaitOptions, waitOptionsSchema } from './options.ts';
import type { Round } from './types.ts';
import {
  type Cancellation,
  type SessionDeadline,
  sessionDeadline,
  TIMED_OUT,
  type Waits,
  WatchWaiter,
} from './waits.ts';

/** One call of `enter`: the barrier, and the member that the caller is. */
export interface EnterRequest {
  name: string;
  store: BarrierStore;
  parties: Parties;
  member: string;
}

/** A member's ephemeral node in a round, and the session that owns it. */
export interface Registration {
  round: RoundStore;
  node: string;
  session: Session;
}

/**
 * How a member's wait ended. If the round ended, it has the round's `record`, unless that was removed. If the member
 * gave up, it has the `states` of the others, provided that it was by timing out.
 */
type WaitResult = { record: RoundRecord | undefined } | { states: MemberStates | undefined };

/**
 * A member of an open round, from when it is let in until it has left or the round is broken. Each member watches the
 * next, and the last watches the first. So one that goes wakes only its watcher, which then checks them all.
 */
export class RoundMember {
  readonly handle: Round;
  readonly #waits: Waits;
  readonly #request: EnterRequest;
  readonly #registration: Registration;
  readonly #broken = new AbortController();
  /** This is aborted once the member has stopped working, by leaving or otherwise. */
  readonly #stopped = new AbortController();
  #neighbour: string;
  #present = true;
  #done = false;
  /** This member may have been the last to be done, so it has to check them all. */
  #mustCheck = false;
  #leaving: Promise<{ last: boolean }> | undefined;

  constructor(waits: Waits, request: EnterRequest, registration: Registration, neighbour: string) {
    this.#waits = waits;
    this.#request = request;
    this.#registration = registration;
    this.#neighbour = neighbour;
    const { signal } = this.#broken;
    this.handle = {
      number: registration.round.number,
      member: request.member,
      get signal(): AbortSignal {
        // After the process was frozen, this notices an expiry before any timer does.
        registration.session.alive();
        return signal;
      },
      leave: (options = {}) => this.#leave(options),
      abandon: () => this.#abandon(),
    };
    if (!registration.session.alive() || waits.closing.aborted) this.#lose();
    // A member that cannot watch counts as lost, because nobody would notice if its neighbour died.
    else this.#watchWhileWorking().catch(() => this.#lose());
  }

  async #watchWhileWorking(): Promise<void> {
    using _onExpiry = onAbort(this.#registration.session.signal, () => this.#lose());
    using _onClose = onAbort(this.#waits.closing, () => this.#lose());
    const { signal } = this.#stopped;
    const result = await this.#waits.acrossSessions(signal, (deadline) => this.#waitForEnd(signal, deadline, false));
    if ('record' in result && !signal.aborted) this.#break(result.record);
  }

  async #leave(given: WaitOptions): Promise<{ last: boolean }> {
    const options = parseInput(waitOptionsSchema, given, 'barrier option');
    this.handle.signal.throwIfAborted();
    const what = `leave barrier ${quote(this.#request.name)}`;
    this.#leaving ??= this.#waits
      .cancellable({ ...options, what }, (cancellation) => this.#waitForAll(cancellation))
      .catch((error: unknown) => {
        // A member that gave up waiting is still done, and may wait again.
        this.#leaving = undefined;
        throw error;
      });
    return this.#leaving;
  }

  async #waitForAll({ cancelled, callerGone }: Cancellation): Promise<{ last: boolean }> {
    const { name, parties } = this.#request;
    this.#stopped.abort();
    const leave = async (deadline: SessionDeadline): Promise<WaitResult> => {
      await this.#markDone(deadline);
      return this.#waitForEnd(cancelled, deadline, true);
    };
    const result = await this.#waits.acrossSessions(callerGone, leave).finally(() => this.#removePresence());
    if ('states' in result) {
      if (!result.states) throw cancelled.reason;
      throw new BarrierTimeoutError(name, 'leave', parties.count, [...result.states.done], [...result.states.awaited]);
    }
    if (result.record?.phase !== 'finished') throw this.#break(result.record);
    return { last: result.record.last === this.#registration.node };
  }

  async #markDone(deadline: SessionDeadline): Promise<void> {
    const { round, node, session } = this.#registration;
    if (session !== deadline.session) {
      // Once its node is gone, the member is done or lost for good, whatever its old session still had under way.
      await round.removePresence(node, deadline);
      this.#mustCheck = true;
    } else if (!this.#done) {
      const ops: Op[] = [
        { op: 'check', path: round.path, version: OPEN },
        { op: 'check', path: round.presencePath(node) },
        { op: 'create', path: `${round.path}/done/${node}` },
        // This is written only for its reply, which counts the members that are done.
        { op: 'set', path: `${round.path}/done` },
      ];
      const commit = await commitUntilAnswered(this.#waits.stores.zookeeper, ops, deadline);
      const count = commit.outcome === 'committed' ? commit.results[3]?.stat?.numChildren : undefined;
      this.#done = true;
      this.#mustCheck = count === undefined || count >= this.#request.parties.count;
    }
  }

  /** Watches the round and the member's neighbour, until the round ends or `cancelled` is aborted. */
  async #waitForEnd(cancelled: AbortSignal, deadline: SessionDeadline, leaving: boolean): Promise<WaitResult> {
    const { zookeeper } = this.#waits.stores;
    const { round, node } = this.#registration;
    using waiter = new WatchWaiter(zookeeper, [cancelled, deadline.signal]);
    const watching = { ...deadline, watch: waiter.watch };
    for (let final: MemberStates | undefined; leaving || !cancelled.aborted; ) {
      // The round is read second, so that a neighbour that went because the round had ended causes no check.
      const [neighbour, record] = await Promise.all([
        zookeeper.stat(round.presencePath(this.#neighbour), watching),
        round.read(watching),
      ]);
      if (record?.phase !== 'open') return { record };
      const timedOut = cancelled.reason === TIMED_OUT;
      if (timedOut && final?.awaited.length) {
        await zookeeper.commit([increment(round.dir)], deadline);
        return { states: final };
      }
      if (this.#mustCheck || !neighbour || timedOut) {
        const states = await this.#checkMembers();
        if (leaving) this.#mustCheck = false;
        this.#neighbour = neighbourOf(node, states.nodes);
        if (timedOut) final = states;
      } else if (cancelled.aborted) {
        break;
      } else {
        await waiter.sleep();
      }
    }
    return { states: undefined };
  }

  /** Reads the states of all the members, and ends the round if one is lost or all are done. */
  #checkMembers(): Promise<MemberStates> {
    const { round, node } = this.#registration;
    return this.#waits.share(`check ${round.path}`, async (deadline) => {
      const states = await round.checkMembers(node, deadline);
      const ended = states.lost.length > 0 || states.awaited.length === 0;
      if (ended) this.#waits.detach(this.#request.store.trim(round.number, this.#waits.deadline()));
      return states;
    });
  }

  async #abandon(): Promise<void> {
    if (this.#stopped.signal.aborted) return;
    this.#lose();
    await this.#registration.round.removePresence(this.#registration.node, this.#waits.deadline());
    await this.#checkMembers();
  }

  #lose(): void {
    if (!this.#stopped.signal.aborted) this.#break(undefined);
  }

  /** Aborts the member's signal and gives its reason. Without a record, this member is the one that was lost. */
  #break(record: RoundRecord | undefined): unknown {
    const { name, member } = this.#request;
    const lost = record?.phase === 'broken' ? record.lost : record ? [] : [member];
    this.#stopped.abort();
    this.#removePresence();
    this.#broken.abort(new BarrierBrokenError(name, this.handle.number, lost));
    return this.#broken.signal.reason;
  }

  #removePresence(): void {
    const { round, node, session } = this.#registration;
    if (this.#present) this.#waits.detach(round.removePresence(node, sessionDeadline(session)));
    this.#present = false;
  }
}
