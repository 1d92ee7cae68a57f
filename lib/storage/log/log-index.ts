import type { Deadline } from '../../core/deadline.ts';
import { BucketlineError } from '../../core/errors.ts';
import { decodeRecord } from '../../core/record.ts';
import { readRecord } from '../../zookeeper/records.ts';
import { bucketStart, entryName } from '../bucket.ts';
import type { Entry } from './entry.ts';
import type { Log } from './log.ts';

const ENTRIES_PER_READ = 256;
/** A search mostly wants few entries, so its reads start at this size and double. */
const ENTRIES_AT_FIRST = 8;
const BUCKETS_ALWAYS_KEPT = 3;
const BYTES_KEPT = 8 * 1024 * 1024;
const SPAN_BYTES = 250;

/** The offsets that one entry covers. Without an entry, they were deleted or their index is lost. */
export interface Span {
  bucket: string;
  start: number;
  end: number;
  entry: Entry | undefined;
}

/** The entries of one bucket that have been read so far, which follow the `skipped` ones. */
interface Page {
  name: string;
  skipped: number;
  firstRead: number;
  start: number;
  end: number;
  spans: Span[];
  bytes: number;
  /** Known once the bucket has been seen sealed. */
  sealedEnd?: number;
}

/** Finds the entry that holds an offset, and remembers the buckets that it was last asked about. */
export class LogIndex {
  readonly #log: Log;
  /** The most recently used first. */
  #pages: Page[] = [];
  #loading: Promise<unknown> = Promise.resolve();

  constructor(log: Log) {
    this.#log = log;
  }

  known(offset: number): Span | undefined {
    const page = this.#pages.find(({ start, end }) => start <= offset && offset < end);
    if (!page) return undefined;
    if (page !== this.#pages[0]) this.#use(page);
    let [low, high] = [0, page.spans.length - 1];
    while (low < high) {
      const middle = (low + high) >>> 1;
      if ((page.spans[middle] as Span).end <= offset) low = middle + 1;
      else high = middle;
    }
    return page.spans[low];
  }

  /** The offset must be one that this connection has seen in a ledger or below a tail. */
  async find(offset: number, deadline: Deadline): Promise<Span> {
    const known = this.known(offset);
    if (known) return known;
    // One load at a time, since callers mostly want the same entries.
    const loaded = this.#loading.then(() => this.#load(offset, deadline));
    this.#loading = loaded.catch(() => {});
    return loaded;
  }

  /** Says at which offset the entry after so many of a bucket's starts, so that those need not be read to find it. */
  startAt(name: string, skipped: number, start: number, sealedEnd: number | undefined): void {
    if (this.#pages.some((page) => page.name === name && page.start <= start && start <= page.end)) return;
    this.#use({ name, skipped, firstRead: ENTRIES_AT_FIRST, start, end: start, spans: [], bytes: 0, sealedEnd });
  }

  /** When the message at an offset joined the log, or a little earlier. It never asks S3. */
  async timeOf(offset: number, deadline: Deadline): Promise<number | undefined> {
    const known = this.known(offset)?.entry;
    if (known) return known.at;
    const name = await this.#bucketOf(offset, deadline);
    if (name === undefined) return undefined;
    const folded = (await this.#log.bucket(name, deadline))?.value.folded;
    if (folded) return folded.times.findLast(([start]) => start <= offset)?.[1] ?? bucketStart(name);
    return (await this.find(offset, deadline)).entry?.at;
  }

  async #load(offset: number, deadline: Deadline): Promise<Span> {
    let stuck: Page | undefined;
    for (;;) {
      const known = this.known(offset);
      if (known) return known;
      const page = await this.#pageFor(offset, deadline);
      if (!page) return { bucket: '', start: offset, end: offset + 1, entry: undefined };
      if (await this.#extend(page, offset, deadline)) continue;
      // The first miss may be a fold that came in between, which the bucket's record shows the second time.
      if (page === stuck) {
        this.#pages = this.#pages.filter((other) => other !== page);
        return { bucket: page.name, start: offset, end: Math.max(page.sealedEnd ?? 0, offset + 1), entry: undefined };
      }
      stuck = page;
    }
  }

  async #pageFor(offset: number, deadline: Deadline): Promise<Page | undefined> {
    const tail = this.#log.lastTail?.bucket;
    const covering = this.#pages
      .toSorted((a, b) => b.start - a.start)
      .find(({ name, start, sealedEnd }) => {
        return start <= offset && (sealedEnd === undefined ? name === tail : offset < sealedEnd);
      });
    if (covering) return covering;
    const name = await this.#bucketOf(offset, deadline);
    const bucket = name === undefined ? undefined : (await this.#log.bucket(name, deadline))?.value;
    if (name === undefined || !bucket) return undefined;
    const { offset: start, sealed } = bucket;
    // A search that comes from the bucket before goes on with reads of the size that it had there.
    const previous = this.#pages.find(({ end }) => end === start);
    const page = this.#pages.find((other) => other.name === name && other.start <= offset) ?? {
      name,
      skipped: 0,
      firstRead: Math.min(ENTRIES_PER_READ, previous ? previous.firstRead + previous.spans.length : Infinity),
      start,
      end: start,
      spans: [],
      bytes: 0,
    };
    page.sealedEnd = sealed && start + sealed.messages;
    if (offset >= (page.sealedEnd ?? Infinity)) return undefined;
    this.#use(page);
    return page;
  }

  async #bucketOf(offset: number, deadline: Deadline): Promise<string | undefined> {
    const { value: head } = await this.#log.head(deadline);
    if (offset >= head.offset) return head.open;
    // Most look-ups are for the oldest unfinished message, which this finds at the same cost for any backlog.
    const { offset: start = Infinity, sealed } = (await this.#log.bucket(head.unfinished, deadline))?.value ?? {};
    if (sealed && start <= offset && offset < start + sealed.messages) return head.unfinished;
    return findBucket(this.#log, offset, deadline);
  }

  /** Reads more of a bucket, and gives whether that taught it anything. */
  async #extend(page: Page, offset: number, deadline: Deadline): Promise<boolean> {
    const log = this.#log;
    const read = async (entries: number): Promise<boolean> => {
      const have = page.skipped + page.spans.length;
      const wanted = page.spans.length + page.firstRead;
      const to = Math.min(entries, have + Math.min(wanted, ENTRIES_PER_READ));
      return to > have && this.#add(page, await readEntries(log, page.name, have + 1, to, deadline));
    };
    if (log.lastTail?.bucket === page.name && (await read(log.lastTail.entries))) return true;

    const [tail, bucket] = [await log.tail(deadline), (await log.bucket(page.name, deadline))?.value];
    if (!bucket) return false;
    const { sealed, folded } = bucket;
    page.sealedEnd = sealed && bucket.offset + sealed.messages;
    if (offset >= (page.sealedEnd ?? Infinity)) return true;
    if (!folded) return read(sealed?.entries ?? tail.entries);
    return this.#add(
      page,
      (await readIndex(log, page.name, folded.index, deadline))?.slice(page.skipped + page.spans.length) ?? [],
    );
  }

  #add(page: Page, entries: Entry[]): boolean {
    for (const entry of entries) {
      page.spans.push({ bucket: page.name, start: page.end, end: page.end + entry.count, entry });
      page.end += entry.count;
      page.bytes +=
        SPAN_BYTES + (entry.inline?.length ?? 0) + 32 * (entry.groups?.length ?? 0) + 64 * (entry.blocks?.length ?? 0);
    }
    this.#use(page);
    return entries.length > 0;
  }

  #use(page: Page): void {
    let bytes = 0;
    this.#pages = [page, ...this.#pages.filter((other) => other !== page)].filter((kept, index) => {
      // Every page counts for something, so that tiny buckets cannot make the list long.
      bytes += Math.max(kept.bytes, BYTES_KEPT / 64);
      return index < BUCKETS_ALWAYS_KEPT || bytes <= BYTES_KEPT;
    });
  }
}

/** Entries `from` to `to` of a bucket, fetched by number and all at once. It stops short at one that is not there. */
export async function readEntries(
  log: Log,
  bucket: string,
  from: number,
  to: number,
  deadline: Deadline,
): Promise<Entry[]> {
  const { zookeeper } = log.queue.stores;
  const numbers = Array.from({ length: to - from + 1 }, (_, index) => from + index);
  const records = await Promise.all(
    numbers.map((number) => readRecord<Entry>(zookeeper, `${log.path}/${bucket}/${entryName(number)}`, deadline)),
  );
  const missing = records.indexOf(undefined);
  return records.slice(0, missing === -1 ? undefined : missing).flatMap((record) => record?.value ?? []);
}

export function indexKey(log: Log, bucket: string, index: string): string {
  return `${log.prefix}${bucket}/index-${index}`;
}

/** The entries of a folded bucket, or nothing if its index is missing or damaged. */
export async function readIndex(
  log: Log,
  bucket: string,
  index: string,
  deadline: Deadline,
): Promise<Entry[] | undefined> {
  const bytes = await log.queue.stores.s3.get(indexKey(log, bucket, index), deadline);
  try {
    return bytes && decodeRecord<Entry[]>(bytes, `The index of bucket ${bucket}`);
  } catch (error) {
    if (error instanceof BucketlineError) return undefined;
    throw error;
  }
}

/** The last bucket that begins at or before `offset`, by binary search of days, hours and parts. */
export async function findBucket(log: Log, offset: number, deadline: Deadline): Promise<string | undefined> {
  const { zookeeper } = log.queue.stores;
  let name = '';
  for (let depth = 0; depth < 3; depth++) {
    const all = (await zookeeper.children(`${log.path}/${name}`.replace(/\/$/, ''), deadline)) ?? [];
    const children = all.filter((child) => child !== 'head');
    let [low, high] = [0, children.length];
    while (low < high) {
      const middle = (low + high) >>> 1;
      // One that has gone since the listing was among the oldest.
      const start = (await log.bucket(name + children[middle], deadline))?.value.offset ?? 0;
      if (start <= offset) low = middle + 1;
      else high = middle;
    }
    if (low === 0) return undefined;
    name += `${children[low - 1]}/`;
  }
  return name.slice(0, -1);
}
