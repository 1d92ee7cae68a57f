import { untilWon } from '../../znodes.ts';
import type { Op } from '../../zookeeper/index.ts';
import type { Log } from '../log/log.ts';
import { ownedObjects, readTimers } from './load.ts';
import { without } from './timers.ts';

const TIMERS_PER_COMMIT = 100;

/** Removes the delayed messages that are there now, and gives their number. */
export async function purgeTimers(log: Log): Promise<number> {
  const { queue, timers } = log;
  const { arrivals } = (await timers.summary(queue.wait())).value;
  let purged = 0;
  // `kept` counts the timers that came during the purge, which each listing has to look past.
  for (let kept = 0, more = true; more; ) {
    const wait = queue.wait();
    more = await untilWon('purge delayed messages', wait, async () => {
      const names = await timers.first(kept + TIMERS_PER_COMMIT, wait);
      const old = names.filter(({ arrival }) => arrival < arrivals).slice(0, TIMERS_PER_COMMIT);
      const exhausted = names.length < kept + TIMERS_PER_COMMIT;
      kept = names.filter(({ arrival }) => arrival >= arrivals).length;
      if (old.length === 0) return !exhausted;
      const doomed = await readTimers(log, old, wait);
      if (!doomed) return undefined;
      // One timer may own a thousand objects, which is as many as one transaction should take.
      const owner = doomed.findIndex(({ entry }) => entry.objects);
      if (owner !== -1) doomed.length = owner + 1;

      const objects = doomed.flatMap(ownedObjects);
      const messages = doomed.reduce((sum, { waiting }) => sum + waiting, 0);
      const summary = await timers.summary(wait);
      const commit = await queue.commit(
        [
          ...doomed.map(({ path, version }): Op => ({ op: 'delete', path, version })),
          ...objects.map((id) => queue.objects.disown(id)),
          ...timers.changeSummary(summary, without(summary.value, doomed.length, messages)),
        ],
        wait,
      );
      if (commit.outcome === 'refused') return undefined;
      purged += messages;
      await queue.objects.tidy(objects);
      return true;
    });
  }
  return purged;
}
