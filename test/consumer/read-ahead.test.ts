import { expect, test } from 'vitest';
import { until } from '../harness/line.ts';
import { numbers, oneByOne, proxiedQueue } from '../harness/queue.ts';
import { gate, HOUR_MS } from './fixture.ts';

test('a lone worker fetches what arrives while its handler is busy, once each and only so far ahead', async () => {
  const { s3, queue, direct } = await proxiedQueue();
  const fetched = () => s3.requests.filter(({ method, key }) => method === 'GET' && /\/0\/0\//.test(key));
  const busy = gate();
  const seen = [];
  queue.consume(async (message) => {
    seen.push(await message.text());
    await busy.opened;
  });
  await direct.enqueue('0');
  await until(() => seen.length === 1);

  await oneByOne(direct, numbers(79, 1));
  await until(() => fetched().length >= 64);
  expect([seen.length, fetched().length]).toEqual([1, 64]);
  busy.open();
  await until(() => seen.length === 80);
  expect(seen).toEqual(numbers(80));
  expect(fetched().length).toBe(80);
});

test('a worker does not fetch what its own connection has just written', async () => {
  const { s3, queue } = await proxiedQueue();
  const seen = [];
  queue.consume(async (message) => void seen.push(await message.text()));
  await queue.enqueue('first');
  await until(() => seen.length === 1);

  const before = s3.requests.length;
  // The batch has several blocks, and its repeat is left out of the segment's messages.
  const bodies = numbers(100).map((number) => number.padEnd(1000));
  await queue.enqueueBatch([bodies[0], ...bodies].map((body) => ({ body, idempotencyKey: body.trim() })));
  await until(() => seen.length === 101);
  expect(seen).toEqual(['first', ...bodies]);
  expect(s3.requests.slice(before).filter(({ method, key }) => method === 'GET' && /\/0\/0\//.test(key))).toEqual([]);
});

test("a new message's entry is asked for before its claim is written, so that its GET does not wait for that", async () => {
  const { zk, queue, direct, travelTo } = await proxiedQueue();
  // In a new hour the message would have a new bucket, which takes more reads to find.
  await travelTo(Math.ceil(Date.now() / HOUR_MS) * HOUR_MS + 60_000);
  const order = [];
  let handled = 0;
  queue.consume(() => void handled++);
  await queue.enqueue('first');
  await until(async () => handled === 1 && (await direct.stats()).inFlight === 0);

  zk.onRequest(({ path, ops }) => {
    if (path?.includes('/e-')) order.push('entry');
    if (ops.some(({ path }) => path.endsWith('/ledger'))) order.push('claim');
  });
  await queue.enqueue('second');
  await until(() => handled === 2);
  expect(order.slice(0, 2)).toEqual(['entry', 'claim']);
});
