import { posix } from 'node:path';
import type { Deadline } from '../core/deadline.ts';
import { encodeRecord } from '../core/record.ts';
import type { ZooKeeper } from './client.ts';
import { MAX_TRANSACTION_BYTES } from './transaction.ts';
import type { Commit, Op } from './types.ts';

/** How many nodes are listed, and then deleted, at a time. */
const WINDOW = 1_000;

/** Makes a node and its missing parents. Paths are absolute, since the parents of the root may be missing too. */
export async function ensurePath(root: string, path: string, commit: (op: Op) => Promise<Commit>): Promise<void> {
  for (;;) {
    const result = await commit({ op: 'create', path, data: path === root ? encodeRecord({}) : undefined });
    if (result.outcome === 'unknown') continue;
    if (result.outcome === 'committed' || result.reason === 'node-exists') return;
    await ensurePath(root, posix.dirname(path), commit);
  }
}

export async function removeTree(zk: ZooKeeper, path: string, deadline: Deadline): Promise<void> {
  // A follower that has not yet heard of the tree would call it gone.
  if (await zk.stat(path, { ...deadline, fresh: true })) await removeAll(zk, [path], deadline);
}

async function removeAll(zk: ZooKeeper, paths: string[], deadline: Deadline): Promise<void> {
  for (let start = 0; start < paths.length; start += WINDOW) {
    const window = paths.slice(start, start + WINDOW);
    // A refusal means that someone else has added or deleted a node meanwhile, so each try looks again.
    while (!(await tryRemove(zk, window, deadline)));
  }
}

async function tryRemove(zk: ZooKeeper, paths: string[], deadline: Deadline): Promise<boolean> {
  const listings = await Promise.all(paths.map((path) => zk.children(path, deadline)));
  const below = paths.flatMap((path, index) => listings[index]?.map((name) => posix.join(path, name)) ?? []);
  await removeAll(zk, below, deadline);

  const deletes = paths.filter((_, index) => listings[index]).map((path): Op => ({ op: 'delete', path }));
  const commits = await Promise.all(split(zk, deletes).map((ops) => zk.commit(ops, deadline)));
  return commits.every(({ outcome }) => outcome === 'committed');
}

function split(zk: ZooKeeper, ops: Op[]): Op[][] {
  const transactions: Op[][] = [];
  let room = 0;
  for (const op of ops) {
    const bytes = zk.bytesOf(op);
    if (bytes > room) {
      transactions.push([]);
      room = MAX_TRANSACTION_BYTES;
    }
    transactions.at(-1)?.push(op);
    room -= bytes;
  }
  return transactions;
}
