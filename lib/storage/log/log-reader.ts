import type { Deadline } from '../../core/deadline.ts';
import { sum } from '../../core/sum.ts';
import { bucketStart } from '../bucket.ts';
import { type Cached, detached } from '../cache.ts';
import { groupKey, NO_GROUP } from '../layout.ts';
import { isIntact, lostMessage, messageId, type StoredMessage } from '../messages/segment.ts';
import { blocksOf, type Entry, type EntryBlock, messagesOf } from './entry.ts';
import type { Log } from './log.ts';
import { LogIndex, type Span } from './log-index.ts';
import { fromOrigin } from './timers.ts';

const PREFETCH_SEGMENTS = 64;
/** Roughly what a decoded message holds beside its bytes. */
export const MESSAGE_BYTES = 400;

/** A block of a log's segment. `start` and `end` are offsets. */
interface Block extends EntryBlock {
  key: string;
  bucket: string;
  entry: Entry;
}

export interface Located {
  offset: number;
  message: StoredMessage;
  entry: Entry | undefined;
}

/** One read-ahead. It goes on from `next` as the log grows, until it has its share of the cache. */
interface ReadAhead {
  /** A prefetch from between these offsets is served by it. They span its first part, so that it is renewed in good time. */
  from: number;
  to: number;
  next: number;
  end: number;
  share: number;
  bytes: number;
  segments: number;
  isFinding: boolean;
}

/** A block that is decoded on first use, since messages made long before they are needed slow the garbage collector. */
class CachedBlock implements Cached {
  readonly block: Block;
  readonly size: number;
  onEvict: (() => void) | undefined;
  readonly #bytes: Buffer | undefined;
  #messages: StoredMessage[] | undefined;
  #groups: (string | null)[] | undefined;

  constructor(block: Block, bytes: Buffer | undefined) {
    this.block = block;
    this.size = sizeOf(block);
    this.#bytes = bytes;
  }

  get messages(): StoredMessage[] {
    this.#messages ??= messagesOf(this.block.entry, this.block, this.#bytes);
    return this.#messages;
  }

  /** The key of each message's group, or `null` where that is lost. */
  groups(keyOf: (group: string) => string): (string | null)[] {
    this.#groups ??= this.messages.map(({ header: { group, lost } }) =>
      group !== undefined ? keyOf(group) : lost ? null : NO_GROUP,
    );
    return this.#groups;
  }
}

/** Reads a log's messages by offset. */
export class LogReader {
  readonly index: LogIndex;
  readonly log: Log;

  readonly #loading = new Map<string, Promise<CachedBlock[]>>();
  /** For each of its cached blocks that `freeBefore` may free, the offset at which it ends. */
  readonly #freeable = new Map<string, number>();
  /** The blocks of the entries that were last asked about. */
  readonly #layouts = new Map<Span, Block[]>();
  readonly #groupKeys = new Map<string, string>();
  /** The block that was last used, which is nearly always the next one wanted. */
  #current: CachedBlock | undefined;
  #freedTo = 0;
  /** No freeable block ends before this. */
  #nextFreeAt = Infinity;
  #fetchedTo = 0;
  /** The last offsets found to have no entry. */
  #gap: Span | undefined;
  #ahead: ReadAhead | undefined;

  constructor(log: Log) {
    this.log = log;
    this.index = new LogIndex(log);
  }

  /** The key of the group at an offset: `null` if that can no longer be learnt, `undefined` until `loadGroup`. */
  groupAt(offset: number): string | null | undefined {
    const span = this.index.known(offset);
    if (!span?.entry) return this.#gap && this.#gap.start <= offset && offset < this.#gap.end ? null : undefined;
    const { groups } = span.entry;
    if (groups) return groups[groups.length === 1 ? 0 : offset - span.start];
    const cached = this.#cachedAt(offset);
    return cached?.groups(this.#keyOf)[offset - cached.block.start];
  }

  /** Given an offset that is not a group's, passes over those after it in its block that are not either. */
  lastOfOthers(offset: number, group: string): number {
    const cached = this.#cachedAt(offset);
    if (!cached) return offset;
    const { start, end } = cached.block;
    const groups = cached.groups(this.#keyOf);
    const places = [groups.indexOf(group, offset - start), groups.indexOf(null, offset - start)];
    return Math.max(offset, Math.min(...places.map((place) => (place === -1 ? end : start + place))) - 1);
  }

  async loadGroup(offset: number, deadline: Deadline): Promise<string | null | undefined> {
    const span = await this.index.find(offset, deadline);
    if (!span.entry) this.#gap = span;
    else if (!span.entry.groups) await this.#load(span, offset, offset, deadline);
    return this.groupAt(offset);
  }

  /** The messages at some offsets, if they are all in memory. */
  cached(offsets: number[]): StoredMessage[] | undefined {
    const messages = offsets.map((offset) => {
      const cached = this.#cachedAt(offset);
      return cached?.messages[offset - cached.block.start];
    });
    return messages.includes(undefined) ? undefined : (messages as StoredMessage[]);
  }

  /** The messages at some rising offsets. One that cannot be read has a stand-in. */
  async read(offsets: number[], deadline: Deadline): Promise<StoredMessage[]> {
    const cached = this.cached(offsets);
    if (cached) return cached;
    const bySpan: { span: Span; offsets: number[] }[] = [];
    for (const offset of offsets) {
      if (offset >= (bySpan.at(-1)?.span.end ?? 0))
        bySpan.push({ span: await this.index.find(offset, deadline), offsets: [] });
      bySpan.at(-1)?.offsets.push(offset);
    }
    const reads = bySpan.map(async ({ span, offsets }) => {
      const blocks = await this.#load(span, offsets[0] as number, offsets.at(-1) as number, deadline);
      return offsets.map((offset) => {
        const found = blocks.find(({ block }) => offset < block.end);
        return found?.messages[offset - found.block.start] ?? this.#lost(span, offset);
      });
    });
    return (await Promise.all(reads)).flat();
  }

  /** Like `read`, but asks S3 again for a damaged message, since its object may have been restored. */
  async readToDeliver(offsets: number[], deadline: Deadline): Promise<StoredMessage[]> {
    const messages = await this.read(offsets, deadline);
    const damaged = offsets.filter((_, index) => !isIntact(messages[index] as StoredMessage));
    if (damaged.length === 0) return messages;
    for (const offset of damaged) this.#forget(this.#cachedAt(offset)?.block.key);
    const again = await this.read(offsets, deadline);
    return Promise.all(again.map((message) => fromOrigin(this.log.queue, message, deadline)));
  }

  /** Yields the messages from one offset up to another, a segment at a time. It reads only the `wanted` entries. */
  async *scan(from: number, to: number, wanted = (_entry: Entry) => true): AsyncIterable<Located[]> {
    const { queue } = this.log;
    for (let offset = from; offset < to; ) {
      const span = await this.index.find(offset, queue.deadline());
      const start = offset;
      offset = Math.min(span.end, to, start + 1000);
      if (span.entry && !wanted(span.entry)) continue;
      if (to - from > 100) this.prefetch(start, to);
      const offsets = Array.from({ length: offset - start }, (_, index) => start + index);
      const messages = await this.read(offsets, queue.deadline());
      yield messages.map((message, index) => ({ offset: start + index, message, entry: span.entry }));
    }
  }

  /** Frees the blocks that end before an offset. */
  freeBefore(offset: number): void {
    this.#freedTo = offset;
    if (offset < this.#nextFreeAt) return;
    this.#nextFreeAt = Infinity;
    for (const [key, end] of this.#freeable) {
      if (end <= offset) this.#forget(key);
      else this.#nextFreeAt = Math.min(this.#nextFreeAt, end);
    }
  }

  /** Starts fetching the blocks from an offset on. A failure is left for whoever needs the block to meet again. */
  prefetch(from: number, end: number): void {
    if (!this.#ahead || from < this.#ahead.from || from >= this.#ahead.to) {
      const share = this.log.queue.stores.cache.shareOf(this.log.path);
      this.#ahead = { from, to: from + 1, next: from, end, share, bytes: 0, segments: 0, isFinding: false };
    }
    this.#advance(this.#ahead, end);
  }

  /** Whether the last prefetch has room for what has been appended since. One that ends among finished messages is a listing's. */
  get wantsMore(): boolean {
    return this.#ahead !== undefined && this.#ahead.end >= this.#freedTo && hasRoom(this.#ahead);
  }

  /** Lets the last prefetch go on to a later end. */
  prefetchTo(end: number): void {
    if (this.#ahead && this.wantsMore) this.#advance(this.#ahead, end);
  }

  #advance(ahead: ReadAhead, end: number): void {
    ahead.end = end;
    while (ahead.next < end && hasRoom(ahead) && !ahead.isFinding) {
      const span = this.index.known(ahead.next);
      if (span) this.#fetchAhead(ahead, span);
      else void this.#findAhead(ahead);
    }
  }

  async #findAhead(ahead: ReadAhead): Promise<void> {
    ahead.isFinding = true;
    const span = await this.index.find(ahead.next, this.log.queue.deadline()).catch(() => undefined);
    if (ahead !== this.#ahead) return;
    if (!span?.entry) {
      this.#ahead = undefined;
      return;
    }
    ahead.isFinding = false;
    this.#fetchAhead(ahead, span);
    this.#advance(ahead, ahead.end);
  }

  #fetchAhead(ahead: ReadAhead, span: Span): void {
    const blocks = this.#layoutOf(span).filter((block) => block.end > ahead.next);
    const fitting = blocks.filter((block) => {
      const before = ahead.bytes;
      ahead.bytes += sizeOf(block);
      if (ahead.segments < PREFETCH_SEGMENTS / 8 && before <= ahead.share / 4) ahead.to = block.end;
      return before < ahead.share;
    });
    // A few blocks from the middle of a segment are not worth a request yet.
    const missing = fitting.filter((block) => !this.#has(block));
    const isWorthIt = fitting.length === blocks.length || 2 * sum(missing, sizeOf) >= ahead.share;
    if (isWorthIt) this.#fetch(missing, this.log.queue.deadline());
    ahead.segments++;
    ahead.next = span.end;
  }

  /** Gives the blocks that hold some offsets of one entry. A reader that goes forward gets the following ones fetched too. */
  async #load(span: Span, first: number, last: number, deadline: Deadline): Promise<CachedBlock[]> {
    const layout = this.#layoutOf(span);
    const wanted = layout.filter(({ start, end }) => first < end && start <= last);
    const held = wanted.map((block) => this.#held(block));
    const missing = wanted.filter(({ key }, index) => !held[index] && !this.#loading.has(key));
    const [head] = missing;
    const previous = head && layout[layout.indexOf(head) - 1];
    const following = layout.filter(({ start }) => start > last);
    if (head && following.length > 0 && (head.start >= this.#fetchedTo || !previous || this.#has(previous))) {
      let room = this.log.queue.stores.cache.shareOf(this.log.path) / 2;
      for (const block of following) {
        room -= sizeOf(block);
        if (room < 0 || this.#has(block)) break;
        missing.push(block);
      }
    }
    this.#fetch(missing, deadline);
    const fetched = (await Promise.all(new Set(wanted.map(({ key }) => this.#loading.get(key) ?? [])))).flat();
    return wanted.map(
      ({ key }, index) => held[index] ?? (fetched.find(({ block }) => block.key === key) as CachedBlock),
    );
  }

  /** Fetches some blocks of one segment in one request. Callers share it, so it answers to none of their signals. */
  #fetch(blocks: Block[], { endsAt }: Deadline): void {
    const [first, last] = [blocks[0], blocks.at(-1)];
    if (!first || !last) return;
    const { entry, bucket, fromByte: start } = first;
    const range = start > 0 || last.toByte < entry.bytes ? { start, end: last.toByte } : undefined;
    this.#fetchedTo = Math.max(this.#fetchedTo, last.end);
    const loading = this.log.queue.stores.s3
      .get(`${this.log.prefix}${bucket}/${entry.segment}`, { endsAt }, range)
      .then((bytes) => blocks.map((block) => this.#keep(block, bytes, start)))
      .finally(() => {
        for (const { key } of blocks) this.#loading.delete(key);
      });
    loading.catch(() => {});
    for (const { key } of blocks) this.#loading.set(key, loading);
  }

  /** A block that needs no request: it is cached, or its segment is inline or has just been written by this connection. */
  #held(block: Block): CachedBlock | undefined {
    const { cache } = this.log.queue.stores;
    const cached = cache.get(block.key) as CachedBlock | undefined;
    if (cached || this.#loading.has(block.key)) return cached;
    const { inline, segment } = block.entry;
    const bytes = inline ? Buffer.from(inline, 'base64') : cache.written(segment);
    return bytes && this.#keep(block, bytes, 0);
  }

  /** `bytes` are its segment's from `start` on. */
  #keep(block: Block, bytes: Buffer | undefined, start: number): CachedBlock {
    const { key, end, fromByte, toByte } = block;
    const cached = new CachedBlock(block, bytes && detached(bytes.subarray(fromByte - start, toByte - start)));
    this.log.queue.stores.cache.set(key, cached);
    cached.onEvict = () => {
      this.#freeable.delete(key);
      if (this.#current === cached) this.#current = undefined;
    };
    // A block that is already finished was fetched for a replay or a listing, which would only fetch it again.
    if (end <= this.#freedTo) return cached;
    this.#freeable.set(key, end);
    this.#nextFreeAt = Math.min(this.#nextFreeAt, end);
    return cached;
  }

  #forget(key: string | undefined): void {
    if (key === this.#current?.block.key) this.#current = undefined;
    if (key !== undefined) this.log.queue.stores.cache.delete(key);
  }

  #has(block: Block): boolean {
    return this.#loading.has(block.key) || this.#held(block) !== undefined;
  }

  #cachedAt(offset: number): CachedBlock | undefined {
    const current = this.#current;
    if (current && current.block.start <= offset && offset < current.block.end) return current;
    const span = this.index.known(offset);
    const block = span && this.#layoutOf(span).find(({ end }) => offset < end);
    this.#current = block && this.#held(block);
    return this.#current;
  }

  #layoutOf(span: Span): Block[] {
    const { entry, bucket, start } = span;
    const known = this.#layouts.get(span);
    if (known || !entry) return known ?? [];
    const layout = blocksOf(entry)
      .filter((block) => block.start < block.end)
      .map(({ start: from, end: to, first, messages, fromByte, toByte }) => {
        const key = `${entry.segment}@${first}`;
        return { start: start + from, end: start + to, first, messages, fromByte, toByte, key, bucket, entry };
      });
    if (this.#layouts.size >= 2 * PREFETCH_SEGMENTS) this.#layouts.clear();
    this.#layouts.set(span, layout);
    return layout;
  }

  /** Hashing a group costs more than decoding its message, and most groups come again. */
  readonly #keyOf = (group: string): string => {
    const known = this.#groupKeys.get(group);
    if (known) return known;
    if (this.#groupKeys.size >= 1000) this.#groupKeys.clear();
    const key = groupKey(group);
    this.#groupKeys.set(group, key);
    return key;
  };

  #lost({ bucket }: Span, offset: number): StoredMessage {
    const { partition, priority, queue } = this.log;
    return lostMessage(lostId(partition, priority, offset), bucket ? bucketStart(bucket) : queue.record.createdAt);
  }
}

/** The id of the stand-in for a message whose own id cannot be learnt. */
export function lostId(partition: number, priority: number, offset: number): string {
  return messageId(`lost-${partition}-${priority}`, offset);
}

function hasRoom({ bytes, share, segments }: ReadAhead): boolean {
  return bytes < share && segments < PREFETCH_SEGMENTS;
}

function sizeOf({ fromByte, toByte, messages }: EntryBlock): number {
  return toByte - fromByte + (messages + 1) * MESSAGE_BYTES;
}
