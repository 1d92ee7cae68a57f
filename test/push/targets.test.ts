import { setTimeout as sleep } from 'node:timers/promises';
import { expect, onTestFinished, test } from 'vitest';
import { deliveryLimiter } from '../../lib/push/limiter.ts';
import { deliverToTargets } from '../../lib/push/targets.ts';
import { testLine, until } from '../harness/line.ts';
import { zookeeperProxy } from '../harness/zookeeper-proxy.ts';
import { testRuntime } from './runtime.ts';
import { gate, newSecret, testTarget } from './target.ts';

function deliver(runtime, options = {}) {
  const controller = new AbortController();
  const done = deliverToTargets(runtime, { ...options, signal: controller.signal });
  const stop = () => {
    controller.abort();
    return done;
  };
  onTestFinished(stop);
  return stop;
}

test('a target that is set, changed or removed takes effect without a restart', async () => {
  const [line, target] = await Promise.all([testLine(), testTarget()]);
  deliver(testRuntime(line));
  const queue = await line.createQueue('orders');
  await queue.enqueue('1');
  await queue.update({ target: { url: `${target.url}old` } });
  await target.got(1);
  const [first] = await queue.workers();

  await queue.update({ target: { url: `${target.url}new` } });
  await until(async () => (await queue.workers()).every(({ id }) => id !== first.id));
  await queue.enqueue('2');
  await target.got(2);
  expect(target.received.map(({ path }) => path)).toEqual(['/old', '/new']);

  await queue.update({ target: null });
  await until(async () => (await queue.workers()).length === 0);
  await queue.enqueue('3');
  expect(await queue.drain(() => {})).toMatchObject({ completed: 1 });
});

test('a queue that is deleted and made again is served again, with no fault logged', async () => {
  const [line, target] = await Promise.all([testLine(), testTarget()]);
  const runtime = testRuntime(line);
  deliver(runtime);
  for (const [index, body] of ['1', '2'].entries()) {
    const queue = await line.createQueue('orders', { target: { url: target.url } });
    await queue.enqueue(body);
    await target.got(index + 1);
    await line.deleteQueue('orders');
  }
  expect(target.texts()).toEqual(['1', '2']);
  expect(runtime.logs.filter(({ level }) => level === 'error')).toEqual([]);
});

test('a paused queue is served once it is resumed', async () => {
  const [line, target] = await Promise.all([testLine(), testTarget()]);
  const paused = await line.createQueue('paused', { target: { url: target.url } });
  const other = await line.createQueue('other', { target: { url: target.url } });
  await paused.pause();
  await paused.enqueue('held');
  await other.enqueue('free');
  deliver(testRuntime(line));
  await target.got(1);
  await paused.resume();
  await target.got(2);
  expect(target.texts()).toEqual(['free', 'held']);
});

test('a target that hangs holds back no other queue, and gets no more than its concurrency', async () => {
  const line = await testLine();
  const release = gate();
  const [hung, well] = await Promise.all([testTarget(() => release.opened), testTarget()]);
  const first = await line.createQueue('a', { ordering: 'none', target: { url: hung.url, concurrency: 3 } });
  const second = await line.createQueue('b', { target: { url: well.url } });
  const batch = Array.from({ length: 20 }, (_, body) => ({ body }));
  await first.enqueueBatch(batch);
  deliver(testRuntime(line));
  await hung.got(3);
  await second.enqueueBatch(batch);
  await well.got(20);
  expect(hung.received).toHaveLength(3);
  release.open();
  await hung.got(20);
});

test('a target gets no more than its concurrency while its queue passes to a new worker', async () => {
  const line = await testLine();
  const release = gate();
  const [hung, well] = await Promise.all([testTarget(() => release.opened), testTarget()]);
  const queue = await line.createQueue('a', { ordering: 'none', target: { url: hung.url, concurrency: 3 } });
  const batch = Array.from({ length: 20 }, (_, body) => ({ body }));
  await queue.enqueueBatch(batch);
  deliver(testRuntime(line));
  await hung.got(3);
  await queue.update({ handlerTimeoutMs: 600_000 });
  await (await line.createQueue('b', { target: { url: well.url } })).enqueueBatch(batch);
  await well.got(20);
  const atOnce = hung.received.length;
  release.open();
  expect(atOnce).toBe(3);
  await hung.got(20);
});

test('with every slot taken, a message whose handler timeout is running is still sent at once', async () => {
  const line = await testLine();
  const release = gate();
  const [hung, timed] = await Promise.all([testTarget(() => release.opened), testTarget(() => release.opened)]);
  const batch = Array.from({ length: 4 }, (_, body) => ({ body }));
  await (await line.createQueue('a', { ordering: 'none', target: { url: hung.url } })).enqueueBatch(batch);
  deliver(testRuntime(line), { limiter: deliveryLimiter(2) });
  await hung.got(2);
  const settings = { ordering: 'none', handlerTimeoutMs: 600_000, target: { url: timed.url, concurrency: 2 } };
  await (await line.createQueue('b', settings)).enqueueBatch(batch);
  await timed.got(2);
  expect(hung.received).toHaveLength(2);
  release.open();
  await hung.got(4);
});

test('deliveries that wait for a slot go to the new target, not the old one, and spend no attempt', async () => {
  const line = await testLine();
  const release = gate();
  const [old, next] = await Promise.all([testTarget(() => release.opened), testTarget()]);
  const queue = await line.createQueue('a', { ordering: 'none', target: { url: old.url } });
  await queue.enqueueBatch(Array.from({ length: 6 }, (_, body) => ({ body })));
  const runtime = testRuntime(line);
  deliver(runtime, { limiter: deliveryLimiter(2) });
  await old.got(2);
  await queue.update({ target: { url: next.url } });
  await until(async () => (await queue.workers()).length === 2);
  release.open();
  await until(async () => old.received.length + next.received.length === 6);
  expect(next.received.map(({ headers }) => headers['bucketline-attempt'])).toEqual(['1', '1', '1', '1']);
  expect(runtime.logs).toEqual([]);
});

test('with a handler timeout, a new target gets nothing claimed for it while the old one fills the slots', async () => {
  const line = await testLine();
  const release = gate();
  const [old, next] = await Promise.all([testTarget(() => release.opened), testTarget()]);
  const settings = { ordering: 'none', handlerTimeoutMs: 600_000, target: { url: old.url, concurrency: 2 } };
  const queue = await line.createQueue('a', settings);
  await queue.enqueueBatch(Array.from({ length: 4 }, (_, body) => ({ body })));
  deliver(testRuntime(line), { limiter: deliveryLimiter(1) });
  await old.got(2);
  await queue.update({ target: { url: next.url } });
  await sleep(500);
  const { inFlight } = await queue.stats();
  release.open();
  expect(inFlight).toBe(2);
  await next.got(2);
});

test('a new target stops waiting for the old one when the rate limit is removed', async () => {
  const line = await testLine();
  const release = gate();
  const [old, next] = await Promise.all([testTarget(() => release.opened), testTarget()]);
  const target = { url: old.url, concurrency: 1, timeoutMs: 600_000 };
  const queue = await line.createQueue('a', { ordering: 'none', rateLimit: { count: 100, perMs: 1000 }, target });
  await queue.enqueueBatch([{ body: 1 }, { body: 2 }]);
  let listed: string | undefined;
  deliver(testRuntime(line), { onQueues: ([{ settings }]) => (listed = settings.target.url) });
  await old.got(1);
  await queue.update({ target: { url: next.url } });
  await until(() => listed === next.url);
  await queue.update({ rateLimit: null });
  await next.got(1).finally(release.open);
  expect(old.received).toHaveLength(1);
});

test('a refused message comes again no sooner than Retry-After says, and keeps its place', async () => {
  const line = await testLine();
  const times: number[] = [];
  const target = await testTarget((_, response) => {
    if (times.push(Date.now()) === 1) response.writeHead(503, { 'retry-after': '0.6' });
  });
  const queue = await line.createQueue('orders', { retryDelayMs: 1, maxRetryDelayMs: 1, target: { url: target.url } });
  await queue.enqueueBatch([{ body: 'a' }, { body: 'b' }]);
  const runtime = testRuntime(line);
  deliver(runtime);
  const received = await target.got(3);
  expect(received.map(({ body, headers }) => `${body}${headers['bucketline-attempt']}`)).toEqual(['a1', 'a2', 'b1']);
  expect(times[1] - times[0]).toBeGreaterThan(500);
  expect(runtime.logs).toContainEqual(
    expect.objectContaining({ queue: 'orders', messageId: received[0].headers['webhook-id'] }),
  );
});

test('without a signing secret nothing is sent and no attempt is spent', async () => {
  const [line, target] = await Promise.all([testLine(), testTarget()]);
  const queue = await line.createQueue('orders', { maxAttempts: 1, target: { url: target.url } });
  await queue.enqueue('kept');
  const runtime = testRuntime(line, { BUCKETLINE_SIGNING_SECRET: undefined });
  const stop = deliver(runtime);
  await until(() => runtime.logs.length > 0);
  await stop();
  expect(runtime.logs).toMatchObject([{ level: 'error', error: expect.stringContaining('SIGNING_SECRET is not set') }]);
  expect(target.received).toEqual([]);

  deliver(testRuntime(line, { BUCKETLINE_SIGNING_SECRET: newSecret() }));
  expect((await target.got(1))[0].headers['bucketline-attempt']).toBe('1');
});

test('stopping lets a running delivery finish, and leaves no worker behind', async () => {
  const line = await testLine();
  const release = gate();
  const target = await testTarget(() => release.opened);
  const queue = await line.createQueue('orders', { target: { url: target.url } });
  await queue.enqueueBatch([{ body: 'a' }, { body: 'b' }]);
  const stop = deliver(testRuntime(line));
  await target.got(1);
  const stopped = stop();
  release.open();
  await stopped;
  expect(target.texts()).toEqual(['a']);
  expect(await queue.stats()).toMatchObject({ waiting: 1, inFlight: 0, workers: 0 });
});

test('a queue made while ZooKeeper was out of reach is served afterwards', async () => {
  const [line, target, proxy] = await Promise.all([testLine(), testTarget(), zookeeperProxy()]);
  onTestFinished(() => proxy.close());
  const runtime = testRuntime(await testLine({ root: line.root, zookeeper: proxy.address, timeoutMs: 1000 }));
  proxy.down();
  deliver(runtime);
  await (await line.createQueue('orders', { target: { url: target.url } })).enqueue('a');
  await until(() => runtime.logs.length > 0);
  proxy.up();
  await target.got(1);
  expect(target.texts()).toEqual(['a']);
});
