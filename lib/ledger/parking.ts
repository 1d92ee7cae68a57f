import { LIMITS } from '../core/limits.ts';
import { shedThrottles } from './group-limits.ts';
import {
  type Change,
  copyOf,
  type GroupBacklog,
  type Ledger,
  NOTHING_PARKED,
  type Parked,
  type ParkedView,
  type Policy,
} from './ledger.ts';

// A group that is blocked, or waits for a retry or its limits, is parked: its backlogs leave the ledger for a table. It is recalled as it
// was when its retry is due, when the frontier meets another of its messages, or for an operator. So the ledger's size
// follows the concurrency and not the failures.

export const PARKING = {
  /** So many waiting groups stay in the ledger, which spares a queue with a few failures the table altogether. */
  keptGroups: 16,
  /** While the ledger has few backlogs, a group whose limit will soon have room stays too. Its recall would make it late. */
  keptHolds: { withinMs: 2000, backlogs: 250 },
  /** The rows for so many backlogs fit in the ledger's transaction. */
  backlogsPerChange: 500,
  /**
   * While new messages wait, parked groups that have failed get one start in this time, and up to `burst` that they have not
   * used. One costs as much as many new messages, since it reads S3 and writes three tables. One that succeeds earns its start back.
   */
  retryEveryMs: 500,
  burst: 16,
  /** They also get no more than one claim in so many, or they would take all the time of a slow handler. */
  claimsPerRetry: 16,
};

/** Each retry that is loaded costs a block of the table, and few of them start while new messages wait. */
export const RETRIES_PER_LOAD = { alone: 500, besideNew: 64 };

/** The priority at which a group runs next. Its other backlogs wait behind that. */
export function topPriority(backlogs: GroupBacklog[]): number {
  return backlogs.reduce((top, { priority }) => Math.max(top, priority), 0);
}

/** When a group that has no lease can next run. */
export function wakeTime(backlogs: GroupBacklog[]): number {
  const priority = topPriority(backlogs);
  const top = backlogs.find((backlog) => backlog.priority === priority);
  return top?.state === 'ready' ? Math.max(top.retryAt, top.heldUntil) : Infinity;
}

/** A group's parked backlogs, as a change has left them. */
export function parkedIn(
  { ledger, moved }: Change,
  view: ParkedView | undefined,
  group: string,
): GroupBacklog[] | undefined {
  return moved.get(group)?.after ?? (ledger.parked.groups === 0 ? [] : view?.backlogsOf(group));
}

/** Brings a parked group back into the ledger, and gives its backlogs there. */
export function recall(change: Change, parked: GroupBacklog[]): GroupBacklog[] {
  const group = parked[0]?.group;
  if (group === undefined) return [];
  const backlogs = parked.map(copyOf);
  change.moved.set(group, { before: change.moved.get(group)?.before ?? parked, after: [] });
  change.ledger.backlogs.push(...backlogs);
  change.ledger.parked = tally(change.ledger.parked, parked, -1);
  change.changed = true;
  return backlogs;
}

/** Parks the waiting groups, apart from the few that will run first. With `evenIfDue`, failed and held ones that could run now go too. */
export function park(change: Change, { ordering }: Pick<Policy, 'ordering'>, now: number, evenIfDue = false): void {
  parkBacklogs(change, now, evenIfDue, false);
  shedThrottles(change, ordering, now);
}

/** An operator can free any number of groups at once, which would otherwise all stay in the ledger until a consumer came. */
export function parkFreed(change: Change, { ordering }: Pick<Policy, 'ordering'>, now: number): void {
  const isCrowded = ordering === 'group' && change.ledger.backlogs.length > 2 * PARKING.backlogsPerChange;
  if (isCrowded) parkBacklogs(change, now, true, true);
}

function parkBacklogs(change: Change, now: number, evenIfDue: boolean, evenIfReady: boolean): void {
  const { ledger } = change;
  let stalled = 0;
  for (const backlog of ledger.backlogs) if (isStalled(backlog) && mayBeParked(backlog)) stalled++;
  if (stalled <= PARKING.keptGroups && !evenIfReady) return;

  const groups = new Map<string, GroupBacklog[]>();
  for (const backlog of ledger.backlogs) groups.set(backlog.group, [...(groups.get(backlog.group) ?? []), backlog]);
  const { withinMs, backlogs: few } = PARKING.keptHolds;
  const soon = evenIfDue || ledger.backlogs.length > few ? 0 : now + withinMs;
  const waiting = [...groups]
    .map(([group, backlogs]) => ({ group, backlogs, at: wakeTime(backlogs) }))
    .filter(
      ({ backlogs, at }) =>
        (at > now || evenIfReady || (evenIfDue && backlogs.some(isStalled))) && backlogs.every(mayBeParked),
    )
    .filter(({ backlogs, at }) => at > soon || !backlogs.some(({ heldUntil, failed }) => heldUntil > 0 && !failed))
    .sort((a, b) => (a.at === b.at ? (a.backlogs[0]?.first ?? 0) - (b.backlogs[0]?.first ?? 0) : a.at - b.at));

  const leaving = new Set<string>();
  let room = 2 * PARKING.backlogsPerChange;
  for (const { group, backlogs } of waiting.slice(PARKING.keptGroups)) {
    room -= backlogs.length;
    if (room < 0) break;
    leaving.add(group);
    change.moved.set(group, { before: change.moved.get(group)?.before ?? [], after: backlogs });
    ledger.parked = tally(ledger.parked, backlogs, 1);
  }
  ledger.backlogs = ledger.backlogs.filter(({ group }) => !leaving.has(group));
  change.changed ||= leaving.size > 0;
}

function isStalled({ failed, heldUntil }: GroupBacklog): boolean {
  return failed !== undefined || heldUntil > 0;
}

/** An exhausted head is about to be retired, and the rules compare a suspect with the other suspects. */
function mayBeParked({ lease, state, suspects }: GroupBacklog): boolean {
  return !lease && (state === 'blocked' || (state === 'ready' && suspects === 0));
}

/** Whether a change may recall one more group. */
export function hasRoomToRecall({ ledger, moved }: Change): boolean {
  return moved.size < PARKING.backlogsPerChange && ledger.backlogs.length < LIMITS.backlogs;
}

/** How many parked retries may start ahead of new messages, so that a mass of failing groups cannot starve the others. */
export function retriesAhead({ parked, token }: Ledger, batches: number, size: number, now: number): number {
  // Each claim takes the next token, so the tokens say whose turn it is.
  const turns = Math.floor(((token % PARKING.claimsPerRetry) + batches) / PARKING.claimsPerRetry);
  return Math.min(retryCredit(parked, now), turns * size);
}

function retryCredit({ creditAt }: Parked, now: number): number {
  return Math.max(0, Math.min(PARKING.burst, Math.floor((now - creditAt) / PARKING.retryEveryMs)));
}

export function spendCredit({ ledger }: Change, retries: number, now: number): void {
  const left = Math.max(0, retryCredit(ledger.parked, now) - retries);
  if (retries > 0 && ledger.parked.groups > 0)
    ledger.parked = { ...ledger.parked, creditAt: now - left * PARKING.retryEveryMs };
}

/** Once the cause of many failures is mended, only `claimsPerRetry` holds their retries back. */
export function refundCredit({ ledger }: Change): void {
  const { creditAt, groups } = ledger.parked;
  if (groups > 0) ledger.parked = { ...ledger.parked, creditAt: Math.max(0, creditAt - PARKING.retryEveryMs) };
}

/** Counts a group in or out. The bounds only widen as groups come, and stay as they are when one goes. */
function tally(parked: Parked, backlogs: GroupBacklog[], sign: 1 | -1): Parked {
  const groups = parked.groups + sign;
  if (groups === 0) return { ...NOTHING_PARKED, version: parked.version };
  const at = wakeTime(backlogs);
  const retrying = parked.retrying + (at < Infinity ? sign : 0);
  const logs = [...parked.logs];
  for (const { priority, first, last, count } of backlogs) {
    const log = logs[priority] ?? { messages: 0, first, last };
    const messages = log.messages + sign * Math.max(1, count);
    logs[priority] =
      messages > 0 ? { messages, first: Math.min(log.first, first), last: Math.max(log.last, last) } : undefined;
  }
  return {
    ...parked,
    groups,
    retrying,
    held: parked.held + (at < Infinity && backlogs.some(({ heldUntil }) => heldUntil > 0) ? sign : 0),
    empty: parked.empty + sign * backlogs.filter(({ count }) => count === 0).length,
    blocked: parked.blocked + (backlogs.some(({ state }) => state === 'blocked') ? sign : 0),
    nextRetryAt: retrying === 0 ? Infinity : Math.min(parked.nextRetryAt, sign > 0 ? at : Infinity),
    logs,
  };
}
