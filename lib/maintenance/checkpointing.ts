import { chunks } from '../core/chunks.ts';
import { encodeRecord } from '../core/record.ts';
import { subjectOf } from '../storage/checkpoints.ts';
import { newId, padded, redoPrefix } from '../storage/layout.ts';
import { heldUntil, mayDelete, termOf } from '../storage/pairing.ts';
import { parseRedoKey } from '../storage/redo-log.ts';
import { recordOf } from '../storage/snapshot.ts';
import { emptyTrash, type Trash } from '../storage/trash.ts';
import type { Op } from '../zookeeper/index.ts';
import type { Pass } from './duty.ts';

const DELETES_PER_COMMIT = 1000;

/**
 * Stores a checkpoint if the queue has changed, and then empties the trash that it no longer needs. While deleting is held
 * up, that trash waits in S3. It gives whether it made a PUT, which it does not unless `mayWrite`.
 */
export async function checkpoint({ queue, count, dueAt, signal }: Pass, mayWrite: boolean): Promise<boolean> {
  const { zookeeper, s3, pairing, checkpoints } = queue.stores;
  const subject = subjectOf(queue.record);
  // These are listed first, so the checkpoint has the effect of each.
  const redone = (await s3.listAll(redoPrefix(queue), { signal })).map(({ key }) => key);
  const saved = await checkpoints.save(subject, queue.deadline(signal), { mayWrite });
  if (!saved) {
    dueAt(0);
    return false;
  }

  const trash: Trash[] = [];
  const deletes: Op[] = [];
  for (const node of saved.nodes.filter(({ path }) => path.startsWith('/trash/'))) {
    const record = recordOf<Trash>(node);
    if (record.notBefore === undefined || record.notBefore <= queue.clock.earliest()) {
      trash.push(record);
      deletes.push({ op: 'delete', path: subject.root + node.path });
    } else dueAt(record.notBefore);
  }
  const { retainMs } = queue.settings;
  const isFree = mayDelete(saved.pairing, queue.clock.earliest(), retainMs);
  // Like its checkpoints, the calls of its own term are needed by no other ZooKeeper.
  const outdated = redone.filter((key) => isFree || parseRedoKey(key)?.term === termOf(saved.pairing));
  await s3.delete(outdated, { signal });
  if (outdated.length < redone.length) dueAt(heldUntil(saved.pairing, retainMs));
  if (isFree) count('deletedObjects', await emptyTrash(s3, trash, signal));
  else if (trash.length > 0) {
    const name = [padded(heldUntil(saved.pairing, retainMs), 14), termOf(saved.pairing), subject.name, newId()].join(
      '.',
    );
    await s3.put(pairing.keysOf(saved.pairing).trash + name, encodeRecord(trash), queue.deadline(signal));
  }
  // One that is refused was emptied by another sweep, and the next pass takes the rest.
  for (const ops of chunks(deletes, DELETES_PER_COMMIT)) {
    const commit = await zookeeper.commit(ops, queue.deadline(signal));
    if (commit.outcome !== 'committed') dueAt(0);
  }
  return saved.isNew;
}
