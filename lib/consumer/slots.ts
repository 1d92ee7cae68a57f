import type { Claim } from '../ledger/claim.ts';
import { TIMING } from './timing.ts';

interface Taker {
  wake(): void;
}

/** A consumer's concurrency, shared among its partitions. They take turns, so that none of them starves. */
export class Slots {
  /** A suspect is claimed or running. A worker never runs two together, so its next death shows which one kills. */
  hasSuspect = false;
  readonly concurrency: number;
  #free: number;
  /** The takers that found no slot, longest waiting first. */
  readonly #waiting = new Set<Taker>();
  #sliceEndsAt = performance.now() + TIMING.sliceMs;

  constructor(concurrency: number) {
    this.concurrency = concurrency;
    this.#free = concurrency;
  }

  get full(): boolean {
    return this.#free === 0;
  }

  /** How many slots a taker may use now. If none, it is woken when its turn comes. */
  available(taker: Taker): number {
    const [next = taker] = this.#waiting;
    if (this.#free > 0 && (next === taker || performance.now() < this.#sliceEndsAt)) return this.#free;
    this.#waiting.add(taker);
    return 0;
  }

  /** The taker has had its turn, or wants none. `shared` says that other workers are busy in its partition. */
  served(taker: Taker, shared = false): void {
    const [next] = this.#waiting;
    if (next === taker) this.#sliceEndsAt = performance.now() + (shared ? TIMING.sharedSliceMs : TIMING.sliceMs);
    this.#waiting.delete(taker);
  }

  /** Queues a taker for the next free slot. */
  enqueue(taker: Taker): void {
    this.#waiting.add(taker);
  }

  take({ suspect }: Claim): void {
    this.#free--;
    if (suspect) this.hasSuspect = true;
  }

  give({ suspect }: Claim): void {
    this.#free++;
    if (suspect) this.hasSuspect = false;
  }

  /** Offers the free slots to the taker that has waited longest. */
  offer(): void {
    const [next] = this.#waiting;
    if (this.#free > 0) next?.wake();
  }
}
