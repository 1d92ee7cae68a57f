import { chunks } from '../core/chunks.ts';
import type { S3Store } from '../s3/index.ts';
import type { Op } from '../zookeeper/index.ts';
import { createRecord, retryOnConflict } from '../zookeeper/records.ts';
import type { QueuePaths } from './layout.ts';
import type { QueueMetadata } from './queue-metadata.ts';

// The latest checkpoint may name an object that the queue no longer needs. So nothing is deleted from S3 at once: it goes
// to the trash, which the sweep empties after the next checkpoint.

const KEYS_PER_ZNODE = 2000;

/** Some S3 keys, and all those of a log that sort before the name of a bucket. */
export interface Trash {
  keys?: string[];
  log?: { prefix: string; before: string };
  /** The keys may still be written until then, so they are not deleted sooner. */
  notBefore?: number;
}

/** Gives the ops that put objects in the trash. They are never refused. */
export function trashOps({ trash }: QueuePaths, { keys = [], log, notBefore }: Trash): Op[] {
  const records: Trash[] = log ? [{ log }] : [];
  for (const some of chunks(keys, KEYS_PER_ZNODE)) records.push({ keys: some, notBefore });
  return records.map((record) => ({ ...createRecord(`${trash}/t-`, record), sequential: true }));
}

/** For objects whose owners are gone already. */
export async function putInTrash(queue: QueueMetadata, keys: string[], signal?: AbortSignal): Promise<void> {
  for (const op of trashOps(queue.paths, { keys })) {
    const deadline = queue.deadline(signal);
    const attempt = async (): Promise<true | undefined> =>
      (await queue.commit([op], deadline)).outcome === 'committed' || undefined;
    await retryOnConflict('put objects in the trash', deadline, attempt);
  }
}

/** Deletes the objects, and gives their number. */
export async function emptyTrash(s3: S3Store, trash: Trash[], signal?: AbortSignal): Promise<number> {
  const named = [...new Set(trash.flatMap(({ keys = [] }) => keys))];
  await s3.delete(named, { signal });
  let deleted = named.length;
  for (const { prefix, before } of trash.flatMap(({ log }) => log ?? [])) {
    // Keys sort as their buckets do, so these come first in the listing.
    for await (const { objects } of s3.list(prefix, { signal })) {
      const keys = objects.map(({ key }) => key).filter((key) => key < prefix + before);
      await s3.delete(keys, { signal });
      deleted += keys.length;
      if (keys.length < objects.length) break;
    }
  }
  return deleted;
}
