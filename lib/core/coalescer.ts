import { type Deadline, within } from './deadline.ts';
import { hasCode } from './errors.ts';

interface Call<Item, Result> {
  item: Item;
  endsAt: number;
  resolve(result: Result): void;
  reject(error: unknown): void;
}

/** Does the work of several calls at once, and gives one result for each item, in order. */
type Run<Item, Result> = (key: string, items: Item[], deadline: Deadline) => Promise<Result[]>;

/**
 * Lets concurrent calls with the same key share one trip to a store. Calls that come while a batch is running form the
 * next batch. None joins a batch that has begun, so unlike with a cache, each sees all that happened before it was
 * made.
 */
export class Coalescer<Item, Result> {
  readonly #waiting = new Map<string, Call<Item, Result>[]>();
  readonly #run: Run<Item, Result>;
  readonly #maxItems: number;

  constructor(run: Run<Item, Result>, maxItems = Infinity) {
    this.#run = run;
    this.#maxItems = maxItems;
  }

  /** `timeoutMs` includes the wait for earlier batches. */
  add(key: string, item: Item, timeoutMs: number): Promise<Result> {
    return new Promise((resolve, reject) => {
      const call = { item, endsAt: within(timeoutMs).endsAt, resolve, reject };
      const waiting = this.#waiting.get(key);
      if (waiting) waiting.push(call);
      else void this.#runBatches(key, [call]);
    });
  }

  async #runBatches(key: string, waiting: Call<Item, Result>[]): Promise<void> {
    this.#waiting.set(key, waiting);
    // Lets the calls that are made in the same turn join the first batch.
    await undefined;
    for (let first = waiting[0]; first; first = waiting[0]) {
      const calls = waiting.splice(0, this.#maxItems);
      const items = calls.map(({ item }) => item);
      try {
        const results = await this.#run(key, items, { endsAt: first.endsAt });
        for (const [index, call] of calls.entries()) call.resolve(results[index] as Result);
      } catch (error) {
        // The batch had the deadline of its oldest call. The younger ones get the rest of their own time.
        const now = performance.now();
        const ranOut = hasCode(error, 'UNAVAILABLE') && now >= first.endsAt;
        const younger: Call<Item, Result>[] = [];
        for (const call of calls) {
          if (ranOut && call.endsAt > now) younger.push(call);
          else call.reject(error);
        }
        waiting = younger.concat(waiting);
        this.#waiting.set(key, waiting);
      }
    }
    this.#waiting.delete(key);
  }
}

type Work<T> = (deadline: Deadline) => Promise<T>;

/** Makes a function for calls that do the same work if their key is the same. Each batch does the work once. */
export function coalesceByKey(): <T>(key: string, timeoutMs: number, work: Work<T>) => Promise<T> {
  const coalescer = new Coalescer<Work<unknown>, unknown>(async (_, works, deadline) => {
    const result = await works[0]?.(deadline);
    return works.map(() => result);
  });
  return <T>(key: string, timeoutMs: number, work: Work<T>) => coalescer.add(key, work, timeoutMs) as Promise<T>;
}
