import { moveDue } from '../storage/timer-moves.ts';
import type { Pass } from './duty.ts';
/** Makes the moves that consumers make as they go, for when they died first or there are none. */
export async function finishOverdueMoves({ queue, partitions, endings, signal }: Pass): Promise<void> {
  for (const { partition, logs } of partitions) {
    const { ledger } = await partition.ledger.read(queue.deadline(signal));
    const now = await queue.now(queue.deadline(signal));
    const exhausted = ledger.backlogs.filter(({ state, retryAt }) => state === 'exhausted' && retryAt <= now);
    await endings.retire(partition, exhausted, signal);
    await endings.defer(partition, endings.deferrable(ledger, now), signal);
    for (const log of logs) {
      await moveDue(log, signal);
      await log.timers.prune(queue.deadline(signal));
    }
  }
}
