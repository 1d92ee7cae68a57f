import type { Wait } from '../../wait.ts';
import { LIMITS } from '../limits.ts';
import { stats } from '../operator/stats.ts';
import { sum, survey } from '../operator/survey.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { Stats } from '../types.ts';

export interface Gauges extends Stats {
  /** Messages that have ever joined a log, and that a handler has finished. */
  enqueued: number;
  finished: number;
  /** Groups whose next message has failed and is not exhausted. */
  retrying: number;
  oldestLeaseAgeMs: number;
  /** Those that grow with use. The keys among them are estimated from one shard. */
  znodes: number;
  /** Of the quota that is nearest to full, from 0 to 1. */
  quotaUsed: number;
}

/** What monitoring wants of a queue, in a fixed number of reads for each of its logs. */
export async function gauges(queue: StoredQueue, wait: Wait): Promise<Gauges> {
  const surveying = survey(queue, wait);
  const [figures, surveys, uploads, keyShard] = await Promise.all([
    stats(queue, wait, surveying),
    surveying,
    queue.objects.count(wait),
    queue.context.zookeeper.stat(`${queue.paths.keys}/00`, wait),
  ]);
  const now = await queue.now(wait);
  const ledgers = surveys.map(({ ledger }) => ledger);
  const logs = surveys.flatMap((each) => each.logs);
  const lags = ledgers.flatMap((ledger) => ledger.lags);
  const failed = lags.filter((lag) => lag.failed);
  const keys = keyShard?.numChildren ?? 0;
  const logZnodes = sum(logs, ({ head, tail, timers }) => head.unfoldedEntries + tail.entries + timers.timers);
  const { buckets, dead, workers } = figures;
  return {
    ...figures,
    enqueued: sum(logs, ({ tail }) => tail.end),
    finished: sum(ledgers, ({ finished }) => finished),
    retrying: failed.filter(({ state }) => state === 'ready').length,
    oldestLeaseAgeMs: lags.reduce((oldest, { lease }) => Math.max(oldest, lease ? now - lease.since : 0), 0),
    znodes: logZnodes + buckets + dead + workers + uploads + failed.length + keys * LIMITS.keyShards,
    quotaUsed: Math.max(
      ...ledgers.map((ledger) => ledger.lags.filter((lag) => lag.failed || lag.lease).length / LIMITS.activeGroups),
      ...ledgers.map((ledger) => ledger.lags.length / LIMITS.lags),
      ...logs.map(({ timers }) => timers.timers / LIMITS.timers),
      dead / (LIMITS.deadLetterShards * LIMITS.deadLettersPerShard),
      keys / LIMITS.keysPerShard,
      uploads / LIMITS.uploads,
    ),
  };
}
