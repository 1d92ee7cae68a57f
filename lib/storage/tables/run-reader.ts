import { BucketlineError } from '../../core/errors.ts';
import { type Cache, type Cached, detached } from '../cache.ts';
import {
  type BlockPointer,
  FILTER_PAGE_BYTES,
  filterPageOf,
  isWhole,
  type KeyHash,
  mayHold,
  type Row,
  type Run,
  RunBlock,
  SMALL_RUN_BYTES,
} from './run.ts';

const WINDOW_BYTES = 64 * 1024;
/** Two wanted parts with less than this between them are fetched together, since a request costs more than its bytes. */
const GAP_BYTES = 32 * 1024;
/** Roughly what a cached part holds beside its bytes. */
const PART_BYTES = 400;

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

/** A block or a filter page. */
interface CachedPart extends Cached {
  bytes: Buffer;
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
    const [root] = await this.#parts([{ start, end }], options.once);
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
      const blocks = await this.#parts(wanted);
      const below: typeof wanted = [];
      wanted.forEach(({ keys }, index) => {
        const block = new RunBlock(blocks[index] ?? this.#unreadable());
        let place = 0;
        for (const key of keys) {
          if (place < block.length && block.keyAt(place) < key) place = block.seek(key, place + 1);
          if (place === block.length) break;
          if (block.level === 0 && block.keyAt(place) === key) found.set(key, block.rowAt(place));
          if (block.level === 0) continue;
          const pointer = block.pointerAt(place);
          if (below.at(-1)?.start !== pointer.start) below.push({ keys: [], ...pointer });
          below.at(-1)?.keys.push(key);
        }
      });
      wanted = below;
    }
    return found;
  }

  /** `first` and `end` number the rows below the block. */
  async *#scanBlock(
    bytes: Buffer | undefined,
    first: number,
    end: number,
    lastKey: string | undefined,
    options: ScanOptions,
  ): AsyncIterable<Row[]> {
    const { from = '', skip = 0, to, aheadTo = to, ownFrom, windowBytes = WINDOW_BYTES } = options;
    if (!bytes) return yield* options.onLost?.(Math.max(first, skip), end, lastKey) ?? this.#unreadable();
    const block = new RunBlock(bytes);
    const { level, length, keyAt } = block;
    const stop = to === undefined ? length : block.seek(to);
    let index = block.seek(from);
    if (level === 0) {
      index = Math.max(index, skip - first);
      if (index < stop) yield block.rows(index, stop);
      return;
    }

    const last = Math.min(stop, length - 1);
    while (index <= last && block.pointerAt(index).rowsEnd <= skip) index++;
    while (index <= last) {
      // Only a block that has to be fetched brings others with it, or a scan that is resumed would fetch them one by one.
      const window = [block.pointerAt(index)];
      const { start } = block.pointerAt(index);
      const readsAhead = level === 1 && !this.#cache.has(this.#cacheKey(start));
      for (let next = index + 1; readsAhead && next <= last; next++) {
        const pointer = block.pointerAt(next);
        if (pointer.end - start > windowBytes || (aheadTo !== undefined && keyAt(next - 1) >= aheadTo)) break;
        window.push(pointer);
      }
      for (const child of await this.#parts(window, options.once)) {
        const childFirst = index === 0 ? first : block.pointerAt(index - 1).rowsEnd;
        yield* this.#scanBlock(child, childFirst, block.pointerAt(index).rowsEnd, keyAt(index), options);
        const isOwn = level === 1 && ownFrom !== undefined && 0 < index && index < stop && keyAt(index - 1) >= ownFrom;
        if (isOwn) this.#cache.delete(this.#cacheKey(block.pointerAt(index).start));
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
    const pages = await this.#parts(extents);
    const byStart = new Map(extents.map(({ start }, index) => [start, pages[index] ?? this.#unreadable()]));
    return keys.filter((_, index) => mayHold(byStart.get(starts[index] as number) as Buffer, hashes[index] as KeyHash));
  }

  /** Gives each of some blocks or pages, which are in order, or nothing for one that cannot be read. */
  async #parts(extents: Extent[], once = false): Promise<(Buffer | undefined)[]> {
    const parts = extents.map(({ start }) => (this.#cache.get(this.#cacheKey(start)) as CachedPart | undefined)?.bytes);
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
        const part: CachedPart = { bytes: once ? bytes : detached(bytes), size: bytes.length + PART_BYTES };
        parts[place] = part.bytes;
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
