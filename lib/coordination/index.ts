import type { Deadline } from '../core/deadline.ts';
import type { FanInSummary, RefusedArrival } from '../core/fan-in-types.ts';
import { parseInput } from '../core/input.ts';
import { type Listing, listing } from '../core/listing.ts';
import type { FanInRef } from '../core/message-types.ts';
import type { Stores } from '../storage/stores.ts';
import type { ZooKeeper } from '../zookeeper/index.ts';
import { Barrier } from './barrier/index.ts';
import { barrierStatus } from './barrier/status.ts';
import { Arrivals } from './fan-in/arrivals.ts';
import { FanIn } from './fan-in/index.ts';
import { listRefusals } from './fan-in/refusals.ts';
import type { FanInQueues } from './fan-in/store.ts';
import { readSummary } from './fan-in/store.ts';
import { type Kind, listHomes } from './homes.ts';
import { type Lock, Locks, lockStatus } from './lock/index.ts';
import {
  type BarrierOptions,
  type FanInOptions,
  type ListNamesOptions,
  listNamesOptionsSchema,
  nameSchema,
} from './options.ts';
import { Scope } from './scope.ts';
import { type Sequence, Sequences } from './sequence.ts';
import type { BarrierStatus, LockStatus } from './types.ts';

/** The barriers, fan-ins, locks and sequences of one connection. */
export class Coordination {
  readonly #scope: Scope;
  readonly #locks: Locks;
  readonly #sequences: Sequences;
  readonly #arrivals: Arrivals;

  constructor(stores: Stores, queues: FanInQueues) {
    this.#scope = new Scope(stores);
    this.#locks = new Locks(this.#scope);
    this.#sequences = new Sequences(stores);
    this.#arrivals = new Arrivals(this.#scope, queues);
  }

  barrier(name: string, options: BarrierOptions = {}): Barrier {
    return new Barrier(this.#scope, parseInput(nameSchema, name, 'barrier name'), options);
  }

  lock(name: string): Lock {
    return this.#locks.named(parseInput(nameSchema, name, 'lock name'));
  }

  sequence(name: string): Sequence {
    return this.#sequences.named(parseInput(nameSchema, name, 'sequence name'));
  }

  async createFanIn(name: string, options: FanInOptions): Promise<FanIn> {
    return FanIn.create(this.#scope, this.#arrivals, parseInput(nameSchema, name, 'fan-in name'), options);
  }

  fanIn(name: string): FanIn {
    return new FanIn(this.#scope, this.#arrivals, parseInput(nameSchema, name, 'fan-in name'));
  }

  arrive(fanIn: FanInRef, outcome: { failed: boolean; result?: unknown }, deadline: Deadline): Promise<void> {
    return this.#arrivals.byMessage(fanIn, outcome, deadline);
  }

  listBarriers(options: ListNamesOptions = {}): Listing<BarrierStatus> {
    return this.#list('barriers', options, barrierStatus);
  }

  listLocks(options: ListNamesOptions = {}): Listing<LockStatus> {
    return this.#list('locks', options, lockStatus);
  }

  listFanIns(options: ListNamesOptions = {}): Listing<FanInSummary> {
    return this.#list('fan-ins', options, readSummary);
  }

  listRefusedArrivals(): Listing<RefusedArrival> {
    return listing(() => listRefusals(this.#scope.stores.zookeeper, () => this.#scope.deadline()));
  }

  close(): Promise<void> {
    return this.#scope.close();
  }

  #list<T>(
    kind: Kind,
    options: ListNamesOptions,
    read: (zookeeper: ZooKeeper, home: string, deadline: Deadline) => Promise<T | undefined>,
  ): Listing<T> {
    const { after } = parseInput(listNamesOptionsSchema, options, 'listing option');
    const { zookeeper } = this.#scope.stores;
    const range = { kind, after, deadline: (): Deadline => this.#scope.deadline() };
    return listing(() => listHomes(zookeeper, range, (home, deadline) => read(zookeeper, home, deadline)));
  }
}
