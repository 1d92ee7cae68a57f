import { expect, test } from 'vitest';
import { LIMITS } from '../../lib/core/limits.ts';
import { until } from '../harness/line.ts';
import { drained, fill, HOUR_MS, numbered, testQueue } from './fixture.ts';

test('a full ledger of long retries is moved out by a worker that did not see them fail', async () => {
  const { queue, distant } = await testQueue({ ordering: 'none', retryDelayMs: HOUR_MS });
  await fill(queue, [...numbered(LIMITS.activeGroups), 'good']);
  const first = await distant({ timeoutMs: 20_000 });
  first.s3.fail(403, { match: 'PutObject' });
  const worker = first.queue.consumeBatch(() => Promise.reject(new Error('Down')), { maxMessages: 1000 });
  let failed = 0;
  worker.on('failed', () => failed++);
  await until(() => failed === LIMITS.activeGroups);
  await worker.stop();
  expect(await drained(queue)).toEqual(['good']);
});
