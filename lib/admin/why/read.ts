import { listWorkers } from '../../consumer/presence.ts';
import { type Deadline, sleep, within } from '../../core/deadline.ts';
import { hasCode, messageOf } from '../../core/errors.ts';
import { LIMITS } from '../../core/limits.ts';
import type { Settings } from '../../core/settings.ts';
import type { QueueEvent, WorkerInfo } from '../../core/types.ts';
import { firstUnfinished, frontierOf, type GroupBacklog, type Ledger } from '../../ledger/ledger.ts';
import type { Partition } from '../../ledger/partition.ts';
import type { StoredFailure } from '../../ledger/store.ts';
import type { DeadLetters } from '../../storage/dead-letters.ts';
import { readHistory } from '../../storage/history.ts';
import { oldestKeyAt } from '../../storage/idempotency-keys.ts';
import type { Objects } from '../../storage/objects.ts';
import { countIntents } from '../../storage/objects.ts';
import type { QueueMetadata } from '../../storage/queue-metadata.ts';
import type { MessageHeader } from '../../storage/segment.ts';
import type { Summary } from '../../storage/timers.ts';
import { oldestRetryAt } from '../../storage/timers.ts';
import type { Znode } from '../../zookeeper/index.ts';
import { survey } from '../stats.ts';
import { earliest } from '../wording.ts';

/** The share of a call's deadline that S3 gets, since the answer is wanted most when S3 is down. */
const S3_SHARE = 1 / 4;
const LETTERS_READ = 20;

/** A sharded quota is met as soon as one shard is full, so these figures are those of the fullest shard. */
export interface Usage {
  deadLetters: number;
  keys: number;
  oldestKeyAt: number;
  uploads: number;
  /** Only if the uploads are full: when the first of them expires. */
  uploadExpiresAt: number | undefined;
}

export interface GroupHead {
  partition: number;
  backlog: GroupBacklog;
}

export interface PartitionState {
  ledger: Ledger;
  writtenAt: number;
  /** By priority, the offset that the next message will get. */
  ends: number[];
  timers: Summary[];
  /** When the oldest message that the drain has not reached joined its log, or else the oldest unfinished one. */
  waitingSince: number | undefined;
  /** When the oldest unfinished message first joined its log. */
  oldestAt: number | undefined;
}

/** What ZooKeeper holds of a queue, in a number of reads that does not follow its backlog. */
export interface QueueState {
  name: string;
  now: number;
  settings: Settings;
  paused: boolean;
  /** Whether an operator's call has suspended the consumers. */
  suspended: boolean;
  partitions: PartitionState[];
  workers: WorkerInfo[];
  usage: Usage;
  history: QueueEvent[];
}

export async function readQueue(
  queue: QueueMetadata,
  all: Partition[],
  objects: Objects,
  deadline: Deadline,
): Promise<QueueState> {
  const [partitions, usage, events] = await Promise.all([
    readPartitions(queue, all, deadline),
    readUsage(queue, objects, deadline),
    readHistory(queue, deadline),
  ]);
  // The workers are read after the ledgers, so that a worker that has just come is not taken for the dead owner of its first lease.
  const workers = await listWorkers(queue, deadline);
  const now = (await queue.stores.zookeeper.clock(deadline)).latest();
  const { name, settings, record } = queue;
  const suspended = queue.suspendedUntil('consumers') > now;
  return { name, now, settings, paused: record.paused, suspended, partitions, workers, usage, history: events };
}

async function readUsage(queue: QueueMetadata, objects: Objects, deadline: Deadline): Promise<Usage> {
  const { stores, paths } = queue;
  const fullestShard = async (parent: string): Promise<Znode | undefined> => {
    const names = (await stores.zookeeper.children(parent, deadline)) ?? [];
    const shards = await Promise.all(names.map((name) => stores.zookeeper.get(`${parent}/${name}`, deadline)));
    return shards.filter((shard) => shard !== undefined).sort((a, b) => b.stat.numChildren - a.stat.numChildren)[0];
  };
  const [dead, keys, uploads] = await Promise.all([
    fullestShard(paths.dead),
    fullestShard(paths.keys),
    countIntents(queue, deadline),
  ]);
  const intents = uploads >= LIMITS.uploads ? await objects.expiries(deadline) : [];
  return {
    deadLetters: dead?.stat.numChildren ?? 0,
    keys: keys?.stat.numChildren ?? 0,
    oldestKeyAt: keys ? oldestKeyAt(keys) : 0,
    uploads,
    uploadExpiresAt: earliest(intents.map(({ expiresAt }) => expiresAt)),
  };
}

async function readPartitions(
  queue: QueueMetadata,
  partitions: Partition[],
  deadline: Deadline,
): Promise<PartitionState[]> {
  const readings = (await survey(partitions, deadline)).map(async ({ partition, ledger, ends, logs }) => {
    const timesAt = async (offsetsOf: (priority: number) => number[]): Promise<number | undefined> => {
      const times = logs.map(({ log, reader, tail }) => {
        const offset = offsetsOf(log.priority).find((each) => each < tail.end);
        return offset === undefined ? undefined : reader.index.timeOf(offset, deadline);
      });
      return earliest(await Promise.all(times));
    };
    const [stat, waitingSince, inLog] = await Promise.all([
      queue.stores.zookeeper.stat(partition.paths.ledger, deadline),
      timesAt((priority) => [frontierOf(ledger, priority), firstUnfinished(ledger, priority)]),
      timesAt((priority) => [firstUnfinished(ledger, priority)]),
    ]);
    const timers = logs.map((log) => log.timers);
    const oldestAt = earliest([inLog, ...timers.map(oldestRetryAt)]);
    return { ledger, writtenAt: stat?.mtime ?? 0, ends, timers, waitingSince, oldestAt };
  });
  return Promise.all(readings);
}

interface HeadDetail {
  failure?: StoredFailure;
  message?: MessageHeader;
}

export interface HeadDetails {
  heads: ReadonlyMap<GroupBacklog, HeadDetail>;
  /** Why S3 could not be used. */
  s3Error?: string;
  /** The errors of some messages that have become dead letters since every attempt began to fail, oldest first. */
  deadErrors?: string[];
}

/** Looks up the last error of each head in ZooKeeper, and its message in S3 for as long as S3 answers. */
export async function lookUp(queue: QueueMetadata, partitions: Partition[], heads: GroupHead[]): Promise<HeadDetails> {
  const { s3, timeoutMs } = queue.stores;
  const done = new AbortController();
  // A fetch may be shared with a worker of this process, so it is left to run and only the waiting is cut short.
  const timeUp = sleep(timeoutMs * S3_SHARE, done.signal);
  const detailOf = async ({ partition: index, backlog }: GroupHead): Promise<[GroupBacklog, HeadDetail]> => {
    const partition = partitions[index] as Partition;
    const header = partition
      .reader(backlog.priority)
      .readOne(backlog.first, queue.deadline())
      .then((message) => message.header, ignoreOutage);
    const [failure, message] = await Promise.all([
      partition.ledger.failure(backlog, queue.deadline()),
      Promise.race([header, timeUp]),
    ]);
    return [backlog, { failure, message: message ?? undefined }];
  };
  try {
    // The messages may come from a cache, and so prove nothing about S3.
    const probe = s3.get(`${queue.prefix}probe`, within(timeoutMs * S3_SHARE)).then(() => undefined, messageOf);
    const [s3Error, ...found] = await Promise.all([probe, ...heads.map(detailOf)]);
    return { heads: new Map(found), s3Error };
  } finally {
    done.abort();
  }
}

/** The errors of those of the last few dead letters that were made since a time, oldest first. */
export async function deadErrorsSince(deadLetters: DeadLetters, since: number, deadline: Deadline): Promise<string[]> {
  const letters = await deadLetters.read((await deadLetters.names(deadline)).slice(-LETTERS_READ), deadline);
  return letters.filter(({ entry }) => entry.at >= since).map(({ error }) => error);
}

function ignoreOutage(error: unknown): undefined {
  if (!hasCode(error, 'UNAVAILABLE', 'UNAUTHORIZED')) throw error;
}
