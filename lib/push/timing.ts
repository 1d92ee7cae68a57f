import type { Context } from 'aws-lambda';

/** What a function keeps back to give up its znodes and answer, before Lambda ends it. */
const EXIT_MS = 2000;
/** How long a successor is given to be woken and to start. */
const HANDOVER_MS = 20_000;
/** Lambda's longest time-out. */
const LONGEST_RUN_MS = 900_000;

/** The time by which an invocation's work must have ended. A test or a script may call a handler with no context. */
export function deadlineOf(context: Partial<Context> | undefined, now: number): number {
  const remainingMs = context?.getRemainingTimeInMillis?.() ?? LONGEST_RUN_MS;
  return now + remainingMs - Math.min(EXIT_MS, remainingMs / 5);
}

/**
 * How a run of `runMs` is divided for work that may take `needMs`: no work starts in the last `budgetMs`, and a
 * successor is due `handoverMs` before the end. A run too short for the worst case still works for half its time.
 */
export function divideRun(runMs: number, needMs: number): { budgetMs: number; handoverMs: number } {
  const budgetMs = Math.max(0, needMs + HANDOVER_MS <= runMs ? needMs : Math.min(needMs, runMs / 2));
  return { budgetMs, handoverMs: budgetMs + Math.min(HANDOVER_MS, (runMs - budgetMs) / 2) };
}
