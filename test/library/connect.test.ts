import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { expect, onTestFinished, test, vi } from 'vitest';
import { connect } from '../../lib/index.ts';
import { openLine, testLine, testRoot } from '../harness/line.ts';
import { codeOf, drained, numbers } from '../harness/queue.ts';
import { zookeeperProxy } from '../harness/zookeeper-proxy.ts';

test('close() lets enqueues finish, and the process then exits, whatever its wall clock says', async () => {
  const line = await testLine();
  const queue = await line.createQueue('q', { inlineBytes: 4096 });
  await queue.enqueue('0');
  const program = `
    import { connect } from ${JSON.stringify(new URL('../../lib/index.ts', import.meta.url))};
    const now = Date.now;
    const line = await connect({ root: ${JSON.stringify(line.root)} });
    const idle = await line.createQueue('idle');
    await idle.enqueue(new Blob(['through S3']), { delayMs: 86_400_000 });
    idle.consume(() => {});
    line.watchQueues(() => {});
    Date.now = () => now() - 3 * 86_400_000;
    await line.queue('q').enqueue('1');
    line.queue('q').enqueue('2');
    await line.close();`;
  const args = ['--import', 'tsx', '--input-type=module', '--eval', program];
  expect((await promisify(execFile)(process.execPath, args, { timeout: 55_000 })).stderr).toBe('');
  await queue.enqueue('3');
  const seen = await drained(queue, async ({ text, enqueuedAt }) => [await text(), Date.now() - enqueuedAt < 600_000]);
  expect(seen).toEqual(numbers(4).map((text) => [text, true]));
});

test('a closed connection refuses an enqueue', async () => {
  const line = await testLine();
  const queue = await line.createQueue('q');
  await queue.enqueue('a');
  await line.close();
  expect(await codeOf(queue.enqueue('b'))).toBe('UNAVAILABLE');
});

test('connect() is UNAVAILABLE when ZooKeeper is down', async () => {
  const proxy = await zookeeperProxy();
  onTestFinished(() => proxy.close());
  proxy.down();
  expect(await codeOf(connect({ zookeeper: proxy.address, timeoutMs: 200 }))).toBe('UNAVAILABLE');
});

test('the environment may have white space, and a missing or wrong variable is named', async () => {
  onTestFinished(() => void vi.unstubAllEnvs());
  const root = testRoot();
  vi.stubEnv('BUCKETLINE_ROOT', ` ${root}/\r`);
  const line = await openLine();
  await line.close();
  expect(line.stores.zookeeper.root).toBe(root);
  vi.stubEnv('BUCKETLINE_S3_BUCKET', ' ');
  await expect(connect()).rejects.toThrow(/Set BUCKETLINE_S3_BUCKET/);
  vi.stubEnv('BUCKETLINE_TIMEOUT_MS', '10s');
  await expect(connect()).rejects.toThrow(/BUCKETLINE_TIMEOUT_MS/);
});
