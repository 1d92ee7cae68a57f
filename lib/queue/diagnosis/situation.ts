import { backlogOf, beginChange, isBlocked, type Lag } from '../ledger/ledger.ts';
import { claim, isFull } from '../ledger/search.ts';
import { expire } from '../ledger/settle.ts';
import { sum, TRIAL_DEMAND } from '../operator/survey.ts';
import type { PartitionReading, Reading } from './reading.ts';
import { earliest } from './words.ts';

/** How many messages of each kind are looked up and named. */
export const NAMED = 5;

export interface Head {
  partition: number;
  lag: Lag;
}

/** A reading, sorted by what holds each message. Each list of heads is oldest first. */
export interface Situation {
  waiting: number;
  inFlight: number;
  delayed: number;
  /** Since when a worker with room could have taken something, if it could now. */
  readySince: number | undefined;
  /** The partitions whose ledger has no room for a group that is waiting. */
  full: number[];
  hung: Head[];
  blocked: Head[];
  failing: Head[];
  running: Head[];
}

type Standing = 'hung' | 'blocked' | 'failing' | 'running';

export function assess(reading: Reading, hungAfterMs: number): Situation {
  const { partitions, settings, now } = reading;
  const present = new Set(reading.workers.map(({ id }) => id));
  const standingOf = (lag: Lag): Standing | undefined => {
    const { lease } = lag;
    if (!lease && isBlocked(lag, settings)) return 'blocked';
    if (!lease) return lag.failed && lag.state === 'ready' ? 'failing' : undefined;
    const ended = (lease.deadline > 0 && lease.deadline <= now) || (!lease.pulled && !present.has(lease.owner));
    if (ended) return undefined;
    if (now - lease.since >= hungAfterMs) return 'hung';
    // A target that times out spends most of its outage in the middle of an attempt.
    return lag.failed && settings.target ? 'failing' : 'running';
  };

  const heads: Record<Standing, Head[]> = { hung: [], blocked: [], failing: [], running: [] };
  for (const [partition, { ledger }] of partitions.entries()) {
    for (const lag of ledger.lags) {
      const standing = standingOf(lag);
      if (standing) heads[standing].push({ partition, lag });
    }
  }
  for (const list of Object.values(heads)) {
    list.sort(({ lag: a }, { lag: b }) => (a.lease?.since ?? 0) - (b.lease?.since ?? 0) || a.first - b.first);
  }
  const backlogs = partitions.map(({ ledger, ends }) => backlogOf(ledger, ends));
  return {
    ...heads,
    waiting: sum(backlogs, ({ waiting }) => waiting),
    inFlight: sum(backlogs, ({ inFlight }) => inFlight),
    delayed: sum(partitions, ({ timers }) => sum(timers, ({ messages }) => messages)),
    readySince: earliest(partitions.map((partition) => readySince(partition, reading, present))),
    full: partitions.flatMap(({ ledger, ends }, index) => {
      const unread = ends.some((end, priority) => end > (ledger.frontiers[priority] ?? 0));
      return unread && isFull(ledger.lags) ? index : [];
    }),
  };
}

/** The heads that a diagnosis names, and so has to look up. */
export function shortlist({ hung, blocked, failing, running }: Situation): Head[] {
  return [hung, blocked, failing, running].flatMap((heads) => heads.slice(0, NAMED));
}

/** It asks the ledger's own rules, as a worker would, and takes each unread message for one of a new group. */
function readySince(partition: PartitionReading, { settings, now }: Reading, present: Set<string>): number | undefined {
  const { ledger, ends, timers, writtenAt, waitingSince = 0 } = partition;
  const change = beginChange(ledger);
  const expiries = expire(change, (owner) => !present.has(owner), settings, { now, random: () => 0 });
  const [part] = claim(change, TRIAL_DEMAND, { ends, groupAt: () => null }, settings, now).claims[0]?.parts ?? [];
  const toRetire = ledger.lags.some((lag) => lag.state === 'exhausted' && !isBlocked(lag, settings));
  if (!part && !toRetire && expiries.length === 0) {
    return earliest(timers.map(({ nextDue }) => (nextDue !== null && nextDue <= now ? nextDue : undefined)));
  }
  const retryAt = ledger.lags.find((lag) => lag.group === part?.group && lag.priority === part.priority)?.retryAt;
  return Math.min(now, Math.max(writtenAt, waitingSince, retryAt ?? 0));
}
