import type { Deadline } from '../core/deadline.ts';
import { NO_BYTES } from '../core/record.ts';
import { sum } from '../core/sum.ts';
import { padded, TABLES } from '../storage/layout.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { Row } from '../storage/tables/run.ts';
import { type Staged, Table } from '../storage/tables/table.ts';
import type { TableKind } from '../storage/tables/table-rules.ts';
import { withPrefix } from '../storage/tables/table-snapshot.ts';
import type { IsCancelled } from './cancel.ts';
import { firstUnfinished, type Ledger, PRIORITIES } from './ledger.ts';

export const KIND: TableKind = { shape: 'map', filtered: false, foldAt: 32, mergeAt: 8 };
const INLINE_BYTES = 4096;

export interface Position {
  priority: number;
  offset: number;
}

/** The table of the offsets that have been cancelled in a partition's logs. No row is ever taken back. */
export class CancelledOffsets {
  readonly table: Table;
  readonly #queue: QueueMetadata;
  /** By priority, those that a search may still meet. */
  readonly #known = Array.from({ length: PRIORITIES }, () => new Set<number>());
  /** The ledger's count that it has followed to, and the number of the table's last append then. */
  #followed = { count: 0, append: -1 };
  #pruneAt = 0;

  constructor(queue: QueueMetadata, partition: number) {
    this.#queue = queue;
    this.table = new Table(queue, TABLES.cancelled(partition), KIND);
  }

  /** It is right for the unfinished part of the logs, as of the last ledger that was followed. */
  readonly has: IsCancelled = (priority, offset) => this.#known[priority]?.has(offset) === true;

  /** Learns of every cancel that a ledger counts. It reads only the runs that are new to it. */
  async follow(ledger: Ledger, deadline: Deadline): Promise<void> {
    const { count } = ledger.cancelled;
    if (count <= this.#followed.count) return;
    const firsts = this.#known.map((_, priority) => firstUnfinished(ledger, priority));
    const deadlines = (): Deadline => this.#queue.deadline(deadline.signal);
    await this.table.read(deadline, async (snapshot) => {
      const unread = snapshot.only(({ to }) => to > this.#followed.append);
      // Most queues use only the lowest priority, whose finished offsets come first and need not be read.
      const from = keyOf({ priority: 0, offset: firsts[0] as number });
      for await (const rows of unread.rows({ from, once: true, windowBytes: 2 ** 20 }, deadlines)) {
        for (const { priority, offset } of rows.map(positionOf)) this.#known[priority]?.add(offset);
      }
      const append = Math.max(this.#followed.append, snapshot.runs.at(-1)?.to ?? -1);
      this.#followed = { count: Math.max(count, this.#followed.count), append };
    });
    this.#prune(firsts);
  }

  /** Yields those of one log, finished or not, from an offset on. */
  async *from(priority: number, offset: number): AsyncIterable<number[]> {
    const range = { ...withPrefix(String(priority)), from: keyOf({ priority, offset }), once: true };
    for await (const rows of this.table.scan(range)) yield rows.map(({ time }) => time as number);
  }

  /** Those of some offsets of one log that are cancelled. */
  async among(priority: number, offsets: number[], deadline: Deadline): Promise<Set<number>> {
    const keys = offsets.map((offset) => keyOf({ priority, offset }));
    const rows = await this.table.read(deadline, (snapshot) => snapshot.get(keys, deadline));
    return new Set([...rows.values()].map(({ time }) => time as number));
  }

  /** Its ops go in the transaction that takes the messages off the ledger. */
  stage(positions: Position[], deadline: Deadline): Promise<Staged> {
    const rows = positions.map((position) => ({ key: keyOf(position), value: NO_BYTES, time: position.offset }));
    return this.table.stage(rows, 0, INLINE_BYTES, deadline);
  }

  /** Forgets the finished offsets each time that their number has doubled. */
  #prune(firsts: number[]): void {
    const size = (): number => sum(this.#known, (offsets) => offsets.size);
    if (size() < this.#pruneAt) return;
    for (const [priority, offsets] of this.#known.entries()) {
      for (const offset of offsets) if (offset < (firsts[priority] as number)) offsets.delete(offset);
    }
    this.#pruneAt = 2 * size();
  }
}

function keyOf({ priority, offset }: Position): string {
  return priority + padded(offset, 16);
}

export function positionOf({ key, time }: Row): Position {
  return { priority: Number(key[0]), offset: time as number };
}
