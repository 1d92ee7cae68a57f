import { isDeepStrictEqual } from 'node:util';
import { sleep } from '../core/deadline.ts';
import { hasCode, messageOf } from '../core/errors.ts';
import type { Message } from '../core/types.ts';
import type { Line } from '../library/line.ts';
import type { Runtime } from '../library/runtime.ts';
import { type Feed, listFeeds } from './feeds.ts';
import { Sender } from './sender.ts';
import { signingKeys } from './signature.ts';
import { Slots } from './slots.ts';
import { divideRun } from './timing.ts';

const RETRY_MS = 1000;
/** Watches are only hints, so the queues are also read again this often. */
const REREAD_MS = 60_000;

interface DeliveryOptions {
  /** Stops it gently: deliveries that have begun may end. */
  signal: AbortSignal;
  /** In milliseconds since 1970. Deliveries still running then are cut off, at no cost to their messages. */
  deadline?: number;
  /** Called shortly before the deadline keeps some queue from starting more deliveries. */
  onTimeShort?: () => void;
  slots?: Slots;
}

/** Delivers the messages of every queue that has a target, as they arrive, until it is stopped. It outlives outages. */
export function deliverToTargets(runtime: Runtime, options: DeliveryOptions): Promise<void> {
  return new Deliveries(runtime, options).run();
}

/** Keeps one worker for each feed. An idle worker only holds watches, and no queue waits for another. */
class Deliveries {
  readonly #runtime: Runtime;
  readonly #options: DeliveryOptions;
  readonly #slots: Slots;
  readonly #runMs: number;
  readonly #served = new Map<string, { feed: Feed; stop: AbortController }>();
  /** The latest worker of each queue and URL, which ends after those before it. */
  readonly #workers = new Map<string, Promise<void>>();
  #sender: Sender | undefined;
  /** Aborted when there is a reason to look at the queues again. */
  #changed = new AbortController();
  #lastFault: string | undefined;

  constructor(runtime: Runtime, options: DeliveryOptions) {
    this.#runtime = runtime;
    this.#options = options;
    this.#slots = options.slots ?? new Slots();
    this.#runMs = this.#timeLeft();
  }

  async run(): Promise<void> {
    const { signal } = this.#options;
    const stopAll = (): void => {
      for (const { stop } of this.#served.values()) stop.abort();
      this.#changed.abort();
    };
    signal.addEventListener('abort', stopAll);
    let watch: { close(): void } | undefined;
    while (!signal.aborted && this.#timeLeft() > 0) {
      this.#changed = new AbortController();
      const startedAt = performance.now();
      try {
        const { line } = await this.#runtime.connection();
        watch ??= line.watchQueues(() => this.#changed.abort());
        const feeds = await listFeeds(line);
        if (!signal.aborted) this.#follow(line, feeds);
        this.#lastFault = undefined;
        // While hundreds of queues are being made, listing them all takes at most half the time.
        await sleep(Math.min(performance.now() - startedAt, RETRY_MS), signal);
        await sleep(Math.max(0, Math.min(REREAD_MS, this.#timeLeft())), this.#changed.signal);
      } catch (error) {
        this.#report(error);
        await sleep(Math.max(0, Math.min(RETRY_MS, this.#timeLeft())), signal);
      }
    }
    signal.removeEventListener('abort', stopAll);
    watch?.close();
    stopAll();
    await Promise.all(this.#workers.values());
    this.#sender?.close();
  }

  #follow(line: Line, feeds: Feed[]): void {
    const wanted = new Map(feeds.map((feed) => [feed.queue, feed]));
    for (const [queue, { feed, stop }] of this.#served) {
      if (isDeepStrictEqual(feed, wanted.get(queue))) continue;
      stop.abort();
      this.#served.delete(queue);
    }
    for (const feed of feeds.filter(({ queue }) => !this.#served.has(queue))) {
      // Without a secret this throws before anything is claimed, so no message loses an attempt.
      this.#sender ??= new Sender(signingKeys(this.#runtime.env));
      const stop = new AbortController();
      this.#served.set(feed.queue, { feed, stop });
      this.#start(line, feed, this.#sender, stop.signal);
    }
  }

  /** A worker that replaces another waits for its last deliveries, or the target would get twice its concurrency. */
  #start(line: Line, feed: Feed, sender: Sender, signal: AbortSignal): void {
    const name = `${feed.queue} ${feed.target.url}`;
    const worker = Promise.resolve(this.#workers.get(name))
      .then(() => this.#work(line, feed, sender, signal))
      .finally(() => this.#workers.get(name) === worker && this.#workers.delete(name));
    this.#workers.set(name, worker);
  }

  async #work(line: Line, feed: Feed, sender: Sender, signal: AbortSignal): Promise<void> {
    const { deadline, onTimeShort } = this.#options;
    const { budgetMs, handoverMs } = divideRun(this.#runMs, feed.target.timeoutMs);
    const timer = deadline && onTimeShort && setTimeout(onTimeShort, Math.max(0, this.#timeLeft() - handoverMs));
    const options = { concurrency: feed.concurrency, idleMs: Infinity, deadline, handlerBudgetMs: budgetMs };
    do {
      try {
        await line.queue(feed.queue).drain((message) => this.#deliver(feed, sender, message), { ...options, signal });
      } catch (error) {
        if (!hasCode(error, 'NOT_FOUND') && !signal.aborted) this.#report(error, feed.queue);
      }
      if (this.#timeLeft() <= budgetMs + RETRY_MS) break;
      await sleep(RETRY_MS, signal);
    } while (!signal.aborted);
    if (signal.aborted) clearTimeout(timer);
  }

  async #deliver({ queue, target, mayWait }: Feed, sender: Sender, message: Message): Promise<void> {
    const send = (): Promise<void> => sender.send(queue, target, message);
    try {
      await (mayWait ? this.#slots.run(queue, message.signal, send) : this.#slots.runNow(queue, send));
    } catch (error) {
      const { id: messageId, attempt } = message;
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
