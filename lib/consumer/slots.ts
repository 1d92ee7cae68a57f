import type { Claim, Demand, Suspects } from '../ledger/claim-builder.ts';
import { together } from '../ledger/claim-builder.ts';
import { sliceMs } from './decide.ts';
import { TIMING } from './timing.ts';

interface Taker {
  readonly partition: { index: number };
  wake(): void;
}

/** A consumer's concurrency, shared among its partitions. They take turns, so that none of them starves. */
export class Slots {
  readonly concurrency: number;
  #free: number;
  /** The claims with suspects. */
  readonly #suspects = new Set<Claim>();
  /** The claims whose handlers were aborted and have not ended, with their partitions. */
  readonly #aborted = new Map<Claim, number>();
  /** The takers that found no slot, longest waiting first. */
  readonly #waiting = new Set<Taker>();
  /** By partition, how many other workers it found at its last turn there. */
  readonly #others = new Map<number, number>();
  #sliceEndsAt = performance.now() + TIMING.sliceMs;

  constructor(concurrency: number) {
    this.concurrency = concurrency;
    this.#free = concurrency;
  }

  get full(): boolean {
    return this.#free <= 0;
  }

  /** Adds or removes free slots, for a consumer that has one for each waiting request. */
  resize(by: number): void {
    this.#free += by;
  }

  /** How many slots a taker may use now. If none, it is woken when its turn comes. */
  available(taker: Taker): number {
    const [next = taker] = this.#waiting;
    if (this.#free > 0 && (next === taker || performance.now() < this.#sliceEndsAt)) return this.#free;
    this.#waiting.add(taker);
    return 0;
  }

  /** The taker has had its turn, or wants none. If it took something, `others` counts the other workers in its partition. */
  served(taker: Taker, others = 0): void {
    const [next] = this.#waiting;
    this.#others.set(taker.partition.index, others);
    if (next === taker)
      this.#sliceEndsAt = performance.now() + sliceMs(others, [...this.#others.values()], Math.random());
    this.#waiting.delete(taker);
  }

  /** Queues a taker for the next free slot. */
  enqueue(taker: Taker): void {
    this.#waiting.add(taker);
  }

  take(claim: Claim): void {
    this.#free--;
    if (claim.suspects) this.#suspects.add(claim);
  }

  give(claim: Claim): void {
    this.#free++;
    if (claim.suspects) this.#suspects.delete(claim);
    if (this.hasAborted) this.#aborted.delete(claim);
  }

  /** Keeps a claim's groups from this consumer until its slot is given back. */
  markAborted(claim: Claim, partition: number): void {
    this.#aborted.set(claim, partition);
  }

  get hasAborted(): boolean {
    return this.#aborted.size > 0;
  }

  /** What the claims that hold slots forbid in a partition. */
  restrictions(partition: number): Pick<Demand, 'suspects' | 'busyGroups'> {
    let suspects: Suspects | undefined;
    for (const claim of this.#suspects) suspects = together(suspects, claim.suspects as Suspects);
    const aborted = [...this.#aborted].flatMap(([{ parts }, index]) => (index === partition ? parts : []));
    return { suspects, busyGroups: aborted.map(({ group }) => group) };
  }

  /** Offers the free slots to the taker that has waited longest. */
  offer(): void {
    const [next] = this.#waiting;
    if (this.#free > 0) next?.wake();
  }
}
