import { TIMING } from './timing.ts';
// What a consumer does next in one partition: look, claim, wait, back off or give way. Nothing here reads a store or a
// clock. `partition-consumer.ts` tells it what happened and carries out the answer.

/**
 * What a consumer watches in a partition. The first two in the idle list watch `all`, which includes the ledger. Those
 * behind them watch `none` of it, and a consumer that is not in the list watches the `logs`.
 */
export type Watching = 'none' | 'logs' | 'all';

/** Times are on the clock of `performance.now()`. */
export interface ConsumerState {
  /** How many writes in a row have lost to another consumer's. */
  conflicts: number;
  /** Since when it has had no slot to fill. */
  busySince: number | undefined;
  /** It claims nothing while this is set, because a store has failed. The first waking from then on clears it. */
  backOffUntil: number | undefined;
  /** It found nothing to claim, or may not claim. */
  idle: boolean;
}

interface Standing {
  /** The worker or request on top takes new messages. */
  accepting: boolean;
  /** The consumer has a place in the partition's idle list. */
  listed: boolean;
}

/** The loop has woken, for whatever reason. */
export interface Woke extends Standing {
  type: 'woke';
  /** It has an outcome to store or a free slot to fill. */
  hasWork: boolean;

  /** An operator or a background task may have ended one of its leases. */
  reviewDue: boolean;
}

/** The ledger's rules have been applied, and what they changed is stored. */
export interface Stored extends Standing {
  type: 'stored';
  /** How many slots it offered, and how many claims it got for them. */
  room: number;
  claims: number;
  claimedIsolated: boolean;
  /** The search stopped where there may have been more to claim. */
  more: boolean;
  /** The search has to wait for messages' groups to be fetched. */
  loading: boolean;
  /** How much longer it holds claims back, for an operator's call, the suspects of other partitions or the horizon. */
  suspendedMs: number;
  wrote: boolean;
  /** Some outcomes did not fit in the write. */
  outcomesLeft: boolean;
  /** How long until a retry, a lease's deadline or a timer is due. */
  dueInMs: number;
  watching: Watching;
  /** The consumer stays when there is no work, unlike a drain or a request that does not wait. */
  waits: boolean;
}

export type ConsumerEvent =
  | Woke
  | Stored
  /** Another consumer wrote the ledger first. `random` is from 0 to 1. */
  | { type: 'conflict'; tookMs: number; random: number }
  /** A store did not answer. */
  | { type: 'failed' };

export interface Decision {
  state: ConsumerState;
  /** Read the partition now, and apply the ledger's rules. */
  look?: boolean;
  /** Do nothing for this long, whatever happens meanwhile. */
  pauseMs?: number;
  /** Wake after this long, unless something else comes first. */
  wakeInMs: number;
  idleList?: 'join' | 'leave';
}

export const INITIAL_STATE: ConsumerState = {
  conflicts: 0,
  busySince: undefined,
  backOffUntil: undefined,
  idle: false,
};

/**
 * A due message must not be passed by a lower priority while it waits to be moved to its log. This gives the priority
 * below which nothing may start. Only what was due by `since`, when the wait began, holds it up, so that a steady
 * stream of delayed messages does not starve the lower priorities.
 */
export function lowestStartable(timers: { log: { priority: number }; nextDue: number }[], since: number): number {
  return timers.reduce((lowest, { log, nextDue }) => (nextDue <= since ? Math.max(lowest, log.priority) : lowest), 0);
}

/**
 * How long a worker keeps to a partition while others wait, given how many other workers it found there, and how
 * many at its last turn in each partition. A move costs reads and a segment, and serves nothing while all are crowded.
 * The jitter keeps a crowd from moving all at once.
 */
export function sliceMs(others: number, everywhere: number[], random: number): number {
  if (others === 0) return TIMING.sliceMs;
  const crowd = everywhere.length > 1 ? Math.min(...everywhere) : 0;
  return Math.min(TIMING.crowdedSliceMs, TIMING.sharedSliceMs * Math.max(1, crowd * random));
}

/** This asks no clock. A back-off could then end in the middle of a turn, which would neither claim nor set a timer. */
export function mayClaim({ backOffUntil }: ConsumerState, accepting: boolean): boolean {
  return accepting && backOffUntil === undefined;
}

export function decide(state: ConsumerState, event: ConsumerEvent, now: number): Decision {
  switch (event.type) {
    case 'woke':
      return afterWaking(state, event, now);
    case 'stored':
      return afterStoring(state, event, now);
    case 'conflict': {
      const conflicts = state.conflicts + 1;
      // The pause grows with the time that a try takes, or a busy ledger would be kept busy by tries that fail.
      const longestMs = Math.min(event.tookMs * 2 ** Math.min(conflicts, 4), TIMING.maxConflictPauseMs);
      const pauseMs = conflicts === 1 && event.tookMs < TIMING.quickTryMs ? 0 : event.random * longestMs;
      return { state: { ...state, conflicts, idle: false }, pauseMs, wakeInMs: 0 };
    }
    case 'failed':
      return {
        state: { ...state, conflicts: 0, backOffUntil: now + TIMING.backOffMs, idle: true },
        wakeInMs: TIMING.backOffMs,
      };
  }
}

function afterWaking(state: ConsumerState, event: Woke, now: number): Decision {
  const wakeInMs = backOffLeft(state, now);
  if (wakeInMs === 0) return { state: { ...state, backOffUntil: undefined }, wakeInMs };
  if (event.hasWork) return { state, look: true, wakeInMs };

  // With no slot to fill, it soon leaves the idle list, so that a consumer with room watches in its place.
  const busySince = state.busySince ?? now;
  const staysMs = event.accepting ? busySince + TIMING.busyMs - now : 0;
  return {
    state: { ...state, conflicts: 0, busySince, idle: !mayClaim(state, event.accepting) },
    look: event.reviewDue,
    wakeInMs: event.listed && staysMs > 0 ? Math.min(wakeInMs, staysMs) : wakeInMs,
    idleList: staysMs > 0 ? undefined : 'leave',
  };
}

function afterStoring(state: ConsumerState, event: Stored, now: number): Decision {
  const { more, wrote, watching, accepting } = event;
  const full = event.claims === event.room;
  const searchAgain = !full && more && wrote;
  const foundAll = !full && !searchAgain && !event.loading && event.suspendedMs <= 0;

  // A worker runs only some of the isolated suspects, so it leaves the list to let those behind it notice the rest.
  const leaves = (full && more) || event.claimedIsolated;
  const joins = foundAll && event.waits && accepting && (leaves || !event.listed);
  const wakeInMs = Math.min(
    event.outcomesLeft || searchAgain ? 0 : backOffLeft(state, now),
    watching === 'none' ? Infinity : event.dueInMs + 1,
    event.suspendedMs > 0 ? event.suspendedMs + 1 : Infinity,
    // Its own write has used up its watch on the ledger, and another look sets a new one.
    foundAll && wrote && watching === 'all' ? TIMING.standbyDelayMs : Infinity,
  );
  const idle = foundAll || !mayClaim(state, accepting);
  return {
    state: { conflicts: 0, busySince: full ? state.busySince : undefined, backOffUntil: state.backOffUntil, idle },
    wakeInMs,
    idleList: joins ? 'join' : leaves ? 'leave' : undefined,
  };
}

function backOffLeft({ backOffUntil }: ConsumerState, now: number): number {
  return Math.max(0, (backOffUntil ?? Infinity) - now);
}
