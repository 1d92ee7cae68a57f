import { unlessAborted } from './abort.ts';

interface Ticket {
  weight: number;
  admit(): void;
}

/**
 * Admits callers as far as their weights fit. Their owners take turns, and each owner's callers keep their order. One that
 * is heavier than the capacity runs alone.
 */
export class Semaphore {
  readonly #capacity: number;
  readonly #reserve: number;
  /** By owner, starting with the one whose turn it is. */
  readonly #waiting = new Map<string, Set<Ticket>>();
  readonly #usedBy = new Map<string, number>();
  #used = 0;

  /** `reserve` is more room, for owners that have nothing running. So one whose work is stuck holds up no other. */
  constructor(capacity: number, reserve = 0) {
    this.#capacity = capacity;
    this.#reserve = reserve;
  }

  async run<T>(owner: string, weight: number, signal: AbortSignal | undefined, work: () => Promise<T>): Promise<T> {
    const ticket = { weight, admit: (): void => {} };
    const admitted = new Promise<void>((resolve) => (ticket.admit = resolve));
    const tickets = this.#waiting.get(owner) ?? new Set();
    this.#waiting.set(owner, tickets.add(ticket));
    this.#admit();
    try {
      await unlessAborted(signal, admitted);
      return await work();
    } finally {
      if (!tickets.delete(ticket)) this.#use(owner, -weight);
      else if (tickets.size === 0) this.#waiting.delete(owner);
      this.#admit();
    }
  }

  #admit(): void {
    // An owner that is served goes to the back, where this loop meets it again.
    for (const [owner, tickets] of this.#waiting) {
      const ticket = tickets.values().next().value as Ticket;
      const isRunning = this.#usedBy.has(owner);
      if (this.#used > 0 && this.#used + ticket.weight > this.#capacity + (isRunning ? 0 : this.#reserve)) {
        if (isRunning) continue;
        return;
      }
      tickets.delete(ticket);
      this.#waiting.delete(owner);
      if (tickets.size > 0) this.#waiting.set(owner, tickets);
      this.#use(owner, ticket.weight);
      ticket.admit();
    }
  }

  #use(owner: string, weight: number): void {
    const used = (this.#usedBy.get(owner) ?? 0) + weight;
    if (used > 0) this.#usedBy.set(owner, used);
    else this.#usedBy.delete(owner);
    this.#used += weight;
  }
}
