import { messageOf } from '../core/errors.ts';
import type { Logger } from '../core/logger.ts';
import type { WatchEvent, WatchKind } from './protocol.ts';
import type { ServerConnection } from './server-connection.ts';
import type { Watch } from './types.ts';

interface Watcher {
  onChange(): void;
  paths: Set<string>;
  closed: boolean;
}

type PathWatchers = Record<WatchKind, Set<Watcher>>;

const KINDS: WatchKind[] = ['data', 'children'];

/** Who watches which path on the current connection. The server keeps one watch for each path and kind. */
export class Watches {
  readonly #watchers = new WeakMap<Watch, Watcher>();
  readonly #byPath = new Map<string, PathWatchers>();
  readonly #logger: Logger;
  #connection: ServerConnection | undefined;

  constructor(logger: Logger) {
    this.#logger = logger;
  }

  get size(): number {
    return this.#byPath.size;
  }

  create(onChange: () => void): Watch {
    const watcher: Watcher = { onChange, paths: new Set(), closed: false };
    const watch: Watch = {
      close: () => {
        watcher.closed = true;
        for (const path of watcher.paths) this.#unwatch(path, watcher);
      },
    };
    this.#watchers.set(watch, watcher);
    return watch;
  }

  /**
   * Says whether a read should ask the server for a watch. It is called as the read is sent, because a notification
   * can follow the reply sooner than any promise resolves.
   */
  arm(connection: ServerConnection, watch: Watch | undefined, path: string, kind: WatchKind): boolean {
    const watcher = watch && this.#watchers.get(watch);
    if (!watcher || watcher.closed) return false;
    this.#connection = connection;
    const watched = this.#byPath.get(path) ?? { data: new Set(), children: new Set() };
    this.#byPath.set(path, watched);
    watched[kind].add(watcher);
    watcher.paths.add(path);
    return true;
  }

  /**
   * The news of a deletion may cross a read, and end its watch here while the read sets it on the server. A node that
   * is never made again would keep that watch for as long as the connection lasts.
   */
  foundMissing(connection: ServerConnection, path: string): void {
    if (!this.#byPath.get(path)?.data.size) void connection.request({ type: 'unwatch', path, kind: 'data' });
  }

  changed(path: string, change: WatchEvent): void {
    const watched = this.#byPath.get(path);
    if (!watched) return;
    const kinds = change === 'created' || change === 'deleted' ? KINDS : [change];
    const watchers = new Set(kinds.flatMap((kind) => [...watched[kind]]));
    for (const kind of kinds) watched[kind].clear();
    for (const watcher of watchers) this.#tidy(path, watched, watcher);
    this.#call(watchers);
  }

  /** The server's watches went with the connection, so every watcher has to read again. */
  disconnected(): void {
    const watchers = new Set([...this.#byPath.values()].flatMap(({ data, children }) => [...data, ...children]));
    this.#byPath.clear();
    this.#connection = undefined;
    for (const watcher of watchers) watcher.paths.clear();
    this.#call(watchers);
  }

  #unwatch(path: string, watcher: Watcher): void {
    const watched = this.#byPath.get(path) as PathWatchers;
    for (const kind of KINDS) {
      // Left in place, a watch on a node that never changes would stay in the server's memory.
      if (watched[kind].delete(watcher) && watched[kind].size === 0) {
        void this.#connection?.request({ type: 'unwatch', path, kind });
      }
    }
    this.#tidy(path, watched, watcher);
  }

  #tidy(path: string, { data, children }: PathWatchers, watcher: Watcher): void {
    if (!data.has(watcher) && !children.has(watcher)) watcher.paths.delete(path);
    if (data.size + children.size === 0) this.#byPath.delete(path);
  }

  #call(watchers: Set<Watcher>): void {
    for (const watcher of watchers) {
      try {
        if (!watcher.closed) watcher.onChange();
      } catch (error) {
        this.#logger.error({ error: messageOf(error) }, 'A ZooKeeper watch threw');
      }
    }
  }
}
