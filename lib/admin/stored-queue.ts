import type { Partition } from '../ledger/partition.ts';
import type { DeadLetters } from '../storage/messages/dead-letters.ts';
import type { Objects } from '../storage/messages/objects.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';

/** A queue, and the places where its messages and their bodies are kept. */
export interface StoredQueue {
  queue: QueueMetadata;
  partitions: Partition[];
  deadLetters: DeadLetters;
  objects: Objects;
}
