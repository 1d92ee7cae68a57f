/** Something that is being waited for. */
export interface Waiting {
  endsAt: number;
  signal: AbortSignal | undefined;
  /** Called at most once, when the deadline has passed or the signal is aborted. */
  giveUp(): void;
}

/** Deadlines that lie close together are served by one pass. */
const MIN_DELAY_MS = 2;
const MAX_DELAY_MS = 60_000;

/** Ends any number of waits with one timer, and one listener for each distinct signal. */
export class Deadlines {
  readonly #all = new Set<Waiting>();
  readonly #bySignal = new Map<AbortSignal, Set<Waiting>>();
  #timer: NodeJS.Timeout | undefined;
  #next = Number.POSITIVE_INFINITY;

  add(waiting: Waiting): void {
    this.#all.add(waiting);
    if (waiting.endsAt < this.#next) this.#schedule(waiting.endsAt);
    const { signal } = waiting;
    if (!signal) return;
    const others = this.#bySignal.get(signal);
    if (others) {
      others.add(waiting);
    } else {
      this.#bySignal.set(signal, new Set([waiting]));
      signal.addEventListener('abort', this.#onAbort);
    }
  }

  delete(waiting: Waiting): void {
    const { signal } = waiting;
    if (!this.#all.delete(waiting) || !signal) return;
    const others = this.#bySignal.get(signal);
    others?.delete(waiting);
    if (others?.size) return;
    this.#bySignal.delete(signal);
    signal.removeEventListener('abort', this.#onAbort);
  }

  /** Gives up on everything now. */
  close(): void {
    clearTimeout(this.#timer);
    for (const waiting of this.#all) this.#giveUp(waiting);
  }

  readonly #onAbort = (event: Event): void => {
    for (const waiting of this.#bySignal.get(event.target as AbortSignal) ?? []) this.#giveUp(waiting);
  };

  #giveUp(waiting: Waiting): void {
    this.delete(waiting);
    waiting.giveUp();
  }

  #schedule(endsAt: number): void {
    clearTimeout(this.#timer);
    this.#next = endsAt;
    const delayMs = Math.min(MAX_DELAY_MS, Math.max(MIN_DELAY_MS, endsAt - performance.now()));
    // The pass runs after the sockets are read, so that a reply that has already arrived still counts.
    this.#timer = setTimeout(() => setImmediate(() => this.#pass()), delayMs).unref();
  }

  #pass(): void {
    const time = performance.now();
    this.#next = Number.POSITIVE_INFINITY;
    let next = this.#next;
    for (const waiting of this.#all) {
      if (waiting.endsAt <= time) this.#giveUp(waiting);
      else next = Math.min(next, waiting.endsAt);
    }
    if (next < this.#next) this.#schedule(next);
  }
}
