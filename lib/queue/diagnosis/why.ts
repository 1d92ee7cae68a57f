import * as z from 'zod';
import { MINUTE_MS } from '../limits.ts';
import type { StoredQueue } from '../stored-queue.ts';
import { explain } from './explain.ts';
import { readQueue } from './reading.ts';
import { lookUp } from './sightings.ts';
import { assess, shortlist } from './situation.ts';
import type { Diagnosis } from './types.ts';

export const whyOptionsSchema = z.lazy(() =>
  z.strictObject({
    /** How long a handler may run before it is taken for hung. Only you know how long your jobs are. */
    hungAfterMs: z.int().min(0).default(MINUTE_MS),
  }),
);

export type WhyOptions = z.input<typeof whyOptionsSchema>;

export async function why(queue: StoredQueue, hungAfterMs: number): Promise<Diagnosis> {
  const reading = await readQueue(queue, queue.wait());
  const situation = assess(reading, hungAfterMs);
  // An empty queue is not held up by S3, and a dashboard that watches one should cost no requests.
  const isEmpty = situation.waiting + situation.inFlight === 0;
  const sightings = isEmpty ? { heads: new Map() } : await lookUp(queue, shortlist(situation));
  return explain(reading, situation, sightings, hungAfterMs);
}
