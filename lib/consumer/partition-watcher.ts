import type { Deadline } from '../core/deadline.ts';
import type { Notifier } from '../core/notifier.ts';
import type { Partition } from '../ledger/partition.ts';
import type { LedgerSnapshot } from '../ledger/store.ts';
import type { Log, Tail } from '../storage/log/log.ts';
import type { Op, Stat } from '../zookeeper/index.ts';
import { WatchedValue } from '../zookeeper/watched-value.ts';
import type { Watching } from './decide.ts';
import { IdleList } from './idle-list.ts';
import { presentWorkers } from './presence.ts';
import type { ConsumerSession } from './session.ts';
import { TIMING } from './timing.ts';
/** A partition as a consumer has just read it. */
export interface PartitionSnapshot {
  before: LedgerSnapshot;
  /** ZooKeeper's time, and when the reading began on the clock of `performance.now()`. */
  now: number;
  readAt: number;
  /** Something other than this consumer's own turns may have written the ledger since it last looked. */
  changedByOthers: boolean;
  /** How many other consumers seem to be at work in the partition. */
  others: number;
  /** By priority, the offset that the next message will get. */
  ends: number[];
  timers: { log: Log; nextDue: number }[];
  /** It rises with each new log, and each time that messages with no delay are put in the timers. */
  logsVersion: number | undefined;
  /** Refuses a claim at a priority if a higher one has got messages that `ends` does not show. */
  guardsAbove(priority: number): Op[];
  /** Those guards are left out this time, so a claim must not follow a handler that ended during the look. */
  unguarded: boolean;
  /** The workers that hold leases here and are no longer present. */
  gone: string[];
}

/** Reads a partition for one consumer, and notifies it of changes. It reads again only what a watch says has changed. */
export class PartitionWatcher {
  readonly idleList: IdleList;
  readonly #partition: Partition;
  readonly #workerId: string | undefined;
  readonly #notifier: Notifier;
  readonly #settings: WatchedValue<void>;
  readonly #ledger: WatchedValue<LedgerSnapshot>;
  readonly #logs: WatchedValue<[Stat | undefined, Log[]]>;
  readonly #workers: WatchedValue<Set<string>>;
  readonly #tails = new Map<Log, { tail: WatchedValue<Tail>; nextDue: WatchedValue<number> }>();

  #ledgerVersion = -1;
  #written: { snapshot: LedgerSnapshot; at: number } | undefined;
  /** The last read found that another consumer had written the ledger. */
  #shared = false;
  #ownerMissing = false;
  /** The last write was refused, and had a guard on a log of higher priority. */
  #guardRefused = false;
  #guarded = false;
  /** A count, so that a call of `invalidate` during a look is not lost. */
  #invalidations = 0;

  constructor(partition: Partition, session: ConsumerSession, notifier: Notifier) {
    const { queue } = partition;
    const { zookeeper } = queue.stores;
    const soon = (): void => notifier.notifyIn(TIMING.standbyDelayMs);
    this.idleList = new IdleList(partition, session.zookeeper, () => notifier.notify());
    this.#partition = partition;
    this.#workerId = session.workerId;
    this.#notifier = notifier;

    this.#settings = new WatchedValue(
      zookeeper,
      (options) => queue.reload(options),
      () => this.invalidate(),
    );
    this.#ledger = new WatchedValue(zookeeper, (options) => partition.ledger.read(options), soon);
    this.#logs = new WatchedValue(
      zookeeper,
      (options) => Promise.all([zookeeper.stat(partition.paths.logs, options), partition.logs(options)]),
      this.#onLogChange,
    );
    this.#workers = new WatchedValue(zookeeper, (options) => presentWorkers(queue, options), soon);
  }

  get watching(): Watching {
    return this.idleList.watching;
  }

  get invalidated(): boolean {
    return this.#invalidations > 0;
  }

  /** Says that an operator or a background task has acted. The consumer then looks even if it has no slot to fill. */
  invalidate(): void {
    this.#invalidations++;
    this.#notifier.notify();
  }

  /** Reads the queue's record again if it has been written. */
  refreshSettings(deadline: Deadline): Promise<void> {
    return this.#settings.get(true, deadline);
  }

  /** With `toWrite` it may trust the consumer's own last write, since the compare-and-set will tell if that is wrong. */
  async look(toWrite: boolean, deadline: Deadline): Promise<PartitionSnapshot> {
    const invalidations = this.#invalidations;
    if (invalidations > 0) this.forget();
    await this.idleList.findPlace(deadline);
    const readAt = performance.now();
    const watch = this.watching !== 'none';
    // A claim with no guard is sound only if the logs are read after the ledger that lets its group go on.
    const unguarded = this.#guardRefused;
    const readFirst = unguarded ? await this.#readLedger(false, deadline) : undefined;
    // Otherwise either order will do, and the two share a round trip.
    const [{ ends, timers, logsVersion, guardsAbove }, before] = await Promise.all([
      this.#readLogs(watch, deadline),
      readFirst ?? this.#readLedger(toWrite, deadline),
    ]);

    await this.#partition.ledger.parked.follow(before.ledger, deadline);
    await this.#partition.ledger.cancelled.follow(before.ledger, deadline);
    const owners = new Set<string>();
    for (const { lease } of before.ledger.backlogs)
      if (lease && !lease.pulled && lease.owner !== this.#workerId) owners.add(lease.owner);
    if (owners.size === 0) this.#workers.close();
    const present = owners.size > 0 ? await this.#workers.get(watch, deadline) : undefined;
    const gone = [...owners].filter((owner) => !present?.has(owner));
    this.#ownerMissing = gone.length > 0;

    const now = await this.#partition.queue.now(deadline);
    // They are cleared only now, because a look that fails must not leave a lost lease unnoticed.
    this.#invalidations -= invalidations;
    const changedByOthers = this.#shared || invalidations > 0;
    return {
      before,
      now,
      readAt,
      changedByOthers,
      others: Math.max(owners.size, Number(this.#shared)),
      ends,
      timers,
      logsVersion,
      guardsAbove,
      unguarded,
      gone,
    };
  }

  /** The offset that a log's next message will get. It is read only if a watch has fired. */
  async endOf(log: Log, deadline: Deadline): Promise<number> {
    return (await this.#watchedOf(log).tail.get(true, deadline)).end;
  }

  /** Takes the ledger that this consumer wrote, or nothing if the write was refused. */
  wrote(snapshot: LedgerSnapshot | undefined): void {
    this.#written = snapshot && { snapshot, at: performance.now() };
    this.#guardRefused = !snapshot && this.#guarded;
    this.#ledger.close();
    if (snapshot) this.#ledgerVersion = snapshot.version;
    // The write may have been refused because a worker that seemed gone is present after all.
    else if (this.#ownerMissing) this.#workers.close();
  }

  /** Drops what it knows of the partition, so that the next look reads all of it. */
  forget(): void {
    this.#written = undefined;
    for (const watched of [this.#ledger, this.#logs, this.#workers]) watched.close();
    for (const { tail, nextDue } of this.#tails.values()) for (const watched of [tail, nextDue]) watched.close();
  }

  async close(): Promise<void> {
    this.forget();
    this.#settings.close();
    await this.idleList.leave();
  }

  readonly #onLogChange = (): void => {
    if (this.idleList.second) this.#notifier.notifyIn(TIMING.standbyDelayMs);
    else this.#notifier.notify();
  };

  /**
   * What it knows of the logs may be behind, so a claim is guarded. A steady stream of higher priorities would refuse
   * every such claim, so the next try does without: it reads the logs from the lowest up, and so sees each higher
   * message that was stored before a lower one that it sees.
   */
  async #readLogs(
    watch: boolean,
    deadline: Deadline,
  ): Promise<Pick<PartitionSnapshot, 'ends' | 'timers' | 'logsVersion' | 'guardsAbove'>> {
    const [folder, logs] = await this.#logs.get(watch, deadline);
    const inOrder = this.#guardRefused;
    const tails: Tail[] = [];
    const timers: PartitionSnapshot['timers'] = [];
    const read = async (log: Log): Promise<void> => {
      const watched = this.#watchedOf(log);
      const due = watched.nextDue.get(watch, deadline);
      // Read the other way round, a message that is moved in between would be in neither.
      if (inOrder) await due;
      const [tail, nextDue] = await Promise.all([watched.tail.get(watch, deadline), due]);
      tails[log.priority] = tail;
      if (nextDue !== Infinity) timers.push({ log, nextDue });
    };
    if (inOrder) for (const log of logs.toReversed()) await read(log);
    else await Promise.all(logs.map(read));

    [this.#guardRefused, this.#guarded] = [false, false];
    const guardsAbove = (priority: number): Op[] => {
      const higher = inOrder ? [] : logs.filter((log) => log.priority > priority);
      this.#guarded = higher.length > 0;
      const noNewLog: Op = { op: 'check', path: this.#partition.paths.logs, version: folder?.version };
      return [noNewLog, ...higher.map((log) => log.endsAt(tails[log.priority] as Tail))];
    };
    return { ends: tails.map(({ end }) => end), timers, logsVersion: folder?.version, guardsAbove };
  }

  async #readLedger(toWrite: boolean, deadline: Deadline): Promise<LedgerSnapshot> {
    const written = this.#written;
    this.#written = undefined;
    if (toWrite && written && !this.#shared && performance.now() - written.at < TIMING.ownWriteMs)
      return written.snapshot;
    const snapshot = await this.#ledger.get(this.watching === 'all', deadline);
    this.#shared = this.#ledgerVersion !== -1 && snapshot.version !== this.#ledgerVersion;
    this.#ledgerVersion = snapshot.version;
    return snapshot;
  }

  #watchedOf(log: Log): { tail: WatchedValue<Tail>; nextDue: WatchedValue<number> } {
    const { zookeeper } = this.#partition.queue.stores;
    const watched = this.#tails.get(log) ?? {
      tail: new WatchedValue(zookeeper, (options) => log.tail(options), this.#onLogChange),
      nextDue: new WatchedValue(
        zookeeper,
        async (options) => (await log.timers.summary(options)).nextDue,
        this.#onLogChange,
      ),
    };
    this.#tails.set(log, watched);
    return watched;
  }
}
