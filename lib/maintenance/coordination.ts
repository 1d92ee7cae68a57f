import { sweepBarrier } from '../coordination/barrier/sweep.ts';
import { expireRefusals } from '../coordination/fan-in/refusals.ts';
import type { FanInQueues } from '../coordination/fan-in/store.ts';
import { findFanIn, fire, parseAlarm, removal } from '../coordination/fan-in/store.ts';
import { type Kind, visitShards } from '../coordination/homes.ts';
import { KEEP_MS } from '../coordination/limits.ts';
import { removeIfIdle } from '../coordination/lock/line.ts';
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

  const each = (kind: Kind, sweep: (path: string, deadline: Deadline) => Promise<void>): Promise<void> =>
    visitShards(zookeeper, kind, step, (path) =>
      // One that cannot be dealt with, such as a fan-in whose queue is gone, must not stand in the way of the rest.
      sweep(path, step()).catch(async (error: unknown) => {
        // This throws in turn if the pass is over or ZooKeeper is away, when the rest would fare no better.
        await zookeeper.stat(path, step());
        logger.error({ path, error: messageOf(error) }, `The sweep had to pass over one of the ${kind}`);
      }),
    );

  await each('fan-ins', async (path, deadline) => {
    const alarm = parseAlarm(path);
    if (!alarm || alarm.at > now) return;
    if (alarm.at === 0) {
      if (await fire(stores, queues, alarm.home, now, deadline)) result.firedFanIns++;
      return;
    }
    const fanIn = await findFanIn(zookeeper, alarm.home, deadline);
    // The name may have been deleted and used again since the listing.
    if (!fanIn?.state.fired || fanIn.state.fired.at + KEEP_MS.fanIn > now) return;
    const commit = await zookeeper.commit(await removal(zookeeper, fanIn, deadline), deadline);
    if (commit.outcome === 'committed') result.removedFanIns++;
  });
  await each('barriers', async (home, deadline) => {
    if (await sweepBarrier(zookeeper, home, now, deadline)) result.removedBarriers++;
  });
  await each('locks', async (home, deadline) => {
    if (await removeIfIdle(zookeeper, home, now - KEEP_MS.lock, deadline)) result.removedLocks++;
  });
  await expireRefusals(zookeeper, now, step());
}
