import type { Deadline } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { LIMITS } from '../core/limits.ts';
import { encodeRecord } from '../core/record.ts';
import type { Op, ReadOptions, ZooKeeper } from '../zookeeper/index.ts';
import { createRecord, readRecord, replace, type Versioned } from '../zookeeper/records.ts';
import { type Entry, readEntry } from './entry.ts';
import { objectKey, padded } from './layout.ts';
import type { Objects } from './objects.ts';
import type { QueueMetadata } from './queue-metadata.ts';
import type { StoredMessage } from './segment.ts';
import { isIntact, objectsOf, portable } from './segment.ts';

const BYTES_PER_LOAD = 16 * 1024 * 1024;
const TIMERS_PER_FOLDER = 2000;
const RECENT_ARRIVALS = 8;
const AGE_SPANS = 32;

/** Changed by compare-and-set with every timer, so workers watch it alone and `stats` reads it alone. */
export interface Summary {
  timers: number;
  messages: number;
  /** Numbers the timers as they arrive, to break ties. */
  arrivals: number;
  /** Counts the transactions that took timers away, so that a mover can tell that its listing was not disturbed. */
  moves: number;
  /** No message is due before this. */
  nextDue: number | null;
  /** The last few timers to arrive, so that a mover can tell whether they belong before what it is moving. */
  recent?: [arrival: number, due: number][];
  retries?: Retries;
  /** How many retries have gone back to the log, where they are not new messages. */
  returned?: number;
}

/** The retries of a `none` queue that wait among the timers. */
export interface Retries {
  messages: number;
  /** The error of the last to arrive. */
  error: string;
  /** How many timers have their `joinedAt` in each span of `stepMs`, by the span's start. */
  ages: Record<string, number>;
  stepMs: number;
}

const NO_RETRIES: Retries = { messages: 0, error: '', ages: {}, stepMs: 1000 };
const EMPTY: Summary = { timers: 0, messages: 0, arrivals: 0, moves: 0, nextDue: null };

/** A place in the order in which delayed messages join the log. `index` is the place in the segment. */
export interface Due {
  due: number;
  arrival: number;
  index: number;
}

/** A timer is named for the first of its segment's messages that has not moved, so its path is never used twice. */
export interface TimerName extends Due {
  path: string;
}

export interface Timer {
  entry: Entry;
  /** Its messages that have not moved. */
  waiting: number;
}

export interface Delayed extends Due {
  message: StoredMessage;
  segment: string;
}

interface FoundTimer extends TimerName, Timer {
  version: number;
}

export interface LoadedTimer extends FoundTimer {
  /** Its messages that have not moved, in order. */
  delayed: Delayed[];
}

export function compareDue(a: Due, b: Due): number {
  return a.due - b.due || a.arrival - b.arrival || a.index - b.index;
}

export function hasDue({ nextDue }: Summary, time: number): boolean {
  return nextDue !== null && nextDue <= time;
}

/** The summary once a timer has been added, whose first message is `due`. Only a timer of retries has an `error`. */
export function withTimer(summary: Summary, due: number, { count: messages, joinedAt }: Entry, error = ''): Summary {
  const { arrivals, nextDue, recent = [] } = summary;
  return {
    ...summary,
    timers: summary.timers + 1,
    messages: summary.messages + messages,
    arrivals: arrivals + 1,
    nextDue: Math.min(nextDue ?? due, due),
    recent: [...recent.slice(1 - RECENT_ARRIVALS), [arrivals, due]],
    retries:
      joinedAt === undefined
        ? summary.retries
        : tally({ ...NO_RETRIES, ...summary.retries, error }, joinedAt, 1, messages),
  };
}

/** The summary once so many messages have been taken out of each of some timers, `toLog` or elsewhere. */
export function afterTaking(summary: Summary, taken: [timer: Timer, count: number][], toLog: boolean): Summary {
  const left = { ...summary, moves: summary.moves + 1 };
  for (const [{ entry, waiting }, count] of taken) {
    const emptied = Number(count === waiting);
    left.timers -= emptied;
    left.messages -= count;
    if (entry.joinedAt === undefined || !left.retries) continue;
    left.retries = tally(left.retries, entry.joinedAt, -emptied, -count);
    if (toLog) left.returned = (left.returned ?? 0) + count;
  }
  return { ...left, nextDue: left.timers === 0 ? null : left.nextDue };
}

/** When the oldest retry first joined the log, or a little earlier. */
export function oldestRetryAt({ retries }: Summary): number {
  return Math.min(...Object.keys(retries?.ages ?? {}).map(Number));
}

/** Adds timers and messages, or takes them away. The spans double in length whenever there are too many. */
function tally(retries: Retries, joinedAt: number, timers: number, messages: number): Retries | undefined {
  if (retries.messages + messages === 0) return undefined;
  for (let { stepMs } = retries; ; stepMs *= 2) {
    const ages: Retries['ages'] = {};
    for (const [time, count] of [...Object.entries(retries.ages), [joinedAt, timers] as const]) {
      const start = Math.floor(Number(time) / stepMs) * stepMs;
      ages[start] = (ages[start] ?? 0) + count;
      if (ages[start] === 0) delete ages[start];
    }
    if (Object.keys(ages).length <= AGE_SPANS)
      return { ...retries, messages: retries.messages + messages, ages, stepMs };
  }
}

/** The delayed messages of one log: a znode for each segment, in folders by the day and minute that it is due. */
export class Timers {
  /** Each timer owns its segment and its messages' large bodies. */
  readonly objects: Objects;
  /** The summary as this connection last saw it. It may be out of date, which `unchanged` finds out. */
  lastSummary: Versioned<Summary> = { value: EMPTY, version: 0 };
  readonly #queue: QueueMetadata;
  readonly #zookeeper: ZooKeeper;
  readonly #path: string;

  constructor(queue: QueueMetadata, path: string, objects: Objects) {
    this.objects = objects;
    this.#queue = queue;
    this.#zookeeper = queue.stores.zookeeper;
    this.#path = path;
  }

  creation(): Op[] {
    return [{ op: 'create', path: this.#path }, createRecord(`${this.#path}/summary`, EMPTY)];
  }

  async summary(options: ReadOptions): Promise<Versioned<Summary>> {
    const path = `${this.#path}/summary`;
    const summary = await readRecord<Summary>(this.#zookeeper, path, options);
    this.lastSummary = summary ?? (await this.#queue.missing(path, options));
    return this.lastSummary;
  }

  /** Refuses a transaction if the timers have changed since the summary was read. */
  unchanged({ version }: Versioned<Summary>): Op {
    return { op: 'check', path: `${this.#path}/summary`, version };
  }

  changeSummary({ value, version }: Versioned<Summary>, changes: Partial<Summary>): Op[] {
    return replace(`${this.#path}/summary`, version, encodeRecord({ ...value, ...changes }));
  }

  requireRoom({ timers }: Summary): void {
    if (timers < LIMITS.timers) return;
    throw new BucketlineError(
      'OVERLOADED',
      `Queue ${quote(this.#queue.name)} has ${LIMITS.timers} timers in one partition and priority. ` +
        'Send delayed messages in batches, which share a timer, or wait until some are due.',
    );
  }

  /** Creates timers, and the folders that they need. */
  async place(timers: { at: Due; timer: Timer }[], deadline: Deadline): Promise<Op[]> {
    const missing = new Set<string>();
    const creates = await Promise.all(
      timers.map(async ({ at: { due, arrival, index }, timer }) => {
        const folder = await this.#folderFor(due, missing, deadline);
        return createRecord(`${folder}/${padded(due, 14)}-${padded(arrival, 16)}-${index}`, timer);
      }),
    );
    return [...[...missing].sort().map((path): Op => ({ op: 'create', path })), ...creates];
  }

  /** The first timers, in order, going no further than the first minute with one after `dueBy`. Removes empty folders. */
  async first(count: number, deadline: Deadline, dueBy = Infinity): Promise<TimerName[]> {
    let found: TimerName[] = [];
    const enough = (): boolean => found.length >= count || found.some(({ due }) => due > dueBy);
    const days = (await this.#children(this.#path, deadline)).filter((name) => name !== 'summary');
    for (const day of days) {
      const dayPath = `${this.#path}/${day}`;
      const folders = await this.#children(dayPath, deadline);
      for (const [index, folder] of folders.entries()) {
        // The folders of one minute are in no order among themselves.
        if (enough() && folder.slice(0, 4) !== folders[index - 1]?.slice(0, 4)) break;
        const names = await this.#children(`${dayPath}/${folder}`, deadline);
        found = found.concat(names.slice(0, count).map((name) => parseName(`${dayPath}/${folder}`, name)));
      }
      if (enough()) break;
    }
    return found.sort(compareDue).slice(0, count);
  }

  /** Every timer, in no order. Unlike `first`, it changes nothing. */
  async all(): Promise<TimerName[]> {
    const queue = this.#queue;
    const list = async (path: string): Promise<string[]> =>
      (await this.#zookeeper.children(path, queue.deadline())) ?? [];
    const found: TimerName[][] = [];
    for (const day of (await list(this.#path)).filter((name) => name !== 'summary')) {
      const folders = (await list(`${this.#path}/${day}`)).map((name) => `${this.#path}/${day}/${name}`);
      const timers = folders.map(async (folder) => (await list(folder)).map((name) => parseName(folder, name)));
      found.push(...(await Promise.all(timers)));
    }
    return found.flat();
  }

  /** Reads listed timers. It gives nothing if one of them has been taken away since it was listed. */
  async read(names: TimerName[], deadline: Deadline): Promise<FoundTimer[] | undefined> {
    const records = await Promise.all(names.map(({ path }) => readRecord<Timer>(this.#zookeeper, path, deadline)));
    const timers = names.flatMap((name, index) => {
      const record = records[index];
      return record ? { ...name, ...record.value, version: record.version } : [];
    });
    return timers.length === names.length ? timers : undefined;
  }

  /** Reads the first of some timers with their messages, as many as memory allows, or nothing if one has gone. */
  async load(names: TimerName[], deadline: Deadline): Promise<LoadedTimer[] | undefined> {
    const queue = this.#queue;
    let bytes = 0;
    const timers = (await this.read(names, deadline))?.filter(({ entry }) => {
      bytes += entry.bytes;
      return bytes <= BYTES_PER_LOAD;
    });
    const withMessages = async (timer: FoundTimer): Promise<LoadedTimer> => {
      const messages = await readEntry(timer.entry, queue.stores.s3, objectKey(queue, timer.entry.segment), deadline);
      const all = placesIn(timer.entry).map((index, nth) => {
        const message = messages[nth] as StoredMessage;
        return {
          message,
          due: message.header.due ?? timer.due,
          arrival: timer.arrival,
          index,
          segment: timer.entry.segment,
        };
      });
      return { ...timer, delayed: all.sort(compareDue).slice(-timer.waiting) };
    };
    return timers && Promise.all(timers.map(withMessages));
  }

  /** Removes the empty folders that lie before the first timer. */
  async prune(deadline: Deadline): Promise<void> {
    if (((await this.#zookeeper.stat(this.#path, deadline))?.numChildren ?? 0) <= 1) return;
    // The first walk takes the minutes, and the second the days that this has emptied.
    if ((await this.first(1, deadline)).length === 0) await this.first(1, deadline);
  }

  async #children(path: string, deadline: Deadline): Promise<string[]> {
    const children = await this.#zookeeper.children(path, deadline);
    // The delete is refused if a timer has just arrived. A writer that finds the folder gone makes it again.
    if (children?.length === 0) await this.#zookeeper.commit([{ op: 'delete', path }], deadline);
    return children ?? [];
  }

  async #folderFor(due: number, missing: Set<string>, deadline: Deadline): Promise<string> {
    const time = new Date(due).toISOString();
    const day = `${this.#path}/${time.slice(0, 10)}`;
    for (let part = 0; ; part++) {
      const folder = `${day}/${time.slice(11, 13)}${time.slice(14, 16)}-${part}`;
      const stat = await this.#zookeeper.stat(folder, deadline);
      if (stat && stat.numChildren >= TIMERS_PER_FOLDER) continue;
      if (!stat) missing.add(folder);
      if (!stat && !(await this.#zookeeper.stat(day, deadline))) missing.add(day);
      return folder;
    }
  }
}

function parseName(folder: string, name: string): TimerName {
  const [due = 0, arrival = 0, index = 0] = name.split('-').map(Number);
  return { path: `${folder}/${name}`, due, arrival, index };
}

/** A delayed message as it joins the log. If it cannot be read, it says where it was. */
export function movedMessage({ message, segment, index }: Delayed): StoredMessage {
  return portable(message, { due: undefined, origin: isIntact(message) ? undefined : { segment, index } });
}

/** The timer that holds only the messages in `rest`. The large bodies of the others go with their messages. */
export function remainder({ entry, delayed }: LoadedTimer, rest: Delayed[]): Timer {
  const staying = new Set(rest);
  const gone = new Set(objectsOf(delayed.filter((one) => !staying.has(one)).map(({ message }) => message)));
  const objects = entry.objects?.filter((id) => !gone.has(id));
  return { entry: { ...entry, objects: objects?.length ? objects : undefined }, waiting: rest.length };
}

/** The ids of the S3 objects that a timer owns. */
export function ownedObjects({ entry: { inline, segment, objects = [] } }: Timer): string[] {
  return inline === undefined ? [segment, ...objects] : objects;
}

/** What a timer still owns when all its messages have left: its segment, and if that was lost, their large bodies. */
export function spentObjects(timer: LoadedTimer): string[] {
  return ownedObjects(remainder(timer, []));
}

/** The places in an entry's segment of the messages that are not masked. */
function placesIn({ count, masked = [] }: Entry): number[] {
  const skipped = new Set(masked);
  return Array.from({ length: count + masked.length }, (_, place) => place).filter((place) => !skipped.has(place));
}
