import { basename } from 'node:path/posix';
import type { FanInBackup } from '../../coordination/fan-in-backups.ts';
import { hasCode } from '../../core/errors.ts';
import { decodeRecord, encodeRecord } from '../../core/record.ts';
import type { Partition } from '../../ledger/partition.ts';
import { calendarOf } from '../../producer/schedules/calendar.ts';
import { fillsCatchUp } from '../../producer/schedules/rules.ts';
import { readDefinition, readTimetable, scheduleKey, type Timetable } from '../../producer/schedules/timetable.ts';
import { newId, objectKey } from '../../storage/layout.ts';
import type { Log } from '../../storage/log/log.ts';
import { BucketWriter, publish, TimerWriter } from '../../storage/log/segment-writer.ts';
import { moveDue } from '../../storage/log/timer-moves.ts';
import { type KeyRecord, type KeyStore, keyRecordOf, keyRow } from '../../storage/messages/idempotency-keys.ts';
import { parseId } from '../../storage/messages/message-id.ts';
import {
  countThatFit,
  decodeMessage,
  decodeSegment,
  encodeSegment,
  type MessageHeader,
  portable,
  type StoredMessage,
} from '../../storage/messages/segment.ts';
import type { QueueMetadata } from '../../storage/queue-metadata.ts';
import type { Redo } from '../../storage/redo-log.ts';
import { recordOf } from '../../storage/snapshot.ts';
import { decodeRun, type Row } from '../../storage/tables/run.ts';
import { putInTrash } from '../../storage/trash.ts';
import type { Op } from '../../zookeeper/index.ts';
import type { Amendments } from '../cancel.ts';
import type { Base } from './bases.ts';
import { type RecentUpload, stampOf, type Uploads } from './uploads.ts';
import { commitAll } from './znodes.ts';

/** So much is fetched at once. */
const PAGE = { uploads: 64, bytes: 16 * 1024 * 1024 };

export interface ReplayedQueue {
  queue: QueueMetadata;
  partitions: Partition[];
  keys: KeyStore;
  amendments: Amendments;
}

interface Context {
  base: Base;
  /** The fan-ins that S3 has backups of, by their ids. */
  fanIns: Map<string, FanInBackup>;
  onMessages(count: number): void;
}

interface Arrived {
  log: Log;
  message: StoredMessage;
  /** When it joins the log, if it came as a timer. */
  due?: number;
}

/**
 * Stores again what a queue accepted after its checkpoint, in the order of its stamps and under its own ids. It decides
 * anew what each transaction decided: which messages are duplicates, and which of several racing writers won.
 */
export class Replay {
  /** The keys of the uploads that are damaged. They are left where they are. */
  readonly unreadable: string[] = [];
  readonly #parts: ReplayedQueue;
  readonly #context: Context;
  readonly #appenders = new Map<Log, Appender>();
  /** The ids of the messages with the latest stamp. A message that was uploaded twice has the same both times. */
  #seen = { at: 0, ids: new Set<string>() };
  /** The large bodies that replayed messages own, and the fan-ins that have their message. */
  readonly #taken = new Set<string>();
  /** The replayed holders of keys whose stamps alone do not show that they are not from the checkpoint. */
  readonly #earlyHolders = new Set<string>();
  #timetable: Timetable | undefined;

  constructor(parts: ReplayedQueue, context: Context) {
    this.#parts = parts;
    this.#context = context;
  }

  async run({ uploads, trashed, stamps }: Uploads): Promise<void> {
    const { queue } = this.#parts;
    const { nodes } = this.#context.base.checkpoint;
    const recent = nodes.filter(({ path }) => path.startsWith('/recent-keys/'));
    await this.#storeKeys(
      recent.map((node) => {
        const record = recordOf<KeyRecord>(node);
        return keyRow(basename(node.path), record, record.since ?? (node.at as number));
      }),
    );
    this.#timetable = (await readTimetable(queue, queue.deadline()))?.value;

    for (const page of pagesOf(uploads)) {
      const contents = await Promise.all(page.map(({ keys }) => queue.stores.s3.get(keys.at(-1) as string)));
      let arrived: Arrived[] = [];
      for (const [index, upload] of page.entries()) {
        const content = this.#decode(upload, contents[index]);
        if (Array.isArray(content)) {
          if (this.#followsGap(upload, content, stamps)) stamps.get(stampOf(upload))?.delete(upload.id);
          else arrived.push(...content);
        } else {
          await this.#append(arrived, trashed);
          arrived = [];
          await this.#flush();
          await this.#parts.amendments.redo(content);
        }
      }
      await this.#append(arrived, trashed);
    }
    await this.#flush();

    const intents = nodes.filter(({ path }) => path.startsWith('/objects/') && this.#taken.has(basename(path)));
    const ops = intents.map(({ path }): Op => ({ op: 'delete', path: queue.paths.record + path }));
    if (this.#timetable) ops.push({ op: 'set', path: queue.paths.timetable, data: encodeRecord(this.#timetable) });
    await commitAll(queue.stores, ops);
    const done = uploads.flatMap(({ keys }) => (this.unreadable.includes(keys.at(-1) as string) ? [] : keys));
    await putInTrash(queue, done);
  }

  #decode({ kind, id, keys, at, partition, priority }: RecentUpload, bytes: Buffer | undefined): Arrived[] | Redo {
    // A writer deletes an upload that it knows to be refused.
    if (!bytes) return [];
    const log = (this.#parts.partitions[partition] as Partition).log(priority);
    if (at !== this.#seen.at) this.#seen = { at, ids: new Set() };
    const { ids } = this.#seen;
    // A replay or a redrive is followed by a checkpoint, so one that is not in the last had not ended.
    const isNew = ({ message: { header } }: Arrived): boolean =>
      !header.again && !header.moved && ids.size < ids.add(header.id).size;
    const timer = ({ value, time }: Row): Arrived => ({ log, message: decodeMessage(value as Buffer)[0], due: time });
    try {
      if (kind === 'redo') return decodeRecord<Redo>(bytes, `The S3 object ${id}`);
      const all =
        kind === 'timers'
          ? decodeRun(id, bytes)?.map(timer)
          : decodeSegment(id, bytes).map((message) => ({ log, message }));
      if (all) return all.filter(isNew);
    } catch (error) {
      if (!hasCode(error, 'CORRUPT_PAYLOAD', 'UNSUPPORTED_FORMAT')) throw error;
    }
    this.unreadable.push(keys.at(-1) as string);
    return [];
  }

  /**
   * Whether it was uploaded beside an earlier one that never reached S3. Then it was not accepted, and would leave a gap.
   * One from before the checkpoint was read may be in a bucket that is not listed, or have been deleted.
   */
  #followsGap({ partition }: RecentUpload, arrived: Arrived[], stamps: Uploads['stamps']): boolean {
    const at = arrived.find(({ message }) => message.header.after)?.message.header.after ?? 0;
    return at > this.#context.base.checkpoint.readBy && !stamps.get(stampOf({ partition, at }))?.size;
  }

  async #append(arrived: Arrived[], trashed: Set<string>): Promise<void> {
    const { queue, keys } = this.#parts;
    const headers = arrived.map(({ message }) => message.header);
    const names = headers.flatMap(({ key }) => key?.name ?? []);
    const deadline = queue.deadline();
    const [holders, bodies] = await Promise.all([
      keys.table.read(deadline, (snapshot) => snapshot.get(names, deadline)),
      this.#presentBodies(headers, trashed),
    ]);
    const rows = new Map<string, Row & { value: Buffer }>();
    let count = 0;
    for (const each of arrived) {
      const { header } = each.message;
      const { id, at, key, object } = header;
      if (object !== undefined && (!bodies.has(object) || this.#taken.has(object))) continue;
      if (key && this.#isRepeat(header, rows.get(key.name) ?? holders.get(key.name))) continue;
      if ((header.fires || header.scheduled) && !(await this.#won(header))) continue;

      if (object !== undefined) this.#taken.add(object);
      if (key) rows.set(key.name, keyRow(key.name, { id, content: key.content }, key.since ?? at));
      if (key && at <= this.#context.base.checkpoint.at) this.#earlyHolders.add(id);
      const appender = this.#appenders.get(each.log) ?? (await Appender.open(each.log));
      this.#appenders.set(each.log, appender);
      const waiting = appender.add(each);
      if (waiting) await waiting;
      count++;
    }
    await this.#storeKeys([...rows.values()]);
    this.#context.onMessages(count);
  }

  /** The body of a message that was refused may have gone. */
  async #presentBodies(headers: MessageHeader[], trashed: Set<string>): Promise<Set<string>> {
    const { queue } = this.#parts;
    const ids = headers.flatMap(({ object }) => object ?? []).filter((id) => !trashed.has(objectKey(queue, id)));
    const present = new Set<string>();
    while (ids.length > 0) {
      const look = async (id: string): Promise<unknown> =>
        (await queue.stores.s3.head(objectKey(queue, id))) && present.add(id);
      await Promise.all(ids.splice(0, PAGE.uploads).map(look));
    }
    return present;
  }

  /**
   * Whether a message is a duplicate of the one that holds its idempotency key. Of two replayed messages with one key and
   * different content, either may be the one that was refused, so neither counts as a duplicate.
   */
  #isRepeat({ id, at, key }: MessageHeader, row: (Row & { value: Buffer }) | undefined): boolean {
    if (!row || (row.time as number) + this.#parts.queue.settings.dedupeWindowMs <= at) return false;
    const holder = keyRecordOf(row);
    const isReplayed =
      (parseId(holder.id)?.at ?? 0) > this.#context.base.checkpoint.at || this.#earlyHolders.has(holder.id);
    return holder.id !== id && (holder.content === key?.content || !isReplayed);
  }

  /** Several processes may each upload the message of a fan-in or of an occurrence, and only one commits. */
  async #won({ id, at, fires, attributes = {} }: MessageHeader): Promise<boolean> {
    const { queue } = this.#parts;
    if (fires) {
      const fanIn = this.#context.fanIns.get(fires);
      // If a fan-in's backup names no message, none of the uploads is taken, and the fan-in fires again.
      return fanIn ? fanIn.message === id : this.#taken.size < this.#taken.add(fires).size;
    }
    const key = scheduleKey(attributes.schedule ?? '');
    const time = Date.parse(attributes['scheduled-for'] ?? '');
    const cursor = this.#timetable?.[key];
    if (!this.#timetable || !cursor || time < cursor.nextAt) return false;
    const definition = await readDefinition(queue, key, queue.deadline());
    if (!definition) return true;
    const calendar = calendarOf(definition);
    // A restored ZooKeeper may have begun the schedule anew. This occurrence is then fired again, behind those before it.
    const passesSome = definition.missed === 'all' && time > cursor.nextAt;
    if (passesSome && !fillsCatchUp(calendar, time, queue.clock.dateOf(at).getTime())) return false;
    this.#timetable[key] = { ...cursor, lastAt: time, nextAt: calendar.after(time) };
    return true;
  }

  async #storeKeys(rows: Row[]): Promise<void> {
    if (rows.length === 0) return;
    const { queue, keys } = this.#parts;
    await commitAll(queue.stores, (await keys.table.stage(rows, 0, 0, queue.deadline()))());
    if ((await keys.table.snapshot(queue.deadline())).journal.numChildren >= keys.table.kind.foldAt)
      await keys.table.folding.run();
  }

  async #flush(): Promise<void> {
    await Promise.all([...this.#appenders.values()].map((appender) => appender.flush()));
    this.#appenders.clear();
  }
}

function* pagesOf(uploads: RecentUpload[]): Iterable<RecentUpload[]> {
  for (let start = 0, end = 0; start < uploads.length; start = end) {
    for (let bytes = 0; end < uploads.length && end - start < PAGE.uploads && bytes < PAGE.bytes; ) {
      bytes += (uploads[end++] as RecentUpload).bytes;
    }
    yield uploads.slice(start, end);
  }
}

/** Gathers one log's messages into full segments, and keeps each behind the delayed ones that were due before it came. */
class Appender {
  readonly #log: Log;
  #immediate: StoredMessage[] = [];
  #delayed: StoredMessage[] = [];
  #bytes = 0;
  #nextDue: number;

  static async open(log: Log): Promise<Appender> {
    await log.ensure(log.queue.deadline());
    return new Appender(log, (await log.timers.summary(log.queue.deadline())).nextDue);
  }

  constructor(log: Log, nextDue: number) {
    this.#log = log;
    this.#nextDue = nextDue;
  }

  /** It gives a promise only when it has to write. */
  add({ message, due }: Arrived): Promise<void> | undefined {
    if (due === undefined && this.#nextDue <= message.header.at) return this.#addBehindTimers(message);
    if (due === undefined) this.#immediate.push(message);
    else this.#delayed.push(portable(message, { due }));
    this.#nextDue = Math.min(this.#nextDue, due ?? Infinity);
    this.#bytes += message.body.length + 1024;
    return this.#bytes >= PAGE.bytes / 4 ? this.flush() : undefined;
  }

  async flush(): Promise<void> {
    const log = this.#log;
    const [immediate, delayed] = [this.#immediate, this.#delayed];
    [this.#immediate, this.#delayed, this.#bytes] = [[], [], 0];
    while (immediate.length > 0) {
      const segment = encodeSegment(newId(), immediate.splice(0, countThatFit(immediate)));
      await publish(new BucketWriter(log, segment), [], log.queue.deadline());
    }
    if (delayed.length > 0) await publish(new TimerWriter(log, delayed, { recovered: true }), [], log.queue.deadline());
  }

  async #addBehindTimers(message: StoredMessage): Promise<void> {
    await this.flush();
    this.#nextDue = await moveDue(this.#log, {}, message.header.at);
    this.#immediate.push(message);
  }
}
