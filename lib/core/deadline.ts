import { onAbort } from './abort.ts';

/**
 * How long a call to a store may take. Past the deadline it fails with `UNAVAILABLE`; once the signal is aborted it
 * fails with the signal's reason. Without a deadline it gets `DEFAULT_TIMEOUT_MS`, so that every wait ends.
 */
export interface Deadline {
  /** On the clock of `performance.now()`, which a changed system time does not move. */
  endsAt?: number;
  signal?: AbortSignal;
}

export const DEFAULT_TIMEOUT_MS = 10_000;

/** One deadline for all the steps of a call. */
export function within(timeoutMs: number = DEFAULT_TIMEOUT_MS, signal?: AbortSignal): Deadline & { endsAt: number } {
  return { endsAt: performance.now() + timeoutMs, signal };
}

export function timeLeft(deadline: Deadline): number {
  return deadline.endsAt === undefined ? DEFAULT_TIMEOUT_MS : deadline.endsAt - performance.now();
}

/** Resolves after `ms`, or as soon as the signal is aborted. */
export async function sleep(ms: number, signal?: AbortSignal): Promise<void> {
  let wake = (): void => {};
  const woken = new Promise<void>((resolve) => (wake = resolve));
  const timer = setTimeout(wake, ms);
  using _ = onAbort(signal, wake);
  await woken;
  clearTimeout(timer);
}
