import type { Context } from '../context.ts';
import { messageOf } from '../errors.ts';
import { type Wait, within } from '../wait.ts';
import { sweepBarrier } from './barrier/sweep.ts';
import { expireRefusals } from './fan-in/refusals.ts';
import { findFanIn, fire, parseAlarm, removal } from './fan-in/store.ts';
import { type Kind, visitShards } from './homes.ts';
import { KEEP_MS } from './limits.ts';
import { removeIfIdle } from './lock/line.ts';
import type { CoordinationSweep } from './types.ts';

/** One pass over the fan-ins, barriers and locks as of `now`. It counts in `result` as it goes. */
export async function sweepCoordination(
  context: Context,
  result: CoordinationSweep,
  now: number,
  signal?: AbortSignal,
): Promise<void> {
  const { zookeeper, logger, timeoutMs } = context;
  const step = (): Wait => within(timeoutMs, signal);

  const each = (kind: Kind, sweep: (path: string, wait: Wait) => Promise<void>): Promise<void> =>
    visitShards(zookeeper, kind, step, (path) =>
      // One that cannot be dealt with, such as a fan-in whose queue is gone, must not stand in the way of the rest.
      sweep(path, step()).catch(async (error: unknown) => {
        // This throws in turn if the pass is over or ZooKeeper is away, when the rest would fare no better.
        await zookeeper.stat(path, step());
        logger.error({ path, error: messageOf(error) }, `The sweep had to pass over one of the ${kind}`);
      }),
    );

  await each('fan-ins', async (path, wait) => {
    const alarm = parseAlarm(path);
    if (!alarm || alarm.at > now) return;
    if (alarm.at === 0) {
      if (await fire(context, alarm.home, now, wait)) result.firedFanIns++;
      return;
    }
    const fanIn = await findFanIn(zookeeper, alarm.home, wait);
    // The name may have been deleted and used again since the listing.
    if (!fanIn?.state.fired || fanIn.state.fired.at + KEEP_MS.fanIn > now) return;
    const commit = await zookeeper.commit(await removal(zookeeper, fanIn, wait), wait);
    if (commit.outcome === 'committed') result.removedFanIns++;
  });
  await each('barriers', async (home, wait) => {
    if (await sweepBarrier(zookeeper, home, now, wait)) result.removedBarriers++;
  });
  await each('locks', async (home, wait) => {
    if (await removeIfIdle(zookeeper, home, now - KEEP_MS.lock, wait)) result.removedLocks++;
  });
  await expireRefusals(zookeeper, now, step());
}
