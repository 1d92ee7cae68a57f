import { Notifier, REREAD_MS } from '../core/notifier.ts';
import type { Watch, ZooKeeper } from '../zookeeper/index.ts';

/** Lets a waiter sleep until something that it read with `watch` changes, or one of the signals is aborted. */
export class Lookout {
  readonly watch: Watch;
  readonly #notifier = new Notifier();
  readonly #signals: AbortSignal[];
  readonly #ring = (): void => this.#notifier.notify();

  constructor(zookeeper: ZooKeeper, signals: AbortSignal[]) {
    this.watch = zookeeper.watch(this.#ring);
    this.#signals = signals;
    for (const signal of signals) signal.addEventListener('abort', this.#ring);
  }

  async sleep(): Promise<void> {
    if (this.#signals.some((signal) => signal.aborted)) return;
    this.#notifier.notifyIn(REREAD_MS);
    await this.#notifier.wait();
  }

  close(): void {
    this.watch.close();
    for (const signal of this.#signals) signal.removeEventListener('abort', this.#ring);
    this.#notifier.close();
  }
}
