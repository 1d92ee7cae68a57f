import type { Deadline } from '../core/deadline.ts';
import { forgetSetbacks, hasEnded, purge as purgeLedger } from '../ledger/intervene.ts';
import type { Change } from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import { endUncharged } from '../ledger/settle.ts';
import { recordEvent } from '../storage/history.ts';
import type { Log } from '../storage/log.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { recordRemovals, removalOfIds } from '../storage/removals.ts';
import type { Timer, TimerName } from '../storage/timers.ts';
import { afterTaking, compareDue, ownedObjects } from '../storage/timers.ts';
import type { Op } from '../zookeeper/index.ts';
import { retryOnConflict } from '../zookeeper/records.ts';
import { sum } from './stats.ts';
import { inSteps, type Tally } from './steps.ts';

const BACKLOGS_PER_COMMIT = 1000;
const TIMERS_PER_COMMIT = 100;
/** One transaction takes timers until they own this many objects and retries, since it has to name each. */
const NAMES_PER_COMMIT = 500;
/** Every change to a log's timers writes their summary, so a transaction that loses only there is tried again as it is. */
const SUMMARY_TRIES = 10;

/** Removes what is waiting, blocked or delayed, and gives how many. Running messages and dead letters stay. */
export async function purge(queue: QueueMetadata, partitions: Partition[]): Promise<number> {
  const purgeAll = async (tally: Tally): Promise<void> => {
    for (const partition of partitions) {
      // The timers go first, so that a message that falls due meanwhile is caught in the log.
      for (const log of await partition.logs(queue.deadline())) await purgeTimers(partition, log, tally);
      await purgeLogs(partition, tally);
    }
  };
  // Busy consumers would move failing messages from a log to its timers behind the purge's back.
  const purged = await inSteps('purge', (tally) => queue.whileSuspended('consumers', () => purgeAll(tally)));
  await recordEvent(queue, 'purge', `${purged} messages`);
  return purged;
}

async function purgeLogs(partition: Partition, tally: Tally): Promise<void> {
  const { queue, ledger } = partition;
  const ends = await partition.ends(queue.deadline());
  for (let more = true; more; ) {
    const deadline = queue.deadline();
    const edit = async (change: Change, ops: Op[]): Promise<ReturnType<typeof purgeLedger>> => {
      // The workers are read after the ledger, so that one that has just come is not taken for dead.
      const workers = new Set(await queue.stores.zookeeper.children(queue.paths.workers, deadline));
      const now = await queue.now(deadline);
      for (const backlog of change.ledger.backlogs)
        if (backlog.lease && hasEnded(backlog.lease, workers, now)) endUncharged(change, backlog);
      const result = purgeLedger(change, ends, BACKLOGS_PER_COMMIT);
      forgetSetbacks(change);
      ops.push(...(await recordRemovals(partition, result.removals, deadline)));
      return result;
    };
    const { count, removals } = await retryOnConflict('purge a log', deadline, () => ledger.tryChange(deadline, edit));
    tally.count += count;
    more = removals.length >= BACKLOGS_PER_COMMIT;
  }
}

/**
 * Removes the delayed messages that are there now. It starts with those that are due last, because workers may be moving
 * the first to the log. It gives up only if neither it nor they get anywhere.
 */
async function purgeTimers(partition: Partition, log: Log, tally: Tally): Promise<void> {
  const { queue, timers } = log;
  const summary = (await timers.summary(queue.deadline())).value;
  let lastListing = '';
  for (let more = summary.timers > 0; more; ) {
    more = await retryOnConflict('purge delayed messages', queue.deadline(), async () => {
      const names = (await timers.all()).filter(({ arrival }) => arrival < summary.arrivals);
      names.sort((a, b) => compareDue(b, a));
      const listing = `${names.length} ${names.at(-1)?.path}`;
      // One listing can miss a timer that a move is renaming, so it takes two to show that none is left.
      if (listing === lastListing && names.length === 0) return false;
      const progressed = listing !== lastListing;
      lastListing = listing;
      while (names.length > 0) {
        // Of the last few it takes only half, so that a move of the first does not get them all refused.
        const batch = names.slice(0, Math.min(TIMERS_PER_COMMIT, Math.ceil(names.length / 2)));
        const removed = await removeTimers(partition, log, batch, queue.deadline());
        if (removed.length === 0) break;
        names.splice(0, removed.length);
        tally.count += sum(removed, ({ waiting }) => waiting);
      }
      return progressed || undefined;
    });
  }
}

/** Removes the first of some timers and gives those, or none if another writer came first. */
async function removeTimers(partition: Partition, log: Log, names: TimerName[], deadline: Deadline): Promise<Timer[]> {
  const { queue, timers } = log;
  let named = 0;
  const doomed = (await timers.read(names, deadline))?.filter(({ entry, waiting }) => {
    const fits = named < NAMES_PER_COMMIT;
    named += (entry.objects?.length ?? 0) + (entry.again === false ? 0 : waiting);
    return fits;
  });
  if (!doomed) return [];
  // A retry has left a copy of itself in the log.
  const loaded = await Promise.all(
    doomed.filter(({ entry }) => entry.again !== false).map((timer) => timers.load([timer], deadline)),
  );
  const headers = loaded.flatMap((each) => each?.[0]?.delayed.map(({ message }) => message.header) ?? []);
  const ids = headers.filter(({ again }) => again).map(({ id }) => id);
  const objects = doomed.flatMap(ownedObjects);
  const ops: Op[] = [
    ...doomed.map(({ path, version }): Op => ({ op: 'delete', path, version })),
    ...objects.map((id) => timers.objects.disown(id)),
    ...(await recordRemovals(partition, await removalOfIds(log, ids, deadline), deadline)),
  ];
  const taken = doomed.map((timer): [Timer, number] => [timer, timer.waiting]);
  for (let tries = 0; tries < SUMMARY_TRIES; tries++) {
    const summary = await timers.summary(deadline);
    const change = timers.changeSummary(summary, afterTaking(summary.value, taken, false));
    const commit = await queue.commit([...ops, ...change], deadline);
    if (commit.outcome === 'committed') return timers.objects.tidy(objects).then(() => doomed);
    if (commit.index < ops.length) break;
  }
  return [];
}
