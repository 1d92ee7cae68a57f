import type { Deadline } from '../core/deadline.ts';
import { purge as purgeLedger } from '../ledger/intervene.ts';
import type { Change } from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import { recordEvent } from '../storage/history.ts';
import type { Log } from '../storage/log.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { recordRemovals, removalOfIds } from '../storage/removals.ts';
import type { TimerName } from '../storage/timers.ts';
import { ownedObjects, without } from '../storage/timers.ts';
import type { Op } from '../zookeeper/index.ts';
import { retryOnConflict } from '../zookeeper/records.ts';

const BACKLOGS_PER_COMMIT = 1000;
const TIMERS_PER_COMMIT = 100;
/** One transaction takes timers until they own this many objects and retries, since it has to name each. */
const NAMES_PER_COMMIT = 500;

/** Removes what is waiting, blocked or delayed, and gives how many. Running messages and dead letters stay. */
export async function purge(queue: QueueMetadata, partitions: Partition[]): Promise<number> {
  let purged = 0;
  // Busy consumers would move failing messages from a log to its timers behind the purge's back.
  await queue.whileSuspended('consumers', async () => {
    for (const partition of partitions) {
      // The timers go first, so that a message that falls due meanwhile is caught in the log.
      for (const log of await partition.logs(queue.deadline())) purged += await purgeTimers(partition, log);
      purged += await purgeLogs(partition);
    }
  });
  await recordEvent(queue, 'purge', `${purged} messages`);
  return purged;
}

async function purgeLogs(partition: Partition): Promise<number> {
  const { queue, ledger } = partition;
  const ends = await partition.ends(queue.deadline());
  let purged = 0;
  for (let more = true; more; ) {
    const deadline = queue.deadline();
    const edit = async (change: Change, ops: Op[]): Promise<ReturnType<typeof purgeLedger>> => {
      const result = purgeLedger(change, ends, BACKLOGS_PER_COMMIT);
      ops.push(...(await recordRemovals(partition, result.removals, deadline)));
      return result;
    };
    const { count, removals } = await retryOnConflict('purge a log', deadline, () => ledger.tryChange(deadline, edit));
    purged += count;
    more = removals.length >= BACKLOGS_PER_COMMIT;
  }
  return purged;
}

/** Removes the delayed messages that are there now, and gives their number. */
async function purgeTimers(partition: Partition, log: Log): Promise<number> {
  const { queue, timers } = log;
  const { arrivals } = (await timers.summary(queue.deadline())).value;
  let purged = 0;
  // `kept` counts the timers that came during the purge, which each listing has to look past.
  for (let kept = 0, more = true; more; ) {
    const deadline = queue.deadline();
    more = await retryOnConflict('purge delayed messages', deadline, async () => {
      const names = await timers.first(kept + TIMERS_PER_COMMIT, deadline);
      const old = names.filter(({ arrival }) => arrival < arrivals).slice(0, TIMERS_PER_COMMIT);
      const exhausted = names.length < kept + TIMERS_PER_COMMIT;
      kept = names.filter(({ arrival }) => arrival >= arrivals).length;
      if (old.length === 0) return !exhausted;
      const count = await removeTimers(partition, log, old, deadline);
      purged += count ?? 0;
      return count === undefined ? undefined : true;
    });
  }
  return purged;
}

/** Removes the first of some timers, and gives the number of their messages, or nothing if another writer came first. */
async function removeTimers(
  partition: Partition,
  log: Log,
  names: TimerName[],
  deadline: Deadline,
): Promise<number | undefined> {
  const { queue, timers } = log;
  let named = 0;
  const doomed = (await timers.read(names, deadline))?.filter(({ entry, waiting }) => {
    const fits = named < NAMES_PER_COMMIT;
    named += (entry.objects?.length ?? 0) + (entry.again ? waiting : 0);
    return fits;
  });
  if (!doomed) return undefined;
  // A retry has left a copy of itself in the log.
  const retries = await Promise.all(
    doomed.filter(({ entry }) => entry.again).map((timer) => timers.load([timer], deadline)),
  );
  const ids = retries.flatMap((loaded) => loaded?.[0]?.delayed.map(({ message }) => message.header.id) ?? []);
  const removals = await recordRemovals(partition, await removalOfIds(log, ids, deadline), deadline);

  const objects = doomed.flatMap(ownedObjects);
  const summary = await timers.summary(deadline);
  const left = without(
    summary.value,
    doomed.map((timer) => [timer, timer.waiting]),
    false,
  );
  const ops: Op[] = [
    ...doomed.map(({ path, version }): Op => ({ op: 'delete', path, version })),
    ...objects.map((id) => timers.objects.disown(id)),
    ...timers.changeSummary(summary, left),
    ...removals,
  ];
  if ((await queue.commit(ops, deadline)).outcome === 'refused') return undefined;
  await timers.objects.tidy(objects);
  return summary.value.messages - left.messages;
}
