import { unlessAborted } from '../../core/abort.ts';
import { type Deadline, sleep, timeLeft, within } from '../../core/deadline.ts';
import { messageOf } from '../../core/errors.ts';
import type { TurnSignals } from '../../core/semaphore.ts';
import { retryOnConflict } from '../../zookeeper/records.ts';
import { newId } from '../layout.ts';
import { encodeSegment } from '../messages/segment.ts';
import type { TableSnapshot } from '../tables/table-snapshot.ts';
import type { Log } from './log.ts';
import { BucketWriter, publish } from './segment-writer.ts';
import { bytesDue, type Summary } from './timers.ts';

/** A writer starts no further move after this long, so that a large backlog of timers does not hold up its caller. */
const CATCH_UP_MS = 1000;
/** Smaller moves take turns only with each other, so a queue with few timers never waits for those with a backlog. */
const SMALL_MOVE_BYTES = 512 * 1024;

/**
 * Moves every message that is due now into the log, in the order of due time and then arrival. It does not stay for
 * those that come due meanwhile, since a steady stream of them would never let it go. It gives when the next is due.
 */
export async function moveDue(
  log: Log,
  { signal, patience = signal }: TurnSignals = {},
  dueBy = Infinity,
): Promise<number> {
  const { queue, timers } = log;
  const now = Math.min(await queue.now(queue.deadline(signal)), dueBy);
  for (;;) {
    const snapshot = await timers.table.snapshot(queue.deadline(signal));
    const { nextDue } = timers.summaryOf(snapshot);
    if (nextDue > now) return nextDue;
    // A move that has its turn goes on without its caller. Else callers with little time could use up every turn, and move nothing.
    await unlessAborted(
      signal,
      moveInTurn(log, snapshot, now, patience, () => queue.deadline()),
    );
  }
}

/**
 * Moves the messages that are due by `time`, for a writer that has a segment of its own to store by the deadline. It
 * gives a summary that shows none left, or nothing if there are too many or the move fails.
 */
export async function catchUp(log: Log, time: number, deadline: Deadline): Promise<Summary | undefined> {
  const { queue, timers } = log;
  const half = within(timeLeft(deadline) / 2, deadline.signal);
  let patience: AbortSignal | undefined;
  try {
    for (;;) {
      const snapshot = await timers.table.snapshot(half);
      const summary = timers.summaryOf(snapshot);
      if (summary.nextDue > time) return summary;
      patience ??= AbortSignal.timeout(Math.ceil(Math.min(CATCH_UP_MS, Math.max(0, timeLeft(half)))));
      // `time` may be a little ahead of ZooKeeper's clock, and no message may move early.
      const aheadMs = time - queue.clock.earliest();
      if (aheadMs > 0) await sleep(aheadMs, patience);
      patience.throwIfAborted();
      await moveInTurn(log, snapshot, time, patience, () => half);
    }
  } catch (error) {
    queue.stores.logger.debug({ queue: queue.name, error: messageOf(error) }, 'Due messages were left to a consumer');
    return undefined;
  }
}

/** Waits for the log's turn until `patience` ends. The move's deadline is taken only then. */
function moveInTurn(
  log: Log,
  seen: TableSnapshot,
  now: number,
  patience: AbortSignal | undefined,
  deadline: () => Deadline,
): Promise<void> {
  const { stores, name } = log.queue;
  const weight = bytesDue(seen, now);
  const turns = weight > SMALL_MOVE_BYTES ? stores.turns.largeMoves : stores.turns.smallMoves;
  return turns.run(name, () => moveSome(log, now, deadline()), { weight, patience });
}

/** Moves one segment's worth, unless another mover comes first. */
async function moveSome(log: Log, now: number, deadline: Deadline): Promise<void> {
  const { queue, timers } = log;
  // A fresh read shows every message that was stored before `now`, and a later one may follow those that are due.
  const taking = await timers.first(await timers.table.snapshot({ ...deadline, fresh: true }), now, deadline);
  const writer = taking.messages.length > 0 && new BucketWriter(log, encodeSegment(newId(), taking.messages));
  if (writer) await writer.upload(deadline);
  await retryOnConflict('move delayed messages', deadline, async () => {
    const ops = await taking.ops(deadline);
    if (!ops) return false;
    if (writer) return (await publish(writer, ops, deadline)) === 'committed' || undefined;
    return (await queue.commit(ops, deadline)).outcome === 'committed' || undefined;
  });
}
