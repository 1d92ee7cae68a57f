import type { Wait } from '../../wait.ts';
import { type QueueEvent, readHistory } from '../history.ts';
import { firstUnfinished, frontierOf, type Ledger } from '../ledger/ledger.ts';
import { survey } from '../operator/survey.ts';
import type { Settings } from '../settings.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { Summary } from '../timers/timers.ts';
import { listWorkers, type WorkerInfo } from '../worker/presence.ts';
import { readUsage, type Usage } from './quotas.ts';
import { earliest } from './words.ts';

export interface PartitionReading {
  ledger: Ledger;
  writtenAt: number;
  /** By priority, the offset that the next message will get. */
  ends: number[];
  timers: Summary[];
  /** When the oldest message that the drain has not reached joined its log, or else the oldest unfinished one. */
  waitingSince: number | undefined;
}

/** What ZooKeeper holds of a queue, in a number of reads that does not follow its backlog. */
export interface Reading {
  name: string;
  now: number;
  settings: Settings;
  paused: boolean;
  partitions: PartitionReading[];
  workers: WorkerInfo[];
  usage: Usage;
  history: QueueEvent[];
}

export async function readQueue(queue: StoredQueue, wait: Wait): Promise<Reading> {
  const [partitions, usage, events] = await Promise.all([
    readPartitions(queue, wait),
    readUsage(queue, wait),
    readHistory(queue, wait),
  ]);
  // After the ledgers, so that a worker that has just come is not taken for the dead owner of its first lease.
  const workers = await listWorkers(queue, wait);
  const now = (await queue.context.zookeeper.clock(wait)).latest();
  const { name, settings, record } = queue;
  return { name, now, settings, paused: record.paused, partitions, workers, usage, history: events };
}

async function readPartitions(queue: StoredQueue, wait: Wait): Promise<PartitionReading[]> {
  const readings = (await survey(queue, wait)).map(async ({ partition, ledger, ends, logs }) => {
    const [stat, ...times] = await Promise.all([
      queue.context.zookeeper.stat(partition.paths.ledger, wait),
      ...logs.map(({ log, tail }) => {
        const offsets = [frontierOf(ledger, log.priority), firstUnfinished(ledger, log.priority)];
        const offset = offsets.find((each) => each < tail.end);
        return offset === undefined ? undefined : log.reader.spans.timeOf(offset, wait);
      }),
    ]);
    const timers = logs.map((log) => log.timers);
    return { ledger, writtenAt: stat?.mtime ?? 0, ends, timers, waitingSince: earliest(times) };
  });
  return Promise.all(readings);
}
