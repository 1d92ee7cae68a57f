import { BucketlineError } from '../../core/errors.ts';
import type { Arrived, FanInStatus } from '../../core/fan-in-types.ts';
import { parseInput, quote } from '../../core/input.ts';
import { retryOnConflict } from '../../zookeeper/records.ts';
import {
  type ArriveOptions,
  arriveOptionsSchema,
  type FanInOptions,
  fanInOptionsSchema,
  nameSchema,
} from '../options.ts';
import { partiesOf } from '../parties.ts';
import type { Scope } from '../scope.ts';
import type { Arrivals } from './arrivals.ts';
import { asResult, type Definition, failuresIn, messageFrom, summaryOf } from './rules.ts';
import { createFanIn, readAllSlots, removal, requireFanIn } from './store.ts';

/** A barrier for functions, which cannot wait: once all its members have arrived, it enqueues one message. */
export class FanIn {
  readonly name: string;
  /** It came from the `createFanIn` call that made the fan-in. */
  readonly created: boolean;
  readonly #scope: Scope;
  readonly #arrivals: Arrivals;

  static async create(scope: Scope, arrivals: Arrivals, name: string, options: FanInOptions): Promise<FanIn> {
    const { parties, ...rest } = parseInput(fanInOptionsSchema, options, 'fan-in option');
    if (rest.fanIn?.name === name) {
      throw new BucketlineError('INVALID_INPUT', `Fan-in ${quote(name)} cannot arrive at itself. Name another.`);
    }
    const deadline = scope.deadline();
    // Found out later, a message that its queue cannot take would have nobody to be refused to.
    const settings = await arrivals.queues.settingsOf(rest.queue);
    if (settings.ordering === 'group' && rest.group === undefined) {
      throw new BucketlineError(
        'INVALID_INPUT',
        `Queue ${quote(rest.queue)} is ordered by group, so fan-in ${quote(name)} needs a "group" for its message.`,
      );
    }
    const { count, names, digest } = partiesOf(parties);
    const definition: Definition = { parties: count, digest: names && digest, ...rest };
    const { created, ...tally } = await createFanIn(scope.stores, { name, definition, members: names ?? [] }, deadline);
    await arrivals.attend(tally, deadline);
    return new FanIn(scope, arrivals, name, created);
  }

  constructor(scope: Scope, arrivals: Arrivals, name: string, created = false) {
    this.name = name;
    this.created = created;
    this.#scope = scope;
    this.#arrivals = arrivals;
  }

  /** A member's first arrival stands, so it is safe to repeat. The last one returns once the message is enqueued. */
  async arrive(member: string, options: ArriveOptions = {}): Promise<Arrived> {
    const { failed, result } = parseInput(arriveOptionsSchema, options, 'arrival option');
    const arrival = { member: parseInput(nameSchema, member, 'member'), failed, result: asResult(result) };
    return this.#arrivals.byCall(this.name, arrival);
  }

  async status(): Promise<FanInStatus> {
    const { zookeeper } = this.#scope.stores;
    const deadline = this.#scope.deadline();
    await this.#arrivals.attend(await requireFanIn(zookeeper, this.name, deadline), deadline);
    // Enqueueing the message may have used up the time, and the status is wanted most when that fails.
    const rest = this.#scope.deadline();
    const fanIn = await requireFanIn(zookeeper, this.name, rest);
    const { arrivals, missing } = messageFrom(fanIn.state, await readAllSlots(zookeeper, fanIn, rest));
    return { ...summaryOf(fanIn.state, arrivals.length, failuresIn(arrivals)), arrivals, missing };
  }

  /** Removes it with its arrivals. If it has not enqueued its message, it never will. Its name is then free. */
  async delete(): Promise<void> {
    const { zookeeper, markers } = this.#scope.stores;
    const deadline = this.#scope.deadline();
    await retryOnConflict(`delete fan-in ${quote(this.name)}`, deadline, async () => {
      const ops = await removal(zookeeper, await requireFanIn(zookeeper, this.name, deadline), deadline);
      return (await markers.commit(ops, deadline)).outcome === 'committed' || undefined;
    });
  }
}
