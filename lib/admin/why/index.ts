import * as z from 'zod';
import { MINUTE_MS } from '../../core/limits.ts';
import type { Partition } from '../../ledger/partition.ts';
import type { Objects } from '../../storage/objects.ts';
import type { QueueMetadata } from '../../storage/queue-metadata.ts';
import type { Diagnosis } from '../diagnosis.ts';
import { assess, shortlist } from './assess.ts';
import { explain } from './explain.ts';
import { lookUp, readQueue } from './read.ts';

export const whyOptionsSchema = z.lazy(() =>
  z.strictObject({
    /** How long a handler may run before it is taken for hung. Only you know how long your jobs are. */
    hungAfterMs: z.int().min(0).default(MINUTE_MS),
  }),
);

export type WhyOptions = z.input<typeof whyOptionsSchema>;

export async function why(
  queue: QueueMetadata,
  partitions: Partition[],
  objects: Objects,
  hungAfterMs: number,
): Promise<Diagnosis> {
  const queueState = await readQueue(queue, partitions, objects, queue.deadline());
  const assessment = assess(queueState, hungAfterMs);
  // An empty queue is not held up by S3, and a dashboard that watches one should cost no requests.
  const isEmpty = assessment.waiting + assessment.inFlight === 0;
  const details = isEmpty ? { heads: new Map() } : await lookUp(queue, partitions, shortlist(assessment));
  return explain(queueState, assessment, details, hungAfterMs);
}
