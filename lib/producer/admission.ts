import { setImmediate } from 'node:timers/promises';
import { BucketlineError } from '../core/errors.ts';
import { LIMITS } from '../core/limits.ts';
import { bytesHeldBy, type Draft } from './draft.ts';

type Drafts = Draft | Draft[];

/** The calls to one queue that have not been answered. */
interface QueueCalls {
  count: number;
  /** Until this time, or until `count` is 0, the queue's calls are refused, so that none gets in behind a refused one. */
  closedUntil?: number;
}

/**
 * Caps the enqueues that one connection has not answered, and the messages and bytes in them. One call at a time may go
 * past the cap, so that a batch or a body of any size can be sent.
 */
export class Admission {
  readonly #timeoutMs: number;
  readonly #queues = new Map<string, QueueCalls>();
  /** The calls to a queue that are refused in one turn of the event loop share one promise, which keeps a burst cheap. */
  readonly #refusals = new Map<string, Promise<never>>();
  readonly #held = { calls: 0, messages: 0, bytes: 0 };
  #pastCap = false;

  constructor(timeoutMs: number) {
    this.#timeoutMs = timeoutMs;
  }

  /** Has `send` store what `check` gives, if there is room. It is not `async`, so that a refusal allocates nothing. */
  admit<D extends Drafts, T>(name: string, check: () => D, send: (drafts: D) => Promise<T>): Promise<T> {
    const closedUntil = this.#queues.get(name)?.closedUntil;
    const closed = closedUntil !== undefined && closedUntil > performance.now();
    return this.#refusals.get(name) ?? (closed ? this.#refuse(name) : this.#run(name, check, send));
  }

  async #run<D extends Drafts, T>(name: string, check: () => D, send: (drafts: D) => Promise<T>): Promise<T> {
    const drafts = check();
    const calls = this.#queues.get(name) ?? { count: 0 };
    const messages = Array.isArray(drafts) ? drafts.length : 1;
    const bytes = Array.isArray(drafts) ? drafts.reduce((sum, one) => sum + bytesHeldBy(one), 0) : bytesHeldBy(drafts);
    const fits =
      this.#held.calls < LIMITS.pendingCalls &&
      this.#held.messages + messages <= LIMITS.pendingMessages &&
      this.#held.bytes + bytes <= LIMITS.pendingBytes;
    if (!fits && this.#pastCap) {
      calls.closedUntil = performance.now() + this.#timeoutMs;
      return this.#refuse(name);
    }
    if (fits) this.#hold(1, messages, bytes);
    else this.#pastCap = true;
    if (calls.count++ === 0) this.#queues.set(name, calls);
    try {
      return await send(drafts);
    } finally {
      if (fits) this.#hold(-1, -messages, -bytes);
      else this.#pastCap = false;
      if (--calls.count === 0) this.#queues.delete(name);
    }
  }

  #hold(calls: number, messages: number, bytes: number): void {
    this.#held.calls += calls;
    this.#held.messages += messages;
    this.#held.bytes += bytes;
  }

  /** Rejects at the end of this turn of the event loop, so that a caller who retries at once cannot block the loop. */
  #refuse(name: string): Promise<never> {
    const refusal = setImmediate().then(() => {
      this.#refusals.delete(name);
      throw new BucketlineError(
        'OVERLOADED',
        `The message was not stored: a connection has at most ${LIMITS.pendingCalls} enqueues under way, with ` +
          `${LIMITS.pendingMessages} messages and ${LIMITS.pendingBytes} bytes. Await earlier ones, and send it again.`,
      );
    });
    this.#refusals.set(name, refusal);
    return refusal;
  }
}
