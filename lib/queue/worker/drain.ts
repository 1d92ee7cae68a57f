import { EventEmitter } from 'node:events';
import type * as z from 'zod';
import { Bell } from '../../bell.ts';
import { BucketlineError } from '../../errors.ts';
import { quote } from '../../input.ts';
import type { Wait } from '../../wait.ts';
import { backlogOf } from '../ledger/ledger.ts';
import type { drainOptionsSchema } from '../options.ts';
import type { QueueName } from '../queue-name.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { DrainResult, WorkerEvents } from '../types.ts';
import type { Job } from './job.ts';
import type { Roster } from './roster.ts';
import { type Pace, Runner } from './runner.ts';

/** The end of a drain is kept for handing messages back: a tenth of its time, within these bounds. */
const MARGIN_MS = { least: 200, most: 1000 };
/** How far past its deadline it waits for a slow ZooKeeper, since to give up leaves leases behind. */
const OVERRUN_MS = 1000;
/** Room for a handler that is slower than any before it. */
const BUDGET_FACTOR = 1.25;

type Options = z.output<typeof drainOptionsSchema>;

/** Works until nothing can be claimed for `idleMs` or time runs short, and leaves nothing behind. */
export function drain(name: QueueName, roster: Roster, job: Job, options: Options): Promise<DrainResult> {
  return roster.hold(work(name, roster, job, options));
}

async function work(name: QueueName, roster: Roster, job: Job, options: Options): Promise<DrainResult> {
  const { concurrency, idleMs, signal } = options;
  const pace = new DrainPace(options);
  const result = { completed: 0, failed: 0 };
  let outage: Error | undefined;
  const progressed = (count: keyof typeof result) => (): void => {
    result[count]++;
    outage = undefined;
  };
  const events = new EventEmitter<WorkerEvents>()
    .on('completed', progressed('completed'))
    .on('failed', progressed('failed'))
    .on('error', (error) => {
      outage = error;
      pace.troubledAt = performance.now();
    });
  const runner = roster.add(() => new Runner(name, job, concurrency, events, pace));

  let stopped = false;
  const ring = (): void => pace.bell.ring();
  signal?.addEventListener('abort', ring);
  void runner.done.then(() => {
    stopped = true;
    ring();
  });
  while (!stopped && !signal?.aborted && pace.claimingLeft(runner.queue) > 0) {
    const idleLeft = pace.activeAt + idleMs - performance.now();
    if (idleLeft <= 0 && pace.wasQuiet && runner.quiet) break;
    pace.bell.ringIn(Math.min(idleLeft > 0 ? idleLeft : Infinity, pace.claimingLeft(runner.queue)));
    await pace.bell.wait();
  }
  pace.bell.close();
  signal?.removeEventListener('abort', ring);
  // A store that is in trouble is tried again every second, so an older error has passed.
  const troubled = performance.now() - pace.troubledAt < 2000;

  const { deadline } = pace;
  const timeoutMs = deadline === undefined ? undefined : Math.max(0, pace.handlersEndAt - performance.now());
  const finish = async (): Promise<number> => {
    await runner.stop({ timeoutMs });
    const error = (await runner.done) ?? (troubled && !signal?.aborted ? outage : undefined);
    if (error) throw error;
    const queue = runner.queue ?? (await name.current());
    return remainingIn(queue, queue.wait());
  };
  const remaining = await beforeDeadline(finish(), deadline, name.name);
  if (deadline === undefined && !signal?.aborted) await roster.sweepIfDue();
  return { ...result, remaining };
}

class DrainPace implements Pace {
  readonly bell = new Bell();
  readonly waits: boolean;
  /** These are on the monotonic clock. */
  readonly deadline: number | undefined;
  readonly handlersEndAt: number;
  activeAt = performance.now();
  troubledAt = -Infinity;
  wasQuiet = false;
  readonly #budgetMs: number | undefined;
  readonly #totalMs: number;
  #longestMs = 0;

  constructor({ idleMs, deadline, handlerBudgetMs }: Options) {
    const totalMs = deadline === undefined ? Infinity : Math.min(Number(deadline) - Date.now(), 2 ** 31 - 1);
    this.waits = idleMs > 0;
    this.deadline = deadline === undefined ? undefined : performance.now() + totalMs;
    this.handlersEndAt =
      performance.now() + totalMs - Math.min(Math.max(totalMs / 10, MARGIN_MS.least), MARGIN_MS.most);
    this.#budgetMs = handlerBudgetMs;
    this.#totalMs = totalMs;
  }

  /** How long it may go on claiming. */
  claimingLeft(queue: StoredQueue | undefined): number {
    const timeoutMs = queue?.settings.handlerTimeoutMs;
    // A timeout that is longer than the drain must not keep it from ever starting.
    const expectedMs = Math.max(this.#longestMs * BUDGET_FACTOR, timeoutMs ? this.#totalMs / 2 : 0);
    const budgetMs = this.#budgetMs ?? Math.min(timeoutMs ?? Infinity, expectedMs);
    return this.handlersEndAt - budgetMs - performance.now();
  }

  hasTime(queue: StoredQueue): boolean {
    if (this.claimingLeft(queue) > 0) return true;
    this.bell.ring();
    return false;
  }

  handled(tookMs: number): void {
    this.#longestMs = Math.max(this.#longestMs, tookMs);
    this.activeAt = performance.now();
  }

  quiet(): void {
    this.wasQuiet = true;
    this.bell.ring();
  }
}

/** If ZooKeeper is away, the caller still gets control back, and the session's end does the tidying. */
function beforeDeadline<T>(finishing: Promise<T>, deadline: number | undefined, queue: string): Promise<T> {
  if (deadline === undefined) return finishing;
  return new Promise((resolve, reject) => {
    const late = new BucketlineError(
      'UNAVAILABLE',
      `The drain of ${quote(queue)} could not reach ZooKeeper to finish.`,
    );
    const timer = setTimeout(reject, Math.max(deadline - performance.now(), 0) + OVERRUN_MS, late);
    void finishing.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

async function remainingIn({ partitions }: StoredQueue, wait: Wait): Promise<number> {
  const backlogs = await Promise.all(
    partitions.map(async (partition) =>
      backlogOf((await partition.ledger.read(wait)).ledger, await partition.ends(wait)),
    ),
  );
  return backlogs.reduce((sum, { waiting, inFlight }) => sum + waiting + inFlight, 0);
}
