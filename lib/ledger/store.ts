import type { Deadline } from '../core/deadline.ts';
import { BucketlineError, hasCode } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { Table } from '../storage/tables/table.ts';
import type { Refused } from '../zookeeper/commit-markers.ts';
import type { CommitOptions, Op, ReadOptions } from '../zookeeper/index.ts';
import { replace, retryOnConflict, versionAfterReplace } from '../zookeeper/records.ts';
import { CancelledOffsets } from './cancelled-offsets.ts';
import { decodeLedger, encodeLedger } from './codec.ts';
import { Failures } from './failures.ts';
import { beginChange, type Change, type Ledger } from './ledger.ts';
import { ParkedGroups } from './parked-groups.ts';
import { park, recall } from './parking.ts';
import { ProgressNotes } from './progress-notes.ts';

export interface LedgerSnapshot {
  ledger: Ledger;
  version: number;
}

/** The frontiers, with the backlogs of the ledger and of some parked groups. */
export type Backlogs = Pick<Ledger, 'frontiers' | 'copiedTo' | 'backlogs'>;

type Edit<T> = (change: Change, ops: Op[]) => T | Promise<T>;

/** Reads a partition's ledger, and writes it by compare-and-set together with its failures and its parked groups. */
export class LedgerStore {
  readonly failures: Failures;
  parked: ParkedGroups;
  cancelled: CancelledOffsets;
  readonly notes: ProgressNotes;
  /** A `change` that has lost a race, until it ends. This connection's consumers let it go first, or it would lose them all. */
  losing: Promise<unknown> | undefined;

  readonly #queue: QueueMetadata;
  readonly #partition: number;
  readonly #path: string;
  readonly #what: string;
  #generation: number;
  #last: { ledger: Ledger; bytes: Buffer } | undefined;
  #changing: Promise<unknown> = Promise.resolve();

  constructor(queue: QueueMetadata, partition: number, path: string) {
    this.failures = new Failures(queue, partition);
    this.parked = new ParkedGroups(queue, partition);
    this.cancelled = new CancelledOffsets(queue, partition);
    this.notes = new ProgressNotes(queue, partition);
    this.#queue = queue;
    this.#partition = partition;
    this.#generation = queue.stores.zookeeper.generation;
    this.#path = path;
    this.#what = `The ledger of queue ${quote(queue.name)}`;
  }

  /** The ledger as this connection last saw it. */
  get last(): Ledger | undefined {
    return this.#last?.ledger;
  }

  /** A table that has to be folded before the ledger should be given more to do. */
  get crowded(): Table | undefined {
    return [this.failures, this.parked, this.notes].find(({ table }) => table.crowded)?.table;
  }

  async read(options: ReadOptions): Promise<LedgerSnapshot & { writtenAt: number }> {
    const node = await this.#queue.stores.zookeeper.get(this.#path, options);
    if (!node) return this.#queue.missing(this.#path, options);
    const { generation } = this.#queue.stores.zookeeper;
    if (generation !== this.#generation) {
      // These follow the ledger by its counts, which a restored ZooKeeper has taken back.
      this.parked = new ParkedGroups(this.#queue, this.#partition);
      this.cancelled = new CancelledOffsets(this.#queue, this.#partition);
      this.#generation = generation;
    }
    // Most reads find what this connection has just read or written.
    if (!this.#last?.bytes.equals(node.data))
      this.#last = { ledger: decodeLedger(node.data, this.#what), bytes: node.data };
    return { ledger: this.#last.ledger, version: node.stat.version, writtenAt: node.stat.mtime };
  }

  /** The ledger's backlogs with those of some parked groups, or of all, at one moment. */
  readWith(groups: string[] | 'all', deadline: Deadline): Promise<Backlogs> {
    return retryOnConflict('read the parked groups', deadline, async () => {
      const { ledger } = await this.read(deadline);
      const parked = await this.parked.asOf(ledger.parked, groups, deadline);
      return parked && { ...ledger, backlogs: ledger.backlogs.concat(parked.flat()) };
    });
  }

  /** Recalls those of some groups that are parked, as the first step of an edit.  */
  async recall(change: Change, groups: string[], deadline: Deadline): Promise<void> {
    const parked = await this.parked.asOf(change.ledger.parked, groups, deadline);
    // Without an answer the ledger has moved on, and a write makes the edit lose and run again.
    change.changed ||= !parked;
    for (const backlogs of parked ?? []) recall(change, backlogs);
  }

  /** Stores a change, unless the ledger, the settings or what `guards` check has changed since. */
  async write(
    before: LedgerSnapshot,
    change: Change,
    guards: Op[],
    options: CommitOptions,
  ): Promise<LedgerSnapshot | Refused> {
    const { ledger } = change;
    const failures = this.failures.rowsFor(before.ledger, change);
    const parked = { rows: this.parked.rowsFor(change), count: ledger.parked.groups - before.ledger.parked.groups };
    if (parked.rows.length > 0) ledger.parked = { ...ledger.parked, version: ledger.parked.version + 1 };

    // The ledger's write comes first, so a lost race is refused there.
    const bytes = encodeLedger(ledger);
    const ops = replace(this.#path, before.version, bytes);
    const appends: [table: Table, place: number][] = [];
    for (const [{ table }, { rows, count }] of [
      [this.failures, failures],
      [this.parked, parked],
      [this.notes, { rows: this.notes.rowsFor(before.ledger, change), count: 0 }],
    ] as const) {
      if (rows.length === 0) continue;
      appends.push([table, ops.length]);
      ops.push(...table.inline(rows, count));
    }
    const commit = await this.#queue.commit(ops.concat(guards), options);
    if (commit.outcome === 'refused') return commit;
    this.#last = { ledger, bytes };
    this.parked.wrote(before.ledger.parked, change);
    for (const [table, place] of appends) table.appended(commit.results?.[place]?.stat);
    return { ledger, version: versionAfterReplace(before.version) };
  }

  /** Reads, edits and writes until it wins. `edit` may add ops that commit with the ledger: a `CONFLICT` if they cannot. */
  change<T>(deadline: Deadline, edit: Edit<T>): Promise<T> {
    const queue = this.#queue;
    const attempt = async (): Promise<{ result: T } | undefined> => {
      const before = await this.read(deadline);
      const change = beginChange(before.ledger);
      const ops: Op[] = [];
      const result = await edit(change, ops);
      if (change.changed) park(change, queue.settings, queue.clock.earliest());
      const written = change.changed ? await this.write(before, change, ops, deadline) : before;
      if ('ledger' in written) return { result };
      if (ops.includes(written.op)) {
        throw new BucketlineError('CONFLICT', `Another process changed queue ${quote(queue.name)} first. Try again.`);
      }
      this.losing = ended;
      return undefined;
    };
    // Changes from one process would only race each other.
    const done = this.#changing.then(async () => {
      await this.crowded?.waitForRoom(deadline);
      return queue.retryAgainstConsumers(`change queue ${quote(queue.name)}`, deadline, attempt);
    });
    const ended: Promise<void> = done
      .catch(() => {})
      .then(() => {
        this.losing = undefined;
      });
    this.#changing = ended;
    return done.then(({ result }) => result);
  }

  /** Like `change`, but gives nothing where that throws a `CONFLICT`. */
  tryChange<T>(deadline: Deadline, edit: Edit<T>): Promise<T | undefined> {
    return this.change(deadline, edit).catch((error: unknown) => {
      if (!hasCode(error, 'CONFLICT')) throw error;
      return undefined;
    });
  }
}
