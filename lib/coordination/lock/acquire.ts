import { BucketlineError } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import type { WaitOptions } from '../options.ts';
import type { HeldLock } from '../types.ts';
import { type Cancellation, type SessionDeadline, TIMED_OUT, type Waits, WatchWaiter } from '../waits.ts';
import { hold } from './hold.ts';
import { readLine, type Tail } from './line.ts';
import { join, leave, type Place, takeToken } from './place.ts';

/** One caller's way through a lock's line. */
export class Acquisition {
  readonly #waits: Waits;
  readonly #name: string;
  readonly #findTail: () => Promise<Tail>;
  readonly #began = performance.now();
  #place: Place | undefined;

  constructor(waits: Waits, name: string, findTail: () => Promise<Tail>) {
    this.#waits = waits;
    this.#name = name;
    this.#findTail = findTail;
  }

  run(options: WaitOptions): Promise<HeldLock> {
    const what = `acquire lock ${quote(this.#name)}`;
    return this.#waits.cancellable(
      { ...options, what },
      (cancellation) => this.#acquire(cancellation),
      (held) => held.release(),
    );
  }

  async #acquire({ cancelled, callerGone }: Cancellation): Promise<HeldLock> {
    const waits = this.#waits;
    const result = await waits
      .acrossSessions(callerGone, (bound) => this.#wait(cancelled, bound))
      .catch((error: unknown) => {
        if (this.#place) waits.detach(leave(waits.stores.zookeeper, this.#place));
        throw error;
      });
    if (!('ahead' in result)) return result;
    if (cancelled.reason !== TIMED_OUT) throw cancelled.reason;
    throw new BucketlineError(
      'TIMEOUT',
      `Timed out waiting for lock ${quote(this.#name)}, with ${result.ahead} ahead in line. Its status shows who.`,
    );
  }

  async #wait(cancelled: AbortSignal, bound: SessionDeadline): Promise<HeldLock | { ahead: number }> {
    const waits = this.#waits;
    const { zookeeper } = waits.stores;
    // A place goes with its session, and the caller starts again from the back.
    if (this.#place?.bound.session !== bound.session) this.#place = undefined;
    const waiter = new WatchWaiter(zookeeper, [cancelled, bound.signal]);
    try {
      for (;;) {
        this.#place ??= await join(zookeeper, await this.#findTail(), bound);
        const place = this.#place;
        if (!place) continue;
        const line = await waits.share(place.instance, (deadline) => readLine(zookeeper, place.instance, deadline));
        const ahead = line.indexOf(place.path);
        const timedOut = cancelled.reason === TIMED_OUT;
        // A caller whose time is up still takes a lock that is free, which makes a timeout of 0 a single try.
        if (cancelled.aborted && (ahead > 0 || !timedOut)) {
          await leave(zookeeper, place, timedOut);
          return { ahead };
        }
        const before = line[ahead - 1];
        if (before) {
          if (await zookeeper.stat(before, { ...bound, watch: waiter.watch })) await waiter.sleep();
          continue;
        }
        const token = ahead === 0 ? await takeToken(zookeeper, place, performance.now() - this.#began) : undefined;
        if (token !== undefined && bound.session.alive()) return hold(waits, this.#name, place, token);
        this.#place = undefined;
      }
    } finally {
      waiter[Symbol.dispose]();
    }
  }
}
