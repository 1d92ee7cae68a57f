import { expect, test, vi } from 'vitest';
import { sum } from '../../lib/core/sum.ts';
import { successorOf } from '../../lib/storage/bucket.ts';
import { OPEN_BUCKET } from '../../lib/storage/log/log.ts';
import { readEntries } from '../../lib/storage/log/log-index.ts';
import { testLine, until } from '../harness/line.ts';
import {
  batchOf,
  DAY,
  drained,
  HOUR,
  listed,
  MINUTE,
  numbers,
  oneByOne,
  override,
  pathsOf,
  plain,
  proxiedQueue,
  znodes,
} from '../harness/queue.ts';

const BUCKET = /\/\d\d\/\d{6}$/;
const bucketsOf = async (line) => (await pathsOf(line, BUCKET)).map((path) => path.slice(-20));

test('order holds across midnight, and when the clock goes back', async () => {
  const { line, queue, direct, travelTo } = await proxiedQueue({ bucketEntries: 10 });
  await travelTo(Date.parse('2099-12-31T23:50:00Z'));
  await oneByOne(queue, numbers(12));
  await travelTo(Date.parse('2100-01-01T00:00:01Z'));
  await oneByOne(queue, numbers(3, 12));
  await travelTo(Date.parse('2099-12-25T00:00:00Z'));
  await oneByOne(queue, numbers(8, 15));
  expect(await bucketsOf(line)).toEqual([
    '2099-12-31/23/000000',
    '2099-12-31/23/000001',
    '2100-01-01/00/000000',
    '2100-01-01/00/000001',
  ]);
  expect(await drained(direct)).toEqual(numbers(23));
});

test('order holds between producers that are told times days apart', async () => {
  const { queue, direct, travelTo } = await proxiedQueue({ bucketEntries: 10 });
  for (const body of numbers(24)) {
    if (body % 8 === 1) await travelTo(Date.now() + (body - 6) * DAY);
    await (body % 2 ? queue : direct).enqueue(body);
  }
  expect(await drained(direct)).toEqual(numbers(24));
});

test('an hour with too many buckets runs on into the next', () => {
  const now = Date.parse('2030-12-31T23:10:00Z');
  expect(successorOf('2030-12-31/23/002998', now)).toBe('2030-12-31/23/002999');
  expect(successorOf('2030-12-31/23/002999', now)).toBe('2031-01-01/00/000000');
});

test('producers that race through seals lose nothing, and each keeps its order', async () => {
  const { line, queue } = await plain({ bucketEntries: 10, inlineBytes: 4096 });
  const lines = await Promise.all(numbers(4).map(() => testLine({ root: line.root })));
  // Batches of several sizes, because a bucket counts its messages digit by digit.
  const sizes = [1, 2, 10, 11, 1, 1, 100, 101, 1, 112, 1, 1, 1, 1, 1];
  const send = async (producer, index) => {
    let sent = 0;
    for (const size of sizes) {
      await producer.queue('q').enqueueBatch(batchOf(numbers(size, sent), { group: String(index) }));
      sent += size;
    }
    return sent;
  };
  const [sent] = await Promise.all(lines.map(send));
  expect((await queue.stats()).waiting).toBe(4 * sent);
  const seen = await drained(queue, async ({ group, text }) => [group, await text()]);
  for (const producer of numbers(4)) {
    expect(seen.filter(([group]) => group === producer).map(([, text]) => text)).toEqual(numbers(sent));
  }
});

test('messages sent one by one make no parent wide, and once folded cost a znode for each bucket', async () => {
  const { line, queue, travelTo, direct } = await proxiedQueue({ bucketEntries: 20, inlineBytes: 1024 });
  await travelTo(Math.ceil(Date.now() / HOUR) * HOUR + MINUTE);
  await oneByOne(queue, numbers(101));
  expect(Math.max(...(await znodes(line)).map(({ numChildren }) => numChildren))).toBe(20);
  expect((await line.sweep()).foldedBuckets).toBe(5);
  expect(await pathsOf(line, /\/e-/)).toHaveLength(1);
  expect(await drained(direct)).toEqual(numbers(101));
});

test.each([1, 7])('a reader whose bucket is folded just as it asks for entry %i misses nothing', async (entry) => {
  const { zk, queue, direct, other } = await proxiedQueue({ bucketEntries: 10 });
  await oneByOne(direct, numbers(13));
  let folded = 0;
  const stop = zk.onRequest(async ({ path }) => {
    if (!path?.endsWith(`/e-000000000${entry}`)) return;
    stop();
    folded = (await other.sweep()).foldedBuckets;
  });
  expect(await drained(queue)).toEqual(numbers(13));
  expect(folded).toBeGreaterThan(0);
});

test('a worker follows a log that is being appended to, sealed, folded and deleted', async () => {
  const { line, queue } = await plain({ bucketEntries: 10, retainMs: 0 });
  const [producer, sweeper] = await Promise.all(numbers(2).map(() => testLine({ root: line.root })));
  const seen = [];
  queue.consume(async (message) => void seen.push(await message.text()));
  const sending = oneByOne(producer.queue('q'), numbers(60));
  await until(async () => (await sweeper.sweep()) && seen.length >= 60);
  await sending;
  expect(seen).toEqual(numbers(60));
});

test.each([2 ** 30 - 4, 2 ** 31 - 2])('order holds and fencing tokens rise when versions reach %i', async (version) => {
  const { zk, line, queue, other } = await proxiedQueue({ bucketEntries: 10, inlineBytes: 1024 });
  await queue.enqueue('0');
  const busy = await pathsOf(other, /\/(ledger|head)$/);
  const before = await Promise.all(busy.map((path) => other.stores.zookeeper.stat(path)));
  for (const path of busy) zk.age(line.root + path, version);
  expect((await line.stores.zookeeper.stat(busy[0])).version).toBe(version);

  const seen = [];
  queue.consume(async ({ text, fencingToken }) => void seen.push({ text: await text(), fencingToken }));
  await oneByOne(queue, numbers(59, 1));
  await oneByOne(queue, numbers(6, 60), { delayMs: 1 });
  await until(() => seen.length >= 66);
  expect(seen.map(({ text }) => text)).toEqual(numbers(66));
  expect(seen.every(({ fencingToken }, index) => fencingToken > (seen[index - 1]?.fencingToken ?? 0))).toBe(true);
  const after = await Promise.all(busy.map((path) => other.stores.zookeeper.stat(path)));
  expect(after.map(({ czxid }, index) => czxid > before[index].czxid)).toEqual([true, true]);
});

test('a lost index or segment fails its own messages, and the reader goes on behind them', async () => {
  const { line, queue, direct, s3, travelTo } = await proxiedQueue({ ordering: 'none', bucketEntries: 10 });
  await travelTo(Math.ceil(Date.now() / HOUR) * HOUR + MINUTE);
  await oneByOne(queue, numbers(13));
  await line.sweep();
  const puts = s3.requests.filter(({ operation }) => operation === 'PutObject').map(({ key }) => key);
  await line.stores.s3.delete([puts[11], ...puts.filter((key) => key.includes('/index-'))]);
  expect(await drained(direct)).toEqual(['10', '12']);
  expect(await listed(direct.deadLetters(), ({ error }) => error)).toEqual(
    numbers(11).map(() => expect.stringContaining('cannot be read')),
  );
});

test.for([
  { producers: 'one producer, which reads no counter for it', rival: [] },
  { producers: 'two producers', rival: [20, 50] },
])('some entries say how many messages came before them, with $producers', async ({ rival }) => {
  override(OPEN_BUCKET, { trustMs: Infinity });
  const { line, queue, through, travelTo } = await proxiedQueue({ inlineBytes: 4096 });
  await travelTo(Date.parse('2099-12-31T23:00:00Z'));
  const other = (await through()).queue('q');
  await queue.enqueue('repeated', { idempotencyKey: 'key' });
  const stats = vi.spyOn(line.stores.zookeeper, 'stat');
  for (let n = 1; n < 100; n++) {
    const batch = [...batchOf(numbers(1 + (n % 12))), { body: 'repeated', idempotencyKey: 'key' }];
    await (rival.includes(n) ? other : queue).enqueueBatch(batch);
  }
  expect(stats.mock.calls.some(([path]) => path.includes('/open'))).toBe(rival.length > 0);

  const log = (await line.queues.current('q')).partitions[0].log(0);
  const { bucket, entries: count } = await log.tail({});
  const entries = await readEntries(log, bucket, 1, count, {});
  const counts = entries.filter(({ counted }) => counted).map(({ counted }) => counted);
  expect(counts.length).toBeGreaterThan(0);
  expect(counts).toEqual(counts.map(([first]) => [first, sum(entries.slice(0, first), ({ count }) => count)]));
});
