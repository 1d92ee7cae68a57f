import { constants } from 'node:os';
import type { Worker } from '../consumer/worker.ts';
import { sleep } from '../core/deadline.ts';
import { hasCode, messageOf } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { Message } from '../core/types.ts';
import type { Queue } from '../library/queue.ts';
import { runChild, StartFailure } from './child.ts';
import { USER_ENVIRONMENT } from './environment.ts';
import { variablesOf } from './message-variables.ts';
import { failureOfOutput, note, print } from './output.ts';
import { aborted } from './signals.ts';

const ENDED_BY_SIGPIPE = 128 + constants.signals.SIGPIPE;

/** A worker that runs a command for each message. */
export class Jobs {
  readonly #queue: string;
  readonly #command: string[];
  readonly #worker: Worker;
  readonly #halt = new AbortController();
  readonly #handBack = new AbortController();
  #running = 0;
  #stranded = false;
  #fault: Error | undefined;
  #storeFault: Error | undefined;

  constructor(queue: Queue, command: string[], concurrency: number) {
    this.#queue = queue.name;
    this.#command = command;
    this.#worker = queue
      .consume((message) => this.#handle(message), { concurrency })
      .on('failed', ({ id, attempt }, error, exhausted) => {
        note(`Message ${id} failed on attempt ${attempt}${exhausted ? ', its last' : ''}: ${messageOf(error)}`);
      })
      .on('completed', () => {
        this.#storeFault = undefined;
      })
      .on('lost', ({ id }) => note(`Lost the lease on message ${id}, so this attempt does not count.`))
      .on('error', (error) => {
        // An outage repeats its error, and an error that ends the worker is reported at the exit.
        const isNews =
          error.message !== this.#storeFault?.message && !hasCode(error, 'NOT_FOUND', 'UNSUPPORTED_FORMAT');
        if (isNews) note(error.message);
        this.#storeFault = error;
      });
    void this.#worker.done.then(() => {
      if (!this.#halt.signal.aborted) this.#fault = this.#storeFault;
      this.#halt.abort();
    });
  }

  get running(): number {
    return this.#running;
  }

  /** Aborted once no more commands will start. */
  get halted(): AbortSignal {
    return this.#halt.signal;
  }

  /** Lets running commands finish, unless `now` is aborted. It throws the fault that halted the worker, if any. */
  async stop(now: AbortSignal): Promise<void> {
    this.#halt.abort();
    void aborted(now).then(() => this.#handBack.abort());
    await this.#worker.stop({ signal: this.#handBack.signal });
    // A command that was told to end has a few seconds to do so.
    while (this.#running > 0) await sleep(20);
    if (this.#fault) throw this.#fault;
  }

  async #handle(message: Message): Promise<void> {
    this.#running++;
    try {
      if (await this.#run(message)) return;
      this.#stranded = true;
      this.#halt.abort();
    } finally {
      // A moment later, so that the worker has first seen how the last command ended.
      if (--this.#running === 0 && this.#stranded) setImmediate(() => this.#handBack.abort());
    }
    // The message is not at fault. Stopping hands it back, at no cost of an attempt.
    await aborted(message.signal);
    message.signal.throwIfAborted();
  }

  /** Resolves to false if no command could do its work. */
  async #run(message: Message): Promise<boolean> {
    const env = variablesOf(this.#queue, message, USER_ENVIRONMENT);
    let status: number;
    try {
      status = await runChild(this.#command, { env, input: await message.stream(), signal: message.signal });
    } catch (error) {
      if (!(error instanceof StartFailure)) throw error;
      this.#fault = error;
      return false;
    }
    message.signal.throwIfAborted();
    if (status === 0) return true;
    // The closed pipe may be our output, which it shares, or one of its own. Only a write can tell.
    if (status === ENDED_BY_SIGPIPE) await print('');
    if (failureOfOutput()) return false;
    throw new Error(`${quote(this.#command[0] ?? '')} ended with status ${status}.`);
  }
}
