import { format } from 'node:util';
import { expect, onTestFinished, test, vi } from 'vitest';
import { testS3, untilEmpty, untilStats } from '../admin/diagnosis-fixture.ts';
import { testLine } from '../harness/line.ts';
import { zookeeperProxy } from '../harness/zookeeper-proxy.ts';

const PRIVATE = 'hush';

/** Failures of a handler, of S3 and of ZooKeeper, and an operator's repairs, with private text wherever it can be. */
async function badDay(logger) {
  const [proxy, s3] = await Promise.all([zookeeperProxy(), testS3()]);
  const stores = { zookeeper: proxy.address, zookeeperAuth: `app:${PRIVATE}`, s3: s3.client({ maxAttempts: 1 }) };
  const line = await testLine({ ...stores, logger });
  onTestFinished(() => line.close({ timeoutMs: 0 }).then(() => proxy.close()));
  const queue = await line.createQueue('orders', { maxAttempts: 2, retryDelayMs: 0 });
  const { id } = await queue.enqueue(`${PRIVATE} is not JSON`, { attributes: { a: PRIVATE }, idempotencyKey: PRIVATE });
  s3.fail(403, { match: 'GetObject', times: 1 });
  // The error of JSON.parse quotes the body.
  const worker = queue.consume(async (message) => JSON.parse(await message.text()));
  await untilStats(queue, { blockedGroups: 1 });
  proxy.cut();
  await untilStats(queue, { blockedGroups: 1 });
  await queue.skip(id);
  await queue.update({ target: { url: `http://127.0.0.1/${PRIVATE}`, headers: { authorization: PRIVATE } } });
  await untilEmpty(queue);
  await worker.stop();
  await line.sweep();
  return id;
}

test('the log names the queue and the message, and holds no body or secret', async () => {
  const entries = [];
  const log = (fields, message) => entries.push({ ...fields, message });
  const id = await badDay({ debug: log, info: log, warn: log, error: log });
  expect(entries.filter((entry) => entry.queue === 'orders' && Object.values(entry).includes(id))).not.toEqual([]);
  expect(entries.map((entry) => format('%o', entry)).filter((text) => text.includes(PRIVATE))).toEqual([]);
});

test('without a logger the library writes nothing but a warning that messages fail', async () => {
  const spies = [
    ...['log', 'info', 'debug', 'warn', 'error'].map((method) => vi.spyOn(console, method)),
    ...[process.stdout, process.stderr].map((stream) => vi.spyOn(stream, 'write')),
  ];
  const warn = vi.spyOn(process, 'emitWarning').mockImplementation(() => {});
  onTestFinished(() => void vi.restoreAllMocks());
  await badDay(undefined);
  expect(spies.flatMap((spy) => spy.mock.calls)).toEqual([]);
  expect(warn).toHaveBeenCalledWith(expect.stringContaining('"orders"'), expect.anything());
  expect(JSON.stringify(warn.mock.calls)).not.toContain(PRIVATE);
});
