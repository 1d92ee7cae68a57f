/** A Lambda function has 1,024 file descriptors, and each delivery may hold one for its target and one for S3. */
export const SHARED_SLOTS = 200;

/**
 * Bounds the deliveries that run at once, across queues. A queue's first never waits, so targets that hang cannot shut
 * the others out, and a freed slot goes to the queue that has the fewest.
 */
export class Slots {
  readonly #limit: number;
  readonly #running = new Map<string, number>();
  readonly #waiting = new Map<string, Set<() => void>>();
  #total = 0;
  #usedAt = performance.now();

  constructor(limit = SHARED_SLOTS) {
    this.#limit = limit;
  }

  /** For how long nothing has run. */
  get idleMs(): number {
    return this.#total > 0 ? 0 : performance.now() - this.#usedAt;
  }

  async run(queue: string, signal: AbortSignal, work: () => Promise<void>): Promise<void> {
    signal.throwIfAborted();
    if (this.#total < this.#limit || !this.#running.has(queue)) return this.runNow(queue, work);
    await this.#turn(queue, signal);
    return this.#hold(queue, work);
  }

  /** Takes a slot even if none is free, so that the others wait for longer. */
  runNow(queue: string, work: () => Promise<void>): Promise<void> {
    this.#count(queue, 1);
    return this.#hold(queue, work);
  }

  async #hold(queue: string, work: () => Promise<void>): Promise<void> {
    try {
      await work();
    } finally {
      this.#count(queue, -1);
      this.#passOn(queue);
    }
  }

  #turn(queue: string, signal: AbortSignal): Promise<void> {
    const waiters = this.#waiting.get(queue) ?? new Set();
    this.#waiting.set(queue, waiters);
    return new Promise((resolve, reject) => {
      const leave = (): void => {
        signal.removeEventListener('abort', giveUp);
        waiters.delete(start);
        if (waiters.size === 0) this.#waiting.delete(queue);
      };
      const start = (): void => {
        leave();
        this.#count(queue, 1);
        resolve();
      };
      const giveUp = (): void => {
        leave();
        reject(signal.reason);
      };
      waiters.add(start);
      signal.addEventListener('abort', giveUp);
    });
  }

  #passOn(from: string): void {
    if (!this.#running.has(from)) this.#startNext(from);
    if (this.#total >= this.#limit) return;
    const share = (queue: string): number => this.#running.get(queue) ?? 0;
    const [poorest] = [...this.#waiting.keys()].sort((a, b) => share(a) - share(b));
    if (poorest !== undefined) this.#startNext(poorest);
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
