import { onAbort } from '../core/abort.ts';

/** A Lambda function has 1,024 file descriptors, and each delivery may hold one for its target and one for S3. */
export const MAX_DELIVERIES = 200;

/**
 * Limits the deliveries that run at once, across queues. A queue with none running never waits, so targets that hang
 * cannot shut the others out. When a delivery ends, the waiting queue with the fewest running goes next.
 */
export class DeliveryLimiter {
  readonly #limit: number;
  readonly #running = new Map<string, number>();
  readonly #waiting = new Map<string, Set<() => void>>();
  #total = 0;
  #usedAt = performance.now();

  constructor(limit = MAX_DELIVERIES) {
    this.#limit = limit;
  }

  /** How long it is since the last delivery ended, or 0 while one is running. */
  get idleMs(): number {
    return this.#total > 0 ? 0 : performance.now() - this.#usedAt;
  }

  async run(queue: string, signal: AbortSignal, work: () => Promise<void>): Promise<void> {
    signal.throwIfAborted();
    if (this.#total < this.#limit || !this.#running.has(queue)) return this.runNow(queue, work);
    await this.#waitForTurn(queue, signal);
    return this.#runCounted(queue, work);
  }

  /** Runs `work` even past the limit. It is still counted, so other deliveries wait for longer. */
  runNow(queue: string, work: () => Promise<void>): Promise<void> {
    this.#count(queue, 1);
    return this.#runCounted(queue, work);
  }

  async #runCounted(queue: string, work: () => Promise<void>): Promise<void> {
    try {
      await work();
    } finally {
      this.#count(queue, -1);
      if (!this.#running.has(queue)) this.#startNext(queue);
      const running = (name: string): number => this.#running.get(name) ?? 0;
      const [leastServed] = [...this.#waiting.keys()].sort((a, b) => running(a) - running(b));
      if (leastServed !== undefined && this.#total < this.#limit) this.#startNext(leastServed);
    }
  }

  /** The delivery is counted before this resolves, so that no other can take its turn. */
  #waitForTurn(queue: string, signal: AbortSignal): Promise<void> {
    const waiters = this.#waiting.get(queue) ?? new Set();
    this.#waiting.set(queue, waiters);
    return new Promise((resolve, reject) => {
      const leave = (): void => {
        listener?.[Symbol.dispose]();
        waiters.delete(start);
        if (waiters.size === 0) this.#waiting.delete(queue);
      };
      const start = (): void => {
        leave();
        this.#count(queue, 1);
        resolve();
      };
      const listener = onAbort(signal, () => {
        leave();
        reject(signal.reason);
      });
      waiters.add(start);
    });
  }

  #startNext(queue: string): void {
    const [start] = this.#waiting.get(queue) ?? [];
    start?.();
  }

  #count(queue: string, change: 1 | -1): void {
    const count = (this.#running.get(queue) ?? 0) + change;
    if (count === 0) this.#running.delete(queue);
    else this.#running.set(queue, count);
    this.#total += change;
    this.#usedAt = performance.now();
  }
}
