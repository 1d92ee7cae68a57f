import { cut, type HoldScope } from '../core/handler-errors.ts';
import { LIMITS } from '../core/limits.ts';
import { holdGroup } from './group-limits.ts';
import {
  backlogName,
  type Change,
  type Failure,
  type GroupBacklog,
  groupOf,
  isChargedAtDeadline,
  isReceived,
  isSolo,
  type Policy,
  tagOf,
} from './ledger.ts';
import { refundCredit } from './parking.ts';

// How leases end: by their owner's word, its death, or their deadline.

/** With the ledger at its bound, this many failures still fit in the transaction. The rest wait for the next. */
export const FAILURES_PER_CHANGE = 200;
export const FAILURE_CHARS_PER_CHANGE = 48_000;
/** How long the worker that saw a message exhausted has to retire it, before any other may. */
const RETIRE_WITHIN_MS = 2000;
/** Hand-backs and takeovers that are closer together than this count as one setback, as when a worker stops. */
const SETBACK_GAP_MS = 1000;

const RAN_OUT = 'The lease ran out before the message was finished.';
const DIED = 'Its worker died or lost its session.';

/** What a consumer reports of one lease. */
export interface Outcome {
  group: string;
  priority: number;
  owner: string;
  token: number;
  /** How many of the lease's first messages are finished. */
  finished: number;
  /** The offset of the first one that is not, or one past the last. */
  next: number;
  /** Why that one failed. Without it, the unfinished messages are handed back at no cost. */
  failure?: Failure & {
    permanent?: boolean;
    retryAfterMs?: number;
    /** Attempts that the message used under an earlier offset. */
    earlierAttempts?: number;
  };
  /** In place of a failure: how long that one is to wait, and with what. The caller holds a queue back itself. */
  hold?: { delayMs: number; scope: HoldScope };
  /** With a hold: the key of the message's group, which the ledger of a `none` queue may not know. */
  of?: string;
}

export type Verdict = 'refused' | 'stored' | 'exhausted';

export interface Moment {
  now: number;
  /** From 0 to 1, for jitter. */
  random(): number;
  /** When ZooKeeper was last out of reach. The owner of an older lease may have been unable to report in time. */
  outageAt?: number;
  /** By worker that is gone, how many suspects it held in all partitions, where this is not the only one. */
  suspectsHeld?: Map<string, number>;
}

/** A lease whose worker lost its session and lived on. `first` is the offset of its first message. */
export interface LostLease extends Pick<GroupBacklog, 'group' | 'priority' | 'first'> {
  owner: string;
}

export interface Expiry {
  owner: string;
  cause: 'takeover' | 'timeout';
}

/** Gives a verdict for each of the first outcomes: all of them, unless they hold too many failures for one change. */
export function settle(change: Change, outcomes: Outcome[], policy: Policy, moment: Moment): Verdict[] {
  const verdicts: Verdict[] = [];
  if (outcomes.length === 0) return verdicts;
  // A group has one lease at a time, whatever its priority.
  const leased = new Map<string, GroupBacklog>();
  for (const backlog of change.ledger.backlogs) if (backlog.lease) leased.set(backlog.group, backlog);

  for (const outcome of outcomes) {
    const backlog = leased.get(outcome.group);
    if (backlog?.lease?.token !== outcome.token || backlog.lease.owner !== outcome.owner) {
      verdicts.push('refused');
      continue;
    }
    if (outcome.failure && roomForFailures(change) <= 0) break;
    settleLease(change, backlog, outcome, policy, moment);
    verdicts.push(backlog.state === 'exhausted' ? 'exhausted' : 'stored');
  }
  dropFinished(change);
  return verdicts;
}

/** Ends the leases whose deadline has passed or whose owner is gone. */
export function expire(change: Change, isGone: (owner: string) => boolean, policy: Policy, moment: Moment): Expiry[] {
  const expiries: Expiry[] = [];
  const dead = new Map<string, GroupBacklog[]>();
  for (const backlog of change.ledger.backlogs) {
    const { lease } = backlog;
    if (!lease) continue;
    if (!lease.pulled && isGone(lease.owner)) {
      const held = dead.get(lease.owner) ?? [];
      held.push(backlog);
      dead.set(lease.owner, held);
    } else if (lease.deadline > 0 && lease.deadline <= moment.now && roomForFailures(change) > 0) {
      const charged = lease.pulled || isChargedAtDeadline(backlog, policy);
      // Under SQS's rules a message comes back until the queue's redrive policy takes it.
      const rules = isReceived(backlog) ? { ...policy, maxAttempts: Infinity } : policy;
      if (!charged || lease.since <= (moment.outageAt ?? -Infinity)) endUncharged(change, backlog);
      else fail(change, backlog, { error: RAN_OUT, retryAfterMs: 0 }, rules, moment);
      expiries.push({ owner: lease.owner, cause: 'timeout' });
    }
  }
  // All of one owner's leases go together, so that none looks as if it had run alone.
  for (const [owner, held] of [...dead].slice(0, roomForFailures(change))) {
    const suspects = Math.max(suspectsLeasedTo(owner, held), moment.suspectsHeld?.get(owner) ?? 0);
    takeOver(change, held, suspects, policy, moment);
    for (const _ of held) expiries.push({ owner, cause: 'takeover' });
  }
  return expiries;
}

export function suspectsLeasedTo(owner: string, backlogs: GroupBacklog[]): number {
  return backlogs.reduce(
    (sum, { suspects, lease }) => sum + (suspects > 0 && lease?.owner === owner ? lease.count : 0),
    0,
  );
}

/** Hands lost leases back, and clears their messages of suspicion if another worker has taken them over already. */
export function returnLostLeases(change: Change, lost: LostLease[]): void {
  if (lost.length === 0) return;
  const backlogs = new Map(change.ledger.backlogs.map((backlog) => [backlogName(backlog), backlog]));
  for (const lease of lost) {
    const backlog = backlogs.get(backlogName(lease));
    if (backlog?.first !== lease.first) continue;
    if (backlog.lease?.owner === lease.owner) endUncharged(change, backlog);
    change.changed ||= backlog.suspects > 0;
    setSuspects(backlog, 0);
  }
}

/** Moves a backlog past `count` messages that are finished or have gone elsewhere. `dropFinished` must follow. */
export function pass(change: Change, backlog: GroupBacklog, next: number, count: number): void {
  if (change.failures.size > 0) change.failures.delete(backlogName(backlog));
  change.changed = true;
  if (backlog.first < (change.ledger.copiedTo[backlog.priority] ?? 0)) change.ledger.staleCopies++;
  backlog.first = next;
  if (backlog.gap && next >= backlog.gap.from) [backlog.first, backlog.gap] = [backlog.gap.to, undefined];
  // The count serves only `stats`. It is `last` that says when the backlog is over.
  backlog.count = Math.max(0, backlog.count - count);
  setSuspects(backlog, Math.max(0, backlog.suspects - count));
  backlog.failed = undefined;
  startOver(backlog);
  if (!backlog.receipts) return;
  const left = backlog.receipts.filter(({ offset }) => offset >= backlog.first);
  backlog.receipts = left.length > 0 ? left : undefined;
  if (left[0]?.deleted) pass(change, backlog, left[0].offset + 1, 0);
}

/** Like `pass`, for messages that a consumer has finished. */
export function finishFirst(change: Change, backlog: GroupBacklog, next: number, count: number, now: number): void {
  if (backlog.failed) refundCredit(change);
  noteFinished(change, count, now);
  pass(change, backlog, next, count);
}

export function noteFinished({ ledger }: Change, count: number, now: number): void {
  const { failedAttempts } = ledger.progress;
  ledger.finished += count;
  ledger.progress = { failedAttempts, finishedAt: now, setbacks: 0, firstSetbackAt: 0, lastSetbackAt: 0 };
}

export function setSuspects(backlog: GroupBacklog, suspects: number): void {
  backlog.suspects = suspects;
  if (suspects === 0) backlog.diedAmong = 0;
}

/** Ends a lease at no cost to its messages. */
export function endUncharged(change: Change, backlog: GroupBacklog): void {
  backlog.lease = undefined;
  backlog.excused++;
  change.changed = true;
}

export function startOver(backlog: GroupBacklog): void {
  backlog.state = 'ready';
  backlog.attempts = 0;
  backlog.excused = 0;
  backlog.retryAt = 0;
}

export function dropFinished({ ledger }: Change): void {
  ledger.backlogs = ledger.backlogs.filter((backlog) => backlog.first <= backlog.last);
}

function roomForFailures({ failures }: Change): number {
  let chars = 0;
  // The progress notes keep the error too.
  for (const { error, stack = '' } of failures.values()) chars += 2 * error.length + stack.length;
  return chars < FAILURE_CHARS_PER_CHANGE ? FAILURES_PER_CHANGE - failures.size : 0;
}

export function recordFailure(change: Change, backlog: GroupBacklog, { error, stack, id }: Failure, now: number): void {
  // Control characters would take six bytes each as JSON, and could steer a terminal.
  change.failures.set(backlogName(backlog), {
    error: cut(error, LIMITS.errorChars)
      .replace(/[\p{Cc}\p{Cs}]+/gu, ' ')
      .trim(),
    stack: stack && cut(stack, LIMITS.stackChars).replace(/(?:(?!\n)[\p{Cc}\p{Cs}])+/gu, ' '),
    id,
    at: now,
  });
  change.changed = true;
  backlog.failed = { since: backlog.failed?.since ?? now, tag: tagOf(id) || (backlog.failed?.tag ?? 0) };
}

/** Doubles with each attempt. Jitter adds up to a quarter, and both settings hold whatever it comes to. */
export function retryDelay(attempts: number, { retryDelayMs, maxRetryDelayMs }: Policy, random: number): number {
  const doubled = Math.min(maxRetryDelayMs / 1.25, retryDelayMs * 2 ** Math.min(attempts - 1, 40));
  return Math.min(maxRetryDelayMs, Math.max(retryDelayMs, doubled * (1 + random / 4)));
}

function settleLease(change: Change, backlog: GroupBacklog, outcome: Outcome, policy: Policy, moment: Moment): void {
  const { finished, next, failure, hold } = outcome;
  change.changed = true;
  backlog.lease = undefined;
  if (finished > 0) {
    finishFirst(change, backlog, next, finished, moment.now);
    // The claim charged only the head, so a later message of a batch is charged now that it is the one that failed.
    if (failure) backlog.attempts = 1;
  } else if (!failure) {
    backlog.attempts--;
    if (!hold) noteSetback(change, moment.now, SETBACK_GAP_MS);
  }
  if (hold) holdBack(change, backlog, outcome, moment.now + Math.ceil(hold.delayMs));
  if (!failure) return;
  // Its worker lived to report it, so it is not what kills workers.
  if (backlog.suspects === 1) setSuspects(backlog, 0);
  fail(change, backlog, failure, policy, moment);
}

function holdBack(change: Change, backlog: GroupBacklog, { hold, of }: Outcome, until: number): void {
  if (backlog.suspects === 1) setSuspects(backlog, 0);
  if (hold?.scope !== 'group') return;
  if (isSolo(backlog)) backlog.of = of ?? backlog.of;
  const group = groupOf(backlog);
  backlog.heldUntil = until;
  if (group === undefined) backlog.retryAt = until;
  else holdGroup(change, group, until);
}

/**
 * Ends the leases of a worker that is gone. Its messages become suspects, and run again as before. Those that were
 * suspects already are isolated: a worker runs only half as many of them at once, and so on with each death. A message
 * is charged once it has been the only suspect at two deaths running.
 */
function takeOver(change: Change, held: GroupBacklog[], suspects: number, policy: Policy, moment: Moment): void {
  noteSetback(change, moment.now, SETBACK_GAP_MS);
  // A message that dies for the second time may have caused the earlier death too, which was put down to another.
  if (held.some((backlog) => backlog.suspects > 0 && backlog.diedAmong === 0)) {
    for (const other of change.ledger.backlogs) if (other.diedAmong === 1) other.diedAmong = 2;
  }
  for (const backlog of held) {
    const charged = suspects === 1 && backlog.diedAmong === 1;
    if (backlog.suspects > 0) backlog.diedAmong = suspects;
    backlog.suspects = Math.max(backlog.suspects, backlog.lease?.count ?? 0);
    if (charged) fail(change, backlog, { error: DIED }, policy, moment);
    else endUncharged(change, backlog);
  }
}

function noteSetback({ ledger: { progress } }: Change, now: number, gapMs: number): void {
  if (now === progress.finishedAt || Math.abs(now - progress.lastSetbackAt) < gapMs) return;
  if (progress.setbacks++ === 0) progress.firstSetbackAt = now;
  progress.lastSetbackAt = now;
}

function fail(
  change: Change,
  backlog: GroupBacklog,
  failure: NonNullable<Outcome['failure']>,
  policy: Policy,
  moment: Moment,
): void {
  const charged = (failure.earlierAttempts ?? 0) + backlog.attempts - backlog.excused;
  backlog.lease = undefined;
  change.ledger.progress.failedAttempts++;
  noteSetback(change, moment.now, 1);
  recordFailure(change, backlog, failure, moment.now);
  if (failure.permanent || charged >= policy.maxAttempts) {
    backlog.state = 'exhausted';
    backlog.retryAt = moment.now + RETIRE_WITHIN_MS;
  } else {
    const delayMs = failure.retryAfterMs ?? retryDelay(charged, policy, moment.random());
    backlog.retryAt = moment.now + Math.ceil(delayMs);
  }
}
