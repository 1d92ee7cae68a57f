import type { Session } from '../../zookeeper/index.ts';
import type { Claim, Demand } from '../ledger/claims.ts';
import type { Ledger } from '../ledger/ledger.ts';
import type { Lane } from './lane.ts';
import type { Slots } from './slots.ts';

/** A consumer, as its lanes see it: a worker during one session, or one request for leases. */
export interface Crew {
  readonly session: Session;
  /** Its presence. One that has none takes leases that end at a deadline, and does not stay to use a prefetch. */
  readonly id: string | undefined;
  readonly slots: Slots;
  /** Aborted when it can no longer wait for a read or a move. */
  readonly signal: AbortSignal;
  /** Whether it stays when there is no work, and so stands in the idle line. */
  readonly waits: boolean;
  /** It has lately lost a session itself, and so does not take another's absence for a death. */
  readonly afterOutage: boolean;
  alive(): boolean;
  /** Its presence is gone, or what it holds can no longer be known. */
  evict(): void;
  /** Whether it takes new messages. */
  wants(): boolean;
  demand(batches: number): Demand;
  /** Takes the slots for claims that are being written, and gives them back if the write fails. */
  reserve(lane: Lane, claims: Claim[]): void;
  cancel(lane: Lane, claims: Claim[]): void;
  start(lane: Lane, claims: Claim[]): void;
  /** Shows it a ledger in which it may have lost leases. */
  review(lane: Lane, ledger: Ledger): void;
  /** A lane has ended a turn. */
  turned(): void;
  trouble(error: unknown): void;
}
