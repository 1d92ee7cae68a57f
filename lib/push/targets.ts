import { isDeepStrictEqual } from 'node:util';
import { NOT_BEGUN, ownHandler } from '../consumer/handler.ts';
import { onAbort, unlessAborted } from '../core/abort.ts';
import { sleep } from '../core/deadline.ts';
import type { Target } from '../core/endpoints.ts';
import { hasCode, messageOf } from '../core/errors.ts';
import { RateLimited } from '../core/handler-errors.ts';
import type { Semaphore } from '../core/semaphore.ts';
import type { Message, QueueInfo } from '../core/types.ts';
import type { Line } from '../library/line.ts';
import type { Runtime } from '../library/runtime.ts';
import { deliveryProxy } from './connections.ts';
import { signingKeys } from './headers.ts';
import { deliveryLimiter, MAX_DELIVERIES } from './limiter.ts';
import { Sender } from './sender.ts';

const RETRY_MS = 1000;
/** Watches are only hints, so the queues are also read again this often. */
const REREAD_MS = 60_000;
/** How long the next run of the drain function is given to be woken and to start. */
const HANDOVER_MS = 20_000;

/** A queue that has a target and is not paused. If any of this changes, the queue's worker is replaced. */
interface Subscription {
  queue: string;
  /** This tells the queue from an earlier one of the same name. */
  createdAt: Date;
  target: Target;
  concurrency: number;
  /** Whether a wait in the limiter would count against its `handlerTimeoutMs`, or bunch up what a rate limit has spread. */
  urgent: boolean;
}

interface DeliveryOptions {
  /** Once this is aborted no delivery starts, and those that have begun may finish. */
  signal: AbortSignal;
  /** In milliseconds since 1970. Deliveries still running then are cut off, at no cost to their messages. */
  deadline?: number;
  /** Called shortly before the deadline keeps some queue from starting more deliveries. */
  onTimeShort?: () => void;
  /** A queue gets its worker only once this resolves, which it must when the signal is aborted. */
  untilNeeded?: (queue: string, signal: AbortSignal) => Promise<void>;
  /** Is shown each listing of the queues. There is a new one whenever any of them changes. */
  onQueues?: (queues: QueueInfo[]) => void;
  limiter?: Semaphore;
}

/** Delivers the messages of every queue that has a target, as they arrive, until it is stopped. It outlives outages. */
export function deliverToTargets(runtime: Runtime, options: DeliveryOptions): Promise<void> {
  return new Deliveries(runtime, options).run();
}

/**
 * A `handlerTimeoutMs` runs from the claim, so a message that waited in the limiter could spend an attempt unsent.
 * A rate limit counts from there too. Queues that have either therefore pass the limiter's limit, and each gets an equal share of the limit as its concurrency.
 */
export function subscriptionsOf(queues: QueueInfo[]): Subscription[] {
  const active = queues.filter(({ settings, paused }) => settings.target && !paused);
  const isUrgent = ({ handlerTimeoutMs, rateLimit, groupRateLimit }: QueueInfo['settings']): boolean =>
    Boolean(handlerTimeoutMs || rateLimit || groupRateLimit);
  // A strict queue has one delivery at a time, which passes the limit in any case.
  const sharing = active.filter(({ settings }) => isUrgent(settings) && settings.ordering !== 'strict');
  const share = Math.max(1, Math.floor(MAX_DELIVERIES / Math.max(1, sharing.length)));
  return active.map(({ name, createdAt, settings }) => {
    const target = settings.target as Target;
    const urgent = isUrgent(settings);
    const concurrency = urgent ? Math.min(target.concurrency, share) : target.concurrency;
    return { queue: name, createdAt, target, concurrency, urgent };
  });
}

/**
 * How a run of `runMs` is divided for work that may take `needMs`: no work starts in the last `budgetMs`, and a
 * successor is due `handoverMs` before the end. A run too short for the worst case still works for half its time.
 */
export function divideRun(runMs: number, needMs: number): { budgetMs: number; handoverMs: number } {
  const budgetMs = Math.max(0, needMs + HANDOVER_MS <= runMs ? needMs : Math.min(needMs, runMs / 2));
  return { budgetMs, handoverMs: budgetMs + Math.min(HANDOVER_MS, (runMs - budgetMs) / 2) };
}

/** Keeps one worker for each subscription. An idle worker only holds watches, and no queue waits for another. */
class Deliveries {
  readonly #runtime: Runtime;
  readonly #options: DeliveryOptions;
  readonly #limiter: Semaphore;
  readonly #runMs: number;
  readonly #served = new Map<string, { subscription: Subscription; stop: AbortController }>();
  /** The end of the latest worker for each queue and URL. It starts only once the one before it has ended. */
  readonly #workers = new Map<string, Promise<void>>();
  #sender: Sender | undefined;
  /** Aborted when there is a reason to look at the queues again. */
  #changed = new AbortController();
  #lastFault: string | undefined;

  constructor(runtime: Runtime, options: DeliveryOptions) {
    this.#runtime = runtime;
    this.#options = options;
    this.#limiter = options.limiter ?? deliveryLimiter();
    this.#runMs = this.#timeLeft();
  }

  async run(): Promise<void> {
    const { signal } = this.#options;
    const stopAll = (): void => {
      for (const { stop } of this.#served.values()) stop.abort();
      this.#changed.abort();
    };
    using _ = onAbort(signal, stopAll);
    let watch: { close(): void } | undefined;
    while (!signal.aborted && this.#timeLeft() > 0) {
      this.#changed = new AbortController();
      const startedAt = performance.now();
      try {
        const { line } = await this.#runtime.connection();
        watch ??= line.watchQueues(() => this.#changed.abort());
        const queues = await line.listQueues();
        this.#options.onQueues?.(queues);
        if (!signal.aborted) this.#follow(line, subscriptionsOf(queues));
        this.#lastFault = undefined;
        // Resting for as long as the listing took keeps a burst of new queues from causing endless listings.
        await sleep(Math.min(performance.now() - startedAt, RETRY_MS), signal);
        await sleep(Math.max(0, Math.min(REREAD_MS, this.#timeLeft())), this.#changed.signal);
      } catch (error) {
        this.#report(error);
        await sleep(Math.max(0, Math.min(RETRY_MS, this.#timeLeft())), signal);
      }
    }
    watch?.close();
    stopAll();
    await Promise.all(this.#workers.values());
    this.#sender?.close();
  }

  #follow(line: Line, subscriptions: Subscription[]): void {
    const wanted = new Map(subscriptions.map((subscription) => [subscription.queue, subscription]));
    for (const [queue, { subscription, stop }] of this.#served) {
      if (isDeepStrictEqual(subscription, wanted.get(queue))) continue;
      stop.abort();
      this.#served.delete(queue);
    }
    for (const subscription of subscriptions.filter(({ queue }) => !this.#served.has(queue))) {
      // With an unusable secret or proxy this throws before anything is claimed, so no message loses an attempt.
      this.#sender ??= new Sender(signingKeys(this.#runtime.env), deliveryProxy(this.#runtime.env));
      const stop = new AbortController();
      this.#served.set(subscription.queue, { subscription, stop });
      this.#start(line, subscription, this.#sender, stop.signal);
    }
  }

  /**
   * A worker that replaces another waits for its last deliveries, or the target would get twice its concurrency. An urgent
   * one waits for those to other URLs too, since they fill its share of the limiter.
   */
  #start(line: Line, subscription: Subscription, sender: Sender, signal: AbortSignal): void {
    const { queue, target, urgent } = subscription;
    const name = `${queue} ${target.url}`;
    const ofQueue = urgent ? [...this.#workers].filter(([other]) => other.startsWith(`${queue} `)) : [];
    // A worker that is stopped meanwhile must not pass that wait on to its own successor.
    const others = unlessAborted(signal, Promise.all(ofQueue.map(([, ended]) => ended))).catch(() => {});
    const worker = Promise.all([this.#workers.get(name), others])
      .then(() => this.#work(line, subscription, sender, signal))
      .finally(() => this.#workers.get(name) === worker && this.#workers.delete(name));
    this.#workers.set(name, worker);
  }

  async #work(line: Line, subscription: Subscription, sender: Sender, signal: AbortSignal): Promise<void> {
    const { deadline, onTimeShort, untilNeeded } = this.#options;
    const { queue, target, concurrency } = subscription;
    await untilNeeded?.(queue, signal);
    if (signal.aborted) return;
    const { budgetMs, handoverMs } = divideRun(this.#runMs, target.timeoutMs);
    const timer = deadline && onTimeShort && setTimeout(onTimeShort, Math.max(0, this.#timeLeft() - handoverMs));
    const options = { concurrency, idleMs: Infinity, deadline, handlerBudgetMs: budgetMs, signal };
    const deliver = ownHandler((message) => this.#deliver(subscription, sender, message, signal, budgetMs));
    do {
      try {
        await line.queue(queue).drain(deliver, options);
      } catch (error) {
        if (!hasCode(error, 'NOT_FOUND') && !signal.aborted) this.#report(error, queue);
      }
      if (this.#timeLeft() <= budgetMs + RETRY_MS) break;
      await sleep(RETRY_MS, signal);
    } while (!signal.aborted);
    if (signal.aborted) clearTimeout(timer);
  }

  /** A delivery that still waits in the limiter when its subscription stops, or when time is short, is not begun. */
  async #deliver(
    { queue, target, urgent }: Subscription,
    sender: Sender,
    message: Message,
    stop: AbortSignal,
    budgetMs: number,
  ): Promise<void> {
    let hasBegun = false;
    const send = (): Promise<void> => {
      hasBegun = !stop.aborted && this.#timeLeft() > budgetMs && !message.signal.aborted;
      return hasBegun ? sender.send(queue, target, message) : Promise.reject(NOT_BEGUN);
    };
    try {
      await this.#limiter.run(queue, send, { patience: stop, urgent });
    } catch (error) {
      if (!hasBegun) throw NOT_BEGUN;
      const { id: messageId, attempt } = message;
      if (!(error instanceof RateLimited))
        this.#runtime.logger.warn({ queue, messageId, attempt, error: messageOf(error) }, 'A delivery failed');
      throw error;
    }
  }

  /** A fault that lasts is logged once. */
  #report(error: unknown, queue?: string): void {
    const fault = messageOf(error);
    if (fault !== this.#lastFault) this.#runtime.logger.error({ queue, error: fault }, 'Cannot deliver to targets');
    this.#lastFault = fault;
  }

  #timeLeft(): number {
    return (this.#options.deadline ?? Infinity) - Date.now();
  }
}
