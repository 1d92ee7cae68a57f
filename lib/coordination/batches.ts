import { type Deadline, within } from '../core/deadline.ts';
import { hasCode } from '../core/errors.ts';

interface Call<Item, Result> {
  item: Item;
  deadline: number;
  resolve(result: Result): void;
  reject(error: unknown): void;
}

/** Gives one result for each item, in order. */
type Run<Item, Result> = (items: [Item, ...Item[]], deadline: Deadline) => Promise<Result[]>;

/**
 * Calls under one key that come while a batch is running share the next batch. None joins one that has begun, so each
 * sees everything that happened before it was made.
 */
export class Batches<Item, Result> {
  readonly #waiting = new Map<string, Call<Item, Result>[]>();
  readonly #timeoutMs: number;
  readonly #maxItems: number;
  readonly #run: Run<Item, Result>;

  constructor({ timeoutMs, maxItems = Infinity }: { timeoutMs: number; maxItems?: number }, run: Run<Item, Result>) {
    this.#timeoutMs = timeoutMs;
    this.#maxItems = maxItems;
    this.#run = run;
  }

  add(key: string, item: Item): Promise<Result> {
    return new Promise((resolve, reject) => {
      const call = { item, deadline: within(this.#timeoutMs).endsAt, resolve, reject };
      const waiting = this.#waiting.get(key);
      if (waiting) waiting.push(call);
      else void this.#serve(key, [call]);
    });
  }

  async #serve(key: string, waiting: Call<Item, Result>[]): Promise<void> {
    this.#waiting.set(key, waiting);
    // Lets the calls that are made in the same turn join the first batch.
    await undefined;
    for (let first = waiting[0]; first; first = waiting[0]) {
      const calls = waiting.splice(0, this.#maxItems);
      try {
        const results = await this.#run(calls.map(({ item }) => item) as [Item], { endsAt: first.deadline });
        for (const [index, call] of calls.entries()) call.resolve(results[index] as Result);
      } catch (error) {
        // The batch had the deadline of its oldest call. The younger ones get the rest of their own time.
        const now = performance.now();
        const ranOut = hasCode(error, 'UNAVAILABLE') && now >= first.deadline;
        const younger: Call<Item, Result>[] = [];
        for (const call of calls) {
          if (ranOut && call.deadline > now) younger.push(call);
          else call.reject(error);
        }
        waiting = younger.concat(waiting);
        this.#waiting.set(key, waiting);
      }
    }
    this.#waiting.delete(key);
  }
}
