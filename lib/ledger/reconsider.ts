import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { groupOf } from './ledger.ts';
import { PARKING, park } from './parking.ts';
import type { Partition } from './partition.ts';

/**
 * A parked group is not looked at before its `heldUntil`, so that has to be brought forward when its limits change, even if
 * it is not parked yet. The change marks the queue's record and this clears the mark, so a sweep finishes what a caller
 * that died has left. With a group's key, the mark is known to be about that group alone.
 */
export async function reconsiderParked(
  queue: QueueMetadata,
  partitions: Partition[],
  signal?: AbortSignal,
  key?: string,
): Promise<void> {
  const { reconsidering } = queue.record;
  if (reconsidering === undefined) return;
  for (const { ledger: store } of partitions) {
    const { ledger } = await store.read(queue.deadline(signal));
    const isOneRow = key !== undefined && queue.settings.ordering === 'group';
    // A blocked group is not counted as held, though what it has at a lower priority may be.
    const { backlogs } =
      ledger.parked.held + ledger.parked.blocked === 0
        ? ledger
        : await store.readWith(isOneRow ? [key] : 'all', queue.deadline(signal));
    const held = backlogs.filter((backlog) => backlog.heldUntil > 0 && (key === undefined || groupOf(backlog) === key));
    const groups = [...new Set(held.map(({ group }) => group))];
    while (groups.length > 0) {
      const some = new Set(groups.splice(0, PARKING.backlogsPerChange));
      const deadline = queue.deadline(signal);
      await store.change(deadline, async (change) => {
        await store.recall(change, [...some], deadline);
        const now = await queue.now(deadline);
        const late = change.ledger.backlogs.filter(({ group, heldUntil }) => some.has(group) && heldUntil > now);
        for (const backlog of late) backlog.heldUntil = now;
        change.changed ||= late.length > 0;
        if (change.changed) park(change, queue.settings, now, true);
      });
    }
  }
  await queue.update(
    (record) => (record.reconsidering === reconsidering ? { ...record, reconsidering: undefined } : record),
    queue.deadline(signal),
  );
}
