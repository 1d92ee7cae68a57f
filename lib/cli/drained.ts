import { sleep } from '../core/deadline.ts';
import { hasCode } from '../core/errors.ts';
import type { Stats } from '../core/types.ts';
import type { Queue } from '../library/queue.ts';

const FIRST_LOOK_MS = 25;
const SLOWEST_LOOK_MS = 500;

export interface Drained {
  state: 'empty' | 'blocked' | 'paused';
  stats: Stats;
}

/**
 * Waits until a worker has nothing more to wait for, or the signal is aborted. It only watches: the worker beside it
 * is woken by the queue itself.
 */
export async function untilDrained(
  queue: Queue,
  isBusy: () => boolean,
  signal: AbortSignal,
): Promise<Drained | undefined> {
  for (let pauseMs = FIRST_LOOK_MS; !signal.aborted; pauseMs = Math.min(2 * pauseMs, SLOWEST_LOOK_MS)) {
    if (isBusy()) pauseMs = FIRST_LOOK_MS;
    else {
      const drained = await look(queue).catch((error) => {
        // The worker reports an outage, and outlasts it.
        if (!hasCode(error, 'UNAVAILABLE')) throw error;
      });
      if (drained) return drained;
    }
    await sleep(pauseMs, signal);
  }
  return undefined;
}

async function look(queue: Queue): Promise<Drained | undefined> {
  const stats = await queue.stats();
  const unfinished = stats.waiting + stats.inFlight;
  if (unfinished + stats.delayed === 0) return { state: 'empty', stats };
  if (stats.paused) return { state: 'paused', stats };
  if (stats.inFlight > 0 || (unfinished > 0 && stats.blockedGroups === 0)) return undefined;

  // A long retry may wait among the delayed messages, so whatever is due as soon as a retry could be is waited for.
  const [dueMs = Infinity, { settings }] = await Promise.all([queue.nextDueMs(), queue.info()]);
  if (dueMs <= settings.maxRetryDelayMs) return undefined;
  // Nothing may have seemed due because a worker had just taken it.
  const after = await queue.stats();
  const isStill = (['waiting', 'inFlight', 'delayed', 'blockedGroups'] as const).every(
    (key) => after[key] === stats[key],
  );
  return isStill ? { state: unfinished === 0 ? 'empty' : 'blocked', stats } : undefined;
}
