import { type Deadline, sleep, timeLeft, within } from '../core/deadline.ts';
import { messageOf } from '../core/errors.ts';
import type { Op } from '../zookeeper/index.ts';
import { retryOnConflict, type Versioned } from '../zookeeper/records.ts';
import { newId } from './layout.ts';
import type { Log } from './log.ts';
import { countThatFit, encodeSegment, isIntact } from './segment.ts';
import { BucketWriter, publish } from './segment-writer.ts';
import type { Timer } from './timers.ts';
import {
  afterTaking,
  compareDue,
  hasDue,
  movedMessage,
  remainder,
  type Summary,
  spentObjects,
  type TimerName,
  type Timers,
} from './timers.ts';

const TIMERS_PER_MOVE = 100;
/** A writer starts no further move after this long, so that a large backlog of timers does not hold up its caller. */
const CATCH_UP_MS = 1000;
/** One in every so many writers of a timer also moves the messages that have been overdue for this long. */
const ARRIVALS_PER_CATCH_UP = 16;
const NEGLECTED_MS = 250;

/**
 * Moves every message that is due now into the log, in the order of due time and then arrival. It does not stay for
 * those that come due meanwhile, since a steady stream of them would never let it go.
 */
export async function moveDue(log: Log, signal?: AbortSignal): Promise<void> {
  const { queue, timers } = log;
  const now = await queue.now(queue.deadline(signal));
  for (;;) {
    const deadline = queue.deadline(signal);
    const summary = await timers.summary(deadline);
    if (!hasDue(summary.value, now)) return;
    await timers.objects.tidy(await moveSome(log, summary, now, deadline), signal);
  }
}

/**
 * Moves the messages that are due by `time`, for a writer that has a segment of its own to store by the deadline. It
 * gives a summary that shows none left, or nothing if there are too many or the move fails.
 */
export async function catchUp(log: Log, time: number, deadline: Deadline): Promise<Versioned<Summary> | undefined> {
  const { queue, timers } = log;
  const half = within(timeLeft(deadline) / 2, deadline.signal);
  const stopAt = performance.now() + CATCH_UP_MS;
  try {
    for (;;) {
      const summary = await timers.summary(half);
      if (!hasDue(summary.value, time)) return summary;
      if (performance.now() > stopAt) return undefined;
      // `time` may be a little ahead of ZooKeeper's clock, and no message may move early.
      const aheadMs = time - queue.clock.earliest();
      if (aheadMs > 0) await sleep(Math.min(aheadMs, CATCH_UP_MS));
      void timers.objects.tidy(await moveSome(log, summary, time, half));
    }
  } catch (error) {
    queue.stores.logger.debug({ queue: queue.name, error: messageOf(error) }, 'Due messages were left to a consumer');
    return undefined;
  }
}

/**
 * Has a writer of timers take its turn at moving them. A steady stream of new timers keeps changing the summary, so
 * that a mover which is further from ZooKeeper than their writer would never commit.
 */
export async function catchUpInTurn(log: Log, deadline: Deadline): Promise<void> {
  const summary = log.timers.lastSummary.value;
  const now = log.queue.clock.earliest();
  if (summary.arrivals % ARRIVALS_PER_CATCH_UP > 0 || !hasDue(summary, now - NEGLECTED_MS)) return;
  await catchUp(log, now, deadline);
}

/** Moves one segment's worth, unless another writer comes first. It gives the objects that are left with no owner. */
async function moveSome(log: Log, before: Versioned<Summary>, now: number, deadline: Deadline): Promise<string[]> {
  const { queue, timers } = log;
  const names = await timers.first(TIMERS_PER_MOVE + 1, deadline, now);
  const loaded = await timers.load(names.filter(({ due }) => due <= now).slice(0, TIMERS_PER_MOVE), deadline);
  if (!loaded) return [];
  const unread = names[loaded.length];
  const readLatest = followArrivals(timers, before.value, loaded, deadline);
  const unreadDue = unread?.due ?? Infinity;
  if (loaded.length === 0) {
    const { summary, arrivedDue } = await readLatest();
    const nextDue = finite(Math.min(unreadDue, arrivedDue));
    if (summary.value.moves === before.value.moves)
      await queue.commit(timers.changeSummary(summary, { nextDue }), deadline);
    return [];
  }

  // Nothing may pass a timer that has not been read.
  const due = loaded
    .flatMap(({ delayed }) => delayed)
    .filter((delayed) => delayed.due <= now && (!unread || compareDue(delayed, unread) < 0))
    .sort(compareDue);
  due.length = countThatFit(due.map(({ message }) => message));
  const moving = new Set(due);
  const rests = loaded.map((timer) => ({ timer, rest: timer.delayed.filter((delayed) => !moving.has(delayed)) }));
  const touched = rests.filter(({ timer, rest }) => rest.length < timer.delayed.length);
  const emptied = touched.filter(({ rest }) => rest.length === 0);
  // An operator may yet restore a segment that cannot be read, so the log keeps that and what it refers to.
  const damaged = emptied.filter(({ timer }) => timer.delayed.some(({ message }) => !isIntact(message)));
  const owns = damaged.flatMap(({ timer }) => spentObjects(timer));
  const spent = emptied.flatMap((each) => (damaged.includes(each) ? [] : spentObjects(each.timer)));
  const taken = touched.map(({ timer, rest }): [Timer, number] => [timer, timer.delayed.length - rest.length]);
  const restDue = Math.min(unreadDue, ...rests.map(({ rest }) => rest[0]?.due ?? Infinity));

  let outdated = false;
  const ops = async (): Promise<Op[]> => {
    const renewed = await timers.place(
      touched.flatMap(({ timer, rest }) => rest.slice(0, 1).map((at) => ({ at, timer: remainder(timer, rest) }))),
      deadline,
    );
    // The summary is read last, so that a steady stream of new timers seldom changes it before the commit.
    const { summary, arrivedDue } = await readLatest();
    outdated = summary.value.moves !== before.value.moves || arrivedDue < (due.at(-1)?.due ?? 0);
    const nextDue = finite(Math.min(restDue, arrivedDue));
    return [
      // An outdated move gives the summary's old version, so that ZooKeeper refuses it.
      ...timers.changeSummary(outdated ? before : summary, {
        ...afterTaking(summary.value, taken, true),
        nextDue,
      }),
      ...touched.map(({ timer }): Op => ({ op: 'delete', path: timer.path })),
      ...renewed,
      ...spent.map((id) => timers.objects.disown(id)),
    ];
  };
  const writer = new BucketWriter(log, { ...encodeSegment(newId(), due.map(movedMessage)), owns });
  return retryOnConflict('move delayed messages', deadline, async () => {
    if ((await publish(writer, ops, deadline)) === 'committed') return spent;
    return outdated ? [] : undefined;
  });
}

/**
 * Gives a function that reads the latest summary, with a time before which no timer that has arrived since `before` is
 * due. When more have arrived than the summary remembers, it lists the timers again and looks past the `loaded` ones.
 * The time means nothing once another mover has come first.
 */
function followArrivals(
  timers: Timers,
  before: Summary,
  loaded: TimerName[],
  deadline: Deadline,
): () => Promise<{ summary: Versioned<Summary>; arrivedDue: number }> {
  let seen = before.arrivals;
  let arrivedDue = Infinity;
  return async () => {
    for (;;) {
      const summary = await timers.summary(deadline);
      const { arrivals, moves, recent = [] } = summary.value;
      const dues = recent.filter(([arrival]) => arrival >= seen).map(([, due]) => due);
      const complete = dues.length === arrivals - seen;
      seen = arrivals;
      arrivedDue = Math.min(arrivedDue, ...dues);
      if (complete || moves !== before.moves) return { summary, arrivedDue };
      const names = await timers.first(loaded.length + 1, deadline);
      const other = names.find(({ path }) => !loaded.some((timer) => timer.path === path));
      arrivedDue = Math.min(arrivedDue, other?.due ?? Infinity);
    }
  };
}

function finite(time: number): number | null {
  return time === Infinity ? null : time;
}
