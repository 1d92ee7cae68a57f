import * as z from 'zod';
import type { Context } from './context.ts';
import { sweepCoordination } from './coordination/sweep.ts';
import type { CoordinationSweep } from './coordination/types.ts';
import { messageOf } from './errors.ts';
import { drainOptionsSchema } from './queue/options.ts';
import { sweepQueues } from './queue/sweeper/sweep.ts';
import type { SweepResult as QueueSweep } from './queue/types.ts';
import { SWEEP_EVERY_MS } from './queue/worker/roster.ts';
import { within } from './wait.ts';
import { replace } from './znodes.ts';

/** Its `mtime` says when a worker last began a sweep. */
const SWEPT = '/swept';

export const sweepOptionsSchema = z.lazy(() => drainOptionsSchema.unwrap().pick({ deadline: true, signal: true }));
export type SweepOptions = z.input<typeof sweepOptionsSchema>;
export type SweepResult = QueueSweep & CoordinationSweep;

export const NOTHING_SWEPT: Readonly<SweepResult> = {
  foldedBuckets: 0,
  deletedBuckets: 0,
  deletedObjects: 0,
  expiredKeys: 0,
  firedFanIns: 0,
  removedFanIns: 0,
  removedBarriers: 0,
  removedLocks: 0,
};

/** One pass. If its time runs out or it is aborted, it gives what it got done, and the next pass does the rest. */
export async function sweep(context: Context, { deadline, signal: aborted }: SweepOptions): Promise<SweepResult> {
  const timeLeftMs = Math.min(Math.max(0, Math.floor(Number(deadline ?? Infinity) - Date.now())), 2 ** 31 - 1);
  const controller = new AbortController();
  const { signal } = controller;
  const stop = (): void => controller.abort();
  const timer = setTimeout(stop, timeLeftMs);
  if (aborted?.aborted) stop();
  aborted?.addEventListener('abort', stop);

  const result = { ...NOTHING_SWEPT };
  const duties = await Promise.allSettled([
    context.receipts.expire(within(context.timeoutMs, signal)),
    sweepQueues(context, result, signal),
    context.zookeeper
      .clock(within(context.timeoutMs, signal))
      .then((clock) => sweepCoordination(context, result, clock.earliest(), signal)),
  ]);
  clearTimeout(timer);
  aborted?.removeEventListener('abort', stop);
  const failure = duties.find((duty) => duty.status === 'rejected');
  if (failure && !signal.aborted) throw failure.reason;
  return result;
}

/** Of all the workers under a root, the first to find a sweep due makes it. Never throws. */
export async function sweepIfDue(context: Context, signal: AbortSignal): Promise<void> {
  const { zookeeper, logger, timeoutMs } = context;
  const wait = within(timeoutMs, signal);
  try {
    const last = await zookeeper.stat(SWEPT, wait);
    if (!last) return void (await zookeeper.commit([{ op: 'create', path: SWEPT }], wait));
    if ((await zookeeper.clock(wait)).latest() < last.mtime + SWEEP_EVERY_MS) return;
    const turn = await zookeeper.commit(replace(SWEPT, last.version, Buffer.alloc(0)), wait);
    if (turn.outcome === 'committed') await sweep(context, { signal });
  } catch (error) {
    if (!signal.aborted) logger.warn({ error: messageOf(error) }, 'A sweep was cut short');
  }
}
