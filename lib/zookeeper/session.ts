import { setMaxListeners } from 'node:events';
import { BucketlineError } from '../core/errors.ts';
import { Ephemerals } from './ephemerals.ts';
import { ageOf, type Moment } from './moment.ts';
import type { Session } from './types.ts';
import type { Ticket } from './wire.ts';

/** The rest of the timeout is a margin for a late timer, and for clocks that run at different rates. */
const TRUSTED_SHARE = 0.95;

/** A session lasts for as long as the server cannot have expired it: one timeout from the last proof of contact. */
export class LiveSession implements Session {
  readonly id: string;
  readonly signal: AbortSignal;
  readonly ticket: Ticket;
  readonly ephemerals = new Ephemerals();
  readonly #controller = new AbortController();
  readonly #onLapse: () => void;
  #contact: Moment;
  #timer: NodeJS.Timeout | undefined;

  /** `onLapse` must call `end`. */
  constructor(ticket: Ticket, sent: Moment, onLapse: () => void) {
    this.id = ticket.id.toString('hex');
    this.signal = this.#controller.signal;
    this.ticket = ticket;
    this.#contact = sent;
    this.#onLapse = onLapse;
    // Every lease and lock of the process listens here.
    setMaxListeners(0, this.signal);
    this.#schedule();
  }

  get timeoutMs(): number {
    return this.ticket.timeoutMs;
  }

  alive(): boolean {
    if (!this.signal.aborted && this.#timeLeft() <= 0) this.#onLapse();
    return !this.signal.aborted;
  }

  /** Counts from when the request was sent, since its reply may have been long on the way. */
  confirm(sent: Moment): void {
    if (sent.monotonic > this.#contact.monotonic) this.#contact = sent;
  }

  end(why: string): void {
    clearTimeout(this.#timer);
    this.#controller.abort(new BucketlineError('LEASE_LOST', `ZooKeeper session ${this.id} has ended: ${why}.`));
  }

  #timeLeft(): number {
    return this.timeoutMs * TRUSTED_SHARE - ageOf(this.#contact);
  }

  /** Looks more often than the timeout, because timers do not see the wall clock move. */
  #schedule(): void {
    const delayMs = Math.max(0, Math.min(this.#timeLeft(), this.timeoutMs / 10));
    this.#timer = setTimeout(() => this.alive() && this.#schedule(), delayMs);
  }
}
