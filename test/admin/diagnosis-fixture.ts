import { onTestFinished } from 'vitest';
import { PermanentError } from '../../lib/index.ts';
import { until } from '../harness/line.ts';
import { s3Proxy } from '../harness/s3-proxy.ts';

export async function testS3() {
  const proxy = await s3Proxy();
  onTestFinished(() => proxy.close());
  return proxy;
}

export const inGroups = (count) => Array.from({ length: count }, (_, index) => ({ body: 'x', group: `g${index}` }));

/** A worker that fails every message for good until `mend` is called. */
export function brokenWorker(queue, error = 'No such customer') {
  let isBroken = true;
  const handler = () => {
    if (isBroken) throw new PermanentError(error);
  };
  const worker = queue.consume(handler, { concurrency: 50 });
  const mend = () => {
    isBroken = false;
  };
  return { worker, mend };
}

export function untilStats(queue, wanted, timeout = undefined) {
  return until(async () => {
    const stats = await queue.stats();
    return Object.entries(wanted).every(([name, value]) => stats[name] === value);
  }, timeout);
}

export const untilEmpty = (queue, timeout = undefined) => untilStats(queue, { waiting: 0, inFlight: 0 }, timeout);
