import { setTimeout } from 'node:timers/promises';
import type * as z from 'zod';
import { drain } from '../consumer/drain.ts';
import type { HandlerAdapter } from '../consumer/handler.ts';
import { Worker } from '../consumer/worker.ts';
import type { QueueSource, WorkerOptions } from '../consumer/worker-loop.ts';
import { WorkerLoop } from '../consumer/worker-loop.ts';
import { BucketlineError } from '../core/errors.ts';
import type { drainOptionsSchema, StopOptions } from '../core/options.ts';
import type { DrainResult } from '../core/types.ts';
import type { Sweeper } from '../maintenance/sweep.ts';
import { SWEEP_EVERY_MS } from '../maintenance/sweep.ts';
import type { Stores } from '../storage/stores.ts';
import type { QueueRegistry } from './queue-registry.ts';

/** The workers and drains of one connection. While there are any, it offers to do the housekeeping now and then. */
export class WorkerRegistry {
  readonly #stores: Stores;
  readonly #queues: QueueRegistry;
  readonly #sweeper: Sweeper;
  readonly #workers = new Set<WorkerLoop>();
  readonly #drains = new Set<Promise<unknown>>();
  readonly #closed = new AbortController();
  #sweeping = false;

  constructor(stores: Stores, queues: QueueRegistry, sweeper: Sweeper) {
    this.#stores = stores;
    this.#queues = queues;
    this.#sweeper = sweeper;
  }

  consume(name: string, handler: HandlerAdapter, concurrency: number): Worker {
    return new Worker((events) => this.#start(this.#sourceOf(name), { handler, concurrency, events }));
  }

  async drain(
    name: string,
    handler: HandlerAdapter,
    options: z.output<typeof drainOptionsSchema>,
  ): Promise<DrainResult> {
    const source = this.#sourceOf(name);
    const draining = drain(source, (worker) => this.#start(source, worker), handler, options);
    // The connection stays open until the drain has counted what remains.
    this.#drains.add(draining);
    const result = await draining.finally(() => this.#drains.delete(draining));
    // A queue that only ever sees short drains needs its housekeeping too.
    if (options.deadline === undefined && !options.signal?.aborted) await this.#sweeper.sweepIfDue(this.#closed.signal);
    return result;
  }

  get calledByHandler(): boolean {
    return [...this.#workers].some((worker) => worker.calledByHandler);
  }

  async close(options: StopOptions): Promise<void> {
    this.#closed.abort();
    await Promise.all([...this.#workers].map((worker) => worker.stop(options)));
    await Promise.allSettled(this.#drains);
  }

  #sourceOf(name: string): QueueSource {
    return { name, stores: this.#stores, open: () => this.#queues.current(name) };
  }

  #start(source: QueueSource, options: WorkerOptions): WorkerLoop {
    if (this.#closed.signal.aborted) throw new BucketlineError('UNAVAILABLE', 'The connection is closed.');
    const worker = new WorkerLoop(source, options);
    this.#workers.add(worker);
    void worker.done.then(() => this.#workers.delete(worker));
    if (!this.#sweeping) void this.#sweepWhileWorking();
    return worker;
  }

  async #sweepWhileWorking(): Promise<void> {
    const { signal } = this.#closed;
    this.#sweeping = true;
    for (;;) {
      // This wait can outlast the last worker, and must not keep the process alive then.
      await setTimeout(SWEEP_EVERY_MS * (1 + Math.random() / 4), undefined, { signal, ref: false }).catch(() => {});
      if (signal.aborted || this.#workers.size === 0) break;
      await this.#sweeper.sweepIfDue(signal);
    }
    this.#sweeping = false;
  }
}
