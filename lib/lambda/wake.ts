import { within } from '../core/deadline.ts';
import { messageOf } from '../core/errors.ts';
import type { Queue } from '../library/queue.ts';
import type { Runtime } from '../library/runtime.ts';
import type { Stores } from '../storage/stores.ts';
import { createIfMissing } from '../zookeeper/records.ts';
import { DRAIN_PATH, DUTY_PATH } from './leader-lock.ts';
import { inLambda } from './runtime.ts';

/**
 * S3 invokes the drain function when this object is written: S3 is the one service that a function in a VPC reaches
 * for free. A queue may be called "wake", so the notification also asks for the suffix.
 */
export const WAKE_KEY = 'wake/drain.wake';
/** Exists from the sending of a wake until a drain starts, so that a burst sends one. */
const PENDING_PATH = `${DRAIN_PATH}/wake`;
/** After this long a wake is taken for lost. */
const PENDING_MS = 15_000;
const WAKE_TIMEOUT_MS = 2000;

/**
 * Starts the drain function, unless one is on duty or on its way. Call it after giving a queue something to deliver.
 * It does nothing outside Lambda, and never throws: the schedule makes up for a wake that fails.
 */
export async function wakeIfIdle(runtime: Runtime, queue?: Queue | string): Promise<void> {
  if (!inLambda(runtime)) return;
  try {
    const { line, stores } = await runtime.connection();

    const deadline = within(WAKE_TIMEOUT_MS);
    const { zookeeper, s3 } = stores;
    const [duty, pending] = await Promise.all([
      zookeeper.get(DUTY_PATH, deadline),
      zookeeper.get(PENDING_PATH, deadline),
    ]);
    if (duty || (pending && Math.abs(Date.now() - pending.stat.mtime) < PENDING_MS)) return;
    if (queue) {
      const { settings, paused } = await (typeof queue === 'string' ? line.queue(queue) : queue).info();
      if (!settings.target || paused) return;
    }

    if (!pending) await createIfMissing(zookeeper, DRAIN_PATH, deadline);
    const claim = await zookeeper.commit(
      [
        pending
          ? { op: 'set', path: PENDING_PATH, version: pending.stat.version }
          : { op: 'create', path: PENDING_PATH },
      ],
      deadline,
    );
    if (claim.outcome === 'refused') return;
    await s3.put(WAKE_KEY, new Uint8Array(), deadline);
  } catch (error) {
    runtime.logger.warn({ error: messageOf(error) }, 'Could not wake the drain function');
  }
}

/** A drain calls this before it looks for work, so it sees all that was enqueued by those who relied on its wake. */
export async function answerWake({ zookeeper, timeoutMs }: Stores): Promise<void> {
  const deadline = within(timeoutMs);
  for (;;) {
    if ((await zookeeper.commit([{ op: 'delete', path: PENDING_PATH }], deadline)).outcome !== 'unknown') return;
  }
}
