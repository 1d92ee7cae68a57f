import { BucketlineError } from '../../errors.ts';
import { quote } from '../../input.ts';
import { encodeRecord } from '../../record.ts';
import type { Wait } from '../../wait.ts';
import { createRecord, readRecord, replace, type Versioned } from '../../znodes.ts';
import type { Op, ReadOptions, ZooKeeper } from '../../zookeeper/index.ts';
import { padded } from '../layout.ts';
import { LIMITS } from '../limits.ts';
import type { Entry } from '../log/entry.ts';
import type { Log } from '../log/log.ts';

const TIMERS_PER_FOLDER = 2000;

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
}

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

export function compareDue(a: Due, b: Due): number {
  return a.due - b.due || a.arrival - b.arrival || a.index - b.index;
}

/** The summary once some timers and messages have been taken away. */
export function without(summary: Summary, timers: number, messages: number): Summary {
  const left = summary.timers - timers;
  return {
    ...summary,
    timers: left,
    messages: summary.messages - messages,
    moves: summary.moves + 1,
    nextDue: left === 0 ? null : summary.nextDue,
  };
}

/** The delayed messages of one log: a znode for each segment, in folders by the day and minute that it is due. */
export class Timers {
  readonly #log: Log;
  readonly #zookeeper: ZooKeeper;
  readonly #path: string;

  constructor(log: Log) {
    this.#log = log;
    this.#zookeeper = log.queue.context.zookeeper;
    this.#path = `${log.partition.paths.timers}/${log.priority}`;
  }

  creation(): Op[] {
    const summary: Summary = { timers: 0, messages: 0, arrivals: 0, moves: 0, nextDue: null };
    return [{ op: 'create', path: this.#path }, createRecord(`${this.#path}/summary`, summary)];
  }

  async summary(options: ReadOptions): Promise<Versioned<Summary>> {
    const path = `${this.#path}/summary`;
    return (await readRecord<Summary>(this.#zookeeper, path, options)) ?? this.#log.queue.missing(path, options);
  }

  changeSummary({ value, version }: Versioned<Summary>, changes: Partial<Summary>): Op[] {
    return replace(`${this.#path}/summary`, version, encodeRecord({ ...value, ...changes }));
  }

  requireRoom({ timers }: Summary): void {
    if (timers < LIMITS.timers) return;
    throw new BucketlineError(
      'OVERLOADED',
      `Queue ${quote(this.#log.queue.name)} has ${LIMITS.timers} timers in one partition and priority. ` +
        'Send delayed messages in batches, which share a timer, or wait until some are due.',
    );
  }

  /** Creates timers, and the folders that they need. */
  async place(timers: { at: Due; timer: Timer }[], wait: Wait): Promise<Op[]> {
    const missing = new Set<string>();
    const creates = await Promise.all(
      timers.map(async ({ at: { due, arrival, index }, timer }) => {
        const folder = await this.#folderFor(due, missing, wait);
        return createRecord(`${folder}/${padded(due, 14)}-${padded(arrival, 16)}-${index}`, timer);
      }),
    );
    return [...[...missing].sort().map((path): Op => ({ op: 'create', path })), ...creates];
  }

  /** The first timers, in order, going no further than the first minute with one after `dueBy`. Removes empty folders. */
  async first(count: number, wait: Wait, dueBy = Infinity): Promise<TimerName[]> {
    let found: TimerName[] = [];
    const enough = (): boolean => found.length >= count || found.some(({ due }) => due > dueBy);
    const days = (await this.#children(this.#path, wait)).filter((name) => name !== 'summary');
    for (const day of days) {
      const dayPath = `${this.#path}/${day}`;
      const folders = await this.#children(dayPath, wait);
      for (const [index, folder] of folders.entries()) {
        // The folders of one minute are in no order among themselves.
        if (enough() && folder.slice(0, 4) !== folders[index - 1]?.slice(0, 4)) break;
        const names = await this.#children(`${dayPath}/${folder}`, wait);
        found = found.concat(names.slice(0, count).map((name) => parseName(`${dayPath}/${folder}`, name)));
      }
      if (enough()) break;
    }
    return found.sort(compareDue).slice(0, count);
  }

  /** Every timer, in no order. Unlike `first`, it changes nothing. */
  async all(): Promise<TimerName[]> {
    const { queue } = this.#log;
    const list = async (path: string): Promise<string[]> => (await this.#zookeeper.children(path, queue.wait())) ?? [];
    const found: TimerName[][] = [];
    for (const day of (await list(this.#path)).filter((name) => name !== 'summary')) {
      const folders = (await list(`${this.#path}/${day}`)).map((name) => `${this.#path}/${day}/${name}`);
      const timers = folders.map(async (folder) => (await list(folder)).map((name) => parseName(folder, name)));
      found.push(...(await Promise.all(timers)));
    }
    return found.flat();
  }

  /** Removes the empty folders that lie before the first timer. */
  async prune(wait: Wait): Promise<void> {
    if (((await this.#zookeeper.stat(this.#path, wait))?.numChildren ?? 0) <= 1) return;
    // The first walk takes the minutes, and the second the days that this has emptied.
    if ((await this.first(1, wait)).length === 0) await this.first(1, wait);
  }

  async #children(path: string, wait: Wait): Promise<string[]> {
    const children = await this.#zookeeper.children(path, wait);
    // Refused if a timer has just arrived. One that is about to is refused instead, and makes the folder again.
    if (children?.length === 0) await this.#zookeeper.commit([{ op: 'delete', path }], wait);
    return children ?? [];
  }

  async #folderFor(due: number, missing: Set<string>, wait: Wait): Promise<string> {
    const time = new Date(due).toISOString();
    const day = `${this.#path}/${time.slice(0, 10)}`;
    for (let part = 0; ; part++) {
      const folder = `${day}/${time.slice(11, 13)}${time.slice(14, 16)}-${part}`;
      const stat = await this.#zookeeper.stat(folder, wait);
      if (stat && stat.numChildren >= TIMERS_PER_FOLDER) continue;
      if (!stat) missing.add(folder);
      if (!stat && !(await this.#zookeeper.stat(day, wait))) missing.add(day);
      return folder;
    }
  }
}

function parseName(folder: string, name: string): TimerName {
  const [due = 0, arrival = 0, index = 0] = name.split('-').map(Number);
  return { path: `${folder}/${name}`, due, arrival, index };
}
