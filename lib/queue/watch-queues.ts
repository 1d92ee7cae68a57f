import { Bell, REREAD_MS } from '../bell.ts';
import type { Context } from '../context.ts';
import { within } from '../wait.ts';
import { QUEUES } from './layout.ts';
import { Watched } from './worker/watched.ts';

const AFTER_ERROR_MS = 1000;

/** Calls `onChange` at the start, and whenever a queue has been created, changed or deleted, until it is closed. */
export function watchQueues(
  { zookeeper, timeoutMs }: Context,
  onChange: () => void,
  closed: AbortSignal,
): { close(): void } {
  const bell = new Bell();
  const own = new AbortController();
  const catalog = new Watched(
    zookeeper,
    async (options) => (await zookeeper.stat(QUEUES, options))?.version,
    () => bell.ring(),
  );
  const close = (): void => {
    closed.removeEventListener('abort', close);
    own.abort();
    bell.ring();
  };
  const follow = async (): Promise<void> => {
    // `null` stands for not knowing, so that the first answer after an outage counts as a change.
    let seen: number | undefined | null = null;
    while (!own.signal.aborted && !closed.aborted) {
      const version = await catalog.get(true, within(timeoutMs, own.signal)).catch(() => null);
      if (version !== null && version !== seen && !own.signal.aborted) onChange();
      seen = version;
      bell.ringIn(version === null ? AFTER_ERROR_MS : REREAD_MS);
      await bell.wait();
    }
    catalog.close();
    bell.close();
  };
  closed.addEventListener('abort', close);
  void follow();
  return { close };
}
