import type { Deadline } from '../../core/deadline.ts';
import { NO_BYTES } from '../../core/record.ts';
import { padded, TABLES } from '../layout.ts';
import type { QueueMetadata } from '../queue-metadata.ts';
import type { Row } from '../tables/run.ts';
import { type Staged, Table } from '../tables/table.ts';
import type { TableKind } from '../tables/table-rules.ts';
import { withPrefix } from '../tables/table-snapshot.ts';
import { type Arrival, arrivalOf } from './message-id.ts';
import { decodeMessage, encodeMessage, type MessageHeader, type StoredMessage } from './segment.ts';

export const KIND: TableKind = { shape: 'map', filtered: false, foldAt: 16, mergeAt: 4 };
/** A mark is found by its message's id. A void row of the timers is listed in their order, so that a move reads few blocks. */
const [MARK, VOID] = ['m', 'v'];
const INLINE_BYTES = 4096;
/** The first byte of a mark's value. */
const [MOVED, CANCELLED] = [0, 1];

/** What has become of a message that is not where its id says: it has arrived again, or was cancelled in the timers. */
export type Mark = { moved: Arrival } | { cancelled: StoredMessage };

/** The exceptions among a log's messages. Only a cancel, a new due time or a redrive writes here. */
export class Marks {
  readonly table: Table;
  readonly #queue: QueueMetadata;

  constructor(queue: QueueMetadata, partition: number, priority: number) {
    this.#queue = queue;
    this.table = new Table(queue, TABLES.marks(partition, priority), KIND);
  }

  async of(ids: string[], deadline: Deadline): Promise<Map<string, Mark>> {
    const keys = ids.map((id) => MARK + id);
    const rows = await this.table.read(deadline, (snapshot) => snapshot.get(keys, deadline));
    return new Map([...rows].map(([key, { value }]) => [key.slice(MARK.length), markOf(value)]));
  }

  /** Yields the messages that were cancelled in the timers. */
  async *cancelled(): AsyncIterable<StoredMessage[]> {
    for await (const rows of this.table.scan({ ...withPrefix(MARK), once: true, windowBytes: 2 ** 20 })) {
      yield rows.map(({ value }) => markOf(value)).flatMap((mark) => ('cancelled' in mark ? mark.cancelled : []));
    }
  }

  /** Those of some messages of the timers that are not void. */
  async live(messages: StoredMessage[], deadline: Deadline): Promise<StoredMessage[]> {
    const keys = messages.map(({ header }) => voidKey(header));
    const rows = await this.table.read(deadline, (snapshot) => snapshot.get(keys, deadline));
    return messages.filter((_, index) => !rows.has(keys[index] as string));
  }

  /** Rows with no message in them are small, and stay in ZooKeeper until they are folded. */
  stage(rows: Row[], deadline: Deadline): Promise<Staged> {
    const inlineBytes = rows.some(isCancelledRow) ? this.#queue.settings.inlineBytes : INLINE_BYTES;
    return this.table.stage(rows, 0, inlineBytes, deadline);
  }
}

/** The message as it arrives again. No two of its arrivals have the same `at`. */
export function movedTo(message: StoredMessage, now: number, due?: number): StoredMessage {
  const at = Math.max(now, arrivalOf(message.header).at + 1);
  return { ...message, header: { ...message.header, due, moved: { at, due: due ?? now } } };
}

export function movedRow({ header }: StoredMessage): Row {
  const arrival = arrivalOf(header);
  const value = Buffer.concat([Buffer.of(MOVED), Buffer.from(JSON.stringify(arrival))]);
  return { key: MARK + header.id, value, time: Math.max(arrival.at, arrival.due) };
}

/** The row takes over the message's large body. */
export function cancelledRow(message: StoredMessage, now: number): Row {
  const { id, object } = message.header;
  return {
    key: MARK + id,
    value: Buffer.concat([Buffer.of(CANCELLED), encodeMessage(message)]),
    time: now,
    owns: object,
  };
}

export function voidRow({ header }: StoredMessage): Row {
  return { key: voidKey(header), value: NO_BYTES, time: dueOf(header) };
}

export function isVoidRow({ key }: Row): boolean {
  return key.startsWith(VOID);
}

export function isCancelledRow({ key, value }: Row): boolean {
  return key.startsWith(MARK) && value?.[0] === CANCELLED;
}

/** The time under which the timers have a message. One that only passes through them has none of its own. */
export function dueOf(header: MessageHeader): number {
  return header.due ?? arrivalOf(header).due;
}

function voidKey(header: MessageHeader): string {
  return `${VOID}${padded(dueOf(header), 14)}/${header.id}/${header.moved?.at ?? ''}`;
}

function markOf(value: Buffer): Mark {
  const rest = value.subarray(1);
  return value[0] === CANCELLED ? { cancelled: decodeMessage(rest)[0] } : { moved: JSON.parse(rest.toString()) };
}
