import middy from '@middy/core';
import { sleep } from '../core/deadline.ts';
import { eachQueue } from '../library/each-queue.ts';
import type { Line } from '../library/line.ts';
import type { Runtime } from '../library/runtime.ts';
import { listFeeds } from '../push/feeds.ts';
import { signingKeys } from '../push/signature.ts';
import { Slots } from '../push/slots.ts';
import { deliverToTargets } from '../push/targets.ts';
import { deadlineOf } from '../push/timing.ts';
import { LeaderLock } from './leader-lock.ts';
import { answerWake, wakeIfIdle } from './wake.ts';

/** The schedule fires once a minute. What comes due later than this is left to a later run. */
const HORIZON_MS = 65_000;
/** A pause in the traffic that is cheaper to wait out than to end on and be woken from. */
const LINGER_MS = 3000;
const TICK_MS = 250;

/**
 * The drain function. The schedule and a wake mean the same, so the event is not read. With nothing due, or with
 * another run on duty, it returns after a few reads.
 */
export function drainHandler(runtime: Runtime, lingerMs = LINGER_MS): middy.MiddyfiedHandler<unknown, void> {
  return middy<unknown, void>({ timeoutEarlyInMillis: 0 }).handler(async (_event, context) => {
    const deadline = deadlineOf(context, Date.now());
    const { line, stores } = await runtime.connection();
    const duty = new LeaderLock(stores);
    await answerWake(stores);
    // Producers send no wake while a run is on duty, so each time on duty is followed by another look.
    while (!(await duty.holder()) && (await hasWork(line))) {
      // Without a usable secret this fails the run, which sets off its alarm.
      signingKeys(runtime.env);
      if (!(await duty.take())) return;
      if ((await beOnLeaderLock(runtime, line, duty, deadline, lingerMs)) === 'idle') continue;
      // Its last deliveries may have failed after its successor looked and found nothing to do.
      return wakeIfIdle(runtime);
    }
  });
}

/** Delivers until the work runs out, a successor has taken over, or the time is up. An outage fails the run. */
async function beOnLeaderLock(
  runtime: Runtime,
  line: Line,
  duty: LeaderLock,
  deadline: number,
  lingerMs: number,
): Promise<'idle' | 'over'> {
  const stop = new AbortController();
  const slots = new Slots();
  let timeShort = false;
  let lookedAt = performance.now();
  const onTimeShort = (): void => {
    timeShort = true;
  };
  const delivering = deliverToTargets(runtime, { signal: stop.signal, deadline, slots, onTimeShort });

  try {
    while (Date.now() + TICK_MS < deadline) {
      await sleep(TICK_MS);
      if (timeShort) {
        // The workers carry on until the successor is there, which leaves no gap.
        const holder = await duty.holder();
        if (holder === 'another run') return 'over';
        if (holder === 'this run') await duty.release().then(() => wakeIfIdle(runtime));
      } else if (!(await duty.take())) {
        // The duty went with a session that expired, and another run has taken it.
        return 'over';
      }
      if (Math.min(slots.idleMs, performance.now() - lookedAt) < lingerMs) continue;
      if (!(await hasWork(line)) && slots.idleMs >= lingerMs) return timeShort ? 'over' : 'idle';
      lookedAt = performance.now();
    }
    return 'over';
  } finally {
    stop.abort();
    await duty.release().finally(() => delivering);
  }
}

async function hasWork(line: Line): Promise<boolean> {
  const names = (await listFeeds(line)).map(({ queue }) => queue);
  for await (const dueMs of eachQueue(line, names, (queue) => queue.nextDueMs())) {
    if (dueMs !== undefined && dueMs <= HORIZON_MS) return true;
  }
  return false;
}
