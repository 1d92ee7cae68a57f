import { expect, test } from 'vitest';
import { PermanentError } from '../../lib/index.ts';
import { testLine, until } from '../harness/line.ts';
import { dieAt } from '../harness/mortal.ts';
import {
  codeOf,
  DAY,
  drained,
  HOUR,
  isAppend,
  large,
  listed,
  lowerLimits,
  numbers,
  objectKeys,
  oneByOne,
  pathsOf,
  plain,
  proxiedQueue,
  znodes,
} from '../harness/queue.ts';

const EMPTY_QUEUE_ZNODES = 43;

const initial = async (message) => (await message.text()).slice(0, 2);
const hasAbandonedIntent = async (line) =>
  (await znodes(line)).some(({ path, version }) => path.includes('/objects/') && version > 0);

/** Refuses the next request to S3, and gives a function that lets it land all the same. */
function refuseNext(s3) {
  let land: () => Promise<number>;
  const stop = s3.onRequest((_, forward) => {
    stop();
    land = forward;
    return { status: 403, body: '<Error><Code>AccessDenied</Code></Error>' };
  });
  return () => land();
}

/** Finishes the first messages of a queue. Those that `doomed` picks become dead letters. */
async function finish(queue, count, doomed = (_text) => false) {
  for (let done = 0; done < count; done++) {
    const [message] = await queue.lease({ waitMs: 10_000 });
    if (doomed(await initial(message))) await queue.fail(message.lease, { permanent: true });
    else await queue.ack(message.lease);
  }
}

test('a drained queue that retains nothing shrinks to a constant, and its dead letter can be redriven', async () => {
  const { line, queue } = await plain({
    retainMs: 0,
    dedupeWindowMs: 1,
    bucketEntries: 10,
    onExhausted: 'dead-letter',
  });
  const sweepUntil = (znodes, objects) =>
    until(async () => {
      await line.sweep();
      return (await pathsOf(line)).length <= znodes && (await objectKeys(line)).length === objects;
    });
  await queue.enqueue(large('x'));
  await queue.enqueue(large('y'), { delayMs: 1 });
  for (const key of numbers(35)) await queue.enqueue(key, { idempotencyKey: key });
  const result = await queue.drain(async (message) => {
    if ((await initial(message)) === 'xx') throw new PermanentError('Not today');
  });
  expect(result).toEqual({ completed: 36, failed: 1, remaining: 0 });
  await sweepUntil(EMPTY_QUEUE_ZNODES + 1, 2);

  expect(await queue.redrive()).toBe(1);
  expect(await drained(queue, async (message) => large('x').equals(await message.bytes()))).toEqual([true]);
  await sweepUntil(EMPTY_QUEUE_ZNODES, 0);
});

test('finished messages can be replayed until retainMs has passed, and unfinished ones stay for ever', async () => {
  const { line, queue, direct, travelTo } = await proxiedQueue({ bucketEntries: 10, retainMs: DAY });
  await oneByOne(direct, numbers(12));
  await drained(direct);
  await travelTo(Date.now() + HOUR);
  const finishedAt = Date.now() + HOUR;
  await line.sweep();
  await travelTo(finishedAt + DAY - HOUR);
  expect((await line.sweep()).deletedBuckets).toBe(0);
  expect(await queue.replay()).toBe(12);
  await travelTo(finishedAt + 400 * DAY);
  expect((await line.sweep()).deletedBuckets).toBeGreaterThanOrEqual(2);
  expect(await queue.replay()).toBe(0);
  expect(await drained(direct)).toEqual(numbers(12));
});

test('a blocked message of a strict queue keeps its bucket and the later ones', async () => {
  const { line, queue } = await plain({ retainMs: 0, bucketEntries: 10 });
  await oneByOne(queue, numbers(13));
  await queue.drain(() => Promise.reject(new PermanentError('No')));
  expect(await line.sweep()).toMatchObject({ deletedBuckets: 0, deletedObjects: 0 });
  await queue.retry();
  expect(await drained((await testLine({ root: line.root })).queue('q'))).toEqual(numbers(13));
  await until(async () => (await line.sweep()) && (await objectKeys(line)).length === 0);
});

test('a blocked group keeps its own message past retainMs, and no bucket', async () => {
  const { line, queue } = await plain({ ordering: 'group', retainMs: 0, bucketEntries: 10 });
  await queue.enqueue('stuck', { group: 'stuck' });
  await oneByOne(queue, numbers(12), { group: 'free' });
  await queue.drain(({ group }) => group === 'stuck' && Promise.reject(new PermanentError('No')));
  await line.sweep();
  expect(await objectKeys(line)).toEqual([expect.stringContaining('/runs/')]);
  await queue.retry();
  expect(await drained((await testLine({ root: line.root })).queue('q'))).toEqual(['stuck']);
  await until(async () => (await line.sweep()) && (await objectKeys(line)).length === 0);
});

test('the segment of a producer that died before its commit goes with its bucket', async () => {
  const { zk, line, queue, direct, other } = await proxiedQueue({ retainMs: 0 });
  const lost = zk.loseRequest(isAppend, { thenDown: true });
  const dying = queue.enqueue('orphan').catch(() => {});
  await lost;
  await Promise.all([line.close({ timeoutMs: 0 }), dying]);
  await direct.enqueue('kept');
  expect(await objectKeys(other)).toHaveLength(2);
  expect(await drained(direct)).toEqual(['kept']);
  await until(async () => (await other.sweep()) && (await objectKeys(other)).length === 0);
});

test.each([
  ['a run of timers', 'x', { delayMs: 7 * DAY }, DAY + HOUR],
  ['a large body', large('x'), {}, HOUR / 2],
])('%s that lands after its producer has given up and a sweep has come is deleted', async (_, body, options, ms) => {
  const { zk, s3, line, queue, other, through } = await proxiedQueue();
  const land = refuseNext(s3);
  expect(await codeOf(queue.enqueue(body, options))).toBe('UNAUTHORIZED');
  await until(async () =>
    (await znodes(other)).every(({ path, version }) => !path.includes('/objects/') || version > 0),
  );
  await line.sweep();
  expect(await land()).toBe(200);
  await line.close();
  zk.stepClock(ms);
  await (await through()).sweep();
  expect([await objectKeys(other), await pathsOf(other, /\/objects\//)]).toEqual([[], []]);
});

test('writes that have failed leave their room to new ones', async () => {
  lowerLimits({ uploads: 2 });
  const { s3, queue, other } = await proxiedQueue();
  s3.fail(403);
  for (const _ of numbers(2)) expect(await codeOf(queue.enqueue(large('x')))).toBe('UNAUTHORIZED');
  await until(() => hasAbandonedIntent(other));
  s3.up();
  expect(await codeOf(queue.enqueue(large('x')))).toBe('no error');
});

test('a write that lands after it has left its room to new ones is deleted', async () => {
  lowerLimits({ uploads: 2 });
  const { zk, s3, line, queue, other, through } = await proxiedQueue();
  const land = refuseNext(s3);
  expect(await codeOf(queue.enqueue(large('x')))).toBe('UNAUTHORIZED');
  await until(async () => (await line.sweep()) && (await pathsOf(other, /\/objects\//)).length === 0);
  await line.sweep();
  expect(await land()).toBe(200);
  await line.close();
  zk.stepClock(HOUR / 2);
  await (await through()).sweep();
  expect([await objectKeys(other), await pathsOf(other, /\/trash\//)]).toEqual([[], []]);
});

test('trash that has to wait is put in a checkpoint, so that a recovery knows of it', async () => {
  lowerLimits({ uploads: 4 });
  const { s3, line, queue, other } = await proxiedQueue();
  const checkpoints = () => s3.requests.filter(({ operation }) => operation === 'PutObject').length;
  await queue.createUpload({ size: 1 });
  await line.sweep();
  s3.fail(403);
  expect(await codeOf(queue.enqueue(large('x')))).toBe('UNAUTHORIZED');
  s3.up();
  await until(() => hasAbandonedIntent(other));
  const before = checkpoints();
  for (const _ of numbers(3)) await line.sweep();
  expect(await pathsOf(other, /\/trash\//)).toHaveLength(1);
  expect(checkpoints()).toBe(before + 1);
});

test('a segment whose bucket is sealed and deleted during its upload is written again', async () => {
  const { zk, queue, direct, other } = await proxiedQueue({ retainMs: 0 });
  await queue.enqueue('first');
  const stop = zk.onRequest(async (request) => {
    if (!isAppend(request)) return;
    stop();
    await drained(direct);
    await until(async () => (await other.sweep()) && (await objectKeys(other)).length === 0);
  });
  await queue.enqueue('second');
  expect(await drained(direct)).toEqual(['second']);
});

test('a sweep of an empty root, or of another that shares the S3 bucket, deletes nothing', async () => {
  const { line, queue } = await plain({ retainMs: 0 });
  await oneByOne(queue, ['a', large('b')]);
  const keys = await objectKeys(line);
  const empty = await testLine();
  expect((await empty.sweep()).deletedObjects).toBe(0);

  const { line: neighbour, queue: namesake } = await plain({ retainMs: 0 });
  await namesake.enqueue('other');
  await drained(namesake);
  await until(async () => (await neighbour.sweep()).deletedObjects === 1);
  await neighbour.deleteQueue('q');
  await neighbour.sweep();
  expect(await objectKeys(line)).toEqual(keys);
  expect(await drained(queue, initial)).toEqual(['a', 'bb']);
});

/** A queue with work for every step of a sweep. */
async function untidy() {
  const settings = { retainMs: 0, dedupeWindowMs: 1, bucketEntries: 10, onExhausted: 'dead-letter', inlineBytes: 300 };
  const { line, queue } = await plain(settings);
  const bodies = numbers(33, 10).map((text, index) =>
    index % 11 === 1 ? large(text) : text.padEnd(index % 5 ? 0 : 300),
  );
  await oneByOne(queue, bodies.slice(0, 11));
  await line.sweep();
  await oneByOne(queue, bodies.slice(11));
  await finish(queue, 22, (text) => text === '11');
  await queue.enqueue(large('43'), { delayMs: 1, idempotencyKey: 'key' });
  const expectWhole = async (live) => {
    // A new connection, which has nothing cached.
    const reader = await testLine({ root: line.root });
    const [waiting, dead] = await Promise.all([
      listed(reader.queue('q').peek({ limit: 100 }), initial),
      listed(reader.queue('q').deadLetters(), initial),
    ]);
    await reader.close();
    expect([waiting.slice(0, live), waiting.slice(live).join().replace('43', ''), dead]).toEqual([
      numbers(live, 32),
      '',
      ['11'],
    ]);
  };
  const expectNoLeak = async (counts = (_key) => true) => {
    expect(await drained(queue, initial)).toEqual(numbers(12, 32));
    await until(async () => (await line.sweep()) && (await objectKeys(line)).filter(counts).length === 2);
    expect(await pathsOf(line, /\/e-|\/objects\/|\/recent-keys\//)).toEqual([]);
  };
  return { line, expectWhole, expectNoLeak };
}

test('a sweeper that dies before or after any of its writes costs no payload and leaks nothing', async () => {
  const { line, expectWhole, expectNoLeak } = await untidy();
  // An index or a moved segment is written under a new key each time, so it is progress only once a znode names it.
  const old = new Set(await objectKeys(line));
  const state = async () => {
    const [nodes, keys] = await Promise.all([znodes(line), objectKeys(line)]);
    // A sweeper that is cut short may also put the same object in the trash again.
    const lasting = nodes.filter(({ path }) => !path.includes('/trash/'));
    return [...lasting.map(({ path, dataLength }) => path + dataLength), ...keys.filter((key) => old.has(key))].join();
  };

  // Each sweeper gets one step further than the last, and after any change the next starts from the shortest life.
  let changes = 0;
  for (let point = 1, before = await state(); ; point++) {
    const { diedAt } = await dieAt(point, { root: line.root }, (sweeper) => sweeper.sweep());
    const after = await state();
    if (after !== before || !diedAt) await expectWhole(11);
    if (!diedAt) break;
    if (after !== before) [point, before, changes] = [0, after, changes + 1];
  }
  expect(changes).toBeGreaterThan(8);
  // A run that a sweeper wrote and never committed is deleted only after an hour.
  await expectNoLeak((key) => old.has(key) || !key.includes('/runs/') || key.endsWith('.dead'));
}, 180_000);

test('sweepers that run at once cost no payload and leak nothing', async () => {
  const { line, expectWhole, expectNoLeak } = await untidy();
  const sweepers = await Promise.all(numbers(3).map(() => testLine({ root: line.root })));
  const buckets = async () => (await line.queue('q').stats()).buckets;
  const before = await buckets();
  const results = await Promise.all(sweepers.map((sweeper) => sweeper.sweep()));
  const deleted = results.reduce((sum, { deletedBuckets }) => sum + deletedBuckets, 0);
  expect(deleted).toBeGreaterThan(0);
  // The sweep may also have opened one, if an hour has just ended.
  expect([before - deleted, before - deleted + 1]).toContain(await buckets());
  await expectWhole(11);
  await expectNoLeak();
});

test('a sweep leaves the buckets that are sealed while it folds, so busy producers cannot hold it for ever', async () => {
  const { line, s3, direct } = await proxiedQueue({ bucketEntries: 10 });
  await oneByOne(direct, numbers(11));
  let indexes = 0;
  s3.onRequest(async ({ operation }) => {
    if (operation === 'PutObject' && ++indexes < 3) await oneByOne(direct, numbers(10));
  });

  expect(await line.sweep()).toMatchObject({ foldedBuckets: 1 });
});

test('a sweep leaves the messages that come due while it moves others', async () => {
  const { line, s3, direct } = await proxiedQueue();
  const comeDue = async () => {
    await direct.enqueue('late', { delayMs: 50 });
    const due = Date.now() + 1000;
    await until(async () => (await line.stores.zookeeper.clock()).earliest() > due);
  };
  await comeDue();
  let moves = 0;
  s3.onRequest(async ({ operation, key }) => {
    if (operation === 'PutObject' && key.startsWith('q/') && ++moves < 3) await comeDue();
  });

  await line.sweep();
  expect(await direct.stats()).toMatchObject({ waiting: 1, delayed: 1 });
});
