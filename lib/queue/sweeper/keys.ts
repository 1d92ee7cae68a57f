import { decodeRecord, encodeRecord } from '../../record.ts';
import type { Wait } from '../../wait.ts';
import type { Op, Znode } from '../../zookeeper/index.ts';
import type { StoredQueue } from '../stored-queue.ts';

const DELETES_PER_COMMIT = 1000;
/** A shard with more keys than this is read only once a good part of it has expired. */
const SMALL_SHARD = 50;

/** No key in a shard is older than this. */
export function oldestKeyAt({ data, stat }: Znode): number {
  return data.length > 0 ? decodeRecord<{ oldest: number }>(data, 'A shard of keys').oldest : stat.ctime;
}

/** Deletes the idempotency keys whose window has passed, and gives their number. */
export async function expireKeys(queue: StoredQueue, signal?: AbortSignal): Promise<number> {
  const { context, paths, settings } = queue;
  const wait = queue.wait(signal);
  const shards = (await context.zookeeper.children(paths.keys, wait)) ?? [];
  const nodes = await Promise.all(shards.map((shard) => context.zookeeper.get(`${paths.keys}/${shard}`, wait)));
  const now = await queue.now(wait);
  let expired = 0;
  for (const [index, shard] of shards.entries()) {
    const node = nodes[index];
    if (!node) continue;
    const windows = node.stat.numChildren > SMALL_SHARD ? 1.25 : 1;
    if (oldestKeyAt(node) + windows * settings.dedupeWindowMs > now) continue;
    expired += await expireShard(queue, shard, queue.wait(signal));
  }
  return expired;
}

/** Gives up at the first refusal, which means that another sweeper or a producer is at work on the same keys. */
export async function expireShard(queue: StoredQueue, shard: string, wait: Wait): Promise<number> {
  const { zookeeper } = queue.context;
  const { keys } = queue.paths;
  const path = `${keys}/${shard}`;
  const { version: settingsVersion, settings } = queue;
  // Read before the keys: every deletion writes it, so it shows whether a key could have been deleted and made again.
  let version = (await zookeeper.stat(keys, wait))?.version;
  const now = await queue.now(wait);
  const names = (await zookeeper.children(path, wait)) ?? [];
  const stats = await Promise.all(names.map((name) => zookeeper.stat(`${path}/${name}`, wait)));
  if (version === undefined) return 0;

  let oldest = Infinity;
  const ops = names.flatMap((name, index): Op[] => {
    const stat = stats[index];
    if (!stat) return [];
    if (stat.mtime + settings.dedupeWindowMs <= now)
      return [{ op: 'delete', path: `${path}/${name}`, version: stat.version }];
    oldest = Math.min(oldest, stat.mtime);
    return [];
  });
  const count = ops.length;
  for (let start = 0; start < count; start += DELETES_PER_COMMIT) {
    const deletes = ops.slice(start, start + DELETES_PER_COMMIT);
    const commit = await queue.commit(
      [{ op: 'set', path: keys, version: version++ }, ...deletes],
      wait,
      settingsVersion,
    );
    if (commit.outcome === 'refused') return start;
  }
  await zookeeper.commit(
    [oldest === Infinity ? { op: 'delete', path } : { op: 'set', path, data: encodeRecord({ oldest }) }],
    wait,
  );
  return count;
}
