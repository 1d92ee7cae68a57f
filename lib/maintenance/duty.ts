import type { Endings } from '../consumer/endings.ts';
import type { SweepResult } from '../core/types.ts';
import type { Partition } from '../ledger/partition.ts';
import type { Log } from '../storage/log.ts';
import type { Objects } from '../storage/objects.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
/** What a duty gets for one queue. */
export interface Pass {
  queue: QueueMetadata;
  /** Each partition, with the logs that it had when the pass began. */
  partitions: { partition: Partition; logs: Log[] }[];
  objects: Objects;
  endings: Endings;
  /** Adds to the sweep's result. A duty counts as it goes, so that a pass that is cut short reports what it did. */
  count(name: keyof SweepResult, amount: number): void;
  signal: AbortSignal;
}

/** One pass of one kind of housekeeping over one queue. It must be safe to repeat, to cut short and to run twice at once. */
export type Duty = (pass: Pass) => Promise<void>;
