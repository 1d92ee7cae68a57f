import { purge as purgeLedger } from '../ledger/intervene.ts';
import type { Partition } from '../ledger/partition.ts';
import { recordEvent } from '../storage/history.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { purgeTimers } from '../storage/timer-moves.ts';

/** Removes what is waiting, blocked or delayed, and gives how many. Running messages and dead letters stay. */
export async function purge(queue: QueueMetadata, partitions: Partition[]): Promise<number> {
  let purged = 0;
  for (const partition of partitions) {
    // The timers go first, so that a message that falls due meanwhile is caught in the log.
    for (const log of await partition.logs(queue.deadline())) purged += await purgeTimers(log);
    const ends = await partition.ends(queue.deadline());
    purged += await partition.ledger.change(queue.deadline(), (change) => purgeLedger(change, ends));
  }
  await recordEvent(queue, 'purge', `${purged} messages`);
  return purged;
}
