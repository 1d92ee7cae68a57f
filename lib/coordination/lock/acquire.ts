import { BucketlineError } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import { Lookout } from '../lookout.ts';
import type { WaitOptions } from '../options.ts';
import { type Bound, type Patience, type Scope, TIMED_OUT } from '../scope.ts';
import type { HeldLock } from '../types.ts';
import { hold } from './hold.ts';
import { readLine, type Tail } from './line.ts';
import { join, leave, type Place, takeToken } from './place.ts';

/** One caller's way through a lock's line. */
export class Acquisition {
  readonly #scope: Scope;
  readonly #name: string;
  readonly #findTail: () => Promise<Tail>;
  readonly #began = performance.now();
  #place: Place | undefined;

  constructor(scope: Scope, name: string, findTail: () => Promise<Tail>) {
    this.#scope = scope;
    this.#name = name;
    this.#findTail = findTail;
  }

  run(options: WaitOptions): Promise<HeldLock> {
    const what = `acquire lock ${quote(this.#name)}`;
    return this.#scope.patiently(
      { ...options, what },
      (patience) => this.#acquire(patience),
      (held) => held.release(),
    );
  }

  async #acquire({ over, gone }: Patience): Promise<HeldLock> {
    const scope = this.#scope;
    const result = await scope
      .acrossSessions(gone, (bound) => this.#wait(over, bound))
      .catch((error: unknown) => {
        if (this.#place) scope.detach(leave(scope.stores.zookeeper, this.#place));
        throw error;
      });
    if (!('ahead' in result)) return result;
    if (over.reason !== TIMED_OUT) throw over.reason;
    throw new BucketlineError(
      'TIMEOUT',
      `Timed out waiting for lock ${quote(this.#name)}, with ${result.ahead} ahead in line. Its status shows who.`,
    );
  }

  async #wait(over: AbortSignal, bound: Bound): Promise<HeldLock | { ahead: number }> {
    const scope = this.#scope;
    const { zookeeper } = scope.stores;
    // A place goes with its session, and the caller starts again from the back.
    if (this.#place?.bound.session !== bound.session) this.#place = undefined;
    const lookout = new Lookout(zookeeper, [over, bound.signal]);
    try {
      for (;;) {
        this.#place ??= await join(zookeeper, await this.#findTail(), bound);
        const place = this.#place;
        if (!place) continue;
        const line = await scope.share(place.body, (deadline) => readLine(zookeeper, place.body, deadline));
        const ahead = line.indexOf(place.path);
        const timedOut = over.reason === TIMED_OUT;
        // A caller whose time is up still takes a lock that is free, which makes a timeout of 0 a single try.
        if (over.aborted && (ahead > 0 || !timedOut)) {
          await leave(zookeeper, place, timedOut);
          return { ahead };
        }
        const before = line[ahead - 1];
        if (before) {
          if (await zookeeper.stat(before, { ...bound, watch: lookout.watch })) await lookout.sleep();
          continue;
        }
        const token = ahead === 0 ? await takeToken(zookeeper, place, performance.now() - this.#began) : undefined;
        if (token !== undefined && bound.session.alive()) return hold(scope, this.#name, place, token);
        this.#place = undefined;
      }
    } finally {
      lookout.close();
    }
  }
}
