import type { Wait } from '../../wait.ts';
import { bucketStart } from './bucket.ts';
import { type CachedSegment, SegmentCache } from './cache.ts';
import { fetchSegment } from './entry.ts';
import type { Log } from './log.ts';
import { lostMessage, messageId, type StoredMessage } from './segment.ts';
import { type Span, Spans } from './spans.ts';

const PREFETCH_BYTES = 8 * 1024 * 1024;
const PREFETCH_SEGMENTS = 64;

/** Reads a log's messages by offset. */
export class LogReader {
  readonly spans: Spans;
  readonly #log: Log;
  readonly #cache: SegmentCache;
  readonly #loading = new Map<string, Promise<CachedSegment>>();
  /** The last offsets found to have no entry. */
  #gap: Span | undefined;
  #prefetchedFrom: Span | undefined;

  constructor(log: Log) {
    this.#log = log;
    this.spans = new Spans(log);
    this.#cache = new SegmentCache(log.queue.context);
  }

  /** The key of the group at an offset: `null` if that can no longer be learnt, `undefined` until `loadGroup`. */
  groupAt(offset: number): string | null | undefined {
    const span = this.spans.known(offset);
    if (!span?.entry) return this.#gap && this.#gap.start <= offset && offset < this.#gap.end ? null : undefined;
    const { groups, segment } = span.entry;
    if (groups) return groups[groups.length === 1 ? 0 : offset - span.start];
    return this.#cache.get(segment)?.groups[offset - span.start];
  }

  async loadGroup(offset: number, wait: Wait): Promise<string | null | undefined> {
    const span = await this.spans.find(offset, wait);
    if (!span.entry) this.#gap = span;
    else if (!span.entry.groups) await this.#load(span, wait);
    return this.groupAt(offset);
  }

  /** The messages at some offsets, if they are all in memory. */
  cached(offsets: number[]): StoredMessage[] | undefined {
    const messages = offsets.map((offset) => {
      const span = this.spans.known(offset);
      return span?.entry && this.#cache.get(span.entry.segment)?.messages[offset - span.start];
    });
    return messages.includes(undefined) ? undefined : (messages as StoredMessage[]);
  }

  /** The messages at some offsets. One that cannot be read has a stand-in. */
  async read(offsets: number[], wait: Wait): Promise<StoredMessage[]> {
    const cached = this.cached(offsets);
    if (cached) return cached;
    const wanted: { span: Span; offset: number }[] = [];
    let span: Span | undefined;
    for (const offset of offsets) {
      if (!span || offset < span.start || offset >= span.end) span = await this.spans.find(offset, wait);
      wanted.push({ span, offset });
    }
    const spans = [...new Set(wanted.map(({ span }) => span))];
    const loaded = new Map(await Promise.all(spans.map(async (span) => [span, await this.#load(span, wait)] as const)));
    return wanted.map(
      ({ span, offset }) => loaded.get(span)?.messages[offset - span.start] ?? this.#lost(span, offset),
    );
  }

  async readOne(offset: number, wait: Wait): Promise<StoredMessage> {
    return (await this.read([offset], wait))[0] as StoredMessage;
  }

  /** Makes the next read of a damaged message ask S3 again, where the object may have been restored. */
  forget(offset: number): void {
    const entry = this.spans.known(offset)?.entry;
    if (entry) this.#cache.delete(entry.segment);
  }

  /** Frees the segments that end before an offset. */
  freeBefore(offset: number): void {
    this.#cache.freeBefore(offset);
  }

  /** Starts fetching the segments from an offset on. A failure is left for whoever needs the segment to meet again. */
  prefetch(offset: number, end: number): void {
    const first = this.spans.known(offset);
    if (first && first === this.#prefetchedFrom) return;
    this.#prefetchedFrom = first;
    const wait = this.#log.queue.wait();
    for (let bytes = 0, count = 0; offset < end && bytes < PREFETCH_BYTES && count < PREFETCH_SEGMENTS; count++) {
      const span = this.spans.known(offset);
      if (!span?.entry) {
        this.spans
          .find(offset, wait)
          .then((found) => this.#load(found, wait))
          .catch(() => {});
        return;
      }
      const { segment, inline } = span.entry;
      if (!inline && !this.#cache.has(segment) && !this.#loading.has(segment)) this.#load(span, wait).catch(() => {});
      bytes += span.entry.bytes;
      offset = span.end;
    }
  }

  /** Callers share a fetch, so it answers to none of their signals and ends at its deadline. */
  async #load({ bucket, entry, end }: Span, { deadline }: Wait): Promise<CachedSegment | undefined> {
    if (!entry) return undefined;
    const { segment } = entry;
    const known = this.#cache.get(segment) ?? this.#loading.get(segment);
    if (known) return known;
    const key = `${this.#log.prefix}${bucket}/${segment}`;
    const fetching = fetchSegment(entry, this.#log.queue.context.payloads, key, { deadline });
    const loading = fetching.then((bytes) => this.#cache.add(entry, end, bytes));
    this.#loading.set(segment, loading);
    return loading.finally(() => this.#loading.delete(segment));
  }

  #lost({ bucket }: Span, offset: number): StoredMessage {
    const { partition, priority, queue } = this.#log;
    const id = messageId(`lost-${partition.index}-${priority}`, offset);
    return lostMessage(id, bucket ? bucketStart(bucket) : queue.record.createdAt);
  }
}
