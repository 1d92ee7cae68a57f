import type { Deadline } from '../core/deadline.ts';
import { REREAD_MS } from '../core/notifier.ts';
import type { ReadOptions, Watch, ZooKeeper } from './index.ts';

/** Something read from ZooKeeper, kept until its watch fires. */
export class WatchedValue<T> {
  readonly #zookeeper: ZooKeeper;
  readonly #read: (options: ReadOptions) => Promise<T>;
  readonly #onChange: () => void;
  #watch: Watch | undefined;
  #value: T | undefined;
  #readAt = 0;

  constructor(zookeeper: ZooKeeper, read: (options: ReadOptions) => Promise<T>, onChange: () => void) {
    this.#zookeeper = zookeeper;
    this.#read = read;
    this.#onChange = onChange;
  }

  /** Without `watching` it always reads, and leaves no watch. */
  async get(watching: boolean, deadline: Deadline): Promise<T> {
    if (watching && this.#watch && performance.now() - this.#readAt < REREAD_MS) return this.#value as T;
    // A new watch each time, so that none is left on a path that the read has moved on from.
    this.close();
    this.#readAt = performance.now();
    this.#watch = watching ? this.#zookeeper.watch(() => this.#changed()) : undefined;
    try {
      this.#value = await this.#read({ endsAt: deadline.endsAt, signal: deadline.signal, watch: this.#watch });
      return this.#value;
    } catch (error) {
      this.close();
      throw error;
    }
  }

  /** Stops watching. The next `get` reads. */
  close(): void {
    this.#watch?.close();
    this.#watch = undefined;
  }

  #changed(): void {
    this.close();
    this.#onChange();
  }
}
