import type { Deadline } from '../../core/deadline.ts';
import type { BucketlineError } from '../../core/errors.ts';
import type { FailureText } from '../../core/handler-errors.ts';
import { NO_BYTES } from '../../core/record.ts';
import type { Op } from '../../zookeeper/index.ts';
import { padded, TABLES } from '../layout.ts';
import type { QueueMetadata } from '../queue-metadata.ts';
import type { Row } from '../tables/run.ts';
import { UnreadableRun } from '../tables/run-reader.ts';
import { type Staged, Table } from '../tables/table.ts';
import type { TableKind } from '../tables/table-rules.ts';
import { type TableSnapshot, withPrefix } from '../tables/table-snapshot.ts';
import { decodeMessage, encodeMessage, portable, type StoredMessage } from './segment.ts';

export const KIND: TableKind = { shape: 'map', filtered: false, foldAt: 32, mergeAt: 8 };
/** A letter has two rows: itself, in the order of the log, and one by which its message's id finds it. */
const [LETTER, BY_ID] = ['l', 'i'];
const INLINE_TOMBSTONE_BYTES = 16 * 1024;

/** Where a message stood in its log, and why it left. */
interface LetterFacts extends FailureText {
  partition: number;
  priority: number;
  offset: number;
  attempts: number;
  at: number;
}

/** It holds a copy of its message and owns any large body, so it outlives its bucket. */
export interface Letter extends LetterFacts {
  message: StoredMessage;
}

/** Names sort in the order of the log, and none is used twice. */
export function letterName({ offset, partition, priority, message }: Letter): string {
  return `${padded(offset, 16)}.${partition}.${priority}_${message.header.id}`;
}

/** A queue's dead letters. */
export class DeadLetters {
  readonly table: Table;
  readonly #queue: QueueMetadata;

  constructor(queue: QueueMetadata) {
    this.#queue = queue;
    this.table = new Table(queue, TABLES.deadLetters, KIND);
  }

  async count(deadline: Deadline): Promise<number> {
    return (await this.table.snapshot(deadline)).count;
  }

  /** Yields the letters after a name, in order. It passes over a run that cannot be read, and adds that to `unreadable`. */
  async *after(name: string, unreadable: Map<string, BucketlineError>, windowBytes?: number): AsyncIterable<Letter[]> {
    let from = `${LETTER}${name}\0`;
    for (;;) {
      try {
        const options = { ...withPrefix(LETTER), from, windowBytes, once: true, without: new Set(unreadable.keys()) };
        for await (const rows of this.table.scan(options)) {
          if (rows.length > 0) from = `${rows.at(-1)?.key}\0`;
          yield rows.map(letterOf);
        }
        return;
      } catch (error) {
        if (!(error instanceof UnreadableRun)) throw error;
        unreadable.set(error.run, error);
      }
    }
  }

  /** The letters of one message. It has several only if its group was lost. An unreadable run matters only if none is found. */
  async of(id: string, deadline: Deadline): Promise<Letter[]> {
    const unreadable = new Map<string, UnreadableRun>();
    const read = async (all: TableSnapshot): Promise<Letter[]> => {
      const snapshot = all.only((run) => !unreadable.has(run.id));
      const keys: string[] = [];
      const prefix = `${BY_ID}${id}/`;
      for await (const rows of snapshot.rows(withPrefix(prefix), () => deadline)) {
        for (const { key, value } of rows) if (value) keys.push(`${LETTER}${key.slice(prefix.length)}_${id}`);
      }
      return [...(await snapshot.get(keys, deadline)).values()].map(letterOf);
    };
    for (;;) {
      const letters = await this.table.read(deadline, read).catch((error: unknown) => {
        if (!(error instanceof UnreadableRun)) throw error;
        unreadable.set(error.run, error);
      });
      if (letters?.length === 0) for (const error of unreadable.values()) throw error;
      if (letters) return letters;
    }
  }

  /** The ids of all their messages. */
  async ids(signal?: AbortSignal): Promise<string[]> {
    const ids: string[] = [];
    for await (const rows of this.table.scan({ ...withPrefix(BY_ID), once: true, windowBytes: 2 ** 20 }, signal)) {
      for (const { key } of rows) ids.push(key.slice(BY_ID.length, key.indexOf('/')));
    }
    return ids;
  }

  /** Some of the letters that were made last, if that was since a time. */
  async latest(count: number, since: number, deadline: Deadline): Promise<Letter[]> {
    return this.table.read(deadline, async (snapshot) => {
      const newest = snapshot.runs.filter(({ latest }) => latest >= since).slice(-count);
      const letters: Letter[] = [];
      for await (const rows of snapshot.only((run) => newest.includes(run)).rows(withPrefix(LETTER), () => deadline)) {
        for (const row of rows) if (row.value && (row.time as number) >= since) letters.push(letterOf(row));
        if (letters.length >= count) break;
      }
      return letters;
    });
  }

  /** Its ops go in the transaction that takes the messages off their ledger. */
  stage(letters: Letter[], deadline: Deadline): Promise<Staged> {
    const rows = letters.flatMap((letter): Row[] => {
      const { message, ...facts } = letter;
      const [key, byId] = keysOf(letter);

      return [
        { key, value: encodeMessage(portable(message, {}), facts), time: facts.at, owns: message.header.object },
        { key: byId, value: NO_BYTES },
      ];
    });
    return this.table.stage(rows, letters.length, this.#queue.settings.inlineBytes, deadline);
  }

  /** Counts the removals so far. A caller reads it before the letters that it is going to remove. */
  async removals(deadline: Deadline): Promise<number> {
    const { stores, paths } = this.#queue;
    return ((await stores.zookeeper.stat(paths.dead, deadline)) ?? (await this.#queue.missing(paths.dead, deadline)))
      .version;
  }

  /** Gives the ops that remove letters, which are refused if there has been another removal meanwhile. */
  async removal(letters: Letter[], removals: number, deadline: Deadline): Promise<() => Op[]> {
    const tombstones = letters.flatMap(keysOf).map((key) => ({ key, value: undefined }));
    const staged = await this.table.stage(tombstones, -letters.length, INLINE_TOMBSTONE_BYTES, deadline);
    return () => [{ op: 'set', path: this.#queue.paths.dead, version: removals }, ...staged()];
  }
}

function keysOf(letter: Letter): [letter: string, byId: string] {
  const name = letterName(letter);
  return [LETTER + name, `${BY_ID}${letter.message.header.id}/${name.slice(0, name.indexOf('_'))}`];
}

function letterOf({ value }: Row): Letter {
  const [message, facts] = decodeMessage<LetterFacts>(value as Buffer);
  return { message, ...facts };
}
