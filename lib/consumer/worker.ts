import { EventEmitter } from 'node:events';
import { parseInput } from '../core/input.ts';
import type { StopOptions } from '../core/options.ts';
import { stopOptionsSchema } from '../core/options.ts';
import type { WorkerEvents } from '../core/types.ts';
import type { WorkerLoop } from './worker-loop.ts';

/** Runs a handler for a queue's messages until it is stopped. It outlasts outages and lost sessions by itself. */
export class Worker extends EventEmitter<WorkerEvents> {
  /** Resolves once it has stopped, whether it was told to or its queue is gone. */
  readonly done: Promise<void>;
  readonly #loop: WorkerLoop;

  /** @internal */
  constructor(start: (events: EventEmitter<WorkerEvents>) => WorkerLoop) {
    super();
    this.#loop = start(this);
    this.done = this.#loop.done.then(() => {});
  }

  /**
   * Claims no more, lets running handlers finish, and hands back the rest at no cost in attempts. After `timeoutMs`,
   * or when `signal` is aborted, the running ones are aborted and handed back too. Inside a handler that it would
   * wait for, it resolves at once, and the worker stops when that handler has ended.
   */
  async stop(options: StopOptions = {}): Promise<void> {
    const stopping = this.#loop.stop(parseInput(stopOptionsSchema, options, 'stop option'));
    if (!this.#loop.calledByHandler) await stopping;
  }
}
