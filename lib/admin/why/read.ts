import { listWorkers } from '../../consumer/presence.ts';
import { type Deadline, sleep, within } from '../../core/deadline.ts';
import { hasCode, messageOf } from '../../core/errors.ts';
import { LIMITS } from '../../core/limits.ts';
import type { Settings } from '../../core/settings.ts';
import type { QueueEvent, WorkerInfo } from '../../core/types.ts';
import type { StoredFailure } from '../../ledger/failures.ts';
import { firstUnfinished, frontierOf, type GroupBacklog, type Ledger } from '../../ledger/ledger.ts';
import type { Partition } from '../../ledger/partition.ts';
import { readHistory } from '../../storage/history.ts';
import type { Summary } from '../../storage/log/timers.ts';
import type { DeadLetters } from '../../storage/messages/dead-letters.ts';
import type { Objects } from '../../storage/messages/objects.ts';
import { countIntents } from '../../storage/messages/objects.ts';
import type { MessageHeader } from '../../storage/messages/segment.ts';
import type { MismatchKind } from '../../storage/pairing.ts';
import type { QueueMetadata } from '../../storage/queue-metadata.ts';
import { oldestAt, type Survey, withoutS3 } from '../stats.ts';
import { type Conditions, conditionsOf } from '../trial.ts';
import { earliest } from '../wording.ts';

/** The share of a call's deadline that S3 gets, since the answer is wanted most when S3 is down. */
const S3_SHARE = 1 / 4;
const LETTERS_READ = 20;
const PARKED_READ = 100;

export interface Usage {
  /** Of the fullest table. */
  runs: number;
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
  /** Some of the oldest parked backlogs. */
  parked: GroupBacklog[];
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
  /** How ZooKeeper and S3 were last found not to belong together. */
  mismatch?: MismatchKind;
  paused: boolean;
  pausedGroups: string[];
  conditions: Conditions;
  /** Whether an operator's call has suspended the consumers. */
  suspended: boolean;
  partitions: PartitionState[];
  workers: WorkerInfo[];
  usage: Usage;
  history: QueueEvent[];
}

export async function readQueue(
  queue: QueueMetadata,
  surveying: Promise<Survey[]>,
  objects: Objects,
  deadLetters: DeadLetters,
  deadline: Deadline,
): Promise<QueueState> {
  const [partitions, usage, events] = await Promise.all([
    readPartitions(queue, surveying, deadline),
    readUsage(queue, objects, deadLetters, deadline),
    readHistory(queue, deadline),
  ]);
  // The workers are read after the ledgers, so that a worker that has just come is not taken for the dead owner of its first lease.
  const workers = await listWorkers(queue, deadline);
  const now = (await queue.stores.zookeeper.clock(deadline)).latest();
  const { name, settings, record } = queue;
  usage.runs = Math.max(usage.runs, ...partitions.flatMap(({ timers }) => timers.map(({ runs }) => runs)));
  const suspended = queue.suspendedUntil('consumers') > now;
  const present = new Set(workers.map(({ id }) => id));
  const conditions = await conditionsOf(
    queue,
    partitions.map(({ ledger }) => ledger),
    present,
    now,
    deadline,
  );
  const { paused, pausedGroups = [] } = record;
  return {
    name,
    now,
    settings,
    paused,
    pausedGroups,
    conditions,
    suspended,
    partitions,
    workers,
    usage,
    history: events,
  };
}

async function readUsage(
  queue: QueueMetadata,
  objects: Objects,
  { table }: DeadLetters,
  deadline: Deadline,
): Promise<Usage> {
  const [{ manifest }, uploads] = await Promise.all([table.snapshot(deadline), countIntents(queue, deadline)]);
  const intents = uploads >= LIMITS.uploads ? await objects.expiries(deadline) : [];
  return { runs: manifest.runs.length, uploads, uploadExpiresAt: earliest(intents.map(({ expiresAt }) => expiresAt)) };
}

async function readPartitions(
  queue: QueueMetadata,
  surveying: Promise<Survey[]>,
  deadline: Deadline,
): Promise<PartitionState[]> {
  const readings = (await surveying).map(async (surveyed) => {
    const { partition, ledger, ends, logs } = surveyed;
    const timesAt = async (offsetsOf: (priority: number) => number[]): Promise<number | undefined> => {
      const times = logs.map(({ log, reader, tail }) => {
        const offset = offsetsOf(log.priority).find((each) => each < tail.end);
        return offset === undefined ? undefined : reader.index.timeOf(offset, deadline);
      });
      return earliest(await Promise.all(times));
    };
    const oldestParked = (soon: Deadline): Promise<(GroupBacklog[] | undefined)[]> =>
      Promise.all(
        logs.map(({ log: { priority } }) =>
          partition.ledger.parked.oldest(ledger.parked, { priority, limit: PARKED_READ }, soon),
        ),
      );
    const [stat, waitingSince, oldest, parked = []] = await Promise.all([
      queue.stores.zookeeper.stat(partition.paths.ledger, deadline),
      timesAt((priority) => [frontierOf(ledger, priority), firstUnfinished(ledger, priority)]),
      oldestAt(surveyed, deadline),
      ledger.parked.groups > 0 ? withoutS3(deadline, oldestParked) : [],
    ]);
    const timers = logs.map((log) => log.timers);

    return {
      ledger,
      writtenAt: stat?.mtime ?? 0,
      ends,
      timers,
      parked: parked.flatMap((backlogs) => backlogs ?? []),
      waitingSince,
      oldestAt: earliest([oldest]),
    };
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

/** Gives why S3 cannot be used, if it cannot. */
export function probeS3({ stores: { s3, timeoutMs }, prefix }: QueueMetadata): Promise<string | undefined> {
  return s3.get(`${prefix}probe`, within(timeoutMs * S3_SHARE)).then(() => undefined, messageOf);
}

/** Looks up the last error and the message of each head, for as long as S3 answers. */
export async function lookUp(
  queue: QueueMetadata,
  partitions: Partition[],
  heads: GroupHead[],
  probe: typeof probeS3,
): Promise<HeadDetails> {
  const { timeoutMs } = queue.stores;
  const done = new AbortController();
  // A fetch may be shared with a worker of this process, so it is left to run and only the waiting is cut short.
  const timeUp = sleep(timeoutMs * S3_SHARE, done.signal);
  const detailOf = async ({ partition: index, backlog }: GroupHead): Promise<[GroupBacklog, HeadDetail]> => {
    const partition = partitions[index] as Partition;
    // Until a backlog has been handed out, only its last offset is sure to be its group's.
    const first = backlog.attempts > 0 || backlog.failed ? backlog.first : backlog.last;
    const header = partition
      .head({ ...backlog, first }, queue.deadline())
      .then((message) => message.header, ignoreOutage);
    const [failure, message] = await Promise.all([
      withoutS3(queue.deadline(), async (soon) => (await partition.ledger.failures.of([backlog], soon))[0]),
      Promise.race([header, timeUp]),
    ]);
    return [backlog, { failure, message: message ?? undefined }];
  };
  try {
    // The messages may come from a cache, and so prove nothing about S3.
    const [s3Error, ...found] = await Promise.all([probe(queue), ...heads.map(detailOf)]);
    return { heads: new Map(found), s3Error };
  } finally {
    done.abort();
  }
}

/** The errors of those of the last few dead letters that were made since a time, oldest first. */
export async function deadErrorsSince(deadLetters: DeadLetters, since: number, deadline: Deadline): Promise<string[]> {
  const letters = await withoutS3(deadline, (soon) => deadLetters.latest(LETTERS_READ, since, soon));
  return (letters ?? []).map(({ error }) => error);
}

function ignoreOutage(error: unknown): undefined {
  if (!hasCode(error, 'UNAVAILABLE', 'UNAUTHORIZED')) throw error;
}
