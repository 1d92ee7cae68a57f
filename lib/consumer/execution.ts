import { setMaxListeners } from 'node:events';
import { unlessAborted } from '../core/abort.ts';
import { flatten } from '../core/chunks.ts';
import { sleep } from '../core/deadline.ts';
import { BucketlineError, hasCode } from '../core/errors.ts';
import { describeFailure, PermanentError, RateLimited, RetryAfter } from '../core/handler-errors.ts';
import { type Processing, startProcessing } from '../core/tracing.ts';
import type { Message } from '../core/types.ts';
import type { Claim, Part } from '../ledger/claim-builder.ts';
import type { Outcome } from '../ledger/settle.ts';
import { groupKey, NO_GROUP } from '../storage/layout.ts';
import { Delivery, type Reading } from '../storage/messages/message-view.ts';
import { corruption, isIntact, type StoredMessage } from '../storage/messages/segment.ts';
import type { Endings } from './endings.ts';
import type { HandlerAdapter, HandlerCall, HandlerResult } from './handler.ts';
import { NOT_BEGUN, runHandler } from './handler.ts';
import type { PartitionConsumer } from './partition-consumer.ts';
import type { ConsumerSession } from './session.ts';
import { leaseLost } from './session.ts';
import type { Slots } from './slots.ts';
import { TIMING } from './timing.ts';
import type { WorkerReporter } from './worker-events.ts';

/** What a worker keeps from one session to the next. */
export interface WorkerParts {
  readonly handler: HandlerAdapter;
  readonly slots: Slots;
  readonly reporter: WorkerReporter;
  readonly waits: boolean;
  accepting(): boolean;
  /** Has every partition look for work, in whichever session the worker is by now. */
  wake(): void;
  /** `startedAt` is on the clock of `performance.now()`. */
  onHandled(startedAt: number): void;
  onIdle(): void;
  onError(error: unknown): void;
}

/** What the executions of one session share. */
export interface ExecutionContext {
  session: ConsumerSession;
  endings: Endings;
  worker: WorkerParts;
  /** The ids of messages whose large bodies a handler has found damaged, until their failure is reported. */
  damaged: Set<string>;
  freeSlot(execution: Execution): void;
}

class Item {
  readonly stored: StoredMessage;
  readonly message: Message;
  /** Why its body could not be read, if it could not. */
  fault: Error | undefined;
  /** Without one, the message is handed back. */
  result: HandlerResult | undefined;

  constructor(stored: StoredMessage, message: Message, fault: Error | undefined) {
    this.stored = stored;
    this.message = message;
    this.fault = fault;
    this.result = fault && { error: fault };
  }
}

/**
 * One claim, from fetching its messages to the verdict on what its handler did. Its methods are those steps, in order.
 * They call each other and do not await, because each promise on this path slows a busy worker by a few percent.
 */
export class Execution implements Reading {
  readonly source: PartitionConsumer;
  readonly claim: Claim;
  /** Its handler has been called. */
  started = false;

  /** Its leases should still be in the ledger, because no outcome has been reported. */
  holding = true;
  readonly #context: ExecutionContext;
  /** The call is an object of its own, since any timer or socket that the handler makes keeps it from being collected. */
  readonly #call: HandlerCall;
  /** The messages of each part of the claim, once they are fetched. */
  #items: Item[][] = [];
  #controller: AbortController | undefined;
  #aborted: BucketlineError | undefined;
  #startedAt = 0;
  #timeoutMs = Infinity;
  /** Ends the handler's time, or once it is aborted, its grace. */
  #timer: NodeJS.Timeout | undefined;
  #processing: Processing | undefined;
  #onEnd = (): void => {};

  constructor(context: ExecutionContext, source: PartitionConsumer, claim: Claim) {
    this.#context = context;
    this.#call = { worker: context.worker, running: false };
    this.source = source;
    this.claim = claim;
  }

  get aborted(): boolean {
    return this.#aborted !== undefined;
  }

  /** The signal is made when it is first asked for, since most handlers never ask. */
  get signal(): AbortSignal {
    // After a freeze or a long computation no timer has fired yet, so this is what notices that time is up.
    this.#context.session.alive();
    if (this.#call.running && performance.now() - this.#startedAt > this.#timeoutMs) this.#timeOut();
    if (!this.#controller) {
      this.#controller = new AbortController();
      // Every message of a batch shares it.
      setMaxListeners(0, this.#controller.signal);
    }
    if (this.#aborted) this.#controller.abort(this.#aborted);
    return this.#controller.signal;
  }

  downloadFailed(id: string, error: Error): void {
    for (const item of this.#items.flat()) if (item.message.id === id) item.fault = error;
    // The messages before it in its batch are handed back, and must not be given to the handler with it again.
    if (hasCode(error, 'CORRUPT_PAYLOAD') && this.#call.running) this.#context.damaged.add(id);
  }

  /** A `TIMEOUT` fails the messages. Any other reason hands them back. */
  abort(reason: BucketlineError): void {
    if (this.#aborted) return;
    this.#aborted = reason;
    this.#controller?.abort(reason);
    if (!this.#call.running) return;
    this.#processing?.end({ error: reason });
    // The outcome does not wait for the handler, but the slot and the groups do.
    this.#context.worker.slots.markAborted(this.claim, this.source.partition.index);
    this.#stopClock();
    this.#timer = setTimeout(() => this.#afterHandler([], []), TIMING.abortGraceMs).unref();
    if (reason.code === 'TIMEOUT') for (const item of runnableOf(this.#items)) item.result = { error: reason };
    this.#report();
  }

  /** Makes its messages if they are in memory, as they mostly are after a prefetch. Gives whether they are made. */
  prepare(): boolean {
    if (this.#items.length > 0) return true;
    const { partition } = this.source;
    const parts = this.claim.parts.map((part) => partition.cached(part));
    if (parts.every((messages) => messages?.every(isIntact))) this.#items = this.#itemsOf(parts as StoredMessage[][]);
    return this.#items.length > 0;
  }

  run(onEnd: () => void): void {
    this.#onEnd = onEnd;
    if (this.prepare()) this.#start();
    else void this.#fetch().then(() => this.#start());
  }

  /** If a store is down there are no items: that is not the messages' fault, and they go back. */
  async #fetch(): Promise<void> {
    const { partition } = this.source;
    const deadline = partition.queue.deadline();
    const reads = this.claim.parts.map((part) => partition.read(part, deadline));
    const reading = Promise.all(reads).catch((error: unknown) => void this.source.backOff(error));
    // A slow fetch must not run the lease out, which would cost an attempt. It goes on, and serves the next claim.
    const withinMs = this.#timeToStart();
    const timer = withinMs < Infinity ? setTimeout(() => this.abort(leaseLost()), withinMs) : undefined;
    const parts = await unlessAborted(this.signal, reading).catch(() => undefined);
    clearTimeout(timer);
    this.#items = this.#itemsOf(parts ?? []);
  }

  #itemsOf(parts: StoredMessage[][]): Item[][] {
    const { queue, index: partition } = this.source.partition;
    return parts.map((messages, index) => {
      const { priority, attempt, offsets } = this.claim.parts[index] as Part;
      return messages.map((stored, place) => {
        const at = { partition, priority, offset: offsets[place] as number };
        const message = new Delivery(queue, at, stored, place === 0 ? attempt : 1, this.claim.token, this);
        const known = place > 0 && this.#context.damaged.has(message.id);
        return new Item(stored, message, isIntact(stored) && !known ? undefined : corruption(stored.header));
      });
    });
  }

  /** How much later the handler could start and still have all its time within the lease, and keep to a rate limit. */
  #timeToStart(): number {
    const { clock, settings } = this.source.partition.queue;
    const { deadline, reservation } = this.claim;
    const reservedMs = reservation ? Math.max(0, reservation.by - clock.latest()) : Infinity;
    if (deadline === 0) return reservedMs;
    const neededMs = (settings.handlerTimeoutMs ?? Infinity) + TIMING.reportMs;
    return Math.min(reservedMs, Math.max(0, deadline - neededMs - clock.earliest()));
  }

  #start(): void {
    const { session, worker } = this.#context;
    const items = runnableOf(this.#items);
    this.started =
      items.length > 0 && session.alive() && worker.accepting() && !this.#aborted && this.#timeToStart() > 0;
    if (!this.started) {
      this.source.reportStart(this.claim, 'never');
      this.#finish();
      return;
    }
    this.#call.running = true;
    this.#startedAt = performance.now();
    this.#timeoutMs = this.source.partition.queue.settings.handlerTimeoutMs ?? Infinity;
    if (this.#timeoutMs < Infinity) this.#timer = setTimeout(() => this.#timeOut(), this.#timeoutMs);
    const messages = items.map(({ message }) => message);
    const run = (): void =>
      runHandler(this.#call, worker.handler, messages, (results) => this.#afterHandler(items, results));
    this.#processing = startProcessing(this.source.partition.queue.name, messages);
    if (this.#processing) this.#processing.run(run);
    else run();
    if (this.claim.reservation) setImmediate(() => this.#reportStart());
  }

  /** The handler has run until it waits for something. A short stall before it did anything must not count as time since. */
  #reportStart(): void {
    const computedMs = Math.max(0, performance.now() - this.#startedAt - TIMING.startStallMs);
    this.source.reportStart(this.claim, this.source.partition.queue.clock.latest() - Math.floor(computedMs));
  }

  #timeOut(): void {
    this.abort(new BucketlineError('TIMEOUT', `The handler took longer than ${this.#timeoutMs} ms.`));
  }

  #stopClock(): void {
    clearTimeout(this.#timer);
    this.#context.worker.onHandled(this.#startedAt);
  }

  #afterHandler(items: Item[], results: HandlerResult[]): void {
    if (!this.#call.running) return;
    this.#call.running = false;
    this.#processing?.end(results.find((result) => 'error' in result));
    if (this.#aborted) {
      clearTimeout(this.#timer);
      this.#context.freeSlot(this);
      return;
    }
    this.#stopClock();
    const faults = items.filter(({ fault }) => fault).map(({ fault }) => fault as Error);
    items.forEach((item, index) => {
      item.result = fairResult(item, results[index] as HandlerResult, faults);
    });
    if (faults.some(isOutage) && items.some(({ result }) => !result)) this.source.backOff(faults.find(isOutage));
    if (items.some(({ stored }) => stored.header.fanIn)) void this.#announce().then(() => this.#finish());
    else this.#finish();
  }

  /** Tells fan-ins of the successes. One that cannot be told before the lease ends is handed back, and so runs again. */
  async #announce(): Promise<void> {
    for (const item of this.#items.flatMap(finishedOf)) {
      const { value } = item.result as { value: unknown };
      for (let told = !item.stored.header.fanIn; !told && item.result; ) {
        try {
          this.signal.throwIfAborted();
          await this.#context.endings.succeeded(item.stored.header, value, this.signal);
          told = true;
        } catch (error) {
          if (this.#aborted) item.result = undefined;
          else this.#context.worker.onError(error);
          await sleep(TIMING.retryMs, this.signal);
        }
      }
    }
  }

  #finish(): void {
    this.#context.freeSlot(this);
    this.#report();
  }

  #report(): void {
    this.holding = false;
    let left = this.claim.parts.length;
    this.claim.parts.forEach((part, index) => {
      const items = this.#items[index] ?? [];
      const outcome = outcomeOf(this.claim, part, items);
      this.source.report(outcome, (verdict) => {
        if (verdict === 'refused') this.#lost(part, items);
        else this.#stored(items, outcome.finished, verdict === 'exhausted');
        // Garbage in the old generation may still lead here, and should not keep the messages alive.
        items.length = 0;
        if (--left === 0) this.#onEnd();
      });
    });
  }

  #stored(items: Item[], finished: number, exhausted: boolean): void {
    const { reporter } = this.#context.worker;
    const head = items[finished];
    if (head && exhausted) this.#context.damaged.delete(head.message.id);
    for (const { message } of items.slice(0, finished)) reporter.completed(message);
    if (!head?.result || !('error' in head.result)) return;
    if (head.result.error instanceof RateLimited) reporter.rateLimited(head.message, head.result.error);
    else reporter.failed(head.message, head.result.error, exhausted);
  }

  #lost({ group, priority, offsets: [first = 0] }: Part, items: Item[]): void {
    const { lostLeases } = this.source.partition;
    this.abort(leaseLost());
    if (!this.#context.session.alive()) lostLeases.add({ owner: this.claim.owner, group, priority, first });
    if (this.started) for (const { message } of items) this.#context.worker.reporter.lost(message);
  }
}

function isOutage(error: unknown): boolean {
  return hasCode(error, 'UNAVAILABLE', 'UNAUTHORIZED');
}

function isDamaged({ fault }: Item): boolean {
  return hasCode(fault, 'CORRUPT_PAYLOAD');
}

/** What follows a damaged message in its group has to wait for it. */
function runnableOf(parts: Item[][]): Item[] {
  return flatten(parts.map((items) => (items.some(isDamaged) ? items.slice(0, items.findIndex(isDamaged)) : items)));
}

/**
 * A damaged message fails even if its handler caught the error. A failure does not count if S3 was down, or if what
 * failed the batch was another message's damaged body.
 */
function fairResult(item: Item, result: HandlerResult, faults: Error[]): HandlerResult | undefined {
  if (isDamaged(item)) return { error: item.fault };
  if ('value' in result) return result;
  if (result.error === NOT_BEGUN) return undefined;
  return faults.some((fault) => isOutage(fault) || fault === result.error) ? undefined : result;
}

/** A group finishes in order, so nothing counts after its first message that did not. */
function finishedOf(items: Item[]): Item[] {
  const unfinished = items.findIndex(({ result }) => !result || 'error' in result);
  return unfinished === -1 ? items : items.slice(0, unfinished);
}

/** `items` is empty if the part could not be fetched. */
function outcomeOf({ owner, token }: Claim, { group, priority, offsets }: Part, items: Item[]): Outcome {
  const finished = finishedOf(items).length;
  const next = offsets[finished] ?? (offsets.at(-1) ?? 0) + 1;
  const outcome: Outcome = { group, priority, owner, token, finished, next };
  const head = items[finished];
  if (!head?.result || !('error' in head.result)) return outcome;
  const { error } = head.result;
  if (error instanceof RateLimited) {
    const { group: name } = head.stored.header;
    return {
      ...outcome,
      hold: { delayMs: error.delayMs, scope: error.scope },
      of: name === undefined ? NO_GROUP : groupKey(name),
    };
  }
  outcome.failure = {
    id: head.message.id,
    ...describeFailure(error),
    permanent: isDamaged(head) || error instanceof PermanentError,
    retryAfterMs: error instanceof RetryAfter ? error.delayMs : undefined,
    earlierAttempts: head.stored.header.attempts,
  };
  return outcome;
}
