/** A request is sent again once it has taken twice the median of the last few of its kind and size. */
const SAMPLES = 15;
const TIMES_MEDIAN = 2;
/** Below this, a delay is more often the process's own than S3's. */
const SOONEST_MS = 40;
/** A new connection has no samples, and in a function it may never get more than a few. */
const GUESS = { ms: 50, bytesPerMs: 20_000 };
/** A hedge can be slow too, and one slow PUT holds up all that are behind it. */
const HEDGES_PER_REQUEST = 2;
/** Each request earns a share of a hedge, so that a slow S3 is not made slower. */
const BUDGET = { atFirst: 2, earned: 0.08, most: 10 };
/** For so long after S3 has failed a request or asked to slow down, nothing is sent twice. */
const HOLD_MS = 10_000;

/** Marks a hedge, so that a proxy or a request log can tell it from a retry. */
export const HEDGE_HEADER = 'x-bucketline-hedge';

/** Decides when a request of one kind is sent again while its first try is still on its way. */
export class Hedging {
  /** The latest times to an answer, by the size of the request in powers of four. */
  readonly #samples: number[][] = [];
  #budget = BUDGET.atFirst;
  #heldUntil = 0;

  /** Calls `hedge` whenever another try is due, until the function that it gives is called at the first answer. */
  watch(bytes: number, hedge: () => void): (answered: boolean) => void {
    const start = performance.now();
    const samples = this.#samplesOf(bytes);
    const median = samples.toSorted((a, b) => a - b)[(samples.length - 1) >> 1] as number;
    let left = HEDGES_PER_REQUEST;
    let isOver = false;
    const fire = (): void => {
      if (isOver || performance.now() < this.#heldUntil) return;
      // A short stall of all requests can use up the budget, which those that follow soon earn back.
      if (this.#budget >= 1) {
        this.#budget--;
        left--;
        hedge();
      }
      if (left > 0) timer.refresh();
    };
    // After a stall of the event loop, timers run before the answers that have come meanwhile are read.
    const timer = setTimeout(() => setImmediate(fire), Math.max(SOONEST_MS, TIMES_MEDIAN * median)).unref();
    this.#budget = Math.min(BUDGET.most, this.#budget + BUDGET.earned);
    return (answered) => {
      if (isOver) return;
      isOver = true;
      clearTimeout(timer);
      if (answered && samples.push(performance.now() - start) > SAMPLES) samples.shift();
    };
  }

  hold(): void {
    this.#heldUntil = performance.now() + HOLD_MS;
  }

  #samplesOf(bytes: number): number[] {
    const size = Math.ceil(Math.log2(1 + bytes / 2 ** 16) / 2 - 0.5);
    this.#samples[size] ??= [GUESS.ms + bytes / GUESS.bytesPerMs];
    return this.#samples[size];
  }
}
