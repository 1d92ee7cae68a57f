import type { Deadline } from '../../core/deadline.ts';
import { BucketlineError } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import { LIMITS, MINUTE_MS } from '../../core/limits.ts';
import { encodeRecord } from '../../core/record.ts';
import { sum } from '../../core/sum.ts';
import type { Op, ReadOptions, Stat } from '../../zookeeper/index.ts';
import { createRecord, readRecord, retryOnConflict } from '../../zookeeper/records.ts';
import { ExclusiveJob } from '../exclusive-job.ts';
import { queuePaths, runKey, TABLES } from '../layout.ts';
import type { QueueMetadata, QueueRecord } from '../queue-metadata.ts';
import { StagedObject } from '../staged-object.ts';
import { trashOps } from '../trash.ts';
import { byKey, newRunId, type Row, type Run, RunWriter, runTime, sizeOf } from './run.ts';
import { forgetRuns, type ScanOptions, UnreadableRun } from './run-reader.ts';
import {
  cursorOf,
  EMPTY_MANIFEST,
  journalName,
  type Manifest,
  mergedCursor,
  parseJournalName,
  replaced,
  runsToFold,
  runsToMerge,
  type TableKind,
  type TableRun,
} from './table-rules.ts';
import { TableSnapshot } from './table-snapshot.ts';

/** A run is committed within this time of its beginning or never, so the sweeper may delete an older one that no table has. */
const COMMIT_WITHIN_MS = 50 * MINUTE_MS;

/** What a merge may fetch ahead from all its runs together. */
const SCAN_BYTES = 8 * 1024 * 1024;
const KEEP_BYTES = 256 * 1024;

export const JOURNAL = {
  /** Writers wait when the journal is this many times as long as it should be. */
  crowdedFolds: 8,
  /** Only one append in so many starts a fold, or every writer would ask for the lock. */
  appendsPerTry: 16,
  /** ZooKeeper's versions and sequence numbers end at 2³¹, so the table's znodes are made anew at this. */
  renewAt: 2 ** 30,
};

/** Says of some rows which to keep. It is how a table drops rows that have expired, with no tombstones. */
export type Keep = (rows: Row[]) => Row[] | Promise<Row[]>;

/** Amends the manifest that a merge is about to store, which has left out so many rows. It gives nothing to call it off. */
type Amend = (manifest: Manifest, leftOut: number) => Manifest | undefined;

/** Rows that are encoded, and in S3 unless they are inline. The ops append them, and are never refused by another append. */
export type Staged = { (): Op[]; object: StagedObject | undefined };

export function tableCreation(path: string): Op[] {
  return [createRecord(path, EMPTY_MANIFEST), { op: 'create', path: `${path}/journal` }];
}

/** Makes all of a queue's tables but those of its timers, with its recent keys, its trash and the locks of its jobs. */
export function queueTablesCreation({ id, settings }: QueueRecord): Op[] {
  const { tables, keys, jobs, trash } = queuePaths(id);
  const ofPartitions = Array.from({ length: settings.partitions }, (_, index) =>
    [TABLES.failures, TABLES.parked, TABLES.copies, TABLES.cancelled, TABLES.progress].map((nameOf) => nameOf(index)),
  );
  return [
    ...[tables, keys, jobs, trash].map((path): Op => ({ op: 'create', path })),
    ...[TABLES.keys, TABLES.deadLetters, ...ofPartitions.flat()].flatMap((name) => tableCreation(`${tables}/${name}`)),
  ];
}

/**
 * Sorted rows that may outgrow ZooKeeper: a log-structured merge tree. Each write is an immutable run, which joins the
 * journal in its writer's own transaction. The journal is folded into larger runs in S3, and those are merged a few at a
 * time. The manifest lists them, and changes by compare-and-set.
 */
export class Table {
  readonly name: string;
  readonly path: string;
  readonly kind: TableKind;
  readonly folding: ExclusiveJob;
  readonly merging: ExclusiveJob;
  /** What the last call of `snapshot` gave. */
  last: TableSnapshot | undefined;
  /** The journal was too long when this connection last saw it. */
  crowded = false;

  readonly #queue: QueueMetadata;
  readonly #journal: string;
  readonly #keep: Keep | undefined;

  constructor(queue: QueueMetadata, name: string, kind: TableKind, keep?: Keep) {
    this.path = `${queue.paths.tables}/${name}`;
    this.name = name;
    this.kind = kind;
    this.#queue = queue;
    this.#journal = `${this.path}/journal`;
    this.#keep = keep;
    this.merging = new ExclusiveJob(queue, `${name}.merge`, (signal) => this.#mergeAll(signal));
    this.folding = new ExclusiveJob(queue, `${name}.fold`, (signal) => this.#foldAll(signal));
  }

  /** The S3 key of one of its runs. */
  keyOf(id: string): string {
    return runKey(this.#queue, this.name, id);
  }

  /** A watch fires on any change. */
  async snapshot(options: ReadOptions): Promise<TableSnapshot> {
    const { zookeeper } = this.#queue.stores;
    const deadline = { endsAt: options.endsAt, signal: options.signal };
    for (;;) {
      const [journal, record] = await Promise.all([
        zookeeper.stat(this.#journal, options),
        readRecord<Manifest>(zookeeper, this.path, { watch: options.watch, ...deadline }),
      ]);
      if (!journal || !record) return this.#queue.missing(this.path, deadline);
      const { value: manifest, version } = record;
      this.crowded = this.#isCrowded(journal) || version >= JOURNAL.renewAt;
      const { last } = this;
      if (last?.version === version && last.journal.mzxid === journal.mzxid) return last;

      let names: string[] | undefined = [];
      if (journal.numChildren > 0) {
        // An entry leaves the journal only with a write to the manifest, so an unchanged manifest vouches for the listing.
        const reads = [zookeeper.children(this.#journal, deadline), zookeeper.stat(this.path, deadline)] as const;
        const [listed, after] = await Promise.all(reads);
        names = after?.version === version ? listed : undefined;
      }
      if (!names) continue;
      const runs = manifest.runs.concat(names.map((name) => parseJournalName(name, manifest.base)));
      const state = { manifest, version, journal, runs: runs.sort((a, b) => a.from - b.from) };
      this.last = new TableSnapshot(this.#queue, { name: this.name, journal: this.#journal, kind: this.kind }, state);
      const kept = new Set(runs.map(({ id }) => id));
      forgetRuns(this.#queue.stores.cache, last?.runs.filter(({ id }) => !kept.has(id)) ?? []);
      return this.last;
    }
  }

  /** Has `work` read a snapshot, and again a newer one if a merge takes a run away under it. */
  async read<T>(deadline: Deadline, work: (snapshot: TableSnapshot) => Promise<T>, known?: TableSnapshot): Promise<T> {
    for (let snapshot = known ?? (await this.snapshot(deadline)); ; ) {
      try {
        return await work(snapshot);
      } catch (error) {
        snapshot = await this.#after(error, deadline);
      }
    }
  }

  /** Yields a map's rows in order, for as long as it takes. It shows some of what is written meanwhile, and nothing of the runs `without`. */
  async *scan(
    options: ScanOptions & { without?: Set<string> },
    signal?: AbortSignal,
  ): AsyncIterable<(Row & { value: Buffer })[]> {
    const deadlines = (): Deadline => this.#queue.deadline(signal);
    let { from } = options;
    for (let snapshot = await this.snapshot(deadlines()); ; ) {
      try {
        for await (const rows of snapshot
          .only(({ id }) => !options.without?.has(id))
          .rows({ ...options, from }, deadlines)) {
          from = `${rows.at(-1)?.key}\0`;
          yield rows.filter((row): row is Row & { value: Buffer } => row.value !== undefined);
        }
        return;
      } catch (error) {
        snapshot = await this.#after(error, deadlines());
      }
    }
  }

  /** Gives the ops that append some rows inside ZooKeeper. `count` is how many things that adds, or takes away. */
  inline(rows: Row[], count: number): Op[] {
    const { run, bytes } = this.#encode(rows);
    return this.#append({ count, ...run }, bytes);
  }

  /** Prepares an append, which goes through S3 if it is larger than `inlineBytes`. Call `appended` once it commits. */
  async stage(rows: Row[], count: number, inlineBytes: number, deadline: Deadline, id?: string): Promise<Staged> {
    const queue = this.#queue;
    if (this.crowded) await this.waitForRoom(deadline);
    if (count > 0 && (this.last?.manifest.runs.length ?? 0) >= LIMITS.runs) await this.#requireRoom(deadline);
    await queue.now(deadline);
    const { run, bytes } = this.#encode(rows, id);
    const inline = bytes.length <= inlineBytes;
    const object = inline ? undefined : await new StagedObject(queue, this.keyOf(run.id), bytes).put(deadline);
    const ops = (): Op[] => {
      this.#requireFresh(run);
      return this.#append({ count, ...run }, inline ? bytes : undefined);
    };
    return Object.assign(ops, { object });
  }

  /** Starts a fold if one is due. It takes the result of an append's first op, or else asks ZooKeeper in the background. */
  appended(journal?: Stat): void {
    if (!journal) {
      const asking = this.#queue.stores.zookeeper.stat(this.#journal, this.#queue.deadline());
      // The next append asks again.
      asking.then((stat) => stat && this.appended(stat)).catch(() => {});
      return;
    }
    const { foldAt } = this.kind;
    this.crowded = this.#isCrowded(journal);
    const isTurn = foldAt <= JOURNAL.appendsPerTry || journal.version % JOURNAL.appendsPerTry === 0;
    if (this.crowded || (journal.numChildren >= foldAt && isTurn)) this.folding.start();
  }

  waitForRoom(deadline: Deadline): Promise<void> {
    return this.folding.waitForRoom(async () => {
      // A snapshot lists the journal, which is too much for every waiting writer to do at each look.
      const journal = await this.#queue.stores.zookeeper.stat(this.#journal, deadline);
      if (journal && this.#isCrowded(journal)) return true;
      await this.snapshot(deadline);
      return this.crowded;
    }, deadline);
  }

  /** Refuses a transaction if anything has been appended since the journal had this version. */
  unchanged(version: number): Op {
    return { op: 'check', path: this.#journal, version };
  }

  /** Gives the ops that store a new manifest, take the `gone` runs out of the journal, and put their objects in the trash. */
  change({ version }: TableSnapshot, manifest: Manifest, gone: TableRun[]): Op[] {
    const deletes = gone.flatMap(({ name }): Op | [] =>
      name ? { op: 'delete', path: `${this.#journal}/${name}` } : [],
    );
    const kept = new Set([...manifest.runs, ...manifest.lost.map(({ run }) => run)].map(({ id }) => id));
    const keys = gone.filter(({ id, inline }) => !inline && !kept.has(id)).map(({ id }) => this.keyOf(id));
    const set: Op = { op: 'set', path: this.path, version, data: encodeRecord(manifest) };
    return [set, ...deletes, ...trashOps(this.#queue.paths, { keys })];
  }

  /** Takes whole runs out of the table, and gives false if one of them has gone already. */
  drop(runs: TableRun[], signal?: AbortSignal): Promise<boolean> {
    return this.#publish(signal, (current) => {
      const manifest = { ...replaced(current.manifest, runs), resets: current.manifest.resets + 1 };
      return runs.every(({ id }) => current.has(id)) ? this.change(current, manifest, runs) : undefined;
    });
  }

  /** Deletes a run that was never part of the table, and so is in no checkpoint. A failure is left to the sweeper. */
  async #deleteUnused({ id }: Run, signal?: AbortSignal): Promise<void> {
    await this.#queue.stores.s3.delete([this.keyOf(id)], { signal }).catch(() => {});
  }

  /** Replaces some neighbouring runs with one. It gives how many rows it left out, or nothing if it had to give up. */
  async merge(
    snapshot: TableSnapshot,
    runs: TableRun[],
    signal?: AbortSignal,
    amend: Amend = (manifest) => manifest,
  ): Promise<number | undefined> {
    try {
      return await this.#merge(snapshot, runs, signal, amend);
    } catch (error) {
      const damaged = error instanceof UnreadableRun && runs.find(({ id }) => id === error.run);
      if (!damaged) throw error;
      if (damaged.inline) return undefined;
      // It is marked so that later merges go round it. If it has only been merged by another process, this does nothing.
      const marked = { ...damaged, damagedAt: this.#queue.clock.latest() };
      await this.#publish(signal, (current) => {
        const manifest = replaced(current.manifest, [damaged], marked, cursorOf(current.manifest, damaged));
        const own = current.runs.filter(({ id }) => id === damaged.id);
        return own.length > 0 ? this.change(current, manifest, own) : undefined;
      });
      return undefined;
    }
  }

  async #merge(
    snapshot: TableSnapshot,
    runs: TableRun[],
    signal: AbortSignal | undefined,
    amend: Amend,
  ): Promise<number | undefined> {
    const [first, last] = [runs[0] as TableRun, runs.at(-1) as TableRun];
    const takenOf = (manifest: Manifest, run: TableRun): number => cursorOf(manifest, run).taken;
    const rowsBefore = sum(runs, (run) => run.rows - takenOf(snapshot.manifest, run));
    const written = await this.#write(
      snapshot.only((run) => runs.includes(run)),
      first === snapshot.runs[0],
      rowsBefore,
      signal,
    );
    const run = {
      ...written,
      from: first.from,
      to: last.to,
      count: this.kind.shape === 'queue' ? written.rows : sum(runs, (run) => run.count),
    };

    let kept = false;
    const published = await this.#publish(signal, (current) => {
      const { manifest } = current;
      const left = current.runs.filter(({ from, to }) => from <= run.to && run.from <= to);
      const isOwn = left.every(({ id }) => runs.some((own) => own.id === id));
      if (!isOwn || manifest.resets !== snapshot.manifest.resets) return undefined;
      const cursor = mergedCursor(runs, left, snapshot.manifest, manifest);
      if (!cursor || (this.kind.shape === 'map' && left.length < runs.length)) return undefined;
      this.#requireFresh(run);
      kept = run.rows > cursor.taken || (this.kind.shape === 'map' && run.count !== 0);
      const next = amend(replaced(manifest, left, kept ? run : undefined, cursor), rowsBefore - run.rows);
      return next && this.change(current, next, left);
    });
    if (!published || !kept) await this.#deleteUnused(run, signal);
    return published ? rowsBefore - run.rows : undefined;
  }

  /** Streams the merged rows of some runs into a new one. With nothing older in the table, it needs no tombstones. */
  async #write(inputs: TableSnapshot, isOldest: boolean, rows: number, signal?: AbortSignal): Promise<Run> {
    const queue = this.#queue;
    const keep = this.#keep;
    const id = newRunId(await queue.now(queue.deadline(signal)));
    const writer = new RunWriter(id, this.kind.filtered ? rows : 0, KEEP_BYTES);
    const options = { once: true, windowBytes: SCAN_BYTES / Math.max(8, inputs.runs.length) };
    let run: Run | undefined;
    async function* bytes(): AsyncIterable<Buffer> {
      for await (const merged of gathered(inputs.rows(options, () => queue.deadline(signal)))) {
        const live = isOldest ? merged.filter(({ value }) => value) : merged;
        for (const row of keep ? await keep(live) : live) writer.add(row);
        yield writer.take();
      }
      run = writer.end();
      yield writer.take();
    }
    await queue.stores.s3.upload(this.keyOf(id), bytes(), { maxBytes: Infinity, signal });
    return run as Run;
  }

  async #foldAll(signal?: AbortSignal): Promise<void> {
    let snapshot = await this.snapshot(this.#queue.deadline(signal));
    // A sweep, which gives a signal, does not stay for what busy writers add, since they fold for themselves.
    let foldsLeft = signal ? JOURNAL.crowdedFolds : Infinity;
    do {
      const runs = runsToFold(snapshot.runs);
      if (runs.length > 0) await this.merge(snapshot, runs, signal);
      snapshot = await this.snapshot(this.#queue.deadline(signal));
      // A sweep merges next, and waits for it.
      if (!signal) this.merging.start();
    } while (--foldsLeft > 0 && snapshot.journal.numChildren >= this.kind.foldAt);
    if (Math.max(snapshot.version, snapshot.journal.version) >= JOURNAL.renewAt) await this.#renew(snapshot, signal);
  }

  async #mergeAll(signal?: AbortSignal): Promise<void> {
    for (;;) {
      const deadline = this.#queue.deadline(signal);
      const snapshot = await this.snapshot(deadline);
      const runs = runsToMerge(snapshot.runs, this.kind.mergeAt, await this.#queue.now(deadline));
      if (runs.length === 0 || (await this.merge(snapshot, runs, signal)) === undefined) return;
    }
  }

  /** This is refused unless the journal is empty. Writers wait until it has succeeded, so the journal soon is. */
  async #renew({ manifest, version, journal }: TableSnapshot, signal?: AbortSignal): Promise<void> {
    const ops: Op[] = [
      { op: 'delete', path: this.#journal, version: journal.version },
      { op: 'delete', path: this.path, version },
      createRecord(this.path, { ...manifest, base: manifest.base + journal.childrenCreated }),
      { op: 'create', path: this.#journal },
      // Version 0 stands for a table that has never been written.
      { op: 'set', path: this.#journal },
    ];
    await this.#queue.stores.zookeeper.commit(ops, this.#queue.deadline(signal));
  }

  /** Commits the ops that are given for the latest snapshot, and gives false once none are. */
  #publish(signal: AbortSignal | undefined, opsFor: (current: TableSnapshot) => Op[] | undefined): Promise<boolean> {
    const queue = this.#queue;
    const deadline = queue.deadline(signal);
    return retryOnConflict('change a table', deadline, async () => {
      const { version } = queue;
      const current = await this.snapshot(deadline);
      const ops = opsFor(current);
      if (!ops) return false;
      return (await queue.commit(ops, deadline, version)).outcome === 'committed' || undefined;
    });
  }

  /** Gives a newer snapshot if an error only means that a run has been merged away, and throws any other. */
  async #after(error: unknown, deadline: Deadline): Promise<TableSnapshot> {
    if (!(error instanceof UnreadableRun)) throw error;
    const snapshot = await this.snapshot({ ...deadline, fresh: true });
    if (snapshot.has(error.run)) throw error;
    return snapshot;
  }

  #encode(rows: Row[], id = newRunId(this.#queue.clock.earliest())): { run: Run; bytes: Buffer } {
    const writer = new RunWriter(id, this.kind.filtered ? rows.length : 0, sum(rows, sizeOf));
    for (const row of rows.toSorted(byKey)) writer.add(row);
    return { run: writer.end(), bytes: writer.take() };
  }

  #append(run: Run & { count: number }, data: Buffer | undefined): Op[] {
    const path = `${this.#journal}/${journalName(run, data !== undefined)}`;
    return [
      { op: 'set', path: this.#journal },
      { op: 'create', path, data, sequential: true },
    ];
  }

  #isCrowded({ numChildren, version }: Stat): boolean {
    return numChildren >= JOURNAL.crowdedFolds * this.kind.foldAt || version >= JOURNAL.renewAt;
  }

  #requireFresh({ id }: Run): void {
    if (this.#queue.clock.latest() < runTime(id) + COMMIT_WITHIN_MS) return;
    throw new BucketlineError(
      'UNAVAILABLE',
      'Nothing was stored: the process stood still for too long after its upload.',
    );
  }

  async #requireRoom(deadline: Deadline): Promise<void> {
    if ((await this.snapshot(deadline)).manifest.runs.length < LIMITS.runs) return;
    this.merging.start();

    const message = `The table "${this.name}" of queue ${quote(this.#queue.name)} has ${LIMITS.runs} runs, and can take no more.`;
    throw new BucketlineError('OVERLOADED', message);
  }
}

/** Joins blocks of rows into larger chunks, because `Keep` may ask ZooKeeper about each chunk. */
async function* gathered(blocks: AsyncIterable<Row[]>): AsyncIterable<Row[]> {
  let [chunk, bytes]: [Row[], number] = [[], 0];
  for await (const rows of blocks) {
    for (const row of rows) {
      chunk.push(row);
      bytes += sizeOf(row);
    }
    if (bytes < KEEP_BYTES) continue;
    yield chunk;
    [chunk, bytes] = [[], 0];
  }
  if (chunk.length > 0) yield chunk;
}
