import { setMaxListeners } from 'node:events';
import type { BucketlineError } from '../../errors.ts';
import type { Session } from '../../zookeeper/index.ts';
import type { Claim, Demand } from '../ledger/claims.ts';
import { type Ledger, lagName } from '../ledger/ledger.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { Crew } from './crew.ts';
import { type Lane, shuffledLanes } from './lane.ts';
import { deleteEphemeral, presencePath } from './presence.ts';
import { leaseLost, Run } from './run.ts';
import type { Runner } from './runner.ts';
import type { Slots } from './slots.ts';

/** A worker times its handlers out itself. The stored deadline is later, and is for when it cannot. */
const DEADLINE_GRACE_MS = 2000;

/** A worker during one ZooKeeper session: its presence, a lane for each partition, and what it has claimed. */
export class Shift implements Crew {
  readonly session: Session;
  readonly id: string;
  readonly slots: Slots;
  readonly waits: boolean;
  readonly runner: Runner;
  readonly #queue: StoredQueue;
  readonly #lanes: Lane[];
  /** Those whose claims are being written. */
  readonly #reserved = new Map<Lane, Run[]>();
  readonly #controller = new AbortController();
  readonly #startedAt = performance.now();
  /** A suspect is claimed or running. Two never run together, so the next death names the guilty one. */
  #suspect = false;
  /**
   * Every run that holds a lease. Ended ones are dropped as new ones start. It is not a `Set`, because in V8 one that
   * changes this often keeps its old members from being collected.
   */
  #runs: Run[] = [];
  #running = 0;
  #closed = false;
  #evicted = false;

  constructor(runner: Runner, queue: StoredQueue, session: Session, id: string) {
    this.runner = runner;
    this.session = session;
    this.id = id;
    this.slots = runner.slots;
    this.waits = runner.waits;
    this.#queue = queue;
    this.#lanes = shuffledLanes(queue, this);
    // Every lane's reads and moves listen here.
    setMaxListeners(0, this.signal);
  }

  get signal(): AbortSignal {
    return this.#controller.signal;
  }

  /** The sessions that an outage ended are gone from the server within one timeout of its end. */
  get afterOutage(): boolean {
    return this.runner.lostSession && performance.now() - this.#startedAt < 2 * this.session.timeoutMs;
  }

  get quiet(): boolean {
    return !this.#evicted && this.#running + this.#reserved.size === 0 && this.#lanes.every((lane) => lane.quiet);
  }

  /** Returns when the session is lost, or when the worker has stopped and all is handed back. */
  async run(): Promise<void> {
    const evict = (): void => this.evict();
    this.session.signal.addEventListener('abort', evict);
    await Promise.all(this.#lanes.map((lane) => lane.run()));
    this.session.signal.removeEventListener('abort', evict);
    this.evict();
    await deleteEphemeral(this.#queue, presencePath(this.#queue, this.id), this.session);
  }

  /** The worker is stopping, so what is still being fetched goes back without waiting for S3. */
  windDown(): void {
    for (const run of this.#runs) if (!run.started) run.abort(leaseLost());
    this.ring();
  }

  /** Stops waiting for handlers and moves. */
  abort(reason: BucketlineError): void {
    this.#controller.abort(reason);
    for (const run of this.#runs) run.abort(reason);
    this.ring();
  }

  ring(): void {
    for (const lane of this.#lanes) lane.ring();
  }

  alive(): boolean {
    if (!this.#evicted && (this.#queue.deleted || !this.session.alive())) this.evict();
    return !this.#evicted;
  }

  evict(): void {
    this.#evicted = true;
    this.abort(leaseLost());
  }

  wants(): boolean {
    return this.runner.wants();
  }

  demand(batches: number): Demand {
    const { handlerTimeoutMs } = this.#queue.settings;
    const deadline = handlerTimeoutMs ? this.#queue.clock.latest() + handlerTimeoutMs + DEADLINE_GRACE_MS : 0;
    const terms = { owner: this.id, deadline, pulled: false };
    return { batches, size: this.runner.job.maxMessages, suspects: this.#suspect ? 0 : 1, terms: () => terms };
  }

  reserve(lane: Lane, claims: Claim[]): void {
    if (claims.length === 0) return;
    this.slots.take(claims.length);
    if (claims.some(({ suspect }) => suspect)) this.#suspect = true;
    const runs = claims.map((claim) => new Run(this, lane, claim));
    this.#reserved.set(lane, runs);
    // By then the write is on its way, and there is nothing else to do until it is answered.
    setImmediate(() => {
      if (this.#reserved.get(lane) === runs) for (const run of runs) run.prepare();
    });
  }

  cancel(lane: Lane): void {
    for (const { claim } of this.#reserved.get(lane) ?? []) this.#free(claim);
    this.#reserved.delete(lane);
  }

  start(lane: Lane): void {
    const runs = this.#reserved.get(lane);
    if (!runs) return;
    this.#reserved.delete(lane);
    this.#runs = this.#runs.filter((run) => run.holding).concat(runs);
    this.#running += runs.length;
    const tooLate = this.signal.aborted || !this.wants();
    for (const run of runs) {
      if (tooLate) run.abort(leaseLost());
      void run.execute().then(this.#ended);
    }
    if (this.slots.full) for (const other of this.#lanes) other.slotsFilled();
  }

  vacate({ claim, lane }: Run): void {
    this.#free(claim);
    if (this.#evicted) this.slots.offer();
    else if (claim.suspect) this.ring();
    else lane.ring();
  }

  review(lane: Lane, { lags }: Ledger): void {
    const held = lags.filter(({ lease }) => lease?.owner === this.id);
    const tokens = new Map(held.map((lag) => [lagName(lag), lag.lease?.token]));
    for (const run of this.#runs) {
      const { token, parts } = run.claim;
      if (run.lane === lane && run.holding && parts.some((part) => tokens.get(lagName(part)) !== token)) {
        run.abort(leaseLost());
      }
    }
  }

  turned(): void {
    if (this.#running + this.#reserved.size > 0) return;
    if (this.wants()) this.runner.idled();
    else if (!this.#closed) {
      this.#closed = true;
      for (const lane of this.#lanes) lane.close();
    }
  }

  trouble(error: unknown): void {
    if (this.#queue.deleted || (this.alive() && !this.signal.aborted)) this.runner.trouble(error);
  }

  readonly #ended = (): void => {
    if (--this.#running === 0) this.#runs = [];
    this.turned();
  };

  #free({ suspect }: Claim): void {
    this.slots.give(1);
    if (suspect) this.#suspect = false;
  }
}
