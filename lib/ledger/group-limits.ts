import { sum } from '../core/sum.ts';
import {
  type Change,
  type GroupBacklog,
  groupOf,
  isSolo,
  type Ledger,
  type ParkedView,
  type Policy,
  type Throttle,
  UNTIL_RESUMED,
} from './ledger.ts';
import { coarsened, confirm, opensAt, reserve, type StartReport, startsLeft } from './rates.ts';

// What may hold one group back: a pause, `groupConcurrency`, `groupRateLimit` and `RateLimited`. A group has one partition,
// so its ledger decides alone. The last two leave a throttle, which outlives the group's messages.

export const THROTTLES = {
  /** Beyond so many, the throttles of groups with nothing in the ledger move to the table of parked groups. */
  kept: 256,
  /** So many go in one write, and the ledger's throttles have at most so many entries together. */
  perChange: 500,
  entries: 20_000,
  /** So many retries of a group wait in the ledger for `groupConcurrency`. The others are parked, and trickle back. */
  keptRetries: 16,
  trickleEveryMs: 10,
};

/** Whether a search has to ask about each group. A queue that has no limits never does. */
export function hasGroupLimits(
  { throttles, throttledUntil, parked, backlogs }: Ledger,
  { ordering, groupConcurrency, groupRateLimit }: Policy,
  paused: ReadonlySet<string> | undefined,
  now: number,
): boolean {
  if (groupConcurrency || groupRateLimit || paused?.size) return true;
  if (throttles.length + parked.held > 0 || throttledUntil > now) return true;
  return backlogs.some((backlog) => backlog.heldUntil > 0 || (ordering === 'none' && !isSolo(backlog)));
}

/** The limits of each group during one search. */
export class GroupLimits {
  readonly #change: Change;
  readonly #policy: Policy;
  readonly #paused: ReadonlySet<string> | undefined;
  readonly #parked: ParkedView | undefined;
  readonly #now: number;
  readonly #throttles: Map<string, Throttle>;
  readonly #running = new Map<string, number>();
  readonly #waitingRetries = new Map<string, number>();

  constructor(
    change: Change,
    policy: Policy,
    paused: ReadonlySet<string> | undefined,
    parked: ParkedView | undefined,
    now: number,
  ) {
    this.#change = change;
    this.#policy = policy;
    this.#paused = paused;
    this.#parked = parked;
    this.#now = now;
    this.#throttles = byGroup(change.ledger);
    for (const backlog of policy.groupConcurrency ? change.ledger.backlogs : []) {
      const group = groupOf(backlog);
      if (backlog.lease && group !== undefined) increase(this.#running, group, backlog.lease.count);
    }
  }

  /** How many of a group's messages may start now. It gives nothing until the group's throttle has been loaded. */
  room(group: string): number | undefined {
    const { groupConcurrency = Infinity, groupRateLimit } = this.#policy;
    const free = groupConcurrency - (this.#running.get(group) ?? 0);
    if (free <= 0 || this.#paused?.has(group)) return 0;
    const throttle = this.#throttleOf(group);
    if (!throttle) return undefined;
    if (throttle.heldUntil > this.#now) return 0;
    return Math.min(free, groupRateLimit ? startsLeft(throttle.starts, groupRateLimit, this.#now) : Infinity);
  }

  /** Notes on a backlog, for which there is no room, when to look at it again. */
  hold(backlog: GroupBacklog, group: string): void {
    const until = this.#paused?.has(group) ? UNTIL_RESUMED : (this.#opensAt(group) ?? this.#trickleAt(backlog, group));
    // An early look does no harm, and a time that moved with every search would have every search write.
    const isSoonEnough = backlog.heldUntil > this.#now && backlog.heldUntil <= until && until !== UNTIL_RESUMED;
    if (isSoonEnough || until === backlog.heldUntil) return;
    backlog.heldUntil = until;
    this.#change.changed = true;
  }

  /** Counts some messages that have been leased, and will start by a time. */
  took(group: string, count: number, by: number): void {
    const rate = this.#policy.groupRateLimit;
    increase(this.#running, group, count);
    const throttle = rate && this.#throttleOf(group);
    if (!throttle) return;
    const starts = reserve(throttle.starts, rate, by, count, this.#now);
    const expiresAt = Math.max(throttle.expiresAt, (starts.at(-1)?.[0] ?? 0) + rate.perMs);
    this.#throttles.set(group, { ...throttle, starts, expiresAt });
  }

  /** Puts the throttles back into the ledger, with those that were loaded for it. */
  finish(): void {
    const { ledger } = this.#change;
    this.#change.changed ||= this.#throttles.size > ledger.throttles.length;
    ledger.throttles = [...this.#throttles.values()];
  }

  #throttleOf(group: string): Throttle | undefined {
    const own = this.#throttles.get(group);
    if (own) return own;
    const stored = this.#change.ledger.throttledUntil > this.#now ? this.#parked?.throttleOf(group) : null;
    if (stored === undefined) return undefined;
    if (!stored || stored.expiresAt <= this.#now) return newThrottle(group);
    this.#throttles.set(group, stored);
    return stored;
  }

  #opensAt(group: string): number | undefined {
    const { heldUntil = 0, starts = [] } = this.#throttles.get(group) ?? {};
    const rate = this.#policy.groupRateLimit;
    const at = Math.max(heldUntil, rate ? opensAt(starts, rate, this.#now) : 0);
    return at > this.#now ? at : undefined;
  }

  /** Nobody knows when a running message will end, but one group's retries must not fill the ledger while they wait. */
  #trickleAt(backlog: GroupBacklog, group: string): number {
    const kept = THROTTLES.keptRetries + (this.#policy.groupConcurrency ?? 0);
    if (!isSolo(backlog) || increase(this.#waitingRetries, group, 1) <= kept) return 0;
    if (backlog.heldUntil > this.#now && backlog.heldUntil !== UNTIL_RESUMED) return backlog.heldUntil;
    const { backlogs, parked } = this.#change.ledger;
    return (
      this.#now + THROTTLES.trickleEveryMs * (THROTTLES.keptRetries + (backlog.first % (backlogs.length + parked.held)))
    );
  }
}

/** Keeps a group from starting anything before a time. */
export function holdGroup(change: Change, group: string, until: number): void {
  const { ledger } = change;
  const old = ledger.throttles.find((throttle) => throttle.group === group) ?? newThrottle(group);
  setThrottle(change, { ...old, heldUntil: Math.max(old.heldUntil, until), expiresAt: Math.max(old.expiresAt, until) });
}

export function setThrottle(change: Change, throttle: Throttle): void {
  const { ledger } = change;
  ledger.throttles = [...ledger.throttles.filter(({ group }) => group !== throttle.group), throttle];
  change.changed = true;
}

/** Corrects the throttles by when some claims really started. */
export function confirmGroupStarts(change: Change, reports: StartReport[]): void {
  if (!reports.some(({ groupRateLimit }) => groupRateLimit)) return;
  const throttles = byGroup(change.ledger);
  for (const report of reports) {
    for (const [group, count] of report.messages) {
      const throttle = group === undefined ? undefined : throttles.get(group);
      if (!throttle || !report.groupRateLimit) continue;
      const starts = confirm(throttle.starts, report.groupRateLimit, report, count);
      throttles.set(throttle.group, { ...throttle, starts });
    }
  }
  change.ledger.throttles = [...throttles.values()];
  change.changed = true;
}

/** Forgets the throttles that have run out, and keeps the rest from making the ledger large. */
export function shedThrottles(change: Change, ordering: Policy['ordering'], now: number): void {
  const { ledger } = change;
  if (ledger.throttledUntil <= now) ledger.throttledUntil = 0;
  if (ledger.throttles.length === 0) return;
  const busy = new Set(ledger.backlogs.map(groupOf));
  const live = ledger.throttles.filter(({ expiresAt }) => expiresAt > now);
  const idle = live.filter(({ group }) => !busy.has(group));
  // A running message whose group is not yet known may ask for a hold, which must find the one that its group has.
  const isUnsure = ordering === 'none' && ledger.backlogs.some(({ lease, of }) => lease && of === undefined);
  const leaving = new Set(idle.length > THROTTLES.kept && !isUnsure ? idle.slice(0, THROTTLES.perChange) : []);
  for (const throttle of leaving) {
    change.shed.set(throttle.group, throttle);
    ledger.throttledUntil = Math.max(ledger.throttledUntil, throttle.expiresAt);
  }
  const entries = sum(live, ({ starts }) => starts.length);
  ledger.throttles = live
    .filter((throttle) => !leaving.has(throttle))
    .map((throttle) => (entries > THROTTLES.entries ? { ...throttle, starts: coarsened(throttle.starts) } : throttle));
}

function newThrottle(group: string): Throttle {
  return { group, starts: [], heldUntil: 0, expiresAt: 0 };
}

function byGroup({ throttles }: Ledger): Map<string, Throttle> {
  return new Map(throttles.map((throttle) => [throttle.group, throttle]));
}

function increase(counts: Map<string, number>, group: string, by: number): number {
  const count = (counts.get(group) ?? 0) + by;
  counts.set(group, count);
  return count;
}
