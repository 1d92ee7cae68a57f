import type { Deadline } from '../core/deadline.ts';
import type { Op } from '../zookeeper/index.ts';
import { retryOnConflict } from '../zookeeper/records.ts';
import { newId } from './layout.ts';
import type { Log } from './log.ts';
import { countThatFit, encodeSegment, portable } from './segment.ts';
import { LogWriter, publish } from './segment-writer.ts';
import { compareDue, ownedObjects, remainder, spentObjects, without } from './timers.ts';

const TIMERS_PER_COMMIT = 100;
const TIMERS_PER_MOVE = 100;

/**
 * Moves every message that is due now into the log, in the order of due time and then arrival. It does not stay for
 * those that come due meanwhile, since a steady stream of them would never let it go.
 */
export async function moveDue(log: Log, signal?: AbortSignal): Promise<void> {
  const now = await log.queue.now(log.queue.deadline(signal));
  for (let more = true; more; ) {
    const deadline = log.queue.deadline(signal);
    more = await retryOnConflict('move delayed messages', deadline, () => moveSome(log, now, deadline));
  }
}

/** Gives whether more may be due, or nothing if another writer came first. */
async function moveSome(log: Log, now: number, deadline: Deadline): Promise<boolean | undefined> {
  const { queue, timers } = log;
  const before = await timers.summary(deadline);
  if (before.value.nextDue === null || before.value.nextDue > now) return false;

  const names = await timers.first(TIMERS_PER_MOVE + 1, deadline, now);
  const loaded = await timers.load(names.filter(({ due }) => due <= now).slice(0, TIMERS_PER_MOVE), deadline);
  if (!loaded) return undefined;
  const unread = names[loaded.length];
  if (loaded.length === 0) {
    const commit = await queue.commit(timers.changeSummary(before, { nextDue: unread?.due ?? null }), deadline);
    return commit.outcome === 'committed' ? false : undefined;
  }

  // Nothing may pass a timer that has not been read.
  const due = loaded
    .flatMap(({ delayed }) => delayed)
    .filter((delayed) => delayed.due <= now && (!unread || compareDue(delayed, unread) < 0))
    .sort(compareDue);
  const moving = new Set(due.slice(0, countThatFit(due.map(({ message }) => message))));
  const rests = loaded.map((timer) => ({ timer, rest: timer.delayed.filter((delayed) => !moving.has(delayed)) }));
  const touched = rests.filter(({ timer, rest }) => rest.length < timer.delayed.length);
  const emptied = touched.filter(({ rest }) => rest.length === 0);
  const spent = emptied.flatMap(({ timer }) => spentObjects(timer));
  const nextDue = Math.min(unread?.due ?? Infinity, ...rests.map(({ rest }) => rest[0]?.due ?? Infinity));

  const ops = async (): Promise<Op[]> => {
    const renewed = await timers.place(
      touched.flatMap(({ timer, rest }) => rest.slice(0, 1).map((at) => ({ at, timer: remainder(timer, rest) }))),
      deadline,
    );
    // Read last, so that a steady stream of new timers cannot starve the move.
    const latest = await timers.summary(deadline);
    const summary = latest.value.moves === before.value.moves ? latest : before;
    const changes = without(summary.value, emptied.length, moving.size);
    // A timer that came meanwhile may be the next one, so then the old bound stays and the next round mends it.
    if (summary.version === before.version && nextDue !== Infinity) changes.nextDue = nextDue;
    return [
      ...timers.changeSummary(summary, changes),
      ...touched.map(({ timer }): Op => ({ op: 'delete', path: timer.path })),
      ...renewed,
      ...spent.map((id) => timers.objects.disown(id)),
    ];
  };
  const messages = [...moving].map(({ message }) => portable(message, { due: undefined }));
  const writer = new LogWriter(log, encodeSegment(newId(), messages));
  const won = await retryOnConflict('move delayed messages', deadline, async () => {
    if ((await publish(writer, ops, deadline)) === 'committed') return true;
    return (await timers.summary(deadline)).value.moves === before.value.moves ? undefined : false;
  });
  if (!won) return undefined;
  await timers.objects.tidy(spent, deadline.signal);
  return true;
}

/** Removes the delayed messages that are there now, and gives their number. */
export async function purgeTimers(log: Log): Promise<number> {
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
      const doomed = await timers.read(old, deadline);
      if (!doomed) return undefined;
      // One timer may own a thousand objects, which is as many as one transaction should take.
      const owner = doomed.findIndex(({ entry }) => entry.objects);
      if (owner !== -1) doomed.length = owner + 1;

      const objects = doomed.flatMap(ownedObjects);
      const messages = doomed.reduce((sum, { waiting }) => sum + waiting, 0);
      const summary = await timers.summary(deadline);
      const commit = await queue.commit(
        [
          ...doomed.map(({ path, version }): Op => ({ op: 'delete', path, version })),
          ...objects.map((id) => timers.objects.disown(id)),
          ...timers.changeSummary(summary, without(summary.value, doomed.length, messages)),
        ],
        deadline,
      );
      if (commit.outcome === 'refused') return undefined;
      purged += messages;
      await timers.objects.tidy(objects);
      return true;
    });
  }
  return purged;
}
