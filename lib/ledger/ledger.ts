import type { FailureText } from '../core/handler-errors.ts';
import type { Settings } from '../core/settings.ts';

export const PRIORITIES = 10;

/** A backlog's first messages, held by one consumer. */
export interface Lease {
  owner: string;
  token: number;
  /** How many messages it covers, and the offset of the last. */
  count: number;
  last: number;
  since: number;
  /** 0 if it lasts as long as its owner. */
  deadline: number;
  /** Its owner has no session and so no presence: only the deadline ends it. */
  pulled: boolean;
}

/**
 * The unfinished messages of one group and priority that the frontier has passed. A group finishes in order, so they
 * are all of the group's messages from `first` to `last`, and a million of them cost no more than one.
 */
export interface GroupBacklog {
  group: string;
  priority: number;
  /** None of them is before this. Once the backlog has been leased, it is the first of them: its head. */
  first: number;
  last: number;
  count: number;
  /** An exhausted head waits for a worker to block its group or to move it to the dead letters. */
  state: 'ready' | 'exhausted' | 'blocked';
  /** How often the head was handed out, and how many of those times do not count against it. */
  attempts: number;
  excused: number;
  /** This many of the first messages were held by a worker that died. */
  suspects: number;
  /** 0 until they are held at a second death. From then on, how many suspects shared the last one. */
  diedAmong: number;
  /** When the head may be handed out again. For an exhausted one, when any worker may retire it. */
  retryAt: number;
  /** The head's last error is stored under `failures/`. */
  failed: boolean;
  lease: Lease | undefined;
  /** Offsets that were purged while the messages before them were leased. `from` follows the last of those. */
  gap: { from: number; to: number } | undefined;
}

/** Whether a partition is getting anywhere. Only monitoring and `why` read it. */
export interface Progress {
  failedAttempts: number;
  /** When a message was last finished, or 0. */
  finishedAt: number;
  /** How many times since then a lease has ended with nothing finished, and the first and last of those times. */
  setbacks: number;
  firstSetbackAt: number;
  lastSetbackAt: number;
}

/** Who holds what in a partition, and what is finished. */
export interface Ledger {
  /** The last fencing token given out. */
  token: number;
  finished: number;
  progress: Progress;
  /** For each priority: every message before this offset is finished or belongs to a backlog. */
  frontiers: number[];
  backlogs: GroupBacklog[];
}

export interface Failure extends FailureText {
  /** The message's id, which a worker that takes over from another does not know. */
  id?: string;
}

export type Policy = Pick<Settings, 'ordering' | 'maxAttempts' | 'retryDelayMs' | 'maxRetryDelayMs'>;

/** A ledger being changed, with what must be stored beside it. The rules write to it, and never to the original. */
export interface Change {
  ledger: Ledger;
  changed: boolean;
  /** New failures, by the name of their backlog. */
  failures: Map<string, Failure>;
}

/** The one group of a strict queue. */
export const STRICT_GROUP = '';

export function emptyLedger(): Ledger {
  const progress = { failedAttempts: 0, finishedAt: 0, setbacks: 0, firstSetbackAt: 0, lastSetbackAt: 0 };
  return { token: 0, finished: 0, progress, frontiers: new Array<number>(PRIORITIES).fill(0), backlogs: [] };
}

export function beginChange({ token, finished, progress, frontiers, backlogs }: Ledger): Change {
  const ledger = {
    token,
    finished,
    progress: { ...progress },
    frontiers: [...frontiers],
    backlogs: backlogs.map((backlog) => ({ ...backlog })),
  };
  return { ledger, changed: false, failures: new Map() };
}

export function newBacklog(group: string, priority: number, offset: number): GroupBacklog {
  return {
    group,
    priority,
    first: offset,
    last: offset,
    count: 1,
    state: 'ready',
    attempts: 0,
    excused: 0,
    suspects: 0,
    diedAmong: 0,
    retryAt: 0,
    failed: false,
    lease: undefined,
    gap: undefined,
  };
}

/** The group of a message that has none to keep order with: any in a `none` queue, or one whose group is lost. */
export function soloGroup(priority: number, offset: number): string {
  return `#${priority}.${offset}`;
}

export function isSolo({ group }: GroupBacklog): boolean {
  return group.startsWith('#');
}

export function backlogName({ priority, group }: Pick<GroupBacklog, 'priority' | 'group'>): string {
  return `${priority}-${group}`;
}

export function frontierOf(ledger: Ledger, priority: number): number {
  return ledger.frontiers[priority] ?? 0;
}

/** Every message of a priority before this offset is finished. */
export function firstUnfinished(ledger: Ledger, priority: number): number {
  const backlogs = ledger.backlogs.filter((backlog) => backlog.priority === priority);
  return backlogs.reduce((lowest, backlog) => Math.min(lowest, backlog.first), frontierOf(ledger, priority));
}

/** `ends` has each log's next offset, by priority. */
export function countUnfinished(ledger: Ledger, ends: number[]): { waiting: number; inFlight: number } {
  let waiting = ends.reduce((sum, end, priority) => sum + Math.max(0, end - frontierOf(ledger, priority)), 0);
  let inFlight = 0;
  for (const { count, lease } of ledger.backlogs) {
    waiting += Math.max(0, count - (lease?.count ?? 0));
    inFlight += lease?.count ?? 0;
  }
  return { waiting, inFlight };
}

/** Whether a backlog needs an operator, counting an exhausted one that is about to. */
export function isBlocked({ state }: GroupBacklog, { onExhausted }: Pick<Settings, 'onExhausted'>): boolean {
  return state === 'blocked' || (state === 'exhausted' && onExhausted === 'block');
}

/**
 * A worker that misses a lease's deadline is either stuck or cut off, and only its session's timeout can tell which.
 * The first such lease of a message is therefore ended at no cost. A later one, or that of its last attempt, is longer
 * by that timeout, and is charged if its worker is still present.
 */
export function isChargedAtDeadline({ attempts, excused }: GroupBacklog, { maxAttempts }: Policy): boolean {
  return excused > 0 || attempts >= maxAttempts;
}

/** When a retry or a deadline next makes the rules decide otherwise. */
export function nextChange({ backlogs }: Ledger, now: number): number {
  return backlogs.reduce((next, { lease, retryAt }) => {
    const at = lease ? lease.deadline : retryAt;
    return at > now ? Math.min(next, at) : next;
  }, Infinity);
}
