import type { Deadline } from '../core/deadline.ts';
import type { FailureText } from '../core/handler-errors.ts';
import { padded, TABLES } from '../storage/layout.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { Row } from '../storage/tables/run.ts';
import { Table } from '../storage/tables/table.ts';
import type { TableKind } from '../storage/tables/table-rules.ts';
import {
  backlogName,
  type Change,
  type GroupBacklog,
  type Ledger,
  newBacklog,
  PRIORITIES,
  withMoved,
} from './ledger.ts';

export const KIND: TableKind = { shape: 'map', filtered: false, foldAt: 64, mergeAt: 8 };
/** A finish is stamped a moment before it is stored, which the margin covers. */
const NOTES = { periodMs: 30_000, marginMs: 2000 };
/** The note of so many backlogs fits in the ledger's transaction. */
const BACKLOGS_PER_NOTE = 2000;

/** A message's own rows sort before those of the periods. */
const [ATTEMPTS, ERROR] = ['!a', '!e'];

type Place = Pick<GroupBacklog, 'priority' | 'first'>;

/** What is kept of a message that did not get through at its first attempt. */
export interface Past {
  attempts?: number;
  failure?: FailureText & { at: number };
}

type Unfinished = Pick<Ledger, 'frontiers' | 'backlogs'>;

interface Note {
  backlogs: [group: string, priority: number, first: number][];
  /** Only the note of a whole ledger has these: its frontiers, and the time of its last finish if it had any. */
  frontiers?: number[];
  finishedAt?: number;
}

/**
 * What was unfinished in a partition, noted with the first finish of each period. So it is known when any message was
 * finished, to within a period, and no message costs a write of its own. A parked group is noted when it is recalled.
 * Only a message that has failed or was handed out again has rows of its own, which outlast its place in the ledger.
 */
export class ProgressNotes {
  readonly table: Table;
  readonly #queue: QueueMetadata;

  constructor(queue: QueueMetadata, partition: number) {
    this.#queue = queue;
    this.table = new Table(queue, TABLES.progress(partition), KIND);
  }

  /** The rows that go with a change. Most changes have none. */
  rowsFor(before: Ledger, change: Change): Row[] {
    const { ledger, moved } = change;
    const rows = pastRows(before, change, this.#queue.clock.latest());
    const add = (time: number, name: string, note: Note): void => {
      rows.push({ key: this.#periodOf(time) + name, value: Buffer.from(JSON.stringify(note)), time });
    };
    const [last, now] = [before.progress.finishedAt, ledger.progress.finishedAt];
    if (now > last && before.finished > 0 && this.#numberOf(now) > this.#numberOf(last))
      add(now, `.${padded(before.finished, 16)}`, noteOf(before));
    const recalled: GroupBacklog[] = [];
    for (const move of moved.values()) if (move.after.length === 0) recalled.push(...move.before);
    if (recalled.length > 0) {
      add(Math.max(now, this.#queue.clock.latest()), `r${before.parked.version}`, { backlogs: startsOf(recalled) });
    }
    return rows;
  }

  /** What was noted of the messages at some places, in their order. */
  async pastsOf(places: Place[], deadline: Deadline): Promise<(Past | undefined)[]> {
    const keys = [ATTEMPTS, ERROR].flatMap((kind) => places.map((place) => kind + nameOf(place)));
    const rows = await this.table.read(deadline, (snapshot) => snapshot.get(keys, deadline));
    return places.map((place) => {
      const [attempts, failure] = [ATTEMPTS, ERROR].map((kind) => rows.get(kind + nameOf(place))?.value.toString());
      return attempts || failure
        ? { attempts: attempts ? Number(attempts) : undefined, failure: failure && JSON.parse(failure) }
        : undefined;
    });
  }

  /** What was unfinished at a time, or up to a period earlier. `ledger` is the present one. */
  async unfinishedAt(time: number, ledger: Ledger): Promise<Unfinished> {
    const since = Math.max(0, time - NOTES.marginMs);
    const backlogs = new Map<string, GroupBacklog>();
    let first: Note | undefined;
    for await (const rows of this.table.scan({ from: this.#periodOf(since), once: true })) {
      for (const note of rows.map(({ value }): Note => JSON.parse(value.toString()))) {
        if (note.frontiers && first) continue;
        if (note.frontiers) first = note;
        for (const backlog of note.backlogs.map((start) => newBacklog(...start))) {
          const known = backlogs.get(backlogName(backlog));
          if (!known || backlog.first < known.first) backlogs.set(backlogName(backlog), backlog);
        }
      }
    }
    const { frontiers = [], finishedAt = -1 } = first ?? noteOf(ledger);
    // Finishes of that time with no note were the queue's first or an earlier release's, or their notes have expired.
    if (finishedAt >= since || finishedAt === 0) return { frontiers: [], backlogs: [] };
    return first ? { frontiers, backlogs: [...backlogs.values()] } : { frontiers: ledger.frontiers, backlogs: [] };
  }

  /** Periods are counted from the queue's creation, so that all queues do not write their notes at the same moment. */
  #numberOf(time: number): number {
    return Math.max(0, Math.floor((time - this.#queue.record.createdAt) / NOTES.periodMs));
  }

  #periodOf(time: number): string {
    return padded(this.#numberOf(time), 10);
  }
}

/** An error is noted as it happens, since the worker that finishes the message does not know it. */
function pastRows(before: Ledger, change: Change, time: number): Row[] {
  const { ledger, failures } = change;
  const rowOf = (key: string, value: unknown): Row => ({ key, value: Buffer.from(JSON.stringify(value)), time });
  const errors = (failures.size > 0 ? withMoved(ledger, change, 'after') : []).flatMap((backlog) => {
    const failure = failures.get(backlogName(backlog));
    return failure ? rowOf(ERROR + nameOf(backlog), { error: failure.error, at: failure.at }) : [];
  });
  const hasFinished = ledger.finished > before.finished;
  if (!hasFinished && ledger.cancelled.count === before.cancelled.count) return errors;
  // With no row, a finished message had one attempt and a cancelled one had none.
  const tried = withMoved(before, change, 'before').filter(
    ({ attempts, failed }) => attempts > Number(hasFinished) || failed,
  );
  if (tried.length === 0) return errors;
  const numberOf = ({ priority, first }: Place): number => first * PRIORITIES + priority;
  const started = withMoved(ledger, change, 'after').filter(({ attempts, failed }) => attempts > 0 || failed);
  const left = new Set(started.map(numberOf));
  const over = tried.filter((backlog) => !left.has(numberOf(backlog)));
  return errors.concat(over.map((backlog) => rowOf(ATTEMPTS + nameOf(backlog), backlog.attempts)));
}

function nameOf({ priority, first }: Place): string {
  return priority + padded(first, 16);
}

/** The backlogs that do not fit are covered by setting their frontiers back. */
function noteOf({ frontiers: [...frontiers], backlogs, finished, progress }: Ledger): Note {
  const oldest = backlogs.toSorted((a, b) => a.first - b.first);
  for (const { priority, first } of oldest.splice(BACKLOGS_PER_NOTE).reverse()) frontiers[priority] = first;
  return { frontiers, backlogs: startsOf(oldest), finishedAt: finished > 0 ? progress.finishedAt : undefined };
}

function startsOf(backlogs: GroupBacklog[]): Note['backlogs'] {
  return backlogs.map(({ group, priority, first }) => [group, priority, first]);
}
