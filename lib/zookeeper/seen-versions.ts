import type { ZooKeeperReply, ZooKeeperRequest } from './protocol.ts';
import type { ServerConnection } from './server-connection.ts';
import type { Stat } from './types.ts';

const NODES_KEPT = 16;

/**
 * The newest writes that a session has seen. A backup holds the sessions of its time, and a restored ensemble numbers its
 * transactions on from a new epoch, so the handshake takes it for the same one. Only its znodes show that it went back.
 */
export class SeenVersions {
  readonly #stats = new Map<string, Stat>();
  #newest = 0;

  note(request: ZooKeeperRequest, reply: ZooKeeperReply): void {
    if (request.type === 'get' || request.type === 'stat') this.#note(request.path, reply.stat ?? reply.znode?.stat);
    if (request.type !== 'multi') return;
    for (const [index, { path }] of request.ops.entries()) this.#note(path, reply.results?.[index]?.stat);
  }

  /** Whether a server has an older version of one of those nodes. One that is missing may have been deleted since. */
  async wentBack(connection: ServerConnection): Promise<boolean> {
    const answers = [...this.#stats].map(async ([path, seen]) => {
      const { stat } = await connection.request({ type: 'stat', path });
      if (!stat || stat.mzxid === seen.mzxid) return false;
      // Versions wrap round at 32 bits.
      return stat.mzxid < seen.mzxid || (stat.czxid === seen.czxid && ((stat.version - seen.version) | 0) <= 0);
    });
    return (await Promise.all(answers)).includes(true);
  }

  #note(path: string, stat: Stat | undefined): void {
    if (!stat?.version || stat.mzxid < this.#newest) return;
    this.#newest = stat.mzxid;
    if (this.#stats.set(path, stat).size <= NODES_KEPT) return;
    const [oldest] = [...this.#stats].reduce((a, b) => (b[1].mzxid < a[1].mzxid ? b : a));
    this.#stats.delete(oldest);
  }
}
