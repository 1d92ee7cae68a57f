import { BucketlineError } from '../../../errors.ts';
import { readRecord } from '../../../znodes.ts';
import { findBucket, indexKey, readEntries, readIndex } from '../../log/entries.ts';
import type { Entry } from '../../log/entry.ts';
import type { Log } from '../../log/log.ts';
import { Progress } from '../../operator/scan.ts';
import type { StoredQueue } from '../../stored-queue.ts';
import type { Timer } from '../../timers/timers.ts';

// Which S3 objects a queue's unfinished messages need. Nothing here writes, or tidies as it reads.

const RECORDS_PER_READ = 500;

export interface Need {
  key: string;
  /** Known for a segment. */
  bytes?: number;
  /** Asked only of an object that was not found: its message may have been finished or moved since. */
  stillStands(): Promise<boolean>;
}

/** The needs of one bucket, or of some timers or dead letters. */
interface Needs {
  messages: number;
  objects: Need[];
}

export async function* needsOf(queue: StoredQueue): AsyncIterable<Needs> {
  for (const partition of queue.partitions) {
    for (const log of await partition.logs(queue.wait())) yield* bucketNeeds(log);
    yield* recordNeeds(queue, await descendants(queue, partition.paths.timers, 4));
  }
  yield* recordNeeds(queue, await descendants(queue, queue.paths.dead, 2));
}

async function* bucketNeeds(log: Log): AsyncIterable<Needs> {
  const { queue } = log;
  const { end } = await log.tail(queue.wait());
  const unfinished = async (): Promise<[number, number][]> => {
    const { ledger } = await log.partition.ledger.read(queue.wait());
    return new Progress(log, ledger).ranges(end).filter(([from, to]) => from < to);
  };
  const overlaps = (ranges: [number, number][], start: number, count: number): boolean =>
    ranges.some(([from, to]) => from < start + count && start < to);

  const ranges = await unfinished();
  let name = ranges[0] && (await findBucket(log, ranges[0][0], queue.wait()));
  while (name !== undefined) {
    const bucket = await readBucket(log, name);
    // It was finished and deleted meanwhile, and so was all before it.
    if (!bucket) return yield* bucketNeeds(log);
    const needs: Needs = { messages: 0, objects: [] };
    let offset = bucket.offset;
    for (const entry of bucket.entries) {
      const start = offset;
      offset += entry.count;
      if (!overlaps(ranges, start, entry.count)) continue;
      const stillStands = async (): Promise<boolean> => overlaps(await unfinished(), start, entry.count);
      needs.messages += entry.count;
      needs.objects.push(...entryNeeds(queue, entry, `${log.prefix}${name}/${entry.segment}`, stillStands));
    }
    yield needs;
    name = offset < end ? bucket.next : undefined;
  }
}

async function readBucket(
  log: Log,
  name: string,
): Promise<{ offset: number; entries: Entry[]; next?: string } | undefined> {
  const { queue } = log;
  // The first miss may be a fold or a deletion that came in between.
  for (let tries = 1; ; tries++) {
    const tail = await log.tail(queue.wait());
    const bucket = (await log.bucket(name, queue.wait()))?.value;
    if (!bucket || name < (await log.head(queue.wait())).value.first) return undefined;
    const { offset, sealed, folded } = bucket;
    const count = sealed?.entries ?? tail.entries;
    const entries = folded
      ? await readIndex(log, name, folded.index, queue.wait())
      : await readEntries(log, name, 1, count, queue.wait());
    if (entries?.length === count) return { offset, entries, next: sealed?.next };
    if (tries < 3) continue;
    const lost = folded ? `The index ${indexKey(log, name, folded.index)}` : `An entry of ${log.path}/${name}`;
    throw new BucketlineError('CORRUPT_PAYLOAD', `${lost} is missing or damaged.`);
  }
}

/** Timers and dead letters are alike in having a znode with one entry. */
async function* recordNeeds(queue: StoredQueue, paths: string[]): AsyncIterable<Needs> {
  const { zookeeper } = queue.context;
  for (let start = 0; start < paths.length; start += RECORDS_PER_READ) {
    const all = paths.slice(start, start + RECORDS_PER_READ).map(async (path): Promise<Needs[]> => {
      const record = await readRecord<Pick<Timer, 'entry'> & Partial<Timer>>(zookeeper, path, queue.wait());
      if (!record) return [];
      const { entry, waiting = 1 } = record.value;
      const stillStands = async (): Promise<boolean> => (await zookeeper.stat(path, queue.wait())) !== undefined;
      return [{ messages: waiting, objects: entryNeeds(queue, entry, queue.objects.key(entry.segment), stillStands) }];
    });
    yield* (await Promise.all(all)).flat();
  }
}

function entryNeeds(queue: StoredQueue, entry: Entry, key: string, stillStands: Need['stillStands']): Need[] {
  const bodies = (entry.objects ?? []).map((id) => ({ key: queue.objects.key(id), stillStands }));
  return entry.inline === undefined ? [{ key, bytes: entry.bytes, stillStands }, ...bodies] : bodies;
}

async function descendants(queue: StoredQueue, path: string, depth: number): Promise<string[]> {
  if (depth === 0) return [path];
  const children = (await queue.context.zookeeper.children(path, queue.wait())) ?? [];
  return (await Promise.all(children.map((child) => descendants(queue, `${path}/${child}`, depth - 1)))).flat();
}
