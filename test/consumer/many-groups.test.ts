import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test, vi } from 'vitest';
import { TIMING } from '../../lib/consumer/timing.ts';
import { PermanentError, RateLimited, RetryAfter } from '../../lib/index.ts';
import { COPYING } from '../../lib/ledger/lag.ts';
import { PARKING } from '../../lib/ledger/parking.ts';
import { until } from '../harness/line.ts';
import { numbers, override } from '../harness/queue.ts';
import { HOUR_MS, settled, testQueue } from './fixture.ts';

/** `each` messages for each of some groups, taking turns. A body begins with its place in its group. */
function interleaved(groups, each, { from = 0, size = 0 } = {}) {
  return numbers(each, from).flatMap((place) => groups.map((group) => ({ group, body: place.padEnd(size) })));
}

/** Collects each group's places, as they are finished. */
function recorder() {
  const seen = new Map();
  const record = async ({ group, text }) => {
    const place = (await text()).trim();
    seen.set(group, [...(seen.get(group) ?? []), place]);
  };
  return { seen, record };
}

function bytesRead(s3) {
  const read = { bytes: 0 };
  const { get } = s3;
  s3.get = async (...call) => {
    const bytes = await get.apply(s3, call);
    read.bytes += bytes?.length ?? 0;
    return bytes;
  };
  return read;
}

test('thousands of blocked groups leave the ledger, hold their later messages back, and stop no other', async () => {
  const { queue, line, stored, tree, elsewhere } = await testQueue({ ordering: 'group' });
  const bad = numbers(3500).map((number) => `bad ${number}`);
  await queue.enqueueBatch(interleaved(bad, 1));
  await queue.drainBatch(() => Promise.reject(new PermanentError('No')), { maxMessages: 500 });
  await queue.enqueueBatch(interleaved([...bad.slice(0, 700), 'good'], 2, { from: 1 }));

  const { seen, record } = recorder();
  await (await elsewhere()).drain(record, { concurrency: 10 });
  expect([...seen]).toEqual([['good', ['1', '2']]]);
  await line.sweep();
  const znodes = await tree();
  expect(znodes.find(({ path }) => path === stored.partitions[0].paths.ledger).bytes).toBeLessThan(1000);
  expect(znodes.length).toBeLessThan(100);
  expect(await queue.stats()).toMatchObject({ blockedGroups: 3500, waiting: 4900 });

  expect(await queue.retry()).toBe(3500);
  await queue.drain(record, { concurrency: 200 });
  expect(bad.map((group) => seen.get(group).join())).toEqual(bad.map((_, index) => (index < 700 ? '0,1,2' : '0')));
  expect(await queue.stats()).toMatchObject({ blockedGroups: 0, waiting: 0 });
});

test('several workers park and recall the same groups, and each message is finished once, in order', async () => {
  const { queue, elsewhere } = await testQueue({ ordering: 'group', retryDelayMs: 150, maxRetryDelayMs: 300 });
  const groups = numbers(120);
  const { seen, record } = recorder();
  for (const worker of [queue, await elsewhere(), await elsewhere()]) {
    const handler = async (message) => {
      const fails = (Number(message.group) + Number(await message.text())) % 3;
      if (message.attempt <= fails) throw new Error('Not yet');
      await record(message);
    };
    worker.consume(handler, { concurrency: 20 }).on('failed', () => {});
  }
  for (let from = 0; from < 6; from += 2) await queue.enqueueBatch(interleaved(groups, 2, { from }));
  await settled(queue);
  expect(groups.map((group) => seen.get(group))).toEqual(groups.map(() => numbers(6)));
});

/** A queue of so many messages 'old' that have failed and are due again, and behind them so many 'new'. */
async function withDueRetries({ old, fresh }) {
  const { queue } = await testQueue({ ordering: 'none', retryDelayMs: HOUR_MS });
  await queue.enqueueBatch(numbers(old).map(() => ({ body: 'old' })));
  await queue.drainBatch((messages) => ({ failed: messages.map(({ id }) => id) }), { maxMessages: old });
  await queue.retry();
  await queue.enqueueBatch(numbers(fresh).map(() => ({ body: 'new' })));
  return queue;
}

test('parked retries that are all due take only a small share of a slow handler from new messages', async () => {
  const queue = await withDueRetries({ old: 200, fresh: 48 });
  const seen = [];
  await queue.drain(async ({ text }) => void seen.push(await text()));
  expect(seen).toHaveLength(248);
  // The ledger keeps 16 of the failed messages, and those go first.
  expect(seen.lastIndexOf('new')).toBeLessThan(16 + 48 + 5);
  expect(seen.lastIndexOf('new')).toBeGreaterThan(16 + 48);
});

test.each([
  ['fail again stop at their allowance', true, 2],
  ['succeed go on past their allowance', false, 10],
])('while new messages wait, parked retries that %s', async (_, failsAgain, expected) => {
  override(PARKING, { retryEveryMs: HOUR_MS, burst: 2 });
  const queue = await withDueRetries({ old: 60, fresh: 155 });
  const seen = [];
  await queue.drain(async ({ text }) => {
    seen.push(await text());
    if (failsAgain && seen.length > 16 && seen.at(-1) === 'old') throw new Error('Still down');
  });
  expect(seen.slice(16, seen.lastIndexOf('new')).filter((body) => body === 'old')).toHaveLength(expected);
});

/** Starts so many messages together, and pauses the queue before they throw, so that none comes back yet. */
async function failAndPause(queue, count, errorFor) {
  let started = 0;
  const paused = until(() => started === count).then(() => queue.pause());
  const fail = async (message) => {
    started++;
    await paused;
    throw errorFor(message);
  };
  const worker = queue.consume(fail, { concurrency: count }).on('failed', () => {});
  await paused;
  await settled(queue, { waiting: count, inFlight: 0 });
  await worker.stop();
}

test('due retries of a lower priority neither start nor use up the share of a higher one', async () => {
  override(PARKING, { retryEveryMs: HOUR_MS, burst: 2 });
  const { queue } = await testQueue({ ordering: 'none' });
  await queue.enqueueBatch(numbers(60).map(() => ({ body: 'low' })));
  await queue.enqueueBatch(numbers(10).map(() => ({ body: 'high', priority: 5 })));
  // The low ones are due first.
  await failAndPause(queue, 70, ({ priority }) => new RetryAfter(priority === 0 ? 500 : 1500));
  await queue.enqueueBatch(numbers(250).map(() => ({ body: 'new', priority: 5 })));
  await sleep(1600);
  await queue.resume();
  const seen = [];
  await queue.drain(async ({ text }) => void seen.push(await text()));
  expect(seen).toHaveLength(320);
  expect(seen.slice(0, seen.lastIndexOf('new')).filter((body) => body !== 'new')).toEqual(Array(10).fill('high'));
});

test('groups that were only held back are not limited to the allowance of those that fail', async () => {
  override(PARKING, { retryEveryMs: HOUR_MS, burst: 2, keptHolds: { withinMs: 0, backlogs: 0 } });
  const { queue } = await testQueue({ ordering: 'group' });
  await queue.enqueueBatch(numbers(60).map((group) => ({ body: 'held', group })));
  await failAndPause(queue, 60, () => new RateLimited(1500));
  await queue.enqueueBatch(numbers(155).map((number) => ({ body: 'new', group: `new ${number}` })));
  await sleep(1600);
  await queue.resume();
  const seen = [];
  await queue.drain(async ({ text }) => void seen.push(await text()));
  expect(seen.slice(0, seen.lastIndexOf('new')).filter((body) => body === 'held').length).toBeGreaterThan(16 + 5);
});

test('a parked retry wakes an idle worker at its time, and not before', async () => {
  const { queue } = await testQueue({ ordering: 'none' });
  await queue.enqueueBatch(numbers(60).map((body) => ({ body })));
  const dueAt = new Map();
  const early = [];
  const handler = ({ id, attempt }) => {
    if (attempt > 1) return void early.push(Date.now() < dueAt.get(id));
    // The ledger keeps the soonest retries, so the later of these are parked.
    const delayMs = dueAt.size % 2 ? HOUR_MS : 300 + 10 * dueAt.size;
    dueAt.set(id, Date.now() + delayMs - 20);
    throw new RetryAfter(delayMs);
  };
  queue.consume(handler, { concurrency: 60 }).on('failed', () => {});
  await until(() => early.length === 30);
  expect(early).not.toContain(true);
  await settled(queue, { waiting: 30, inFlight: 0 });
  expect(await queue.nextDueMs()).toBeGreaterThan(HOUR_MS / 2);
});

test('groups that catch up one after another read their own messages, not the whole log each', async () => {
  override(COPYING, { lagBytes: 500_000 });
  const { queue, line, payloads, stored } = await testQueue({ ordering: 'group', maxAttempts: 1 });
  const groups = numbers(12);
  await queue.enqueueBatch(interleaved(groups, 500, { size: 1000 }));
  await queue.drain(() => Promise.reject(new Error('Down')), { concurrency: 12 });
  await line.sweep();

  const read = bytesRead(payloads);
  const { seen, record } = recorder();
  for (const { id } of await queue.blocked()) {
    line.stores.cache.clear();
    await queue.retry(id);
    await queue.drainBatch(async (messages) => void (await Promise.all(messages.map(record))), { maxMessages: 70 });
  }
  expect(groups.map((group) => seen.get(group))).toEqual(groups.map(() => numbers(500)));
  expect(read.bytes).toBeLessThan(3 * 6000 * 1000);
  await line.sweep();
  for await (const { objects } of payloads.list(`${stored.prefix}runs/`)) {
    expect(objects).toEqual([]);
  }
});

test('groups that keep up with the search for another are not copied', async () => {
  override(COPYING, { lagBytes: 500_000, leadMs: HOUR_MS });
  const { queue, payloads, stored } = await testQueue({ ordering: 'group' });
  const groups = numbers(20);
  await queue.enqueueBatch(interleaved(groups, 100, { size: 1000 }));
  const { seen, record } = recorder();
  await queue.drain(record, { concurrency: 30 });
  expect(groups.map((group) => seen.get(group))).toEqual(groups.map(() => numbers(100)));
  expect(await payloads.listAll(`${stored.prefix}runs/`)).toEqual([]);
});

test('a group far down the log starts while those before it stand still', async () => {
  override(COPYING, { lagBytes: 500_000 });
  const { queue } = await testQueue({ ordering: 'group' });
  await queue.enqueueBatch([...interleaved(numbers(5), 400, { size: 1000 }), { group: 'last', body: 'x' }]);
  let hasStarted = false;
  const handler = async ({ group }) => {
    hasStarted ||= group === 'last';
    await until(() => hasStarted);
  };
  expect(await queue.drain(handler, { concurrency: 6 })).toMatchObject({ completed: 2001, failed: 0 });
});

test("another queue's copy holds up neither a group far down the log nor a worker that stops", async () => {
  override(COPYING, { lagBytes: 4_000_000 });
  override(TIMING, { copyWaitMs: 50 });
  const { queue, line } = await testQueue({ ordering: 'group', maxAttempts: 1 });
  void line.stores.turns.copies.run('other', () => new Promise(() => {}));
  await queue.enqueueBatch([...interleaved(numbers(5), 400, { size: 10_000 }), { group: 'last', body: 'x' }]);
  line.stores.cache.clear();
  const errors = [];
  const handler = ({ group }) => (group === 'last' ? undefined : Promise.reject(new Error('Down')));
  const worker = queue.consume(handler, { concurrency: 6 });
  worker.on('failed', () => {}).on('error', (error) => errors.push(error));
  await new Promise((resolve) => worker.once('completed', resolve));
  await worker.stop();
  expect(errors).toEqual([]);
});

test('groups that catch up together share the index of their copies, and free what they have read', async () => {
  override(COPYING, { lagBytes: 500_000 });
  const { queue, line, payloads } = await testQueue({ ordering: 'group', maxAttempts: 1 });
  await queue.enqueueBatch(interleaved(numbers(12), 100, { size: 1000 }));
  await queue.drain(() => Promise.reject(new Error('Down')), { concurrency: 13 });
  await line.sweep();
  await queue.retry();

  const { cache } = line.stores;
  cache.clear();
  const get = vi.spyOn(payloads, 'get');
  let cached = 0;
  const handler = () => {
    cached = [...cache.keys()].reduce((bytes, key) => bytes + cache.get(key).size, 0);
  };
  expect(await queue.drain(handler, { concurrency: 12 })).toMatchObject({ completed: 1200 });
  const requests = get.mock.calls.map(([key, , range]) => `${key} ${range?.start}`);
  expect(requests.length - new Set(requests).size).toBeLessThan(6);
  expect(cached).toBeLessThan(1200 * 1000);
});

test('a worker whose handlers fail faster than it can store their errors holds no more leases for that', async () => {
  const { queue } = await testQueue({ ordering: 'none', retryDelayMs: HOUR_MS, maxRetryDelayMs: HOUR_MS });
  await queue.enqueueBatch(numbers(1000).map((body) => ({ body })));
  let [held, most, failed] = [0, 0, 0];
  const handler = () => {
    most = Math.max(most, ++held);
    throw new Error('x'.repeat(1000));
  };
  queue.consume(handler, { concurrency: 100 }).on('failed', () => {
    held--;
    failed++;
  });
  await until(() => failed === 1000);
  expect(most).toBeLessThanOrEqual(200);
});

test('the copies of finished messages go after retainMs, though another group is still blocked', async () => {
  override(COPYING, { lagBytes: 100_000 });
  const { queue, line, payloads, stored } = await testQueue({ ordering: 'group', maxAttempts: 1 });
  const bytesInRuns = async () => {
    await line.sweep();
    let bytes = 0;
    for await (const { objects } of payloads.list(`${stored.prefix}runs/`))
      for (const { size } of objects) bytes += size;
    return bytes;
  };
  await queue.enqueueBatch(interleaved(numbers(10), 40, { size: 10_000 }));
  await queue.drain(() => Promise.reject(new Error('Down')), { concurrency: 11 });
  expect(await bytesInRuns()).toBeGreaterThan(3_000_000);

  for (const { id } of (await queue.blocked()).slice(1)) await queue.retry(id);
  await queue.drainBatch(() => {}, { maxMessages: 100 });
  await queue.update({ retainMs: 0 });
  await until(async () => (await bytesInRuns()) < 500_000);
  await queue.retry();
  expect(await queue.drainBatch(() => {}, { maxMessages: 100 })).toMatchObject({ completed: 40 });
});

test('one message of a large batch costs one block of its segment', async () => {
  const { queue, line, payloads } = await testQueue({ ordering: 'none', retryDelayMs: HOUR_MS });
  const ids = await queue.enqueueBatch(numbers(1000).map((body) => ({ body: body.padEnd(1000) })));
  await queue.drainBatch(() => ({ failed: [ids[500].id] }), { maxMessages: 1000 });
  line.stores.cache.clear();
  const read = bytesRead(payloads);
  await queue.retry();
  expect(await queue.drain(() => {})).toMatchObject({ completed: 1 });
  expect(read.bytes).toBeLessThan(40_000);
});

test('a poll of an idle queue with many logs costs a few requests, and misses nothing that comes or falls due', async () => {
  const { queue, zookeeper, elsewhere } = await testQueue({ ordering: 'none', partitions: 8 });
  await queue.enqueueBatch(numbers(80).map((body) => ({ body, priority: Math.floor(body / 8) })));
  await queue.drain(() => {}, { concurrency: 80 });
  expect(await queue.lease()).toEqual([]);
  const before = zookeeper.counters.reads;
  expect(await queue.lease()).toEqual([]);
  expect(zookeeper.counters.reads - before).toBeLessThan(5);

  await (await elsewhere()).enqueue('later', { delayMs: 500 });
  const { lease } = await until(async () => (await queue.lease())[0]);
  await queue.fail(lease, { retryAfterMs: 500 });
  expect(await until(async () => (await queue.lease())[0])).toMatchObject({ attempt: 2 });
});

test("a new connection finds a strict queue's parked retry when a higher priority is waiting", async () => {
  override(PARKING, { keptGroups: 0 });
  const { queue, elsewhere } = await testQueue({ retryDelayMs: HOUR_MS, maxRetryDelayMs: HOUR_MS });
  await queue.enqueue('low');
  await queue.drain(() => Promise.reject(new Error('Down')));
  await queue.enqueue('high', { priority: 9, group: 'a' });
  const [message] = await (await elsewhere()).lease();
  expect(await message.text()).toBe('high');
});
