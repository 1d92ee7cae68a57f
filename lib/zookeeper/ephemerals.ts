import { BucketlineError } from '../core/errors.ts';
import { CONNECTION_LOSS, NO_NODE } from './codes.ts';
import type { Connection } from './connection.ts';
import type { Reply } from './packets.ts';
import type { Op } from './types.ts';

/** A session ends in one transaction that lists all its ephemeral paths, and one too large for a frame kills servers. */
const MAX_BYTES = 800_000;
/** A length prefix, and room for a sequence suffix. */
const BYTES_PER_PATH = 14;

/** Keeps the ephemeral nodes of one session within what the server can clean up. It may count high, never low. */
export class Ephemerals {
  readonly #sizes = new Map<string, { bytes: number }>();
  #bytes = 0;
  #addedSinceRecount = 0;
  #recounting = false;

  /** Sends a transaction, unless it would take the session past the limit. */
  async commit(connection: Connection, ops: Op[]): Promise<Reply> {
    const bytes = ops.reduce((sum, op) => sum + costOf(op), 0);
    const full = this.#bytes + bytes > MAX_BYTES;
    if (full || this.#addedSinceRecount > MAX_BYTES / 4) void this.#recount(connection);
    if (full) {
      throw new BucketlineError(
        'OVERLOADED',
        `One ZooKeeper session may hold ${MAX_BYTES} bytes of ephemeral paths. Release some locks, barriers or ` +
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
  async #recount(connection: Connection): Promise<void> {
    if (this.#recounting) return;
    this.#recounting = true;
    this.#addedSinceRecount = 0;
    await Promise.all(
      Array.from(this.#sizes, async ([path, size]) => {
        const { code } = await connection.request({ type: 'stat', path, watch: false });
        if (code === NO_NODE && this.#sizes.get(path) === size) this.#forget(path);
      }),
    );
    this.#recounting = false;
  }
}

function costOf(op: Op): number {
  return op.op === 'create' && op.ephemeral ? BYTES_PER_PATH + Buffer.byteLength(op.path) : 0;
}
