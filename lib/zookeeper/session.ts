import { setMaxListeners } from 'node:events';
import { BucketlineError } from '../core/errors.ts';
import type { SessionCredentials } from './client-adapter.ts';
import { ageOf, type LocalTime } from './clock.ts';
import { CONNECTION_LOSS, NO_NODE, type ZooKeeperReply } from './protocol.ts';
import type { ServerConnection } from './server-connection.ts';
import type { Op, Session } from './types.ts';

/** The rest of the timeout is a margin for a late timer, and for clocks that run at different rates. */
const TRUSTED_SHARE = 0.95;

/** A session lasts for as long as the server cannot have expired it: one timeout from the last proof of contact. */
export class LiveSession implements Session {
  readonly id: string;
  readonly signal: AbortSignal;
  readonly credentials: SessionCredentials;
  readonly ephemerals = new EphemeralBudget();
  readonly #controller = new AbortController();
  readonly #onLapse: () => void;
  #contact: LocalTime;
  #timer: NodeJS.Timeout | undefined;

  /** `onLapse` must call `end`. */
  constructor(credentials: SessionCredentials, sent: LocalTime, onLapse: () => void) {
    this.id = credentials.id.toString('hex');
    this.signal = this.#controller.signal;
    this.credentials = credentials;
    this.#contact = sent;
    this.#onLapse = onLapse;
    // Every lease and lock of the process listens here.
    setMaxListeners(0, this.signal);
    this.#schedule();
  }

  get timeoutMs(): number {
    return this.credentials.timeoutMs;
  }

  alive(): boolean {
    if (!this.signal.aborted && this.#timeLeft() <= 0) this.#onLapse();
    return !this.signal.aborted;
  }

  /** Records proof of contact, as of when its request was sent, since the reply may have been long on the way. */
  confirm(sent: LocalTime): void {
    if (sent.monotonic > this.#contact.monotonic) this.#contact = sent;
  }

  end(why: string): void {
    clearTimeout(this.#timer);
    this.#controller.abort(new BucketlineError('LEASE_LOST', `ZooKeeper session ${this.id} has ended: ${why}.`));
  }

  #timeLeft(): number {
    return this.timeoutMs * TRUSTED_SHARE - ageOf(this.#contact);
  }

  /** Looks more often than the timeout, because timers do not see the wall clock move. */
  #schedule(): void {
    const delayMs = Math.max(0, Math.min(this.#timeLeft(), this.timeoutMs / 10));
    this.#timer = setTimeout(() => this.alive() && this.#schedule(), delayMs);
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
