import { setMaxListeners } from 'node:events';
import { unlessAborted } from '../core/abort.ts';
import { coalesceByKey } from '../core/coalescer.ts';
import { type Deadline, sleep, within } from '../core/deadline.ts';
import { BucketlineError, hasCode, messageOf } from '../core/errors.ts';
import type { Stores } from '../storage/stores.ts';
import type { Session } from '../zookeeper/index.ts';
import type { WaitOptions } from './options.ts';

/** How long a caller whose wait is over still gives ZooKeeper to take its withdrawal. */
const GRACE_MS = 3000;
const RETRY_PAUSE_MS = 20;

/** The reason of `Patience.over` when it was `timeoutMs` that ended the wait. */
export const TIMED_OUT = Symbol('timed out');

export interface Patience {
  /** The caller will wait for the others no longer, and is to be withdrawn. */
  over: AbortSignal;
  /** The caller has had its answer, and what is left is tidying up. */
  gone: AbortSignal;
}

/**
 * A wait that lasts as long as a session. Under it a write's outcome is unknown only if its connection was lost, and
 * ZooKeeper takes nothing more from that connection once the session has moved. So the next write settles the doubt.
 */
export interface Bound extends Deadline {
  session: Session;
  signal: AbortSignal;
}

export function boundTo(session: Session): Bound {
  return { session, signal: session.signal, endsAt: Infinity };
}

/** The waits of one connection: how they outlast its sessions, and how they end. */
export class Scope {
  readonly stores: Stores;
  readonly closing: AbortSignal;
  readonly #closing = new AbortController();
  readonly #pending = new Set<Promise<unknown>>();
  readonly #share = coalesceByKey();
  #closed = false;

  constructor(stores: Stores) {
    this.stores = stores;
    this.closing = this.#closing.signal;
    setMaxListeners(0, this.closing);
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
   * Runs a wait for other processes. `run` withdraws the caller once its patience is over. If ZooKeeper is out of reach
   * then, the caller gets an error while `run` goes on, and `undo` gets anything that it still wins.
   */
  async patiently<T>(
    { what, timeoutMs, signal }: WaitOptions & { what: string },
    run: (patience: Patience) => Promise<T>,
    undo: (result: T) => Promise<void> = async () => {},
  ): Promise<T> {
    // A signal of its own, because a thousand listeners on the caller's would draw a warning.
    const stops = signal ? [this.closing, AbortSignal.any([signal])] : [this.closing];
    for (const stop of stops) stop.throwIfAborted();
    const [over, gone] = [new AbortController(), new AbortController()];
    const unreachable = (): BucketlineError =>
      new BucketlineError('UNAVAILABLE', `Gave up waiting to ${what}: ZooKeeper did not answer in time.`);
    let timer: NodeJS.Timeout | undefined;
    const end = (reason: unknown): void => {
      if (over.signal.aborted) return;
      clearTimeout(timer);
      timer = setTimeout(() => gone.abort(reason === TIMED_OUT ? unreachable() : reason), GRACE_MS);
      over.abort(reason);
    };
    const onStop = (): void => end(signal?.aborted ? signal.reason : this.closing.reason);
    if (timeoutMs !== undefined) timer = setTimeout(end, timeoutMs, TIMED_OUT);
    for (const stop of stops) stop.addEventListener('abort', onStop);

    const work = run({ over: over.signal, gone: gone.signal });
    this.#track(work);
    try {
      return await unlessAborted(gone.signal, work);
    } catch (error) {
      if (gone.signal.aborted) this.detach(work.then(undo));
      throw error;
    } finally {
      clearTimeout(timer);
      for (const stop of stops) stop.removeEventListener('abort', onStop);
    }
  }

  /** Runs `step` again after each outage or expiry. Once the caller is gone, only while its session still lives. */
  async acrossSessions<T>(gone: AbortSignal, step: (bound: Bound) => Promise<T>): Promise<T> {
    let session: Session | undefined;
    for (;;) {
      try {
        session = await this.stores.zookeeper.session(this.deadline());
        return await step(boundTo(session));
      } catch (error) {
        if (this.#closed || !hasCode(error, 'UNAVAILABLE', 'LEASE_LOST')) throw error;
        if (gone.aborted && !session?.alive()) throw error;
        await sleep(RETRY_PAUSE_MS);
      }
    }
  }

  /** Ends every wait and releases every lock. What cannot be done in a moment goes with the session. */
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
