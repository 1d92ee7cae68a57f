import { type Deadline, sleep, timeLeft } from '../core/deadline.ts';
import { hasCode } from '../core/errors.ts';
import { Access } from './access.ts';
import { Calls, pinned } from './calls.ts';
import { ServerClock } from './clock.ts';
import { CONNECTION_LOSS, errorFor, NO_AUTH, NO_NODE, OK } from './codes.ts';
import type { Connection } from './connection.ts';
import { CATCH_UP } from './link.ts';
import type { Reply } from './packets.ts';
import { parseSettings, type Settings, type ZooKeeperOptions } from './settings.ts';
import { absolute, assertSendable, outcomeOf, resolveOp, sizeOf } from './transaction.ts';
import { ensurePath, removeTree } from './tree.ts';
import type { Clock, Commit, CommitOptions, Op, ReadOptions, Session, Stat, Watch, Znode } from './types.ts';
import { Watches } from './watches.ts';

export interface Counters {
  sessionExpiries: number;
  /** The paths that are watched now. */
  readonly watches: number;
  notifications: number;
  writes: number;
  reads: number;
}

const MAX_RETRY_PAUSE_MS = 200;

/**
 * A ZooKeeper ensemble, seen from `root` down. Reads are retried until their deadline and never go back in time. A
 * transaction is sent at most once. Nothing connects until the first call.
 */
export class ZooKeeper {
  readonly root: string;
  readonly counters: Counters;
  readonly #settings: Settings;
  readonly #calls: Calls;
  readonly #watches: Watches;
  readonly #access: Access;
  readonly #clock = new ServerClock();
  #clockWrite: Promise<boolean> | undefined;

  constructor(options: ZooKeeperOptions) {
    this.#settings = parseSettings(options);
    this.root = this.#settings.root;
    this.#access = new Access(this.root);
    const watches = new Watches(this.#settings.logger);
    this.#watches = watches;
    this.counters = {
      sessionExpiries: 0,
      get watches(): number {
        return watches.size;
      },
      notifications: 0,
      writes: 0,
      reads: 0,
    };
    this.#calls = new Calls(this.#settings, {
      disconnected: () => watches.disconnected(),
      sessionLost: () => this.counters.sessionExpiries++,
      changed: (path, change) => {
        this.counters.notifications++;
        watches.changed(path, change);
      },
    });
  }

  /** The live session. It connects, or makes a new session, when there is none. */
  async session(deadline?: Deadline): Promise<Session> {
    const limit = pinned(deadline);
    for (;;) {
      const session = await this.#calls.attempt(limit, async (channel) => channel.session);
      if (session) return session;
    }
  }

  /** With a watch, a node that does not exist is watched for its creation. */
  async get(path: string, options: ReadOptions = {}): Promise<Znode | undefined> {
    const reply = await this.#read(path, options, (connection, full) => {
      this.#watchNode(connection, options.watch, full);
      return connection.request({ type: 'get', path: full, watch: false });
    });
    return reply.znode;
  }

  async stat(path: string, options: ReadOptions = {}): Promise<Stat | undefined> {
    const reply = await this.#read(path, options, (connection, full) => {
      return (
        this.#watchNode(connection, options.watch, full) ??
        connection.request({ type: 'stat', path: full, watch: false })
      );
    });
    return reply.stat;
  }

  /** The names of a node's children, sorted. With a watch, a node that does not exist is watched for its creation. */
  async children(path: string, options: ReadOptions = {}): Promise<string[] | undefined> {
    const limit = { ...options, ...pinned(options) };
    const list = (connection: Connection, full: string): Promise<Reply> => {
      const watch = this.#watches.arm(connection, options.watch, full, 'children');
      return connection.request({ type: 'children', path: full, watch });
    };
    let reply = await this.#read(path, limit, list);
    if (reply.code === NO_NODE && options.watch) {
      reply = await this.#read(path, { ...limit, fresh: false }, (connection, full) => {
        this.#watchNode(connection, options.watch, full);
        return list(connection, full);
      });
    }
    return reply.children?.sort();
  }

  /** `onChange` may be called before the read that set the watch has returned. A closed watch stays closed. */
  watch(onChange: () => void): Watch {
    return this.#watches.create(onChange);
  }

  /** Applies all of `ops` or none. Whenever it throws, nothing was changed. */
  async commit(ops: Op[], options: CommitOptions = {}): Promise<Commit> {
    const resolved = ops.map((op) => resolveOp(this.root, op));
    return outcomeOf(this.root, ops, await this.#transact(resolved, options));
  }

  /** What one op counts towards `MAX_TRANSACTION_BYTES`. */
  bytesOf(op: Op): number {
    return sizeOf(resolveOp(this.root, op), this.#settings.acl);
  }

  /** Makes a node and its missing parents. It is harmless to repeat or to race. */
  async ensure(path: string, deadline?: Deadline): Promise<void> {
    const limit = pinned(deadline);
    // An operator may have made the root under a parent where this client may not even try to create it.
    if (path === '/' && (await this.stat('/', { ...limit, fresh: true }))) return;
    const commit = async (op: Op): Promise<Commit> => outcomeOf('', [op], await this.#transact([op], limit));
    await ensurePath(this.root, absolute(this.root, path), commit);
  }

  /** Deletes a node and all below it. It is harmless to repeat or to race. */
  remove(path: string, deadline?: Deadline): Promise<void> {
    return removeTree(this, path, pinned(deadline));
  }

  /** ZooKeeper's time. It costs a write only when no recent commit has shown it. */
  async clock(deadline?: Deadline): Promise<Clock> {
    this.#calls.assertOpen();
    if (this.#clock.trusted()) return this.#clock;
    const limit = pinned(deadline);
    const write = (): Promise<boolean> => {
      this.#clockWrite ??= this.#writeClock().finally(() => {
        this.#clockWrite = undefined;
      });
      return this.#clockWrite;
    };
    while (!(await this.#calls.join(limit, write)));
    return this.#clock;
  }

  /** Ends the session, so that its ephemeral nodes go at once, and everything that is pending. */
  close(): Promise<void> {
    const closed = this.#calls.close();
    this.#watches.disconnected();
    return closed;
  }

  /** Only `exists` can watch a missing node. Sent ahead of the read, it leaves no gap for a change to slip through. */
  #watchNode(connection: Connection, watch: Watch | undefined, path: string): Promise<Reply> | undefined {
    if (!this.#watches.arm(connection, watch, path, 'data')) return undefined;
    const reply = connection.request({ type: 'stat', path, watch: true });
    void reply.then(({ code }) => code === NO_NODE && this.#watches.foundMissing(connection, path));
    return reply;
  }

  async #read(
    path: string,
    options: ReadOptions,
    send: (connection: Connection, path: string) => Promise<Reply>,
  ): Promise<Reply> {
    const full = absolute(this.root, path);
    const limit = pinned(options);
    for (let tries = 0; ; tries++) {
      const reply = await this.#calls.attempt(limit, async ({ connection }): Promise<Reply> => {
        this.counters.reads++;
        if (options.fresh) {
          this.counters.writes++;
          void connection.request(CATCH_UP);
        }
        const denied = this.#access.denied(connection);
        const answer = await send(connection, full);
        return denied && (await denied) ? { code: NO_AUTH } : answer;
      });
      if (!reply) continue;
      if (reply.code === OK || reply.code === NO_NODE) return reply;
      if (reply.code !== CONNECTION_LOSS) throw errorFor(reply.code, full);
      // A read that breaks every connection must not become a storm of them.
      if (tries > 0) await sleep(Math.max(0, Math.min(MAX_RETRY_PAUSE_MS, 2 ** tries, timeLeft(limit))), limit.signal);
    }
  }

  async #transact(ops: Op[], options: CommitOptions): Promise<Reply> {
    assertSendable(ops, this.#settings.acl);
    const reply = await this.#calls.attempt(options, async ({ connection, session }): Promise<Reply> => {
      this.counters.writes++;
      const denied = this.#access.denied(connection);
      const sentAt = performance.now();
      const answer = await session.ephemerals.commit(connection, ops);
      const stat = answer.results?.find((result) => result.stat)?.stat;
      if (stat) this.#clock.learn(stat.mtime, sentAt);
      const refused = answer.index !== undefined;
      return refused && denied && (await denied) ? { ...answer, code: NO_AUTH } : answer;
    });
    return reply ?? { code: CONNECTION_LOSS };
  }

  /** Callers share this write, so it has a deadline of its own, and those with time left start another. */
  async #writeClock(): Promise<boolean> {
    try {
      const { outcome } = await this.commit([{ op: 'set', path: '/clock' }]);
      if (outcome === 'refused') await this.ensure('/clock');
      return outcome === 'committed';
    } catch (error) {
      if (hasCode(error, 'UNAVAILABLE')) return false;
      throw error;
    }
  }
}
