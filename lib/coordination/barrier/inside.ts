import { parseInput, quote } from '../../core/input.ts';
import type { ZooKeeper } from '../../zookeeper/index.ts';
import { BarrierBrokenError, BarrierTimeoutError } from '../errors.ts';
import { type WaitOptions, waitOptionsSchema } from '../options.ts';
import type { Round } from '../types.ts';
import { type Cancellation, sessionDeadline, type Waits } from '../waits.ts';
import type { Entrant, Seated } from './entering.ts';
import { Ring } from './ring.ts';
import { type RoundRecord, removePresence } from './rounds.ts';

/** A member of an open round, from when it is let in until it has left or the round is broken. */
export class Inside {
  readonly round: Round;
  readonly #waits: Waits;
  readonly #zookeeper: ZooKeeper;
  readonly #entrant: Entrant;
  readonly #seated: Seated;
  readonly #ring: Ring;
  readonly #broken = new AbortController();
  /** Aborted once the member has stopped working, by leaving or otherwise. */
  readonly #stopped = new AbortController();
  #present = true;
  #leaving: Promise<{ last: boolean }> | undefined;

  constructor(waits: Waits, entrant: Entrant, seated: Seated) {
    this.#waits = waits;
    this.#zookeeper = waits.stores.zookeeper;
    this.#entrant = entrant;
    this.#seated = seated;
    this.#ring = new Ring(waits, seated, entrant.parties.count);
    const { signal } = this.#broken;
    this.round = {
      number: seated.round.number,
      member: entrant.member,
      get signal(): AbortSignal {
        // After a freeze, this notices the expiry before any timer does.
        seated.session.alive();
        return signal;
      },
      leave: (options = {}) => this.#leave(options),
      abandon: () => this.#abandon(),
    };
    seated.session.signal.addEventListener('abort', this.#onLost);
    waits.closing.addEventListener('abort', this.#onLost);
    if (!seated.session.alive() || waits.closing.aborted) this.#onLost();
    else void this.#work();
  }

  /** Watches the round while the member works. */
  async #work(): Promise<void> {
    const { signal } = this.#stopped;
    try {
      const followed = await this.#waits.acrossSessions(signal, (bound) => this.#ring.watch(signal, bound));
      if ('record' in followed && !signal.aborted) this.#break(followed.record);
    } catch {
      // A member that cannot watch would leave a gap in the ring.
      this.#onLost();
    }
  }

  async #leave(given: WaitOptions): Promise<{ last: boolean }> {
    const options = parseInput(waitOptionsSchema, given, 'barrier option');
    this.round.signal.throwIfAborted();
    const what = `leave barrier ${quote(this.#entrant.name)}`;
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
    const { name, parties } = this.#entrant;
    this.#stop();
    const followed = await this.#waits
      .acrossSessions(callerGone, (bound) => this.#ring.leave(cancelled, bound))
      .finally(() => this.#depart());
    if ('seen' in followed) {
      if (!followed.seen) throw cancelled.reason;
      throw new BarrierTimeoutError(name, 'leave', parties.count, [...followed.seen.done], [...followed.seen.awaited]);
    }
    if (followed.record?.phase !== 'finished') throw this.#break(followed.record);
    return { last: followed.record.last === this.#seated.seat };
  }

  async #abandon(): Promise<void> {
    if (this.#stopped.signal.aborted) return;
    const { round, seat } = this.#seated;
    this.#onLost();
    await removePresence(this.#zookeeper, round, seat, this.#waits.deadline());
    await this.#ring.review();
  }

  readonly #onLost = (): void => {
    if (!this.#stopped.signal.aborted) this.#break(undefined);
  };

  /** Without a record to say otherwise, it is this member that was lost. */
  #break(record: RoundRecord | undefined): unknown {
    const { name, member } = this.#entrant;
    const lost = record?.phase === 'broken' ? record.lost : record ? [] : [member];
    this.#stop();
    this.#depart();
    this.#broken.abort(new BarrierBrokenError(name, this.round.number, lost));
    return this.#broken.signal.reason;
  }

  #stop(): void {
    this.#seated.session.signal.removeEventListener('abort', this.#onLost);
    this.#waits.closing.removeEventListener('abort', this.#onLost);
    this.#stopped.abort();
  }

  #depart(): void {
    const { round, seat, session } = this.#seated;
    if (this.#present) this.#waits.detach(removePresence(this.#zookeeper, round, seat, sessionDeadline(session)));
    this.#present = false;
  }
}
