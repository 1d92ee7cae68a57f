import { expect, test } from 'vitest';
import { until } from '../harness/line.ts';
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
const isMove = ({ ops }) => ops.some(({ op, path }) => op === 'set' && path.endsWith('.timers'));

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
  expect(await pathsOf(line, /timers\/journal\/|\/objects\//)).toEqual([]);
  expect((await objectKeys(line)).filter((key) => key.includes('/runs/'))).toEqual([]);
});

test('many timers that fall due at once keep their order under two movers and a lost reply', async () => {
  const { zk, line, queue, direct, through, travelTo } = await proxiedQueue({ inlineBytes: 1024 });
  const due = Date.now() + HOUR;
  await oneByOne(direct, numbers(150), at(due));
  await direct.enqueueBatch(batchOf(numbers(2070, 150), at(due)));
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
  const stop = s3.onRequest(async ({ key }, forward) => {
    if (!key.endsWith('.timers')) return;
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

test('the messages of a run that is lost never come early, stop no others, and are delivered once it is restored', async () => {
  const { line, queue, travelTo } = await proxiedQueue({ ordering: 'none' });
  const { s3 } = line.stores;
  await queue.enqueueBatch([
    { body: 'a', delayMs: HOUR },
    { body: 'b', delayMs: 3 * HOUR },
  ]);
  const [key] = await objectKeys(line);
  const bytes = await s3.get(key);
  await s3.delete([key]);
  await queue.enqueue('other', { delayMs: 1.5 * HOUR });
  await travelTo(Date.now() + 2 * HOUR);
  expect(await drained(queue)).toEqual(['other']);
  expect(await queue.stats()).toMatchObject({ delayed: 2, dead: 0 });

  await travelTo(Date.now() + 4 * HOUR);
  expect(await drained(queue)).toEqual([]);
  expect(await queue.stats()).toMatchObject({ delayed: 0, dead: 2 });
  await s3.put(key, bytes);
  await line.sweep();
  expect(await queue.redrive()).toBe(2);
  expect(await drained(queue)).toEqual(['a', 'b']);
});

test('messages that move while their runs are being merged come once, and in order', async () => {
  const { s3, line, queue, through, travelTo } = await proxiedQueue();
  const start = Date.now() + 10 * MINUTE;
  const messages = numbers(100).map((body) => ({ body, ...at(start + ((body * 7) % 4) * 10 * MINUTE) }));
  for (let sent = 0; sent < 100; sent += 5) await queue.enqueueBatch(messages.slice(sent, sent + 5));
  const mover = (await through()).queue('q');
  const seen = [];
  const stop = s3.onRequest(async ({ operation, key }) => {
    if (operation !== 'PutObject' || !key.includes('/runs/')) return;
    stop();
    await travelTo(start + 15 * MINUTE);
    await mover.enqueue('now');
    seen.push(...(await drained(mover)));
  });
  await line.sweep();
  expect((await objectKeys(line)).filter((key) => key.includes('/runs/'))).toHaveLength(1);
  expect((await queue.stats()).delayed).toBe(50);
  await travelTo(start + 5 * HOUR);
  const expected = messages.toSorted((a, b) => a.deliverAt - b.deliverAt).map(({ body }) => body);
  expect([...seen, ...(await drained(queue))]).toEqual(expected.toSpliced(50, 0, 'now'));
});

test('a merge loses nothing when a move that missed an earlier arrival commits during it', async () => {
  const { line, queue, travelTo } = await proxiedQueue();
  const start = Date.now() + HOUR;
  await queue.enqueueBatch([
    { body: 'moved', ...at(start + 1) },
    { body: 'last', ...at(start + 9) },
  ]);
  const { queue: metadata, partitions } = await line.queues.current('q');
  const { timers } = partitions[0].log(0);
  const move = await (await timers.first(await timers.table.snapshot({}), start + 5, {})).ops({});
  await queue.enqueue('earlier', at(start));
  const merged = await timers.table.snapshot({});
  await metadata.commit(move, {});
  await timers.table.merge(merged, merged.runs);
  await travelTo(start + HOUR);
  expect(await drained(queue)).toEqual(['earlier', 'last']);
});

test('a delivered message leaves S3 after retainMs, though another of its run is not due for a year', async () => {
  const { line, queue, travelTo } = await proxiedQueue({ retainMs: 0 });
  await queue.enqueueBatch([
    { body: 'secret', delayMs: HOUR },
    { body: 'later', delayMs: 360 * DAY },
  ]);
  await travelTo(Date.now() + 2 * HOUR);
  expect(await drained(queue)).toEqual(['secret']);
  await travelTo(Date.now() + 4 * HOUR);
  await until(async () => (await line.sweep()).deletedBuckets > 0);
  const stored = await Promise.all((await objectKeys(line)).map(async (key) => String(await line.stores.s3.get(key))));
  expect(stored).toEqual([expect.stringMatching(/^(?!.*secret).*later/s)]);
});

test('a purge takes delayed messages with their objects', async () => {
  const { line, queue } = await plain({ inlineBytes: 400 });
  await oneByOne(queue, numbers(105), { delayMs: DAY });
  await queue.enqueueBatch(batchOf([large('x'), ...numbers(50)], { delayMs: HOUR }));
  expect(await queue.purge()).toBe(156);
  expect((await queue.stats()).delayed).toBe(0);
  await line.sweep();
  expect(await objectKeys(line)).toEqual([]);
  expect(await queue.nextDueMs()).toBeUndefined();
});

test('connections that add timers at once are all counted, and none is refused', async () => {
  const { queue, through } = await proxiedQueue({ inlineBytes: 1024 });
  await queue.enqueue('first');
  const lines = await Promise.all(numbers(4).map(() => through()));
  await Promise.all(lines.map((producer) => oneByOne(producer.queue('q'), numbers(10), { delayMs: HOUR })));
  expect((await queue.stats()).delayed).toBe(40);
  for (const { stores } of lines) expect(stores.zookeeper.counters.writes).toBeLessThan(20);
});

test('a table with too many runs refuses delayed messages, and other messages still go in', async () => {
  lowerLimits({ runs: 1 });
  const { line, queue, travelTo } = await proxiedQueue({ inlineBytes: 1024 });
  await oneByOne(queue, numbers(16), { delayMs: HOUR });
  await line.sweep();
  await queue.stats();
  expect(await codeOf(queue.enqueue('refused', { delayMs: HOUR }))).toBe('OVERLOADED');
  await queue.enqueue('now');
  await travelTo(Date.now() + 2 * HOUR);
  expect(await drained(queue)).toEqual(['now', ...numbers(16)]);
  expect(await codeOf(queue.enqueue('c', { delayMs: HOUR }))).toBe('no error');
});

test('the logs of one connection take turns to move what is due', async () => {
  const { s3, queue, direct, travelTo } = await proxiedQueue();
  const body = Buffer.alloc(100_000);
  for (let priority = 0; priority < 6; priority++)
    await direct.enqueueBatch(numbers(19).map(() => ({ body, priority, delayMs: HOUR })));
  await travelTo(Date.now() + 2 * HOUR);
  const moving = new Set();
  let most = 0;
  // A move is under way from its first read of a log's timers until it stores a segment of that log.
  s3.onRequest(({ method, key }) => {
    const [, priority] = (method === 'GET' ? /\.0\.(\d)\.timers$/ : /^q\/\w+\/0\/(\d)\//).exec(key) ?? [];
    if (priority && method === 'GET') most = Math.max(most, moving.add(priority).size);
    else moving.delete(priority);
  });
  const priorities = await drained(queue, ({ priority }) => priority);
  expect(priorities).toHaveLength(6 * 19);
  expect(priorities).toEqual(priorities.toSorted().reverse());
  expect(most).toBeGreaterThan(0);
  expect(most).toBeLessThanOrEqual(4);
});

test('a waiting worker fetches delayed messages before they are due, and only those that soon are', async () => {
  const { s3, queue, direct } = await proxiedQueue();
  await direct.enqueue('far', { delayMs: DAY });
  const isTimers = ({ method, key }) => method === 'GET' && key.endsWith('.timers');
  const fetchedAt = [];
  s3.onRequest((request) => void (isTimers(request) && fetchedAt.push(Date.now())));
  const bodies = [];
  queue.consume(async (message) => void bodies.push(await message.text()));
  await until(async () => (await direct.stats()).workers === 1);
  const due = Date.now() + 3500;
  await direct.enqueue('soon', at(due));
  await until(() => bodies.length > 0);
  expect(bodies).toEqual(['soon']);
  expect(fetchedAt).toHaveLength(1);
  expect(fetchedAt[0]).toBeLessThan(due);
});
