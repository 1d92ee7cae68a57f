import { presentWorkers } from '../consumer/presence.ts';
import { unlessAborted } from '../core/abort.ts';
import { type Deadline, timeLeft, within } from '../core/deadline.ts';
import { hasCode } from '../core/errors.ts';
import { LIMITS, MINUTE_MS } from '../core/limits.ts';
import { sum } from '../core/sum.ts';
import type { Gauges, Stats } from '../core/types.ts';
import { isFull } from '../ledger/claim.ts';
import {
  countUnfinished,
  firstUnfinished,
  frontierOf,
  isBlocked,
  type Ledger,
  nextChange,
  STRICT_GROUP,
} from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import { bucketStart, type Head } from '../storage/bucket.ts';
import type { Log, Tail } from '../storage/log/log.ts';
import type { LogReader } from '../storage/log/log-reader.ts';
import type { Summary } from '../storage/log/timers.ts';
import type { DeadLetters } from '../storage/messages/dead-letters.ts';
import type { KeyStore } from '../storage/messages/idempotency-keys.ts';
import { countIntents } from '../storage/messages/objects.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { conditionsOf, openAt, tryClaim } from './trial.ts';

/** After this many setbacks in a row, and no message finished, a queue counts as failing. */
const FAILING_SETBACKS = 3;

/** A partition as a fixed number of reads shows it, however long its backlog. */
export interface Survey {
  partition: Partition;
  ledger: Ledger;
  /** By priority, the offset that the next message will get. */
  ends: number[];
  logs: { log: Log; reader: LogReader; head: Head; tail: Tail; timers: Summary }[];
}

export function survey(partitions: Partition[], deadline: Deadline): Promise<Survey[]> {
  const surveyLog = async (reader: LogReader): Promise<Survey['logs'][number]> => {
    const { log } = reader;
    // The timers are read first, so that a message which moves to the log meanwhile is not missed.
    const [timers, head, tail] = await Promise.all([
      log.timers.summary(deadline),
      log.head(deadline),
      log.tail(deadline),
    ]);
    return { log, reader, head: head.value, tail, timers };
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

/** When the oldest unfinished message of a partition joined its log. */
export async function oldestAt({ partition, ledger, ends, logs }: Survey, deadline: Deadline): Promise<number> {
  // Cancelled messages stay in the ledger's ranges until a consumer passes them.
  const { waiting, inFlight } = countUnfinished(ledger, ends);
  const timeOf = async ({ log: { priority }, reader, head, tail }: Survey['logs'][number]): Promise<number> => {
    const offset = firstUnfinished(ledger, priority);
    if (offset >= tail.end || waiting + inFlight === 0) return Infinity;
    const inLog = await reader.index.timeOf(offset, deadline);
    if (inLog !== undefined || offset >= (ledger.copiedTo[priority] ?? 0)) return inLog ?? Infinity;
    // Its bucket is gone, so only its copy can tell. Without S3, it is at least older than the buckets that are left.
    const copy = await withoutS3(deadline, async (soon) => {
      const parked = (await partition.ledger.parked.oldest(ledger.parked, { priority, limit: 1 }, soon)) ?? [];
      const backlogs = ledger.backlogs.filter((backlog) => backlog.priority === priority).concat(parked);
      const [backlog] = backlogs.sort((a, b) => a.first - b.first);
      // A worker shares what is loaded, and would take a range past the copies to hold no other message of the group.
      const to = Math.min((backlog?.last ?? 0) + 1, ledger.copiedTo[priority] ?? 0);
      return backlog && (await partition.copies.load(backlog, backlog.first, to, 1, soon)).messages[0];
    });
    return copy?.header.at ?? bucketStart(head.first);
  };
  return Math.min(...(await Promise.all(logs.map(timeOf))));
}

/** Gives nothing for a read that S3 does not answer in a quarter of the time, since figures are wanted most in an outage. */
export async function withoutS3<T>(
  deadline: Deadline,
  read: (deadline: Deadline) => Promise<T>,
): Promise<T | undefined> {
  const ms = Math.max(0, Math.floor(timeLeft(deadline) / 4));
  const signal = AbortSignal.timeout(ms);
  return unlessAborted(signal, read(within(ms, signal))).catch((error: unknown) => {
    if (!signal.aborted && !hasCode(error, 'UNAVAILABLE', 'UNAUTHORIZED', 'CORRUPT_PAYLOAD')) throw error;
    return undefined;
  });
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
  const logs = surveys.flatMap((each) => each.logs);
  const oldest = await Promise.all(surveys.map((each) => oldestAt(each, deadline)));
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
    blockedGroups: new Set(blocked).size + sum(surveys, ({ ledger }) => ledger.parked.blocked),
    oldestAgeMs: Math.max(0, (await queue.stores.zookeeper.clock(deadline)).latest() - Math.min(...oldest)),
    paused: queue.record.paused,
    ...(queue.record.pausedGroups && { pausedGroups: [...queue.record.pausedGroups] }),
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
  if (queue.record.paused) return undefined;
  const surveys = await survey(partitions, deadline);
  const present = await presentWorkers(queue, deadline);
  const now = await queue.now(deadline);
  const conditions = await conditionsOf(
    queue,
    surveys.map(({ ledger }) => ledger),
    present,
    now,
    deadline,
  );
  const times = surveys.map(({ ledger, ends, logs }) => {
    const { change, loads, limited, expiries } = tryClaim(ledger, { ends, groupAt: () => undefined }, conditions);
    // In a full ledger, whatever is at the frontier has to wait.
    const unknown = loads.some(
      (load) => load.what !== 'groups' || load.offset < frontierOf(ledger, load.priority) || !isFull(ledger.backlogs),
    );
    if (expiries.length > 0 || ledger.backlogs.some(({ state }) => state === 'exhausted')) return now;
    const claimAt = change.changed || unknown || limited ? openAt(conditions) : Infinity;
    return Math.min(claimAt, nextChange(ledger, now), ...logs.map(({ timers }) => timers.nextDue));
  });
  const next = Math.min(...times);
  return next === Infinity ? undefined : Math.max(0, next - now);
}

/** Whether some messages are blocked, and every other unfinished one is known to be behind one of those. */
export async function isAllBlocked(
  { settings }: QueueMetadata,
  partitions: Partition[],
  deadline: Deadline,
): Promise<boolean> {
  const surveys = await survey(partitions, deadline);
  const isStuck = ({ ledger, ends }: Survey): boolean => {
    const blocked = ledger.backlogs.filter((backlog) => isBlocked(backlog, settings));
    const isBehind = (group: string, priority: number): boolean =>
      blocked.some((head) => head.group === group && head.priority >= priority);
    // The group of an unread message is not known, unless there is only one.
    const isUnreadBehind = (priority: number): boolean =>
      settings.ordering === 'strict' && isBehind(STRICT_GROUP, priority);
    return (
      ledger.parked.retrying === 0 &&
      ledger.backlogs.every(({ group, priority, lease }) => !lease && isBehind(group, priority)) &&
      ends.every((end, priority) => end <= frontierOf(ledger, priority) || isUnreadBehind(priority))
    );
  };
  return surveys.every(isStuck) && surveys.some(({ ledger }) => ledger.backlogs.length + ledger.parked.blocked > 0);
}

export interface MeasuredQueue {
  queue: QueueMetadata;
  partitions: Partition[];
  keys: KeyStore;
  deadLetters: DeadLetters;
}

/** What monitoring wants of a queue, in a fixed number of reads for each of its logs. */
export async function gauges(
  { queue, partitions, keys, deadLetters }: MeasuredQueue,
  surveying?: Promise<Survey[]>,
): Promise<Gauges> {
  const deadline = queue.deadline();
  surveying ??= survey(partitions, deadline);
  const others = [keys, ...partitions.flatMap(({ ledger, copies }) => [ledger.failures, ledger.parked, copies])];
  const [figures, surveys, uploads, recentKeys] = await Promise.all([
    stats(queue, surveying, deadLetters, deadline),
    surveying,
    countIntents(queue, deadline),
    keys.parent(deadline),
    ...others.map(({ table }) => table.snapshot(deadline)),
  ]);
  const now = await queue.now(deadline);
  const ledgers = surveys.map(({ ledger }) => ledger);
  const logs = surveys.flatMap((each) => each.logs);
  const backlogs = ledgers.flatMap((ledger) => ledger.backlogs);
  const tables = [deadLetters, ...others, ...logs.map(({ log }) => log.timers)].flatMap(
    ({ table }) => table.last ?? [],
  );
  const entries =
    sum(logs, ({ head, tail }) => head.unfoldedEntries + tail.entries) +
    sum(tables, ({ journal }) => journal.numChildren);
  // `maxConcurrency` is left out, since it holds a queue up for long only if handlers hang.
  const { rateLimit, RateLimited } = (await conditionsOf(queue, ledgers, new Set(), now, deadline)).opensAt;
  const isHeld = backlogs.some(({ heldUntil }) => heldUntil > now) || ledgers.some(({ parked }) => parked.held > 0);
  // An attempt that is running may yet succeed, so its time does not count as failing.
  const starts = backlogs.flatMap(({ lease }) => lease?.since ?? []);
  const lastSetbackAt = Math.max(...ledgers.map(({ progress }) => progress.lastSetbackAt));
  const failingUntil = starts.length > 0 ? starts.reduce((a, b) => Math.max(a, b), lastSetbackAt) : now;
  return {
    ...figures,
    enqueued: sum(logs, ({ tail }) => tail.end),
    failedAttempts: sum(ledgers, ({ progress }) => progress.failedAttempts),
    failingMs: Math.max(0, failingUntil - (failingSince(ledgers, now - figures.oldestAgeMs, now) ?? Infinity)),
    finished: sum(ledgers, ({ finished }) => finished),
    retrying:
      backlogs.filter(({ failed, state }) => failed && state === 'ready').length +
      sum(ledgers, ({ parked }) => parked.retrying - parked.held),
    heldBack: figures.waiting > 0 && (isHeld || Math.max(rateLimit, RateLimited) > now),
    oldestLeaseAgeMs: backlogs.reduce((oldest, { lease }) => Math.max(oldest, lease ? now - lease.since : 0), 0),
    znodes: entries + figures.buckets + figures.workers + uploads + recentKeys.numChildren,
    quotaUsed: Math.max(
      ...ledgers.map(
        (ledger) => ledger.backlogs.filter(({ failed, lease }) => failed || lease).length / LIMITS.activeGroups,
      ),
      ...ledgers.map((ledger) => ledger.backlogs.length / LIMITS.backlogs),
      ...tables.map(({ manifest }) => manifest.runs.length / LIMITS.runs),
      uploads / LIMITS.uploads,
    ),
  };
}
