import { sum } from '../../core/sum.ts';
import { isFull } from '../../ledger/claim.ts';
import { hasEnded } from '../../ledger/intervene.ts';
import { countUnfinished, type GroupBacklog, isBlocked } from '../../ledger/ledger.ts';
import { failingSince } from '../stats.ts';
import { type Trial, tryClaim } from '../trial.ts';
import { earliest } from '../wording.ts';
import { type HeldHead, limitOn } from './limits.ts';
import type { GroupHead, PartitionState, QueueState } from './read.ts';

/** How many messages of each kind are looked up and named. */
export const NAMED = 5;

/** A queue's state, sorted by what holds each message. Each list of heads is oldest first. */
export interface Assessment {
  waiting: number;
  inFlight: number;
  delayed: number;
  /** How many parked groups of each kind there are beyond those in the lists. A held one counts until it is recalled. */
  unlisted: { blocked: number; failing: number; held: number };
  /** Since when every attempt has failed or been handed back, if that is so. */
  failingSince: number | undefined;
  /** Since when a worker with room could have taken something, if it could now. */
  readySince: number | undefined;
  /** The partitions whose ledger has no room for a group that is waiting. */
  full: number[];
  /** Some messages could start but for a limit of the whole queue. */
  limited: boolean;
  /** The backlogs that wait for a limit of their group. */
  held: HeldHead[];
  hung: GroupHead[];
  blocked: GroupHead[];
  failing: GroupHead[];
  running: GroupHead[];
}

type Standing = 'hung' | 'blocked' | 'failing' | 'running';

export function assess(queueState: QueueState, hungAfterMs: number): Assessment {
  const { partitions, settings, now } = queueState;
  const { conditions } = queueState;
  const { present } = conditions;
  // Unread messages count as new groups.
  const trials = partitions.map(({ ledger, ends }) => tryClaim(ledger, { ends, groupAt: () => null }, conditions));
  const standingOf = (backlog: GroupBacklog): Standing | undefined => {
    const { lease } = backlog;
    if (!lease && isBlocked(backlog, settings)) return 'blocked';
    if (!lease) return backlog.failed && backlog.state === 'ready' ? 'failing' : undefined;
    if (hasEnded(lease, present, now)) return undefined;
    if (now - lease.since >= hungAfterMs) return 'hung';
    // A target that times out spends most of its outage in the middle of an attempt.
    return backlog.failed && settings.target ? 'failing' : 'running';
  };

  const heads: Record<Standing, GroupHead[]> = { hung: [], blocked: [], failing: [], running: [] };
  const unlisted = {
    blocked: sum(partitions, ({ ledger }) => ledger.parked.blocked),
    failing: sum(partitions, ({ ledger }) => ledger.parked.retrying - ledger.parked.held),
    held: sum(partitions, ({ ledger }) => ledger.parked.held),
  };
  const held: HeldHead[] = [];
  for (const [partition, { ledger, parked }] of partitions.entries()) {
    /** Puts a backlog in the list for what holds it, and gives whether there is one. */
    const list = (backlog: GroupBacklog): boolean => {
      const standing = standingOf(backlog);
      const limit = standing === 'blocked' ? undefined : limitOn(backlog, ledger, conditions);
      if (limit) held.push({ partition, backlog, limit });
      else if (standing) heads[standing].push({ partition, backlog });
      return (limit ?? standing) !== undefined;
    };
    ledger.backlogs.forEach(list);
    const listed = new Map<string, keyof typeof unlisted>();
    for (const backlog of parked) {
      if (!list(backlog) || listed.get(backlog.group) === 'blocked') continue;
      // This is the count that the ledger has the group in, which may not be the list that it is in now.
      if (backlog.state === 'blocked') listed.set(backlog.group, 'blocked');
      else if (backlog.heldUntil > 0) listed.set(backlog.group, 'held');
      else if (backlog.failed && !listed.has(backlog.group)) listed.set(backlog.group, 'failing');
    }
    for (const kind of listed.values()) unlisted[kind] = Math.max(0, unlisted[kind] - 1);
  }
  for (const list of Object.values(heads)) {
    list.sort(({ backlog: a }, { backlog: b }) => (a.lease?.since ?? 0) - (b.lease?.since ?? 0) || a.first - b.first);
  }
  const counts = partitions.map(({ ledger, ends }) => countUnfinished(ledger, ends));
  const timers = partitions.flatMap((partition) => partition.timers);

  return {
    ...heads,
    waiting: sum(counts, ({ waiting }) => waiting),
    inFlight: sum(counts, ({ inFlight }) => inFlight),
    delayed: sum(timers, ({ messages }) => messages),
    unlisted,
    limited: trials.some(({ limited }) => limited),
    held: held.sort((a, b) => a.backlog.first - b.backlog.first),
    failingSince: failingSince(
      partitions.map(({ ledger }) => ledger),
      earliest(partitions.map(({ oldestAt }) => oldestAt)) ?? now,
      now,
    ),
    readySince: earliest(
      partitions.map((partition, index) => readySince(partition, trials[index] as Trial, queueState)),
    ),
    full: partitions.flatMap(({ ledger, ends }, index) => {
      const unread = ends.some((end, priority) => end > (ledger.frontiers[priority] ?? 0));
      return unread && isFull(ledger.backlogs) ? index : [];
    }),
  };
}

/** The heads that a diagnosis names, and so has to look up. */
export function shortlist({ hung, blocked, failing, running, held }: Assessment): GroupHead[] {
  return [hung, blocked, failing, running, held.filter(({ limit }) => limit !== 'paused')].flatMap((heads) =>
    heads.slice(0, NAMED),
  );
}

/** Since when a worker could have taken something, by the ledger's own rules. */
function readySince(
  partition: PartitionState,
  { claims, loads, expiries }: Trial,
  { settings, now }: QueueState,
): number | undefined {
  const { ledger, timers, writtenAt, waitingSince = 0 } = partition;
  const [part] = claims[0]?.parts ?? [];
  const toRetire = ledger.backlogs.some((backlog) => backlog.state === 'exhausted' && !isBlocked(backlog, settings));
  if (!part && loads.length === 0 && !toRetire && expiries.length === 0) {
    return earliest(timers.map(({ nextDue }) => (nextDue <= now ? nextDue : undefined)));
  }
  const retryAt = ledger.backlogs.find(
    (backlog) => backlog.group === part?.group && backlog.priority === part.priority,
  )?.retryAt;
  return Math.min(
    now,
    Math.max(
      writtenAt,
      waitingSince,
      retryAt ?? (part || ledger.parked.nextRetryAt > now ? 0 : ledger.parked.nextRetryAt),
    ),
  );
}
