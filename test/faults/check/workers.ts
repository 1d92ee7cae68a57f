import type { Event, EventOf } from '../history.ts';
import type { Context } from './context.ts';
import type { Messages } from './messages.ts';
import type { Operations } from './operations.ts';
import { dueBy, mayHaveSeenTwoDeaths, mostReturns, type Tracked } from './tracked.ts';

/** A worker waits 30 s for an aborted handler. This is counted from the handler's start, with room to spare. */
const ABORTED_HANDLER_GRACE_MS = 25_000;
/** A slot has stood free for long after this many session timeouts, if every consumer also made this many probes. */
const IDLE = { sessions: 3, probes: 10 };

interface Worker {
  by: string;
  queue: string;
  concurrency: number;
  since: number;
  stopping: boolean;
  runs: Set<Run>;
}

interface Run {
  worker: Worker;
  token: number;
  since: number;
  messages: Tracked[];
}

/** Checks how workers use their slots: never too many, none left idle, and no lease lost to a blocked event loop. */
export class Workers {
  readonly counts = { abortedRunsWaitedFor: 0, leasesKeptWhileBlocked: 0, resumedAfterDeath: 0, resumedAfterOutage: 0 };
  readonly #context: Context;
  readonly #messages: Messages;
  readonly #operations: Operations;
  readonly #workers = new Map<string, Worker>();
  readonly #runs = new Map<string, Run>();
  /** For each queue, when a run last started or ended. */
  readonly #activeAt = new Map<string, number>();
  /** For each process, the times of its latest probes since a store last failed it. */
  readonly #probes = new Map<string, number[]>();
  /** The messages whose latest run was cut short, and by what. They have no back-off to wait for. */
  readonly #interrupted = new WeakMap<Tracked, 'death' | 'outage' | 'abort'>();
  /** For each message, the start of a run that blocked its event loop and lost its lease. */
  readonly #lostWhileBlocked = new WeakMap<Tracked, number>();

  constructor(context: Context, messages: Messages, operations: Operations) {
    this.#context = context;
    this.#messages = messages;
    this.#operations = operations;
  }

  see(event: Event): void {
    const { by, t } = event;
    if (event.e === 'consuming') {
      const { queue, concurrency } = event;
      this.#workers.set(`${by} ${event.worker}`, {
        by,
        queue,
        concurrency,
        since: t,
        stopping: false,
        runs: new Set(),
      });
    }
    if (event.e === 'stopping') (this.#workers.get(`${by} ${event.worker}`) as Worker).stopping = true;
    if (event.e === 'start') this.#start(event);
    if (event.e === 'end') this.#end(event);
    if (event.e === 'gone') this.#gone(event.process);
    // On a starved machine a worker's calls can miss their deadline again and again, while a single write does not.
    if (event.e === 'store-failed') this.#probes.delete(by);
    if (event.e === 'probed') {
      this.#probes.set(by, [...(this.#probes.get(by) ?? []), t].slice(-IDLE.probes));
      for (const queue of Object.keys(this.#context.queues)) this.#checkIdle(queue);
    }
  }

  /** Gives how many of a queue's messages each process is running. */
  running(queue: string): Map<string, number> {
    const running = new Map<string, number>();
    for (const { by, runs } of this.#workersOf(queue)) running.set(by, (running.get(by) ?? 0) + runs.size);
    return running;
  }

  /** A message that may have seen two deaths may be one that kills its process, which a worker may run apart. */
  mayBeSuspect(message: Tracked): boolean {
    return mayHaveSeenTwoDeaths(message, this.#context.deaths);
  }

  #start({ by, t, queue, run: number, token, worker: name, messages: references }: EventOf<'start'>): void {
    this.#activeAt.set(queue, t);
    const worker = this.#workers.get(`${by} ${name}`);
    if (!worker) return;
    const messages = references.flatMap(({ m }) => this.#messages.open.get(m) ?? []);
    const m = references[0]?.m ?? '';
    const units = new Set(messages.map(({ unit }) => unit));
    const others = [...worker.runs].filter(({ since }) => t < since + ABORTED_HANDLER_GRACE_MS);
    const ofOthers = others.flatMap((other) => other.messages.slice(0, 1).map(({ m }) => m));
    if (others.length >= worker.concurrency) {
      this.#context.report('slot', `${by} started ${m} with all ${worker.concurrency} slots in use.`, m, ...ofOthers);
    }
    const sameGroup = others.flatMap((other) => other.messages).find(({ unit }) => units.has(unit));
    if (sameGroup) {
      const text = `${by} started ${m} while the same worker was still running ${sameGroup.m} of its group.`;
      this.#context.report('slot', text, m, sameGroup.m);
    }

    for (const message of messages) {
      const cause = this.mayBeSuspect(message) ? undefined : this.#interrupted.get(message);
      if (cause === 'death') this.counts.resumedAfterDeath++;
      if (cause === 'outage') this.counts.resumedAfterOutage++;
      this.#interrupted.delete(message);
    }
    const run = { worker, token, since: t, messages };
    worker.runs.add(run);
    this.#runs.set(`${by} ${number}`, run);
  }

  #end({ by, t, run: number, aborted, blockedMs = 0 }: EventOf<'end'>): void {
    const run = this.#runs.get(`${by} ${number}`);
    if (!run) return;
    const { worker, since } = run;
    this.#runs.delete(`${by} ${number}`);
    worker.runs.delete(run);
    this.#activeAt.set(worker.queue, t);
    const { handlerTimeoutMs } = this.#context.rulesOf(worker.queue);
    if (aborted && handlerTimeoutMs && t > since + 2 * handlerTimeoutMs) this.counts.abortedRunsWaitedFor++;
    if (handlerTimeoutMs) return;
    if (aborted) this.#interrupt(run, this.#context.outageSince(since) ? 'outage' : 'abort');
    if (blockedMs > this.#context.sessionTimeoutMs) this.#checkBlocked(run, aborted);
  }

  /** A starved machine can end any session unseen, so it takes two such losses of one message to refuse a history. */
  #checkBlocked({ worker, token, since, messages: [message] }: Run, aborted: boolean): void {
    if (!message || worker.stopping) return;
    if (!aborted && message.token === token) return void this.counts.leasesKeptWhileBlocked++;
    const earlier = this.#lostWhileBlocked.get(message);
    this.#lostWhileBlocked.set(message, since);
    if (earlier === undefined || !this.#context.settledAt(Math.min(earlier, since))) return;
    const text = `${message.m} lost its lease twice while its handler blocked the event loop, with no fault.`;
    this.#context.report('blocked loop', text, message.m);
  }

  #gone(process: string): void {
    for (const [key, worker] of this.#workers) if (worker.by === process) this.#workers.delete(key);
    for (const [key, run] of this.#runs) {
      if (run.worker.by !== process) continue;
      this.#runs.delete(key);
      this.#interrupt(run, 'death');
    }
  }

  #interrupt({ token, messages }: Run, cause: 'death' | 'outage' | 'abort'): void {
    for (const message of messages) if (message.token === token) this.#interrupted.set(message, cause);
  }

  /**
   * Time alone proves nothing on a starved machine. So a slot counts as idle only over a stretch with no fault, in which
   * no run of the queue started or ended although each of its workers' processes kept reaching both stores.
   */
  #checkIdle(queue: string): void {
    const context = this.#context;
    const workers = this.#workersOf(queue);
    // A pull consumer may hold a lease that it never heard of, until that runs out.
    const longMs = IDLE.sessions * context.sessionTimeoutMs + (context.rulesOf(queue).longestLeaseMs ?? 0);
    const probingSince = workers.map(({ by }) => this.#probes.get(by)?.at(-IDLE.probes) ?? -Infinity);
    const from = Math.min(context.now - longMs, ...probingSince);
    if (from === -Infinity || Math.max(context.quietSince, this.#activeAt.get(queue) ?? -Infinity) > from) return;
    if (this.#operations.of(queue, 'pause').length > 0) return;

    const free = workers.find(({ since, stopping, runs, concurrency }) => {
      const runsSuspect = [...runs].some(({ messages }) => messages.some((message) => this.mayBeSuspect(message)));
      return since <= from && !stopping && runs.size < concurrency && !runsSuspect;
    });
    const message = free && this.#runnable(queue, from);
    if (!free || !message) return;
    const text = `${message.m} could run for ${longMs} ms while ${free.by} used ${free.runs.size} of ${free.concurrency} slots.`;
    context.report('idle slot', text, message.m);
  }

  /** Finds a message that has been due since `from`, in a group that surely has no run, back-off or block. */
  #runnable(queue: string, from: number): Tracked | undefined {
    const messages = [...this.#messages.open.values()].filter((message) => message.queue === queue);
    const isReady = (message: Tracked) =>
      (message.state === 'waiting' || this.#interrupted.has(message)) &&
      message.removals + mostReturns(message) === 0 &&
      !this.mayBeSuspect(message);
    const running = this.#workersOf(queue).flatMap(({ runs }) => [...runs].flatMap((run) => run.messages));
    const held = new Set([...running, ...messages.filter((message) => !isReady(message))].map(({ unit }) => unit));
    return messages.find(({ unit, acceptedBy }) => {
      return !held.has(unit) && acceptedBy && dueBy(acceptedBy) + this.#context.slackMs <= from;
    });
  }

  #workersOf(queue: string): Worker[] {
    return [...this.#workers.values()].filter((worker) => worker.queue === queue);
  }
}
