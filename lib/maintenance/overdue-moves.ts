import { copyBefore } from '../ledger/copying.ts';
import { hasScatteredBacklogs, isWorthCopying, lagOf } from '../ledger/lag.ts';
import { frontierOf } from '../ledger/ledger.ts';
import { reconsiderParked } from '../ledger/reconsider.ts';
import { moveDue } from '../storage/log/timer-moves.ts';
import type { Pass } from './duty.ts';

/**
 * Does what workers do beside their handlers: retires exhausted messages, moves due timers and copies lagging groups. It is
 * needed where a worker died first, where consumers only pull leases, and where there are none.
 */
export async function finishOverdueMoves({ queue, partitions, endings, dueAt, signal }: Pass): Promise<void> {
  await reconsiderParked(
    queue,
    partitions.map(({ partition }) => partition),
    signal,
  );
  for (const { partition, logs } of partitions) {
    const { ledger } = await partition.ledger.read(queue.deadline(signal));
    const now = await queue.now(queue.deadline(signal));
    const exhausted = ledger.backlogs.filter(({ state, retryAt }) => state === 'exhausted' && retryAt <= now);
    await endings.retire(partition, exhausted, { signal });
    for (const log of logs) {
      dueAt(await moveDue(log, { signal }));
      const [reader, frontier] = [partition.reader(log.priority), frontierOf(ledger, log.priority)];
      if (
        !hasScatteredBacklogs(ledger, queue.settings) ||
        ledger.backlogs.length + ledger.parked.groups < 2 ||
        frontier === 0
      )
        continue;
      await reader.index.find(frontier - 1, queue.deadline(signal));
      const lag = lagOf(ledger, reader);
      if (lag && isWorthCopying(lag)) await copyBefore(partition, log.priority, lag.to, { signal });
    }
  }
}
