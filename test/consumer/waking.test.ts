import { once } from 'node:events';
import { expect, onTestFinished, test } from 'vitest';
import type { Handler, Queue } from '../../lib/index.ts';
import { testLine, until } from '../harness/line.ts';
import { zookeeperProxy } from '../harness/zookeeper-proxy.ts';
import { fill, gate, numbered, settled, testQueue } from './fixture.ts';
import { growthOverRereads } from './rereads.ts';

/** Sooner than the slow re-read, which would hide a lost wake-up. */
const WOKEN_MS = 8000;

test('of 100 idle workers a new message wakes at most two, also right after a burst', {
  timeout: 180_000,
}, async () => {
  const { line, queue, idle } = await testQueue({ ordering: 'none', inlineBytes: 4096 });
  const proxy = await zookeeperProxy();
  onTestFinished(() => proxy.close());
  const options = { root: line.root, zookeeper: proxy.address, sessionTimeoutMs: 30_000 };
  const lines = await Promise.all(numbered(100).map(() => testLine(options)));
  const counters = lines.map((each) => each.stores.zookeeper.counters);
  // The message is held, in a worker that has room left, so that nobody moves in the line.
  let hold = gate();
  hold.open();
  for (const each of lines) each.queue('jobs').consume(() => hold.opened, { concurrency: 2 });

  for (const burst of [1, 30]) {
    await fill(queue, numbered(burst));
    await settled(queue);
    await idle(100);
    let [requests, calm] = [0, 0];
    await until(() => {
      calm = requests === proxy.counts.requests ? calm + 1 : 0;
      requests = proxy.counts.requests;
      return calm > 15;
    });

    const before = counters.map(({ notifications }) => notifications);
    const { notifications } = proxy.counts;
    hold = gate();
    await fill(queue, ['one']);
    await settled(queue, { inFlight: 1 });
    hold.open();
    await settled(queue);
    const woken = counters.filter((counter, index) => counter.notifications > (before[index] as number));
    expect([1, 2]).toContain(woken.length);
    // For each of the two: the log, the claim and the acknowledgement.
    expect(proxy.counts.notifications - notifications).toBeLessThanOrEqual(6);
  }
});

async function inLine(queue: Queue, idle: (count: number) => Promise<unknown>, count: number, handler: Handler) {
  const workers = [];
  while (workers.length < count) await idle(workers.push(queue.consume(handler)));
  return workers;
}

test('the watch passes on as the watchers become busy', async () => {
  const { queue, idle } = await testQueue({ ordering: 'none' });
  let running = 0;
  await inLine(queue, idle, 7, () => new Promise(() => running++));
  for (const count of [1, 2, 3]) {
    await fill(queue, ['one']);
    await until(() => running === count, WOKEN_MS);
  }
  await fill(queue, numbered(4));
  await until(() => running === 7, WOKEN_MS);
  await idle(0);
});

test('the watch passes on when the watchers stop', async () => {
  const { queue, idle } = await testQueue();
  const workers = await inLine(queue, idle, 5, () => {});
  await Promise.all(workers.slice(0, 4).map((worker) => worker.stop()));
  let completed = false;
  void once(workers[4] as never, 'completed').then(() => (completed = true));
  await fill(queue, ['a']);
  await until(() => completed, WOKEN_MS);
});

test("a lost worker's messages are spread over the idle ones, as far as each has room", async () => {
  const { queue, idle, distant } = await testQueue({ ordering: 'none' });
  await fill(queue, numbered(4));
  const far = await distant();
  const lost = far.queue.consume(() => new Promise(() => {}), { concurrency: 4 });
  await settled(queue, { inFlight: 4 });
  const running = [0, 0, 0, 0];
  for (const index of running.keys()) {
    queue.consume(() => new Promise(() => running.splice(index, 1, (running[index] ?? 0) + 1)));
  }
  await idle(4);
  void lost.stop();
  await far.zk.expireSessions();
  await until(() => running.every((count) => count === 1), WOKEN_MS);
});

test('one idle worker watches every partition, and a priority that is new', async () => {
  const { queue, idle } = await testQueue({ ordering: 'group', partitions: 8 });
  let seen = 0;
  queue.consume(() => seen++);
  await Promise.all(numbered(8).map((_, partition) => idle(1, partition)));
  for (const [index, group] of numbered(20).entries()) {
    await queue.enqueue('', { group, priority: index % 3 });
    await until(() => seen === index + 1, WOKEN_MS);
  }
});

test('a busy worker makes one write for each message, and reads next to nothing', async () => {
  const { queue, distant } = await testQueue();
  await fill(queue, numbered(200));
  const far = await distant();
  let ledgerWrites = 0;
  far.zk.onRequest(({ ops }) => {
    if (ops.some(({ path }) => path.endsWith('/ledger'))) ledgerWrites++;
  });
  await far.queue.drain(() => {}, { deadline: Date.now() + 60_000 });
  expect(ledgerWrites).toBe(201);
  expect(far.zk.counts.reads).toBeLessThan(150);
});

test("an idle worker's watches stay flat as it reads again and again", async () => {
  expect(await growthOverRereads(50)).toMatchObject({ watches: 0 });
});
