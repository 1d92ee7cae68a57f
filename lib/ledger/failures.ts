import type { Deadline } from '../core/deadline.ts';
import { padded, TABLES } from '../storage/layout.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { Row } from '../storage/tables/run.ts';
import { Table } from '../storage/tables/table.ts';
import type { TableKind } from '../storage/tables/table-rules.ts';
import { withPrefix } from '../storage/tables/table-snapshot.ts';
import { backlogName, type Change, type Failure, type GroupBacklog, type Ledger, tagOf, withMoved } from './ledger.ts';

export const KIND: TableKind = { shape: 'map', filtered: true, foldAt: 64, mergeAt: 4 };
const TAG_DIGITS = 10;

export interface StoredFailure extends Failure {
  /** When the message first failed, and last. */
  since: number;
  at: number;
}

/** The last error of each failed head in a partition, parked or not. They are sorted by tag, so that an id finds its own. */
export class Failures {
  readonly table: Table;

  constructor(queue: QueueMetadata, partition: number) {
    this.table = new Table(queue, TABLES.failures(partition), KIND);
  }

  async of(backlogs: GroupBacklog[], deadline: Deadline): Promise<(StoredFailure | undefined)[]> {
    const keys = backlogs.filter(hasFailed).map(keyOf);
    if (keys.length === 0) return backlogs.map(() => undefined);
    const rows = await this.table.read(deadline, (snapshot) => snapshot.get(keys, deadline));
    return backlogs.map((backlog) => {
      const row = backlog.failed && rows.get(keyOf(backlog));
      return row && { since: backlog.failed?.since, ...JSON.parse(row.value.toString()) };
    });
  }

  /** The groups that a failed message with this id may head. Without an id, those whose failure names no message. */
  async groupsOf(id: string | undefined): Promise<string[]> {
    const groups: string[] = [];
    for await (const rows of this.table.scan(withPrefix(padded(tagOf(id), TAG_DIGITS)))) {
      for (const { key } of rows) groups.push(key.slice(key.indexOf('-') + 1));
    }
    return groups;
  }

  /** The rows that store a change's failures and take away those that are over, and by how many their number changes. */
  rowsFor(before: Ledger, change: Change): { rows: Row[]; count: number } {
    const { ledger, failures } = change;
    const [had, has] = [withMoved(before, change, 'before'), withMoved(ledger, change, 'after')];
    if (!had.some(hasFailed) && !has.some(hasFailed)) return { rows: [], count: 0 };
    const [gone, added] = [failedOnlyIn(had, has), failedOnlyIn(has, had)];
    const rows: Row[] = [];
    for (const key of gone.keys()) if (!added.has(key)) rows.push({ key, value: undefined });
    for (const [key, backlog] of added) {
      const failure = failures.get(backlogName(backlog));
      if (failure) rows.push({ key, value: Buffer.from(JSON.stringify(failure)) });
    }
    return { rows, count: added.size - gone.size };
  }
}

/** By key. A backlog keeps the same `failed` object until it fails again, so most writes need make no key at all. */
function failedOnlyIn(backlogs: GroupBacklog[], others: GroupBacklog[]): Map<string, GroupBacklog> {
  const own = backlogs.filter(hasFailed);
  const shared = new Set(own.length > 0 ? others.map(({ failed }) => failed) : []);
  return new Map(own.filter(({ failed }) => !shared.has(failed)).map((backlog) => [keyOf(backlog), backlog]));
}

function hasFailed({ failed }: GroupBacklog): boolean {
  return failed !== undefined;
}

function keyOf(backlog: GroupBacklog): string {
  return padded(backlog.failed?.tag ?? 0, TAG_DIGITS) + backlogName(backlog);
}
