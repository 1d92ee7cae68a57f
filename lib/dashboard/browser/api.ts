import type { Resource } from './model.ts';
import { browser } from './platform.ts';

type Page = Record<string, unknown> & { next?: string };

export interface Resources {
  read<T>(path: string, list?: string): Resource<T>;
  /** Stops refreshing whatever was not read since the last call. */
  prune(): void;
  refresh(): void;
  isFailing(): boolean;
}

interface WatchedValue extends Resource<unknown> {
  isWanted: boolean;
  list: string | undefined;
  /** Counts the requests, so that a slow answer cannot replace a later one. */
  turn: number;
  timer?: ReturnType<typeof setTimeout>;
}

/** The error of a refusal has its `status`. */
export async function request<T>(token: string, method: string, path: string): Promise<T> {
  const { location, document } = browser();
  // What comes before the page's own route is a gateway's stage or a proxy's prefix.
  const here = location.pathname.replace(/\/$/, '');
  const base = here.slice(0, here.length - (document.body.dataset.route ?? '').length);
  const init = { method, headers: { authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(60_000) };
  const response = await fetch(base + path, init).catch(() => {
    throw new Error('The service did not answer.');
  });
  const body = (await response.json().catch(() => undefined)) as (T & { detail?: string }) | undefined;
  if (response.ok) return body as T;
  const { status } = response;
  throw Object.assign(new Error(body?.detail ?? `The service answered ${status}.`), { status });
}

export async function allPages(get: (path: string) => Promise<Page>, path: string, list: string): Promise<Page> {
  const maxPages = 40;
  const items: unknown[] = [];
  let next: string | undefined;
  for (let pages = 0; pages === 0 || (next !== undefined && pages < maxPages); pages++) {
    const page = await get(next === undefined ? path : `${path}?after=${encodeURIComponent(next)}`);
    items.push(...(page[list] as unknown[]));
    next = page.next;
  }
  return { [list]: items, next };
}

/** Each request repeats at its own pace, so one that waits for S3 holds up no other. */
export function resources(get: (path: string) => Promise<Page>, onChange: () => void): Resources {
  const refreshMs = 2000;
  const all = new Map<string, WatchedValue>();

  const load = async (path: string, watched: WatchedValue): Promise<void> => {
    clearTimeout(watched.timer);
    if (all.get(path) !== watched || (browser().document.hidden && watched.turn > 0)) return;
    const turn = ++watched.turn;
    const start = performance.now();
    const outcome = await (watched.list ? allPages(get, path, watched.list) : get(path)).then(
      (data) => ({ data, error: undefined }),
      (error: Error) => ({ error: error.message }),
    );
    if (turn !== watched.turn) return;
    Object.assign(watched, outcome);
    // However many queues there are, a tab keeps the service busy for a fifth of the time at most.
    const restMs = outcome.error ? refreshMs : Math.max(refreshMs, 4 * (performance.now() - start));
    watched.timer = setTimeout(() => load(path, watched), restMs);
    onChange();
  };

  return {
    read<T>(path: string, list?: string): Resource<T> {
      const watched = all.get(path) ?? { isWanted: true, list, turn: 0 };
      watched.isWanted = true;
      all.set(path, watched);
      if (watched.turn === 0) void load(path, watched);
      return watched as Resource<T>;
    },
    prune(): void {
      for (const [path, watched] of all) {
        if (!watched.isWanted) all.delete(path);
        watched.isWanted = false;
      }
    },
    refresh(): void {
      for (const [path, watched] of all) void load(path, watched);
    },
    isFailing: () => [...all.values()].some(({ error }) => error !== undefined),
  };
}
