import { BucketlineError, hasCode } from '../core/errors.ts';
import { LIMITS } from '../core/limits.ts';

/** Tells a stream that has stopped giving from one that S3 is slow to take. */
export interface StreamProgress {
  /** Since when the stream's next chunk has been awaited. */
  starvedSince?: number;
  /** Once its message has failed, its upload does not start. */
  failure?: BucketlineError;
  /** Ends an upload that has started, so that a silent stream whose call has failed does not keep its slot. */
  stop?(): void;
}

interface Waiter {
  since: number;
  settle(error?: unknown): void;
}

/** Limits how many bodies one connection uploads in parts at once, because each holds buffers. The others wait in turn. */
export class UploadSlots {
  readonly #stores: { timeoutMs: number };
  readonly #running = new Set<StreamProgress>();
  readonly #waiting = new Set<Waiter>();

  constructor(stores: { timeoutMs: number }) {
    this.#stores = stores;
  }

  async run<T>(progress: StreamProgress, upload: () => Promise<T>): Promise<T> {
    if (this.#running.size < LIMITS.streamedUploads) this.#running.add(progress);
    else await this.#wait(progress);
    try {
      if (progress.failure) throw progress.failure;
      return await upload();
    } catch (error) {
      // In an outage the waiting uploads would otherwise each take their own time to fail, a few at once.
      if (hasCode(error, 'UNAVAILABLE') && !progress.failure) {
        for (const { since, settle } of this.#waiting) if (this.#isLongAgo(since)) settle(error);
      }
      throw error;
    } finally {
      this.#running.delete(progress);
      this.#waiting.values().next().value?.settle();
    }
  }

  /** Waits for as long as any running upload makes progress. */
  #wait(progress: StreamProgress): Promise<void> {
    return new Promise((resolve, reject) => {
      const settle = (error?: unknown): void => {
        clearInterval(timer);
        this.#waiting.delete(waiter);
        if (error) reject(error);
        else {
          this.#running.add(progress);
          resolve();
        }
      };
      const timer = setInterval(() => {
        if (![...this.#running].every(({ starvedSince = Infinity }) => this.#isLongAgo(starvedSince))) return;
        const message =
          `The message was not stored: a connection uploads at most ${LIMITS.streamedUploads} streams at once, and ` +
          'all of those have stopped giving data.';
        settle(new BucketlineError('OVERLOADED', message));
      }, this.#stores.timeoutMs).unref();
      const waiter = { since: performance.now(), settle };
      this.#waiting.add(waiter);
    });
  }

  #isLongAgo(time: number): boolean {
    return time <= performance.now() - this.#stores.timeoutMs;
  }
}
