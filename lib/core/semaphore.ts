import { unlessAborted } from './abort.ts';

interface Ticket {
  weight: number;
  urgent: boolean;
  admit?(): void;
}

/** What makes a caller give up work that takes turns: `signal` at any time, and `patience` only while it waits for one. */
export interface TurnSignals {
  signal?: AbortSignal;
  patience?: AbortSignal;
}

/** Room beyond the capacity, which only some callers may use. */
interface Reserves {
  /** For an owner that has nothing running. So one whose work is stuck holds up no other. */
  first?: number;
  urgent?: number;
}

/**
 * Admits callers as far as their weights fit. The owner that has least running goes next, equals take turns, and each
 * owner's callers keep their order. One that is heavier than the capacity runs alone.
 */
export class Semaphore {
  readonly #capacity: number;
  readonly #reserves: Required<Reserves>;
  /** By owner, starting with the one that has waited longest for a turn. */
  readonly #waiting = new Map<string, Set<Ticket>>();
  readonly #usedBy = new Map<string, number>();
  #used = 0;
  #usedAt = performance.now();

  constructor(capacity: number, { first = 0, urgent = 0 }: Reserves = {}) {
    this.#capacity = capacity;
    this.#reserves = { first, urgent };
  }

  /** How long it is since the last work ended, or 0 while some is running. */
  get idleMs(): number {
    return this.#used > 0 ? 0 : performance.now() - this.#usedAt;
  }

  /** `patience` ends only a wait: a caller for which there is room at once goes ahead whatever it says. */
  async run<T>(
    owner: string,
    work: () => Promise<T>,
    { weight = 1, urgent = false, patience }: { weight?: number; urgent?: boolean; patience?: AbortSignal } = {},
  ): Promise<T> {
    const ticket: Ticket = { weight, urgent };
    const tickets = this.#waiting.get(owner) ?? new Set();
    this.#waiting.set(owner, tickets.add(ticket));
    this.#admit();
    try {
      if (tickets.has(ticket)) await unlessAborted(patience, new Promise<void>((resolve) => (ticket.admit = resolve)));
      return await work();
    } finally {
      if (!tickets.delete(ticket)) this.#use(owner, -weight);
      else if (tickets.size === 0) this.#waiting.delete(owner);
      this.#admit();
    }
  }

  #admit(): void {
    for (let owner = this.#next(); owner !== undefined; owner = this.#next()) {
      const tickets = this.#waiting.get(owner) as Set<Ticket>;
      const ticket = firstOf(tickets);
      tickets.delete(ticket);
      this.#waiting.delete(owner);
      if (tickets.size > 0) this.#waiting.set(owner, tickets);
      this.#use(owner, ticket.weight);
      ticket.admit?.();
    }
  }

  #next(): string | undefined {
    let next: string | undefined;
    let least = Infinity;
    for (const [owner, tickets] of this.#waiting) {
      const { weight, urgent } = firstOf(tickets);
      const used = this.#usedBy.get(owner) ?? 0;
      const reserve = used === 0 ? this.#reserves.first : urgent ? this.#reserves.urgent : 0;
      const fits = this.#used === 0 || this.#used + weight <= this.#capacity + reserve;
      // Nobody passes an owner that has nothing running, or light callers could keep a heavy one out for good.
      if (used === 0) return fits ? owner : undefined;
      if (fits && used < least) [next, least] = [owner, used];
    }
    return next;
  }

  #use(owner: string, weight: number): void {
    const used = (this.#usedBy.get(owner) ?? 0) + weight;
    if (used > 0) this.#usedBy.set(owner, used);
    else this.#usedBy.delete(owner);
    this.#used += weight;
    this.#usedAt = performance.now();
  }
}

function firstOf(tickets: Set<Ticket>): Ticket {
  return tickets.values().next().value as Ticket;
}
