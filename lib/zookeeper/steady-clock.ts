import { decodeRecord, encodeRecord } from '../core/record.ts';
import { ageOf, type LocalTime, localTime, ServerClock } from './clock.ts';
import type { Clock, Commit, Op, Stat, Znode } from './types.ts';

/** Writing this znode shows the server's time. */
const CLOCK = '/clock';
/** This znode holds the time of the latest writes, so that a process that starts after a step back can tell. */
const LATEST = '/clock/latest';
export const CORRECTIONS = '/clock/corrections';

/** A smaller difference is taken for drift, and is not corrected. */
const STEP_MS = 1_000;
/** A process adds the time to its transactions at most this often. */
const STAMP_EVERY_MS = 100;
const CORRECTIONS_KEPT = 100;

/** A transaction, and its time on the steady clock. */
interface Point {
  zxid: number;
  time: number;
}

/** The server's clock was set between two transactions. From the second on, `offsetMs` is added to its times. */
interface Correction {
  before: Point;
  after: Point;
  offsetMs: number;
}

/** ZooKeeper with the server's own times. Each commit must be shown to `learn`. */
interface ClockStore {
  get(path: string): Promise<Znode | undefined>;
  commit(ops: Op[]): Promise<Commit>;
  ensure(path: string): Promise<void>;
}

/**
 * ZooKeeper's time, plus an offset that keeps it from running backwards. Whoever sees the server's clock step back
 * raises the offset by compare-and-set, and a later step forward uses the offset up. The new offset is worked out from
 * what the time should be, and is never added to the old one, so no step is corrected twice.
 */
export class SteadyClock implements Clock {
  readonly #store: ClockStore;
  readonly #bounds = new ServerClock();
  /** It is `doubted` from the first sign of a step until `sync` has dealt with it. */
  state: 'unread' | 'known' | 'doubted' = 'unread';
  #corrections: Correction[] = [];
  #version: number | undefined;
  /** The latest commit, with the server's own time. */
  #sample = { mtime: 0, zxid: 0, sent: localTime() };
  /** The latest commit whose time was believed, and the version of the corrections then. */
  #believed: Point & { version?: number } = { zxid: 0, time: 0 };
  #stampAt = Infinity;

  constructor(store: ClockStore) {
    this.#store = store;
  }

  earliest(): number {
    return this.#bounds.earliest();
  }

  latest(): number {
    return this.#bounds.latest();
  }

  timeOf(date: Date): number {
    return date.getTime() + this.#aheadMs();
  }

  dateOf(time: number): Date {
    return new Date(time - this.#aheadMs());
  }

  /** How far this clock is ahead of the true time: the offset from when the server agreed best with this machine. */
  #aheadMs(): number {
    if (this.#corrections.length === 0) return 0;
    const error = (offsetMs: number): number => Math.abs(this.earliest() - offsetMs - Date.now());
    return this.#corrections.reduce((best, { offsetMs }) => (error(offsetMs) < error(best) ? offsetMs : best), 0);
  }

  trusted(): boolean {
    return this.state === 'known' && this.#bounds.trusted();
  }

  /** Takes the time from the result of a commit that was sent at `sent`, unless it shows a step. */
  learn({ mtime, mzxid }: Stat, sent: LocalTime): void {
    this.#sample = { mtime, zxid: mzxid, sent };
    if (this.state !== 'unread' && this.#stepped(this.earliest())) this.state = 'doubted';
    else this.#believeSample();
  }

  /** Says whether `sync` has to run before a stat can be corrected, as when its znode was written after a step. */
  doubts({ mtime, mzxid }: Stat): boolean {
    if (this.state === 'known' && mzxid > this.#believed.zxid) {
      const time = mtime + this.#offsetMs();
      if (time < this.#believed.time - STEP_MS || this.#isStepForward(time)) this.state = 'doubted';
    }
    return this.state === 'doubted';
  }

  /** Puts the times of a stat on this clock. */
  correct(stat: Stat): void {
    stat.ctime = correctedTime(this.#corrections, stat.ctime, Number(stat.czxid));
    stat.mtime = correctedTime(this.#corrections, stat.mtime, stat.mzxid);
  }

  /** The op that records the time, if a transaction is due to carry it. */
  stamp(): Op | undefined {
    if (performance.now() < this.#stampAt) return undefined;
    this.#stampAt = performance.now() + STAMP_EVERY_MS;
    return { op: 'set', path: LATEST, data: encodeRecord(this.earliest()) };
  }

  /** A stamp was refused, so no more are sent until `sync` has made their znode again. */
  stopStamps(): void {
    this.#stampAt = Infinity;
  }

  loadCorrections(node: Znode | undefined): void {
    this.#corrections = node ? decodeRecord(node.data, `The znode ${CORRECTIONS}`) : [];
    this.#version = node?.stat.version;
  }

  /** Reads the time, and records a correction if one is needed. It gives false if it has to be called again. */
  async sync(): Promise<boolean> {
    const store = this.#store;
    // The reads follow the write on one connection, so they are fresh.
    const [write, latest, corrections] = await Promise.all([
      store.commit([{ op: 'set', path: CLOCK }]),
      store.get(LATEST),
      store.get(CORRECTIONS),
    ]);
    if (!latest) await store.ensure(LATEST);
    if (write.outcome !== 'committed') return false;
    this.loadCorrections(corrections);

    const stamped = latest?.data.length ? decodeRecord<number>(latest.data, `The znode ${LATEST}`) : -Infinity;
    // The stamp is all that a process has to go by if it did not live through the step.
    const behind = latest && stamped > this.earliest() + STEP_MS;
    const time = behind ? stamped + STAMP_EVERY_MS : this.earliest();
    if (!this.#stepped(time)) {
      this.#believeSample();
      this.state = 'known';
      this.#stampAt = 0;
      return true;
    }
    const before = behind ? { zxid: latest.stat.mzxid, time: stamped } : { ...this.#believed, version: undefined };
    const offsetMs = Math.max(0, Math.round(time - this.#serverTime()));
    const correction = { before, after: { zxid: this.#sample.zxid, time }, offsetMs };
    const data = encodeRecord([...this.#corrections, correction].slice(-CORRECTIONS_KEPT));
    await store.commit([{ op: corrections ? 'set' : 'create', path: CORRECTIONS, data, version: this.#version }]);
    return false;
  }

  #offsetMs(): number {
    return this.#corrections.at(-1)?.offsetMs ?? 0;
  }

  /** The most that the server's own clock can show, going by the latest commit. */
  #serverTime(): number {
    return this.#sample.mtime + 1 + ageOf(this.#sample.sent);
  }

  /** Whether the latest commit calls for another offset, given that the time is at least `time`. */
  #stepped(time: number): boolean {
    const offsetMs = this.#offsetMs();
    return this.#serverTime() + offsetMs < time - STEP_MS || this.#isStepForward(this.#sample.mtime + offsetMs);
  }

  /** A time far ahead is the server's doing unless the offset has just changed or this process has been frozen. */
  #isStepForward(time: number): boolean {
    const mayUseUp = this.#offsetMs() > 0 && this.#version === this.#believed.version;
    return mayUseUp && time > this.latest() + STEP_MS && this.#bounds.localClocksAgree();
  }

  #believeSample(): void {
    const { mtime, zxid, sent } = this.#sample;
    this.#believed = { zxid, time: mtime + this.#offsetMs(), version: this.#version };
    this.#bounds.learn(this.#believed.time, sent.monotonic);
  }
}

/** The time on the steady clock of a transaction to which the server gave `serverTime`. */
function correctedTime(corrections: Correction[], serverTime: number, zxid: number): number {
  let time = serverTime;
  for (const { before, after, offsetMs } of corrections) {
    if (zxid >= after.zxid) time = serverTime + offsetMs;
    // Between the two points, a time that does not fit was given after the step, and just before it was noticed.
    else if (zxid > before.zxid && (time < before.time - STEP_MS || time > after.time + STEP_MS)) time = after.time;
  }
  return time;
}
