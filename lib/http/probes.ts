import { within } from '../core/deadline.ts';
import { messageOf } from '../core/errors.ts';
import type { Stores } from '../storage/stores.ts';

/** Shorter than a call's usual deadline, because whoever probes gives up on a slow answer. */
const PROBE_MS = 2000;

export interface Probe {
  store: 'ZooKeeper' | 'S3';
  seconds: number;
  /** Why the store gave no answer, if it gave none. */
  error: string | undefined;
}

/** Asks each store for something small. It never throws. */
export function probeStores({ zookeeper, s3 }: Stores): Promise<Probe[]> {
  const deadline = within(PROBE_MS);
  return Promise.all([
    probe('ZooKeeper', () => zookeeper.stat('/', { ...deadline, fresh: true })),
    probe('S3', () => s3.get('healthz', deadline)),
  ]);
}

async function probe(store: Probe['store'], ask: () => Promise<unknown>): Promise<Probe> {
  const start = performance.now();
  const error = await ask().then(() => undefined, messageOf);
  return { store, seconds: (performance.now() - start) / 1000, error };
}
