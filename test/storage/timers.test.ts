import { expect, test } from 'vitest';
import { testLine, until } from '../harness/line.ts';
import {
  batchOf,
  codeOf,
  DAY,
  drained,
  HOUR,
  large,
  listed,
  lowerLimits,
  MINUTE,
  numbers,
  objectKeys,
  oneByOne,
  pathsOf,
  plain,
  proxiedQueue,
} from '../harness/queue.ts';

const at = (time) => ({ deliverAt: new Date(time) });
const isMove = ({ ops }) => ops.some(({ op, path }) => op === 'delete' && /\/\d{14}-/.test(path));

test('a message for next year does not hold up one for now, and comes when it is due', async () => {
  const { queue, travelTo } = await proxiedQueue();
  const due = Date.now() + 365 * DAY;
  await queue.enqueue('next year', at(due));
  await queue.enqueue('now');
  await queue.enqueue('past', at(0));
  expect(await drained(queue)).toEqual(['now', 'past']);
  await travelTo(due - MINUTE);
  expect(await drained(queue)).toEqual([]);
  expect((await queue.stats()).delayed).toBe(1);
  await travelTo(due + 1000);
  expect(await drained(queue)).toEqual(['next year']);
});

test('a waiting worker gets each delayed message, and never early', async () => {
  const { queue } = await plain();
  const early = [];
  queue.consume(async (message) => void early.push(Date.now() < (await message.json())));
  await queue.enqueue('far', { delayMs: DAY });
  await Promise.all([300, 20, 150].map((ms) => queue.enqueue(Date.now() + ms, { delayMs: ms })));
  for (const due of [Date.now() + 200, Date.now() + 201]) await queue.enqueue(due, at(due));
  await until(() => early.length === 5);
  expect(early).toEqual([false, false, false, false, false]);
});

test('delayed messages join by due time and then arrival, across segments, minutes and days', async () => {
  const { line, queue, travelTo } = await proxiedQueue();
  const start = Date.now() + HOUR;
  const offsets = [0, 1, MINUTE, 2 * HOUR, 2 * DAY];
  const messages = numbers(60).map((body) => ({ body, ...at(start + offsets[(body * 7) % 5]) }));
  for (let sent = 0; sent < 60; sent += 6) await queue.enqueueBatch(messages.slice(sent, sent + 6));
  const expected = messages.toSorted((a, b) => a.deliverAt - b.deliverAt).map(({ body }) => body);

  await travelTo(start + HOUR);
  expect(await drained(queue)).toEqual(expected.slice(0, 36));
  expect((await queue.stats()).delayed).toBe(24);
  await travelTo(start + 3 * DAY);
  expect(await drained(queue)).toEqual(expected.slice(36));
  await line.sweep();
  expect(await pathsOf(line, /\/timers\/0\/\d|\/objects\//)).toEqual([]);
  expect((await objectKeys(line)).filter((key) => key.includes('/objects/'))).toEqual([]);
});

test('many timers that fall due at once keep their order under two movers and a lost reply', async () => {
  const { zk, line, queue, direct, through, travelTo } = await proxiedQueue({ inlineBytes: 1024 });
  const due = Date.now() + HOUR;
  await oneByOne(direct, numbers(120), at(due));
  await direct.enqueueBatch(batchOf(numbers(2100, 120), at(due)));
  await travelTo(due + MINUTE);
  const lost = zk.loseReply(isMove);
  await Promise.all([line, await through()].map((mover) => mover.sweep()));
  await lost;
  expect(await direct.stats()).toMatchObject({ delayed: 0, waiting: 2220 });
  expect(await drained(queue)).toEqual(numbers(2220));
});

test('a mover that finds its segment gone, because another came first, adds nothing', async () => {
  const { s3, line, queue, through, travelTo } = await proxiedQueue();
  await queue.enqueue('once', { delayMs: HOUR });
  await travelTo(Date.now() + 2 * HOUR);
  const rival = await through();
  const statuses = [];
  const stop = s3.onRequest(async (_, forward) => {
    stop();
    await rival.sweep();
    statuses.push(await forward());
  });
  await line.sweep();
  expect(statuses).toEqual([404]);
  expect(await drained(queue)).toEqual(['once']);
  expect(await listed(queue.deadLetters())).toEqual([]);
});

test('a large body outlives the bucket of a message that shared its timer', async () => {
  const { line, queue, travelTo } = await proxiedQueue({ retainMs: 0 });
  await queue.enqueueBatch([
    { body: large('b'), delayMs: 3 * HOUR },
    { body: large('a'), delayMs: HOUR },
    { body: 'c', delayMs: 4 * HOUR },
  ]);
  const first = async (message) => (await message.text())[0];
  await travelTo(Date.now() + 2 * HOUR);
  expect(await drained(queue, first)).toEqual(['a']);
  await until(async () => (await line.sweep()).deletedBuckets > 0);
  await travelTo(Date.now() + 5 * HOUR);
  expect(await drained(queue, first)).toEqual(['b', 'c']);
});

test('the large bodies of a timer whose segment is lost go when its bucket does, and those of other timers stay', async () => {
  const { line, queue, travelTo } = await proxiedQueue();
  const { s3: payloads } = line.stores;
  await queue.enqueueBatch(batchOf([large('a'), large('b')], { delayMs: HOUR }));
  const doomed = await objectKeys(line);
  for (const key of doomed) if ((await payloads.head(key)).size < large('a').length) await payloads.delete([key]);
  await queue.enqueue(large('c'), { delayMs: HOUR });
  await travelTo(Date.now() + 2 * HOUR);
  await line.sweep();
  expect((await (await queue.peek()).at(-1).bytes()).equals(large('c'))).toBe(true);
  const left = async () => (await objectKeys(line)).filter((key) => doomed.includes(key));
  expect(await left()).toHaveLength(2);
  await queue.purge();
  await queue.update({ retainMs: 0 });
  await until(async () => (await line.sweep()) && (await left()).length === 0);
});

test('a purge takes delayed messages with their objects', async () => {
  const { line, queue } = await plain({ inlineBytes: 400 });
  await oneByOne(queue, numbers(105), { delayMs: DAY });
  await queue.enqueueBatch(batchOf([large('x'), ...numbers(50)], { delayMs: HOUR }));
  expect(await queue.purge()).toBe(156);
  expect((await queue.stats()).delayed).toBe(0);
  expect(await objectKeys(line)).toEqual([]);
  expect(await queue.nextDueMs()).toBeUndefined();
});

test('connections that add timers at once are all counted', async () => {
  const { line, queue } = await plain({ inlineBytes: 1024 });
  const lines = await Promise.all(numbers(4).map(() => testLine({ root: line.root })));
  await Promise.all(lines.map((producer) => oneByOne(producer.queue('q'), numbers(10), { delayMs: HOUR })));
  expect((await queue.stats()).delayed).toBe(40);
  expect(await pathsOf(line, /\/\d{14}-/)).toHaveLength(40);
});

test('timers past the quota are OVERLOADED, and other messages still go in', async () => {
  lowerLimits({ timers: 2 });
  const { queue, travelTo } = await proxiedQueue();
  await oneByOne(queue, ['a', 'b'], { delayMs: HOUR });
  expect(await codeOf(queue.enqueue('refused', { delayMs: HOUR }))).toBe('OVERLOADED');
  await queue.enqueue('now');
  await travelTo(Date.now() + 2 * HOUR);
  expect(await drained(queue)).toEqual(['now', 'a', 'b']);
  expect(await codeOf(queue.enqueue('c', { delayMs: HOUR }))).toBe('no error');
});
