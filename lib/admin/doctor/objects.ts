import { BucketlineError, hasCode, messageOf } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import type { Partition } from '../../ledger/partition.ts';
import { partitionsOf } from '../../ledger/partition.ts';
import type { Entry } from '../../storage/entry.ts';
import { objectKey } from '../../storage/layout.ts';
import type { Log } from '../../storage/log.ts';
import { findBucket, indexKey, readEntries, readIndex } from '../../storage/log-index.ts';
import { Objects } from '../../storage/objects.ts';
import type { QueueRecord } from '../../storage/queue-metadata.ts';
import { QueueMetadata } from '../../storage/queue-metadata.ts';
import { SegmentCache } from '../../storage/segment-cache.ts';
import type { Stores } from '../../storage/stores.ts';
import type { Timer } from '../../storage/timers.ts';
import { readRecord, type Versioned } from '../../zookeeper/records.ts';
import { LogProgress } from '../scan.ts';
import { counted } from '../wording.ts';
import { type Check, fault, ok } from './check.ts';

const QUEUES_AT_ONCE = 8;
const RECORDS_PER_READ = 500;
const KEYS_NAMED = 3;
/** Reading ZooKeeper's clock is a write, and nothing here needs the time. */
const LOCAL_CLOCK = { earliest: Date.now, latest: Date.now, timeOf: Number, dateOf: (time: number) => new Date(time) };

export type OnProgress = (messages: number, queuesDone: number, queues: number) => void;

/** A check for each queue that has a fault, and one for all the others. */
export async function checkPayloads(
  stores: Stores,
  records: Versioned<QueueRecord>[],
  onProgress: OnProgress,
): Promise<Check[]> {
  const faults: Check[] = [];
  const left = records.toReversed();
  let [messages, done] = [0, 0];
  const count = (more: number): void => {
    messages += more;
    onProgress(messages, done, records.length);
  };
  const work = async (): Promise<void> => {
    for (let record = left.pop(); record; record = left.pop()) {
      const detail = await faultOf(new QueueMetadata(stores, record, LOCAL_CLOCK), count).catch((error: unknown) =>
        hasCode(error, 'NOT_FOUND') ? undefined : messageOf(error),
      );
      if (detail) faults.push({ name: `Queue ${record.value.name}`, ...fault(detail) });
      done++;
    }
  };
  await Promise.all(Array.from({ length: QUEUES_AT_ONCE }, work));
  const sound = counted(records.length - faults.length, 'queue');
  const detail = `${counted(messages, 'message')} checked. Nothing is missing in ${sound}.`;
  return [{ name: 'Payloads', ...ok(detail) }, ...faults.sort((a, b) => (a.name < b.name ? -1 : 1))];
}

async function faultOf(queue: QueueMetadata, count: (messages: number) => void): Promise<string | undefined> {
  const { s3Bucket } = queue.record;
  if (s3Bucket !== queue.stores.s3.bucket) {
    return `It keeps its payloads in the S3 bucket ${quote(s3Bucket)}. Set BUCKETLINE_S3_BUCKET to match.`;
  }
  const outside = objectKey(queue, '');
  const apart: Need[] = [];
  const lost: Need[][] = [];
  for await (const { messages, objects } of needsOf(queue)) {
    for (const need of objects) if (need.key.startsWith(outside)) apart.push(need);
    const inBucket = objects.filter(({ key }) => !key.startsWith(outside));
    lost.push(await missingOf(queue, inBucket));
    count(messages);
  }
  const keys = [...lost.flat(), ...(await missingOf(queue, apart))].map(({ key }) => key);
  if (keys.length === 0) return undefined;
  const named = keys.slice(0, KEYS_NAMED).join(', ') + (keys.length > KEYS_NAMED ? ', …' : '');
  const objects = counted(keys.length, 'object is', 'objects are');
  return `${objects} missing from S3 or of the wrong size: ${named}. Restore what you can from a backup.`;
}

/** The needs share a folder. It is listed after they were read, and an object is stored before what needs it. */
async function missingOf(queue: QueueMetadata, needs: Need[]): Promise<Need[]> {
  const [first] = needs;
  if (!first) return [];
  const sizes = new Map<string, number>();
  for await (const { objects } of queue.stores.s3.list(first.key.replace(/[^/]*$/, ''))) {
    for (const { key, size } of objects) sizes.set(key, size);
  }
  const missing: Need[] = [];
  for (const need of needs) {
    const size = sizes.get(need.key);
    if ((size === undefined || size !== (need.bytes ?? size)) && (await need.stillStands())) missing.push(need);
  }
  return missing;
}

// Which S3 objects a queue's unfinished messages need. Nothing here writes, or tidies as it reads.

interface Need {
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

async function* needsOf(queue: QueueMetadata): AsyncIterable<Needs> {
  for (const partition of partitionsOf(queue, new Objects(queue), new SegmentCache())) {
    for (const log of await partition.logs(queue.deadline())) yield* bucketNeeds(partition, log);
    yield* recordNeeds(queue, await descendants(queue, partition.paths.timers, 4));
  }
  yield* recordNeeds(queue, await descendants(queue, queue.paths.dead, 2));
}

async function* bucketNeeds(partition: Partition, log: Log): AsyncIterable<Needs> {
  const { queue } = log;
  const { end } = await log.tail(queue.deadline());
  const unfinished = async (): Promise<[number, number][]> => {
    const { ledger } = await partition.ledger.read(queue.deadline());
    return new LogProgress(partition.reader(log.priority), ledger).ranges(end).filter(([from, to]) => from < to);
  };
  const overlaps = (ranges: [number, number][], start: number, count: number): boolean =>
    ranges.some(([from, to]) => from < start + count && start < to);

  const ranges = await unfinished();
  let name = ranges[0] && (await findBucket(log, ranges[0][0], queue.deadline()));
  while (name !== undefined) {
    const bucket = await readBucket(log, name);
    // It was finished and deleted meanwhile, and so was all before it.
    if (!bucket) return yield* bucketNeeds(partition, log);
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
    const tail = await log.tail(queue.deadline());
    const bucket = (await log.bucket(name, queue.deadline()))?.value;
    if (!bucket || name < (await log.head(queue.deadline())).value.first) return undefined;
    const { offset, sealed, folded } = bucket;
    const count = sealed?.entries ?? tail.entries;
    const entries = folded
      ? await readIndex(log, name, folded.index, queue.deadline())
      : await readEntries(log, name, 1, count, queue.deadline());
    if (entries?.length === count) return { offset, entries, next: sealed?.next };
    if (tries < 3) continue;
    const lost = folded ? `The index ${indexKey(log, name, folded.index)}` : `An entry of ${log.path}/${name}`;
    throw new BucketlineError('CORRUPT_PAYLOAD', `${lost} is missing or damaged.`);
  }
}

/** Timers and dead letters are alike in having a znode with one entry. */
async function* recordNeeds(queue: QueueMetadata, paths: string[]): AsyncIterable<Needs> {
  const { zookeeper } = queue.stores;
  for (let start = 0; start < paths.length; start += RECORDS_PER_READ) {
    const all = paths.slice(start, start + RECORDS_PER_READ).map(async (path): Promise<Needs[]> => {
      const record = await readRecord<Pick<Timer, 'entry'> & Partial<Timer>>(zookeeper, path, queue.deadline());
      if (!record) return [];
      const { entry, waiting = 1 } = record.value;
      const stillStands = async (): Promise<boolean> => (await zookeeper.stat(path, queue.deadline())) !== undefined;
      return [{ messages: waiting, objects: entryNeeds(queue, entry, objectKey(queue, entry.segment), stillStands) }];
    });
    yield* (await Promise.all(all)).flat();
  }
}

function entryNeeds(queue: QueueMetadata, entry: Entry, key: string, stillStands: Need['stillStands']): Need[] {
  const bodies = (entry.objects ?? []).map((id) => ({ key: objectKey(queue, id), stillStands }));
  return entry.inline === undefined ? [{ key, bytes: entry.bytes, stillStands }, ...bodies] : bodies;
}

async function descendants(queue: QueueMetadata, path: string, depth: number): Promise<string[]> {
  if (depth === 0) return [path];
  const children = (await queue.stores.zookeeper.children(path, queue.deadline())) ?? [];
  return (await Promise.all(children.map((child) => descendants(queue, `${path}/${child}`, depth - 1)))).flat();
}
