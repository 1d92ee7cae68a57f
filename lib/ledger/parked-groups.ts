import type { Deadline } from '../core/deadline.ts';
import { NO_BYTES } from '../core/record.ts';
import { padded, TABLES } from '../storage/layout.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { Row } from '../storage/tables/run.ts';
import { UnreadableRun } from '../storage/tables/run-reader.ts';
import { Table } from '../storage/tables/table.ts';
import type { TableKind } from '../storage/tables/table-rules.ts';
import { type TableSnapshot, withPrefix } from '../storage/tables/table-snapshot.ts';
import { decodeBacklogs, decodeThrottle, encodeBacklogs, encodeThrottle } from './codec.ts';
import {
  type Change,
  type GroupBacklog,
  type Ledger,
  type Parked,
  type ParkedView,
  type Retries,
  type Throttle,
  UNTIL_RESUMED,
} from './ledger.ts';
import { RETRIES_PER_LOAD, topPriority, wakeTime } from './parking.ts';

export const KIND: TableKind = { shape: 'map', filtered: true, foldAt: 64, mergeAt: 4 };
/** A parked group has a row with its backlogs, one by the priority and time of its retry, and one by the first offset of each backlog. */
const [GROUP, BY_TIME, BY_OFFSET] = ['g', 't', 'o'];
/** A throttle's row has the time when it runs out, and is dropped by the first merge after that. */
const THROTTLE = 'h';
const TIME_DIGITS = 14;
const GROUPS_KNOWN = 50_000;

/** What some writes to the table have changed. */
interface Writes {
  groups: [string, Buffer | undefined][];
  throttles: Throttle[];
}

/**
 * The table of a partition's parked groups. It is written only together with the ledger, which counts those writes, so a
 * change that was based on rows which have gone stale loses its compare-and-set.
 */
export class ParkedGroups {
  readonly table: Table;
  readonly #queue: QueueMetadata;
  #known = new Known(0, Infinity);

  constructor(queue: QueueMetadata, partition: number) {
    this.#queue = queue;
    this.table = new Table(queue, TABLES.parked(partition), KIND, (rows) =>
      rows.filter(({ time = Infinity }) => time > queue.clock.earliest()),
    );
  }

  /** What this connection knows, provided that it has followed the table to this version. */
  view({ version }: Parked): ParkedView | undefined {
    return this.#known.version === version ? this.#known : undefined;
  }

  /** Brings what it knows up to a ledger's version, from the journal if that still has the writes. */
  async follow(ledger: Ledger, deadline: Deadline): Promise<void> {
    const { parked, throttledUntil } = ledger;
    const known = this.#known;
    const { version } = known;
    if (version >= parked.version) return;
    const changes =
      parked.groups + throttledUntil > 0 && known.size > 0 && (await this.#changes(version, parked.version, deadline));
    // Another caller may have got further meanwhile.
    if (this.#known !== known || known.version !== version) return this.follow(ledger, deadline);
    if (changes) known.advance(parked, changes);
    else this.#known = new Known(parked.version, parked.nextRetryAt);
  }

  /** Takes note of a change that this connection has stored. */
  wrote(before: Parked, { ledger, moved, shed }: Change): void {
    if (this.#known.version !== before.version) return;
    const groups = [...moved].map(([group, { after }]): [string, Buffer] => [group, encodeBacklogs(after)]);
    this.#known.advance(ledger.parked, { groups, throttles: [...shed.values()] });
    this.#roomyKnown();
  }

  /** Learns of some groups whether they are parked, and their throttles, as far as the ledger says that there are any. */
  async load(ledger: Ledger, groups: string[], deadline: Deadline): Promise<void> {
    const known = this.#roomyKnown();
    const parked = ledger.parked.groups > 0 ? groups.filter((group) => !known.has(group)) : [];
    const throttled = ledger.throttledUntil > 0 ? groups.filter((group) => !known.throttles.has(group)) : [];
    if (parked.length + throttled.length === 0) return;
    await this.table.read(deadline, async (snapshot) => {
      const [throttles] = await Promise.all([
        throttlesIn(snapshot, throttled, deadline),
        this.#learn(known, snapshot, parked, deadline),
      ]);
      for (const [group, throttle] of throttles) if (!known.throttles.has(group)) known.throttles.set(group, throttle);
    });
  }

  /** A group's latest throttle in the table. */
  async throttleOf(group: string, deadline: Deadline): Promise<Throttle | undefined> {
    const [found] = await this.table.read(deadline, (snapshot) => throttlesIn(snapshot, [group], deadline));
    return found?.[1] ?? undefined;
  }

  /** Learns which groups have the next so many retries of a priority. */
  async loadRetries(priority: number, wanted: number, deadline: Deadline): Promise<void> {
    const known = this.#roomyKnown();
    const prefix = BY_TIME + priority;
    const from = prefix + padded(known.firstRetryAt(priority), TIME_DIGITS);
    known.loads++;
    try {
      await this.table.read(deadline, async (snapshot) => {
        const keys: string[] = [];
        for await (const rows of snapshot.rows({ ...withPrefix(prefix), from }, () => deadline)) {
          for (const { key, value } of rows) if (value) keys.push(key.slice(prefix.length));
          if (keys.length > wanted) break;
        }
        const groups = keys.slice(0, wanted).map((key) => key.slice(TIME_DIGITS));
        await this.#learn(known, snapshot, groups, deadline);
        known.foundRetries(priority, groups, Number(keys[wanted]?.slice(0, TIME_DIGITS) ?? Infinity));
      });
    } finally {
      known.loads--;
    }
  }

  /**
   * The backlogs of some groups, or of all, as a ledger had them parked. It gives nothing if the table has been folded
   * since that ledger was read.
   */
  asOf(parked: Parked, groups: string[] | 'all', deadline: Deadline): Promise<GroupBacklog[][] | undefined> {
    return this.#readAsOf(parked, deadline, async (snapshot) => {
      if (groups !== 'all') {
        const keys = groups.map((group) => GROUP + group);
        return [...(await snapshot.get(keys, deadline)).values()].map(backlogsOf);
      }
      const all: GroupBacklog[][] = [];
      const options = { ...withPrefix(GROUP), windowBytes: 2 ** 20, once: true };
      for await (const rows of snapshot.rows(options, () => this.#queue.deadline(deadline.signal))) {
        for (const row of rows) if (row.value) all.push(backlogsOf(row));
      }
      return all;
    });
  }

  /** Up to `limit` backlogs of one priority by their first offset, from `from` on. Otherwise it is like `asOf`. */
  async oldest(
    parked: Parked,
    { priority, from = 0, limit }: { priority: number; from?: number; limit: number },
    deadline: Deadline,
  ): Promise<GroupBacklog[] | undefined> {
    const log = parked.logs[priority];
    if (!log) return [];
    const range = { ...withPrefix(BY_OFFSET + priority), from: offsetKey(priority, Math.max(from, log.first), '') };
    return this.#readAsOf(parked, deadline, async (snapshot) => {
      const keys: string[] = [];
      for await (const rows of snapshot.rows(range, () => deadline)) {
        for (const { key, value } of rows)
          if (value && keys.length < limit) keys.push(GROUP + key.slice(range.from.length));
        if (keys.length === limit) break;
      }
      const found = await snapshot.get(keys, deadline);
      return keys.flatMap((key) => backlogsOf(found.get(key))).filter((backlog) => backlog.priority === priority);
    });
  }

  /** The rows that store what a change has parked and recalled. One that would stay the same is left out. */
  rowsFor({ moved, shed }: Change): Row[] {
    const rows: Row[] = [];
    for (const [group, throttle] of shed)
      rows.push({ key: THROTTLE + group, value: encodeThrottle(throttle), time: throttle.expiresAt });
    for (const { before, after } of moved.values()) {
      const [had, has] = [rowsOf(before), rowsOf(after)];
      for (const key of had.keys()) if (!has.has(key)) rows.push({ key, value: undefined });
      for (const [key, value] of has) if (!had.get(key)?.equals(value)) rows.push({ key, value });
    }
    return rows;
  }

  async #readAsOf<T>(
    parked: Parked,
    deadline: Deadline,
    read: (snapshot: TableSnapshot) => Promise<T[]>,
  ): Promise<T[] | undefined> {
    if (parked.groups === 0) return [];
    return this.table.read(deadline, async (latest) => {
      const snapshot = latest.before(parked.version);
      // A table whose groups have all left since has no runs to show that it had them.
      return snapshot?.runs.length ? read(snapshot) : undefined;
    });
  }

  async #changes(from: number, to: number, deadline: Deadline): Promise<Writes | undefined> {
    const writes = (await this.table.snapshot(deadline)).only((run) => from <= run.to && run.from < to);
    if (writes.runs.length !== to - from || !writes.runs.every(({ inline }) => inline)) return undefined;
    const changes: Writes = { groups: [], throttles: [] };
    try {
      for await (const rows of writes.rows({ from: GROUP, to: withPrefix(THROTTLE).to }, () => deadline)) {
        for (const row of rows) {
          if (row.key.startsWith(GROUP)) changes.groups.push([row.key.slice(GROUP.length), row.value]);
          else if (row.value) changes.throttles.push(decodeThrottle(row.value));
        }
      }
      return changes;
    } catch (error) {
      if (error instanceof UnreadableRun) return undefined;
      throw error;
    }
  }

  /** A group that has changed since the snapshot is known already, and must not be set back. */
  async #learn(known: Known, snapshot: TableSnapshot, groups: string[], deadline: Deadline): Promise<void> {
    const found = await snapshot.get(
      groups.map((group) => GROUP + group),
      deadline,
    );
    for (const group of groups) if (!known.has(group)) known.set(group, found.get(GROUP + group)?.value);
  }

  #roomyKnown(): Known {
    const { size, version, nextRetryAt } = this.#known;
    if (size > GROUPS_KNOWN) this.#known = new Known(version, nextRetryAt);
    return this.#known;
  }
}

/** The time of every retry of one priority before `until`, by its group. */
interface KnownRetries {
  times: Map<string, number>;
  until: number;
  sorted?: Retries;
}

/** Some of the table at one version. It is replaced and never emptied, so that a load which ends late fills only the old one. */
class Known implements ParkedView {
  readonly throttles = new Map<string, Throttle | null>();
  version: number;
  nextRetryAt: number;
  /** While retries are being loaded, any that is parked may turn out to be among the next. */
  loads = 0;
  /** Each group's row, as text. Decoded backlogs or a Buffer each would take four times the memory. */
  readonly #groups = new Map<string, string>();
  /** By priority. */
  readonly #retries = new Map<number, KnownRetries>();

  constructor(version: number, nextRetryAt: number) {
    this.version = version;
    this.nextRetryAt = nextRetryAt;
  }

  get size(): number {
    return Math.max(this.#groups.size, this.throttles.size);
  }

  throttleOf(group: string): Throttle | null | undefined {
    return this.throttles.get(group);
  }

  backlogsOf(group: string): GroupBacklog[] | undefined {
    const row = this.#groups.get(group);
    if (row === undefined) return undefined;
    return row ? decodeBacklogs(Buffer.from(row, 'latin1')) : [];
  }

  has(group: string): boolean {
    return this.#groups.has(group);
  }

  set(group: string, row: Buffer | undefined): void {
    this.#groups.set(group, row?.toString('latin1') ?? '');
  }

  retries(priority: number): Retries {
    const retries = this.#retriesOf(priority);
    retries.sorted ??= { groups: [...retries.times].sort(([, a], [, b]) => a - b), until: retries.until };
    return retries.sorted;
  }

  /** Where a load begins. The ledger's own bound stands still while a lower priority waits, and tombstones pile up after it. */
  firstRetryAt(priority: number): number {
    const { groups, until } = this.retries(priority);
    return Math.min(UNTIL_RESUMED, Math.max(this.nextRetryAt, Math.min(groups[0]?.[1] ?? until, until)));
  }

  advance({ version, nextRetryAt }: Parked, { groups, throttles }: Writes): void {
    this.version = version;
    this.nextRetryAt = nextRetryAt;
    for (const throttle of throttles) this.throttles.set(throttle.group, throttle);
    for (const [group, row] of groups) {
      this.set(group, row);
      this.#noteRetry(group);
    }
    for (const [priority, { times }] of this.#retries)
      if (this.loads === 0 && times.size > 4 * RETRIES_PER_LOAD.alone) this.#retries.delete(priority);
  }

  foundRetries(priority: number, groups: string[], until: number): void {
    Object.assign(this.#retriesOf(priority), { until, sorted: undefined });
    for (const group of groups) this.#noteRetry(group);
  }

  #retriesOf(priority: number): KnownRetries {
    const retries = this.#retries.get(priority) ?? { times: new Map(), until: 0 };
    this.#retries.set(priority, retries);
    return retries;
  }

  #noteRetry(group: string): void {
    for (const retries of this.#retries.values()) if (retries.times.delete(group)) retries.sorted = undefined;
    const backlogs = this.backlogsOf(group) ?? [];
    const [at, retries] = [wakeTime(backlogs), this.#retriesOf(topPriority(backlogs))];
    if (at >= (this.loads > 0 ? Infinity : retries.until)) return;
    retries.times.set(group, at);
    retries.sorted = undefined;
  }
}

async function throttlesIn(
  snapshot: TableSnapshot,
  groups: string[],
  deadline: Deadline,
): Promise<[string, Throttle | null][]> {
  const found = await snapshot.get(
    groups.map((group) => THROTTLE + group),
    deadline,
  );
  return groups.map((group) => {
    const row = found.get(THROTTLE + group);
    return [group, row ? decodeThrottle(row.value) : null];
  });
}

function backlogsOf(row: Row | undefined): GroupBacklog[] {
  return row?.value ? decodeBacklogs(row.value) : [];
}

function offsetKey(priority: number, offset: number, group: string): string {
  return `${BY_OFFSET}${priority}${padded(offset, 16)}${group}`;
}

function rowsOf(backlogs: GroupBacklog[]): Map<string, Buffer> {
  const rows = new Map(backlogs.map(({ priority, first, group }) => [offsetKey(priority, first, group), NO_BYTES]));
  const [group, at] = [backlogs[0]?.group, wakeTime(backlogs)];
  if (group !== undefined) rows.set(GROUP + group, encodeBacklogs(backlogs));
  if (at < Infinity) rows.set(BY_TIME + topPriority(backlogs) + padded(at, TIME_DIGITS) + group, NO_BYTES);
  return rows;
}
