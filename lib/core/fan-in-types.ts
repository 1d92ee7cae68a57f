// The HTTP client shares these types, so this file imports nothing.

export type FanInOutcome = 'complete' | 'failed' | 'timeout';

export interface Arrival<Result = unknown> {
  member: string;
  failed: boolean;
  result?: Result;
  /** Of a message that failed: its last error, or why its handler's return value could not be kept. */
  error?: string;
}

/** The JSON body of the one message that a fan-in enqueues. */
export interface FanInMessage<Result = unknown> {
  name: string;
  outcome: FanInOutcome;
  parties: number;
  /** In the order of the list of parties, or else of arrival. */
  arrivals: Arrival<Result>[];
  /** Who did not arrive, if the parties are names. */
  missing: string[];
}

export interface Arrived {
  /** The member had arrived before, and that arrival stands. A success that replaces a failure is no duplicate. */
  duplicate: boolean;
  /** The fan-in was full or had timed out, so this arrival does not count. */
  late: boolean;
}

export interface FanInSummary {
  name: string;
  queue: string;
  group: string | undefined;
  parties: number;
  /** How many members have arrived, and how many of those failed. */
  arrived: number;
  failed: number;
  /** Set by the transaction that enqueues the message. */
  outcome: FanInOutcome | undefined;
  createdAt: Date;
  timesOutAt: Date;
}

export interface FanInStatus extends FanInSummary {
  arrivals: Arrival[];
  missing: string[];
}

/** A message ended, and the fan-in that it named could not count it. */
export interface RefusedArrival extends Arrival {
  name: string;
  reason: string;
  refusedAt: Date;
}
