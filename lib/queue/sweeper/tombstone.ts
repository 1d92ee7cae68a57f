import type { Context } from '../../context.ts';
import { messageOf } from '../../errors.ts';
import { within } from '../../wait.ts';
import type { QueueRecord } from '../catalog.ts';
import { QUEUES, queuePaths, queuePrefix } from '../layout.ts';
import { HOUR_MS, MINUTE_MS } from '../limits.ts';
import { LATE_WRITE_MS, SLOW_WRITE_MS } from '../objects.ts';
import type { StoredQueue } from '../stored-queue.ts';

const REMOVAL_MS = 10 * MINUTE_MS;
/** Long enough for any write that began before the deletion to have landed. */
const TOMBSTONE_MS = SLOW_WRITE_MS + HOUR_MS;

/** Frees the name and stops every use of the queue in one transaction. What it stored is then deleted. */
export async function deleteQueue(queue: StoredQueue): Promise<void> {
  const wait = queue.wait();
  const deletedAt = await queue.now(wait);
  // The target goes, because its headers may be secret.
  const tombstone = (record: QueueRecord): QueueRecord => ({
    ...record,
    settings: { ...record.settings, target: undefined },
    deletedAt,
  });
  await queue.update(tombstone, wait, [{ op: 'delete', path: `${QUEUES}/${queue.name}` }]);
  // The queue is gone whatever happens now, and a second call would not find it.
  await clear(queue.context, queue.record).catch((error: unknown) => {
    queue.context.logger.warn({ queue: queue.name, error: messageOf(error) }, 'A deletion was left to the sweeper');
  });
}

/** Finishes a deletion that was cut short, and takes what was written too late. Gives the number of objects. */
export async function sweepTombstone(context: Context, record: QueueRecord, signal?: AbortSignal): Promise<number> {
  const { zookeeper, timeoutMs } = context;
  const path = queuePaths(record.id).record;
  const wait = within(timeoutMs, signal);
  const age = (await zookeeper.clock(wait)).earliest() - (record.deletedAt ?? Infinity);
  const unfinished = ((await zookeeper.stat(path, wait))?.numChildren ?? 0) > 0;
  // In between, only a slow upload can still land, and the last pass takes it.
  if (!unfinished && age > LATE_WRITE_MS && age < TOMBSTONE_MS) return 0;
  const deleted = await clear(context, record, signal);
  if (age >= TOMBSTONE_MS) await zookeeper.commit([{ op: 'delete', path }], within(timeoutMs, signal));
  return deleted;
}

/** The objects go first, so that a tombstone with no children has none left either. */
async function clear(
  { zookeeper, payloads }: Context,
  { id, name }: QueueRecord,
  signal?: AbortSignal,
): Promise<number> {
  const deleted = await payloads.deletePrefix(queuePrefix(name, id), { signal });
  const path = queuePaths(id).record;
  const wait = within(REMOVAL_MS, signal);
  for (const child of (await zookeeper.children(path, wait)) ?? []) await zookeeper.remove(`${path}/${child}`, wait);
  return deleted;
}
