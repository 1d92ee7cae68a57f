import { HOUR_MS } from '../../core/limits.ts';
import { sum } from '../../core/sum.ts';
import { byKey, type Row, type Run, runTime } from './run.ts';

// What a table's runs mean together, and which of them to merge. Nothing here reads a store or a clock.

/** Runs are not merged beyond this size, so that one merge takes seconds. */
export const MERGED_BYTES = 256 * 1024 * 1024;
/** A fold beyond both of these would read each entry in tiny pieces, and be slow to make room for waiting writers. */
const FOLDED = { runs: 128, bytes: 8 * 1024 * 1024 };
/** To start a whole journal's requests at once would block the event loop for so long that the fold lost its lock. */
const REFILLS_AT_ONCE = 64;
/** Runs below this size count as equal. */
const TINY_BYTES = 64 * 1024;
/** A run is rewritten for the sake of rows that are gone no faster than this, however short `retainMs` is. */
const REWRITE_BYTES_PER_MS = 10;

export interface TableKind {
  /** In a map, a row replaces the older ones with its key. In a queue, rows with one key stay in their order of arrival. */
  shape: 'map' | 'queue';
  /** Its runs have Bloom filters, for look-ups of keys that are mostly absent. */
  filtered: boolean;
  /** The journal is folded at this length, and so many runs of like size are merged. */
  foldAt: number;
  mergeAt: number;
}

export interface TableRun extends Run {
  /** Appends to a table are numbered, and the run holds those from `from` to `to`. */
  from: number;
  to: number;
  /** By how much those appends changed the number of things in the table, as their writers counted. */
  count: number;
  /** Its name in the journal, if it has not been folded. */
  name?: string;
  /** Its bytes are in its journal znode, and not in S3. */
  inline?: boolean;
  /** When a merge last could not read it. */
  damagedAt?: number;
}

/** How many of a run's first rows have been taken out of a queue. The last had the time `last`, and none left is before `next`. */
export interface Cursor {
  taken: number;
  last: number;
  next: number;
}

export interface Manifest {
  /** The number of the journal's first append. */
  base: number;
  runs: TableRun[];
  /** By the id of a run, be it here or in the journal. */
  cursors: Record<string, Cursor>;
  /** Counts the times that rows were taken other than in order, which a merge that had begun cannot allow for. */
  resets: number;
  /** Rows that left the table unread, by their places in a run. That run's object is kept, since stand-ins refer to it. */
  lost: { run: Run; from: number; to: number }[];
  /** An offset of the log that comes after all the stand-ins for `lost` rows. A sweep sets it. */
  lostBefore?: number;
  /** In the timers: how many of the rows that are left are void, and how many have ever been made so. */
  voids?: { left: number; ever: number };
}

export const EMPTY_MANIFEST: Manifest = { base: 0, runs: [], cursors: {}, resets: 0, lost: [] };

const NAMED = ['rows', 'tombstones', 'owners', 'earliest', 'latest', 'root', 'rootEnd', 'bytes', 'count'] as const;

/** A journal entry's name says all about its run, so that one listing reads the journal. ZooKeeper adds its number. */
export function journalName(run: Run & { count: number }, inline: boolean): string {
  return `${[run.id, Number(inline), ...NAMED.map((field) => run[field].toString(36))].join('.')}_`;
}

export function parseJournalName(name: string, base: number): TableRun {
  const [fields = '', suffix] = name.split('_');
  const [id, inline, ...numbers] = fields.split('.');
  const number = base + Number(suffix);
  const run = { id, name, inline: inline === '1', from: number, to: number } as TableRun;
  for (const [index, field] of NAMED.entries()) run[field] = Number.parseInt(numbers[index] as string, 36);
  return run;
}

export function cursorOf({ cursors }: Manifest, { id, earliest }: TableRun): Cursor {
  return cursors[id] ?? { taken: 0, last: 0, next: earliest };
}

/**
 * The cursor for a merge of some runs, given the rows that have been taken from them between two manifests. It gives nothing
 * unless those are the first of the merged run, as they may not be if a move had missed an arrival.
 */
export function mergedCursor(
  runs: TableRun[],
  left: TableRun[],
  before: Manifest,
  after: Manifest,
): Cursor | undefined {
  const cursor = { taken: 0, last: 0, next: Infinity };
  for (const run of runs) {
    const isLeft = left.some(({ id }) => id === run.id);
    const { taken, last, next } = isLeft ? cursorOf(after, run) : { taken: run.rows, last: run.latest, next: Infinity };
    const more = taken - cursorOf(before, run).taken;
    cursor.taken += more;
    cursor.last = Math.max(cursor.last, more > 0 ? last : 0);
    cursor.next = Math.min(cursor.next, next);
  }
  return cursor.last <= cursor.next ? cursor : undefined;
}

/** The manifest with some runs taken out, and perhaps another in their place. */
export function replaced(manifest: Manifest, gone: TableRun[], run?: TableRun, cursor?: Cursor): Manifest {
  const ids = new Set(gone.map(({ id }) => id));
  const runs = manifest.runs.filter(({ id }) => !ids.has(id));
  const cursors = Object.fromEntries(Object.entries(manifest.cursors).filter(([id]) => !ids.has(id)));
  if (run) runs.push({ ...run, name: undefined, inline: undefined });
  if (run && cursor?.taken) cursors[run.id] = cursor;
  return { ...manifest, runs, cursors };
}

/** The oldest stretch of the journal. `runs` are oldest first, here and below. */
export function runsToFold(runs: TableRun[]): TableRun[] {
  const start = runs.findIndex(({ name }) => name !== undefined);
  let bytes = 0;
  const end = runs.findIndex((run, index) => {
    if (index >= start) bytes += run.bytes;
    const isEnough = index - start >= FOLDED.runs && bytes > FOLDED.bytes;
    return index > start && (run.name === undefined || bytes > MERGED_BYTES || isEnough);
  });
  return start === -1 ? [] : runs.slice(start, end === -1 ? undefined : end);
}

/**
 * The newest stretch of folded runs in which each is no larger than the newer ones together. A row is then rewritten
 * only when its run at least doubles, and the number of runs grows with the logarithm of the table.
 */
export function runsToMerge(runs: TableRun[], mergeAt: number, now: number): TableRun[] {
  const mayMerge = (run: TableRun | undefined): run is TableRun =>
    !!run && run.name === undefined && !isDamaged(run, now);
  for (let end = runs.length; end >= mergeAt; end--) {
    let [start, bytes] = [end, 0];
    for (let run = runs[start - 1]; mayMerge(run); run = runs[--start - 1]) {
      const fits = start === end || run.bytes <= Math.max(bytes, TINY_BYTES);
      if (!fits || bytes + run.bytes > MERGED_BYTES) break;
      bytes += run.bytes;
    }
    if (end - start >= mergeAt) return runs.slice(start, end);
  }
  return [];
}

/** A damaged run is tried again after an hour, since its object may have been restored. */
export function isDamaged({ damagedAt = -Infinity }: TableRun, now: number): boolean {
  return now < damagedAt + HOUR_MS;
}

/** When runs that hold rows which are gone should be written again without them. */
export function rewriteAt(runs: TableRun[], retainMs: number): number {
  const bytes = sum(runs, (run) => run.bytes);
  const oldest = runs.reduce((first, { id }) => Math.min(first, runTime(id)), Infinity);
  return oldest + Math.max(retainMs, Math.floor(bytes / REWRITE_BYTES_PER_MS));
}

interface Input {
  chunks: AsyncIterator<Row[]>;
  rows: Row[];
  at: number;
}

/** Merges the rows of some runs, the oldest run first. In a map it gives only the newest row of each key. */
export async function* mergeRows(sources: AsyncIterable<Row[]>[], shape: TableKind['shape']): AsyncIterable<Row[]> {
  let inputs = sources.map((source): Input => ({ chunks: source[Symbol.asyncIterator](), rows: [], at: 0 }));
  const refill = async (input: Input): Promise<void> => {
    const { value = [] } = await input.chunks.next();
    Object.assign(input, { rows: value, at: 0 });
  };
  const lastKey = ({ rows }: Input): string => (rows.at(-1) as Row).key;

  for (;;) {
    const spent = inputs.filter(({ rows, at }) => at === rows.length);
    while (spent.length > 0) await Promise.all(spent.splice(0, REFILLS_AT_ONCE).map(refill));
    inputs = inputs.filter(({ rows }) => rows.length > 0);
    if (inputs.length === 0) return;

    // Every row before the lowest last key is in memory. In a queue, the run that ends there may have more of that key.
    const limiting = inputs.reduce((lowest, input) => (lastKey(input) < lastKey(lowest) ? input : lowest));
    const [before, through] = [lastKey(limiting), `${lastKey(limiting)}\0`];
    const merged: Row[] = [];
    let bound = through;
    for (const input of inputs) {
      const { rows } = input;
      while (input.at < rows.length && (rows[input.at] as Row).key < bound) merged.push(rows[input.at++] as Row);
      if (input === limiting && shape === 'queue') bound = before;
    }
    merged.sort(byKey);
    yield shape === 'queue' ? merged : merged.filter(({ key }, index) => key !== merged[index + 1]?.key);
  }
}
