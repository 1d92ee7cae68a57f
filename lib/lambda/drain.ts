import middy from '@middy/core';
import { type IdleQueue, idleQueues, whileIdle } from '../admin/idle-queues.ts';
import { queueNames } from '../admin/queues.ts';
import { sleep } from '../core/deadline.ts';
import { runAllSchedules } from '../library/all-schedules.ts';
import type { Connection } from '../library/connect.ts';
import { eachQueue } from '../library/each-queue.ts';
import type { Queue } from '../library/queue.ts';
import type { Runtime } from '../library/runtime.ts';
import { untilNextOccurrence } from '../producer/schedules/timetable.ts';
import { deliveryProxy } from '../push/connections.ts';
import { signingKeys } from '../push/headers.ts';
import { deliveryLimiter } from '../push/limiter.ts';
import { deliverToTargets, divideRun, subscriptionsOf } from '../push/targets.ts';
import { deadlineOf } from './runtime.ts';
import { clearPendingWake, LeaderLock, wakeIfIdle } from './wake.ts';

/** EventBridge starts the function once a minute. What comes due later than this is left to a later run. */
const HORIZON_MS = 65_000;
/** A run waits out a pause in the traffic of up to this long, which is cheaper than ending and being woken. */
const LINGER_MS = 3000;
const TICK_MS = 250;

/**
 * The drain function, which delivers to targets and runs every queue's schedules. EventBridge's event and a wake mean the
 * same, so the event is not read. With nothing due, or with another run leading, it returns after a few reads.
 */
export function deliveryHandler(runtime: Runtime, lingerMs = LINGER_MS): middy.MiddyfiedHandler<unknown, void> {
  return middy<unknown, void>({ timeoutEarlyInMillis: 0 }).handler(async (_event, context) => {
    const deadline = deadlineOf(context, Date.now());
    const connection = await runtime.connection();
    const { stores } = connection;
    const lock = new LeaderLock(stores);
    await clearPendingWake(stores);
    // Producers send no wake while a run leads, so a run looks for work again after it has given up the lock.
    while (!(await lock.holder())) {
      const idle = await idleQueues(stores);
      if (!(await hasWork(connection, idle))) return;
      // An unusable secret or proxy fails the run, which sets off its alarm.
      signingKeys(runtime.env);
      deliveryProxy(runtime.env);
      if (!(await lock.take())) return;
      if ((await lead(runtime, connection, lock, idle, deadline, lingerMs)) === 'idle') continue;
      // This run's last deliveries may have failed after its successor looked and found nothing to do.
      return wakeIfIdle(runtime);
    }
  });
}

/** Delivers until the work runs out, a successor has taken over, or the time is up. An outage fails the run. */
async function lead(
  runtime: Runtime,
  connection: Connection,
  lock: LeaderLock,
  idle: ReadonlyMap<string, IdleQueue>,
  deadline: number,
  lingerMs: number,
): Promise<'idle' | 'over'> {
  const stop = new AbortController();
  const limiter = deliveryLimiter();
  let timeShort = false;
  let lookedAt = performance.now();
  const onTimeShort = (): void => {
    timeShort = true;
  };
  // A worker costs dozens of requests and watches, so an idle queue gets one only when it is written or comes due.
  const untilNeeded = async (name: string, signal: AbortSignal): Promise<void> => {
    const queue = idle.get(name);
    if (queue) await whileIdle(connection.stores, queue, HORIZON_MS, signal);
  };
  const { signal } = stop;
  const onQueues = runAllSchedules(connection.queues, signal);
  const delivering = deliverToTargets(runtime, { signal, deadline, limiter, onTimeShort, untilNeeded, onQueues });
  // Schedules need a successor in time too, even if there is no target.
  const handOverAt = deadline - divideRun(deadline - Date.now(), 0).handoverMs;

  try {
    while (Date.now() + TICK_MS < deadline) {
      await sleep(TICK_MS);
      timeShort ||= Date.now() >= handOverAt;
      if (timeShort) {
        // The workers carry on until the successor is there, which leaves no gap.
        const holder = await lock.holder();
        if (holder === 'another run') return 'over';
        if (holder === 'this run') await lock.release().then(() => wakeIfIdle(runtime));
      } else if (!(await lock.take())) {
        // The lock went with a session that expired, and another run has taken it.
        return 'over';
      }
      if (Math.min(limiter.idleMs, performance.now() - lookedAt) < lingerMs) continue;
      const isDone = !(await hasWork(connection, await idleQueues(connection.stores)));
      if (isDone && limiter.idleMs >= lingerMs) return timeShort ? 'over' : 'idle';
      lookedAt = performance.now();
    }
    return 'over';
  } finally {
    stop.abort();
    await lock.release().finally(() => delivering);
  }
}

async function hasWork({ line, stores, queues }: Connection, idle: ReadonlyMap<string, IdleQueue>): Promise<boolean> {
  const [names, clock] = await Promise.all([queueNames(stores), stores.zookeeper.clock()]);
  const active = names.filter((name) => (idle.get(name)?.dueAt ?? 0) <= clock.latest() + HORIZON_MS);
  const dueMsOf = async (queue: Queue): Promise<number | undefined> => {
    const info = await queue.info();
    if (subscriptionsOf([info]).length > 0) return queue.nextDueMs();
    if (!info.scheduled) return undefined;
    return queues.use(queue.name, ({ queue }) => untilNextOccurrence(queue, queue.deadline()));
  };
  for await (const dueMs of eachQueue(line, active, dueMsOf)) {
    if (dueMs !== undefined && dueMs <= HORIZON_MS) return true;
  }
  return false;
}
