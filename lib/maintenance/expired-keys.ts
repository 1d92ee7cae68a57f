import { expireShard, oldestKeyAt } from '../storage/idempotency-keys.ts';
import type { Pass } from './duty.ts';

/** A shard with more keys than this is read only when its oldest key is a quarter of a window past its end. */
const SMALL_SHARD = 50;

/** Deletes the idempotency keys whose window has passed. */
export async function expireKeys({ queue, count, signal }: Pass): Promise<void> {
  const { stores, paths, settings } = queue;
  const deadline = queue.deadline(signal);
  const shards = (await stores.zookeeper.children(paths.keys, deadline)) ?? [];
  const nodes = await Promise.all(shards.map((shard) => stores.zookeeper.get(`${paths.keys}/${shard}`, deadline)));
  const now = await queue.now(deadline);

  for (const [index, shard] of shards.entries()) {
    const node = nodes[index];
    if (!node) continue;
    const windows = node.stat.numChildren > SMALL_SHARD ? 1.25 : 1;
    if (oldestKeyAt(node) + windows * settings.dedupeWindowMs > now) continue;
    count('expiredKeys', await expireShard(queue, shard, queue.deadline(signal)));
  }
}
