import type { Diagnosis } from '../diagnosis.ts';
import { survey } from '../stats.ts';
import type { StoredQueue } from '../stored-queue.ts';
import { assess, shortlist } from './assess.ts';
import { explain } from './explain.ts';
import { deadErrorsSince, lookUp, probeS3, readQueue } from './read.ts';

/** A listing passes the survey that it has made for its figures, and a probe that its queues share. */
export async function why(
  { queue, partitions, objects, deadLetters }: StoredQueue,
  hungAfterMs: number,
  surveying = survey(partitions, queue.deadline()),
  probe = probeS3,
): Promise<Diagnosis> {
  const [read, mismatch] = await Promise.all([
    readQueue(queue, surveying, objects, deadLetters, queue.deadline()),
    queue.stores.pairing.noted(queue.deadline()),
  ]);
  const queueState = { ...read, mismatch };
  const assessment = assess(queueState, hungAfterMs);
  // An empty queue is not held up by S3, and a dashboard that watches one should cost no requests.
  const isEmpty = assessment.waiting + assessment.inFlight === 0;
  const details = isEmpty ? { heads: new Map() } : await lookUp(queue, partitions, shortlist(assessment), probe);
  const { failingSince } = assessment;
  const deadErrors =
    failingSince === undefined ? [] : await deadErrorsSince(deadLetters, failingSince, queue.deadline());
  return explain(queueState, assessment, { ...details, deadErrors }, hungAfterMs);
}
