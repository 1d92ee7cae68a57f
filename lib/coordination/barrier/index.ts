import { hostname } from 'node:os';
import { BucketlineError } from '../../core/errors.ts';
import { parseInput, quote } from '../../core/input.ts';
import { directoryOf, randomId } from '../named-nodes.ts';
import {
  type BarrierOptions,
  barrierOptionsSchema,
  type EnterOptions,
  enterOptionsSchema,
  type Parties,
  partiesOf,
} from '../options.ts';
import type { BarrierStatus, Round } from '../types.ts';
import type { Waits } from '../waits.ts';
import { Entering, type Entrant } from './entering.ts';
import { Inside } from './inside.ts';
import { barrierStatus } from './status.ts';
import { NO_TOTALS, resetRounds } from './transitions.ts';

/** A double barrier: its members start together and finish together, round after round. */
export class Barrier {
  readonly name: string;
  readonly #waits: Waits;
  readonly #parties: Parties | undefined;

  constructor(waits: Waits, name: string, options: BarrierOptions) {
    const { parties } = parseInput(barrierOptionsSchema, options, 'barrier option');
    this.name = name;
    this.#waits = waits;
    this.#parties = parties === undefined ? undefined : partiesOf(parties);
  }

  /** Waits until all the parties are in. Throws `TIMEOUT` after `timeoutMs`, and the caller then no longer counts. */
  async enter(options: EnterOptions = {}): Promise<Round> {
    const { member, ...wait } = parseInput(enterOptionsSchema, options, 'barrier option');
    const entrant = this.#entrant(member);
    const waits = this.#waits;
    return waits.cancellable(
      { ...wait, what: `enter barrier ${quote(this.name)}` },
      async (cancellation) => new Inside(waits, entrant, await new Entering(waits, entrant).run(cancellation)).round,
      (round) => round.abandon(),
    );
  }

  async status(): Promise<BarrierStatus> {
    const { name } = this;
    const status = await barrierStatus(
      this.#waits.stores.zookeeper,
      directoryOf('barriers', name),
      this.#waits.deadline(),
    );
    return (
      status ?? { name, parties: undefined, waiting: 0, inside: 0, rounds: [], totals: { ...NO_TOTALS, timeouts: 0 } }
    );
  }

  /** Breaks every round that has a member, waiting or inside, and says how many there were. */
  reset(): Promise<number> {
    return resetRounds(this.#waits.stores.zookeeper, directoryOf('barriers', this.name), this.#waits.deadline());
  }

  #entrant(member: string | undefined): Entrant {
    const { name } = this;
    const parties = this.#parties;
    if (!parties) {
      throw new BucketlineError(
        'INVALID_INPUT',
        `To enter barrier ${quote(name)}, give its "parties": a count or names.`,
      );
    }
    if (parties.names && (member === undefined || !parties.names.includes(member))) {
      const who = member === undefined ? 'A caller without a name' : quote(member);
      throw new BucketlineError(
        'INVALID_INPUT',
        `${who} is not among the parties of barrier ${quote(name)}. Give one of their names as "member".`,
      );
    }
    return { name, parties, member: member ?? `${hostname().slice(0, 24)}-${process.pid}-${randomId()}` };
  }
}
