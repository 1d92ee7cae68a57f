import { mapAtMost } from '../../core/chunks.ts';
import { MINUTE_MS } from '../../core/limits.ts';
import { sum } from '../../core/sum.ts';
import { sizeOf } from '../tables/run.ts';
import { cursorOf, type TableRun } from '../tables/table-rules.ts';
import type { TableSnapshot } from '../tables/table-snapshot.ts';
import type { Log } from './log.ts';
import { dueKey, READ_AHEAD_MS, REQUEST_BYTES, runsDue } from './timers.ts';

const LEAD_MS = 3000;
const EVERY_MS = 1000;
const RUNS_AT_ONCE = 16;

/**
 * Brings a log's timers into the cache shortly before they are due. A move would otherwise wait for up to three
 * requests, one after another, to each of its runs. A failure is left for the move to meet again.
 */
export class TimerReadAhead {
  readonly #log: Log;
  readonly #signal: AbortSignal;
  #timer: NodeJS.Timeout | undefined;
  /** On the clock of `performance.now()`. It is `Infinity` during a reading. */
  #notBefore = 0;

  constructor(log: Log, signal: AbortSignal) {
    this.#log = log;
    this.#signal = signal;
  }

  /** Hears when the next message is due. It must be called at least once a minute. */
  expect(dueInMs: number): void {
    clearTimeout(this.#timer);
    const inMs = Math.max(0, dueInMs - LEAD_MS, this.#notBefore - performance.now());
    if (inMs < MINUTE_MS) this.#timer = setTimeout(() => void this.#read(), inMs).unref();
  }

  async #read(): Promise<void> {
    const { queue, timers } = this.#log;
    const snapshot = timers.table.last;
    if (!snapshot || this.#signal.aborted) return;
    const now = queue.clock.latest();
    const dueBy = Math.max(now, timers.lastSummary.nextDue) + LEAD_MS;
    const share = queue.stores.cache.shareOf(timers.table.path);
    const nextOf = (run: TableRun): number => cursorOf(snapshot.manifest, run).next;
    // A run that is due already is being read by a move.
    const runs = runsDue(snapshot, dueBy)
      .filter((run) => nextOf(run) > now)
      .sort((a, b) => nextOf(a) - nextOf(b))
      .slice(0, share / REQUEST_BYTES);
    this.#notBefore = Infinity;
    await mapAtMost(RUNS_AT_ONCE, runs, (run) => this.#readRun(snapshot, run, dueBy, share / runs.length)).catch(
      () => {},
    );
    this.#notBefore = performance.now() + EVERY_MS;
  }

  async #readRun(snapshot: TableSnapshot, run: TableRun, dueBy: number, room: number): Promise<void> {
    const options = { to: dueKey(dueBy + 1), aheadTo: dueKey(dueBy + READ_AHEAD_MS), windowBytes: room / 2 };
    let bytes = 0;
    for await (const rows of snapshot.rowsOf(run, options, () => this.#log.queue.deadline(this.#signal))) {
      bytes += sum(rows, sizeOf);
      if (bytes >= options.windowBytes) return;
    }
  }
}
