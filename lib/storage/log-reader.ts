import type { Deadline } from '../core/deadline.ts';
import { bucketStart } from './bucket.ts';
import { fetchSegment, fromOrigin } from './entry.ts';
import type { Log } from './log.ts';
import { LogIndex, type Span } from './log-index.ts';
import { isIntact, lostMessage, messageId, type StoredMessage } from './segment.ts';
import { CachedSegment, type SegmentCache } from './segment-cache.ts';

const PREFETCH_BYTES = 8 * 1024 * 1024;
const PREFETCH_SEGMENTS = 64;

/** Reads a log's messages by offset. */
export class LogReader {
  readonly index: LogIndex;
  readonly log: Log;
  readonly #cache: SegmentCache;
  readonly #loading = new Map<string, Promise<CachedSegment>>();
  /** For each of its cached segments that `freeBefore` may free, the offset at which it ends. */
  readonly #freeable = new Map<string, number>();
  #freedTo = 0;
  /** The last offsets found to have no entry. */
  #gap: Span | undefined;
  #prefetchedFrom: Span | undefined;

  constructor(log: Log, cache: SegmentCache) {
    this.log = log;
    this.index = new LogIndex(log);
    this.#cache = cache;
  }

  /** The key of the group at an offset: `null` if that can no longer be learnt, `undefined` until `loadGroup`. */
  groupAt(offset: number): string | null | undefined {
    const span = this.index.known(offset);
    if (!span?.entry) return this.#gap && this.#gap.start <= offset && offset < this.#gap.end ? null : undefined;
    const { groups, segment } = span.entry;
    if (groups) return groups[groups.length === 1 ? 0 : offset - span.start];
    return this.#cache.get(segment)?.segment.groups[offset - span.start];
  }

  async loadGroup(offset: number, deadline: Deadline): Promise<string | null | undefined> {
    const span = await this.index.find(offset, deadline);
    if (!span.entry) this.#gap = span;
    else if (!span.entry.groups) await this.#load(span, deadline);
    return this.groupAt(offset);
  }

  /** The messages at some offsets, if they are all in memory. */
  cached(offsets: number[]): StoredMessage[] | undefined {
    const messages = offsets.map((offset) => {
      const span = this.index.known(offset);
      return span?.entry && this.#cache.get(span.entry.segment)?.segment.messages[offset - span.start];
    });
    return messages.includes(undefined) ? undefined : (messages as StoredMessage[]);
  }

  /** The messages at some offsets. One that cannot be read has a stand-in. */
  async read(offsets: number[], deadline: Deadline): Promise<StoredMessage[]> {
    const cached = this.cached(offsets);
    if (cached) return cached;
    const wanted: { span: Span; offset: number }[] = [];
    let span: Span | undefined;
    for (const offset of offsets) {
      if (!span || offset < span.start || offset >= span.end) span = await this.index.find(offset, deadline);
      wanted.push({ span, offset });
    }
    const spans = [...new Set(wanted.map(({ span }) => span))];
    const loaded = new Map(
      await Promise.all(spans.map(async (span) => [span, await this.#load(span, deadline)] as const)),
    );
    return wanted.map(
      ({ span, offset }) => loaded.get(span)?.messages[offset - span.start] ?? this.#lost(span, offset),
    );
  }

  async readOne(offset: number, deadline: Deadline): Promise<StoredMessage> {
    return (await this.read([offset], deadline))[0] as StoredMessage;
  }

  /** Like `read`, but asks S3 again for a damaged message, since its object may have been restored. */
  async readToDeliver(offsets: number[], deadline: Deadline): Promise<StoredMessage[]> {
    const messages = await this.read(offsets, deadline);
    const damaged = offsets.filter((_, index) => !isIntact(messages[index] as StoredMessage));
    for (const offset of damaged) this.#cache.delete(this.index.known(offset)?.entry?.segment ?? '');
    if (damaged.length === 0) return messages;
    const again = await this.read(offsets, deadline);
    return Promise.all(again.map((message) => fromOrigin(this.log.queue, message, deadline)));
  }

  async readOneToDeliver(offset: number, deadline: Deadline): Promise<StoredMessage> {
    return (await this.readToDeliver([offset], deadline))[0] as StoredMessage;
  }

  /** Frees the segments that end before an offset. They were mostly added in order, and a straggler goes later. */
  freeBefore(offset: number): void {
    this.#freedTo = offset;
    for (const [id, end] of this.#freeable) {
      if (end > offset) return;
      this.#cache.delete(id);
    }
  }

  /** Starts fetching the segments from an offset on. A failure is left for whoever needs the segment to meet again. */
  prefetch(offset: number, end: number): void {
    const first = this.index.known(offset);
    if (first && first === this.#prefetchedFrom) return;
    this.#prefetchedFrom = first;
    const deadline = this.log.queue.deadline();
    for (let bytes = 0, count = 0; offset < end && bytes < PREFETCH_BYTES && count < PREFETCH_SEGMENTS; count++) {
      const span = this.index.known(offset);
      if (!span?.entry) {
        this.index
          .find(offset, deadline)
          .then((found) => this.#load(found, deadline))
          .catch(() => {});
        return;
      }
      const { segment, inline } = span.entry;
      if (!inline && !this.#cache.has(segment) && !this.#loading.has(segment))
        this.#load(span, deadline).catch(() => {});
      bytes += span.entry.bytes;
      offset = span.end;
    }
  }

  /** Callers share a fetch, so it answers to none of their signals and ends at its deadline. */
  async #load({ bucket, entry, end }: Span, { endsAt }: Deadline): Promise<CachedSegment | undefined> {
    if (!entry) return undefined;
    const { segment } = entry;
    const known = this.#cache.get(segment)?.segment ?? this.#loading.get(segment);
    if (known) return known;
    const key = `${this.log.prefix}${bucket}/${segment}`;
    const fetching = fetchSegment(entry, this.log.queue.stores.s3, key, { endsAt });
    const loading = fetching.then((bytes) => this.#keep(new CachedSegment(entry, bytes), end));
    this.#loading.set(segment, loading);
    return loading.finally(() => this.#loading.delete(segment));
  }

  #keep(segment: CachedSegment, end: number): CachedSegment {
    this.#cache.set(segment.entry.segment, { segment, freeable: this.#freeable });
    // A segment that is already finished was fetched for a replay or a listing, which would only fetch it again.
    if (end > this.#freedTo) this.#freeable.set(segment.entry.segment, end);
    return segment;
  }

  #lost({ bucket }: Span, offset: number): StoredMessage {
    const { partition, priority, queue } = this.log;
    const id = messageId(`lost-${partition}-${priority}`, offset);
    return lostMessage(id, bucket ? bucketStart(bucket) : queue.record.createdAt);
  }
}
