import type { Deadline } from '../core/deadline.ts';
import type { Load } from '../ledger/claim.ts';
import type { Claim } from '../ledger/claim-builder.ts';
import { copyBefore } from '../ledger/copying.ts';
import { isWorthCopying, type Lag, lagOf } from '../ledger/lag.ts';
import { backlogName, type Change, frontierOf, type GroupBacklog, type Ledger } from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import type { LogReader } from '../storage/log/log-reader.ts';
import { moveDue } from '../storage/log/timer-moves.ts';
import { TimerReadAhead } from '../storage/log/timer-read-ahead.ts';
import type { Endings, RetireOptions } from './endings.ts';
import type { PartitionSnapshot } from './partition-watcher.ts';
import type { ConsumerSession } from './session.ts';
import { TIMING } from './timing.ts';

/** It asks about the groups of so many messages at once whether they are parked. */
const GROUPS_AHEAD = 4000;

interface Listener {
  /** A move has ended, and may have changed the ledger or a log. */
  moved(): void;
  moveFailed(error: unknown): void;
  /** What the search was waiting for has been fetched, or could not be. */
  loaded(): void;
  loadFailed(error: unknown): void;
}

/** The work of a consumer that needs S3. It runs beside the loop, so that no request to S3 holds up the ledger. */
export class BackgroundTasks {
  readonly #partition: Partition;
  readonly #endings: Endings;
  readonly #session: ConsumerSession;
  readonly #listener: Listener;
  readonly #moves = new Set<string>();
  readonly #failedAt = new Map<string, number>();
  /** The backlogs whose failure this consumer stored. It retires those at once, and others only after a while. */
  readonly #ownFailures = new Set<string>();
  /** The exhausted backlogs whose head has a large body to copy. They are retired apart, or the others would pile up and stop the claims. */
  readonly #large = new Set<string>();
  /** By its name, since when the frontier has waited for a copy. */
  readonly #awaitedSince = new Map<string, number>();
  readonly #closing = new AbortController();
  /** By priority. */
  readonly #timersAhead: TimerReadAhead[] = [];
  #loading = false;
  /** The reader of its last prefetch. */
  #reading: LogReader | undefined;
  #wasAlone = false;

  constructor(partition: Partition, endings: Endings, session: ConsumerSession, listener: Listener) {
    this.#partition = partition;
    this.#endings = endings;
    this.#session = session;
    this.#listener = listener;
  }

  get moving(): boolean {
    return this.#moves.size > 0;
  }

  get busy(): boolean {
    return this.moving || this.#loading;
  }

  /** It has written the ledger with no sign of another consumer. Of many that start together, each seems alone at first. */
  get wasAlone(): boolean {
    return this.#wasAlone;
  }

  /** Calls off the moves that wait for a turn, which other queues may keep for long. */
  close(): void {
    this.#closing.abort();
  }

  /** Asks for the entry of the first claim. ZooKeeper answers in order, so after the claim's write that would wait for a sync. */
  locate({ before }: PartitionSnapshot, claims: Claim[]): void {
    const part = claims[0]?.parts[0];
    if (!part) return;
    const offset = part.offsets[0] as number;
    const { index, log } = this.#partition.reader(part.priority);
    if (offset < (before.ledger.copiedTo[part.priority] ?? 0) || index.known(offset)) return;
    log.queue.stores.cache.expect(log.path);
    // A failure is left for the fetch of the message to meet again.
    index.find(offset, this.#partition.queue.deadline()).catch(() => {});
  }

  /** Fetches what lies beyond some claims. Only a lone worker does, since elsewhere most of it will go to others. */
  prefetch({ others, ends, before }: PartitionSnapshot, claims: Claim[]): void {
    const last = others === 0 && this.#session.workerId !== undefined ? claims.at(-1)?.parts.at(-1) : undefined;
    const offset = last?.offsets[0] ?? 0;
    // A retry or a copy says nothing of what will be read next.
    if (!last || last.attempt > 1 || offset < (before.ledger.copiedTo[last.priority] ?? 0)) return;
    this.#reading = this.#partition.reader(last.priority);
    // From the first new claim, or its segment would be fetched in two parts.
    const from = Math.min(offset, frontierOf(before.ledger, last.priority));
    this.#reading.prefetch(from, ends[last.priority] ?? 0);
  }

  /** The reader that would fetch ahead what is appended now, so that its GET does not wait for the handlers that are busy. */
  get readingAhead(): LogReader | undefined {
    return this.#reading?.wantsMore ? this.#reading : undefined;
  }

  /** Has the timers fetched shortly before they are due, or calls that off if another consumer is going to move them. */
  prefetchTimers({ timers, now }: PartitionSnapshot, isMover: boolean): void {
    for (const { log, nextDue } of timers) {
      this.#timersAhead[log.priority] ??= new TimerReadAhead(log, this.#session.signal);
      this.#timersAhead[log.priority]?.expect(isMover ? nextDue - now : Infinity);
    }
  }

  /**
   * Starts what a stored change calls for, and gives the time at which to be called again. A timer is moved once it is
   * `timerDelayMs` overdue.
   */
  start({ others, ends, timers, now }: PartitionSnapshot, change: Change, loads: Load[], timerDelayMs: number): number {
    const { ledger } = change;
    const signals = { signal: this.#session.signal, patience: this.#closing.signal };
    let wanted = loads;
    let waitMs = Infinity;
    this.#wasAlone = others === 0 && (this.#wasAlone || change.changed);
    if (others > 0) this.#reading = undefined;
    this.#reading?.prefetchTo(ends[this.#reading.log.priority] ?? 0);
    ends.forEach((_, priority) => {
      const lag = lagOf(ledger, this.#partition.reader(priority));
      this.#free(ledger, priority, lag);
      if (!lag || !isWorthCopying(lag) || this.#session.workerId === undefined) return;
      const name = `copy-${priority}`;
      // One move takes only a part of a long lag, since a worker that stops waits for it.
      const to = Math.min(lag.to, lag.from + 2 * lag.window);
      this.#move(name, () => copyBefore(this.#partition, priority, to, signals));
      // The frontier waits for a copy that it has nearly pushed out of the cache, which would have to fetch it all again.
      const frontier = frontierOf(ledger, priority);
      const ahead = frontier - lag.from;
      if (!this.#moves.has(name) || ahead < 2 * lag.window || ahead > 3 * lag.window) return;
      const since = this.#awaitedSince.get(name) ?? now;
      this.#awaitedSince.set(name, since);
      if (now >= since + TIMING.copyWaitMs) return;
      waitMs = Math.min(waitMs, since + TIMING.copyWaitMs - now);
      wanted = wanted.filter((load) => load.what !== 'groups' || load.priority !== priority || load.offset < frontier);
    });
    if (wanted.length > 0 && !this.#loading) void this.#load(wanted, ledger, ends);

    const times = timers.map(({ log, nextDue }) => {
      if (nextDue + timerDelayMs > now) return nextDue + timerDelayMs;
      return now + this.#move(`timers-${log.priority}`, () => moveDue(log, signals));
    });
    return Math.min(now + this.#retire(change, now), now + waitMs, ...times);
  }

  /** Frees what no group is about to read. Failed groups are not, unless their messages are soon to be copied. */
  #free(ledger: Ledger, priority: number, lag: Lag | undefined): void {
    const frontier = frontierOf(ledger, priority);
    let needed = lag && lag.to > frontier - lag.window ? lag.from : frontier;
    const parked = ledger.parked.logs[priority];
    if (!lag && parked) needed = parked.first;
    for (const { priority: own, first, last, failed, state } of ledger.backlogs) {
      const isLeft = failed && (lag || first === last || state === 'blocked') && first < frontier - GROUPS_AHEAD;
      if (own === priority && !isLeft) needed = Math.min(needed, first);
    }
    this.#partition.reader(priority).freeBefore(Math.max(needed, ledger.copiedTo[priority] ?? 0));
  }

  /** Fetches what a search has stopped at. */
  async #load(loads: Load[], ledger: Ledger, ends: number[]): Promise<void> {
    const { queue, copies, ledger: store } = this.#partition;
    const deadline = queue.deadline(this.#session.signal);
    const load = async (load: Load): Promise<unknown> => {
      if (load.what === 'retries') return store.parked.loadRetries(load.priority, load.wanted, deadline);
      if (load.what === 'parked') return store.parked.load(ledger, load.groups, deadline);
      if (load.what === 'groups')
        return this.#loadGroups(ledger, load.priority, load.offset, ends[load.priority] ?? 0, deadline);
      const { backlog, wanted } = load;
      const to = Math.min(backlog.last + 1, ledger.copiedTo[backlog.priority] ?? 0);
      // An earlier load may have brought them while the search's change was being written.
      return copies.known(backlog, wanted) ?? copies.load(backlog, backlog.first, to, wanted, deadline);
    };
    this.#loading = true;
    await Promise.all(loads.map(load)).catch(this.#listener.loadFailed);
    this.#loading = false;
    this.#listener.loaded();
  }

  /** Learns the groups of the messages from an offset on, and at the frontier which of them are parked. */
  async #loadGroups(ledger: Ledger, priority: number, offset: number, end: number, deadline: Deadline): Promise<void> {
    const reader = this.#partition.reader(priority);
    await reader.loadGroup(offset, deadline);
    const fromS3 = !reader.index.known(offset)?.entry?.groups;
    if (fromS3 && this.#session.workerId !== undefined) reader.prefetch(offset, end);
    if (ledger.parked.groups + ledger.throttledUntil === 0 || offset < frontierOf(ledger, priority)) return;

    const groups = new Set<string>();
    for (let next = offset; next < Math.min(end, offset + GROUPS_AHEAD); next++) {
      const group = reader.groupAt(next);
      if (group === undefined) break;
      if (group !== null) groups.add(group);
    }
    await this.#partition.ledger.parked.load(ledger, [...groups], deadline);
  }

  /** Takes exhausted messages off the ledger, or blocks their groups. Gives what `#move` does. */
  #retire({ ledger, failures }: Change, now: number): number {
    const own = this.#ownFailures;
    for (const name of failures.keys()) own.add(name);
    const exhausted = ledger.backlogs.filter(
      (backlog) => backlog.state === 'exhausted' && (backlog.retryAt <= now || own.has(backlogName(backlog))),
    );
    // One that a move has to leave for the next stays this consumer's own.
    own.clear();
    for (const backlog of exhausted) own.add(backlogName(backlog));
    for (const name of this.#large) if (!own.has(name)) this.#large.delete(name);
    const large = exhausted.filter((backlog) => this.#large.has(backlogName(backlog)));
    const others = exhausted.filter((backlog) => !this.#large.has(backlogName(backlog)));
    const retire = (name: string, some: GroupBacklog[], onLarge?: RetireOptions['onLarge']): number => {
      const options = { signal: this.#session.signal, onLarge };
      return some.length > 0 ? this.#move(name, () => this.#endings.retire(this.#partition, some, options)) : Infinity;
    };
    return Math.min(
      retire('retire', others, (backlog) => this.#large.add(backlogName(backlog))),
      retire('retire-large', large),
    );
  }

  /** Starts a move unless it is running. If it failed or gave `false` a moment ago, gives how long it still has to back off. */
  #move(name: string, move: () => Promise<unknown>): number {
    const backOffMs = (this.#failedAt.get(name) ?? -Infinity) + TIMING.backOffMs - performance.now();
    if (backOffMs > 0) return backOffMs;
    if (this.#moves.has(name)) return Infinity;
    this.#moves.add(name);
    void move()
      .catch((error: unknown) => {
        if (error !== this.#closing.signal.reason) this.#listener.moveFailed(error);
        return false;
      })
      .then((result) => {
        if (result === false) this.#failedAt.set(name, performance.now());
        else this.#awaitedSince.delete(name);
        this.#moves.delete(name);
        this.#listener.moved();
      });
    return Infinity;
  }
}
