import { BucketlineError, messageOf } from '../../core/errors.ts';
import type { Arrival, FanInMessage, FanInOutcome, FanInSummary } from '../../core/fan-in-types.ts';
import { refuseLoss } from '../../core/json.ts';
import type { Named } from '../homes.ts';
import { LIMITS } from '../limits.ts';

/** What a fan-in is made with. Making it again with anything else is a conflict. */
export interface Definition {
  parties: number;
  /** Of the list of names, if the parties are names. */
  digest?: string;
  queue: string;
  group?: string;
  fanIn?: { name: string; member: string };
  timeoutMs: number;
}

/** Written once more after its creation: by the transaction that enqueues the message. */
export interface FanInState extends Named, Definition {
  createdAt: number;
  fired?: { at: number; outcome: FanInOutcome; arrived: number; failed: number };
}

/** A fan-in, and how many arrivals it has stored. With a count for parties, a race may have stored a few too many. */
export interface Tally {
  state: FanInState;
  arrived: number;
}

/** One member's node. A named member has it from the start, so that no arrival needs to read the whole list. */
export interface Slot {
  member: string;
  /** Its place among the slots that one transaction made. */
  order: number;
  arrival?: Omit<Arrival, 'member'>;
}

export type Verdict = 'counted' | 'duplicate' | 'late' | 'stranger';

/** How long until the message is owed: 0 if it is now, and `Infinity` once it is enqueued. */
export function dueInMs({ state, arrived }: Tally, now: number): number {
  if (state.fired) return Infinity;
  return arrived >= state.parties ? 0 : Math.max(0, state.createdAt + state.timeoutMs - now);
}

/** What some arrivals come to, given the slots that their members have so far. */
export function admit(
  { state, arrived }: Tally,
  stored: Slot[],
  arrivals: Arrival[],
  now: number,
): { verdicts: Verdict[]; filled: Slot[] } {
  const slots = new Map(stored.map((slot) => [slot.member, slot]));
  const filled: Slot[] = [];
  const verdicts = arrivals.map(({ member, ...arrival }): Verdict => {
    const slot = slots.get(member);
    if (slot?.arrival) return 'duplicate';
    if (state.digest && !slot) return 'stranger';
    if (state.fired || dueInMs({ state, arrived: arrived + filled.length }, now) === 0) return 'late';
    const next = { member, order: slot?.order ?? filled.length, arrival };
    slots.set(member, next);
    filled.push(next);
    return 'counted';
  });
  return { verdicts, filled };
}

/** `slots` are in the order in which they were made, and only the first count. */
export function messageFrom({ name, parties }: FanInState, slots: Slot[]): FanInMessage {
  const counted = slots.slice(0, parties);
  const arrivals = counted.flatMap(({ member, arrival }) => (arrival ? { member, ...arrival } : []));
  const missing = counted.filter(({ arrival }) => !arrival).map(({ member }) => member);
  const whenFull = failuresIn(arrivals) > 0 ? 'failed' : 'complete';
  return { name, outcome: arrivals.length < parties ? 'timeout' : whenFull, parties, arrivals, missing };
}

export function failuresIn(arrivals: Arrival[]): number {
  return arrivals.filter(({ failed }) => failed).length;
}

export function summaryOf(state: FanInState, arrived: number, failed: number): FanInSummary {
  const { name, queue, group, parties, fired, createdAt, timeoutMs } = state;
  const counts = {
    arrived: fired?.arrived ?? Math.min(arrived, parties),
    failed: fired?.failed ?? Math.min(failed, parties),
  };
  const times = { createdAt: new Date(createdAt), timesOutAt: new Date(createdAt + timeoutMs) };
  return { name, queue, group, parties, ...counts, outcome: fired?.outcome, ...times };
}

/** A copy of a result as JSON will keep it. What JSON would quietly turn into something else is refused. */
export function asResult(value: unknown): unknown {
  if (value === undefined) return undefined;
  let [json, values] = ['', 0];
  try {
    json = JSON.stringify(value, (name, part: unknown) => {
      // Each value takes a byte at least, so a huge result need not be walked to its end.
      if (part !== undefined && ++values > LIMITS.resultBytes) return undefined;
      return refuseLoss(name, part);
    });
  } catch (error) {
    const why = messageOf(error).split('\n')[0]?.slice(0, 200);
    throw new BucketlineError('INVALID_INPUT', `A fan-in's result must be a JSON value, and this is not: ${why}.`);
  }
  if (json === undefined) return undefined;
  if (values <= LIMITS.resultBytes && Buffer.byteLength(json) <= LIMITS.resultBytes) return JSON.parse(json);
  throw new BucketlineError(
    'TOO_LARGE',
    `A fan-in's result may be at most ${LIMITS.resultBytes} bytes of JSON. Store it elsewhere and give its address.`,
  );
}
