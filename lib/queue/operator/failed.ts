import { BucketlineError } from '../../errors.ts';
import { quote } from '../../input.ts';
import { timeLeft } from '../../wait.ts';
import { recordEvent } from '../history.ts';
import { release as releaseLease, retryNow } from '../ledger/intervene.ts';
import { emptyLedger, isBlocked, type Lag, lagName } from '../ledger/ledger.ts';
import type { StoredFailure } from '../ledger/store.ts';
import type { Log } from '../log/log.ts';
import { viewOf } from '../message.ts';
import type { Partition } from '../partition.ts';
import { bury } from '../retire.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { BlockedMessage } from '../types.ts';
import { cursorOf, parseCursor } from './cursor.ts';
import { retryDeferred, skipDeferred } from './deferred.ts';
import { Progress, scan } from './scan.ts';

const PER_READ = 20;

interface PlacedLag {
  log: Log;
  lag: Lag;
}

async function lagsOf(queue: StoredQueue, wanted: (lag: Lag) => boolean): Promise<PlacedLag[]> {
  const lags = queue.partitions.map(async (partition) => {
    const { ledger } = await partition.ledger.read(queue.wait());
    return ledger.lags.filter(wanted).map((lag) => ({ log: partition.log(lag.priority), lag }));
  });
  return (await Promise.all(lags)).flat();
}

export async function* blocked(queue: StoredQueue, after: string | undefined): AsyncIterable<BlockedMessage> {
  const start = parseCursor(after);
  const heads = (await lagsOf(queue, (lag) => isBlocked(lag, queue.settings)))
    .map((head) => ({ ...head, cursor: cursorOf(head.log, head.lag.first) }))
    .filter(({ cursor }) => cursor > start)
    .sort((a, b) => (a.cursor < b.cursor ? -1 : 1));
  while (heads.length > 0) {
    const page = heads.splice(0, PER_READ).map(async ({ log, lag, cursor }) => {
      const [message, failure] = await Promise.all([
        log.reader.readOne(lag.first, queue.wait()),
        failureOf({ log, lag }),
      ]);
      if (!failure) return [];
      const attempts = (message.header.attempts ?? 0) + lag.attempts;
      return {
        ...viewOf(queue, log.priority, message),
        cursor,
        attempts,
        error: failure.error,
        failedAt: new Date(failure.at),
      };
    });
    yield* (await Promise.all(page)).flat();
  }
}

/** Without an id, every message that is blocked or waits for a retry. Gives their number. */
export async function retry(queue: StoredQueue, id: string | undefined): Promise<number> {
  const count = id === undefined ? await retryAll(queue) : await retryOne(queue, id);
  if (count > 0) await recordEvent(queue, 'retry', id ?? `${count} messages`);
  return count;
}

export async function skip(queue: StoredQueue, id: string): Promise<void> {
  for (const wait = queue.wait(); timeLeft(wait) > 0; ) {
    const head = await failedHead(queue, id);
    if (!head && !(await skipDeferred(queue, id))) throw notFailing(queue, id);
    if (!head || (await bury(head.log.partition, head.lag))) return recordEvent(queue, 'skip', id);
  }
  throw new BucketlineError('CONFLICT', `Message ${quote(id)} keeps being retried. Pause the queue, then skip it.`);
}

/** Takes a message's lease from its consumer, with those of the rest of its batch. */
export async function release(queue: StoredQueue, id: string): Promise<void> {
  for (const { log, lag } of await lagsOf(queue, (lag) => lag.lease !== undefined)) {
    if (!(await holds({ log, lag }, id))) continue;
    const released = await log.partition.ledger.change(queue.wait(), (change) => {
      const held = change.ledger.lags.filter(({ lease }) => lease?.token === lag.lease?.token);
      for (const each of held) releaseLease(change, each);
      return held.length > 0;
    });
    if (!released) break;
    await queue.nudge(queue.wait());
    return recordEvent(queue, 'release', id);
  }
  throw new BucketlineError(
    'NOT_FOUND',
    `Queue ${quote(queue.name)} has no message ${quote(id)} in flight. "bucketline why ${queue.name}" shows what is.`,
  );
}

async function retryAll(queue: StoredQueue): Promise<number> {
  const counts = await Promise.all(queue.partitions.map((partition) => retryLags(partition, () => true)));
  // The timers come second, so that a retry that is deferred meanwhile is caught there.
  return counts.reduce((sum, count) => sum + count, await retryDeferred(queue, undefined));
}

/** Gives 0 for a message that is ready for its next attempt already. */
async function retryOne(queue: StoredQueue, id: string): Promise<number> {
  const head = await failedHead(queue, id);
  if (head) {
    return retryLags(head.log.partition, (lag) => lagName(lag) === lagName(head.lag) && lag.first === head.lag.first);
  }
  if ((await retryDeferred(queue, id)) === 0) throw notFailing(queue, id);
  return 1;
}

function retryLags({ queue, ledger }: Partition, wanted: (lag: Lag) => boolean): Promise<number> {
  return ledger.change(queue.wait(), async (change) => {
    const now = await queue.now(queue.wait());
    return change.ledger.lags.filter((lag) => wanted(lag) && retryNow(change, lag, now)).length;
  });
}

function notFailing({ name }: StoredQueue, id: string): BucketlineError {
  return new BucketlineError(
    'NOT_FOUND',
    `Queue ${quote(name)} has no blocked or failing message ${quote(id)}. "bucketline why ${name}" shows those it has.`,
  );
}

function failureOf({ log, lag }: PlacedLag): Promise<StoredFailure | undefined> {
  return log.partition.ledger.failure(lag, log.queue.wait());
}

async function failedHead(queue: StoredQueue, id: string): Promise<PlacedLag | undefined> {
  const heads = await lagsOf(queue, (lag) => lag.failed || lag.attempts > 0);
  const ids = (await Promise.all(heads.map(failureOf))).map((failure) => failure?.id);
  let head = heads[ids.indexOf(id)];
  // A failure that another consumer recorded, such as a takeover, does not name its message.
  for (const unnamed of head ? [] : heads.filter((_, index) => ids[index] === undefined)) {
    if ((await unnamed.log.reader.readOne(unnamed.lag.first, queue.wait())).header.id === id) head = unnamed;
    if (head) break;
  }
  if (head?.lag.lease) {
    throw new BucketlineError('CONFLICT', `Message ${quote(id)} is running now. Wait for it, or release it first.`);
  }
  return head;
}

async function holds({ log, lag }: PlacedLag, id: string): Promise<boolean> {
  for await (const segment of scan(log, lag.first, (lag.lease?.last ?? lag.first) + 1)) {
    const found = segment.find(({ message }) => message.header.id === id);
    if (found) return new Progress(log, { ...emptyLedger(), lags: [lag] }).lagOf(found) === lag;
  }
  return false;
}
