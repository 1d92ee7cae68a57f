import { BatchError } from '../core/enqueue-errors.ts';
import { BucketlineError } from '../core/errors.ts';
import { HTTP_LIMITS } from '../core/http-limits.ts';
import { type BodyHolder, type Prepared, prepare, prepareBatch } from './prepare.ts';
import { firstRequestOf, MESSAGES_PER_REQUEST, sendBatch, sendOne } from './requests.ts';
import { type Endpoint, isTransient, onAbort, pause } from './transport.ts';
import type { BatchMessage, Enqueued } from './types.ts';

/** What a client holds for the enqueues that have not been answered, on all its queues. */
export interface Pending {
  messages: number;
  bytes: number;
  /** Once a call is refused, so are all others until nothing is pending. A later one could otherwise leave a gap. */
  full?: boolean;
  /** The calls that are refused in one turn of the event loop share this, so that a great many take little memory. */
  refusal?: Promise<never>;
}

interface Call {
  isBatch: boolean;
  signal: AbortSignal | undefined;
  count: number;
  bytes: number;
  /** These are missing while a stream among them is being read. */
  messages?: Prepared[];
  /** The call does not share a request with others. */
  alone: boolean;
  sent: boolean;
  outcome?: { results: Enqueued[] } | { error: unknown };
  wake?(): void;
}

/** The first call has stalled if it makes no progress in this many checks, which together take `timeoutMs`. */
const STALL_CHECKS = 3;

/**
 * Sends the enqueues for one queue in the order of the calls, one request at a time. Those made meanwhile share the
 * next request. All groups wait in one line, because the client cannot know that a queue is not strict.
 */
export class Batcher {
  readonly #endpoint: Endpoint;
  readonly #pending: Pending;
  readonly #calls = new Set<Call>();
  readonly #checkMs: number;
  /** This rises while the first call is reading its stream or is being sent. */
  #progress = 0;

  constructor(endpoint: Endpoint, pending: Pending) {
    this.#endpoint = endpoint;
    this.#pending = pending;
    this.#checkMs = Math.min(endpoint.transport.timeoutMs, 60_000) / STALL_CHECKS;
  }

  enqueue(one: BatchMessage, signal?: AbortSignal): Promise<Enqueued> {
    return this.#refusal() ?? this.#add({ one }, signal).then(([result]) => result as Enqueued);
  }

  enqueueBatch(batch: BatchMessage[], signal?: AbortSignal): Promise<Enqueued[]> {
    return this.#refusal() ?? this.#add({ batch }, signal);
  }

  /** It rejects in a later turn of the event loop, so that a caller who retries at once cannot block the loop. */
  #refusal(): Promise<never> | undefined {
    const pending = this.#pending;
    pending.full ||= pending.messages >= HTTP_LIMITS.clientMessages || pending.bytes >= HTTP_LIMITS.clientBytes;
    if (!pending.full) return pending.refusal;
    pending.refusal ??= pause(0).then(() => {
      pending.refusal = undefined;
      const message = 'The client holds too many unanswered enqueues. Await them, and then send this one again.';
      throw new BucketlineError('OVERLOADED', message);
    });
    return pending.refusal;
  }

  /** Each call starts its own request and timer, since edge runtimes end those with the handler that made them. */
  async #add(given: { one: BatchMessage } | { batch: BatchMessage[] }, signal?: AbortSignal): Promise<Enqueued[]> {
    signal?.throwIfAborted();
    const isBatch = 'batch' in given;
    const call: Call = { isBatch, signal, count: 0, bytes: 0, alone: isBatch, sent: false };
    this.#calls.add(call);
    const holder = this.#holderOf(call);
    (isBatch ? prepareBatch(given.batch, holder) : Promise.all([prepare(given.one, holder)])).then(
      (messages) => Object.assign(call, { messages }).wake?.(),
      (error: unknown) => this.#settle(call, { error }),
    );
    // A request that carries only this call is aborted with it, and reports the outcome itself.
    const stopListening = onAbort(
      signal,
      () => (call.sent && call.alone) || this.#settle(call, { error: signal?.reason }),
    );
    const stallCheck = this.#failIfStalled();
    while (!call.outcome) {
      const woken = new Promise<void>((resolve) => (call.wake = resolve));
      if (call === this.#first() && call.messages && !call.sent) void this.#send(call, call.messages);
      await woken;
    }
    clearInterval(stallCheck);
    stopListening();
    if ('error' in call.outcome) throw call.outcome.error;
    return call.outcome.results;
  }

  #first(): Call | undefined {
    return this.#calls.values().next().value;
  }

  #holderOf(call: Call): BodyHolder {
    return {
      hold: (count, bytes) => {
        if (call.outcome) throw new Error('The call has ended.');
        call.count += count;
        call.bytes += bytes;
        this.#pending.messages += count;
        this.#pending.bytes += bytes;
      },
      waitForRoom: async () => {
        while (this.#pending.bytes >= HTTP_LIMITS.clientBytes && call !== this.#first() && !call.outcome)
          await pause(100);
        if (call === this.#first()) this.#progress++;
      },
    };
  }

  /** A stream that gives nothing may wait for as long as it likes, unless other calls are waiting behind it. */
  #failIfStalled(): ReturnType<typeof setInterval> {
    let [seen, checks] = [this.#progress, 0];
    return setInterval(() => {
      checks = seen === this.#progress && this.#calls.size > 1 ? checks + 1 : 0;
      seen = this.#progress;
      if (checks === STALL_CHECKS) this.#failAll('An enqueue stalled, as when its stream gives nothing.');
    }, this.#checkMs);
  }

  async #send(first: Call, messages: Prepared[]): Promise<void> {
    const calls = this.#gather(first);
    const shared = calls.length > 1;
    for (const call of calls) Object.assign(call, { sent: true, alone: !shared });
    const heartbeat = setInterval(() => this.#progress++, this.#checkMs);
    try {
      const results = shared
        ? await sendBatch(
            this.#endpoint,
            calls.flatMap((call) => call.messages ?? []),
          )
        : await (first.isBatch ? sendBatch : sendOne)(this.#endpoint, messages, first.signal);
      for (const [index, call] of calls.entries())
        this.#settle(call, { results: shared ? results.slice(index, index + 1) : results });
    } catch (error) {
      const outage = isTransient(error) && (shared || !first.signal?.aborted);
      for (const [index, call] of calls.entries()) {
        const own = shared && error instanceof BatchError ? error.results[index] : undefined;
        if (own && 'id' in own) this.#settle(call, { results: [own] });
        else if (outage || !shared) this.#settle(call, own ?? { error });
        // One bad message refuses a whole request, so each call is sent again alone to get its own answer.
        else Object.assign(call, { sent: false, alone: true }).wake?.();
      }
      if (outage) this.#failAll(`An earlier enqueue failed: ${error.message}`);
    } finally {
      clearInterval(heartbeat);
    }
  }

  /** Gives the first calls that can share one request. */
  #gather(first: Call): Call[] {
    const ready: Call[] = [];
    for (const call of this.#calls) {
      if (call.alone || !call.messages || ready.length === MESSAGES_PER_REQUEST) break;
      ready.push(call);
    }
    return ready.length > 1
      ? ready.slice(0, firstRequestOf(ready.flatMap((call) => call.messages ?? [])).length)
      : [first];
  }

  #failAll(reason: string): void {
    const unsent = new BucketlineError('UNAVAILABLE', `The message was not sent, to keep the order. ${reason}`);
    for (const call of this.#calls)
      this.#settle(call, { error: call.sent ? new BucketlineError('OUTCOME_UNKNOWN', reason) : unsent });
  }

  #settle(call: Call, outcome: NonNullable<Call['outcome']>): void {
    if (!this.#calls.delete(call)) return;
    call.outcome = outcome;
    this.#pending.messages -= call.count;
    this.#pending.bytes -= call.bytes;
    if (this.#pending.messages === 0) this.#pending.full = false;
    call.wake?.();
    this.#first()?.wake?.();
  }
}
