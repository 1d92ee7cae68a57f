import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, test } from 'vitest';
import { PermanentError, RateLimited } from '../../lib/index.ts';
import { copyBefore } from '../../lib/ledger/copying.ts';
import { THROTTLES } from '../../lib/ledger/group-limits.ts';
import { COPYING } from '../../lib/ledger/lag.ts';
import { PARKING } from '../../lib/ledger/parking.ts';
import { partitionOf } from '../../lib/storage/layout.ts';
import { until } from '../harness/line.ts';
import { codeOf, listed, lowerLimits, override } from '../harness/queue.ts';
import { drained, fill, gate, HOUR_MS, numbered, settled, testQueue, texts } from './fixture.ts';
import { mostWithin, overlaps } from './limits-fixture.ts';

const hourly = (count: number) => ({ count, perMs: HOUR_MS });
const limitsOf = async (queue) => (await queue.why()).causes.flatMap(({ limit }) => limit ?? []);
const inHours = async (queue) => Math.round((await queue.nextDueMs()) / HOUR_MS);
const spread = (count: number) => numbered(count).map((body) => ({ body, group: `g${body}` }));

describe('the limits of a queue', () => {
  test('maxConcurrency holds over workers and partitions, and is used in full', async () => {
    const { queue, elsewhere } = await testQueue({ ordering: 'group', partitions: 4, maxConcurrency: 3 });
    await queue.enqueueBatch(spread(60));
    const [seen, finish] = [overlaps(), gate()];
    for (const each of [queue, await elsewhere(), await elsewhere()])
      each.consume(
        () =>
          seen.during(
            '',
            finish.opened.then(() => sleep(2)),
          ),
        { concurrency: 2 },
      );
    await until(() => seen.running() === 3);
    expect(await limitsOf(queue)).toEqual(['maxConcurrency']);
    finish.open();
    await settled(queue);
    expect(seen.most.all).toBe(3);
  });

  test('a new maxConcurrency counts the leases that are out, and an ack in one partition makes room in another', async () => {
    const { queue } = await testQueue({ ordering: 'group', partitions: 4 });
    await queue.enqueueBatch(spread(12));
    const first = await queue.lease({ maxMessages: 3 });
    await queue.update({ maxConcurrency: 4 });
    expect(await queue.lease({ maxMessages: 10 })).toHaveLength(1);
    expect(await queue.lease()).toEqual([]);
    const waiting = queue.lease({ waitMs: 20_000 });
    await queue.ack(first[0].lease);
    expect(await waiting).toHaveLength(1);
    await queue.ack(first[1].lease);
    expect(await queue.lease({ maxMessages: 10 })).toHaveLength(1);
    await queue.update({ maxConcurrency: null });
    expect(await queue.lease({ maxMessages: 10 })).toHaveLength(6);
  });

  test('the room of a worker that is gone, or of a lease that ran out, goes to another', async () => {
    const { queue, distant } = await testQueue({ ordering: 'none', partitions: 3, maxConcurrency: 2 });
    await queue.enqueueBatch(spread(9));
    const far = await distant();
    const worker = far.queue.consume(() => gate().opened).on('error', () => {});
    await settled(queue, { inFlight: 1 });
    expect(await queue.lease({ maxMessages: 5, leaseMs: 500 })).toHaveLength(1);
    await far.line.close({ timeoutMs: 0 });
    await worker.done;
    queue.consume(() => {}, { concurrency: 4 });
    await settled(queue);
  });

  test('a busy partition does not keep the room from another', async () => {
    const { queue } = await testQueue({ ordering: 'group', partitions: 2, maxConcurrency: 1 });
    const [busy, quiet] = [0, 1].map((index) => numbered(20).find((group) => partitionOf(group, 2) === index));
    await fill(queue, numbered(5000), { group: busy });
    const seen: string[] = [];
    queue.consume(({ group }) => sleep(10, seen.push(group)), { concurrency: 4 });
    await until(() => seen.length > 0);
    await queue.enqueue('x', { group: quiet });
    await until(() => seen.includes(quiet));
  });

  test('rateLimit holds in every span, for workers and batches together', async () => {
    const rateLimit = { count: 10, perMs: 300 };
    const { queue, elsewhere } = await testQueue({ ordering: 'none', partitions: 2, rateLimit });
    await queue.enqueueBatch(spread(50));
    const starts: number[] = [];
    queue.consume(() => void starts.push(performance.now()), { concurrency: 3 });
    (await elsewhere()).consumeBatch((all) => void starts.push(...all.map(() => performance.now())), {
      maxMessages: 4,
    });
    await settled(queue);
    expect(starts).toHaveLength(50);
    expect(mostWithin(starts, rateLimit.perMs)).toBeLessThanOrEqual(10);
  });

  test('a start that a slow S3 delays is counted when it happens', async () => {
    const { queue, distant } = await testQueue({ ordering: 'none', rateLimit: { count: 2, perMs: 500 } });
    await queue.enqueueBatch(spread(4));
    const far = await distant();
    far.s3.delay(300);
    const starts: number[] = [];
    far.queue.consume(() => void starts.push(performance.now()), { concurrency: 4 });
    await settled(queue);
    expect(mostWithin(starts, 500)).toBeLessThanOrEqual(2);
  });

  test('what waits for rateLimit is not leased, is named by why, and is due when the span has passed', async () => {
    const { queue } = await testQueue({ ordering: 'none', partitions: 3, rateLimit: hourly(5) });
    await queue.enqueueBatch(spread(12));
    const [leased] = await queue.lease();
    await queue.ack(leased.lease);
    expect(await queue.drain(() => {}, { concurrency: 2 })).toEqual({ completed: 4, failed: 0, remaining: 7 });
    expect(await queue.lease()).toEqual([]);
    expect(await queue.stats()).toMatchObject({ waiting: 7, inFlight: 0 });
    expect(await queue.why()).toMatchObject({ moving: true, summary: expect.stringContaining('rateLimit') });
    expect(await inHours(queue)).toBe(1);

    await queue.update({ rateLimit: hourly(6) });
    expect(await queue.lease({ maxMessages: 5 })).toMatchObject([{ attempt: 1 }]);
  });
});

describe.each(['group', 'none'] as const)('the limits of a group in a %s queue', (ordering) => {
  test('groupRateLimit holds each group apart, and lets it go on by itself', async () => {
    const { queue, elsewhere } = await testQueue({ ordering, partitions: 2, groupRateLimit: { count: 2, perMs: 200 } });
    await fill(
      queue,
      numbered(6).flatMap((index) => [`a${index}`, `b${index}`, `c${index}`]),
    );
    const starts = { a: [], b: [], c: [] };
    for (const each of [queue, await elsewhere()])
      each.consumeBatch((all) => void all.map(({ group }) => starts[group].push(performance.now())), {
        concurrency: 2,
      });
    await settled(queue);
    for (const times of Object.values(starts)) expect([times.length, mostWithin(times, 200) <= 2]).toEqual([6, true]);
  });

  test('many groups keep their rate outside the ledger, and go on when it is removed', async () => {
    override(THROTTLES, { kept: 5 });
    const { line, queue, stored, elsewhere } = await testQueue({ ordering, groupRateLimit: hourly(1) });
    await queue.enqueueBatch(spread(600));
    expect(await drained(queue, 100)).toHaveLength(600);
    await line.sweep();
    await queue.enqueueBatch([...spread(600), { body: 'new', group: 'new' }]);
    expect(await drained(await elsewhere(), 100)).toEqual(['new']);

    const { ledger } = await stored.partitions[0].ledger.read({});
    expect(ledger.backlogs.length + ledger.throttles.length).toBeLessThanOrEqual(2 * PARKING.keptGroups + 5);
    expect(await inHours(queue)).toBe(1);
    expect(await queue.stats()).toMatchObject({ waiting: 600, blockedGroups: 0 });
    expect(await limitsOf(queue)).toContain('groupRateLimit');
    expect(await listed(queue.peek({ limit: 1000 }))).toHaveLength(600);

    await queue.update({ groupRateLimit: null });
    expect(await drained(queue, 100)).toHaveLength(600);
  });

  test('RateLimited holds back its group alone, costs no attempt, and ends with resume', async () => {
    const { queue } = await testQueue({ ordering, partitions: 2, maxAttempts: 1 });
    await fill(queue, ['a0', 'b0', 'a1', 'b1']);
    const seen: string[] = [];
    const result = await queue.drain(async (message) => {
      seen.push(await message.text());
      if (message.group === 'a') throw new RateLimited(HOUR_MS);
    });
    expect([seen.sort(), result]).toEqual([['a0', 'b0', 'b1'], { completed: 2, failed: 0, remaining: 2 }]);
    await fill(queue, ['a2'], { priority: 5 });
    expect(await queue.lease()).toEqual([]);
    expect((await queue.why()).causes[0]).toMatchObject({ kind: 'limit', limit: 'RateLimited', group: 'a' });
    expect(await inHours(queue)).toBe(1);

    await queue.resume({ group: 'a' });
    const attempts: string[] = [];
    await queue.drain(async (message) => void attempts.push(`${await message.text()} ${message.attempt}`));
    expect(attempts).toEqual(['a2 1', 'a0 1', 'a1 1']);
  });

  test('a paused group waits while others go on, even once it is parked and copied', async () => {
    override(PARKING, { keptGroups: 0 });
    const { queue, stored, elsewhere } = await testQueue({ ordering });
    await queue.pause({ group: 'a' });
    await fill(queue, ['a0', 'b0', 'a1', 'b1', 'a2']);
    expect(await drained(queue)).toEqual(['b0', 'b1']);
    expect(await queue.stats()).toMatchObject({ waiting: 3, paused: false, pausedGroups: ['a'] });
    expect((await queue.why()).causes).toMatchObject([
      { kind: 'paused-group', command: 'bucketline resume jobs --group a' },
    ]);
    expect(await queue.nextDueMs()).toBeUndefined();
    expect(await queue.replay({ group: 'a' })).toBe(0);
    expect(await copyBefore(stored.partitions[0], 0, 5)).toBe(true);

    await queue.resume({ group: 'a' });
    const other = await elsewhere();
    const [first] = await other.lease();
    await other.fail(first.lease, { retryAfterMs: 0 });
    expect(await drained(await elsewhere())).toEqual(['a0', 'a1', 'a2']);
    expect(await queue.stats()).not.toHaveProperty('pausedGroups');
  });
});

describe('groupConcurrency', () => {
  test('a quiet group passes a flood, which gets exactly its share', async () => {
    const { queue, elsewhere } = await testQueue({ ordering: 'none', partitions: 2, groupConcurrency: 3 });
    await fill(queue, numbered(200, 'a'));
    await queue.enqueueBatch([{ body: 'b', group: 'b' }, { body: 'no group' }]);
    const [seen, finish, done] = [overlaps(), gate(), [] as string[]];
    const handler = async (message) => {
      await seen.during(message.group, message.group === 'a' ? finish.opened.then(() => sleep(1)) : sleep(0));
      done.push(await message.text());
    };
    for (const each of [queue, await elsewhere()]) each.consume(handler, { concurrency: 4 });
    await until(() => done.length === 2 && seen.running('a') === 3);
    expect((await queue.why()).causes).toMatchObject([{ limit: 'groupConcurrency', group: 'a' }]);
    finish.open();
    await settled(queue);
    expect([seen.most.a, new Set(done).size, done.length]).toEqual([3, 202, 202]);
  });

  test('it counts what was running before it was set, and its removal frees what waits', async () => {
    const { queue } = await testQueue({ ordering: 'none' });
    await fill(queue, [...numbered(5, 'a'), 'b0']);
    await queue.lease({ maxMessages: 2 });
    await queue.update({ groupConcurrency: 2 });
    expect(await texts(await queue.lease({ maxMessages: 10 }))).toEqual(['b0']);
    await queue.update({ groupConcurrency: null });
    expect(await texts(await queue.lease({ maxMessages: 10 }))).toEqual(['a2', 'a3', 'a4']);
  });

  test('groups that fall far behind are copied, and what is cancelled or lost among them is not passed over', async () => {
    override(COPYING, { lagBytes: 8192 });
    const { line, queue, stored, payloads, segmentKey, elsewhere } = await testQueue({
      ordering: 'none',
      groupConcurrency: 1,
    });
    const bodies = numbered(100).flatMap((index) => [`a${index}`, `b${index}`]);
    const ids = await fill(queue, bodies);
    const [lost] = await fill(queue, ['a-lost']);
    await fill(queue, ['a-last', 'b-last']);
    const held = await (await elsewhere()).lease({ maxMessages: 5 });
    await queue.cancel(ids[10]);
    expect(await queue.get(ids[11])).toMatchObject({ state: 'waiting' });
    await payloads.delete([await segmentKey(200)]);
    await line.sweep();
    expect((await stored.partitions[0].ledger.read({})).ledger.copiedTo[0]).toBeGreaterThan(0);

    for (const { lease } of held) await queue.ack(lease);
    const rest = await drained(await elsewhere(), 10);
    expect(rest.sort()).toEqual([...bodies.slice(2).filter((body) => body !== 'a5'), 'a-last', 'b-last'].sort());
    expect(await queue.deadLetters()).toMatchObject([{ id: lost }]);
  });

  test("one group's due retries do not fill the ledger", async () => {
    lowerLimits({ activeGroups: 100 });
    const { queue } = await testQueue({ ordering: 'none', retryDelayMs: HOUR_MS });
    await fill(queue, numbered(300, 'a'));
    await queue.drainBatch(() => Promise.reject(new Error('down')), { maxMessages: 50 });
    await queue.update({ groupConcurrency: 1 });
    await queue.retry();
    const [finish, seen] = [gate(), [] as string[]];
    queue.consume(({ group }) => seen.push(group) && group === 'a' && finish.opened, { concurrency: 4 });
    await until(() => seen.length > 0);
    await fill(queue, ['b0', 'b1']);
    await until(() => seen.length === 3);
    expect(seen).toEqual(['a', 'b', 'b']);
    finish.open();
  });
});

test.each(['strict', 'none'] as const)(
  'RateLimited with no group comes again by itself in a %s queue',
  async (ordering) => {
    const { queue } = await testQueue({ ordering, maxAttempts: 1 });
    await queue.enqueue('x');
    const [times, events] = [[] as number[], [] as string[]];
    queue
      .consume(() => (times.push(performance.now()) < 3 ? Promise.reject(new RateLimited(100)) : undefined))
      .on('rateLimited', (_, { scope }) => events.push(scope))
      .on('completed', ({ attempt }) => events.push(`attempt ${attempt}`));
    await until(() => events.length === 3);
    expect(events).toEqual(['group', 'group', 'attempt 1']);
    expect(mostWithin(times, 95)).toBe(1);
  },
);

test('RateLimited can hold back the whole queue, from a handler or a lease, until resume', async () => {
  const { queue } = await testQueue({ ordering: 'group', partitions: 3, maxAttempts: 1 });
  await queue.enqueueBatch(spread(9));
  let calls = 0;
  await queue.drain(() => Promise.reject(new RateLimited(HOUR_MS + calls++, { scope: 'queue' })));
  expect([calls, await queue.lease(), await inHours(queue), await limitsOf(queue)]).toEqual([
    1,
    [],
    1,
    ['RateLimited'],
  ]);
  await queue.resume();
  const [leased] = await queue.lease();
  await queue.fail(leased.lease, { rateLimitedMs: HOUR_MS, scope: 'queue' });
  expect(await queue.lease()).toEqual([]);
  await queue.resume();
  expect(await drained(queue)).toHaveLength(9);
});

test('a sweep frees the parked groups of a resume whose caller died half-way', async () => {
  override(PARKING, { keptGroups: 0 });
  const { line, queue, stored } = await testQueue({ ordering: 'group' });
  await queue.pause({ group: 'a' });
  await fill(queue, ['a0']);
  expect(await drained(queue)).toEqual([]);
  await stored.queue.update((record) => ({ ...record, pausedGroups: undefined, reconsidering: 'id' }), {});
  expect(await drained(queue)).toEqual([]);
  await line.sweep();
  expect(await drained(queue)).toEqual(['a0']);
});

test.each(['the same', 'another'])(
  'one drain on %s connection takes all the parked groups that were freed',
  async (which) => {
    override(PARKING, { keptGroups: 1 });
    const { queue, elsewhere } = await testQueue({ ordering: 'group' });
    const ids = await fill(
      queue,
      [...'abcde'].flatMap((group) => [`${group}1`, `${group}2`]),
    );
    await queue.drain(() => Promise.reject(new PermanentError('no')));
    for (const id of [ids[4], ids[6], ids[8]]) await queue.skip(id);
    await queue.pause({ group: 'c' });
    await queue.pause();
    await queue.resume();
    expect((await drained(queue, 100)).sort()).toEqual(['d2', 'e2']);
    await queue.resume({ group: 'c' });
    await queue.retry();
    const rest = await drained(which === 'another' ? await elsewhere() : queue, 100);
    expect(rest.sort()).toEqual(['a1', 'a2', 'b1', 'b2', 'c2']);
  },
);

test('throttles that have run out leave nothing stored', async () => {
  override(THROTTLES, { kept: 0 });
  const { queue, stored, distant } = await testQueue({ ordering: 'group', groupRateLimit: hourly(1) });
  await queue.enqueueBatch(spread(5));
  await drained(queue);
  const { line, zk } = await distant();
  const runs = async () => (await stored.partitions[0].ledger.parked.table.snapshot({})).runs.length;
  await line.sweep();
  expect(await runs()).toBeGreaterThan(0);
  zk.shiftTime(2 * HOUR_MS);
  await line.stores.zookeeper.commit([{ op: 'set', path: '/clock' }]);
  await line.sweep();
  expect(await runs()).toBe(0);
});

test('a queue without limits never reads or makes their znode', async () => {
  const { queue, distant, tree } = await testQueue({ ordering: 'none', partitions: 2 });
  await queue.enqueueBatch(spread(5));
  const far = await distant();
  const requests: unknown[] = [];
  far.zk.onRequest((request) => void requests.push(request));
  expect(await drained(far.queue)).toHaveLength(5);
  expect(JSON.stringify(requests)).toContain('/ledger');
  expect(JSON.stringify([requests, await tree()])).not.toContain('/usage');
});

test('a limit that cannot mean what it says is refused', async () => {
  const { queue } = await testQueue();
  lowerLimits({ pausedGroups: 1 });
  const grouped = (await testQueue({ ordering: 'group' })).queue;
  await grouped.pause({ group: 'a' });
  expect(await codeOf(grouped.pause({ group: 'b' }))).toBe('OVERLOADED');
  for (const call of [
    () => grouped.update({ groupConcurrency: 2 }),
    () => queue.update({ groupRateLimit: hourly(1) }),
    () => queue.update({ rateLimit: { count: 1 } }),
    () => queue.update({ maxConcurrency: 0 }),
    () => queue.pause({ group: 'a' }),
    () => queue.fail('lease', { scope: 'queue' }),
    async () => new RateLimited(5, { scope: 'tenant' }),
    async () => new RateLimited(Number.NaN),
  ])
    expect(await codeOf(call())).toBe('INVALID_INPUT');
});
