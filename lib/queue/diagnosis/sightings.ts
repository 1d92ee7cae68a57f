import { hasCode, messageOf } from '../../errors.ts';
import { sleep, within } from '../../wait.ts';
import type { Lag } from '../ledger/ledger.ts';
import type { StoredFailure } from '../ledger/store.ts';
import type { Partition } from '../partition.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { Head } from './situation.ts';

/** The share of a call's deadline that S3 gets, since the answer is wanted most when S3 is down. */
const S3_SHARE = 1 / 4;

interface Sighting {
  failure?: StoredFailure;
  message?: { id: string; group?: string; attempts?: number };
}

export interface Sightings {
  heads: ReadonlyMap<Lag, Sighting>;
  /** Why S3 could not be used. */
  s3Error?: string;
}

/** Looks up the last error of each head in ZooKeeper, and its message in S3 for as long as S3 answers. */
export async function lookUp(queue: StoredQueue, heads: Head[]): Promise<Sightings> {
  const { payloads, timeoutMs } = queue.context;
  const done = new AbortController();
  // A fetch may be shared with a worker of this process, so it is left to run and only the waiting is cut short.
  const impatience = sleep(timeoutMs * S3_SHARE, done.signal);
  const sight = async ({ partition: index, lag }: Head): Promise<[Lag, Sighting]> => {
    const partition = queue.partitions[index] as Partition;
    const header = partition
      .log(lag.priority)
      .reader.readOne(lag.first, queue.wait())
      .then((message) => message.header, ignoreOutage);
    const [failure, message] = await Promise.all([
      partition.ledger.failure(lag, queue.wait()),
      Promise.race([header, impatience]),
    ]);
    return [lag, { failure, message: message ?? undefined }];
  };
  try {
    // The messages may come from a cache, and so prove nothing about S3.
    const probe = payloads.get(`${queue.prefix}probe`, within(timeoutMs * S3_SHARE)).then(() => undefined, messageOf);
    const [s3Error, ...sighted] = await Promise.all([probe, ...heads.map(sight)]);
    return { heads: new Map(sighted), s3Error };
  } finally {
    done.abort();
  }
}

function ignoreOutage(error: unknown): undefined {
  if (!hasCode(error, 'UNAVAILABLE', 'UNAUTHORIZED')) throw error;
}
