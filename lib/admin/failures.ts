import type { ConsumedQueue } from '../consumer/consumer.ts';
import { chunks } from '../core/chunks.ts';
import { counted } from '../core/counted.ts';
import { timeLeft } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { BlockedMessage } from '../core/types.ts';
import { retryNow } from '../ledger/intervene.ts';
import { backlogName, type GroupBacklog, isBlocked, type Ledger, PRIORITIES, tagOf } from '../ledger/ledger.ts';
import { LogProgress } from '../ledger/log-progress.ts';
import { PARKING, park } from '../ledger/parking.ts';
import type { Partition } from '../ledger/partition.ts';
import { endUncharged } from '../ledger/settle.ts';
import { recordAction } from '../storage/history.ts';
import { groupKey } from '../storage/layout.ts';
import { viewOf } from '../storage/messages/message-view.ts';
import type { StoredMessage } from '../storage/messages/segment.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { retryOnConflict } from '../zookeeper/records.ts';
import { cursorOf, offsetAfter, parseCursor, partitionsWith } from './peek.ts';
import { inSteps, type Tally } from './steps.ts';
import { inGroup } from './wording.ts';

const PER_READ = 20;
const SKIPS_PER_COMMIT = 100;

/** One message, one group, or with neither all. */
export interface Selector {
  id?: string;
  group?: string;
}

interface PlacedBacklog {
  partition: Partition;
  backlog: GroupBacklog;
}

export async function* blocked(
  queue: QueueMetadata,
  partitions: Partition[],
  after: string | undefined,
): AsyncIterable<BlockedMessage> {
  const start = parseCursor(after);
  const ledgers = await Promise.all(partitions.map(async ({ ledger }) => (await ledger.read(queue.deadline())).ledger));
  for (let priority = PRIORITIES - 1; priority >= 0; priority--) {
    for (const partition of partitions) {
      const log = { priority, partition: partition.index };
      const from = offsetAfter(log, start);
      const { backlogs: own, parked } = ledgers[partition.index] as Ledger;
      if (!parked.logs[priority] && !own.some((backlog) => backlog.priority === priority)) continue;
      for await (const backlogs of backlogsInOrder(partition, priority, from)) {
        const heads = backlogs.filter((backlog) => isBlocked(backlog, queue.settings));
        for (const page of chunks(heads, PER_READ)) {
          const [failures, messages] = await Promise.all([
            partition.ledger.failures.of(page, queue.deadline()),
            Promise.all(page.map((backlog) => partition.head(backlog, queue.deadline()))),
          ]);
          yield* page.flatMap((backlog, index) => {
            const [failure, message] = [failures[index], messages[index] as StoredMessage];
            if (!failure) return [];
            const { error, stack, at } = failure;
            const attempts = (message.header.attempts ?? 0) + backlog.attempts;
            const cursor = cursorOf(log, backlog.first);
            return {
              ...viewOf(queue, priority, message),
              cursor,
              attempts,
              error,
              stack,
              failedAt: queue.clock.dateOf(at),
            };
          });
        }
      }
    }
  }
}

/**
 * Yields the backlogs of one log, parked or not, by their first offset. Each page is read at one moment, so a group that is
 * parked or recalled meanwhile is neither missed nor repeated.
 */
async function* backlogsInOrder(partition: Partition, priority: number, from: number): AsyncIterable<GroupBacklog[]> {
  const { queue, ledger: store } = partition;
  const limit = PARKING.backlogsPerChange;
  while (from < Infinity) {
    const deadline = queue.deadline();
    yield await retryOnConflict('read the parked groups', deadline, async () => {
      const { ledger } = await store.read(deadline);
      const parked = await store.parked.oldest(ledger.parked, { priority, from, limit }, deadline);
      if (!parked) return undefined;
      const to = (parked[limit - 1]?.first ?? Infinity) + 1;
      const own = ledger.backlogs.filter((each) => each.priority === priority && from <= each.first && each.first < to);
      from = to;
      return own.concat(parked).sort((a, b) => a.first - b.first);
    });
  }
}

/** Makes a message that is blocked or waits for a retry ready now, or all of them, or a group's. Gives their number. */
export async function retry(queue: QueueMetadata, partitions: Partition[], { id, group }: Selector): Promise<number> {
  const count = await inSteps('retry', async (tally) => {
    if (group !== undefined) {
      for (const partition of partitionsWith(queue, partitions, group)) {
        const heads = await failedHeads(partition, group);
        while (heads.length > 0) await retryHeads(partition, heads.splice(0, PARKING.backlogsPerChange), tally);
      }
      return;
    }
    if (id === undefined) return retryAll(queue, partitions, tally);
    // The count is 0 if the message is ready for its next attempt already.
    const { partition, backlog } = await failedHead(queue, partitions, id);
    return retryHeads(partition, [backlog], tally);
  });
  if (count > 0) await recordAction(queue, 'retry', id ?? inGroup(count, group));
  return count;
}

export async function skip({ queue, partitions, endings }: ConsumedQueue, id: string): Promise<void> {
  for (const deadline = queue.deadline(); timeLeft(deadline) > 0; ) {
    const head = await failedHead(queue, partitions, id);
    if (await endings.deadLetter(head.partition, [head.backlog])) return recordAction(queue, 'skip', id);
  }
  throw new BucketlineError('CONFLICT', `Message ${quote(id)} keeps being retried. Pause the queue, then skip it.`);
}

/** Moves every blocked message to the dead letters, or a group's blocked and failing ones. Gives their number. */
export async function skipAll(
  { queue, partitions, endings }: ConsumedQueue,
  group: string | undefined,
): Promise<number> {
  const skipIn = async (partition: Partition, tally: Tally): Promise<void> => {
    const read = async (): Promise<GroupBacklog[]> =>
      (await failedHeads(partition, group)).filter((head) => group !== undefined || isBlocked(head, queue.settings));
    // Only the messages that have failed by now are skipped, and not those that fail once their groups go on.
    let heads = await read();
    for (let deadline = queue.deadline(); heads.length > 0; ) {
      const count = await endings.deadLetter(partition, heads.slice(0, SKIPS_PER_COMMIT));
      tally.count += count;
      if (count > 0) deadline = queue.deadline();
      else if (timeLeft(deadline) <= 0) {
        const problem = `The skip stopped after ${counted(tally.count, 'message')}, because the others keep being retried.`;
        throw new BucketlineError('CONFLICT', `${problem} Pause the queue, then skip them.`);
      }
      if (count === Math.min(heads.length, SKIPS_PER_COMMIT)) heads = heads.slice(count);
      else {
        const places = new Set(heads.map(placeOf));
        heads = (await read()).filter((head) => places.has(placeOf(head)));
      }
    }
  };
  const count = await inSteps('skip', async (tally) => {
    for (const partition of partitionsWith(queue, partitions, group)) await skipIn(partition, tally);
  });
  if (count > 0) await recordAction(queue, 'skip', inGroup(count, group));
  return count;
}

/** Takes a message's lease from its consumer, with those of the rest of its batch. */
export async function release(queue: QueueMetadata, partitions: Partition[], id: string): Promise<void> {
  for (const { partition, backlog } of await backlogsOf(partitions, (backlog) => backlog.lease !== undefined)) {
    if (!(await isLeased(partition, backlog, id))) continue;
    const released = await partition.ledger.change(queue.deadline(), (change) => {
      const held = change.ledger.backlogs.filter(({ lease }) => lease?.token === backlog.lease?.token);
      for (const each of held) endUncharged(change, each);
      return held.length > 0;
    });
    if (!released) break;
    await queue.notifyWorkers(queue.deadline());
    return recordAction(queue, 'release', id);
  }
  throw new BucketlineError(
    'NOT_FOUND',
    `Queue ${quote(queue.name)} has no message ${quote(id)} in flight. "bucketline why ${queue.name}" shows what is.`,
  );
}

async function backlogsOf(
  partitions: Partition[],
  wanted: (backlog: GroupBacklog) => boolean,
): Promise<PlacedBacklog[]> {
  const backlogs = partitions.map(async (partition) => {
    const { ledger } = await partition.ledger.read(partition.queue.deadline());
    return ledger.backlogs.filter(wanted).map((backlog) => ({ partition, backlog }));
  });
  return (await Promise.all(backlogs)).flat();
}

function placeOf(backlog: GroupBacklog): string {
  return `${backlogName(backlog)}@${backlog.first}`;
}

/** The backlogs, oldest first, whose heads have failed and are not running. With a group, only those that its messages head. */
async function failedHeads(partition: Partition, group: string | undefined): Promise<GroupBacklog[]> {
  const { queue, ledger } = partition;
  const key = group !== undefined && queue.settings.ordering === 'group' ? groupKey(group) : undefined;
  // A group could be parked or recalled ahead of a listing, and be missed. One reading has them all.
  const { backlogs } = await ledger.readWith(key ? [key] : 'all', queue.deadline());
  const heads = backlogs.filter(({ failed, lease }) => failed && !lease).sort((a, b) => a.first - b.first);
  if (group === undefined || key) return heads.filter((head) => head.group === (key ?? head.group));
  const own: GroupBacklog[] = [];
  for (const page of chunks(heads, PER_READ)) {
    const messages = await Promise.all(page.map((backlog) => partition.head(backlog, queue.deadline())));
    own.push(...page.filter((_, index) => messages[index]?.header.group === group));
  }
  return own;
}

async function retryAll(queue: QueueMetadata, partitions: Partition[], tally: Tally): Promise<void> {
  const retryPartition = async (partition: Partition): Promise<void> => {
    const heads = await failedHeads(partition, undefined);
    while (heads.length > 0) await retryHeads(partition, heads.splice(0, PARKING.backlogsPerChange), tally);
  };
  const retryPartitions = async (): Promise<void> => {
    for (const result of await Promise.allSettled(partitions.map(retryPartition)))
      if (result.status === 'rejected') throw result.reason;
  };
  const ledgers = await Promise.all(partitions.map(async ({ ledger }) => (await ledger.read(queue.deadline())).ledger));
  // One suspension serves all the partitions, which would otherwise compete to write their own.
  if (ledgers.some(({ parked, backlogs }) => parked.groups > 0 || backlogs.some(({ failed }) => failed))) {
    await queue.whileSuspended('consumers', retryPartitions);
  }
}

/** Retries those of some heads that still head their backlogs. Many are parked again, and recalled as there is room. */
async function retryHeads(partition: Partition, heads: GroupBacklog[], tally: Tally): Promise<void> {
  const { queue, ledger } = partition;
  const earlierAttempts = new Map<string, number>();
  for (const backlog of heads) {
    // Only a message that has had an earlier place in the log can have used attempts that its backlog does not show.
    const mayBeBack = queue.settings.ordering === 'none' && backlog.state !== 'ready';
    const isBack =
      mayBeBack &&
      (await partition.reader(backlog.priority).index.find(backlog.first, queue.deadline())).entry?.again !== false;
    const message = isBack ? await partition.head(backlog, queue.deadline()) : undefined;
    earlierAttempts.set(placeOf(backlog), message?.header.attempts ?? 0);
  }
  const deadline = queue.deadline();
  const count = await ledger.change(deadline, async (change) => {
    await ledger.recall(change, [...new Set(heads.map(({ group }) => group))], deadline);
    const now = await queue.now(deadline);
    const retried = change.ledger.backlogs.filter((backlog) => {
      const earlier = earlierAttempts.get(placeOf(backlog));
      return earlier !== undefined && retryNow(change, backlog, now, earlier);
    });
    if (heads.length > 1) park(change, queue.settings, now, true);
    return retried.length;
  });
  tally.count += count;
}

async function failedHead(queue: QueueMetadata, partitions: Partition[], id: string): Promise<PlacedBacklog> {
  const find = async (partition: Partition, byId: boolean): Promise<PlacedBacklog | undefined> => {
    const groups = await partition.ledger.failures.groupsOf(byId ? id : undefined);
    if (byId && groups.length === 0) return undefined;
    const { backlogs } = await partition.ledger.readWith(groups, queue.deadline());
    const tag = byId ? tagOf(id) : 0;
    const heads = backlogs.filter(({ failed, attempts }) => (failed || attempts > 0) && (failed?.tag ?? 0) === tag);
    const failures = await partition.ledger.failures.of(heads, queue.deadline());
    for (const [index, backlog] of heads.entries()) {
      if ((failures[index]?.id ?? (await partition.head(backlog, queue.deadline())).header.id) === id)
        return { partition, backlog };
    }
    return undefined;
  };
  // A failure that another consumer recorded, such as a takeover, does not name its message, which then has to be read.
  for (const byId of [true, false]) {
    const head = (await Promise.all(partitions.map((partition) => find(partition, byId)))).find(Boolean);
    if (head?.backlog.lease) {
      throw new BucketlineError('CONFLICT', `Message ${quote(id)} is running now. Wait for it, or release it first.`);
    }
    if (head) return head;
  }
  throw new BucketlineError(
    'NOT_FOUND',
    `Queue ${quote(queue.name)} has no blocked or failing message ${quote(id)}. "bucketline why ${queue.name}" shows those it has.`,
  );
}

async function isLeased(partition: Partition, backlog: GroupBacklog, id: string): Promise<boolean> {
  const { queue, copies, ledger } = partition;
  const { priority, first, lease } = backlog;
  const end = (lease?.last ?? first) + 1;
  const copiedTo = Math.min(end, ledger.last?.copiedTo[priority] ?? 0);
  for (let from = first; from < copiedTo; ) {
    const window = await copies.load(backlog, from, copiedTo, lease?.count ?? 1, queue.deadline());
    if (window.messages.some(({ header }) => header.id === id)) return true;
    from = window.to;
  }
  const reader = partition.reader(priority);
  for await (const segment of reader.scan(Math.max(first, copiedTo), end)) {
    const found = segment.find(({ message }) => message.header.id === id);
    if (found) return new LogProgress(reader, { frontiers: [], backlogs: [backlog] }).backlogOf(found) === backlog;
  }
  return false;
}
