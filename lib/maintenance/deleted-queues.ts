import { within } from '../core/deadline.ts';
import { HOUR_MS, MINUTE_MS } from '../core/limits.ts';
import { queuePaths, queuePrefix } from '../storage/layout.ts';
import { LATE_WRITE_MS, SLOW_WRITE_MS } from '../storage/objects.ts';
import type { QueueRecord } from '../storage/queue-metadata.ts';
import type { Stores } from '../storage/stores.ts';

const REMOVAL_MS = 10 * MINUTE_MS;
/** Long enough for any write that began before the deletion to have landed. */
const TOMBSTONE_MS = SLOW_WRITE_MS + HOUR_MS;

/** Finishes a deletion that was cut short, and takes what was written too late. Gives the number of objects. */
export async function sweepTombstone(stores: Stores, record: QueueRecord, signal?: AbortSignal): Promise<number> {
  const { zookeeper, timeoutMs } = stores;
  const path = queuePaths(record.id).record;
  const deadline = within(timeoutMs, signal);
  const age = (await zookeeper.clock(deadline)).earliest() - (record.deletedAt ?? Infinity);
  const unfinished = ((await zookeeper.stat(path, deadline))?.numChildren ?? 0) > 0;
  // In between, only a slow upload can still land, and the last pass takes it.
  if (!unfinished && age > LATE_WRITE_MS && age < TOMBSTONE_MS) return 0;
  const deleted = await clearQueue(stores, record, signal);
  if (age >= TOMBSTONE_MS) await zookeeper.commit([{ op: 'delete', path }], within(timeoutMs, signal));
  return deleted;
}

/** The objects go first, so that a tombstone with no children has none left either. */
export async function clearQueue(
  { zookeeper, s3 }: Stores,
  { id, name }: QueueRecord,
  signal?: AbortSignal,
): Promise<number> {
  const deleted = await s3.deletePrefix(queuePrefix(name, id), { signal });
  const path = queuePaths(id).record;
  const deadline = within(REMOVAL_MS, signal);
  for (const child of (await zookeeper.children(path, deadline)) ?? [])
    await zookeeper.remove(`${path}/${child}`, deadline);
  return deleted;
}
