import type { Wait } from '../../wait.ts';
import { untilWon } from '../../znodes.ts';
import type { Op } from '../../zookeeper/index.ts';
import { newId } from '../layout.ts';
import type { Log } from '../log/log.ts';
import { LogPlacement, publish } from '../log/placement.ts';
import { countThatFit, encodeSegment, portable } from '../log/segment.ts';
import { load, remainder, spentObjects } from './load.ts';
import { compareDue, without } from './timers.ts';

const TIMERS_PER_MOVE = 100;

/**
 * Moves every message that is due now into the log, in the order of due time and then arrival. It does not stay for
 * those that come due meanwhile, since a steady stream of them would never let it go.
 */
export async function moveDue(log: Log, signal?: AbortSignal): Promise<void> {
  const now = await log.queue.now(log.queue.wait(signal));
  for (let more = true; more; ) {
    const wait = log.queue.wait(signal);
    more = await untilWon('move delayed messages', wait, () => moveSome(log, now, wait));
  }
}

/** Gives whether more may be due, or nothing if another writer came first. */
async function moveSome(log: Log, now: number, wait: Wait): Promise<boolean | undefined> {
  const { queue, timers } = log;
  const before = await timers.summary(wait);
  if (before.value.nextDue === null || before.value.nextDue > now) return false;

  const names = await timers.first(TIMERS_PER_MOVE + 1, wait, now);
  const loaded = await load(log, names.filter(({ due }) => due <= now).slice(0, TIMERS_PER_MOVE), wait);
  if (!loaded) return undefined;
  const unread = names[loaded.length];
  if (loaded.length === 0) {
    const commit = await queue.commit(timers.changeSummary(before, { nextDue: unread?.due ?? null }), wait);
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
      wait,
    );
    // Read last, so that a steady stream of new timers cannot starve the move.
    const latest = await timers.summary(wait);
    const summary = latest.value.moves === before.value.moves ? latest : before;
    const changes = without(summary.value, emptied.length, moving.size);
    // A timer that came meanwhile may be the next one, so then the old bound stays and the next round mends it.
    if (summary.version === before.version && nextDue !== Infinity) changes.nextDue = nextDue;
    return [
      ...timers.changeSummary(summary, changes),
      ...touched.map(({ timer }): Op => ({ op: 'delete', path: timer.path })),
      ...renewed,
      ...spent.map((id) => queue.objects.disown(id)),
    ];
  };
  const messages = [...moving].map(({ message }) => portable(message, { due: undefined }));
  const placement = new LogPlacement(log, encodeSegment(newId(), messages));
  const won = await untilWon('move delayed messages', wait, async () => {
    if ((await publish(placement, ops, wait)) === 'committed') return true;
    return (await timers.summary(wait)).value.moves === before.value.moves ? undefined : false;
  });
  if (!won) return undefined;
  await queue.objects.tidy(spent, wait.signal);
  return true;
}
