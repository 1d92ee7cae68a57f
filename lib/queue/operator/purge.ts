import { recordEvent } from '../history.ts';
import { purge as purgeLedger } from '../ledger/intervene.ts';
import type { StoredQueue } from '../stored-queue.ts';
import { purgeTimers } from '../timers/purge.ts';

/** Removes what is waiting, blocked or delayed, and gives how many. Running messages and dead letters stay. */
export async function purge(queue: StoredQueue): Promise<number> {
  let purged = 0;
  for (const partition of queue.partitions) {
    // The timers go first, so that a message that falls due meanwhile is caught in the log.
    for (const log of await partition.logs(queue.wait())) purged += await purgeTimers(log);
    const ends = await partition.ends(queue.wait());
    purged += await partition.ledger.change(queue.wait(), (change) => purgeLedger(change, ends));
  }
  await recordEvent(queue, 'purge', `${purged} messages`);
  return purged;
}
