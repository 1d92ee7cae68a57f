import { backlogName, type Change, frontierOf, type GroupBacklog, isSolo } from './ledger.ts';
import { dropFinished, pass, setSuspects, startOver } from './settle.ts';

// What operators, and the retiring of failed messages, do to a ledger.

/** The backlog as it is in a change, provided that its head has not been handed out or moved since `seen` was read. */
export function sameHead({ ledger }: Change, seen: GroupBacklog): GroupBacklog | undefined {
  const name = backlogName(seen);
  const backlog = ledger.backlogs.find((other) => other.first === seen.first && backlogName(other) === name);
  return backlog && !backlog.lease && backlog.attempts === seen.attempts && backlog.state === seen.state
    ? backlog
    : undefined;
}

export function block(change: Change, backlog: GroupBacklog): void {
  backlog.state = 'blocked';
  backlog.retryAt = 0;
  change.changed = true;
}

/** For a head that goes to the dead letters or the timers in the same transaction. */
export function removeHead(change: Change, backlog: GroupBacklog): void {
  pass(change, backlog, backlog.first + 1, 1);
  dropFinished(change);
}

/** Makes a failed head ready now. An exhausted one gets all its attempts back. Gives whether that changed anything. */
export function retryNow(change: Change, backlog: GroupBacklog, now: number): boolean {
  if (backlog.lease || (backlog.state === 'ready' && backlog.retryAt <= now)) return false;
  if (backlog.state === 'ready') backlog.retryAt = 0;
  else startOver(backlog);
  change.changed = true;
  return true;
}

export function extend(change: Change, backlog: GroupBacklog, deadline: number): void {
  backlog.lease = backlog.lease && { ...backlog.lease, deadline };
  change.changed = true;
}

/** Drops every message before `ends` that is not leased, and gives their number. Leases stay, or a group could get two. */
export function purge(change: Change, ends: number[]): number {
  const { ledger } = change;
  let purged = 0;
  ends.forEach((end, priority) => {
    const frontier = frontierOf(ledger, priority);
    purged += Math.max(0, end - frontier);
    ledger.frontiers[priority] = Math.max(end, frontier);
  });
  for (const backlog of ledger.backlogs) {
    purged += Math.max(0, backlog.count - (backlog.lease?.count ?? 0));
    if (!backlog.lease) continue;
    [backlog.last, backlog.count] = [backlog.lease.last, backlog.lease.count];
    setSuspects(backlog, Math.min(backlog.suspects, backlog.count));
    // The group's next message will stretch the backlog over the purged ones, which must not come back with it.
    const gap = { from: backlog.last + 1, to: frontierOf(ledger, backlog.priority) };
    backlog.gap = isSolo(backlog) || gap.from >= gap.to ? undefined : gap;
  }
  ledger.backlogs = ledger.backlogs.filter((backlog) => backlog.lease);
  change.changed = true;
  return purged;
}
