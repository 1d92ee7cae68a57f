/** Watches are only hints, so what they guard is read again this often regardless. */
export const REREAD_MS = 30_000;

const MAX_TIMER_MS = 2 ** 31 - 1;

/** Wakes one loop. A ring that comes while the loop is busy is kept for its next wait. */
export class Bell {
  #rung = false;
  #wake: (() => void) | undefined;
  #timer: NodeJS.Timeout | undefined;
  #dueAt = Infinity;

  get rung(): boolean {
    return this.#rung;
  }

  ring(): void {
    this.#rung = true;
    this.#wake?.();
    // Resolving a promise twice is slow in Node.
    this.#wake = undefined;
  }

  /** Rings within `ms`. Of several such wishes the soonest stands, so a loop makes them again each time it wakes. */
  ringIn(ms: number): void {
    const dueAt = performance.now() + ms;
    if (dueAt >= this.#dueAt) return;
    clearTimeout(this.#timer);
    this.#dueAt = dueAt;
    this.#timer = setTimeout(
      () => {
        this.#dueAt = Infinity;
        this.ring();
      },
      Math.min(Math.max(ms, 0), MAX_TIMER_MS),
    );
  }

  async wait(): Promise<void> {
    if (!this.#rung) await new Promise<void>((resolve) => (this.#wake = resolve));
    // What happens in one turn of the event loop is then dealt with together: handlers that end in it share a write.
    await new Promise((resolve) => setImmediate(resolve));
    this.#rung = false;
  }

  close(): void {
    clearTimeout(this.#timer);
    this.#dueAt = -Infinity;
  }
}
