import type { Context } from '../context.ts';
import { BucketlineError, hasCode } from '../errors.ts';
import { quote } from '../input.ts';
import { type Wait, within } from '../wait.ts';
import { createRecord, readRecord, untilWon, type Versioned } from '../znodes.ts';
import type { Op, ReadOptions } from '../zookeeper/index.ts';
import { DATA, newId, partitionPaths, QUEUES, queuePaths } from './layout.ts';
import { encodeLedger } from './ledger/codec.ts';
import { emptyLedger } from './ledger/ledger.ts';
import { LIMITS } from './limits.ts';
import { differences, type Settings } from './settings.ts';
import type { QueueInfo } from './types.ts';

/**
 * A queue's settings, kept under its id, which is never used again. Every transaction on the queue checks this
 * record's version, so none acts on old settings or on a deleted queue.
 */
export interface QueueRecord {
  id: string;
  name: string;
  s3Bucket: string;
  createdAt: number;
  settings: Settings;
  paused: boolean;
  /** Makes the record a tombstone, which lets the sweeper delete what the queue stored. */
  deletedAt?: number;
}

/** Written with every change to a queue's record, so that one watch covers all queues. */
export const TOUCH_CATALOG: Op = { op: 'set', path: QUEUES };

export function notFound(name: string): BucketlineError {
  return new BucketlineError(
    'NOT_FOUND',
    `Queue ${quote(name)} does not exist. Create it with createQueue() or "bucketline create ${name}".`,
  );
}

export function infoOf({ name, settings, paused, createdAt }: QueueRecord): QueueInfo {
  return { name, settings: structuredClone(settings), paused, createdAt: new Date(createdAt) };
}

export async function findQueue(
  { zookeeper }: Context,
  name: string,
  options: ReadOptions,
): Promise<Versioned<QueueRecord> | undefined> {
  const pointer = await readRecord<{ id: string }>(zookeeper, `${QUEUES}/${name}`, options);
  const record = pointer && (await readRecord<QueueRecord>(zookeeper, queuePaths(pointer.value.id).record, options));
  return record?.value.deletedAt === undefined ? record : undefined;
}

/** Gives whether this call made the queue. */
export async function createQueue(context: Context, name: string, settings: Settings, wait: Wait): Promise<boolean> {
  const { zookeeper, payloads } = context;
  const id = newId();
  let doubtful = false;
  const attempt = async (): Promise<boolean | undefined> => {
    const existing = (await findQueue(context, name, { ...wait, fresh: doubtful }))?.value;
    if (existing) {
      requireSame(existing, settings);
      return existing.id === id;
    }
    await Promise.all([zookeeper.ensure(QUEUES, wait), zookeeper.ensure(DATA, wait)]);
    await requireRoom(context, wait);
    const createdAt = (await zookeeper.clock(wait)).earliest();
    const record = { id, name, s3Bucket: payloads.bucket, createdAt, settings, paused: false };
    const commit = await zookeeper.commit(creation(record), wait);
    doubtful = commit.outcome === 'unknown';
    return commit.outcome === 'committed' || undefined;
  };
  return untilWon(`create queue ${quote(name)}`, wait, attempt).catch((cause: unknown) => {
    if (!doubtful || !hasCode(cause, 'UNAVAILABLE')) throw cause;
    throw new BucketlineError('OUTCOME_UNKNOWN', `Queue ${quote(name)} may have been created. Try again.`, { cause });
  });
}

export async function* listQueues(context: Context, after = ''): AsyncIterable<QueueInfo> {
  const wait = (): Wait => within(context.timeoutMs);
  const all = (await context.zookeeper.children(QUEUES, { ...wait(), fresh: true })) ?? [];
  const names = all.filter((name) => name > after);
  while (names.length > 0) {
    const records = await Promise.all(names.splice(0, 100).map((name) => findQueue(context, name, wait())));
    for (const record of records) if (record) yield infoOf(record.value);
  }
}

async function requireRoom({ zookeeper }: Context, wait: Wait): Promise<void> {
  const [names, records] = await Promise.all([zookeeper.stat(QUEUES, wait), zookeeper.stat(DATA, wait)]);
  if ((names?.numChildren ?? 0) >= LIMITS.queues) {
    throw new BucketlineError('OVERLOADED', `One root holds at most ${LIMITS.queues} queues. Use another root.`);
  }
  if ((records?.numChildren ?? 0) >= 2 * LIMITS.queues) {
    throw new BucketlineError(
      'OVERLOADED',
      `One root holds at most ${2 * LIMITS.queues} queues, counting those deleted in the last day. ` +
        'Wait until a sweep has forgotten some, or use another root.',
    );
  }
}

function requireSame({ name, settings: stored }: QueueRecord, wanted: Settings): void {
  const different = differences(stored, wanted);
  if (different.length === 0) return;
  throw new BucketlineError(
    'CONFLICT',
    `Queue ${quote(name)} exists with another ${different.join(', ')}. Give the same settings, or update the queue.`,
  );
}

function creation(record: QueueRecord): Op[] {
  const paths = queuePaths(record.id);
  const folders = (...all: string[]): Op[] => all.map((path) => ({ op: 'create', path }));
  const partitions = Array.from({ length: record.settings.partitions }, (_, index) => partitionPaths(paths, index));
  return [
    createRecord(`${QUEUES}/${record.name}`, { id: record.id }),
    TOUCH_CATALOG,
    createRecord(paths.record, record),
    createRecord(paths.history, []),
    ...folders(paths.partitions, paths.workers, paths.keys, paths.objects, paths.dead),
    ...partitions.flatMap(({ root, ledger, failures, logs, timers, idle }): Op[] => [
      ...folders(root, failures, logs, timers, idle),
      { op: 'create', path: ledger, data: encodeLedger(emptyLedger()) },
    ]),
  ];
}
