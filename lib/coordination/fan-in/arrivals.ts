import { unlessAborted } from '../../core/abort.ts';
import { Coalescer } from '../../core/coalescer.ts';
import type { Deadline } from '../../core/deadline.ts';
import { BucketlineError, hasCode, messageOf } from '../../core/errors.ts';
import type { Arrival, Arrived } from '../../core/fan-in-types.ts';
import { quote } from '../../core/input.ts';
import { HOUR_MS } from '../../core/limits.ts';
import type { FanInRef } from '../../core/message-types.ts';
import { homeOf } from '../homes.ts';
import type { Scope } from '../scope.ts';
import { countArrivals } from './count.ts';
import { keepRefusal } from './refusals.ts';
import { asResult, dueInMs, type Tally, type Verdict } from './rules.ts';
import type { FanInQueues } from './store.ts';
import { findFanIn, fire } from './store.ts';

/** With results of the largest size, this many come to under a third of ZooKeeper's frame. */
const ARRIVALS_PER_WRITE = 32;
const RETRY_MS = 2000;

interface Answer {
  verdict: Verdict;
  /** Why the message that is owed could not be enqueued. */
  unsent: unknown;
}

function isPassing(error: unknown): boolean {
  return hasCode(error, 'UNAVAILABLE', 'OUTCOME_UNKNOWN', 'OVERLOADED');
}

/** The arrivals of one connection, and the timers that make the fan-ins which it has touched fire on time. */
export class Arrivals {
  readonly queues: FanInQueues;
  readonly #scope: Scope;
  readonly #batches: Coalescer<Arrival, Answer>;
  readonly #timers = new Map<string, NodeJS.Timeout>();

  constructor(scope: Scope, queues: FanInQueues) {
    this.queues = queues;
    this.#scope = scope;
    this.#batches = new Coalescer(async (name, arrivals, deadline) => {
      const { verdicts, ...tally } = await countArrivals(scope.stores, name, arrivals, deadline);
      const unsent = await this.attend(tally, deadline);
      return verdicts.map((verdict) => ({ verdict, unsent }));
    }, ARRIVALS_PER_WRITE);
    scope.closing.addEventListener('abort', () => {
      for (const timer of this.#timers.values()) clearTimeout(timer);
    });
  }

  async byCall(name: string, arrival: Arrival): Promise<Arrived> {
    const { verdict, unsent } = await this.#batches.add(name, arrival, this.#scope.stores.timeoutMs);
    if (verdict === 'stranger') {
      throw new BucketlineError(
        'INVALID_INPUT',
        `${quote(arrival.member)} is not among the parties of fan-in ${quote(name)}. Give one of their names.`,
      );
    }
    if (unsent && verdict !== 'late') {
      throw new BucketlineError(
        unsent instanceof BucketlineError && !isPassing(unsent) ? unsent.code : 'OUTCOME_UNKNOWN',
        `The arrival at fan-in ${quote(name)} is stored, but the fan-in's message may not be. Arriving again, or a ` +
          `sweep, enqueues it. ${messageOf(unsent)}`,
        { cause: unsent },
      );
    }
    return { duplicate: verdict === 'duplicate', late: verdict === 'late' };
  }

  /** An arrival that could never be counted must not hold up its message's queue, so it is kept as a refusal. */
  async byMessage(
    { name, member }: FanInRef,
    ended: { failed: boolean; result?: unknown },
    deadline: Deadline,
  ): Promise<void> {
    const { zookeeper, logger } = this.#scope.stores;
    let arrival: Arrival;
    try {
      // For a message that failed, `result` is the text of its last error.
      const { failed, result } = ended;
      arrival = failed ? { member, failed, error: String(result ?? '') } : { member, failed, result: asResult(result) };
    } catch (error) {
      arrival = { member, failed: true, error: messageOf(error) };
      logger.error({ fanIn: name, member, error: arrival.error }, 'A result cannot be kept, so its member has failed');
    }
    let reason: string;
    try {
      const answer = this.#batches.add(name, arrival, this.#scope.stores.timeoutMs);
      const { verdict } = await (deadline.signal ? unlessAborted(deadline.signal, answer) : answer);
      if (verdict === 'counted' || verdict === 'duplicate') return;
      reason = verdict === 'late' ? 'The fan-in was full or had timed out.' : 'The member is not among the parties.';
    } catch (error) {
      if (deadline.signal?.aborted || !hasCode(error, 'NOT_FOUND', 'CORRUPT_PAYLOAD')) throw error;
      reason = error.message;
    }
    logger.error({ fanIn: name, member, reason }, 'A fan-in refused the arrival of a message');
    await keepRefusal(zookeeper, { name, ...arrival, reason }, deadline);
  }

  /** Enqueues a fan-in's message if it is owed, or else sets a timer for it. A failure is returned, not thrown. */
  async attend(tally: Tally, deadline: Deadline): Promise<unknown> {
    const { stores } = this.#scope;
    const { name } = tally.state;
    try {
      const now = (await stores.zookeeper.clock(deadline)).earliest();
      const delayMs = dueInMs(tally, now);
      if (delayMs === 0) await fire(stores, this.queues, homeOf('fan-ins', name), now, deadline);
      this.#remind(name, delayMs || Infinity);
      return undefined;
    } catch (error) {
      this.#putOff(name, error);
      return error;
    }
  }

  #putOff(name: string, error: unknown): void {
    const { logger } = this.#scope.stores;
    logger.warn({ fanIn: name, error: messageOf(error) }, 'A fan-in could not enqueue its message yet');
    this.#remind(name, isPassing(error) ? RETRY_MS : Infinity);
  }

  /** A timeout that is far off is left to the sweeper, so that timers do not pile up. */
  #remind(name: string, delayMs: number): void {
    const scope = this.#scope;
    clearTimeout(this.#timers.get(name));
    this.#timers.delete(name);
    if (delayMs > HOUR_MS || scope.closing.aborted) return;
    const look = async (): Promise<void> => {
      this.#timers.delete(name);
      const deadline = scope.deadline();
      const home = homeOf('fan-ins', name);
      const fanIn = await findFanIn(scope.stores.zookeeper, home, deadline).catch((error) => this.#putOff(name, error));
      if (fanIn) await this.attend(fanIn, deadline);
    };
    this.#timers.set(name, setTimeout(() => scope.detach(look()), delayMs + 1).unref());
  }
}
