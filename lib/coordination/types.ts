import type { WaitOptions } from './options.ts';

/** One passage through a barrier, as one of its members sees it. */
export interface Round {
  /** Rounds are numbered from 1. */
  readonly number: number;
  readonly member: string;
  /** Aborted with `BARRIER_BROKEN` when a member is lost or the barrier is reset. */
  readonly signal: AbortSignal;
  /** Says that this member is done, and waits until all are. Exactly one of them gets `last: true`. */
  leave(options?: WaitOptions): Promise<{ last: boolean }>;
  /** Says that this member will not finish, which breaks the round in its name. After `leave` it does nothing. */
  abandon(): Promise<void>;
}

export interface RoundStatus {
  number: number;
  state: 'gathering' | 'open' | 'finished' | 'broken' | 'reset';
  /** When it came into this state: for a gathering round, when its first member arrived. */
  since: Date;
  /** Who waits at a gathering round, or was let into any other. */
  members: string[];
  /** Who has yet to arrive (known only if the parties are names), or to leave. */
  awaited: string[];
  lost: string[];
}

export interface BarrierStatus {
  name: string;
  /** `undefined` if the barrier is not in use. */
  parties: number | undefined;
  /** Members that wait for a round to open. */
  waiting: number;
  /** Members of open rounds that have not left. */
  inside: number;
  /** Oldest first: the latest that ended, those that are open, and the one that is gathering if it has a member. */
  rounds: RoundStatus[];
  totals: {
    rounds: number;
    brokenRounds: number;
    /** Members let in, and how long they had waited in all. */
    members: number;
    waitedMs: number;
    timeouts: number;
    /** Members lost inside a round. */
    expiries: number;
  };
}

export interface HeldLock {
  /** Higher than that of every earlier holder. */
  readonly fencingToken: number;
  /** Aborted with `LEASE_LOST` when the lock is lost. Releasing it does not abort the signal. */
  readonly signal: AbortSignal;
  /** It is harmless to repeat, and to call once the lock is lost. */
  release(): Promise<void>;
}

export interface LockCaller {
  host: string;
  pid: number;
  since: Date;
}

export interface LockStatus {
  name: string;
  holder: (LockCaller & { fencingToken: number }) | undefined;
  /** In the order in which they will be served. */
  waiters: LockCaller[];
  totals: {
    /** Holders so far, and how long they had waited in all. */
    acquisitions: number;
    waitedMs: number;
    timeouts: number;
    /** Holders that went without releasing. */
    expiries: number;
  };
}
