import type { ConsumedQueue } from '../consumer/consumer.ts';
import { timeLeft } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { BlockedMessage } from '../core/types.ts';
import { retryNow } from '../ledger/intervene.ts';
import { backlogName, emptyLedger, type GroupBacklog, isBlocked } from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import { endUncharged } from '../ledger/settle.ts';
import type { StoredFailure } from '../ledger/store.ts';
import { recordEvent } from '../storage/history.ts';
import type { LogReader } from '../storage/log-reader.ts';
import { viewOf } from '../storage/message-view.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { retryDeferred, skipDeferred } from './deferred-retries.ts';
import { cursorOf, parseCursor } from './peek.ts';
import { LogProgress, scan } from './scan.ts';
import { inSteps, type Tally } from './steps.ts';

const PER_READ = 20;

interface PlacedBacklog {
  partition: Partition;
  reader: LogReader;
  backlog: GroupBacklog;
}

async function backlogsOf(
  partitions: Partition[],
  wanted: (backlog: GroupBacklog) => boolean,
): Promise<PlacedBacklog[]> {
  const backlogs = partitions.map(async (partition) => {
    const { ledger } = await partition.ledger.read(partition.queue.deadline());
    return ledger.backlogs
      .filter(wanted)
      .map((backlog) => ({ partition, reader: partition.reader(backlog.priority), backlog }));
  });
  return (await Promise.all(backlogs)).flat();
}

export async function* blocked(
  queue: QueueMetadata,
  partitions: Partition[],
  after: string | undefined,
): AsyncIterable<BlockedMessage> {
  const start = parseCursor(after);
  const heads = (await backlogsOf(partitions, (backlog) => isBlocked(backlog, queue.settings)))
    .map((head) => ({ ...head, cursor: cursorOf(head.reader.log, head.backlog.first) }))
    .filter(({ cursor }) => cursor > start)
    .sort((a, b) => (a.cursor < b.cursor ? -1 : 1));
  while (heads.length > 0) {
    const page = heads.splice(0, PER_READ).map(async ({ partition, reader, backlog, cursor }) => {
      const [message, failure] = await Promise.all([
        reader.readOne(backlog.first, queue.deadline()),
        partition.ledger.failure(backlog, queue.deadline()),
      ]);
      if (!failure) return [];
      const attempts = (message.header.attempts ?? 0) + backlog.attempts;
      return {
        ...viewOf(queue, backlog.priority, message),
        cursor,
        attempts,
        error: failure.error,
        stack: failure.stack,
        failedAt: queue.clock.dateOf(failure.at),
      };
    });
    yield* (await Promise.all(page)).flat();
  }
}

/** Makes a message that is blocked or waits for a retry ready now, or without an id all of them. Gives their number. */
export async function retry(queue: QueueMetadata, partitions: Partition[], id: string | undefined): Promise<number> {
  const count = await inSteps('retry', (tally) =>
    id === undefined ? retryAll(queue, partitions, tally) : retryOne(queue, partitions, id, tally),
  );
  if (count > 0) await recordEvent(queue, 'retry', id ?? `${count} messages`);
  return count;
}

export async function skip(consumed: ConsumedQueue, id: string): Promise<void> {
  const { queue, partitions, endings } = consumed;
  for (const deadline = queue.deadline(); timeLeft(deadline) > 0; ) {
    const head = await failedHead(queue, partitions, id);
    if (!head && !(await skipDeferred(consumed, id))) throw notFailing(queue, id);
    if (!head || (await endings.deadLetter(head.partition, head.backlog))) return recordEvent(queue, 'skip', id);
  }
  throw new BucketlineError('CONFLICT', `Message ${quote(id)} keeps being retried. Pause the queue, then skip it.`);
}

/** Takes a message's lease from its consumer, with those of the rest of its batch. */
export async function release(queue: QueueMetadata, partitions: Partition[], id: string): Promise<void> {
  for (const { partition, reader, backlog } of await backlogsOf(partitions, (backlog) => backlog.lease !== undefined)) {
    if (!(await holds(reader, backlog, id))) continue;
    const released = await partition.ledger.change(queue.deadline(), (change) => {
      const held = change.ledger.backlogs.filter(({ lease }) => lease?.token === backlog.lease?.token);
      for (const each of held) endUncharged(change, each);
      return held.length > 0;
    });
    if (!released) break;
    await queue.notifyWorkers(queue.deadline());
    return recordEvent(queue, 'release', id);
  }
  throw new BucketlineError(
    'NOT_FOUND',
    `Queue ${quote(queue.name)} has no message ${quote(id)} in flight. "bucketline why ${queue.name}" shows what is.`,
  );
}

async function retryAll(queue: QueueMetadata, partitions: Partition[], tally: Tally): Promise<void> {
  const heads = await backlogsOf(partitions, (backlog) => backlog.failed && !backlog.lease);
  const retryHeads = async (): Promise<void> => {
    const results = await Promise.allSettled(partitions.map((partition) => retryBacklogs(partition, heads, tally)));
    for (const result of results) if (result.status === 'rejected') throw result.reason;
  };
  // One suspension serves all the partitions, which would otherwise compete to write their own.
  if (heads.length > 0) await queue.whileSuspended('consumers', retryHeads);
  // The timers come second, so that a retry that is deferred meanwhile is caught there.
  await retryDeferred(queue, partitions, undefined, tally);
}

/** Counts nothing for a message that is ready for its next attempt already. */
async function retryOne(queue: QueueMetadata, partitions: Partition[], id: string, tally: Tally): Promise<void> {
  const head = await failedHead(queue, partitions, id);
  if (head) return retryBacklogs(head.partition, [head], tally);
  await retryDeferred(queue, partitions, id, tally);
  if (tally.count === 0) throw notFailing(queue, id);
}

/** Retries those of the heads that are in one partition and still head their backlogs. */
async function retryBacklogs(partition: Partition, heads: PlacedBacklog[], tally: Tally): Promise<void> {
  const { queue, ledger } = partition;
  const placeOf = (backlog: GroupBacklog): string => `${backlogName(backlog)}@${backlog.first}`;
  const earlierAttempts = new Map<string, number>();
  for (const { reader, backlog } of heads.filter((head) => head.partition === partition)) {
    // Only a message that has come back from the timers has used attempts that its backlog does not show.
    const mayBeBack = queue.settings.ordering === 'none' && backlog.state !== 'ready';
    const isBack = mayBeBack && (await reader.index.find(backlog.first, queue.deadline())).entry?.again !== false;
    const message = isBack ? await reader.readOne(backlog.first, queue.deadline()) : undefined;
    earlierAttempts.set(placeOf(backlog), message?.header.attempts ?? 0);
  }
  if (earlierAttempts.size === 0) return;
  const count = await ledger.change(queue.deadline(), async (change) => {
    const now = await queue.now(queue.deadline());
    return change.ledger.backlogs.filter((backlog) => {
      const earlier = earlierAttempts.get(placeOf(backlog));
      return earlier !== undefined && retryNow(change, backlog, now, earlier);
    }).length;
  });
  tally.count += count;
}

function notFailing({ name }: QueueMetadata, id: string): BucketlineError {
  return new BucketlineError(
    'NOT_FOUND',
    `Queue ${quote(name)} has no blocked or failing message ${quote(id)}. "bucketline why ${name}" shows those it has.`,
  );
}

function failureOf({ partition, backlog }: PlacedBacklog): Promise<StoredFailure | undefined> {
  return partition.ledger.failure(backlog, partition.queue.deadline());
}

async function failedHead(
  queue: QueueMetadata,
  partitions: Partition[],
  id: string,
): Promise<PlacedBacklog | undefined> {
  const heads = await backlogsOf(partitions, (backlog) => backlog.failed || backlog.attempts > 0);
  const ids = (await Promise.all(heads.map(failureOf))).map((failure) => failure?.id);
  let head = heads[ids.indexOf(id)];
  // A failure that another consumer recorded, such as a takeover, does not name its message.
  for (const unnamed of head ? [] : heads.filter((_, index) => ids[index] === undefined)) {
    if ((await unnamed.reader.readOne(unnamed.backlog.first, queue.deadline())).header.id === id) head = unnamed;
    if (head) break;
  }
  if (head?.backlog.lease) {
    throw new BucketlineError('CONFLICT', `Message ${quote(id)} is running now. Wait for it, or release it first.`);
  }
  return head;
}

async function holds(reader: LogReader, backlog: GroupBacklog, id: string): Promise<boolean> {
  for await (const segment of scan(reader, backlog.first, (backlog.lease?.last ?? backlog.first) + 1)) {
    const found = segment.find(({ message }) => message.header.id === id);
    if (found) return new LogProgress(reader, { ...emptyLedger(), backlogs: [backlog] }).backlogOf(found) === backlog;
  }
  return false;
}
