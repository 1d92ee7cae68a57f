import { BucketlineError } from '../core/errors.ts';
import { HTTP_LIMITS } from '../core/http-limits.ts';

/** Reservations up to this size may go a little past the capacity, so that large ones never hold up an ack. */
export const SMALL_BYTES = 64 * 1024;
const MAX_WAITING = 1000;

interface Waiter {
  holder: object;
  bytes: number;
  settle(admitted: boolean): void;
}

/** A bounded amount of memory, which requests reserve before they use it. */
export class MemoryBudget {
  readonly #capacity: number;
  readonly #held = new WeakMap<object, number>();
  readonly #waiting = new Set<Waiter>();
  #used = 0;

  constructor(capacity: number) {
    this.#capacity = capacity;
  }

  get contended(): boolean {
    return this.#waiting.size > 0 || this.#used > this.#capacity;
  }

  /** Adds to what `holder` has, once there is room. It throws `OVERLOADED` if there is none within `waitMs`. */
  async reserve(holder: object, wanted: number, waitMs: number = HTTP_LIMITS.memoryWaitMs): Promise<void> {
    // An estimate may be larger than the whole budget, and would then never be admitted.
    const bytes = Math.min(wanted, this.#capacity / 2);
    if (this.#take(holder, bytes)) return;
    const admitted = await new Promise<boolean>((resolve) => {
      const settle = (admitted: boolean): void => {
        clearTimeout(timer);
        this.#waiting.delete(waiter);
        resolve(admitted);
      };
      const timer = setTimeout(settle, waitMs, false);
      const waiter = { holder, bytes, settle };
      if (this.#waiting.add(waiter).size > MAX_WAITING) this.#waiting.values().next().value?.settle(false);
    });
    if (!admitted)
      throw new BucketlineError('OVERLOADED', 'The server has no memory free for this request. Try again.');
  }

  /** Sets what `holder` has without waiting, for memory that is in use already. Zero frees it all. */
  set(holder: object, bytes: number): void {
    const change = bytes - (this.#held.get(holder) ?? 0);
    this.#used += change;
    if (bytes > 0) this.#held.set(holder, bytes);
    else this.#held.delete(holder);
    if (change >= 0) return;
    // The newest go first, so that a crowd of stalled senders does not delay everyone who comes after it.
    for (const waiter of [...this.#waiting].reverse()) if (this.#take(waiter.holder, waiter.bytes)) waiter.settle(true);
  }

  #take(holder: object, bytes: number): boolean {
    const fits = bytes === 0 || this.#used + bytes <= this.#capacity * (bytes <= SMALL_BYTES ? 1.25 : 1);
    if (fits) this.set(holder, (this.#held.get(holder) ?? 0) + bytes);
    return fits;
  }
}
