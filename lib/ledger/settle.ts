import { cut } from '../core/handler-errors.ts';
import { LIMITS } from '../core/limits.ts';
import { backlogName, type Change, type Failure, type GroupBacklog, type Policy } from './ledger.ts';

// How leases end: by their owner's word, its death, or their deadline.

/** With the ledger at its bound, this many failures still fit in the transaction. The rest wait for the next. */
export const FAILURES_PER_CHANGE = 50;
const FAILURE_CHARS_PER_CHANGE = 12_000;
/** How long the worker that saw a message exhausted has to retire it, before any other may. */
const RETIRE_WITHIN_MS = 2000;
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
}

export type Verdict = 'refused' | 'stored' | 'exhausted';

export interface Moment {
  now: number;
  /** From 0 to 1, for jitter. */
  random(): number;
  /** ZooKeeper was lately out of reach, so an owner that is gone has probably not died. */
  afterOutage?: boolean;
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
  let cleared = 0;
  for (const outcome of outcomes) {
    const backlog = leased.get(outcome.group);
    if (backlog?.lease?.token !== outcome.token || backlog.lease.owner !== outcome.owner) {
      verdicts.push('refused');
      continue;
    }
    if ((outcome.failure || backlog.failed) && roomForFailures(change) <= cleared) break;
    if (backlog.failed) cleared++;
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
      fail(change, backlog, { error: RAN_OUT, retryAfterMs: 0 }, policy, moment);
      expiries.push({ owner: lease.owner, cause: 'timeout' });
    }
  }
  // All of one owner's leases go together, so that none looks as if it had run alone.
  for (const [owner, held] of [...dead].slice(0, roomForFailures(change))) {
    const onlyLease = policy.partitions === 1 && held.length === 1;
    for (const backlog of held) {
      takeOver(change, backlog, onlyLease, policy, moment);
      expiries.push({ owner, cause: 'takeover' });
    }
  }
  return expiries;
}

/** Moves a backlog past `count` messages that are finished or have gone elsewhere. `dropFinished` must follow. */
export function pass(change: Change, backlog: GroupBacklog, next: number, count: number): void {
  if (change.failures.size > 0) change.failures.delete(backlogName(backlog));
  change.changed = true;
  backlog.first = next;
  if (backlog.gap && next >= backlog.gap.from) [backlog.first, backlog.gap] = [backlog.gap.to, undefined];
  // The count serves only `stats`. It is `last` that says when the backlog is over.
  backlog.count = Math.max(1, backlog.count - count);
  backlog.suspects = Math.max(0, backlog.suspects - count);
  backlog.failed = false;
  startOver(backlog);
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
  for (const { error, stack = '' } of failures.values()) chars += error.length + stack.length;
  return chars < FAILURE_CHARS_PER_CHANGE ? FAILURES_PER_CHANGE - failures.size : 0;
}

export function recordFailure(change: Change, backlog: GroupBacklog, { error, stack, id }: Failure): void {
  // Control characters would take six bytes each as JSON, and could steer a terminal.
  change.failures.set(backlogName(backlog), {
    error: cut(error, LIMITS.errorChars)
      .replace(/[\p{Cc}\p{Cs}]+/gu, ' ')
      .trim(),
    stack: stack && cut(stack, LIMITS.stackChars).replace(/(?:(?!\n)[\p{Cc}\p{Cs}])+/gu, ' '),
    id,
  });
  change.changed = true;
  backlog.failed = true;
}

/** Doubles with each attempt. Jitter adds up to a quarter, and both settings hold whatever it comes to. */
export function retryDelay(attempts: number, { retryDelayMs, maxRetryDelayMs }: Policy, random: number): number {
  const doubled = Math.min(maxRetryDelayMs / 1.25, retryDelayMs * 2 ** Math.min(attempts - 1, 40));
  return Math.min(maxRetryDelayMs, Math.max(retryDelayMs, doubled * (1 + random / 4)));
}

function settleLease(change: Change, backlog: GroupBacklog, outcome: Outcome, policy: Policy, moment: Moment): void {
  const { finished, next, failure } = outcome;
  change.changed = true;
  backlog.lease = undefined;
  if (finished > 0) {
    change.ledger.finished += finished;
    pass(change, backlog, next, finished);
    // The claim charged only the head, so a later message of a batch is charged now that it is the one that failed.
    if (failure) backlog.attempts = 1;
  } else if (!failure) {
    backlog.attempts--;
  }
  if (!failure) return;
  // Its worker lived to report it, so it is not what kills workers.
  if (backlog.suspects === 1) backlog.suspects = 0;
  fail(change, backlog, failure, policy, moment);
}

/** A death is charged only to a message that ran alone or was already a suspect, never to its neighbours. */
function takeOver(change: Change, backlog: GroupBacklog, onlyLease: boolean, policy: Policy, moment: Moment): void {
  const held = backlog.lease?.count ?? 1;
  const charged = backlog.suspects > 0 || (onlyLease && held === 1 && !moment.afterOutage);
  backlog.suspects = Math.max(backlog.suspects, held);
  backlog.lease = undefined;
  change.changed = true;
  if (charged) fail(change, backlog, { error: DIED, retryAfterMs: 0 }, policy, moment);
  else backlog.excused++;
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
  recordFailure(change, backlog, failure);
  if (failure.permanent || charged >= policy.maxAttempts) {
    backlog.state = 'exhausted';
    backlog.retryAt = moment.now + RETIRE_WITHIN_MS;
  } else {
    const delayMs = failure.retryAfterMs ?? retryDelay(charged, policy, moment.random());
    backlog.retryAt = moment.now + Math.ceil(delayMs);
  }
}
