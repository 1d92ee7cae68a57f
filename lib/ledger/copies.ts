import type { Deadline } from '../core/deadline.ts';
import type { Cached } from '../storage/cache.ts';
import { objectKey, padded, TABLES } from '../storage/layout.ts';
import { lostId, MESSAGE_BYTES } from '../storage/log/log-reader.ts';
import type { PartitionLogs } from '../storage/log/partition-logs.ts';
import { decodeMessage, encodeMessage, lostMessage, type StoredMessage } from '../storage/messages/segment.ts';
import type { Row } from '../storage/tables/run.ts';
import { UnreadableRun } from '../storage/tables/run-reader.ts';
import { Table } from '../storage/tables/table.ts';
import type { TableKind } from '../storage/tables/table-rules.ts';
import type { TableSnapshot } from '../storage/tables/table-snapshot.ts';
import { putInTrash } from '../storage/trash.ts';
import { backlogName, type GroupBacklog, holds, soloGroup } from './ledger.ts';
import type { LedgerStore } from './store.ts';

/** A group reads the runs one after another, so merging them saves it little, and costs every byte another reading. */
export const KIND: TableKind = { shape: 'map', filtered: false, foldAt: 32, mergeAt: 16 };
/** A copy has a row with its message, and one by its id. A third, by the id of its large body, owns that once the bucket is gone. */
const [MESSAGE, BY_ID, OBJECT] = ['m', 'i', 'o'];
/** A group reads at least this much at a time, and no more than the second figure. */
const WINDOW_BYTES = { least: 64 * 1024, most: 4 * 1024 * 1024 };

type BacklogKey = Pick<GroupBacklog, 'group' | 'priority'> & { of?: string };

/** All of a group's copies from offset `from` up to `to`. */
interface Window extends Cached {
  from: number;
  to: number;
  offsets: number[];
  messages: StoredMessage[];
}

/**
 * Copies of the messages of groups that have fallen far behind the frontier, sorted by group. One pass over the log makes
 * them for all such groups. Each group then reads only its own, and the log's buckets need not wait for it.
 */
export class Copies {
  readonly table: Table;
  readonly #logs: PartitionLogs;
  readonly #ledger: LedgerStore;

  constructor(logs: PartitionLogs, ledger: LedgerStore) {
    this.#logs = logs;
    this.#ledger = ledger;
    this.table = new Table(logs.queue, TABLES.copies(logs.index), KIND, (rows) => this.#needed(rows));
  }

  /** A backlog's first copies, and the offset from which to look for more. It gives nothing until `load`. */
  known(backlog: GroupBacklog, wanted: number): { offsets: number[]; to: number } | undefined {
    const window = this.#window(backlog);
    if (!window || backlog.first < window.from || backlog.first >= window.to) return undefined;
    const offsets = window.offsets.filter((offset) => offset >= backlog.first);
    // A batch is not cut short by the end of an old window.
    const isAll = window.from === backlog.first || window.to > backlog.last;
    return isAll || offsets.length >= wanted ? { offsets, to: window.to } : undefined;
  }

  cached(backlog: BacklogKey, offsets: number[]): StoredMessage[] | undefined {
    const waited = backlog.of && this.cached({ group: backlog.of, priority: backlog.priority }, offsets);
    if (waited) return waited;
    const window = this.#window(backlog);
    const messages = offsets.map((offset) => window?.messages[window.offsets.indexOf(offset)]);
    return messages.includes(undefined) ? undefined : (messages as StoredMessage[]);
  }

  /** The messages at some rising offsets of one group. One that cannot be read has a stand-in, and is asked for again. */
  async read(backlog: BacklogKey, offsets: number[], deadline: Deadline): Promise<StoredMessage[]> {
    const cached = this.cached(backlog, offsets);
    if (cached?.every(({ header }) => !header.lost)) return cached;
    // A message of a `none` queue that was copied while it waited is among its group's copies.
    if (backlog.of) {
      const waited = await this.read({ group: backlog.of, priority: backlog.priority }, offsets, deadline);
      if (waited.every(({ header }) => !header.lost)) return waited;
    }
    const messages: StoredMessage[] = [];
    let window: Window | undefined;
    for (const offset of offsets) {
      if (!window || offset >= window.to)
        window = await this.load(backlog, offset, (offsets.at(-1) as number) + 1, offsets.length, deadline);
      messages.push(window.messages[window.offsets.indexOf(offset)] ?? this.#lost(backlog, offset));
    }
    if (messages.some(({ header }) => header.lost)) this.#logs.queue.stores.cache.delete(this.#cacheKey(backlog));
    return messages;
  }

  /** Reads a group's copies from one offset towards another, and at least the `wanted` number if memory allows. */
  async load(backlog: BacklogKey, from: number, to: number, wanted: number, deadline: Deadline): Promise<Window> {
    const reading = this.table.read(deadline, (snapshot) => readWindow(snapshot, backlog, from, to, wanted, deadline));
    const window = await reading.catch((error: unknown): Window => {
      if (!(error instanceof UnreadableRun)) throw error;
      // Its next offset cannot be learnt either. A stand-in at the first that it could be holds the group up.
      return { from, to: from + 1, offsets: [from], messages: [this.#lost(backlog, from)], size: MESSAGE_BYTES };
    });
    this.#logs.queue.stores.cache.set(this.#cacheKey(backlog), window);
    return window;
  }

  /** Yields every copy of one priority after a place, by group and then offset. Some may be finished. */
  async *all(priority: number, after: { group: string; offset: number } | undefined): AsyncIterable<Copy[]> {
    const from = after ? messageKey({ priority, group: after.group }, after.offset + 1) : `${MESSAGE}${priority}`;
    for await (const rows of this.table.scan({ from, to: `${MESSAGE}${priority}\x7f` })) {
      yield rows.map((row) => ({ message: decodeMessage(row.value)[0], ...placeOf(row) }));
    }
  }

  /** The copies of some messages. Some may be finished. */
  async of(ids: string[], deadline: Deadline): Promise<Copy[]> {
    return this.table.read(deadline, async (snapshot) => {
      const keys = await snapshot.get(
        ids.map((id) => BY_ID + id),
        deadline,
      );
      const rows = await snapshot.get(
        [...keys.values()].map(({ value }) => String(value)),
        deadline,
      );
      return [...rows.values()].map((row) => ({ message: decodeMessage(row.value)[0], ...placeOf(row) }));
    });
  }

  /** Those of some large bodies that must outlive their buckets. */
  async owned(ids: string[], deadline: Deadline): Promise<Set<string>> {
    const keys = ids.map((id) => OBJECT + id);
    const rows = await this.table.read(deadline, (snapshot) => snapshot.get(keys, deadline));
    return new Set(ids.filter((id) => rows.has(OBJECT + id)));
  }

  /** The rows of unfinished messages. */
  async unfinished(rows: Row[]): Promise<Row[]> {
    // In a `none` queue, a message gets a backlog of its own when it starts.
    const isUnordered = this.#logs.queue.settings.ordering === 'none';
    const namesOf = ({ group, priority, offset }: Place): string[] =>
      isUnordered ? [group, soloGroup(priority, offset)] : [group];
    const groups = new Set(rows.flatMap((row) => namesOf(placeOf(row))));
    const { backlogs } = await this.#ledger.readWith([...groups], this.#logs.queue.deadline());
    const byName = new Map(backlogs.map((backlog) => [backlogName(backlog), backlog]));
    return rows.filter((row) => {
      const place = placeOf(row);
      return namesOf(place).some((group) => {
        const backlog = byName.get(backlogName({ ...place, group }));
        return backlog && holds(backlog, place.offset);
      });
    });
  }

  /** The rows that a merge keeps. A finished message's large body goes to the trash here, once its bucket no longer needs it. */
  async #needed(rows: Row[]): Promise<Row[]> {
    const { queue } = this.#logs;
    const unfinished = new Set(await this.unfinished(rows));
    const retainedFrom: number[] = [];
    const needed: Row[] = [];
    const unneeded: string[] = [];
    for (const row of rows) {
      if (unfinished.has(row)) needed.push(row);
      else if (row.owns) {
        const place = placeOf(row);
        retainedFrom[place.priority] ??= await this.#logs.log(place.priority).firstRetained(queue.deadline());
        if (place.offset >= (retainedFrom[place.priority] as number)) needed.push(row);
        else unneeded.push(objectKey(queue, row.owns));
      }
    }
    await putInTrash(queue, unneeded);
    return needed;
  }

  #window(backlog: BacklogKey): Window | undefined {
    return this.#logs.queue.stores.cache.get(this.#cacheKey(backlog)) as Window | undefined;
  }

  #cacheKey(backlog: BacklogKey): string {
    return `${this.table.path}@${this.#logs.queue.stores.zookeeper.generation}.${backlogName(backlog)}`;
  }

  #lost({ priority }: BacklogKey, offset: number): StoredMessage {
    return lostMessage(lostId(this.#logs.index, priority, offset), this.#logs.queue.record.createdAt);
  }
}

interface Place extends BacklogKey {
  offset: number;
}

export interface Copy extends Place {
  message: StoredMessage;
}

export function copyRows(copy: Copy): Row[] {
  const { message, offset: time } = copy;
  const { id, object } = message.header;
  const key = messageKey(copy, time);
  const pointer = Buffer.from(key);
  const rows = [
    { key, value: encodeMessage(message), time },
    { key: BY_ID + id, value: pointer, time },
  ];
  return object === undefined ? rows : [...rows, { key: OBJECT + object, value: pointer, time, owns: object }];
}

function messageKey({ priority, group }: BacklogKey, offset: number): string {
  return `${MESSAGE}${priority}${group}/${padded(offset, 16)}`;
}

function placeOf({ key, value, time }: Row): Place {
  const own = key.startsWith(MESSAGE) ? key : String(value);
  return {
    priority: Number(own[MESSAGE.length]),
    group: own.slice(MESSAGE.length + 1, own.lastIndexOf('/')),
    offset: time as number,
  };
}

/** The log is copied in order, so an older run has a group's earlier messages, and the later runs are seldom needed. */
async function readWindow(
  snapshot: TableSnapshot,
  backlog: BacklogKey,
  from: number,
  to: number,
  wanted: number,
  deadline: Deadline,
): Promise<Window> {
  const range = {
    from: messageKey(backlog, from),
    to: messageKey(backlog, to),
    ownFrom: messageKey(backlog, 0),
    windowBytes: 2 * WINDOW_BYTES.least,
  };
  const window = { from, to, offsets: [] as number[], messages: [] as StoredMessage[], size: MESSAGE_BYTES };
  for (const run of snapshot.runs.filter(({ earliest, latest }) => earliest < to && from <= latest)) {
    for await (const rows of snapshot.rowsOf(run, range, () => deadline)) {
      for (const { value, time } of rows as (Row & { value: Buffer; time: number })[]) {
        // A message keeps its whole block in memory, though the rest of that may be other groups'.
        const isNewBlock = value.buffer !== window.messages.at(-1)?.body.buffer;
        window.size += MESSAGE_BYTES + (isNewBlock ? value.buffer.byteLength : 0);
        window.offsets.push(time);
        window.messages.push(decodeMessage(value)[0]);
        const enough = window.offsets.length >= wanted ? WINDOW_BYTES.least : WINDOW_BYTES.most;
        if (window.size >= enough) return { ...window, to: time + 1 };
      }
    }
  }
  return window;
}
