import { DAY_MS, HOUR_MS } from '../core/limits.ts';
import type { Copies } from '../ledger/copies.ts';
import { copyBefore } from '../ledger/copying.ts';
import { firstUnfinished, firstUnsettled, type Parked } from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import { bucketStart } from '../storage/bucket.ts';
import { objectKey } from '../storage/layout.ts';
import type { Entry } from '../storage/log/entry.ts';
import type { Log } from '../storage/log/log.ts';
import { readEntries, readIndex } from '../storage/log/log-index.ts';
import { expireRemovals } from '../storage/log/removals.ts';
import { putInTrash, trashOps } from '../storage/trash.ts';
import type { Pass } from './duty.ts';

/** An open bucket with this many entries is worth folding without waiting for it to fill. */
const CROWDED_ENTRIES = 500;

/** What the ledger said of a log at a time: the messages before these offsets were finished, or settled. */
interface Progress {
  finished: number;
  settled: number;
  at: number;
}

/**
 * Deletes the buckets whose messages have all been finished for `retainMs`, with their objects. A bucket does not wait for
 * groups that have been failing all that time: their messages are copied out of it.
 */
export async function applyRetention(pass: Pass): Promise<void> {
  const { queue, partitions, count, signal } = pass;
  for (const { partition, logs } of partitions) {
    const { ledger, writtenAt } = await readWithOldestParked(partition, signal);
    for (const log of logs) {
      const finished = firstUnfinished(ledger, log.priority);
      // A strict queue has no other groups, whose messages a failing one would keep.
      const settled = queue.settings.ordering === 'strict' ? finished : firstUnsettled(ledger, log.priority);
      const progress = { finished, settled, at: writtenAt };
      await sealIfQuiet(log, progress, pass);
      await markBuckets(log, 'unfinished', progress, signal);
      if (settled > finished) await markBuckets(log, 'unsettled', progress, signal);
      count('deletedBuckets', await raiseWatermark(partition, log, pass));
      await cleanLog(partition, log, signal);
    }
    await expireRemovals(partition, queue.deadline(signal));
  }
}

/**
 * Reads the ledger. Its lower bound on the parked offsets stays as it is when a group is recalled, and would keep finished
 * buckets, so this first moves the bound up to the oldest group that is still parked.
 */
async function readWithOldestParked(
  partition: Partition,
  signal: AbortSignal,
): ReturnType<Partition['ledger']['read']> {
  const { queue, ledger: store } = partition;
  const oldest = async (parked: Parked, priority: number): Promise<number | undefined> =>
    (await store.parked.oldest(parked, { priority, limit: 1 }, queue.deadline(signal)))?.[0]?.first;
  const before = await store.read(queue.deadline(signal));
  const { parked } = before.ledger;
  if (!parked.logs.some(Boolean)) return before;
  for (const [priority, log] of parked.logs.entries()) {
    if (!log || (await oldest(parked, priority)) === log.first) continue;
    await store.change(queue.deadline(signal), async (change) => {
      const { parked } = change.ledger;
      const [latest, first] = [parked.logs[priority], await oldest(parked, priority)];
      if (!latest || first === undefined) return;
      change.ledger.parked = { ...parked, logs: parked.logs.with(priority, { ...latest, first }) };
      change.changed = true;
    });
  }
  return store.read(queue.deadline(signal));
}

/** Only an append seals a bucket otherwise, so on a quiet queue this seals one that is ready to be folded or deleted. */
async function sealIfQuiet(log: Log, { settled }: Progress, { dueAt, signal }: Pass): Promise<void> {
  const deadline = log.queue.deadline(signal);
  const [{ bucket, entries, end, appendedAt }, now] = await Promise.all([log.tail(deadline), log.queue.now(deadline)]);
  const expiresAt = end <= settled ? appendedAt + log.queue.settings.retainMs - 1000 : Infinity;
  // One with no entry may still hold the segment of a producer that died, which goes only with its bucket.
  const quietAt = entries > 0 ? Math.min(expiresAt, bucketStart(bucket) + HOUR_MS) : bucketStart(bucket) + DAY_MS;
  if (entries >= CROWDED_ENTRIES || quietAt <= now) await log.seal(bucket, deadline);
  else dueAt(quietAt);
}

/** Notes when buckets were finished or settled, which is what `retainMs` counts from, and moves the head's pointer on. */
async function markBuckets(
  log: Log,
  pointer: 'unfinished' | 'unsettled',
  progress: Progress,
  signal: AbortSignal,
): Promise<void> {
  const [end, mark] = pointer === 'unfinished' ? [progress.finished, 'finishedAt'] : [progress.settled, 'settledAt'];
  for (;;) {
    const deadline = log.queue.deadline(signal);
    const head = await log.head(deadline);
    const { unfinished, [pointer]: own = '' } = head.value;
    const name = [own, unfinished].sort()[1] as string;
    const bucket = await log.bucket(name, deadline);
    const sealed = bucket?.value.sealed;
    if (!sealed || bucket.value.offset + sealed.messages > end) return;
    const ops = [
      log.changeBucket(name, bucket, { [mark]: progress.at }),
      ...log.changeHead(head, { [pointer]: sealed.next }),
    ];
    await log.queue.stores.zookeeper.commit(ops, deadline);
  }
}

/** Moves the watermark past the buckets whose time is up, and gives their number. */
async function raiseWatermark(partition: Partition, log: Log, { dueAt, signal }: Pass): Promise<number> {
  const { queue } = log;
  for (let raised = 0; ; ) {
    const { version, settings } = queue;
    const head = await log.head(queue.deadline(signal));
    const { first, unfinished, unfolded, unfoldedEntries, buckets } = head.value;
    const {
      offset = 0,
      sealed,
      finishedAt,
      settledAt = Infinity,
    } = (await log.bucket(first, queue.deadline(signal)))?.value ?? {};
    const now = (await queue.stores.zookeeper.clock(queue.deadline(signal))).latest();
    const expiresAt = Math.max((finishedAt ?? settledAt) + settings.retainMs, queue.suspendedUntil('retention'));
    if (!sealed || expiresAt > now) {
      dueAt(expiresAt);
      return raised;
    }
    if (finishedAt === undefined && !(await copyBefore(partition, log.priority, offset + sealed.messages, { signal })))
      return raised;

    const unfolding =
      unfolded === first ? { unfolded: sealed.next, unfoldedEntries: unfoldedEntries - sealed.entries } : {};
    const pointers = { first: sealed.next, unfinished: unfinished === first ? sealed.next : unfinished, ...unfolding };
    const ops = log.changeHead(head, { ...pointers, buckets: buckets - 1 });
    if ((await queue.commit(ops, queue.deadline(signal), version)).outcome === 'committed') raised++;
  }
}

/** Removes everything below a log's watermark, orphans included. */
async function cleanLog({ copies }: Partition, log: Log, signal?: AbortSignal): Promise<void> {
  const { queue } = log;
  const { first, cleaned } = (await log.head(queue.deadline(signal))).value;
  if (first === cleaned) return;
  // In this order, what names a large body is still there if the pass is cut short before the body is in the trash.
  await removeFolders(log, copies, '', first, signal);
  const head = await log.head(queue.deadline(signal));
  if (head.value.cleaned >= first) return;
  const segments = trashOps(queue.paths, { log: { prefix: log.prefix, before: first } });
  await queue.stores.zookeeper.commit(
    [...log.changeHead(head, { cleaned: first }), ...segments],
    queue.deadline(signal),
  );
}

/** Goes down through days and hours to the buckets before `first`. */
async function removeFolders(
  log: Log,
  copies: Copies,
  parent: string,
  first: string,
  signal?: AbortSignal,
): Promise<void> {
  const { queue } = log;
  const { zookeeper } = queue.stores;
  const children = (await zookeeper.children(`${log.path}/${parent}`.replace(/\/$/, ''), queue.deadline(signal))) ?? [];
  for (const name of children.map((child) => parent + child).filter((name) => name < first)) {
    if (name.length < first.length) await removeFolders(log, copies, `${name}/`, first, signal);
    else {
      const bodies = (await entriesOf(log, name, signal)).flatMap(({ objects = [] }) => objects);
      const copied = await copies.owned(bodies, queue.deadline(signal));
      const keys = bodies.filter((id) => !copied.has(id)).map((id) => objectKey(queue, id));
      await putInTrash(queue, keys, signal);
    }
    if (!first.startsWith(name)) await zookeeper.remove(`${log.path}/${name}`, queue.deadline(signal));
  }
}

/** Entries that are gone were either folded, or removed by a pass that had put their objects in the trash. */
async function entriesOf(log: Log, name: string, signal?: AbortSignal): Promise<Entry[]> {
  const deadline = log.queue.deadline(signal);
  const { sealed, folded } = (await log.bucket(name, deadline))?.value ?? {};
  if (folded) return (await readIndex(log, name, folded.index, deadline)) ?? [];
  const entries = await readEntries(log, name, 1, sealed?.entries ?? 0, deadline);
  const foldedSince = entries.length < (sealed?.entries ?? 0) && (await log.bucket(name, deadline))?.value.folded;
  return foldedSince ? entriesOf(log, name, signal) : entries;
}
