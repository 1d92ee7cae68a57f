import { LRUCache } from 'lru-cache';
import { unlessAborted } from '../core/abort.ts';
import type { Deadline } from '../core/deadline.ts';
import { limitGarbage } from '../core/garbage.ts';
import { MINUTE_MS } from '../core/limits.ts';

const CACHE_BYTES = 48 * 1024 * 1024;
/** The most that one reader fetches ahead of its need. All readers together take at most half of the cache. */
const READ_AHEAD_BYTES = 8 * 1024 * 1024;
const WRITTEN_BYTES = 4 * 1024 * 1024;

export interface Cached {
  /** Roughly the memory that it holds. */
  readonly size: number;
  onEvict?(): void;
}

/** What one connection holds in memory of all its queues' S3 objects. They never change, so nothing here goes stale. */
export class Cache {
  readonly #items = new LRUCache<string, Cached>({
    maxSize: CACHE_BYTES,
    sizeCalculation: ({ size }) => size,
    dispose: (cached) => cached.onEvict?.(),
  });
  readonly #written = new LRUCache<string, Buffer>({
    maxSize: WRITTEN_BYTES,
    sizeCalculation: ({ buffer }) => buffer.byteLength,
  });
  /** When each reader last read ahead, least recent first. */
  readonly #readers = new Map<string, number>();
  readonly #fetching = new Map<string, { bytes: Promise<Buffer | undefined>; endsAt: number }>();

  get(key: string): Cached | undefined {
    return this.#items.get(key);
  }

  has(key: string): boolean {
    return this.#items.has(key);
  }

  set(key: string, cached: Cached): void {
    limitGarbage();
    this.#items.set(key, cached);
  }

  delete(key: string): void {
    this.#items.delete(key);
  }

  keys(): Iterable<string> {
    return this.#items.keys();
  }

  clear(): void {
    this.#items.clear();
    this.#written.clear();
  }

  /** Keeps a segment that has just been stored, if its log's reader is at work here, and would fetch it at once. */
  wrote(reader: string, segment: string, bytes: Buffer): void {
    if (performance.now() - (this.#readers.get(reader) ?? -Infinity) < MINUTE_MS) this.#written.set(segment, bytes);
  }

  written(segment: string): Buffer | undefined {
    return this.#written.peek(segment);
  }

  /** Lets callers that want the same bytes at once share a request. Each keeps its own deadline, and asks again if that one fails. */
  fetch(key: string, deadline: Deadline, request: () => Promise<Buffer | undefined>): Promise<Buffer | undefined> {
    limitGarbage();
    const { endsAt = Infinity, signal } = deadline;
    const other = this.#fetching.get(key);
    if (other && other.endsAt <= endsAt) return unlessAborted(signal, other.bytes).catch(request);
    const bytes = request().finally(() => this.#fetching.delete(key));
    this.#fetching.set(key, { bytes, endsAt });
    return bytes;
  }

  /** How far a reader may read ahead, so that many readers do not evict what each other has not used yet. */
  shareOf(reader: string): number {
    this.expect(reader);
    return Math.min(READ_AHEAD_BYTES, CACHE_BYTES / 2 / this.#readers.size);
  }

  /** Counts a reader that is about to ask for its share. Of many that start together, the first would otherwise take it all. */
  expect(reader: string): void {
    const now = performance.now();
    this.#readers.delete(reader);
    this.#readers.set(reader, now);
    for (const [other, at] of this.#readers) {
      if (at > now - MINUTE_MS) break;
      this.#readers.delete(other);
    }
  }
}

/** A slice keeps all of its parent in memory, and a small Buffer is a slice of Node's pool. This gives bytes of their own. */
export function detached(bytes: Buffer): Buffer {
  return bytes.length === bytes.buffer.byteLength ? bytes : Buffer.from(new Uint8Array(bytes).buffer);
}
