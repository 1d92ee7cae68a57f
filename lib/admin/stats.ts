import type { Deadline } from '../core/deadline.ts';
import { LIMITS, MINUTE_MS } from '../core/limits.ts';
import type { Stats } from '../core/types.ts';
import { claim, isFull } from '../ledger/claim.ts';
import {
  beginChange,
  countUnfinished,
  firstUnfinished,
  frontierOf,
  isBlocked,
  type Ledger,
  nextChange,
} from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import { expire } from '../ledger/settle.ts';
import type { Head } from '../storage/bucket.ts';
import type { DeadLetters } from '../storage/dead-letters.ts';
import type { Log, Tail } from '../storage/log.ts';
import type { LogReader } from '../storage/log-reader.ts';
import { countIntents } from '../storage/objects.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { Summary } from '../storage/timers.ts';
import { oldestRetryAt } from '../storage/timers.ts';
import type { Versioned } from '../zookeeper/records.ts';
import { retryOnConflict } from '../zookeeper/records.ts';

/** How long a survey tries to catch a log between two moves of retries. */
const SETTLE_MS = 500;
/** After this many setbacks in a row, and no message finished, a queue counts as failing. */
const FAILING_SETBACKS = 3;

/** A demand for one message, with which to ask the ledger's rules what a worker would get. Their answer is not stored. */
export const TRIAL_DEMAND = {
  batches: 1,
  size: 1,
  terms: () => ({ owner: '', deadline: 0, pulled: true }),
};

/** A partition as a fixed number of reads shows it, however long its backlog. */
export interface Survey {
  partition: Partition;
  ledger: Ledger;
  /** By priority, the offset that the next message will get. */
  ends: number[];
  logs: { log: Log; reader: LogReader; head: Head; tail: Tail; timers: Summary }[];
}

export function survey(partitions: Partition[], deadline: Deadline): Promise<Survey[]> {
  const settleBy = performance.now() + SETTLE_MS;
  const surveyLog = async (reader: LogReader): Promise<Survey['logs'][number]> => {
    const { log } = reader;
    return retryOnConflict('survey a log', deadline, async () => {
      const summary = (): Promise<Versioned<Summary>> => log.timers.summary(deadline);
      const { returned } = log.timers.lastSummary.value;
      const [head, tail, timers] = await Promise.all([log.head(deadline), log.tail(deadline), summary()]);
      // The count of enqueues is the tail less the returned retries, and would fall if the two were of different times.
      const after = timers.value.retries || timers.value.returned ? await summary() : timers;
      const agree = after.value.returned === returned || performance.now() > settleBy;
      return agree ? { log, reader, head: head.value, tail, timers: after.value } : undefined;
    });
  };
  return Promise.all(
    partitions.map(async (partition) => {
      const [{ ledger }, all] = await Promise.all([partition.ledger.read(deadline), partition.logs(deadline)]);
      const logs = await Promise.all(all.map(({ priority }) => surveyLog(partition.reader(priority))));
      const ends: number[] = [];
      for (const { log, tail } of logs) ends[log.priority] = tail.end;
      return { partition, ledger, ends, logs };
    }),
  );
}

export function sum<T>(items: T[], numberOf: (item: T) => number): number {
  return items.reduce((total, item) => total + numberOf(item), 0);
}

export async function stats(
  queue: QueueMetadata,
  surveying: Promise<Survey[]>,
  deadLetters: DeadLetters,
  deadline: Deadline,
): Promise<Stats> {
  const [surveys, dead, workers] = await Promise.all([
    surveying,
    deadLetters.count(deadline),
    queue.stores.zookeeper.stat(queue.paths.workers, deadline),
  ]);
  const logs = surveys.flatMap(({ logs, ledger }) => logs.map((log) => ({ ...log, ledger })));
  const oldest = await Promise.all(
    logs.map(async ({ log, reader, ledger, tail, timers }) => {
      const offset = firstUnfinished(ledger, log.priority);
      const inLog = offset < tail.end ? await reader.index.timeOf(offset, deadline) : undefined;
      return Math.min(inLog ?? Infinity, oldestRetryAt(timers));
    }),
  );
  const counts = surveys.map(({ ledger, ends }) => countUnfinished(ledger, ends));
  const blocked = surveys.flatMap(({ ledger, partition }) => {
    return ledger.backlogs
      .filter((backlog) => isBlocked(backlog, queue.settings))
      .map(({ group }) => `${partition.index}/${group}`);
  });
  return {
    waiting: sum(counts, ({ waiting }) => waiting),
    inFlight: sum(counts, ({ inFlight }) => inFlight),
    delayed: sum(logs, ({ timers }) => timers.messages),
    dead,
    blockedGroups: new Set(blocked).size,
    oldestAgeMs: Math.max(0, (await queue.stores.zookeeper.clock(deadline)).latest() - Math.min(...oldest)),
    paused: queue.record.paused,
    workers: workers?.numChildren ?? 0,
    buckets: sum(logs, ({ head }) => head.buckets),
  };
}

/**
 * Since when every attempt has failed or been handed back, if that is so. Setbacks are forgotten a minute after the last,
 * unless a message of that time is still unfinished.
 */
export function failingSince(ledgers: Ledger[], oldestAt: number, now: number): number | undefined {
  const all = ledgers.map(({ progress }) => progress);
  const finishedAt = Math.max(...all.map((progress) => progress.finishedAt));
  const after = Math.max(finishedAt, Math.min(oldestAt, now - MINUTE_MS) - 1);
  const recent = all.filter(({ lastSetbackAt }) => lastSetbackAt > after);
  if (sum(recent, ({ setbacks }) => setbacks) < FAILING_SETBACKS) return undefined;
  return Math.max(finishedAt, Math.min(...recent.map(({ firstSetbackAt }) => firstSetbackAt)));
}

/** How long until a worker would have something to do: 0 for now, and nothing if that takes an enqueue or an operator. */
export async function nextDueMs(
  queue: QueueMetadata,
  partitions: Partition[],
  deadline: Deadline,
): Promise<number | undefined> {
  const { settings, record, stores, paths } = queue;
  if (record.paused) return undefined;
  const surveys = await survey(partitions, deadline);
  const present = new Set(await stores.zookeeper.children(paths.workers, deadline));
  const now = await queue.now(deadline);
  const times = surveys.map(({ ledger, ends, logs }) => {
    const change = beginChange(ledger);
    expire(change, (owner) => !present.has(owner), settings, { now, random: Math.random });
    const { loads } = claim(change, TRIAL_DEMAND, { ends, groupAt: () => undefined }, settings, now);
    // In a full ledger, whatever is at the frontier has to wait.
    const unknown = loads.some(
      ({ priority, offset }) => offset < frontierOf(ledger, priority) || !isFull(ledger.backlogs),
    );
    if (change.changed || unknown || ledger.backlogs.some(({ state }) => state === 'exhausted')) return now;
    return Math.min(nextChange(ledger, now), ...logs.map(({ timers }) => timers.nextDue ?? Infinity));
  });
  const next = Math.min(...times);
  return next === Infinity ? undefined : Math.max(0, next - now);
}

export interface Gauges extends Stats {
  /** Messages that have ever joined a log, and that a handler has finished. */
  enqueued: number;
  finished: number;
  failedAttempts: number;
  /** How long every attempt has failed, or 0. */
  failingMs: number;
  /** Groups whose next message has failed and is not exhausted. */
  retrying: number;
  oldestLeaseAgeMs: number;
  /** The znodes that grow with use. The keys among them are estimated from one shard. */
  znodes: number;
  /** How full the fullest quota is, from 0 to 1. */
  quotaUsed: number;
}

/** What monitoring wants of a queue, in a fixed number of reads for each of its logs. */
export async function gauges(queue: QueueMetadata, partitions: Partition[], deadLetters: DeadLetters): Promise<Gauges> {
  const deadline = queue.deadline();
  const surveying = survey(partitions, deadline);
  const [figures, surveys, uploads, keyShard] = await Promise.all([
    stats(queue, surveying, deadLetters, deadline),
    surveying,
    countIntents(queue, deadline),
    queue.stores.zookeeper.stat(`${queue.paths.keys}/00`, deadline),
  ]);
  const now = await queue.now(deadline);
  const ledgers = surveys.map(({ ledger }) => ledger);
  const logs = surveys.flatMap((each) => each.logs);
  const backlogs = ledgers.flatMap((ledger) => ledger.backlogs);
  const failed = backlogs.filter((backlog) => backlog.failed);
  const keys = keyShard?.numChildren ?? 0;
  const logZnodes = sum(logs, ({ head, tail, timers }) => head.unfoldedEntries + tail.entries + timers.timers);
  const { buckets, dead, workers } = figures;
  // An attempt that is running may yet succeed, so its time does not count as failing.
  const starts = backlogs.flatMap(({ lease }) => lease?.since ?? []);
  const lastSetbackAt = Math.max(...ledgers.map(({ progress }) => progress.lastSetbackAt));
  const failingUntil = starts.length > 0 ? starts.reduce((a, b) => Math.max(a, b), lastSetbackAt) : now;
  // A survey that could not catch a log between two moves of retries counts too few, and a counter must not fall.
  for (const { log, tail, timers } of logs) log.enqueued = Math.max(log.enqueued, tail.end - (timers.returned ?? 0));
  return {
    ...figures,
    enqueued: sum(logs, ({ log }) => log.enqueued),
    failedAttempts: sum(ledgers, ({ progress }) => progress.failedAttempts),
    failingMs: Math.max(0, failingUntil - (failingSince(ledgers, now - figures.oldestAgeMs, now) ?? Infinity)),
    finished: sum(ledgers, ({ finished }) => finished),
    retrying:
      failed.filter(({ state }) => state === 'ready').length + sum(logs, ({ timers }) => timers.retries?.messages ?? 0),
    oldestLeaseAgeMs: backlogs.reduce((oldest, { lease }) => Math.max(oldest, lease ? now - lease.since : 0), 0),
    znodes: logZnodes + buckets + dead + workers + uploads + failed.length + keys * LIMITS.keyShards,
    quotaUsed: Math.max(
      ...ledgers.map(
        (ledger) => ledger.backlogs.filter((backlog) => backlog.failed || backlog.lease).length / LIMITS.activeGroups,
      ),
      ...ledgers.map((ledger) => ledger.backlogs.length / LIMITS.backlogs),
      ...logs.map(({ timers }) => timers.timers / LIMITS.timers),
      dead / (LIMITS.deadLetterShards * LIMITS.deadLettersPerShard),
      keys / LIMITS.keysPerShard,
      uploads / LIMITS.uploads,
    ),
  };
}
