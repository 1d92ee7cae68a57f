import { LRUCache } from 'lru-cache';
import { type Entry, messagesOf } from './entry.ts';
import { groupKey } from './layout.ts';
import type { StoredMessage } from './segment.ts';

/** All the queues of a connection share this much. */
const CACHE_BYTES = 48 * 1024 * 1024;
/** Roughly what a decoded message holds beside its bytes. */
const MESSAGE_BYTES = 400;

/** A segment that is decoded on first use, since messages made long before they are needed slow the garbage collector. */
export class CachedSegment {
  readonly entry: Entry;
  readonly #bytes: Buffer | undefined;
  #messages: StoredMessage[] | undefined;
  #groups: (string | null)[] | undefined;

  constructor(entry: Entry, bytes: Buffer | undefined) {
    this.entry = entry;
    this.#bytes = bytes;
  }

  get messages(): StoredMessage[] {
    this.#messages ??= messagesOf(this.entry, this.#bytes);
    return this.#messages;
  }

  /** The key of each message's group, or `null` where that is lost. */
  get groups(): (string | null)[] {
    this.#groups ??= groupsOf(this.messages);
    return this.#groups;
  }
}

/** The segments that a connection holds in memory. Each has the list of the reader that may free it early. */
export class SegmentCache extends LRUCache<string, { segment: CachedSegment; freeable: Map<string, number> }> {
  constructor() {
    super({
      maxSize: CACHE_BYTES,
      sizeCalculation: ({ segment: { entry } }) => entry.bytes + entry.count * MESSAGE_BYTES,
      dispose: ({ freeable }, id) => freeable.delete(id),
    });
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
