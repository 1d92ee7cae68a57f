import type { Deadline } from '../../core/deadline.ts';
import { LIMITS, MINUTE_MS } from '../../core/limits.ts';
import { sum } from '../../core/sum.ts';
import type { Op, ReadOptions } from '../../zookeeper/index.ts';
import { ExclusiveJob } from '../exclusive-job.ts';
import { padded, runKey, TABLES } from '../layout.ts';
import { Marks } from '../messages/marks.ts';
import {
  decodeMessage,
  encodedBytes,
  encodeMessage,
  lostMessage,
  messageId,
  portable,
  type StoredMessage,
} from '../messages/segment.ts';
import type { QueueMetadata } from '../queue-metadata.ts';
import { MOVE_BYTES } from '../stores.ts';
import type { Row, Run } from '../tables/run.ts';
import { RunReader, type ScanOptions } from '../tables/run-reader.ts';
import { Table, tableCreation } from '../tables/table.ts';
import {
  type Cursor,
  cursorOf,
  isDamaged,
  type Manifest,
  MERGED_BYTES,
  mergeRows,
  replaced,
  type TableKind,
  type TableRun,
} from '../tables/table-rules.ts';
import type { TableSnapshot } from '../tables/table-snapshot.ts';

/** Merges are rare here. Moving messages to the log reads each byte once however many runs there are, and a merge adds a read. */
export const KIND: TableKind = { shape: 'queue', filtered: false, foldAt: 128, mergeAt: 16 };
/** What is due within this time is fetched together with what is due now. */
export const READ_AHEAD_MS = 5000;
/** A run that cannot be read is tried this often until its messages are surely due. */
const REREAD_MS = MINUTE_MS;
/** What a request to a run counts as, beside the rows that it is for. */
export const REQUEST_BYTES = 32 * 1024;
const LOST_RANGES_KEPT = 1000;
/** A move passes over no more void rows than this. */
const VOID_PER_MOVE = { rows: 20_000, bytes: 16 * 1024 * 1024 };

/**
 * Void rows would hold up the messages behind them as they come due, so the table is written again without them. A sweep
 * does so at a smaller share of void rows than a cancel does, since more cancels may follow that one. Rows that fall due
 * before the rewrite can end are left in.
 */
const THINNING = { rows: 1000, share: { cancel: 1 / 2, sweep: 1 / 10 }, ms: 1000, msPerRow: 0.05 };

export interface Summary {
  messages: number;
  /** No message is due before this. */
  nextDue: number;
  /** How many runs count towards the table's quota. */
  runs: number;
  /** Changes with each arrival. */
  version: number;
}

/** The first messages of the timers, which have been read and not taken out yet. */
interface Taking {
  messages: StoredMessage[];
  /** Gives the ops that take them out, or nothing if someone else has come first or an earlier message has arrived. */
  ops(deadline: Deadline): Promise<Op[] | undefined>;
}

/**
 * The delayed messages of one log: a table sorted by due time and then arrival, with a cursor in each run. A row cannot be
 * taken from the middle, so that of a message which is cancelled or gets a new time is marked void, and left out by its move
 * or by thinning.
 */
export class Timers {
  readonly table: Table;
  readonly marks: Marks;
  /** Takes the void rows out, if they are most of the table. */
  readonly thinning: ExclusiveJob;
  /** The summary as this connection last saw it. Moves only make `nextDue` later, and an arrival changes the version. */
  lastSummary: Summary = { messages: 0, nextDue: Infinity, runs: 0, version: 0 };

  readonly #queue: QueueMetadata;

  constructor(queue: QueueMetadata, partition: number, priority: number) {
    this.#queue = queue;
    this.table = new Table(queue, TABLES.timers(partition, priority), KIND);
    this.marks = new Marks(queue, partition, priority);
    this.thinning = new ExclusiveJob(queue, `${this.table.name}.merge`, async (signal) => {
      while (await this.thin('cancel', signal));
    });
  }

  creation(): Op[] {
    return [this.table, this.marks.table].flatMap(({ path }) => tableCreation(path));
  }

  async summary(options: ReadOptions): Promise<Summary> {
    return this.summaryOf(await this.table.snapshot(options));
  }

  summaryOf(snapshot: TableSnapshot): Summary {
    const { manifest, runs, count, journal } = snapshot;
    const nextDue = runs.reduce((first, run) => Math.min(first, cursorOf(manifest, run).next), Infinity);
    this.lastSummary = {
      messages: Math.max(0, count - voidsLeft(snapshot)),
      nextDue,
      runs: manifest.runs.length,
      version: journal.version,
    };
    return this.lastSummary;
  }

  /** Takes note of this connection's own arrival, which saves its next immediate message a refusal. */
  arrived(due: number, version: number): void {
    const known = this.lastSummary;
    if (version === known.version + 1) this.lastSummary = { ...known, nextDue: Math.min(known.nextDue, due), version };
  }

  /** Those of some messages, which were read from a snapshot, that are not void. */
  async live(snapshot: TableSnapshot, messages: StoredMessage[], deadline: Deadline): Promise<StoredMessage[]> {
    return voidsLeft(snapshot) > 0 && messages.length > 0 ? this.marks.live(messages, deadline) : messages;
  }

  /** Those of some of its rows that are not void. A void one has handed its large body on. */
  async liveRows(rows: Row[]): Promise<Row[]> {
    const messages = rows.map(({ value }) => decodeMessage(value as Buffer)[0]);
    const live = new Set(await this.marks.live(messages, this.#queue.deadline()));
    return rows.filter((_, index) => live.has(messages[index] as StoredMessage));
  }

  /** Gives the ops that count rows as void. They are refused after any move or other cancel since the snapshot. */
  voiding(snapshot: TableSnapshot, rows: number): Op[] {
    const { left = 0, ever = 0 } = snapshot.manifest.voids ?? {};
    return this.table.change(snapshot, { ...snapshot.manifest, voids: { left: left + rows, ever: ever + rows } }, []);
  }

  /** Writes the table again without its void rows if that is worth it, and gives whether it did. */
  async thin(by: keyof typeof THINNING.share, signal?: AbortSignal): Promise<boolean> {
    const queue = this.#queue;
    const snapshot = await this.table.snapshot(queue.deadline(signal));
    const { runs, count, manifest: before } = snapshot;
    if (!isWorthThinning(snapshot, by)) return false;
    const now = await queue.now(queue.deadline(signal));
    const doneBy = now + THINNING.ms + count * THINNING.msPerRow;
    const mayMerge = sum(runs, ({ bytes }) => bytes) <= MERGED_BYTES && !runs.some((run) => isDamaged(run, now));
    if (!mayMerge || runs.every(({ latest }) => latest <= doneBy)) return false;
    let [unchecked, firstVoid] = [0, Infinity];
    const keep = async (rows: Row[]): Promise<Row[]> => {
      const soon = rows.filter(({ time }) => (time as number) <= doneBy);
      const live = new Set(await this.liveRows(rows.slice(soon.length)));
      unchecked += soon.length;
      firstVoid = Math.min(firstVoid, rows.slice(soon.length).find((row) => !live.has(row))?.time ?? Infinity);
      return [...soon, ...live];
    };
    const amend = (manifest: Manifest, leftOut: number): Manifest | undefined => {
      const { left = 0, ever = 0 } = manifest.voids ?? {};
      // The cursors hold for the new run only while no move can have come to a row that it lacks.
      if (queue.clock.latest() >= firstVoid) return undefined;
      // The count may have been too high, since the void rows of a run that was lost are never met.
      const most = unchecked + ever - (before.voids?.ever ?? 0);
      return { ...manifest, resets: manifest.resets + 1, voids: { left: Math.min(left - leftOut, most), ever } };
    };
    return Boolean(await new Table(queue, this.table.name, KIND, keep).merge(snapshot, runs, signal, amend));
  }

  /** Drops a snapshot's runs, which must hold all the void rows. It gives false if the table has changed. */
  async drop(snapshot: TableSnapshot, deadline: Deadline): Promise<boolean> {
    const { runs, manifest: before } = snapshot;
    const voids = before.voids && { ...before.voids, left: 0 };
    const manifest = { ...replaced(before, runs), resets: before.resets + 1, voids };
    return (await this.#queue.commit(this.table.change(snapshot, manifest, runs), deadline)).outcome === 'committed';
  }

  /** The large bodies of rows that left unread, as far as their run has been restored. Nothing else owns them. */
  async bodiesOf({ run, from, to }: Manifest['lost'][number]): Promise<string[]> {
    const rows: (Row | undefined)[] = [];
    const onLost = (first: number, end: number): Row[][] => [new Array(Math.min(end, to) - first)];
    for await (const block of run.owners > 0
      ? readerOf(this.#queue, this.table.name, run).scan({ skip: from, onLost })
      : []) {
      if (rows.push(...block) >= to - from) break;
    }
    const owners = rows.slice(0, to - from).filter((row): row is Row => row?.owns !== undefined);
    const idOf = ({ value }: Row): string => decodeMessage(value as Buffer)[0].header.id;
    // A message that was cancelled or given another time has taken its body along.
    const marked = await this.marks.of(owners.map(idOf), this.#queue.deadline());
    return owners.filter((row) => !marked.has(idOf(row))).map(({ owns }) => owns as string);
  }

  /** Reads one segment's worth of the messages that are due by a time. `snapshot` may have only some of the table's runs. */
  async first(snapshot: TableSnapshot, dueBy: number, deadline: Deadline): Promise<Taking> {
    const due = runsDue(snapshot, dueBy);
    const readings = due.map((run) => new RunReading(this.table.name, snapshot, run));
    // What many logs read ahead beyond their shares would leave the cache before their next turns.
    const scanBytes = Math.max(LIMITS.segmentBytes, this.#queue.stores.cache.shareOf(this.table.path));
    const options = {
      windowBytes: scanBytes / Math.max(8, due.length),
      aheadTo: dueKey(dueBy + READ_AHEAD_MS),
      ownFrom: '',
    };
    const sources = readings.map((reading) => reading.rows(options, deadline));

    const taken = new Set<Row>();
    const live: StoredMessage[] = [];
    const unchecked: StoredMessage[] = [];
    let [bytes, bytesRead, lastDue] = [0, 0, 0];
    /** Leaves out the void ones, and gives whether that has made enough room to read on. */
    const check = async (): Promise<boolean> => {
      const kept = await this.live(snapshot, unchecked.splice(0), deadline);
      live.push(...kept);
      bytes = sum(live, ({ header, body }) => encodedBytes(header, body.length));
      const hasRoom = 2 * live.length < LIMITS.segmentMessages && 4 * bytes < LIMITS.segmentBytes;
      return hasRoom && taken.size < VOID_PER_MOVE.rows && bytesRead < VOID_PER_MOVE.bytes;
    };
    merging: for await (const rows of mergeRows(sources, 'queue')) {
      for (const row of rows) {
        const { length } = row.value as Buffer;
        const count = live.length + unchecked.length;
        const full = count === LIMITS.segmentMessages || (count > 0 && bytes + length > LIMITS.segmentBytes);
        if ((row.time as number) > dueBy || (full && !(voidsLeft(snapshot) > 0 && (await check())))) break merging;
        bytes += length;
        bytesRead += length;
        taken.add(row);
        lastDue = row.time as number;
        unchecked.push(decodeMessage(row.value as Buffer)[0]);
      }
    }
    live.push(...(await this.live(snapshot, unchecked, deadline)));
    const messages = live.map((message) => portable(message, { due: undefined }));

    const now = this.#queue.clock.earliest();
    const moves = readings.map((reading) => ({ reading, run: reading.run, cursor: reading.cursorAfter(taken, now) }));
    const emptied = moves.filter(({ run, cursor }) => cursor.taken === run.rows);
    const lost = lostRows(messages);
    return {
      messages,
      ops: async (deadline) => {
        // Arrivals and the merges of other runs leave these cursors valid, so a steady stream of them stops no move.
        const current = await this.table.snapshot(deadline);
        const same = (run: TableRun): boolean =>
          current.has(run.id) && cursorOf(current.manifest, run).taken === cursorOf(snapshot.manifest, run).taken;
        const isPassed = (run: TableRun): boolean =>
          !snapshot.has(run.id) && cursorOf(current.manifest, run).next < lastDue;
        if (!due.every(same) || (dueBy < Infinity && current.runs.some(isPassed))) return undefined;
        const { voids } = current.manifest;
        const mayBeVoid = voids?.ever !== snapshot.manifest.voids?.ever;
        if (mayBeVoid && (await this.live(current, live, deadline)).length < live.length) return undefined;
        const gone = current.runs.filter(({ id }) => emptied.some(({ run }) => run.id === id));
        const cursors = {
          ...current.manifest.cursors,
          ...Object.fromEntries(moves.map(({ run, cursor }) => [run.id, cursor])),
        };
        const manifest = replaced({ ...current.manifest, cursors }, gone);
        const left = gone.length === current.runs.length ? 0 : voidsLeft(current) - (taken.size - live.length);
        manifest.voids = voids && { ...voids, left };
        const inOrder = dueBy < Infinity && !readings.some(({ damaged }) => damaged);
        if (!inOrder) manifest.resets++;
        manifest.lost = manifest.lost.concat(lost).slice(-LOST_RANGES_KEPT);
        if (lost.length > 0) manifest.lostBefore = undefined;
        return this.table.change(current, manifest, gone);
      },
    };
  }
}

/** One run as a move reads it. */
class RunReading {
  readonly run: TableRun;
  damaged = false;
  readonly #table: string;
  readonly #snapshot: TableSnapshot;
  readonly #seen: Row[] = [];

  constructor(table: string, snapshot: TableSnapshot, run: TableRun) {
    this.#table = table;
    this.run = run;
    this.#snapshot = snapshot;
  }

  async *rows(options: ScanOptions, deadline: Deadline): AsyncIterable<Row[]> {
    const onLost = this.#standIns.bind(this);
    for await (const rows of this.#snapshot.rowsOf(this.run, { ...options, onLost }, () => deadline)) {
      this.#seen.push(...rows);
      yield rows;
    }
  }

  cursorAfter(taken: Set<Row>, now: number): Cursor {
    const before = cursorOf(this.#snapshot.manifest, this.run);
    const count = this.#seen.filter((row) => taken.has(row)).length;
    const next = (this.#seen[count] ?? this.#seen.at(-1))?.time ?? before.next;
    return {
      taken: before.taken + count,
      last: this.#seen[count - 1]?.time ?? before.last,
      next: this.damaged ? Math.min(next, now + REREAD_MS) : next,
    };
  }

  /** Messages that cannot be read take the latest time at which they may be due, so that none comes early. */
  *#standIns(first: number, end: number, lastKey: string | undefined): Iterable<Row[]> {
    const { id, rows, tombstones, owners, earliest, latest, root, rootEnd, bytes } = this.run;
    const run: Run = { id, rows, tombstones, owners, earliest, latest, root, rootEnd, bytes };
    const due = lastKey === undefined ? latest : Number(lastKey);
    this.damaged = true;
    for (let index = first; index < end; index++) {
      yield [
        timerRow(portable(lostMessage(messageId(id, index), due), { origin: { table: this.#table, run, index } }), due),
      ];
    }
  }
}

/** The rows for which some messages stand in. */
function lostRows(messages: StoredMessage[]): Manifest['lost'] {
  const ranges: Manifest['lost'] = [];
  for (const { run, index } of messages.flatMap(({ header }) => header.origin ?? [])) {
    const last = ranges.at(-1);
    if (last?.run.id === run.id && last.to === index) last.to++;
    else ranges.push({ run, from: index, to: index + 1 });
  }
  return ranges;
}

export function runsDue({ runs, manifest }: TableSnapshot, dueBy: number): TableRun[] {
  return runs.filter((run) => cursorOf(manifest, run).next <= dueBy);
}

/** About what a move would read, if the rows of each run are spread evenly over its times. */
export function bytesDue(snapshot: TableSnapshot, dueBy: number): number {
  const bytes = sum(runsDue(snapshot, dueBy), (run) => {
    const share = (dueBy - cursorOf(snapshot.manifest, run).next + 1) / (run.latest - run.earliest + 1);
    return REQUEST_BYTES + Math.ceil(Math.min(1, share) * run.bytes);
  });
  return Math.min(bytes, MOVE_BYTES);
}

export function voidsLeft({ manifest }: TableSnapshot): number {
  return manifest.voids?.left ?? 0;
}

export function isWorthThinning(snapshot: TableSnapshot, by: keyof typeof THINNING.share, more = 0): boolean {
  return voidsLeft(snapshot) + more >= Math.max(THINNING.rows, snapshot.count * THINNING.share[by]);
}

export function dueKey(due: number): string {
  return padded(due, 14);
}

export function timerRow(message: StoredMessage, due: number): Row {
  return { key: dueKey(due), value: encodeMessage(message), time: due, owns: message.header.object };
}

function readerOf(queue: QueueMetadata, table: string, run: Run, deadline?: Deadline): RunReader {
  const { s3, cache } = queue.stores;
  const key = runKey(queue, table, run.id);
  return new RunReader(run, key, cache, (start, end) => s3.get(key, deadline, { start, end }));
}

/** A message that could not be read as it fell due, from its run if that has been restored since and it is not void. */
export async function fromOrigin(
  queue: QueueMetadata,
  message: StoredMessage,
  deadline: Deadline,
): Promise<StoredMessage> {
  const { origin } = message.header;
  if (!origin) return message;
  const reader = readerOf(queue, origin.table, origin.run, deadline);
  for await (const [row] of reader.scan({ skip: origin.index, windowBytes: 0, onLost: () => [[]] })) {
    const [partition = 0, priority = 0] = origin.table.split('.').map(Number);
    const restored = row?.value ? [decodeMessage(row.value)[0]] : [];
    const [live] = await new Marks(queue, partition, priority).live(restored, deadline);
    return live ? portable(live, { due: undefined }) : message;
  }
  return message;
}
