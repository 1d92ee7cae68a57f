import type { Objects } from '../storage/objects.ts';
import { PartitionLogs } from '../storage/partition-logs.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { SegmentCache } from '../storage/segment-cache.ts';
import type { LostLease } from './settle.ts';
import { LedgerStore } from './store.ts';
/** A partition's logs, with the ledger that says what has become of their messages. */
export class Partition extends PartitionLogs {
  readonly ledger: LedgerStore = new LedgerStore(this.queue, this.paths);
  /** The leases that this connection's workers lost with their session. Its next consumer here hands them back. */
  readonly lostLeases = new Set<LostLease>();
}

export function partitionsOf(queue: QueueMetadata, objects: Objects, cache: SegmentCache): Partition[] {
  return Array.from({ length: queue.settings.partitions }, (_, index) => new Partition(queue, index, objects, cache));
}
