import { DAY_MS } from '../core/limits.ts';
import { firstUnfinished } from '../ledger/ledger.ts';
import { bucketStart, hourIsOver } from '../storage/bucket.ts';
import type { Entry } from '../storage/entry.ts';
import { objectKey } from '../storage/layout.ts';
import type { Log } from '../storage/log.ts';
import { readEntries, readIndex } from '../storage/log-index.ts';
import { expireRemovals } from '../storage/removals.ts';
import type { Pass } from './duty.ts';

/** An open bucket with this many entries is worth folding without waiting for it to fill. */
const CROWDED_ENTRIES = 500;

/** What the ledger said of a log: every message before `offset` was finished by `at`. */
interface Finished {
  offset: number;
  at: number;
}

/** Deletes the buckets whose messages have all been finished for `retainMs`, with their objects. */
export async function applyRetention({ queue, partitions, count, signal }: Pass): Promise<void> {
  for (const { partition, logs } of partitions) {
    const { ledger, writtenAt } = await partition.ledger.read(queue.deadline(signal));
    for (const log of logs) {
      const finished = { offset: firstUnfinished(ledger, log.priority), at: writtenAt };
      await sealIfQuiet(log, finished, signal);
      await markFinished(log, finished, signal);
      count('deletedBuckets', await raiseWatermark(log, signal));
      count('deletedObjects', await cleanLog(log, signal));
    }
    await expireRemovals(partition, queue.deadline(signal));
  }
}

/** Producers seal a bucket when they next append. This seals one that could be folded or deleted before they do. */
async function sealIfQuiet(log: Log, finished: Finished, signal?: AbortSignal): Promise<void> {
  const deadline = log.queue.deadline(signal);
  const [{ bucket, entries, end, appendedAt }, now] = await Promise.all([log.tail(deadline), log.queue.now(deadline)]);
  const expired = end <= finished.offset && appendedAt + log.queue.settings.retainMs <= now + 1000;
  // One with no entry may still hold the segment of a producer that died, which goes only with its bucket.
  const quiet = entries > 0 ? expired || hourIsOver(bucket, now) : bucketStart(bucket) + DAY_MS <= now;
  if (entries >= CROWDED_ENTRIES || quiet) await log.seal(bucket, deadline);
}

/** Notes when buckets were finished, which is what `retainMs` counts from. */
async function markFinished(log: Log, finished: Finished, signal?: AbortSignal): Promise<void> {
  for (;;) {
    const deadline = log.queue.deadline(signal);
    const head = await log.head(deadline);
    const name = head.value.unfinished;
    const bucket = await log.bucket(name, deadline);
    const sealed = bucket?.value.sealed;
    if (!sealed || bucket.value.offset + sealed.messages > finished.offset) return;
    const ops = [
      log.changeBucket(name, bucket, { finishedAt: finished.at }),
      ...log.changeHead(head, { unfinished: sealed.next }),
    ];
    await log.queue.stores.zookeeper.commit(ops, deadline);
  }
}

/** Moves the watermark past the buckets whose time is up, and gives their number. */
async function raiseWatermark(log: Log, signal?: AbortSignal): Promise<number> {
  const { queue } = log;
  for (let raised = 0; ; ) {
    const deadline = queue.deadline(signal);
    const { version, settings } = queue;
    const head = await log.head(deadline);
    const { first, unfolded, unfoldedEntries, buckets } = head.value;
    const { sealed, finishedAt = Infinity } = (await log.bucket(first, deadline))?.value ?? {};
    const now = (await queue.stores.zookeeper.clock(deadline)).latest();
    if (!sealed || Math.max(finishedAt + settings.retainMs, queue.suspendedUntil('retention')) > now) return raised;
    const unfolding =
      unfolded === first ? { unfolded: sealed.next, unfoldedEntries: unfoldedEntries - sealed.entries } : {};
    const ops = log.changeHead(head, { first: sealed.next, buckets: buckets - 1, ...unfolding });
    if ((await queue.commit(ops, deadline, version)).outcome === 'committed') raised++;
  }
}

/** Deletes everything below a log's watermark, orphans included. Gives the number of objects. */
async function cleanLog(log: Log, signal?: AbortSignal): Promise<number> {
  const { queue } = log;
  const { first, cleaned } = (await log.head(queue.deadline(signal))).value;
  if (first === cleaned) return 0;
  // In this order, what names a large body is still there if the pass is cut short before the body is gone.
  const deleted = (await removeFolders(log, '', first, signal)) + (await deleteSegments(log, first, signal));
  const head = await log.head(queue.deadline(signal));
  if (head.value.cleaned < first)
    await queue.stores.zookeeper.commit(log.changeHead(head, { cleaned: first }), queue.deadline(signal));
  return deleted;
}

/** Goes down through days and hours to the buckets before `first`. */
async function removeFolders(log: Log, parent: string, first: string, signal?: AbortSignal): Promise<number> {
  const { queue } = log;
  const { zookeeper, s3 } = queue.stores;
  const children = (await zookeeper.children(`${log.path}/${parent}`.replace(/\/$/, ''), queue.deadline(signal))) ?? [];
  let deleted = 0;
  for (const name of children.map((child) => parent + child).filter((name) => name < first)) {
    if (name.length < first.length) deleted += await removeFolders(log, `${name}/`, first, signal);
    else {
      const keys = (await entriesOf(log, name, signal)).flatMap(({ objects = [] }) =>
        objects.map((id) => objectKey(queue, id)),
      );
      await s3.delete(keys, { signal });
      deleted += keys.length;
    }
    if (!first.startsWith(name)) await zookeeper.remove(`${log.path}/${name}`, queue.deadline(signal));
  }
  return deleted;
}

/** Entries that are gone were either folded, or removed by a pass that had deleted their objects. */
async function entriesOf(log: Log, name: string, signal?: AbortSignal): Promise<Entry[]> {
  const deadline = log.queue.deadline(signal);
  const { sealed, folded } = (await log.bucket(name, deadline))?.value ?? {};
  if (folded) return (await readIndex(log, name, folded.index, deadline)) ?? [];
  const entries = await readEntries(log, name, 1, sealed?.entries ?? 0, deadline);
  const foldedSince = entries.length < (sealed?.entries ?? 0) && (await log.bucket(name, deadline))?.value.folded;
  return foldedSince ? entriesOf(log, name, signal) : entries;
}

/** Keys sort as their buckets do, so those below the watermark come first in the listing. */
async function deleteSegments(log: Log, first: string, signal?: AbortSignal): Promise<number> {
  const { s3 } = log.queue.stores;
  let deleted = 0;
  for await (const { objects } of s3.list(log.prefix, { signal })) {
    const keys = objects.map(({ key }) => key).filter((key) => key < log.prefix + first);
    await s3.delete(keys, { signal });
    deleted += keys.length;
    if (keys.length < objects.length) break;
  }
  return deleted;
}
