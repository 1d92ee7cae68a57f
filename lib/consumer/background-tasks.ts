import type { Claim, Position } from '../ledger/claim.ts';
import { isFull } from '../ledger/claim.ts';
import type { Change } from '../ledger/ledger.ts';
import { backlogName, firstUnfinished } from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import { moveDue } from '../storage/timer-moves.ts';
import type { Endings } from './endings.ts';
import type { PartitionSnapshot } from './partition-watcher.ts';
import type { ConsumerSession } from './session.ts';
import { TIMING } from './timing.ts';

interface Listener {
  /** A move has ended, and may have changed the ledger or a log. */
  moved(): void;
  moveFailed(error: unknown): void;
  /** The groups that the search was waiting for have been fetched, or could not be. */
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
  #loading = false;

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

  /** Fetches what lies beyond some claims. Only a lone worker does, since elsewhere most of it will go to others. */
  prefetch({ alone, ends }: PartitionSnapshot, claims: Claim[]): void {
    const last = alone && this.#session.workerId !== undefined ? claims.at(-1)?.parts.at(-1) : undefined;
    if (last) this.#partition.reader(last.priority).prefetch(last.offsets[0] ?? 0, ends[last.priority] ?? 0);
  }

  /**
   * Starts what a stored change calls for, and gives the time at which to be called again. A timer is moved once it is
   * `timerDelayMs` overdue.
   */
  start({ ends, timers, now }: PartitionSnapshot, change: Change, loads: Position[], timerDelayMs: number): number {
    ends.forEach((_, priority) => {
      this.#partition.reader(priority).freeBefore(firstUnfinished(change.ledger, priority));
    });
    if (loads.length > 0 && !this.#loading) void this.#loadGroups(loads, ends);
    const times = timers.map(({ log, nextDue }) => {
      if (nextDue + timerDelayMs > now) return nextDue + timerDelayMs;
      return now + this.#move(`timers-${log.priority}`, () => moveDue(log, this.#session.signal));
    });
    return Math.min(now + this.#retire(change, now), ...times);
  }

  /** Fetches what tells the groups of the messages at which a search has stopped. */
  async #loadGroups(loads: Position[], ends: number[]): Promise<void> {
    const deadline = this.#partition.queue.deadline(this.#session.signal);
    const load = async ({ priority, offset }: Position): Promise<void> => {
      const reader = this.#partition.reader(priority);
      await reader.loadGroup(offset, deadline);
      const fromS3 = !reader.index.known(offset)?.entry?.groups;
      if (fromS3 && this.#session.workerId !== undefined) reader.prefetch(offset, ends[priority] ?? 0);
    };
    this.#loading = true;
    await Promise.all(loads.map(load)).catch(this.#listener.loadFailed);
    this.#loading = false;
    this.#listener.loaded();
  }

  /** Takes exhausted messages and distant retries off the ledger. Gives what `#move` does. */
  #retire({ ledger, failures }: Change, now: number): number {
    const own = this.#ownFailures;
    for (const name of failures.keys()) own.add(name);
    if (this.#moves.has('retire')) return Infinity;
    const exhausted = ledger.backlogs.filter(
      (backlog) => backlog.state === 'exhausted' && (backlog.retryAt <= now || own.has(backlogName(backlog))),
    );
    // A full ledger cannot wait for this consumer's next failure, which might never come.
    const deferred = own.size > 0 || isFull(ledger.backlogs) ? this.#endings.deferrable(ledger, now) : [];
    own.clear();
    if (exhausted.length + deferred.length === 0) return Infinity;
    return this.#move('retire', async () => {
      const { signal } = this.#session;
      await this.#endings.retire(this.#partition, exhausted, signal);
      const hadRoom = await this.#endings.defer(this.#partition, deferred, signal);
      if (!hadRoom) this.#failedAt.set('retire', performance.now());
    });
  }

  /** Starts a move unless it is running. If it failed a moment ago, gives how long it still has to back off. */
  #move(name: string, move: () => Promise<void>): number {
    const backOffMs = (this.#failedAt.get(name) ?? -Infinity) + TIMING.backOffMs - performance.now();
    if (backOffMs > 0) return backOffMs;
    if (this.#moves.has(name)) return Infinity;
    this.#moves.add(name);
    void move()
      .catch((error: unknown) => {
        this.#failedAt.set(name, performance.now());
        this.#listener.moveFailed(error);
      })
      .then(() => {
        this.#moves.delete(name);
        this.#listener.moved();
      });
    return Infinity;
  }
}
