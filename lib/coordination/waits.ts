import { onAbort, unlessAborted } from '../core/abort.ts';
import { coalesceByKey } from '../core/coalescer.ts';
import { type Deadline, sleep, within } from '../core/deadline.ts';
import { BucketlineError, hasCode, messageOf } from '../core/errors.ts';
import { Notifier, REREAD_MS } from '../core/notifier.ts';
import type { Stores } from '../storage/stores.ts';
import type { Session, Watch, ZooKeeper } from '../zookeeper/index.ts';
import type { WaitOptions } from './options.ts';

/** How long a caller whose wait is cancelled still gives ZooKeeper to take its withdrawal. */
const GRACE_MS = 3000;
const RETRY_PAUSE_MS = 20;

/** The reason of `Cancellation.cancelled` when it was `timeoutMs` that ended the wait. */
export const TIMED_OUT = Symbol('timed out');

/** The two stages in which a wait is given up. */
export interface Cancellation {
  /** The caller has stopped waiting for the others, and is to be withdrawn. */
  cancelled: AbortSignal;
  /** The withdrawal took too long and the caller has been given an error, so only cleaning up is left. */
  callerGone: AbortSignal;
}

/**
 * A deadline that lasts as long as a session. Under it a write's outcome is unknown only if its connection was lost,
 * and ZooKeeper takes nothing more from that connection once the session has moved. So the next write settles the
 * doubt.
 */
export interface SessionDeadline extends Deadline {
  session: Session;
  signal: AbortSignal;
}

export function sessionDeadline(session: Session): SessionDeadline {
  return { session, signal: session.signal, endsAt: Infinity };
}

/** Lets a loop sleep until something that it read with `watch` changes, or one of the signals is aborted. */
export class WatchWaiter {
  readonly watch: Watch;
  readonly #notifier = new Notifier();
  readonly #signals: AbortSignal[];
  readonly #listeners: (Disposable | undefined)[];

  constructor(zookeeper: ZooKeeper, signals: AbortSignal[]) {
    const notify = (): void => this.#notifier.notify();
    this.watch = zookeeper.watch(notify);
    this.#signals = signals;
    this.#listeners = signals.map((signal) => onAbort(signal, notify));
  }

  async sleep(): Promise<void> {
    if (this.#signals.some((signal) => signal.aborted)) return;
    this.#notifier.notifyIn(REREAD_MS);
    await this.#notifier.wait();
  }

  [Symbol.dispose](): void {
    this.watch.close();
    for (const listener of this.#listeners) listener?.[Symbol.dispose]();
    this.#notifier.close();
  }
}

/** Runs the waits of one connection: it carries them across sessions, cancels them, and ends them all on `close`. */
export class Waits {
  readonly stores: Stores;
  readonly #closing = new AbortController();
  readonly closing: AbortSignal = this.#closing.signal;
  readonly #pending = new Set<Promise<unknown>>();
  readonly #share = coalesceByKey();
  #closed = false;

  constructor(stores: Stores) {
    this.stores = stores;
  }

  /** The deadline of one call. */
  deadline(): Deadline {
    return within(this.stores.timeoutMs);
  }

  /** Does once what many waiters of this process need at the same moment. */
  share<T>(key: string, work: (deadline: Deadline) => Promise<T>): Promise<T> {
    return this.#share(key, this.stores.timeoutMs, work);
  }

  /** Lets work go on with no caller. `close` gives it a moment to finish. */
  detach(work: Promise<unknown>): void {
    this.#track(
      work.catch((error: unknown) => {
        const level = hasCode(error, 'UNAVAILABLE', 'LEASE_LOST') ? 'debug' : 'warn';
        this.stores.logger[level]({ error: messageOf(error) }, 'Coordination could not finish a step');
      }),
    );
  }

  /**
   * Runs a wait for other processes. `run` must withdraw the caller once the wait is cancelled. If ZooKeeper is out of
   * reach then, the caller gets an error while `run` goes on, and `undo` is called with anything that `run` still
   * returns.
   */
  async cancellable<T>(
    { what, timeoutMs, signal }: WaitOptions & { what: string },
    run: (cancellation: Cancellation) => Promise<T>,
    undo?: (result: T) => Promise<void>,
  ): Promise<T> {
    this.closing.throwIfAborted();
    signal?.throwIfAborted();
    const [cancelled, callerGone] = [new AbortController(), new AbortController()];
    const unreachable = (): BucketlineError =>
      new BucketlineError('UNAVAILABLE', `Gave up waiting to ${what}: ZooKeeper did not answer in time.`);
    let timer: NodeJS.Timeout | undefined;
    const cancel = (reason: unknown): void => {
      if (cancelled.signal.aborted) return;
      clearTimeout(timer);
      timer = setTimeout(() => callerGone.abort(reason === TIMED_OUT ? unreachable() : reason), GRACE_MS);
      cancelled.abort(reason);
    };
    if (timeoutMs !== undefined) timer = setTimeout(cancel, timeoutMs, TIMED_OUT);
    using _onSignal = onAbort(signal, () => cancel(signal?.reason));
    using _onClose = onAbort(this.closing, () => cancel(this.closing.reason));

    const work = run({ cancelled: cancelled.signal, callerGone: callerGone.signal });
    this.#track(work);
    try {
      return await unlessAborted(callerGone.signal, work);
    } catch (error) {
      if (callerGone.signal.aborted) this.detach(work.then(undo));
      throw error;
    } finally {
      clearTimeout(timer);
    }
  }

  /** Runs `step` again after each outage or expiry. Once the caller is gone, only a live session is tried again. */
  async acrossSessions<T>(callerGone: AbortSignal, step: (deadline: SessionDeadline) => Promise<T>): Promise<T> {
    let session: Session | undefined;
    for (;;) {
      try {
        session = await this.stores.zookeeper.session(this.deadline());
        return await step(sessionDeadline(session));
      } catch (error) {
        if (this.#closed || !hasCode(error, 'UNAVAILABLE', 'LEASE_LOST')) throw error;
        if (callerGone.aborted && !session?.alive()) throw error;
        await sleep(RETRY_PAUSE_MS);
      }
    }
  }

  /** Ends every wait and releases every lock. Nodes that cannot be removed in a moment go when the session ends. */
  async close(): Promise<void> {
    this.#closing.abort(new BucketlineError('UNAVAILABLE', 'The connection has been closed.'));
    const settled = new AbortController();
    void Promise.allSettled(this.#pending).then(() => settled.abort());
    await sleep(GRACE_MS, settled.signal);
    this.#closed = true;
  }

  #track(work: Promise<unknown>): void {
    const forget = (): boolean => this.#pending.delete(work);
    this.#pending.add(work);
    work.then(forget, forget);
  }
}
