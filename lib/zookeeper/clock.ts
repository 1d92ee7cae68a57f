const MAX_AGE_MS = 30_000;
const MAX_SPREAD_MS = 250;
/** How far the local clocks may part before a freeze is suspected. */
const MAX_DISAGREEMENT_MS = 100;
/** How much faster or slower than this machine's clock the server's may run. */
const DRIFT = 0.0002;

/** One reading of both local clocks. The monotonic one may stand still in a frozen process; the wall clock may jump. */
export interface LocalTime {
  monotonic: number;
  wall: number;
}

export function localTime(): LocalTime {
  return { monotonic: performance.now(), wall: Date.now() };
}

/** How long ago a time was, by whichever local clock has moved further. */
export function ageOf(time: LocalTime): number {
  return Math.max(performance.now() - time.monotonic, Date.now() - time.wall);
}

/** ZooKeeper's time, as bounds that each `mtime` narrows and that widen slowly in between. */
export class ServerClock {
  #taken: LocalTime | undefined;
  #low = Number.NEGATIVE_INFINITY;
  #high = Number.POSITIVE_INFINITY;

  earliest(): number {
    return Math.floor(this.#low + this.#elapsed() * (1 - DRIFT));
  }

  latest(): number {
    return Math.ceil(this.#high + this.#elapsed() * (1 + DRIFT));
  }

  /** Whether the bounds are recent and close enough to use without another write. */
  trusted(): boolean {
    return this.#current() && this.#high - this.#low <= MAX_SPREAD_MS;
  }

  /** The server stamped `mtime`, rounded down, at some time between `sentAt` (on the monotonic clock) and now. */
  learn(mtime: number, sentAt: number): void {
    const taken = localTime();
    const low = mtime;
    const high = mtime + 1 + (taken.monotonic - sentAt);
    const elapsed = taken.monotonic - (this.#taken?.monotonic ?? 0);
    const bothLow = Math.max(low, this.#low + elapsed * (1 - DRIFT));
    const bothHigh = Math.min(high, this.#high + elapsed * (1 + DRIFT));
    // Bounds that do not overlap mean that the server's clock was set, or that another server now leads.
    const agree = this.#current() && bothLow <= bothHigh;
    this.#low = agree ? bothLow : low;
    this.#high = agree ? bothHigh : high;
    this.#taken = taken;
  }

  /** They disagree after a freeze that the monotonic clock missed, and then the bounds are too low. */
  localClocksAgree(): boolean {
    return Math.abs(Date.now() - (this.#taken?.wall ?? Infinity) - this.#elapsed()) <= MAX_DISAGREEMENT_MS;
  }

  #elapsed(): number {
    return performance.now() - (this.#taken?.monotonic ?? 0);
  }

  #current(): boolean {
    return this.localClocksAgree() && this.#elapsed() <= MAX_AGE_MS;
  }
}
