import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';

const NAMES_SHOWN = 5;

function some(names: string[]): string {
  const more = names.length > NAMES_SHOWN ? ` and ${names.length - NAMES_SHOWN} more` : '';
  return names.slice(0, NAMES_SHOWN).map(quote).join(', ') + more;
}

/** The others did not all enter, or leave, in time. */
export class BarrierTimeoutError extends BucketlineError {
  /** The members that had entered, or had left, including the caller. */
  readonly arrived: string[];
  /** The members that had not. For `enter` they are known only if the parties are names. */
  readonly missing: string[] | undefined;

  constructor(name: string, step: 'enter' | 'leave', parties: number, arrived: string[], missing?: string[]) {
    const who = missing ? `Missing: ${some(missing)}.` : `Arrived: ${some(arrived)}.`;
    super(
      'TIMEOUT',
      `Timed out waiting to ${step} barrier ${quote(name)}, with ${arrived.length} of ${parties} members ready. ${who}`,
    );
    this.arrived = arrived;
    this.missing = missing;
  }
}

/** A round cannot finish. The barrier itself is ready for the next one. */
export class BarrierBrokenError extends BucketlineError {
  /** The members that went without leaving. It is empty if the barrier was reset. */
  readonly lost: string[];

  constructor(name: string, round: number, lost: string[]) {
    const why = lost.length > 0 ? `${some(lost)} went without leaving` : 'the barrier was reset';
    super('BARRIER_BROKEN', `Round ${round} of barrier ${quote(name)} is broken: ${why}. Enter again for a new round.`);
    this.lost = lost;
  }
}
