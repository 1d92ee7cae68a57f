import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test, vi } from 'vitest';
import { until } from '../harness/line.ts';
import { numbers } from '../harness/queue.ts';
import { gate, HOUR_MS, testQueue } from './fixture.ts';

test('while a large body is copied for its dead letter, other messages die and run', async () => {
  const { queue, payloads } = await testQueue({ ordering: 'none', maxAttempts: 1 });
  const { copy } = payloads;
  const [copying, release] = [gate(), gate()];
  payloads.copy = async (...call) => {
    copying.open();
    await release.opened;
    return copy.apply(payloads, call);
  };
  queue.consume(() => Promise.reject(new Error('No')), { concurrency: 4 }).on('failed', () => {});
  await queue.enqueue(Buffer.alloc(1_000_000));
  await copying.opened;
  await queue.enqueueBatch(numbers(20).map(() => ({ body: Buffer.alloc(500_000) })));
  await until(async () => (await queue.stats()).dead === 20);
  release.open();
  await until(async () => (await queue.stats()).dead === 21);
  expect(await queue.stats()).toMatchObject({ waiting: 0, inFlight: 0 });
});

test('copies of large bodies that no dead letter came of are abandoned, with those made beside them', async () => {
  const { queue, payloads, stored } = await testQueue({ ordering: 'none', maxAttempts: 1 });
  await queue.enqueueBatch(numbers(3).map(() => ({ body: Buffer.alloc(600_000) })));
  vi.spyOn(payloads, 'copy').mockRejectedValueOnce(new Error('The copy failed.'));
  const worker = queue.consume(() => Promise.reject(new Error('No')), { concurrency: 3 });
  worker.on('failed', () => {}).on('error', () => {});
  await until(async () => (await queue.stats()).dead === 3);
  await worker.stop();
  const intents = await stored.objects.expiries({});
  expect(intents).not.toEqual([]);
  for (const { expiresAt } of intents) expect(expiresAt).toBeLessThan(Date.now() + HOUR_MS / 4);
});

test('a copier makes no copy once it is disposed of, since nothing would abandon it', async () => {
  const { stored } = await testQueue();
  const copier = stored.objects.copier();
  await copier[Symbol.asyncDispose]();
  await expect(copier.duplicate({ header: { object: 'a', size: 1 } })).rejects.toThrow(/ended/);
  expect(await stored.objects.expiries({})).toEqual([]);
});

test('the sweeper waits longer for the abandoned copy of a larger body', async () => {
  const { stored, payloads } = await testQueue();
  vi.spyOn(payloads, 'copy').mockRejectedValue(new Error('No answer.'));
  const copier = stored.objects.copier();
  for (const size of [2 ** 20, 5 * 2 ** 30])
    await expect(copier.duplicate({ header: { object: 'a', size } })).rejects.toThrow('No answer.');
  await copier[Symbol.asyncDispose]();
  const minutes = (await stored.objects.expiries({})).map(({ expiresAt }) => (expiresAt - Date.now()) / 60_000);
  expect(minutes.map(Math.round).sort((a, b) => a - b)).toEqual([2, 17]);
});

test('a caller that has given up does not wait until its copies are abandoned', async () => {
  const { stored, payloads } = await testQueue();
  const [stop, release] = [new AbortController(), gate()];
  vi.spyOn(payloads, 'copy').mockResolvedValue(true);
  const abandon = vi.spyOn(stored.objects, 'abandon').mockReturnValue(release.opened);
  const copier = stored.objects.copier(stop.signal);
  await copier.duplicate({ header: { object: 'a', size: 1 } });
  stop.abort();
  await copier[Symbol.asyncDispose]();
  await until(() => abandon.mock.calls.length === 1);
  release.open();
});

test('large messages become dead letters a few megabytes at a time, and claims wait for that', async () => {
  const { queue, stored } = await testQueue({ ordering: 'none', maxAttempts: 1 });
  await queue.enqueueBatch(numbers(80).map(() => ({ body: Buffer.alloc(500_000) })));
  const { s3 } = stored.queue.stores;
  const { put } = s3;
  const runs = [];
  let [failed, mostWaiting] = [0, 0];
  s3.put = async (key, bytes, ...more) => {
    if (key.endsWith('.dead')) {
      await sleep(100);
      mostWaiting = Math.max(mostWaiting, failed - runs.reduce((sum, letters) => sum + letters, 0));
      runs.push(Math.floor(bytes.length / 500_000));
    }
    return put.call(s3, key, bytes, ...more);
  };
  queue.consume(() => Promise.reject(new Error(`No ${failed++}`)), { concurrency: 12 }).on('failed', () => {});
  await until(async () => (await queue.stats()).dead === 80);
  expect(Math.max(...runs)).toBeLessThanOrEqual(8);
  expect(mostWaiting).toBeLessThanOrEqual(8 + 2 * 12);
});
