import { LIMITS } from '../core/limits.ts';
import { NO_GROUP } from '../storage/layout.ts';
import { type IsCancelled, passCancelled } from './cancel.ts';
import { type Claim, ClaimBuilder, type Demand } from './claim-builder.ts';
import { GroupLimits, hasGroupLimits } from './group-limits.ts';
import {
  backlogName,
  type Change,
  copyOf,
  frontierOf,
  type GroupBacklog,
  groupOf,
  holds,
  isSolo,
  newBacklog,
  type ParkedView,
  type Policy,
  PRIORITIES,
  STRICT_GROUP,
  soloGroup,
} from './ledger.ts';
import { hasRoomToRecall, PARKING, parkedIn, RETRIES_PER_LOAD, recall, retriesAhead, spendCredit } from './parking.ts';
import { hasRoomForBatches, issueReceipts, visibleAgain } from './receipts.ts';
import { dropFinished, pass } from './settle.ts';

// The rule that decides which messages may run, and leases them.

/** What is known of the logs. */
export interface LogView {
  /** By priority, the offset that the next message will get. */
  ends: number[];
  /** Nothing below this priority may start, because it has due messages that have not joined its log yet. */
  lowest?: number;
  /** Where the frontier stops this time, unless it keeps finding messages to lease. */
  horizon?(priority: number): number;
  /** The keys of the paused groups. */
  paused?: ReadonlySet<string>;
  /** Asked only where groups matter. `null` if the group can no longer be learnt, `undefined` if it is not loaded. */
  groupAt(priority: number, offset: number): string | null | undefined;
  /** The last offset before the next that may be a group's, as far as is quickly known. */
  lastOfOthers?(priority: number, offset: number, group: string): number;
  /** A backlog's first copies, and the offset from which to look for more. It gives nothing if they are not loaded. */
  copied?(backlog: GroupBacklog, wanted: number): { offsets: number[]; to: number } | undefined;
  parked?: ParkedView;
  cancelled?: IsCancelled;
}

/**
 * What a search needs before it can go on: the groups from an offset, a backlog's copies, the next parked retries, or what
 * the table of parked groups has of some.
 */
export type Load =
  | { what: 'groups'; priority: number; offset: number }
  | { what: 'copies'; backlog: GroupBacklog; wanted: number }
  | { what: 'retries'; priority: number; wanted: number }
  | { what: 'parked'; groups: string[] };

export interface Claimed {
  claims: Claim[];
  loads: Load[];
  /** The search ran out of room or time, and there may be more to claim. */
  more: boolean;
  /** It stopped for the demand's `messages`, with slots to spare. */
  limited: boolean;
  /** It stopped at the horizon, and can go further in a moment. */
  paced: boolean;
}

/** How many messages one change may look at, and how many places it may ask to have loaded. */
const SCAN_PER_CHANGE = 200_000;
const LOADS_PER_CHANGE = 32;
/** How far beyond a message that may run a search looks for more: past the horizon, or in a receive for the same groups. */
const LOOK_AHEAD = 100;

/** Leases what may run now: highest priority first, and within one the backlog that reaches furthest back. */
export function claim(change: Change, demand: Demand, view: LogView, policy: Policy, now: number): Claimed {
  if (!demand.receives) return find(change, demand, view, policy, now);
  const claimed = find(change, hasRoomForBatches(change.ledger) ? demand : { ...demand, size: 1 }, view, policy, now);
  issueReceipts(change, claimed.claims, now);
  return claimed;
}

function find(change: Change, demand: Demand, view: LogView, policy: Policy, now: number): Claimed {
  const search = new Search(change, demand, view, policy, now);
  if (!search.mayBegin) return search.result;
  let ahead = retriesAhead(change.ledger, demand.batches, demand.size, now);
  for (let priority = PRIORITIES - 1; priority >= (view.lowest ?? 0); priority--) {
    // A retry is recalled only once its priority has the turn, or it would lie in the ledger and use up the others' share.
    ahead -= search.recallRetries(priority, ahead, false);
    if (demand.receives && demand.size > 1 && !search.lookAhead(priority)) return search.finish(false);
    search.amongBacklogs(priority);
    // A group's unseen message of a higher priority must not be passed by a lower one.
    if (!search.atFrontier(priority)) return search.finish(true);
  }
  // Nothing new is waiting, so parked retries may have all the room that is left.
  for (let priority = PRIORITIES - 1; priority >= 0 && !view.lowest; priority--)
    search.recallRetries(priority, Infinity, true);
  return search.finish(false);
}

/** Whether the ledger has no room for another group to start. */
export function isFull(backlogs: GroupBacklog[]): boolean {
  return backlogs.length >= LIMITS.backlogs || backlogs.filter(isActive).length >= LIMITS.activeGroups;
}

/** Each of these has, or may come to have, a lease and a failure stored. Counting them reserves the room. */
function isActive({ failed, attempts, suspects, gap, receipts }: GroupBacklog): boolean {
  return failed !== undefined || attempts + suspects > 0 || gap !== undefined || receipts !== undefined;
}

class Search {
  readonly result: Claimed;
  /** It knows the group of every running message, or does not need to. */
  readonly mayBegin: boolean;
  readonly #change: Change;
  readonly #builder: ClaimBuilder;
  readonly #view: LogView;
  readonly #ordering: Policy['ordering'];
  readonly #now: number;
  readonly #receives: boolean;
  readonly #backlogs: Map<string, GroupBacklog>;
  /** For each group, the priority whose turn it is: its highest with a backlog, or none while it is leased. */
  readonly #turns = new Map<string, number>();
  readonly #limits: GroupLimits | undefined;
  /** What came back with a recalled group's higher priority. In a `none` queue it may run too, when its own has the turn. */
  readonly #recalledBelow: GroupBacklog[] = [];
  #active: number;
  /** How many backlogs it has made for groups that are held back. */
  #held = 0;
  #scanned = 0;

  constructor(change: Change, demand: Demand, view: LogView, policy: Policy, now: number) {
    const { ordering } = policy;
    const { backlogs } = change.ledger;
    this.#change = change;
    this.#builder = new ClaimBuilder(change.ledger, demand, policy, now);
    this.result = { claims: this.#builder.claims, loads: [], more: false, limited: false, paced: false };
    this.#view = view;
    this.#ordering = ordering;
    this.#now = now;
    this.#receives = demand.receives ?? false;
    const isLimited = hasGroupLimits(change.ledger, policy, view.paused, now);
    const named = ordering !== 'none' ? backlogs : isLimited ? backlogs.filter((backlog) => !isSolo(backlog)) : [];
    this.#backlogs = new Map(named.map((backlog) => [backlogName(backlog), backlog]));
    const unknown = isLimited ? backlogs.filter((backlog) => backlog.lease && !this.#learnGroup(backlog)) : [];
    this.mayBegin = !policy.groupConcurrency || unknown.length === 0;
    this.#limits = isLimited ? new GroupLimits(change, policy, view.paused, view.parked, now) : undefined;
    this.#active = backlogs.filter(isActive).length;
    for (const group of demand.busyGroups ?? []) this.#turns.set(group, Infinity);
    for (const backlog of backlogs) this.#noteTurn(backlog);
    // Suspects that are not isolated go first, or a death would never show which of the two kinds had caused it.
    for (const backlog of backlogs) {
      if (backlog.suspects > 0 && backlog.diedAmong === 0 && this.#mayRun(backlog) && backlog.heldUntil <= now)
        this.#builder.expect(backlog);
    }
  }

  /** `cutShort` says that it did not get to the end of the logs. */
  finish(cutShort: boolean): Claimed {
    const { result } = this;
    this.#limits?.finish();
    this.#moveRetryBound();
    result.limited = this.#builder.isLimited && (cutShort || result.more);
    if (result.limited) result.more = false;
    return result;
  }

  /** Recalls up to so many groups whose retries are due, and gives how many. With `lease` it leases each at once. */
  recallRetries(priority: number, limit: number, lease: boolean): number {
    for (const backlog of this.#recalledBelow)
      if (backlog.priority === priority && this.#mayRun(backlog)) this.#take(backlog);
    const change = this.#change;
    const { parked } = change.ledger;
    if (parked.nextRetryAt > this.#now || !parked.logs[priority] || limit === 0) return 0;
    let [recalled, failed] = [0, 0];
    for (const [group, at] of this.#view.parked?.retries(priority)?.groups ?? []) {
      if (change.moved.has(group)) continue;
      if (at > this.#now || recalled === limit || this.#builder.room === 0 || !this.#mayRecall()) {
        this.result.more ||= lease && at <= this.#now;
        break;
      }
      const backlogs = parkedIn(change, this.#view.parked, group) ?? [];
      if (backlogs.some((backlog) => backlog.priority === priority && backlog.failed)) failed++;
      const below = this.#recall(backlogs, lease ? priority : PRIORITIES);
      if (lease) this.#recalledBelow.push(...below);
      recalled++;
    }
    spendCredit(change, failed, this.#now);
    const { at, isKnown } = this.#nextRetry(priority);
    if (!isKnown && at <= this.#now && change.ledger.parked.retrying > 0)
      this.#want({ what: 'retries', priority, wanted: lease ? RETRIES_PER_LOAD.alone : RETRIES_PER_LOAD.besideNew });
    return recalled;
  }

  /** When the next parked retry of a priority is due, or if that is not known, a time that it does not come before. */
  #nextRetry(priority: number): { at: number; isKnown: boolean } {
    const { groups = [], until = 0 } = this.#view.parked?.retries(priority) ?? {};
    const at = groups.find(([group]) => !this.#change.moved.has(group))?.[1] ?? Infinity;
    return { at: Math.min(at, until), isKnown: at <= until };
  }

  /** Once the ledger's bound on the next parked retry has passed, moves it on as far as is known. */
  #moveRetryBound(): void {
    const { ledger } = this.#change;
    if (ledger.parked.nextRetryAt > this.#now) return;
    const next = Math.min(
      ...ledger.parked.logs.map((log, priority) => (log ? this.#nextRetry(priority).at : Infinity)),
    );
    if (next <= ledger.parked.nextRetryAt || next === Infinity) return;
    ledger.parked = { ...ledger.parked, nextRetryAt: next };
    this.#change.changed = true;
  }

  /** Moves the frontier on and leases nothing, so that each group is then taken whole. Gives false to wait for a load. */
  lookAhead(priority: number): boolean {
    const { ledger } = this.#change;
    if (this.#ordering !== 'group' || ledger.parked.groups > 0 || this.#limits || this.#builder.room === 0) return true;
    const first = ledger.backlogs
      .filter((backlog) => backlog.priority === priority && this.#mayRun(backlog))
      .reduce((lowest, backlog) => Math.min(lowest, backlog.first), frontierOf(ledger, priority));
    const end = Math.min(this.#view.ends[priority] ?? 0, first + LOOK_AHEAD);
    for (let offset = frontierOf(ledger, priority); offset < end; offset++) {
      if (passCancelled(this.#change, priority, this.#view.cancelled)) continue;
      const group = this.#groupAt(priority, offset);
      if (group === undefined) return false;
      if (group === null || !this.#admit(group, priority, offset, false)) break;
      ledger.frontiers[priority] = offset + 1;
      this.#change.changed = true;
    }
    return true;
  }

  amongBacklogs(priority: number): void {
    const ready = this.#change.ledger.backlogs.filter(
      (backlog) => backlog.priority === priority && (this.#mayRun(backlog) || this.#mayReceiveAgain(backlog)),
    );
    // As in SQS, a group that comes back lets others go first. Only those within the look-ahead may, or it could starve.
    const setback = this.#receives && this.#ordering === 'group' ? LOOK_AHEAD : 0;
    const placeOf = ({ first, receipts }: GroupBacklog): number => first + (receipts?.[0]?.receives ? setback : 0);
    for (const backlog of ready.sort((a, b) => placeOf(a) - placeOf(b))) {
      if (this.#builder.room === 0) this.result.more ||= this.#allowance(backlog) > 0;
      else if (isActive(backlog) || this.#active < LIMITS.activeGroups) this.#take(backlog);
    }
  }

  /** Moves the frontier past new messages. Gives false if it stopped for want of room or of a group that is not loaded, or at the horizon. */
  atFrontier(priority: number): boolean {
    const { ledger } = this.#change;
    const end = this.#view.ends[priority] ?? 0;
    const frontier = frontierOf(ledger, priority);
    if (frontier >= end) return true;
    let horizon = this.#view.horizon?.(priority) ?? Infinity;
    for (let offset = frontier; offset < end; offset++) {
      if (passCancelled(this.#change, priority, this.#view.cancelled)) continue;
      if (this.#builder.room === 0) {
        this.result.more ||= this.#ordering !== 'strict';
        return false;
      }
      this.result.paced = offset >= horizon;
      if (this.result.paced) return false;
      const { leased } = this.#builder;
      const group = this.#groupAt(priority, offset);
      if (group === undefined || (group !== null && !this.#mayMeet(group, priority, offset))) return false;
      if (!this.#admit(group ?? soloGroup(priority, offset), priority, offset)) return true;
      if (this.#builder.leased > leased) horizon = Math.max(horizon, offset + LOOK_AHEAD);
      ledger.frontiers[priority] = offset + 1;
      this.#change.changed = true;
    }
    return true;
  }

  /** Gets the group of the message at the frontier ready for it. Gives false if the search has to stop there. */
  #mayMeet(group: string, priority: number, offset: number): boolean {
    if (!this.#unpark(group, priority, offset)) return false;
    if (!this.#limits) return true;
    const isKnown = this.#limits.room(group) !== undefined;
    if (!isKnown) this.#want({ what: 'groups', priority, offset });
    // No more groups are held back in one change than it can park.
    const hasRoom = this.#held < PARKING.backlogsPerChange;
    this.result.more ||= !hasRoom;
    return isKnown && hasRoom;
  }

  /** Recalls a group that the frontier has met, if it is parked. Gives what `#mayMeet` does. */
  #unpark(group: string, priority: number, offset: number): boolean {
    const { groups, held } = this.#change.ledger.parked;
    if ((this.#ordering === 'none' ? held : groups) === 0) return true;
    const parked = parkedIn(this.#change, this.#view.parked, group);
    // The one group of a strict queue cannot be learnt from its messages.
    if (!parked && group === STRICT_GROUP) this.#want({ what: 'parked', groups: [group] });
    else if (!parked) this.#want({ what: 'groups', priority, offset });
    else if (parked.length === 0) return true;
    else if (this.#mayRecall()) this.#recall(parked, priority);
    else this.result.more = true;
    return this.#change.moved.has(group) && this.#builder.room > 0;
  }

  #mayRecall(): boolean {
    return hasRoomToRecall(this.#change) && this.#active < LIMITS.activeGroups;
  }

  /**
   * Leases the group at once if it may run at a priority of `lowest` or more, which the search has been through already.
   * It gives the backlogs below that.
   */
  #recall(parked: GroupBacklog[], lowest: number): GroupBacklog[] {
    const backlogs = recall(this.#change, parked);
    for (const backlog of backlogs) {
      if (this.#ordering !== 'none' || !isSolo(backlog)) this.#backlogs.set(backlogName(backlog), backlog);
      if (isActive(backlog)) this.#active++;
      this.#noteTurn(backlog);
    }
    for (const backlog of backlogs.sort((a, b) => b.priority - a.priority))
      if (backlog.priority >= lowest && this.#mayRun(backlog)) this.#take(backlog);
    return backlogs.filter(({ priority }) => priority < lowest);
  }

  /** Puts the message at the frontier into its group's backlog, and leases it if it may run. */
  #admit(group: string, priority: number, offset: number, lease = true): boolean {
    const { backlogs } = this.#change.ledger;
    const existing = this.#backlogs.size > 0 ? this.#backlogs.get(backlogName({ group, priority })) : undefined;
    const isHeld = this.#limits !== undefined && !group.startsWith('#') && !this.#limits.room(group);
    if (existing) {
      const grew = !isHeld && this.#builder.grow(existing, offset);
      if (grew) this.#limits?.took(group, 1, this.#builder.startBy);
      // Behind the one group of a strict queue there is nothing else to find.
      else if (this.#ordering === 'strict') return false;
      existing.last = offset;
      existing.count++;
      return true;
    }
    const isOnItsOwn = this.#ordering === 'none' && !isHeld;
    const backlog = isOnItsOwn && this.#limits ? soloOf(group, priority, offset) : newBacklog(group, priority, offset);
    const runs = isOnItsOwn || (!isHeld && (this.#turns.get(group) ?? priority) <= priority);
    if (backlogs.length >= LIMITS.backlogs || (runs && this.#active >= LIMITS.activeGroups)) return false;
    backlogs.push(backlog);
    if (!isOnItsOwn) this.#backlogs.set(backlogName(backlog), backlog);
    if (!lease) this.#noteTurn(backlog);
    else if (runs) this.#lease(backlog, [offset]);
    if (isHeld) {
      this.#held++;
      this.#limits?.hold(backlog, group);
    }
    return true;
  }

  /** Leases as many of a backlog's first messages as there is room for. */
  #take(backlog: GroupBacklog): void {
    if (this.#ordering === 'none' && !isSolo(backlog)) {
      this.#split(backlog);
      return;
    }
    const allowed = this.#allowance(backlog);
    const offsets = allowed > 0 ? this.#find(backlog, Math.min(allowed, this.#builder.roomFor(backlog))) : [];
    if (offsets.length > 0) this.#lease(backlog, offsets);
    else if (backlog.first > (backlog.gap ? backlog.gap.from - 1 : backlog.last)) this.#passEmpty(backlog);
  }

  /** All that a backlog had left, or had before its gap, was cancelled. The next search may start what was behind it. */
  #passEmpty(backlog: GroupBacklog): void {
    pass(this.#change, backlog, backlog.first, 0);
    if (backlog.first > backlog.last) this.#backlogs.delete(backlogName(backlog));
    dropFinished(this.#change);
    this.result.more = true;
  }

  /** Gives the first of a group's waiting messages in a `none` queue backlogs of their own, and leases those. */
  #split(waiting: GroupBacklog): void {
    const { ledger } = this.#change;
    const { group, priority } = waiting;
    while (waiting.first <= waiting.last) {
      const room = Math.min(this.#allowance(waiting), LIMITS.activeGroups - this.#active);
      this.result.more ||= room > 0 && this.#builder.room === 0;
      const offsets = room > 0 && this.#builder.room > 0 ? this.#find(waiting, Math.min(room, this.#builder.room)) : [];
      if (offsets.length === 0 && waiting.first <= waiting.last) return;
      for (const offset of offsets) {
        const hasOwn = this.#hasOwnBacklog(priority, offset);
        if (hasOwn === undefined) return;
        [waiting.first, waiting.count] = [offset + 1, Math.max(0, waiting.count - 1)];
        this.#change.changed = true;
        if (hasOwn) continue;
        const solo = soloOf(group, priority, offset);
        ledger.backlogs.push(solo);
        this.#lease(solo, [offset]);
      }
    }
    ledger.backlogs.splice(ledger.backlogs.indexOf(waiting), 1);
    this.#backlogs.delete(backlogName(waiting));
  }

  /** A message whose group is lost is taken for that of any group around it, but must not get a second backlog. */
  #hasOwnBacklog(priority: number, offset: number): boolean | undefined {
    const { backlogs, copiedTo } = this.#change.ledger;
    if (offset < (copiedTo[priority] ?? 0) || this.#view.groupAt(priority, offset) !== null) return false;
    const name = soloGroup(priority, offset);
    const parked = parkedIn(this.#change, this.#view.parked, name);
    if (!parked) this.#want({ what: 'parked', groups: [name] });
    return parked && (parked.length > 0 || backlogs.some(({ group }) => group === name));
  }

  /** How many of a backlog's messages the limits of its group let start. If none, it notes until when. */
  #allowance(backlog: GroupBacklog): number {
    if (!this.#limits) return Infinity;
    if (!this.#learnGroup(backlog)) return 0;
    const group = groupOf(backlog);
    if (group === undefined) return Infinity;
    const room = this.#limits.room(group);
    if (room === undefined) this.#want({ what: 'parked', groups: [group] });
    else if (room === 0) this.#limits.hold(backlog, group);
    else if (backlog.heldUntil > 0) [backlog.heldUntil, this.#change.changed] = [0, true];
    return room ?? 0;
  }

  /** Learns the group of a message that started in a `none` queue before groups mattered. Gives whether it is known. */
  #learnGroup(backlog: GroupBacklog): boolean {
    if (this.#ordering !== 'none' || !isSolo(backlog) || backlog.of !== undefined) return true;
    const { priority, first: offset } = backlog;
    const group = offset < (this.#change.ledger.copiedTo[priority] ?? 0) ? null : this.#view.groupAt(priority, offset);
    if (group === undefined) this.#want({ what: 'groups', priority, offset });
    else [backlog.of, this.#change.changed] = [group ?? NO_GROUP, true];
    return group !== undefined;
  }

  /** Finds up to so many of a backlog's first messages among those of other groups, and moves `first` up to them. */
  #find(backlog: GroupBacklog, wanted: number): number[] {
    if (backlog.lease) return visibleAgain(backlog, this.#now).slice(0, wanted);
    const offsets: number[] = [];
    // No lease reaches over a gap, so another purge never needs a second one.
    const last = backlog.gap ? backlog.gap.from - 1 : backlog.last;
    const copiedTo = this.#change.ledger.copiedTo[backlog.priority] ?? 0;
    let offset = backlog.first;
    const isLive = (at: number): boolean => holds(backlog, at) && !this.#view.cancelled?.(backlog.priority, at);
    const isKnown = (): boolean => offset === last || (offset === backlog.first && backlog.attempts > 0);
    if (offset < copiedTo && wanted > 0 && !(isKnown() && (wanted === 1 || offset === last))) {
      const copies = this.#view.copied?.(backlog, wanted);
      if (!copies) {
        this.#want({ what: 'copies', backlog: copyOf(backlog), wanted });
        return [];
      }
      offsets.push(...copies.offsets.filter((copy) => copy <= last && isLive(copy)).slice(0, wanted));
      offset = Math.min(copies.to, last + offsets.length);
      this.result.more ||= offsets.length === 0;
    }
    for (; offset <= last && offsets.length < wanted && (offset >= copiedTo || isKnown()); offset++) {
      if (!isLive(offset)) continue;
      const known = isKnown();
      const group = known ? backlog.group : this.#keyAt(backlog.priority, offset);
      if (group === undefined) break;
      // A message whose group is lost may be this group's. Failing it twice is better than passing it unseen.
      if (group === backlog.group || group === null) offsets.push(offset);
      else offset = Math.min(last - 1, this.#view.lastOfOthers?.(backlog.priority, offset, backlog.group) ?? offset);
    }
    const first = offsets[0] ?? offset;
    this.#change.changed ||= first !== backlog.first;
    backlog.first = first;
    return offsets;
  }

  #lease(backlog: GroupBacklog, offsets: number[]): void {
    if (!isActive(backlog)) this.#active++;
    this.#builder.lease(backlog, offsets);
    const group = this.#limits && groupOf(backlog);
    if (group !== undefined) this.#limits?.took(group, offsets.length, this.#builder.startBy);
    // No other backlog can have the group of a message that is on its own.
    if (!isSolo(backlog)) this.#noteTurn(backlog);
    this.#change.changed = true;
  }

  #mayRun(backlog: GroupBacklog): boolean {
    if (this.#ordering === 'none' && !isSolo(backlog)) return true;
    return (
      backlog.state === 'ready' && backlog.retryAt <= this.#now && this.#turns.get(backlog.group) === backlog.priority
    );
  }

  #mayReceiveAgain(backlog: GroupBacklog): boolean {
    if (!this.#receives || (backlog.receipts?.[0]?.visibleAt ?? Infinity) > this.#now) return false;
    return visibleAgain(backlog, this.#now).length > 0 && (!this.#limits || !!this.#limits.room(backlog.group));
  }

  #noteTurn({ group, priority, lease }: GroupBacklog): void {
    this.#turns.set(group, Math.max(lease ? Infinity : priority, this.#turns.get(group) ?? 0));
  }

  /** The group that a message at the frontier goes with, or `null` if it is on its own. */
  #groupAt(priority: number, offset: number): string | null | undefined {
    if (this.#ordering === 'none' && !this.#limits) return null;
    const group = this.#keyAt(priority, offset);
    return group === NO_GROUP && this.#ordering !== 'strict' ? null : group;
  }

  #keyAt(priority: number, offset: number): string | null | undefined {
    if (this.#ordering === 'strict') return STRICT_GROUP;
    if (this.#scanned++ >= SCAN_PER_CHANGE) {
      this.result.more = true;
      return undefined;
    }
    const group = this.#view.groupAt(priority, offset);
    if (group === undefined) this.#want({ what: 'groups', priority, offset });
    return group;
  }

  #want(load: Load): void {
    const { loads } = this.result;
    const like = loads.find(({ what }) => what === load.what);
    const isRepeat =
      load.what === 'retries' && loads.some((other) => other.what === 'retries' && other.priority === load.priority);
    if (like?.what === 'parked' && load.what === 'parked') like.groups.push(...load.groups);
    else if (loads.length < LOADS_PER_CHANGE && !isRepeat) loads.push(load);
  }
}

/** The backlog of one message in a `none` queue. `group` is its group's key, or else its own name. */
function soloOf(group: string, priority: number, offset: number): GroupBacklog {
  const backlog = newBacklog(soloGroup(priority, offset), priority, offset);
  backlog.of = group === backlog.group ? NO_GROUP : group;
  return backlog;
}
