import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { FIND_PAGE } from '../../lib/admin/find.ts';
import { PermanentError } from '../../lib/index.ts';
import { PARKING } from '../../lib/ledger/parking.ts';
import { testLine, until } from '../harness/line.ts';
import {
  batchOf,
  codeOf,
  DAY,
  drained,
  HOUR,
  large,
  listed,
  numbers,
  objectKeys,
  oneByOne,
  override,
  pathsOf,
  plain,
  proxiedQueue,
} from '../harness/queue.ts';

const stateOf = async (queue, which) => (await queue.get(which))?.state;
const refuse = () => {
  throw new PermanentError('Out of stock');
};

test('get follows a message through every state, by its id and by its key', async () => {
  const { queue } = await plain({ ordering: 'group', partitions: 3, retryDelayMs: HOUR, maxRetryDelayMs: HOUR });
  const deliverAt = new Date(Date.now() + DAY);
  const { id } = await queue.enqueue({ order: 91 }, { group: 'ann', priority: 4, idempotencyKey: 'o-91', deliverAt });
  expect(id).toMatch(/^[0-9a-z-]{20,50}$/);
  expect(await queue.get(id)).toMatchObject({
    id,
    group: 'ann',
    priority: 4,
    state: 'delayed',
    attempts: 0,
    deliverAt,
  });

  await queue.reschedule(id, { delayMs: 0 });
  const [first] = await queue.lease({ waitMs: 20_000 });
  expect(await queue.get(id)).toMatchObject({ state: 'in-flight', attempts: 1, deliverAt: undefined });
  await queue.fail(first.lease, { error: 'Timed out' });
  expect(await queue.get(id)).toMatchObject({
    state: 'retrying',
    attempts: 1,
    error: 'Timed out',
    retryAt: expect.any(Date),
  });
  await queue.retry(id);
  await queue.drain(refuse);
  expect(await queue.get(id)).toMatchObject({ state: 'blocked', attempts: 2, error: 'Out of stock' });
  await queue.skip(id);
  expect(await queue.get(id)).toMatchObject({ state: 'dead', attempts: 2, error: 'Out of stock' });
  await queue.redrive(id);
  expect(await queue.get(id)).toMatchObject({ state: 'waiting', attempts: 0, error: undefined });
  await drained(queue);

  const found = await queue.get({ idempotencyKey: 'o-91' });
  expect(found).toMatchObject({ id, state: 'finished' });
  expect(await found.json()).toEqual({ order: 91 });
  expect(await stateOf(queue, ` ${id.toUpperCase()}\n`)).toBe('finished');
});

test('a message that is over keeps its attempts and last error', async () => {
  const { line, queue } = await plain({ ordering: 'group', retryDelayMs: HOUR, maxRetryDelayMs: HOUR });
  const sent = await queue.enqueueBatch(['flaky', 'given up', 'smooth'].map((body) => ({ body, group: body })));
  const failing = (error) => (message) => message.group === 'smooth' || Promise.reject(new Error(error));
  for (const error of ['Timed out', 'Refused']) {
    await queue.retry();
    await queue.drain(failing(error));
  }
  await queue.cancel(sent[1].id);
  await queue.retry();
  await queue.enqueue('next', { group: 'flaky' });
  await drained(queue);
  await line.sweep();

  const failure = { error: 'Refused', failedAt: expect.any(Date) };
  expect(await queue.get(sent[0].id)).toMatchObject({ state: 'finished', attempts: 3, ...failure });
  expect((await queue.find()).map(({ state, attempts, error }) => [state, attempts, error])).toEqual([
    ['finished', 3, 'Refused'],
    ['cancelled', 2, 'Refused'],
    ['finished', 1, undefined],
    ['finished', 1, undefined],
  ]);
});

test('a message that is cancelled after its only attempt was handed back keeps that attempt', async () => {
  const { queue } = await plain();
  const { id } = await queue.enqueue('a');
  await queue.lease();
  await queue.release(id);
  await queue.cancel(id);
  expect(await queue.get(id)).toMatchObject({ state: 'cancelled', attempts: 1, error: undefined });
});

test('what was never there, or was purged or discarded, is not found', async () => {
  const { line, queue } = await plain({ ordering: 'none' });
  const dead = await queue.enqueue('dead');
  await queue.drain(refuse);
  const purged = await queue.enqueueBatch([{ body: 'now' }, { body: 'later', delayMs: DAY }]);
  await queue.purge();
  await queue.discard(dead.id);
  const foreign = await (await line.createQueue('other')).enqueue('x');
  const others = ['nonsense', `${'0'.repeat(24)}-0`, dead.id.replace(/0$/, '7')];
  for (const id of [dead, ...purged, foreign].map(({ id }) => id).concat(others)) {
    expect(await queue.get(id)).toBeUndefined();
    expect(await codeOf(queue.cancel(id))).toBe('NOT_FOUND');
  }
  expect(await queue.get({ idempotencyKey: 'unused' })).toBeUndefined();
  expect(await queue.find()).toEqual([]);
  for (const bad of [undefined, '', 7, {}, { id: 'x' }]) expect(await codeOf(queue.get(bad))).toBe('INVALID_INPUT');
});

test('a look-up that begins in the bucket before its own reads few entries of either', async () => {
  const { queue, direct, line } = await proxiedQueue({ bucketEntries: 200, inlineBytes: 100 });
  const sent = [];
  for (const body of numbers(400)) {
    if (body === '199' || body === '201') await sleep(50);
    sent.push(await direct.enqueue(body));
  }
  await queue.info();
  const { counters } = line.stores.zookeeper;
  const before = counters.reads;
  expect(await queue.get(sent[200].id)).toMatchObject({ state: 'waiting' });
  expect(counters.reads - before).toBeLessThan(150);
});

test('a look-up reads one segment, wherever in a folded backlog its message lies', async () => {
  const { s3, queue, direct, other } = await proxiedQueue({ bucketEntries: 10 });
  const ids = [];
  for (let batch = 0; batch < 45; batch++) {
    // The repeated key leaves a hole in each segment.
    const sent = await direct.enqueueBatch([{ body: 'same', idempotencyKey: 'k' }, ...batchOf(numbers(3, 3 * batch))]);
    ids.push(...sent.slice(1).map(({ id }) => id));
  }
  await other.sweep();
  await queue.get(ids[100]);
  expect(s3.requests.filter(({ key }) => !key.includes('/index-'))).toHaveLength(1);
  expect(await Promise.all(ids.map(async (id) => (await queue.get(id)).text()))).toEqual(numbers(135));
});

test('a search of the log for many messages that are overdue in the timers costs no more than for a few', async () => {
  const { zk, queue, direct, travelTo } = await proxiedQueue();
  await direct.enqueue('in the log');
  const sent = await direct.enqueueBatch(numbers(200).map((body) => ({ body, delayMs: HOUR + Number(body) })));
  await travelTo(Date.now() + 2 * HOUR);
  let requests = 0;
  zk.onRequest(() => {
    requests++;
    return 'pass';
  });
  await Promise.all(sent.map(({ id }) => queue.cancel(id)));
  expect(requests).toBeLessThan(200);
  expect(await drained(queue)).toEqual(['in the log']);
});

test('a look-up that starts in the middle of a bucket which several producers have filled cancels the right message', async () => {
  const { line, queue } = await plain({ inlineBytes: 4096 });
  const fill = async (producer) => {
    const own = (await testLine({ root: line.root })).queue('q');
    const sent = [];
    for (const round of numbers(120))
      sent.push(
        ...(await own.enqueueBatch(batchOf(numbers(1 + (round % 13)).map((index) => `${producer} ${round} ${index}`)))),
      );
    return sent.map(({ id }) => id);
  };
  const ids = (await Promise.all([0, 1, 2].map(fill))).flat();
  const chosen = ids.filter((_, index) => index % 400 === 399);
  for (const id of chosen) {
    await (await testLine({ root: line.root })).queue('q').cancel(id);
  }
  const left = await drained(queue, ({ id }) => id);
  expect(left.sort()).toEqual(ids.filter((id) => !chosen.includes(id)).sort());
});

test('a delayed message is found among thousands with its due time, before and after they join the log', async () => {
  const { queue } = await plain({ ordering: 'none' });
  const deliverAt = new Date(Date.now() + 3000);
  const sent = await queue.enqueueBatch(batchOf(numbers(4000), { deliverAt }));
  const textsOf = () =>
    Promise.all([0, 999, 1000, 2345, 3999].map(async (at) => (await queue.get(sent[at].id)).text()));
  expect(await textsOf()).toEqual(['0', '999', '1000', '2345', '3999']);
  await queue.lease({ waitMs: 20_000 });
  expect(await textsOf()).toEqual(['0', '999', '1000', '2345', '3999']);
});

test('a parked message whose bucket is gone is found, by its key too, and can be cancelled', async () => {
  override(PARKING, { keptGroups: 0 });
  const { line, queue } = await plain({ ordering: 'group', retainMs: 0, dedupeWindowMs: 1 });
  const bodies = ['head', 'second', 'third'];
  const [head, second] = await queue.enqueueBatch(bodies.map((body) => ({ body, group: 'a', idempotencyKey: body })));
  const done = await queue.enqueue('done', { group: 'b', idempotencyKey: 'done' });
  await queue.drain((message) => message.group === 'a' && refuse());
  await until(async () => (await line.sweep()) && !(await queue.get(done.id)));

  expect(await queue.get({ idempotencyKey: 'head' })).toMatchObject({ state: 'blocked', error: 'Out of stock' });
  expect(await listed(queue.find())).toEqual(bodies);
  await queue.cancel(second.id);
  await line.sweep();
  expect(await stateOf(queue, second.id)).toBe('cancelled');
  await queue.cancel(head.id);
  expect(await drained(queue)).toEqual(['third']);
});

test('a key finds its message after its window, and nothing is kept of either after the retention', async () => {
  const { line, queue } = await plain({ ordering: 'none', retainMs: 0, dedupeWindowMs: 1 });
  await queue.enqueue('kept', { idempotencyKey: 'k' });
  const others = await queue.enqueueBatch([{ body: 'now' }, ...batchOf([large('a'), large('b')], { delayMs: DAY })]);
  await queue.reschedule(others[2].id, { delayMs: 2 * DAY });
  for (const { id } of others) await queue.cancel(id);
  await until(async () => (await line.sweep()) && (await pathsOf(line, /recent-keys\//)).length === 0);
  expect(await stateOf(queue, { idempotencyKey: 'k' })).toBe('waiting');

  expect(await drained(queue)).toEqual(['kept']);
  await until(async () => (await line.sweep()) && (await objectKeys(line)).length === 0);
  expect(await pathsOf(line, /journal\//)).toEqual([]);
  expect(await queue.get({ idempotencyKey: 'k' })).toBeUndefined();
  for (const { id } of others) expect(await queue.get(id)).toBeUndefined();
});

test('find lists each message once, oldest first, wherever it is, and goes on from any cursor', async () => {
  override(FIND_PAGE, { first: 2, growth: 2 });
  const { queue } = await plain({ ordering: 'group', partitions: 2, onExhausted: 'dead-letter' });
  const send = async (body, options = {}) => (await queue.enqueue(body, { group: 'a', ...options })).id;
  await send('delayed', { delayMs: DAY });
  await send('finished', { group: 'b' });
  const again = await send('redriven');
  await send('dead', { group: 'c', priority: 3 });
  await queue.drain((message) => message.group === 'b' || refuse());
  await queue.cancel(await send('reminder', { delayMs: DAY }));
  await queue.reschedule(await send('moved', { delayMs: DAY, group: 'b' }), { delayMs: HOUR });
  await queue.cancel(await send('cancelled'));
  await send('waiting');
  await queue.redrive(again);

  const all = await queue.find();
  const bodies = ['delayed', 'finished', 'redriven', 'dead', 'reminder', 'moved', 'cancelled', 'waiting'];
  const states = ['delayed', 'finished', 'waiting', 'dead', 'cancelled', 'delayed', 'cancelled', 'waiting'];
  expect(await listed(all)).toEqual(bodies);
  expect(all.map(({ state }) => state)).toEqual(states);
  for (const [index, { cursor }] of all.entries())
    expect(await listed(queue.find({ after: cursor }))).toEqual(bodies.slice(index + 1));
  for (const state of [...new Set(states), 'blocked'])
    expect(await listed(queue.find({ state }))).toEqual(bodies.filter((_, index) => states[index] === state));
  expect(await listed(queue.find({ group: 'b' }))).toEqual(['finished', 'moved']);
  const span = { since: all[3].enqueuedAt, until: all[5].enqueuedAt };
  const within = all.filter(({ enqueuedAt }) => span.since <= enqueuedAt && enqueuedAt <= span.until);
  expect(await listed(queue.find(span))).toEqual(await listed(within));
  for (const bad of [{ state: 'lost' }, { after: 'x' }, { since: new Date(2), until: new Date(1) }])
    expect(await codeOf(listed(queue.find(bad)))).toBe('INVALID_INPUT');
});

test('finishedSince takes what was finished from then on, however early it was enqueued, and a dry run only counts', async () => {
  override(PARKING, { keptGroups: 0 });
  const { queue, travelTo } = await proxiedQueue({ ordering: 'group' });
  await oneByOne(queue, ['parked', 'behind'], { group: 'a' });
  const { id } = await queue.enqueue('redriven', { group: 'b' });
  await queue.enqueue('early', { group: 'c' });
  await queue.drain((message) => message.group === 'c' || refuse());
  await queue.skip(id);
  await queue.enqueue('late', { group: 'c' });

  const deployed = Date.now() + 2 * 60_000;
  await travelTo(deployed + 1000);
  const finishedSince = new Date(deployed);
  expect(await queue.replay({ finishedSince, dryRun: true })).toBe(0);
  await drained(queue);
  await queue.retry();
  await queue.redrive();
  await drained(queue);
  expect(await queue.replay({ finishedSince, dryRun: true })).toBe(4);
  expect(await queue.replay({ finishedSince: new Date(0), dryRun: true })).toBe(5);
  expect(await queue.replay({ finishedSince: new Date(deployed + HOUR), dryRun: true })).toBe(0);
  expect(await queue.stats()).toMatchObject({ waiting: 0 });
  expect(await queue.replay({ finishedSince })).toBe(4);
  const copies = await queue.peek();
  expect(await listed(copies)).toEqual(['parked', 'behind', 'redriven', 'late']);
  expect(await stateOf(queue, copies[2].id)).toBe('waiting');
});
