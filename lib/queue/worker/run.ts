import { setMaxListeners } from 'node:events';
import { BucketlineError } from '../../errors.ts';
import { sleep } from '../../wait.ts';
import type { Claim, Part } from '../ledger/claims.ts';
import { corruption, isIntact, type StoredMessage } from '../log/segment.ts';
import { Delivery, type Reading, readToDeliver } from '../message.ts';
import type { Ending } from './job.ts';
import type { Lane } from './lane.ts';
import { fairEnding, finishedOf, type Item, isOutage, outcomeOf, runnableOf } from './outcome.ts';
import type { Shift } from './shift.ts';

/** How long an aborted handler keeps its slot. One that ignores its signal must not stop the worker for good. */
const WIND_DOWN_MS = 1000;
const ARRIVAL_RETRY_MS = 500;
/** Of a lease with a deadline, this much is kept for storing the outcome. */
const REPORT_MS = 750;

/** One claim, from fetching its messages to the verdict on what its handler did. */
export class Run implements Reading {
  readonly lane: Lane;
  readonly claim: Claim;
  /** Its handler has been called. */
  started = false;
  /** Its leases should still be in the ledger, because no outcome has been reported. */
  holding = true;
  readonly #shift: Shift;
  /** For each part of the claim, once they are fetched. */
  #items: Item[][] = [];
  #controller: AbortController | undefined;
  #aborted: BucketlineError | undefined;
  #interrupt: ((nothing: undefined) => void) | undefined;

  constructor(shift: Shift, lane: Lane, claim: Claim) {
    this.#shift = shift;
    this.lane = lane;
    this.claim = claim;
  }

  /** Made when first asked for, since most handlers never do. */
  get signal(): AbortSignal {
    // After a freeze, this is what notices that the session is over.
    this.#shift.alive();
    if (!this.#controller) {
      this.#controller = new AbortController();
      // Every message of a batch shares it.
      setMaxListeners(0, this.#controller.signal);
    }
    if (this.#aborted) this.#controller.abort(this.#aborted);
    return this.#controller.signal;
  }

  /** A `TIMEOUT` fails the messages. Any other reason hands them back. */
  abort(reason: BucketlineError): void {
    this.#aborted ??= reason;
    this.#controller?.abort(this.#aborted);
    this.#interrupt?.(undefined);
  }

  downloadFailed(id: string, error: Error): void {
    for (const item of this.#items.flat()) if (item.message.id === id) item.fault = error;
  }

  /** Makes its messages if they are in memory, as they mostly are after a prefetch. Gives whether they are made. */
  prepare(): boolean {
    if (this.#items.length > 0) return true;
    const { partition } = this.lane;
    const parts = this.claim.parts.map(({ priority, offsets }) => partition.log(priority).reader.cached(offsets));
    if (parts.every((messages) => messages?.every(isIntact))) this.#items = this.#itemsOf(parts as StoredMessage[][]);
    return this.#items.length > 0;
  }

  async execute(): Promise<void> {
    // Awaited even when they are ready, so that no handler starts in the middle of its lane's turn.
    await (this.prepare() || this.#fetch());
    const runnable = runnableOf(this.#items);
    this.started =
      runnable.length > 0 && this.#shift.alive() && this.#shift.wants() && !this.#aborted && this.#timeToStart() > 0;
    if (this.started) await this.#handle(runnable);
    else this.#shift.vacate(this);

    this.holding = false;
    const reports = this.claim.parts.map((part, index) => this.#report(part, this.#items[index] ?? []));
    for (const report of reports) await report;
  }

  /** How much later the handler could start and still have all its time within the lease. */
  #timeToStart(): number {
    const { clock, settings } = this.lane.partition.queue;
    if (this.claim.deadline === 0) return Infinity;
    return Math.max(0, this.claim.deadline - (settings.handlerTimeoutMs ?? Infinity) - REPORT_MS - clock.earliest());
  }

  /** If a store is down there are no items: that is not the messages' fault, and they go back. */
  async #fetch(): Promise<void> {
    const { partition } = this.lane;
    const wait = partition.queue.wait();
    const reads = this.claim.parts.map(({ priority, offsets }) =>
      readToDeliver(partition.log(priority), offsets, wait),
    );
    // A slow fetch must not run the lease out, which would cost an attempt. It goes on, and serves the next claim.
    const timer = this.claim.deadline > 0 ? setTimeout(() => this.abort(leaseLost()), this.#timeToStart()) : undefined;
    const parts = await this.#unlessAborted(Promise.all(reads).catch((error: unknown) => void this.lane.rest(error)));
    clearTimeout(timer);
    this.#items = this.#itemsOf(parts ?? []);
  }

  #unlessAborted<T>(work: Promise<T>): Promise<T | undefined> {
    return new Promise((resolve) => {
      this.#interrupt = resolve;
      if (this.#aborted) resolve(undefined);
      void work.then(resolve);
    });
  }

  #itemsOf(parts: StoredMessage[][]): Item[][] {
    const { queue } = this.lane.partition;
    return parts.map((messages, index) => {
      const { priority, attempt } = this.claim.parts[index] as Part;
      return messages.map((stored, place) => {
        const message = new Delivery(queue, priority, stored, place === 0 ? attempt : 1, this.claim.token, this);
        const fault = isIntact(stored) ? undefined : corruption(stored.header);
        return { stored, message, fault, ending: fault && { error: fault } };
      });
    });
  }

  async #handle(items: Item[]): Promise<void> {
    const { handlerTimeoutMs } = this.lane.partition.queue.settings;
    const timeOut = (): void => {
      this.abort(new BucketlineError('TIMEOUT', `The handler took longer than ${handlerTimeoutMs} ms.`));
    };
    const timer = handlerTimeoutMs === undefined ? undefined : setTimeout(timeOut, handlerTimeoutMs);
    const startedAt = performance.now();
    const handling = this.#shift.runner.job.handle(items.map(({ message }) => message));
    const endings = await this.#unlessAborted(handling);
    this.#shift.runner.handled(performance.now() - startedAt);
    clearTimeout(timer);

    if (!endings || this.#aborted) {
      if (this.#aborted?.code === 'TIMEOUT') for (const item of items) item.ending = { error: this.#aborted };
      const woundDown = new Promise((resolve) => setTimeout(resolve, WIND_DOWN_MS).unref());
      void Promise.race([handling, woundDown]).then(() => this.#shift.vacate(this));
      return;
    }
    const faults = items.filter(({ fault }) => fault).map(({ fault }) => fault as Error);
    items.forEach((item, index) => {
      item.ending = fairEnding(item, endings[index] as Ending, faults);
    });
    if (faults.some(isOutage) && items.some(({ ending }) => !ending)) this.lane.rest(faults.find(isOutage));
    if (items.some(({ stored }) => stored.header.fanIn)) {
      for (const item of this.#items.flatMap(finishedOf)) await this.#arrive(item);
    }
    this.#shift.vacate(this);
  }

  /** Before the acknowledgement, so that a crash between the two repeats an arrival and never loses one. */
  async #arrive(item: Item): Promise<void> {
    const { queue } = this.lane.partition;
    const { fanIn } = item.stored.header;
    if (!fanIn) return;
    while (!this.signal.aborted) {
      try {
        return await queue.context.arrive(fanIn, { failed: false, ...item.ending }, queue.wait(this.signal));
      } catch (error) {
        this.#shift.trouble(error);
        await sleep(ARRIVAL_RETRY_MS, this.signal);
      }
    }
    item.ending = undefined;
  }

  async #report(part: Part, items: Item[]): Promise<void> {
    const { runner } = this.#shift;
    const outcome = outcomeOf(this.claim, part, items);
    const head = items[outcome.finished];
    const verdict = await this.lane.report(outcome);
    if (verdict === 'refused') {
      this.abort(leaseLost());
      if (this.started) for (const { message } of items) runner.lost(message);
      return;
    }
    for (const { message } of items.slice(0, outcome.finished)) runner.completed(message);
    if (head?.ending && 'error' in head.ending) runner.failed(head.message, head.ending.error, verdict === 'exhausted');
  }
}

export function leaseLost(): BucketlineError {
  return new BucketlineError('LEASE_LOST', 'The lease is lost, and another consumer may have the message now.');
}
