import { unlessAborted } from './abort.ts';

interface Ticket {
  weight: number;
  admit(): void;
}

/** Admits callers in their order, as far as their weights fit. One that is heavier than the capacity runs alone. */
export class Semaphore {
  readonly #capacity: number;
  readonly #waiting = new Set<Ticket>();
  #used = 0;

  constructor(capacity: number) {
    this.#capacity = capacity;
  }

  async run<T>(weight: number, signal: AbortSignal | undefined, work: () => Promise<T>): Promise<T> {
    const ticket = { weight, admit: (): void => {} };
    const admitted = new Promise<void>((resolve) => (ticket.admit = resolve));
    this.#waiting.add(ticket);
    this.#admit();
    try {
      await unlessAborted(signal, admitted);
      return await work();
    } finally {
      if (!this.#waiting.delete(ticket)) this.#used -= weight;
      this.#admit();
    }
  }

  #admit(): void {
    for (const ticket of this.#waiting) {
      if (this.#used > 0 && this.#used + ticket.weight > this.#capacity) return;
      this.#waiting.delete(ticket);
      this.#used += ticket.weight;
      ticket.admit();
    }
  }
}
