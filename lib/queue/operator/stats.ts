import type { Wait } from '../../wait.ts';
import { backlogOf, beginChange, firstUnfinished, frontierOf, isBlocked, nextChange } from '../ledger/ledger.ts';
import { claim, isFull } from '../ledger/search.ts';
import { expire } from '../ledger/settle.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { Stats } from '../types.ts';
import { sum, survey, TRIAL_DEMAND } from './survey.ts';

export async function stats(queue: StoredQueue, wait: Wait, surveying = survey(queue, wait)): Promise<Stats> {
  const [surveys, dead, workers] = await Promise.all([
    surveying,
    queue.deadLetters.count(wait),
    queue.context.zookeeper.stat(queue.paths.workers, wait),
  ]);
  const logs = surveys.flatMap(({ logs, ledger }) => logs.map((log) => ({ ...log, ledger })));
  const oldest = await Promise.all(
    logs.map(async ({ log, ledger, tail }) => {
      const offset = firstUnfinished(ledger, log.priority);
      return (offset < tail.end ? await log.reader.spans.timeOf(offset, wait) : undefined) ?? Infinity;
    }),
  );
  const backlogs = surveys.map(({ ledger, ends }) => backlogOf(ledger, ends));
  const blocked = surveys.flatMap(({ ledger, partition }) => {
    return ledger.lags
      .filter((lag) => isBlocked(lag, queue.settings))
      .map(({ group }) => `${partition.index}/${group}`);
  });
  return {
    waiting: sum(backlogs, ({ waiting }) => waiting),
    inFlight: sum(backlogs, ({ inFlight }) => inFlight),
    delayed: sum(logs, ({ timers }) => timers.messages),
    dead,
    blockedGroups: new Set(blocked).size,
    oldestAgeMs: Math.max(0, (await queue.context.zookeeper.clock(wait)).latest() - Math.min(...oldest)),
    paused: queue.record.paused,
    workers: workers?.numChildren ?? 0,
    buckets: sum(logs, ({ head }) => head.buckets),
  };
}

/** How long until a worker would have something to do: 0 for now, and nothing if that takes an enqueue or an operator. */
export async function nextDueMs(queue: StoredQueue, wait: Wait): Promise<number | undefined> {
  const { settings, record, context, paths } = queue;
  if (record.paused) return undefined;
  const surveys = await survey(queue, wait);
  const present = new Set(await context.zookeeper.children(paths.workers, wait));
  const now = await queue.now(wait);
  const times = surveys.map(({ ledger, ends, logs }) => {
    const change = beginChange(ledger);
    expire(change, (owner) => !present.has(owner), settings, { now, random: Math.random });
    const { loads } = claim(change, TRIAL_DEMAND, { ends, groupAt: () => undefined }, settings, now);
    // In a full ledger, whatever is at the frontier has to wait.
    const unknown = loads.some(({ priority, offset }) => offset < frontierOf(ledger, priority) || !isFull(ledger.lags));
    if (change.changed || unknown || ledger.lags.some(({ state }) => state === 'exhausted')) return now;
    return Math.min(nextChange(ledger, now), ...logs.map(({ timers }) => timers.nextDue ?? Infinity));
  });
  const next = Math.min(...times);
  return next === Infinity ? undefined : Math.max(0, next - now);
}
