import { BarrierStore } from '../coordination/barrier-store.ts';
import { type FanInQueues, fireIfDue } from '../coordination/fan-in.ts';
import { deliverPending, expireRefusals, listPending } from '../coordination/fan-in-arrivals.ts';
import { deleteFanIn, readFanIn, schedulePath } from '../coordination/fan-in-store.ts';
import { KEEP_MS } from '../coordination/limits.ts';
import { LockStore } from '../coordination/lock-store.ts';
import { chunks, scanShards } from '../coordination/named-nodes.ts';
import { type Deadline, within } from '../core/deadline.ts';
import { messageOf } from '../core/errors.ts';
import type { SweepResult } from '../core/types.ts';
import type { Stores } from '../storage/stores.ts';

/** One pass over the fan-ins, barriers and locks as of `now`. It counts in `result` as it goes. */
export async function sweepCoordination(
  stores: Stores,
  queues: FanInQueues,
  result: SweepResult,
  now: number,
  signal?: AbortSignal,
): Promise<void> {
  const { zookeeper, logger, timeoutMs } = stores;
  const step = (): Deadline => within(timeoutMs, signal);

  /** A path that cannot be dealt with, such as a fan-in whose queue is gone, must not stand in the way of the rest. */
  async function each(
    listings: AsyncIterable<string[]> | string[][],
    sweep: (path: string, deadline: Deadline) => Promise<void>,
  ): Promise<void> {
    const visit = (path: string): Promise<void> =>
      sweep(path, step()).catch(async (error: unknown) => {
        // This throws in turn if the pass is over or ZooKeeper is away, when the rest would fare no better.
        await zookeeper.stat(path, step());
        logger.error({ path, error: messageOf(error) }, `The sweep had to pass over one of the ${path.split('/')[1]}`);
      });
    for await (const paths of listings) for (const chunk of chunks(paths)) await Promise.all(chunk.map(visit));
  }

  await each([await listPending(zookeeper, step())], (path, deadline) => deliverPending(stores, [path], deadline));
  await each(scanShards(zookeeper, 'fan-ins', step), async (path, deadline) => {
    const [dir = '', at] = path.split('@');
    if (at === undefined || Number(at) > now) return;
    if (path === schedulePath(dir)) {
      if (await fireIfDue(stores, queues, dir, now, deadline)) result.firedFanIns++;
      return;
    }
    const fanIn = await readFanIn(zookeeper, dir, deadline);
    // The name may have been deleted and used again since the listing.
    if (!fanIn?.state.fired || fanIn.state.fired.at + KEEP_MS.fanIn > now) return;
    const commit = await zookeeper.commit(await deleteFanIn(zookeeper, fanIn, deadline), deadline);
    if (commit.outcome === 'committed') result.removedFanIns++;
  });
  await each(scanShards(zookeeper, 'barriers', step), async (dir, deadline) => {
    if (await new BarrierStore(zookeeper, dir).sweep(now, deadline)) result.removedBarriers++;
  });
  await each(scanShards(zookeeper, 'locks', step), async (dir, deadline) => {
    if (await new LockStore(zookeeper, dir).removeIfIdle(now - KEEP_MS.lock, deadline)) result.removedLocks++;
  });
  await expireRefusals(zookeeper, now, step());
}
