import { crc32 } from 'node:zlib';
import { NO_BYTES } from '../../core/record.ts';
import { newId, padded } from '../layout.ts';

// The bytes of a sorted run: blocks of rows, a tree of index blocks among them, and a Bloom filter at the end. Every
// block and filter page has its own checksum, so that any of them can be read alone.

export interface Row {
  /** ASCII. */
  key: string;
  /** Without one the row is a tombstone, which hides older rows with its key. */
  value: Buffer | undefined;
  /** A whole number by which readers can pass over a run unread, such as a due time. */
  time?: number;
  /** The id of a large body that it owns. A run with such rows must be read before it is dropped. */
  owns?: string;
}

/** What is known of a run without reading it. */
export interface Run {
  id: string;
  rows: number;
  tombstones: number;
  owners: number;
  /** The bounds of its rows' times. */
  earliest: number;
  latest: number;
  /** Where its root block starts and ends. The filter takes the bytes from there to the end. */
  root: number;
  rootEnd: number;
  bytes: number;
}

/** Where a block is, and how many of the run's rows come before its end. */
export interface BlockPointer {
  start: number;
  end: number;
  rowsEnd: number;
}

/** A run of up to this size is read whole, and so needs no filter. */
export const SMALL_RUN_BYTES = 32 * 1024;
export const FILTER_PAGE_BYTES = 4096;

const BLOCK_BYTES = 8 * 1024;
const CHECKSUM_BYTES = 4;
/** A block begins with its checksum and its level. */
const HEAD_BYTES = CHECKSUM_BYTES + 1;
/** About the most that the index and the filter add to a run's rows. */
const INDEX_SHARE = 0.1;
const NUMBER_BYTES = 6;
const [HAS_VALUE, HAS_TIME, OWNS] = [1, 2, 4];
const TIME_DIGITS = 14;
const ARRIVAL = 'x';
/** Twenty bits and ten probes a key let about one absent key in ten thousand through. */
const FILTER_BITS = 8 * (FILTER_PAGE_BYTES - CHECKSUM_BYTES);
const KEYS_PER_PAGE = Math.floor(FILTER_BITS / 20);
const PROBES = 10;

/** A run's id begins with the time when it was begun, which tells the sweeper whether it may still be committed. */
export function newRunId(now: number): string {
  return padded(now, TIME_DIGITS) + newId().slice(0, 16);
}

/** The id of a run of delayed messages as they were enqueued, which is how a recovery tells it from a merged one. */
export function newArrivalId(storedAt: number): string {
  return `${newRunId(storedAt).slice(0, -1)}${ARRIVAL}`;
}

export function isArrivalId(id: string): boolean {
  return id.endsWith(ARRIVAL);
}

export function runTime(id: string): number {
  return Number(id.slice(0, TIME_DIGITS));
}

/** Encodes rows as they come, and keeps none of them. They must come in the order of their keys. */
export class RunWriter {
  readonly #run: Run;
  /** By level, from 1: the index rows that wait for their block to fill. */
  readonly #levels: { rows: Row[]; bytes: number }[] = [];
  readonly #filter: Buffer;
  readonly #room: number;
  /** Holds what has not been taken: whole blocks up to `#blockAt`, and from there to `#at` the one that is open. */
  #bytes = NO_BYTES;
  #blockAt = 0;
  #at = 0;
  #lastKey = '';

  /** The filter is made for `filterKeys` rows, and left out if that is 0. `rowBytes` are expected before each `take`. */
  constructor(id: string, filterKeys: number, rowBytes = 0) {
    this.#run = { id, rows: 0, tombstones: 0, owners: 0, earliest: Infinity, latest: 0, root: 0, rootEnd: 0, bytes: 0 };
    this.#filter = Buffer.alloc(Math.ceil(filterKeys / KEYS_PER_PAGE) * FILTER_PAGE_BYTES);
    this.#room = Math.ceil(rowBytes * (1 + INDEX_SHARE)) + HEAD_BYTES;
  }

  add(row: Row): void {
    const run = this.#run;
    run.rows++;
    if (!row.value) run.tombstones++;
    if (row.owns) run.owners++;
    if (row.time !== undefined)
      [run.earliest, run.latest] = [Math.min(run.earliest, row.time), Math.max(run.latest, row.time)];
    if (this.#filter.length > 0) addToFilter(this.#filter, hashOf(row.key));
    if (this.#at === this.#blockAt) this.#open(0);
    this.#write(row);
    if (this.#at - this.#blockAt >= HEAD_BYTES + BLOCK_BYTES) this.#close(0);
  }

  /** The blocks that have been made since the last call. */
  take(): Buffer {
    const whole = this.#bytes.subarray(0, this.#blockAt);
    this.#bytes = this.#bytes.subarray(this.#blockAt);
    this.#at -= this.#blockAt;
    this.#blockAt = 0;
    return whole;
  }

  /** `take` must follow, for the last bytes. */
  end(): Run {
    const run = this.#run;
    const isOpen = this.#at > this.#blockAt;
    if (isOpen && this.#levels.length > 0) this.#close(0);
    for (let level = 1; level < this.#levels.length - 1; level++) this.#flush(level);
    if (this.#at === this.#blockAt) this.#writeIndex(Math.max(0, this.#levels.length - 1));
    run.root = run.bytes;
    this.#seal();
    run.rootEnd = run.bytes;
    for (let at = 0; run.rootEnd > SMALL_RUN_BYTES && at < this.#filter.length; at += FILTER_PAGE_BYTES) {
      const to = this.#reserve(FILTER_PAGE_BYTES);
      this.#filter.copy(this.#bytes, to, at, at + FILTER_PAGE_BYTES);
      this.#seal();
    }
    return { ...run, earliest: Math.min(run.earliest, run.latest) };
  }

  #open(level: number): void {
    const at = this.#reserve(HEAD_BYTES);
    this.#bytes[at + CHECKSUM_BYTES] = level;
  }

  #write(row: Row): void {
    const at = this.#reserve(sizeOf(row));
    writeRow(row, this.#bytes, at);
    this.#lastKey = row.key;
  }

  #writeIndex(level: number): void {
    this.#open(level);
    for (const row of this.#levels[level]?.rows ?? []) this.#write(row);
  }

  #flush(level: number): void {
    if (!this.#levels[level]?.rows.length) return;
    this.#writeIndex(level);
    this.#levels[level] = { rows: [], bytes: 0 };
    this.#close(level);
  }

  /** Ends the open block, and has the level above point at it. */
  #close(level: number): void {
    const pointer = Buffer.allocUnsafe(3 * NUMBER_BYTES);
    pointer.writeUIntBE(this.#run.bytes, 0, NUMBER_BYTES);
    this.#seal();
    pointer.writeUIntBE(this.#run.bytes, NUMBER_BYTES, NUMBER_BYTES);
    pointer.writeUIntBE(this.#run.rows, 2 * NUMBER_BYTES, NUMBER_BYTES);
    const row = { key: this.#lastKey, value: pointer };
    const above = this.#levels[level + 1] ?? { rows: [], bytes: 0 };
    this.#levels[level + 1] = above;
    above.rows.push(row);
    above.bytes += sizeOf(row);
    if (above.bytes >= BLOCK_BYTES) this.#flush(level + 1);
  }

  #seal(): void {
    const bytes = this.#bytes.subarray(this.#blockAt, this.#at);
    bytes.writeUInt32BE(checksumOf(this.#run.id, this.#run.bytes, bytes));
    this.#run.bytes += bytes.length;
    this.#blockAt = this.#at;
  }

  /** Gives the place of so many more bytes. It may replace `#bytes`. */
  #reserve(count: number): number {
    const at = this.#at;
    this.#at += count;
    if (this.#at <= this.#bytes.length) return at;
    const larger = Buffer.allocUnsafe(this.#at + Math.max(this.#room, at));
    this.#bytes.copy(larger, 0, 0, at);
    this.#bytes = larger;
    return at;
  }
}

/** The checksum covers the run's id and the block's place, so that a whole block from elsewhere does not pass. */
function checksumOf(id: string, start: number, bytes: Buffer): number {
  return crc32(bytes.subarray(CHECKSUM_BYTES), crc32(`${id}/${start}`));
}

/** Whether some bytes are the block or filter page that was written at `start`. */
export function isWhole(id: string, start: number, bytes: Buffer): boolean {
  return bytes.length > CHECKSUM_BYTES && bytes.readUInt32BE(0) === checksumOf(id, start, bytes);
}

export function sizeOf({ key, value, time, owns }: Row): number {
  return (
    2 +
    key.length +
    (owns ? 1 + owns.length : 0) +
    (time === undefined ? 0 : NUMBER_BYTES) +
    (value ? 4 + value.length : 0)
  );
}

function writeRow({ key, value, time, owns }: Row, bytes: Buffer, start: number): void {
  bytes[start] = (value ? HAS_VALUE : 0) | (time === undefined ? 0 : HAS_TIME) | (owns ? OWNS : 0);
  let at = bytes.writeUInt8(key.length, start + 1);
  at += bytes.write(key, at, 'latin1');
  if (time !== undefined) at = bytes.writeUIntBE(time, at, NUMBER_BYTES);
  if (owns) at += 1 + bytes.write(owns, bytes.writeUInt8(owns.length, at), 'latin1');
  if (value) bytes.set(value, bytes.writeUInt32BE(value.length, at));
}

/**
 * A block that has passed `isWhole`. Level 0 holds the run's rows. A row of a higher level points at a block of the level
 * below, under that block's last key. Rows are decoded one at a time, since each takes several times its bytes.
 */
export class RunBlock {
  readonly level: number;
  readonly #bytes: Buffer;
  readonly #starts: number[] = [];

  constructor(bytes: Buffer) {
    this.level = bytes.readUInt8(CHECKSUM_BYTES);
    this.#bytes = bytes;
    for (let at = HEAD_BYTES; at < bytes.length; at = endOfRow(bytes, at)) this.#starts.push(at);
  }

  get length(): number {
    return this.#starts.length;
  }

  readonly keyAt = (index: number): string => {
    const at = (this.#starts[index] as number) + 2;
    return this.#bytes.toString('latin1', at, at + this.#bytes.readUInt8(at - 1));
  };

  /** The first place from `low` on whose key is no lower than `key`, or else its length. */
  seek(key: string, low = 0): number {
    for (let high = this.length; low < high; ) {
      const middle = (low + high) >>> 1;
      if (this.keyAt(middle) < key) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  rowAt(index: number): Row {
    const bytes = this.#bytes;
    const start = this.#starts[index] as number;
    const [flags, key] = [bytes.readUInt8(start), this.keyAt(index)];
    let at = start + 2 + key.length;
    const time = flags & HAS_TIME ? bytes.readUIntBE(at, NUMBER_BYTES) : undefined;
    if (time !== undefined) at += NUMBER_BYTES;
    const owns = flags & OWNS ? bytes.toString('latin1', at + 1, at + 1 + bytes.readUInt8(at)) : undefined;
    if (owns) at += 1 + owns.length;
    const end = this.#starts[index + 1] ?? bytes.length;
    const value = flags & HAS_VALUE ? (at + 4 < end ? bytes.subarray(at + 4, end) : NO_BYTES) : undefined;
    return { key, value, time, owns };
  }

  rows(from = 0, to = this.length): Row[] {
    const rows: Row[] = [];
    for (let index = from; index < to; index++) rows.push(this.rowAt(index));
    return rows;
  }

  pointerAt(index: number): BlockPointer {
    const at = (this.#starts[index + 1] ?? this.#bytes.length) - 3 * NUMBER_BYTES;
    const number = (place: number): number => this.#bytes.readUIntBE(at + place * NUMBER_BYTES, NUMBER_BYTES);
    return { start: number(0), end: number(1), rowsEnd: number(2) };
  }
}

/** For a row that is cut short, it gives a place beyond the bytes. */
function endOfRow(bytes: Buffer, start: number): number {
  const flags = bytes[start] ?? 0;
  let at = start + 2 + (bytes[start + 1] ?? 0) + (flags & HAS_TIME ? NUMBER_BYTES : 0);
  if (flags & OWNS) at += 1 + (bytes[at] ?? 0);
  if (flags & HAS_VALUE) at += 4 + (at + 4 <= bytes.length ? bytes.readUInt32BE(at) : 0);
  return at;
}

/** The rows of a run that has no filter, from its bytes alone. A block ends after the row at which its checksum holds. */
export function decodeRun(id: string, bytes: Buffer): Row[] | undefined {
  const blocks: RunBlock[] = [];
  let start = 0;
  for (let at = HEAD_BYTES, from = CHECKSUM_BYTES, checksum = crc32(`${id}/0`); at + 2 <= bytes.length; ) {
    at = endOfRow(bytes, at);
    [checksum, from] = [crc32(bytes.subarray(from, at), checksum), at];
    if (checksum !== bytes.readUInt32BE(start)) continue;
    blocks.push(new RunBlock(bytes.subarray(start, at)));
    [start, from, checksum] = [at, at + CHECKSUM_BYTES, crc32(`${id}/${at}`)];
    at = from + 1;
  }
  return start === bytes.length ? blocks.flatMap((block) => (block.level === 0 ? block.rows() : [])) : undefined;
}

/** The first number picks a key's filter page, and the second its bits in that page. */
export type KeyHash = [page: number, bits: number];

export function hashOf(key: string): KeyHash {
  let [a, b] = [0x811c9dc5, 0x9747b28c];
  for (let index = 0; index < key.length; index++) {
    const code = key.charCodeAt(index);
    a = Math.imul(a ^ code, 0x01000193);
    b = Math.imul(b ^ code, 0x5bd1e995);
    b ^= b >>> 15;
  }
  return [scramble(a), scramble(b)];
}

/** The last step of MurmurHash3, after which each bit depends on all the others. */
function scramble(value: number): number {
  const once = Math.imul(value ^ (value >>> 16), 0x85ebca6b);
  const twice = Math.imul(once ^ (once >>> 13), 0xc2b2ae35);
  return (twice ^ (twice >>> 16)) >>> 0;
}

/** Where a key's page starts, in a filter of so many bytes. */
export function filterPageOf([page]: KeyHash, filterBytes: number): number {
  return (page % (filterBytes / FILTER_PAGE_BYTES)) * FILTER_PAGE_BYTES;
}

function bitOf([, bits]: KeyHash, probe: number): number {
  return 8 * CHECKSUM_BYTES + (scramble(bits + Math.imul(probe, 0x9e3779b9)) % FILTER_BITS);
}

function addToFilter(filter: Buffer, hash: KeyHash): void {
  const page = filterPageOf(hash, filter.length);
  for (let probe = 0; probe < PROBES; probe++) {
    const bit = bitOf(hash, probe);
    filter[page + (bit >>> 3)] = (filter[page + (bit >>> 3)] as number) | (1 << (bit & 7));
  }
}

export function mayHold(page: Buffer, hash: KeyHash): boolean {
  for (let probe = 0; probe < PROBES; probe++) {
    const bit = bitOf(hash, probe);
    if (((page[bit >>> 3] as number) & (1 << (bit & 7))) === 0) return false;
  }
  return true;
}

export function byKey(a: Row, b: Row): number {
  return a.key < b.key ? -1 : a.key > b.key ? 1 : 0;
}
