import { crc32 } from 'node:zlib';
import type { FailureText } from '../core/handler-errors.ts';
import type { Settings } from '../core/settings.ts';
import type { Starts } from './rates.ts';

export const PRIORITIES = 10;
/** The `heldUntil` of a paused group. It is the highest time that a parked group's row can have. */
export const UNTIL_RESUMED = 10 ** 14 - 1;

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

/** A message that a receive has handed out. `receipts.ts` has the rules. */
export interface Receipt {
  offset: number;
  /** How often it was received, and when first. */
  receives: number;
  firstAt: number;
  /** The token of its last receive, and when that stops hiding it. */
  token: number;
  visibleAt: number;
  /** It is finished, though a message before it is not. */
  deleted: boolean;
}

/**
 * The unfinished messages of one group and priority that the frontier has passed. A group finishes in order, so they
 * are all of the group's messages from `first` to `last`, and a million of them cost no more than one.
 *
 * In a `none` queue each message that starts has a backlog of its own. Only those that wait for their group's limits share
 * one, which is never leased: its first message is split off when it may start.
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
  /** Once the head has failed: since when, and the tag under which its last error is stored. */
  failed: { since: number; tag: number } | undefined;
  lease: Lease | undefined;
  /** Offsets that were purged while the messages before them were leased. `from` follows the last of those. */
  gap: { from: number; to: number } | undefined;
  /** Of its first messages, as far as receives have come. The list is replaced and never changed in place. */
  receipts?: Receipt[];
  /** Above 0 while its group's limits hold it back: when to ask them again, should it be parked. */
  heldUntil: number;
  /** Of a message on its own in a `none` queue: the key of its group, once that has mattered. */
  of: string | undefined;
}

/** What `groupRateLimit` and `RateLimited` have to remember of a group. It is replaced and never changed in place. */
export interface Throttle {
  group: string;
  starts: Starts;
  heldUntil: number;
  /** From then on it says nothing. It never falls, so an older throttle of the group has run out by then too. */
  expiresAt: number;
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

/** The groups that have left the ledger, in sum. Like `copiedTo`, it is replaced and never changed in place. */
export interface Parked {
  /** Counts the writes to their table. */
  version: number;
  groups: number;
  blocked: number;
  /** Those that will be recalled at some time, and how many of these wait for their limits and not for a retry. */
  retrying: number;
  held: number;
  /** Backlogs whose messages were all cancelled. In `logs` each counts as one message, so that its bounds are kept. */
  empty: number;
  /** No parked retry is due before this. */
  nextRetryAt: number;
  /** The time from which parked retries have earned starts ahead of new messages. */
  creditAt: number;
  /** By priority: their messages, and bounds on the offsets of those. */
  logs: ({ messages: number; first: number; last: number } | undefined)[];
}

/** What is known of the parked groups. Each call gives nothing until what it needs has been loaded. */
export interface ParkedView {
  /** A group that is not parked has no backlogs. */
  backlogsOf(group: string): GroupBacklog[] | undefined;
  /** It gives `null` for a group that has none in the table. */
  throttleOf(group: string): Throttle | null | undefined;
  retries(priority: number): Retries | undefined;
}

/** Every parked group that can run at one priority before `until`, and perhaps some more, soonest first. */
export interface Retries {
  groups: [group: string, at: number][];
  until: number;
}

export const NOTHING_PARKED: Parked = {
  version: 0,
  groups: 0,
  blocked: 0,
  retrying: 0,
  held: 0,
  empty: 0,
  nextRetryAt: Infinity,
  creditAt: 0,
  logs: Array.from({ length: PRIORITIES }, () => undefined),
};

/** Who holds what in a partition, and what is finished. */
export interface Ledger {
  /** The last fencing token given out. */
  token: number;
  finished: number;
  progress: Progress;
  /** For each priority: every message before this offset is finished or belongs to a backlog, here or parked. */
  frontiers: number[];
  /** For each priority: every unfinished message before this offset has a copy, and no longer needs its bucket. */
  copiedTo: number[];
  /** Above 0 if some copies may be of messages that have gone since. */
  staleCopies: number;
  /** How many messages have ever been cancelled in the logs, and by priority how many of those the frontier has yet to pass. */
  cancelled: { count: number; ahead: number[] };
  parked: Parked;
  throttles: Throttle[];
  /** When the last throttle in the table of parked groups runs out, or 0. */
  throttledUntil: number;
  backlogs: GroupBacklog[];
}

export interface Failure extends FailureText {
  /** The message's id, which a worker that takes over from another does not know. */
  id?: string;
}

export type Policy = Pick<
  Settings,
  'ordering' | 'maxAttempts' | 'retryDelayMs' | 'maxRetryDelayMs' | 'rateLimit' | 'groupConcurrency' | 'groupRateLimit'
>;

/** A ledger being changed, with what must be stored beside it. The rules write to it, and never to the original. */
export interface Change {
  ledger: Ledger;
  changed: boolean;
  /** New failures, by the name of their backlog. */
  failures: Map<string, Failure & { at: number }>;
  /** For each group that it has recalled or parked, the backlogs that were parked before, and those that are now. */
  moved: Map<string, { before: GroupBacklog[]; after: GroupBacklog[] }>;
  /** The throttles that leave the ledger for the table, by group. */
  shed: Map<string, Throttle>;
}

/** The one group of a strict queue. */
export const STRICT_GROUP = '';

export function emptyLedger(): Ledger {
  const progress = { failedAttempts: 0, finishedAt: 0, setbacks: 0, firstSetbackAt: 0, lastSetbackAt: 0 };
  const zeros = (): number[] => new Array<number>(PRIORITIES).fill(0);
  return {
    token: 0,
    finished: 0,
    progress,
    frontiers: zeros(),
    copiedTo: zeros(),
    staleCopies: 0,
    cancelled: { count: 0, ahead: zeros() },
    parked: NOTHING_PARKED,
    throttles: [],
    throttledUntil: 0,
    backlogs: [],
  };
}

export function beginChange({
  token,
  finished,
  progress,
  frontiers,
  copiedTo,
  staleCopies,
  cancelled,
  parked,
  throttles,
  throttledUntil,
  backlogs,
}: Ledger): Change {
  const ledger = {
    token,
    finished,
    progress: { ...progress },
    frontiers: [...frontiers],
    copiedTo,
    staleCopies,
    cancelled,
    parked,
    throttles,
    throttledUntil,
    backlogs: backlogs.map(copyOf),
  };
  return { ledger, changed: false, failures: new Map(), moved: new Map(), shed: new Map() };
}

/** A ledger's backlogs from before or after a change, with the parked ones of the groups that the change has moved. */
export function withMoved({ backlogs }: Ledger, { moved }: Change, side: 'before' | 'after'): GroupBacklog[] {
  return moved.size === 0 ? backlogs : backlogs.concat([...moved.values()].flatMap((move) => move[side]));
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
    retryAt: 0,
    diedAmong: 0,
    failed: undefined,
    lease: undefined,
    gap: undefined,
    receipts: undefined,
    heldUntil: 0,
    of: undefined,
  };
}

/** A spread is several times slower, and gives copies of many shapes, which slows all the code that reads them. */
export function copyOf(backlog: GroupBacklog): GroupBacklog {
  return {
    group: backlog.group,
    priority: backlog.priority,
    first: backlog.first,
    last: backlog.last,
    count: backlog.count,
    state: backlog.state,
    attempts: backlog.attempts,
    excused: backlog.excused,
    suspects: backlog.suspects,
    retryAt: backlog.retryAt,
    diedAmong: backlog.diedAmong,
    failed: backlog.failed,
    lease: backlog.lease,
    gap: backlog.gap,
    receipts: backlog.receipts,
    heldUntil: backlog.heldUntil,
    of: backlog.of,
  };
}

/** The group of a message that has none to keep order with: any in a `none` queue, or one whose group is lost. */
export function soloGroup(priority: number, offset: number): string {
  return `#${priority}.${offset}`;
}

export function isSolo({ group }: GroupBacklog): boolean {
  return group.startsWith('#');
}

/** The key under which limits count a backlog's messages, if they have a group. */
export function groupOf(backlog: Pick<GroupBacklog, 'group'> & { of?: string }): string | undefined {
  return backlog.group.startsWith('#') ? backlog.of || undefined : backlog.group;
}

export function backlogName({ priority, group }: Pick<GroupBacklog, 'priority' | 'group'>): string {
  return `${priority}-${group}`;
}

/** Whether a message of a backlog's group and priority is one of the backlog's, or will be once the frontier has passed it. */
export function holds({ first, gap, receipts }: GroupBacklog, offset: number): boolean {
  if (receipts?.some((receipt) => receipt.deleted && receipt.offset === offset)) return false;
  return offset >= first && !(gap && offset >= gap.from && offset < gap.to);
}

/** Whether a backlog's lease is that of a receive. */
export function isReceived({ lease, receipts }: GroupBacklog): boolean {
  return receipts?.some(({ token }) => token === lease?.token) ?? false;
}

/** A number by which a failure can be found from its message's id. It is 0 where the id is not known. */
export function tagOf(id: string | undefined): number {
  return id === undefined ? 0 : crc32(id) || 1;
}

export function frontierOf(ledger: Pick<Ledger, 'frontiers'>, priority: number): number {
  return ledger.frontiers[priority] ?? 0;
}

/** Every message of a priority before this offset is finished. */
export function firstUnfinished(ledger: Ledger, priority: number): number {
  const backlogs = ledger.backlogs.filter((backlog) => backlog.priority === priority);
  const beyond = ledger.parked.logs[priority]?.first ?? frontierOf(ledger, priority);
  return backlogs.reduce((lowest, backlog) => Math.min(lowest, backlog.first), beyond);
}

/** Every message of a priority before this offset is finished, or belongs to a group that is failing or held back. */
export function firstUnsettled(ledger: Ledger, priority: number): number {
  const failing = new Set(
    ledger.backlogs.filter(({ failed, heldUntil }) => failed || heldUntil > 0).map(({ group }) => group),
  );
  const healthy = ledger.backlogs.filter((backlog) => backlog.priority === priority && !failing.has(backlog.group));
  return healthy.reduce((lowest, backlog) => Math.min(lowest, backlog.first), frontierOf(ledger, priority));
}

/** `ends` has each log's next offset, by priority. */
export function countUnfinished(ledger: Ledger, ends: number[]): { waiting: number; inFlight: number } {
  let waiting = ends.reduce(
    (sum, end, priority) =>
      sum + Math.max(0, end - frontierOf(ledger, priority) - (ledger.cancelled.ahead[priority] ?? 0)),
    0,
  );
  let inFlight = 0;
  waiting -= ledger.parked.empty;
  for (const log of ledger.parked.logs) waiting += log?.messages ?? 0;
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

/** When a retry, a deadline or a group's limit next makes the rules decide otherwise. */
export function nextChange({ backlogs, parked }: Ledger, now: number): number {
  let first = Infinity;
  const consider = (at: number): void => {
    if (at > now && at < first) first = at;
  };
  consider(parked.nextRetryAt);
  for (const { lease, retryAt, heldUntil, receipts } of backlogs) {
    consider(lease ? lease.deadline : Math.max(retryAt, heldUntil));
    if (lease) consider(receipts?.[0]?.visibleAt ?? 0);
  }
  return first < UNTIL_RESUMED ? first : Infinity;
}
