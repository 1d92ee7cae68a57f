import { Readable } from 'node:stream';
import { describe, expect, test } from 'vitest';
import { doctor } from '../../lib/admin/doctor/index.ts';
import { keep } from '../../lib/admin/recovery/examine.ts';
import { PermanentError } from '../../lib/index.ts';
import { PARKING } from '../../lib/ledger/parking.ts';
import { RECENT_KEYS } from '../../lib/storage/messages/idempotency-keys.ts';
import { UPLOADS } from '../../lib/storage/staged-object.ts';
import { testLine, until } from '../harness/line.ts';
import {
  batchOf,
  codeOf,
  DAY,
  drained,
  HOUR,
  isAppend,
  listed,
  lowerLimits,
  numbers,
  objectKeys,
  oneByOne,
  override,
  plain,
  proxiedQueue,
} from '../harness/queue.ts';
import { lose, recovered, throughLoss } from './fixture.ts';

const trimmed = async (message) => (await message.text()).trim();
const faultsIn = async ({ root }) => (await doctor({ root })).filter(({ status }) => status === 'fault');

describe.each([
  { when: 'since the last sweep', swept: false },
  { when: 'before the last sweep', swept: true },
])('what was accepted $when', ({ swept }) => {
  const lost = async (line) => {
    if (swept) await line.sweep();
    return throughLoss(line);
  };

  test('comes back in order under its ids: single, batched, large, streamed and uploaded', async () => {
    lowerLimits({ sharedBodyBytes: 50 });
    const { line, queue } = await plain({ bucketEntries: 10 });
    await oneByOne(queue, numbers(25));
    await queue.enqueueBatch(batchOf(numbers(2500, 25)));
    const { id } = await queue.enqueue('large'.padEnd(100));
    await queue.enqueue(Readable.from([Buffer.from('streamed')]));
    const { upload, url, headers } = await queue.createUpload({ size: 8 });
    await fetch(url, { method: 'PUT', headers, body: 'uploaded' });
    await queue.enqueueUpload(upload);

    const after = await lost(line);
    expect(after.result.queues).toMatchObject([{ name: 'q', messages: swept ? 0 : 2528, unreadable: [] }]);
    expect(await after.queue.get(id)).toMatchObject({ state: 'waiting' });
    await after.queue.enqueue('next');
    await after.line.sweep();
    expect(await faultsIn(line)).toEqual([]);
    expect(await drained(after.queue, trimmed)).toEqual([...numbers(2525), 'large', 'streamed', 'uploaded', 'next']);
  });

  test('keeps the order of a group that several connections took turns to write', async () => {
    const { line, queue } = await plain({ ordering: 'group', partitions: 3 });
    const { queue: distant, zk } = await proxiedQueue({}, { root: line.root });
    zk.delay(5);
    const writers = [queue, distant, (await testLine({ root: line.root })).queue('q')];
    for (const body of numbers(45)) await writers[body % 3].enqueue(body, { group: `g${body % 2}` });
    const seen = await drained((await lost(line)).queue);
    for (const parity of [0, 1])
      expect(seen.filter((body) => body % 2 === parity)).toEqual(numbers(45).filter((body) => body % 2 === parity));
  });

  test('keeps its delay, and no message passes one that was due before it', async () => {
    const { line, queue } = await plain();
    await queue.enqueueBatch(numbers(400).map((body) => ({ body: body.padEnd(100), delayMs: HOUR })));
    await queue.enqueue('first');
    await queue.enqueue('second', { delayMs: 50 });
    await until(async () => (await queue.enqueue('filler')) && (await queue.stats()).delayed === 400);
    await queue.enqueue('third');
    const after = await lost(line);
    expect(await after.queue.stats()).toMatchObject({ delayed: 400 });
    expect((await drained(after.queue)).filter((body) => body !== 'filler')).toEqual(['first', 'second', 'third']);
  });

  test('keeps its idempotency keys, and what was a duplicate does not become a message', async () => {
    override(RECENT_KEYS, { foldAt: 8 });
    const { line, queue } = await plain();
    const keyed = (bodies, options = {}) => bodies.map((body) => ({ body, idempotencyKey: body, ...options }));
    const first = await queue.enqueueBatch(keyed(numbers(20)));
    await line.sweep();
    await queue.enqueueBatch(keyed(numbers(10, 15)));
    await queue.enqueueBatch([...keyed(['24', 'late'], { delayMs: HOUR }), { body: 'no key', delayMs: HOUR }]);
    await queue.enqueue('24', { idempotencyKey: '24' });
    expect(await codeOf(queue.enqueue('other', { idempotencyKey: '3' }))).toBe('CONFLICT');

    const after = await lost(line);
    const repeats = await after.queue.enqueueBatch(keyed([...numbers(25), 'late']));
    expect(repeats.every(({ duplicate }) => duplicate)).toBe(true);
    expect(repeats.slice(0, 20).map(({ id }) => id)).toEqual(first.map(({ id }) => id));
    expect(await drained(after.queue)).toEqual(numbers(25));
    expect(await after.queue.stats()).toMatchObject({ delayed: 2 });
  });

  test('stays cancelled or rescheduled', async () => {
    const { line, queue } = await plain();
    const [early] = await queue.enqueueBatch(batchOf(['cancelled', 'a']));
    await line.sweep();
    const [late, reminder, moved] = await queue.enqueueBatch([
      { body: 'cancelled too' },
      { body: 'reminder', delayMs: HOUR },
      { body: 'moved', delayMs: HOUR },
      { body: 'b' },
    ]);
    for (const { id } of [early, late, reminder]) await queue.cancel(id);
    await queue.reschedule(moved.id, { delayMs: DAY });
    const { deliverAt } = await queue.get(moved.id);

    const after = await lost(line);
    expect(await drained(after.queue)).toEqual(['a', 'b']);
    expect(await after.queue.get(reminder.id)).toMatchObject({ state: 'cancelled' });
    expect(await after.queue.get(moved.id)).toMatchObject({ state: 'delayed', deliverAt });
    expect(await after.queue.stats()).toMatchObject({ delayed: 1 });
  });
});

test('only what was finished since the last sweep comes again, and a lease costs no attempt', async () => {
  const { line, queue } = await plain({ retainMs: 0, maxAttempts: 1 });
  await oneByOne(queue, ['finished', 'finished too']);
  await drained(queue);
  await oneByOne(queue, ['leased', 'waiting']);
  const [{ lease, fencingToken }] = await queue.lease();
  await line.sweep();
  await queue.ack(lease);

  const after = await throughLoss(line);
  const [again] = await after.queue.lease();
  expect(await again.text()).toBe('leased');
  expect(again.fencingToken).toBeGreaterThan(fencingToken + 1e9);
  expect(await codeOf(after.queue.ack(lease))).toBe('LEASE_LOST');
  await after.queue.ack(again.lease);
  expect(await drained(after.queue)).toEqual(['waiting']);
});

test("operators' calls hold with no sweep after them", async () => {
  override(PARKING, { keptGroups: 1 });
  const { line, queue } = await plain({ ordering: 'group' });
  await queue.enqueueBatch(batchOf(['purged'], { group: 'p' }));
  await queue.enqueue('purged timer', { group: 'p', delayMs: HOUR });
  await queue.purge();
  const groups = ['a', 'b', 'c', 'd', 'e'];
  const ids = await queue.enqueueBatch([1, 2].flatMap((n) => groups.map((group) => ({ body: group + n, group }))));
  await queue.drain(({ group }) => Promise.reject(new PermanentError(`No ${group}`)));
  for (const { id } of ids.slice(2, 5)) await queue.skip(id);
  await queue.discard(ids[3].id);
  await queue.redrive(ids[4].id);
  await queue.update({ maxAttempts: 7 });
  await queue.pause({ group: 'c' });
  await queue.pause();
  await (await line.createQueue('deleted')).enqueue('gone');
  await line.deleteQueue('deleted');

  const after = await throughLoss(line);
  expect(await after.line.listQueues()).toMatchObject([{ name: 'q', paused: true, settings: { maxAttempts: 7 } }]);
  expect(await after.queue.blocked()).toMatchObject([{ error: 'No a' }, { error: 'No b' }]);
  expect(await listed(after.queue.deadLetters())).toEqual(['c1']);
  await after.queue.resume();
  expect((await drained(after.queue)).toSorted((a, b) => a[0].localeCompare(b[0]))).toEqual(['d2', 'e2', 'e1']);
  await after.queue.resume({ group: 'c' });
  await after.queue.retry();
  expect((await drained(after.queue)).sort()).toEqual(['a1', 'a2', 'b1', 'b2', 'c2']);
  expect(await after.queue.stats()).toMatchObject({ waiting: 0, delayed: 0 });
});

test('groups that are parked after a recovery are found, like those that were parked before it', async () => {
  override(PARKING, { keptGroups: 0 });
  const { line, queue } = await plain({ ordering: 'group' });
  const block = async (each, group) => {
    await each.enqueue(group, { group });
    await each.drain(() => Promise.reject(new PermanentError('No')));
  };
  for (const group of 'abc') await block(queue, group);
  await queue.update({ maxAttempts: 7 });
  const after = await throughLoss(line);
  await block(after.queue, 'd');
  expect(await listed(after.queue.blocked())).toEqual([...'abcd']);
  expect(await after.queue.retry()).toBe(4);
  expect((await drained(after.queue)).sort()).toEqual([...'abcd']);
});

test('a schedule goes on, with one message for each occurrence', async () => {
  const { line, queue } = await plain();
  await queue.schedule('tick', { cron: '* * * * * *', missed: 'all' });
  const { scheduler } = await line.queues.current('q');
  await until(async () => (await scheduler.fireDue().then(() => queue.stats())).waiting >= 2);
  const before = await listed(queue.peek({ limit: 100 }), ({ id }) => id);

  const after = await throughLoss(line);
  const { scheduler: restored } = await after.line.queues.current('q');
  await until(async () => (await restored.fireDue().then(() => after.queue.stats())).waiting > before.length);
  const all = await after.queue.peek({ limit: 100 });
  expect(all.slice(0, before.length).map(({ id }) => id)).toEqual(before);
  const times = all.map(({ attributes }) => Date.parse(attributes['scheduled-for']));
  expect(times).toEqual(times.map((_, index) => times[0] + 1000 * index));
});

test('the messages of a schedule that had missed more than it makes up for come back', async () => {
  lowerLimits({ missedOccurrences: 2 });
  const { line, queue } = await plain();
  const { nextAt } = await queue.schedule('tick', { cron: '* * * * * *', missed: 'all' });
  await until(() => Date.now() > nextAt.getTime() + 3500);
  await (await line.queues.current('q')).scheduler.fireDue();
  const ids = (of) => listed(of.peek({ limit: 100 }), ({ id }) => id);
  const before = await ids(queue);
  expect(before.length).toBeGreaterThanOrEqual(2);
  expect(await ids((await throughLoss(line)).queue)).toEqual(before);
});

test('a second loss, at once or after some work, repeats nothing and leaves no object behind', async () => {
  const { line, queue } = await plain({ bucketEntries: 10, retainMs: 0 });
  await oneByOne(queue, numbers(30));
  await queue.enqueue('soon', { delayMs: 1 });
  const second = await throughLoss((await throughLoss(line)).line);
  await until(async () => (await second.queue.nextDueMs()) === 0);
  expect(await drained(second.queue)).toEqual([...numbers(30), 'soon']);
  await second.line.sweep();

  const third = await throughLoss(line);
  expect(await drained(third.queue)).toEqual([]);
  await keep(third.line.stores);
  await until(async () => (await third.line.sweep()) && (await objectKeys(third.line)).length === 0);
});

test('an upload that commits long after a checkpoint has passed it is found', async () => {
  const { line, zk, queue, other, s3 } = await proxiedQueue();
  override(UPLOADS, { freshMs: -1 });
  zk.onRequest(async (request) => {
    if (isAppend(request)) await other.sweep();
  });
  await queue.enqueue('slow');
  expect(s3.requests.filter(({ method, key }) => method === 'PUT' && key.startsWith('q/'))).toHaveLength(2);
  expect(await drained((await throughLoss(line)).queue)).toEqual(['slow']);
});

test('a damaged upload is named and left where it is, and the others come back', async () => {
  const { line, queue } = await plain();
  await oneByOne(queue, ['a', 'b', 'c']);
  const keys = await objectKeys(line);
  await line.stores.s3.put(keys[1], Buffer.from('damaged'));
  const after = await throughLoss(line);
  expect(after.result.queues[0].unreadable).toEqual([keys[1]]);
  expect(await drained(after.queue)).toEqual(['a', 'c']);
});

test('a worker and a producer that live through the loss wait for the recovery and go on', async () => {
  const { line, queue } = await plain();
  const [seen, errors] = [[], []];
  queue.consume(async (message) => void seen.push(await message.text())).on('error', (error) => errors.push(error));
  await queue.enqueue('before');
  await until(async () => seen.length === 1 && (await queue.stats()).inFlight === 0);
  await line.sweep();

  await lose(line);
  // If this call is the first to learn of the loss, it has made an upload by then, and says only to try again.
  expect(await codeOf(queue.enqueue('refused'))).toBe('UNAVAILABLE');
  await expect(queue.enqueue('refused')).rejects.toMatchObject({
    code: 'UNAVAILABLE',
    message: expect.stringMatching(/bucketline recover/),
  });
  expect(await codeOf(line.createQueue('q'))).toBe('UNAVAILABLE');
  await until(() => errors.length > 0);
  await recovered({ root: line.root });
  await queue.enqueue('after');
  await until(() => seen.includes('after'));
  expect(seen.filter((body) => body !== 'refused')).toEqual(['before', 'after']);
});
