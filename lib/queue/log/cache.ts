import { LRUCache } from 'lru-cache';
import type { Context } from '../../context.ts';
import { groupKey } from '../layout.ts';
import { type Entry, messagesOf } from './entry.ts';
import type { StoredMessage } from './segment.ts';

/** For all the queues of a connection. */
const CACHE_BYTES = 48 * 1024 * 1024;
/** Roughly what a decoded message holds beside its bytes. */
const MESSAGE_BYTES = 400;

/** It is decoded on first use: messages made long before they are needed cost the garbage collector dearly. */
export class CachedSegment {
  readonly #entry: Entry;
  readonly #bytes: Buffer | undefined;
  #messages: StoredMessage[] | undefined;
  #groups: (string | null)[] | undefined;

  constructor(entry: Entry, bytes: Buffer | undefined) {
    this.#entry = entry;
    this.#bytes = bytes;
  }

  get messages(): StoredMessage[] {
    this.#messages ??= messagesOf(this.#entry, this.#bytes);
    return this.#messages;
  }

  /** The key of each message's group, or `null` where that is lost. */
  get groups(): (string | null)[] {
    this.#groups ??= groupsOf(this.messages);
    return this.#groups;
  }
}

type Shared = LRUCache<string, { segment: CachedSegment; freeable: Map<string, number> }>;

const caches = new WeakMap<Context, Shared>();

/** One log's share of its connection's cache. */
export class SegmentCache {
  readonly #shared: Shared;
  /** For each of its segments that `freeBefore` may free, the offset at which it ends. */
  readonly #freeable = new Map<string, number>();
  #freedTo = 0;

  constructor(context: Context) {
    this.#shared =
      caches.get(context) ?? new LRUCache({ maxSize: CACHE_BYTES, dispose: ({ freeable }, id) => freeable.delete(id) });
    caches.set(context, this.#shared);
  }

  has(id: string): boolean {
    return this.#shared.has(id);
  }

  get(id: string): CachedSegment | undefined {
    return this.#shared.get(id)?.segment;
  }

  add(entry: Entry, end: number, bytes: Buffer | undefined): CachedSegment {
    const segment = new CachedSegment(entry, bytes);
    this.#shared.set(
      entry.segment,
      { segment, freeable: this.#freeable },
      { size: entry.bytes + entry.count * MESSAGE_BYTES },
    );
    // One that is finished already is for a replay or a listing, which would fetch it again each time that it was freed.
    if (end > this.#freedTo) this.#freeable.set(entry.segment, end);
    return segment;
  }

  delete(id: string): void {
    this.#shared.delete(id);
  }

  /** Frees the segments that end before an offset. They were mostly added in order, and a straggler goes later. */
  freeBefore(offset: number): void {
    this.#freedTo = offset;
    for (const [id, end] of this.#freeable) {
      if (end > offset) return;
      this.delete(id);
    }
  }
}

function groupsOf(messages: StoredMessage[]): (string | null)[] {
  const keys = new Map<string, string>();
  return messages.map(({ header: { group } }) => {
    if (group === undefined) return null;
    const key = keys.get(group) ?? groupKey(group);
    keys.set(group, key);
    return key;
  });
}
