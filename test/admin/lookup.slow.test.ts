import { expect, test } from 'vitest';
import { testLine } from '../harness/line.ts';
import { batchOf, DAY, drained, HOUR, numbers, plain, proxiedQueue, znodes } from '../harness/queue.ts';

const LONG = { timeout: 1_800_000 };
const WAITING = Number(process.env.BUCKETLINE_TEST_MESSAGES ?? 1_000_000);

async function timed(label, work) {
  const start = performance.now();
  const result = await work();
  console.log(`${label}: ${Math.round(performance.now() - start)} ms`);
  return result;
}

/** Enqueues so many, and gives the first id, the last, and one in the middle. */
async function fill(queue, count, options = {}) {
  const ids = [];
  for (let sent = 0; sent < count; sent += 10_000) {
    const batch = await queue.enqueueBatch(batchOf(numbers(10_000, sent), options));
    ids.push(batch[0].id, batch[4321].id, batch[9999].id);
  }
  return [ids[0], ids[3 * Math.floor(ids.length / 5) + 1], ids.at(-1)];
}

/** On a new connection, which has nothing cached and spends one request on checking that it has the right S3. */
async function expectFewRequests(root, label, ids, state, s3Requests) {
  for (const id of ids) {
    const line = await testLine({ root });
    await line.queue('q').info();
    const { zookeeper, s3 } = line.stores;
    const [before, start] = [zookeeper.counters.reads, performance.now()];
    expect(await line.queue('q').get(id)).toMatchObject({ id, state });
    const reads = zookeeper.counters.reads - before;
    console.log(
      `${label}: ${reads} ZooKeeper reads, ${s3.counters.get} S3 requests, ${Math.round(performance.now() - start)} ms`,
    );
    expect(reads).toBeLessThan(150);
    expect(s3.counters.get).toBeLessThanOrEqual(s3Requests);
    await line.close();
  }
}

test('a message is found in a few requests, however many are waiting', LONG, async () => {
  const { line, queue } = await plain();
  const ids = await timed(`enqueue ${WAITING}`, () => fill(queue, WAITING));
  await expectFewRequests(line.root, 'not folded', ids, 'waiting', 2);
  await line.sweep();
  await expectFewRequests(line.root, 'folded', ids, 'waiting', 4);
  await timed('the first page of find', () => queue.find()[Symbol.asyncIterator]().next());
});

test('a message is found among 300,000 with the same due time', LONG, async () => {
  const { line, queue } = await plain();
  const ids = await fill(queue, 300_000, { deliverAt: new Date(Date.now() + DAY) });
  await line.sweep();
  await expectFewRequests(line.root, 'delayed', ids, 'delayed', 60);
});

test.for(['delayed', 'waiting'])(
  '100,000 cancelled messages that were %s leave little in ZooKeeper',
  LONG,
  async (state) => {
    const { line, queue, direct, travelTo } = await proxiedQueue({ ordering: 'none' });
    const delayOf = (index) => (state === 'delayed' ? HOUR + ((index * 7919) % HOUR) : 0);
    const sent = await direct.enqueueBatch(numbers(100_000).map((body, index) => ({ body, delayMs: delayOf(index) })));
    await direct.enqueue('kept', { delayMs: delayOf(0) });
    await timed(`cancel, ${state}`, () => Promise.all(sent.slice(1).map(({ id }) => direct.cancel(id))));
    await line.sweep();
    const all = await znodes(line);
    const bytes = all.reduce((sum, { dataLength }) => sum + dataLength, 0);
    console.log(`${all.length} znodes, ${bytes} bytes`);
    expect(all.length).toBeLessThan(400);
    expect(bytes).toBeLessThan(200_000);
    expect(await queue.stats()).toMatchObject({ [state]: 2 });
    await travelTo(Date.now() + 3 * HOUR);
    expect((await timed('pass them all', () => drained(queue))).sort()).toEqual(['0', 'kept']);
  },
);
