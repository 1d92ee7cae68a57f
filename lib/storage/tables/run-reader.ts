import { BucketlineError } from '../../core/errors.ts';
import { type Cache, type Cached, detached } from '../cache.ts';
import {
  type BlockPointer,
  decodeBlock,
  FILTER_PAGE_BYTES,
  filterPageOf,
  isWhole,
  type KeyHash,
  levelOf,
  mayHold,
  pointerOf,
  type Row,
  type Run,
  type RunBlock,
  SMALL_RUN_BYTES,
} from './run.ts';

const WINDOW_BYTES = 64 * 1024;
/** Two wanted parts with less than this between them are fetched together, since a request costs more than its bytes. */
const GAP_BYTES = 32 * 1024;
/** Roughly what a decoded row holds beside its bytes. */
const ROW_BYTES = 200;

type Extent = Pick<BlockPointer, 'start' | 'end'>;
/** Gives some of a run's bytes, or nothing if its object is missing. */
type RunSource = (start: number, end: number) => Promise<Buffer | undefined>;

export interface ScanOptions {
  /** The scan begins at the key `from`, and passes over the run's first `skip` rows. */
  from?: string;
  skip?: number;
  /** The scan ends before this key. */
  to?: string;
  /** It fetches this much at once, but nothing beyond `aheadTo` before that is asked for. */
  windowBytes?: number;
  aheadTo?: string;
  /** The rows will not be wanted again, and should not push others out of the cache. */
  once?: boolean;
  /** Its reader alone wants the rows from this key on, and has no use for a block of them that the scan has left behind. */
  ownFrom?: string;
  /** Gives what stands in for rows that cannot be read. Their keys are no higher than `lastKey`, where that is known. */
  onLost?(first: number, end: number, lastKey: string | undefined): Iterable<Row[]>;
}

/** A run's object is missing or damaged. That is no fault if the run has been merged into another meanwhile. */
export class UnreadableRun extends BucketlineError {
  readonly run: string;

  constructor(run: string, key: string) {
    super('CORRUPT_PAYLOAD', `The S3 object ${key} is missing or damaged. Restore it from a backup.`);
    this.run = run;
  }
}

/** A block that is decoded at each use. Small rows take several times their bytes, and the heap grows by a multiple of that. */
class LeafBlock implements RunBlock, Cached {
  readonly level = 0;
  readonly size: number;
  readonly #bytes: Buffer;

  constructor(bytes: Buffer) {
    this.#bytes = bytes;
    this.size = bytes.length + 2 * ROW_BYTES;
  }

  get rows(): Row[] {
    return decodeBlock(this.#bytes).rows;
  }
}

/** Reads one run by range. */
export class RunReader {
  readonly #run: Run;
  readonly #key: string;
  readonly #cache: Cache;
  readonly #source: RunSource;
  #whole: Promise<Buffer | undefined> | undefined;

  constructor(run: Run, key: string, cache: Cache, source: RunSource) {
    this.#run = run;
    this.#key = key;
    this.#cache = cache;
    this.#source = source;
  }

  /** Yields the rows in order, a block at a time. */
  async *scan(options: ScanOptions): AsyncIterable<Row[]> {
    const { root: start, rootEnd: end, rows } = this.#run;
    const [root] = await this.#blocks([{ start, end }], options.once);
    yield* this.#scanBlock(root, 0, rows, undefined, options);
  }

  /** Gives the row of each key, where the run has one. The keys must be in order. */
  async get(keys: string[], hashes: KeyHash[]): Promise<Map<string, Row>> {
    const { root: start, rootEnd: end } = this.#run;
    const found = new Map<string, Row>();
    const candidates = await this.#filtered(keys, hashes);
    // Each round goes one level down the tree, with the keys that each block may hold.
    let wanted = candidates.length > 0 ? [{ start, end, keys: candidates }] : [];
    while (wanted.length > 0) {
      const blocks = await this.#blocks(wanted);
      const below: typeof wanted = [];
      wanted.forEach(({ keys }, index) => {
        const { level, rows } = blocks[index] ?? this.#unreadable();
        let place = 0;
        for (const key of keys) {
          if ((rows[place]?.key ?? key) < key) place = firstAtOrAfter(rows, key, place);
          const row = rows[place];
          if (!row) break;
          if (level === 0 && row.key === key) found.set(key, row);
          if (level === 0) continue;
          const pointer = pointerOf(row);
          if (below.at(-1)?.start !== pointer.start) below.push({ ...pointer, keys: [] });
          below.at(-1)?.keys.push(key);
        }
      });
      wanted = below;
    }
    return found;
  }

  /** `first` and `end` number the rows below the block. */
  async *#scanBlock(
    block: RunBlock | undefined,
    first: number,
    end: number,
    lastKey: string | undefined,
    options: ScanOptions,
  ): AsyncIterable<Row[]> {
    const { from = '', skip = 0, to, aheadTo = to, ownFrom, windowBytes = WINDOW_BYTES } = options;
    if (!block) return yield* options.onLost?.(Math.max(first, skip), end, lastKey) ?? this.#unreadable();
    const { level, rows } = block;
    const stop = to === undefined ? rows.length : firstAtOrAfter(rows, to);
    let index = firstAtOrAfter(rows, from);
    if (level === 0) {
      index = Math.max(index, skip - first);
      if (index < stop) yield rows.slice(index, stop);
      return;
    }

    const pointerAt = (place: number): BlockPointer => pointerOf(rows[place] as Row);
    const last = Math.min(stop, rows.length - 1);
    while (index <= last && pointerAt(index).rowsEnd <= skip) index++;
    while (index <= last) {
      // Only a block that has to be fetched brings others with it, or a scan that is resumed would fetch them one by one.
      const window = [pointerAt(index)];
      const { start } = pointerAt(index);
      const readsAhead = level === 1 && !this.#cache.has(this.#cacheKey(start));
      for (let next = index + 1; readsAhead && next <= last && pointerAt(next).end - start <= windowBytes; next++) {
        if (aheadTo !== undefined && (rows[next - 1] as Row).key >= aheadTo) break;
        window.push(pointerAt(next));
      }
      for (const child of await this.#blocks(window, options.once)) {
        const childFirst = index === 0 ? first : pointerAt(index - 1).rowsEnd;
        yield* this.#scanBlock(child, childFirst, pointerAt(index).rowsEnd, rows[index]?.key, options);
        const isOwn = level === 1 && ownFrom !== undefined && index < stop && (rows[index - 1]?.key ?? '') >= ownFrom;
        if (isOwn) this.#cache.delete(this.#cacheKey(pointerAt(index).start));
        index++;
      }
    }
  }

  /** The keys that the filter does not rule out. One key takes one request, whatever the size of the run. */
  async #filtered(keys: string[], hashes: KeyHash[]): Promise<string[]> {
    const { rootEnd, bytes } = this.#run;
    if (bytes === rootEnd) return keys;
    const starts = hashes.map((hash) => rootEnd + filterPageOf(hash, bytes - rootEnd));
    const extents = [...new Set(starts)]
      .sort((a, b) => a - b)
      .map((start) => ({ start, end: start + FILTER_PAGE_BYTES }));
    const pages = await this.#parts(extents, (page) => ({ page, size: page.length }));
    const byStart = new Map(extents.map(({ start }, index) => [start, pages[index]?.page ?? this.#unreadable()]));
    return keys.filter((_, index) => mayHold(byStart.get(starts[index] as number) as Buffer, hashes[index] as KeyHash));
  }

  #blocks(extents: Extent[], once = false): Promise<(RunBlock | undefined)[]> {
    const decode = (bytes: Buffer): RunBlock & Cached => {
      if (levelOf(bytes) === 0) return new LeafBlock(bytes);
      const { level, rows } = decodeBlock(bytes);
      return { level, rows, size: bytes.length + rows.length * ROW_BYTES };
    };
    return this.#parts(extents, decode, once);
  }

  /** Gives each of some blocks or pages, which are in order, or nothing for one that cannot be read. */
  async #parts<T extends Cached>(
    extents: Extent[],
    decode: (bytes: Buffer) => T,
    once = false,
  ): Promise<(T | undefined)[]> {
    const parts = extents.map(({ start }) => this.#cache.get(this.#cacheKey(start)) as T | undefined);
    const requests: (Extent & { places: number[] })[] = [];
    extents.forEach(({ start, end }, place) => {
      if (parts[place]) return;
      const request = requests.at(-1);
      if (!request || start - request.end > GAP_BYTES) requests.push({ start, end, places: [place] });
      else Object.assign(request, { end }).places.push(place);
    });

    const fetch = async (request: Extent & { places: number[] }): Promise<void> => {
      const fetched = await this.#fetch(request);
      for (const place of request.places) {
        const { start, end } = extents[place] as Extent;
        const bytes = fetched?.subarray(start - request.start, end - request.start);
        if (!bytes || !isWhole(this.#run.id, start, bytes)) continue;
        const part = decode(once ? bytes : detached(bytes));
        parts[place] = part;
        if (!once) this.#cache.set(this.#cacheKey(start), part);
      }
    };
    await Promise.all(requests.map(fetch));
    return parts;
  }

  async #fetch({ start, end }: Extent): Promise<Buffer | undefined> {
    if (this.#run.bytes > SMALL_RUN_BYTES) return this.#source(start, end);
    this.#whole ??= this.#source(0, this.#run.bytes);
    return (await this.#whole)?.subarray(start, end);
  }

  #cacheKey(start: number): string {
    return `${this.#run.id}@${start}`;
  }

  #unreadable(): never {
    throw new UnreadableRun(this.#run.id, this.#key);
  }
}

/** Frees the cached parts of runs that will not be read again. */
export function forgetRuns(cache: Cache, runs: Run[]): void {
  const ids = new Set(runs.map(({ id }) => id));
  for (const key of ids.size > 0 ? [...cache.keys()] : [])
    if (ids.has(key.slice(0, key.indexOf('@')))) cache.delete(key);
}

export function firstAtOrAfter(rows: Row[], key: string, low = 0): number {
  for (let high = rows.length; low < high; ) {
    const middle = (low + high) >>> 1;
    if ((rows[middle] as Row).key < key) low = middle + 1;
    else high = middle;
  }
  return low;
}
