import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { afterAll, afterEach, beforeAll, expect, test, vi } from 'vitest';
import { connect } from '../../lib/index.ts';
import { call } from '../e2e/deployment.ts';
import { testMainJob } from '../e2e/main-job.ts';
import { testTarget } from '../push/target.ts';
import { scheduledEvent } from './events.ts';
import { SESSION_TIMEOUT_MS, startStack } from './stack.ts';
import { builtCopy, HEAVY_MS, packageService, SETTINGS } from './workspace.ts';

const BINARY = 'application/octet-stream';
let folder;
let stack: Awaited<ReturnType<typeof startStack>>;

beforeAll(async () => {
  folder = await builtCopy();
  stack = await startStack(
    await packageService(folder.path, 'ci', { ...SETTINGS, DEPLOY_ZOOKEEPER: process.env.BUCKETLINE_ZOOKEEPER }),
  );
}, HEAVY_MS);

// In every test, each S3 call must be one that the function's role allows, and no woken drain may fail.
afterEach(() => expect(stack.seen.faults.splice(0)).toEqual([]));

afterAll(async () => {
  await stack?.stop();
  await folder?.remove();
});

const until = (check: () => unknown) => vi.waitUntil(check, { timeout: 40_000, interval: 20 });
const asleep = () => until(() => stack.drain.running() === 0);

testMainJob(() => stack);

test('functions that were frozen for longer than their session work at once, in the same processes', async () => {
  const target = await testTarget();
  await call(stack, 'PUT /queues/frozen', { target: { url: target.url } });
  await call(stack, 'POST /queues/frozen/messages', 'before');
  await target.got(1);
  await asleep();
  await stack.sweep.invoke(scheduledEvent());
  const hosts = [stack.enqueue, stack.api, stack.drain, stack.sweep];
  const coldStarts = hosts.map((host) => host.coldStarts());

  await sleep(2 * SESSION_TIMEOUT_MS);
  await call(stack, 'POST /queues/frozen/messages', 'after');
  await target.got(2);
  await asleep();
  await stack.sweep.invoke(scheduledEvent());
  expect(target.texts()).toEqual(['before', 'after']);
  expect((await call(stack, 'GET /queues/frozen')).stats).toMatchObject({ waiting: 0, inFlight: 0, workers: 0 });
  expect(hosts.map((host) => host.coldStarts())).toEqual(coldStarts);
});

test('a burst on a sleeping deployment makes few wakes, also for a queue called "wake"', async () => {
  const target = await testTarget();
  await call(stack, 'PUT /queues/wake', { target: { url: target.url } });
  await asleep();
  const before = stack.seen.wakes;
  const produce = async () => {
    for (let count = 0; count < 20; count++) await call(stack, 'POST /queues/wake/messages', 'x');
  };
  await Promise.all([produce(), produce(), produce()]);
  await target.got(60);
  expect(stack.seen.wakes - before).toBeGreaterThanOrEqual(1);
  expect(stack.seen.wakes - before).toBeLessThanOrEqual(4);
});

test('a scheduled run hands a backlog over to its successor, and each message is delivered once', async () => {
  await asleep();
  // The target holds the backlog up until a successor has been woken.
  const before = stack.seen.wakes;
  const target = await testTarget(() => stack.seen.wakes > before || sleep(100));
  const bodies = Array.from({ length: 150 }, (_, index) => `${index}`);
  await call(stack, 'PUT /queues/backlog', {});
  await call(stack, 'POST /queues/backlog/batches', { messages: bodies.map((body) => ({ body })) });
  const { servers, root, auth } = stack.zookeeper;
  // The library sends no wake, which leaves the start to the schedule.
  const line = await connect({ zookeeper: servers, root, zookeeperAuth: auth, s3Bucket: stack.s3Bucket });
  await line.queue('backlog').update({ target: { url: target.url, timeoutMs: 2000 } });
  await line.close();

  await stack.drain.invoke(scheduledEvent(), 12_000);
  await target.got(bodies.length);
  await asleep();
  expect(stack.seen.wakes).toBeGreaterThan(before);
  expect(target.texts()).toEqual(bodies);
});

test('the roles allow uploads, leases, replay, dead letters, sweeps and deletion', async () => {
  await call(stack, 'GET /healthz');
  await call(stack, 'PUT /queues/pulled', { ordering: 'none', bucketEntries: 10 });
  const large = randomBytes(700_000);
  const { upload, url, headers } = await call(stack, 'POST /queues/pulled/uploads', { size: large.length });
  await expect(call(stack, `POST /queues/pulled/uploads/${upload}`)).rejects.toThrow(/answered 4/);
  expect((await fetch(url, { method: 'PUT', headers, body: large })).status).toBe(200);
  await call(stack, `POST /queues/pulled/uploads/${upload}`);
  for (let count = 0; count < 24; count++)
    await call(stack, 'POST /queues/pulled/messages', Buffer.from([count]), BINARY);
  await stack.sweep.invoke(scheduledEvent());

  const messages = [];
  await until(async () => {
    const leased = await call(stack, 'POST /queues/pulled/leases', { maxMessages: 25, leaseMs: 600_000 });
    return messages.push(...leased.messages) === 25;
  });
  expect(large.equals(Buffer.from(await (await fetch(messages[0].bodyUrl)).arrayBuffer()))).toBe(true);
  await call(stack, `POST /queues/pulled/leases/${messages.pop().lease}/fail`, { permanent: true });
  for (const { lease } of messages) await call(stack, `POST /queues/pulled/leases/${lease}/ack`);
  expect((await call(stack, 'POST /queues/pulled/replay', {})).count).toBeGreaterThanOrEqual(24);
  await call(stack, 'POST /queues/pulled/purge');
  await call(stack, 'PATCH /queues/pulled', { retainMs: 0 });
  await until(
    async () => (await stack.sweep.invoke(scheduledEvent())) && stack.seen.calls.has('SweepRole DeleteObjects'),
  );
  await call(stack, 'DELETE /queues/pulled');
  expect([...stack.seen.calls]).toEqual(
    expect.arrayContaining([
      'EnqueueRole HeadObject',
      'ApiRole CopyObject',
      'SweepRole PutObject',
      'ApiRole DeleteObjects',
    ]),
  );
});

test('the functions log only JSON, with the figures for the alarms and without a secret', async () => {
  await stack.sweep.invoke(scheduledEvent());
  await until(() => stack.sweep.logs.some((line) => line.includes('_aws')));
  const logs = [stack.enqueue, stack.api, stack.drain, stack.sweep].flatMap((host) => host.logs);
  expect(logs.map((line) => JSON.parse(line))).toContainEqual(
    expect.objectContaining({ FunctionName: 'bucketline-ci-sweep', BlockedGroups: 0 }),
  );
  for (const secret of [stack.adminToken, stack.signingSecret, stack.zookeeper.auth.split(':')[1]]) {
    expect(logs.join('\n')).not.toContain(secret);
  }
});
