import type { Wait } from '../../wait.ts';
import type { Ledger } from '../ledger/ledger.ts';
import type { Head } from '../log/bucket.ts';
import type { Log, Tail } from '../log/log.ts';
import type { Partition } from '../partition.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { Summary } from '../timers/timers.ts';

/** One message for nobody: for asking the ledger's rules what a worker would get, without storing their answer. */
export const TRIAL_DEMAND = {
  batches: 1,
  size: 1,
  suspects: 1,
  terms: () => ({ owner: '', deadline: 0, pulled: true }),
};

/** A partition as a fixed number of reads shows it, however long its backlog. */
export interface Survey {
  partition: Partition;
  ledger: Ledger;
  /** By priority, the offset that the next message will get. */
  ends: number[];
  logs: { log: Log; head: Head; tail: Tail; timers: Summary }[];
}

export function survey(queue: StoredQueue, wait: Wait): Promise<Survey[]> {
  const surveyLog = async (log: Log): Promise<Survey['logs'][number]> => {
    const [head, tail, timers] = await Promise.all([log.head(wait), log.tail(wait), log.timers.summary(wait)]);
    return { log, head: head.value, tail, timers: timers.value };
  };
  return Promise.all(
    queue.partitions.map(async (partition) => {
      const [{ ledger }, all] = await Promise.all([partition.ledger.read(wait), partition.logs(wait)]);
      const logs = await Promise.all(all.map(surveyLog));
      const ends: number[] = [];
      for (const { log, tail } of logs) ends[log.priority] = tail.end;
      return { partition, ledger, ends, logs };
    }),
  );
}

export function sum<T>(items: T[], numberOf: (item: T) => number): number {
  return items.reduce((total, item) => total + numberOf(item), 0);
}
