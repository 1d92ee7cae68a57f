import type { Deadline } from '../../core/deadline.ts';
import { sum } from '../../core/sum.ts';
import type { Stat } from '../../zookeeper/index.ts';
import { runKey } from '../layout.ts';
import type { QueueMetadata } from '../queue-metadata.ts';
import { hashOf, type Row } from './run.ts';
import { RunReader, type ScanOptions } from './run-reader.ts';
import { cursorOf, type Manifest, mergeRows, type TableKind, type TableRun } from './table-rules.ts';

/** A table's two znodes as they were at one moment. */
interface TableState {
  manifest: Manifest;
  version: number;
  journal: Stat;
  /** Those of the manifest and the journal, oldest first. */
  runs: TableRun[];
}

interface TableIdentity {
  name: string;
  /** The path of its journal. */
  journal: string;
  kind: TableKind;
}

/** Gives the deadline of each request, so that a long scan need not fit in one. */
type Deadlines = () => Deadline;

/** The rows of a table at one moment. A read throws `UnreadableRun` if a run has been merged away since. */
export class TableSnapshot implements TableState {
  readonly manifest: Manifest;
  readonly version: number;
  readonly journal: Stat;
  readonly runs: TableRun[];
  readonly #queue: QueueMetadata;
  readonly #table: TableIdentity;

  constructor(queue: QueueMetadata, table: TableIdentity, state: TableState) {
    this.manifest = state.manifest;
    this.version = state.version;
    this.journal = state.journal;
    this.runs = state.runs;
    this.#queue = queue;
    this.#table = table;
  }

  /** How many things the table holds. */
  get count(): number {
    return sum(this.runs, (run) => run.count - cursorOf(this.manifest, run).taken);
  }

  has(id: string): boolean {
    return this.runs.some((run) => run.id === id);
  }

  /** The same, with only some of its runs. */
  only(wanted: (run: TableRun) => boolean): TableSnapshot {
    return new TableSnapshot(this.#queue, this.#table, { ...this, runs: this.runs.filter(wanted) });
  }

  /** The table before the append of this number, unless that has been merged with earlier ones. */
  before(number: number): TableSnapshot | undefined {
    if (this.runs.some(({ from, to }) => from < number && number <= to)) return undefined;
    return this.only(({ to }) => to < number);
  }

  /** Gives the rows of those keys that are there. It asks all runs at once, so that their number costs no time. */
  async get(keys: string[], deadline: Deadline): Promise<Map<string, Row & { value: Buffer }>> {
    const rows = new Map<string, Row & { value: Buffer }>();
    if (keys.length === 0 || this.runs.length === 0) return rows;
    const sorted = keys.toSorted();
    const hashes = sorted.map(hashOf);
    for (const found of await Promise.all(
      this.runs.map((run) => this.#reader(run, () => deadline).get(sorted, hashes)),
    )) {
      for (const [key, row] of found) {
        if (row.value) rows.set(key, row as Row & { value: Buffer });
        else rows.delete(key);
      }
    }
    return rows;
  }

  /** Yields the rows in order, with the tombstones. */
  rows(options: ScanOptions, deadlines: Deadlines): AsyncIterable<Row[]> {
    return mergeRows(
      this.runs.map((run) => this.rowsOf(run, options, deadlines)),
      this.#table.kind.shape,
    );
  }

  /** Yields what is left of one run. */
  rowsOf(run: TableRun, options: ScanOptions, deadlines: Deadlines): AsyncIterable<Row[]> {
    return this.#reader(run, deadlines).scan({ skip: cursorOf(this.manifest, run).taken, ...options });
  }

  #reader(run: TableRun, deadlines: Deadlines): RunReader {
    const { zookeeper, s3, cache } = this.#queue.stores;
    const key = runKey(this.#queue, this.#table.name, run.id);
    let inline: Promise<{ data: Buffer } | undefined> | undefined;
    return new RunReader(run, key, cache, async (start, end) => {
      const deadline = deadlines();
      const range = start > 0 || end < run.bytes ? { start, end } : undefined;
      if (!run.inline) return cache.fetch(`${run.id}@${start}-${end}`, deadline, () => s3.get(key, deadline, range));
      inline ??= zookeeper.get(`${this.#table.journal}/${run.name}`, deadline);
      return (await inline)?.data.subarray(start, end);
    });
  }
}

/** The range of the keys that begin with a prefix. */
export function withPrefix(prefix: string): { from: string; to: string } {
  return { from: prefix, to: `${prefix}\x7f` };
}
