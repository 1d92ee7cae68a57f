import { unlessAborted } from '../../core/abort.ts';
import { BucketlineError } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import type { HeldLock } from '../types.ts';
import type { Waits } from '../waits.ts';
import { WatchWaiter } from '../waits.ts';
import { leave, type Place } from './place.ts';

/** A lock from when it is taken until it is released or lost. */
export function hold(waits: Waits, name: string, place: Place, fencingToken: number): HeldLock {
  const { zookeeper, timeoutMs } = waits.stores;
  const { session } = place.bound;
  const [lost, ended] = [new AbortController(), new AbortController()];
  const waiter = new WatchWaiter(zookeeper, [ended.signal]);
  let leaving: Promise<void> | undefined;

  function end(): Promise<void> {
    ended.abort();
    waiter[Symbol.dispose]();
    session.signal.removeEventListener('abort', onExpiry);
    waits.closing.removeEventListener('abort', onClose);
    if (!leaving) {
      // Outlasts the caller's deadline: a node left behind on a live session would hold the lock for ever.
      leaving = leave(zookeeper, place).catch((error: unknown) => {
        if (session.alive()) throw error;
      });
      waits.detach(leaving);
    }
    return leaving;
  }

  function lose(why: string): void {
    if (ended.signal.aborted) return;
    lost.abort(
      new BucketlineError('LEASE_LOST', `Lock ${quote(name)} was lost: ${why}. Stop the work that it guards.`),
    );
    void end();
  }

  async function watchOwnNode(): Promise<void> {
    while (!ended.signal.aborted) {
      if (await zookeeper.stat(place.path, { ...place.bound, watch: waiter.watch })) await waiter.sleep();
      else lose('it was reset');
    }
  }

  const onExpiry = (): void => lose('the ZooKeeper session has ended');
  const onClose = (): void => lose('the connection was closed');
  session.signal.addEventListener('abort', onExpiry);
  waits.closing.addEventListener('abort', onClose);
  if (!session.alive()) onExpiry();
  if (waits.closing.aborted) onClose();
  watchOwnNode().catch(() => lose('its node can no longer be read'));

  return {
    fencingToken,
    get signal(): AbortSignal {
      // After a freeze, this notices the expiry before any timer does.
      session.alive();
      return lost.signal;
    },
    async release(): Promise<void> {
      const late = new AbortController();
      const timer = setTimeout(() => {
        const message = `ZooKeeper did not answer in time. Lock ${quote(name)} is released as soon as it does.`;
        late.abort(new BucketlineError('UNAVAILABLE', message));
      }, timeoutMs);
      await unlessAborted(late.signal, end()).finally(() => clearTimeout(timer));
    },
  };
}
