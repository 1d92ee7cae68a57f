import { setMaxListeners } from 'node:events';
import { BucketlineError } from '../core/errors.ts';
import type { SessionCredentials } from './client-adapter.ts';
import { ageOf, type LocalTime } from './clock.ts';
import type { ZooKeeperConfig } from './config.ts';
import { KeepaliveThread } from './keepalive.ts';
import { CONNECTION_LOSS, NO_NODE, type ZooKeeperReply } from './protocol.ts';
import type { ServerConnection } from './server-connection.ts';
import type { Op, Session } from './types.ts';

/** The rest of the timeout is a margin for a late timer, and for clocks that run at different rates. */
const TRUSTED_SHARE = 0.95;
/** Each time this share of the timeout has passed, the session is checked and its keepalive thread is put off. */
const CHECK_SHARE = 0.05;
/** The keepalive thread steps in when contact is this old, if two checks in a row have been missed. */
const RENEW_SHARE = 0.4;

/** A session lasts for as long as the server cannot have expired it: one timeout from the last proof of contact. */
export class LiveSession implements Session {
  readonly id: string;
  readonly credentials: SessionCredentials;
  readonly #controller = new AbortController();
  readonly signal: AbortSignal = this.#controller.signal;
  /** The connection that carries the session, or that did last. */
  connection: ServerConnection | undefined;
  unreachableAt = -Infinity;
  readonly #config: ZooKeeperConfig;
  readonly #onTimeout: () => void;
  readonly #ephemerals = new EphemeralBudget();
  #contact: LocalTime;
  #timer: NodeJS.Timeout | undefined;
  #keepalive: KeepaliveThread | undefined;

  /** `onTimeout` must call `end`. */
  constructor(config: ZooKeeperConfig, credentials: SessionCredentials, sent: LocalTime, onTimeout: () => void) {
    this.id = credentials.id.toString('hex');
    this.credentials = credentials;
    this.#config = config;
    this.#contact = sent;
    this.#onTimeout = onTimeout;
    // Every lease and lock of the process listens here.
    setMaxListeners(0, this.signal);
    this.#scheduleCheck();
  }

  get timeoutMs(): number {
    return this.credentials.timeoutMs;
  }

  alive(): boolean {
    if (this.signal.aborted) return false;
    if (ageOf(this.#contact) < this.timeoutMs * RENEW_SHARE) return true;
    for (let sent = this.#keepalive?.nextRenewal(); sent; sent = this.#keepalive?.nextRenewal()) {
      if (sent.monotonic > this.#contact.monotonic) this.connection?.supersede();
      this.confirm(sent);
    }
    if (this.#timeLeft() <= 0) this.#onTimeout();
    return !this.signal.aborted;
  }

  /** Records proof of contact, as of when its request was sent, since the reply may have been long on the way. */
  confirm(sent: LocalTime): void {
    if (sent.monotonic > this.#contact.monotonic) this.#contact = sent;
  }

  /** Sends a transaction. Only a session with ephemeral nodes has something to lose, and so gets a keepalive thread. */
  commit(connection: ServerConnection, ops: Op[]): Promise<ZooKeeperReply> {
    if (!this.#keepalive && ops.some(costOf)) {
      this.#keepalive = new KeepaliveThread(this.#config, this.credentials);
      this.#scheduleCheck();
    }
    return this.#ephemerals.commit(connection, ops);
  }

  end(why: string): void {
    clearTimeout(this.#timer);
    this.#keepalive?.stop();
    this.#controller.abort(new BucketlineError('LEASE_LOST', `ZooKeeper session ${this.id} has ended: ${why}.`));
  }

  #timeLeft(): number {
    return this.timeoutMs * TRUSTED_SHARE - ageOf(this.#contact);
  }

  /** It checks more often than the timeout, because timers do not see the wall clock move. */
  #scheduleCheck(): void {
    const checkMs = this.timeoutMs * CHECK_SHARE;
    const renewAt = Math.max(this.#contact.monotonic + this.timeoutMs * RENEW_SHARE, performance.now() + 2 * checkMs);
    this.#keepalive?.postpone(renewAt, this.connection?.fingerprint);
    clearTimeout(this.#timer);
    this.#timer = setTimeout(
      () => this.alive() && this.#scheduleCheck(),
      Math.max(0, Math.min(this.#timeLeft(), checkMs)),
    ).unref();
  }
}

/** A session ends in one transaction that lists all its ephemeral paths, and one too large for a frame kills servers. */
const MAX_EPHEMERAL_BYTES = 800_000;
/** Each path also takes a length prefix, and may take a sequence suffix. */
const BYTES_PER_PATH = 14;

/** Keeps the ephemeral nodes of one session within what the server can clean up. Its count is never too low. */
class EphemeralBudget {
  readonly #sizes = new Map<string, { bytes: number }>();
  #bytes = 0;
  #addedSinceRecount = 0;
  #recounting = false;

  /** Sends a transaction, unless it would take the session past the limit. */
  async commit(connection: ServerConnection, ops: Op[]): Promise<ZooKeeperReply> {
    const bytes = ops.reduce((sum, op) => sum + costOf(op), 0);
    const full = this.#bytes + bytes > MAX_EPHEMERAL_BYTES;
    if (full || this.#addedSinceRecount > MAX_EPHEMERAL_BYTES / 4) void this.#recount(connection);
    if (full) {
      throw new BucketlineError(
        'OVERLOADED',
        `One ZooKeeper session may hold ${MAX_EPHEMERAL_BYTES} bytes of ephemeral paths. Release some locks, barriers or ` +
          'workers, or spread them over more connections.',
      );
    }
    this.#bytes += bytes;
    this.#addedSinceRecount += bytes;

    const reply = await connection.request({ type: 'multi', ops });
    if (!reply.results && reply.code !== CONNECTION_LOSS) {
      this.#bytes -= bytes;
      return reply;
    }
    for (const [index, op] of ops.entries()) {
      if (op.op === 'delete' && reply.results) this.#forget(op.path);
      if (op.op !== 'create' || !op.ephemeral) continue;
      // A sequential node whose reply was lost has no known name, and stays counted for the rest of the session.
      const path = op.sequential ? reply.results?.[index]?.path : op.path;
      if (path === undefined) continue;
      this.#forget(path);
      this.#sizes.set(path, { bytes: costOf(op) });
    }
    return reply;
  }

  #forget(path: string): void {
    this.#bytes -= this.#sizes.get(path)?.bytes ?? 0;
    this.#sizes.delete(path);
  }

  /** Finds the nodes that other sessions have deleted. */
  async #recount(connection: ServerConnection): Promise<void> {
    if (this.#recounting) return;
    this.#recounting = true;
    this.#addedSinceRecount = 0;
    await Promise.all(
      Array.from(this.#sizes, async ([path, size]) => {
        const { code } = await connection.request({ type: 'stat', path });
        if (code === NO_NODE && this.#sizes.get(path) === size) this.#forget(path);
      }),
    );
    this.#recounting = false;
  }
}

function costOf(op: Op): number {
  return op.op === 'create' && op.ephemeral ? BYTES_PER_PATH + Buffer.byteLength(op.path) : 0;
}
