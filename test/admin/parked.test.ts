import { describe, expect, test } from 'vitest';
import { doctor } from '../../lib/admin/doctor/index.ts';
import { PermanentError, RetryAfter } from '../../lib/index.ts';
import { PARKING } from '../../lib/ledger/parking.ts';
import { testLine, until } from '../harness/line.ts';
import {
  codeOf,
  DAY,
  drained,
  HOUR,
  listed,
  lowerLimits,
  objectKeys,
  override,
  pathsOf,
  proxiedQueue,
} from '../harness/queue.ts';
import { inGroups, untilEmpty } from './diagnosis-fixture.ts';

const GROUPS = ['a', 'b', 'c', 'd', 'e'];
const round = (number) => GROUPS.map((group) => `${group}${number}`);
const ALL = [...round(1), ...round(2)].sort();
const LARGE = ['c1', 'd2', 'o2'];

const nameOf = async (message) => (await message.text()).slice(0, 2);
const messagesOf = (names) =>
  names.map((name) => ({ body: name.padEnd(LARGE.includes(name) ? 100 : 0), group: name[0] }));
/** A stable sort, which keeps the order within each group. */
const byGroup = (names) => names.toSorted((a, b) => a.charCodeAt(0) - b.charCodeAt(0));
const without = (...names) => ALL.filter((name) => !names.includes(name));
const blocking = ({ group }) => group !== 'o' && Promise.reject(new PermanentError(`No ${group}`));

/** Five blocked groups of two messages, four of them parked, and a healthy group, o. `queue` has nothing cached. */
async function parked({ copied }, handler = blocking) {
  override(PARKING, { keptGroups: 1, backlogsPerChange: 2 });
  lowerLimits({ sharedBodyBytes: 50 });
  const fixture = await proxiedQueue({ ordering: 'group', retainMs: DAY });
  const { line, other, direct } = fixture;
  const names = ['o1', ...round(1), 'o2', ...round(2)];
  const results = await direct.enqueueBatch(messagesOf(names));
  await direct.drain(handler);
  const { partitions } = await other.queues.current('q');
  const ledger = async () => (await partitions[0].ledger.read({})).ledger;
  expect((await ledger()).parked.groups).toBe(4);

  const expire = async () => {
    await direct.update({ retainMs: 0 });
    expect((await other.sweep()).deletedBuckets).toBeGreaterThan(0);
    await direct.update({ retainMs: DAY });
  };
  if (copied) await expire();
  const expectNothingStored = async () => {
    await direct.update({ retainMs: 0 });
    await until(async () => (await line.sweep()) && (await objectKeys(line)).length === 0);
    expect(await pathsOf(line, /\/journal\/|\/e-|\/objects\//)).toEqual([]);
  };
  const ids = Object.fromEntries(names.map((name, index) => [name, results[index].id]));
  return { ...fixture, ids, ledger, expire, expectNothingStored };
}

/** Reads a listing an item at a time, each from the cursor of the last. */
async function paged(list, between = async (_count: number) => {}) {
  const items = [];
  for (let after: string; ; after = items.at(-1).cursor) {
    const [item] = await list(after);
    if (!item) return items;
    await between(items.push({ ...item, name: await nameOf(item) }));
  }
}

const peekPages = (queue, options = {}, between = undefined) =>
  paged((after) => queue.peek({ ...options, limit: 1, after }), between);

describe.each([
  { state: 'parked', copied: false },
  { state: 'parked and have outlived their bucket', copied: true },
])('when groups are $state', (kind) => {
  test('blocked and peek list each message once, page by page, with its error and its state', async () => {
    const { queue, direct } = await parked(kind);
    await direct.enqueueBatch(messagesOf(['c3']));
    const blocked = await paged((after) => listed(queue.blocked({ after }), (message) => message));
    expect(blocked).toMatchObject(GROUPS.map((group) => ({ name: `${group}1`, error: `No ${group}`, attempts: 1 })));

    const rows = (items) => byGroup(items.map(({ name, state, attempts }) => `${name} ${state} ${attempts}`));
    const all = [...ALL, 'c3'].sort().map((name) => `${name} ${name[1] === '1' ? 'blocked 1' : 'waiting 0'}`);
    expect(rows(await peekPages(queue))).toEqual(all);
    expect(rows(await peekPages(queue, { group: 'c' }))).toEqual(all.filter((row) => row[0] === 'c'));
    expect(await queue.peek({ group: 'o' })).toEqual([]);
  });

  test('stats, why, timeline and doctor account for them all', async () => {
    const { line, queue, ids, travelTo } = await parked(kind);
    await travelTo(Date.now() + HOUR);
    const stats = await queue.stats();
    expect(stats).toMatchObject({ waiting: 10, inFlight: 0, blockedGroups: 5, dead: 0 });
    expect(Math.round(stats.oldestAgeMs / 60_000)).toBe(60);
    expect(await queue.nextDueMs()).toBeUndefined();
    expect(await queue.why()).toMatchObject({
      moving: false,
      causes: GROUPS.map((group) => ({
        kind: 'blocked-group',
        group,
        messageId: ids[`${group}1`],
        lastError: `No ${group}`,
      })),
    });
    const { periods } = await queue.timeline();
    expect(periods.reduce((sum, { lagging }) => sum + lagging, 0)).toBe(10);

    const faults = async () => (await doctor({ root: line.root })).filter(({ status }) => status === 'fault');
    expect(await faults()).toEqual([]);
    const body = (await queue.peek({ group: 'c' }))[0];
    expect(await nameOf(body)).toBe('c1');
    const bodies = (await objectKeys(line)).filter((key) => key.includes('/objects/'));
    await line.stores.s3.delete(bodies);
    expect(await faults()).toMatchObject([
      { name: 'Queue q', detail: expect.stringMatching(/^\d objects are missing/) },
    ]);
  });

  test('retry, skip, redrive and discard each move the one message that they name', async () => {
    const { queue, ids, expectNothingStored } = await parked(kind);
    expect(await queue.retry(ids.d1)).toBe(1);
    expect(await drained(queue, nameOf)).toEqual(['d1', 'd2']);
    for (const id of [ids.c1, ids.e1]) await queue.skip(id);
    for (const id of [ids.d1, ids.b2, ids.o1]) {
      expect([await codeOf(queue.retry(id)), await codeOf(queue.skip(id))]).toEqual(['NOT_FOUND', 'NOT_FOUND']);
    }
    expect(await listed(queue.deadLetters(), async (dead) => `${await nameOf(dead)} ${dead.error}`)).toEqual([
      'c1 No c',
      'e1 No e',
    ]);
    await queue.discard(ids.e1);
    expect(await queue.redrive()).toBe(1);
    expect(byGroup(await drained(queue, nameOf))).toEqual(['c2', 'c1', 'e2']);
    expect(await queue.stats()).toMatchObject({ waiting: 4, blockedGroups: 2, dead: 0 });
    expect(await queue.retry()).toBe(2);
    expect(byGroup(await drained(queue, nameOf))).toEqual(['a1', 'a2', 'b1', 'b2']);
    await expectNothingStored();
  });

  test('release takes back a message that was recalled', async () => {
    const { queue, direct, ids } = await parked(kind);
    await direct.retry(ids.d1);
    const [{ lease }] = await direct.lease();
    expect(await queue.peek({ group: 'd' })).toMatchObject([{ state: 'in-flight' }, { state: 'waiting' }]);
    expect(await codeOf(queue.release(ids.d2))).toBe('NOT_FOUND');
    await queue.release(ids.d1);
    expect(await codeOf(direct.ack(lease))).toBe('LEASE_LOST');
    expect(await drained(queue, nameOf)).toEqual(['d1', 'd2']);
  });

  test('purge removes all but the running message, and nothing comes back with a replay or a new message', async () => {
    const { queue, direct, ids, expectNothingStored } = await parked(kind);
    await direct.retry(ids.d1);
    const [{ lease }] = await direct.lease();
    expect(await queue.purge()).toBe(9);
    expect(await queue.stats()).toMatchObject({ waiting: 0, inFlight: 1, blockedGroups: 0 });
    await direct.enqueueBatch(messagesOf(['c3', 'd3']));
    await direct.fail(lease, { retryAfterMs: 0 });
    expect(byGroup(await drained(queue, nameOf))).toEqual(['c3', 'd1', 'd3']);
    await queue.replay();
    const replayed = kind.copied ? ['c3', 'd3'] : ['c3', 'd1', 'd3', 'o1', 'o2'];
    expect(byGroup(await drained(queue, nameOf))).toEqual(replayed);
    await expectNothingStored();
  });

  test('replay leaves out what the groups have not finished', async () => {
    const { queue, direct } = await parked(kind);
    await direct.enqueueBatch(messagesOf(['d3', 'o3']));
    await direct.drain(blocking);
    await queue.replay();
    expect(await drained(queue, nameOf)).toEqual(kind.copied ? ['o3'] : ['o1', 'o2', 'o3']);
    expect((await queue.stats()).waiting).toBe(11);
  });

  test('retries wait until they are due or retried, and why names them', async () => {
    const { queue, ids, travelTo } = await parked(
      kind,
      ({ group }) => group !== 'o' && Promise.reject(new RetryAfter(HOUR)),
    );
    expect(Math.round((await queue.nextDueMs()) / 60_000)).toBe(60);
    expect((await queue.why()).causes).toMatchObject(GROUPS.map((group) => ({ kind: 'retrying', group })));
    await queue.retry(ids.e1);
    expect(await drained(queue, nameOf)).toEqual(['e1', 'e2']);
    await travelTo(Date.now() + 2 * HOUR);
    expect(await queue.nextDueMs()).toBe(0);
    expect(byGroup(await drained(queue, nameOf))).toEqual(without('e1', 'e2'));
  });

  test('operators who race a worker, a producer and a sweeper lose, repeat and reorder nothing', async () => {
    const { line, queue, other, direct, ids, expectNothingStored } = await parked(kind);
    await direct.update({ retainMs: kind.copied ? 0 : DAY });
    const [handled, mended] = [[], new Set()];
    const worker = direct.consume(
      async (message) => (mended.has(message.group) ? void handled.push(await nameOf(message)) : blocking(message)),
      { concurrency: 3 },
    );
    for (const number of [3, 4]) {
      // Each new message recalls its group, which is then parked again or takes the place of another.
      const [blocked, peeked] = await Promise.all([
        listed(queue.blocked(), nameOf),
        peekPages(queue),
        direct.enqueueBatch(messagesOf(round(number))),
        other.sweep(),
      ]);
      expect(blocked).toEqual(round(1));
      expect(byGroup(peeked.map(({ name }) => name).filter((name) => ALL.includes(name)))).toEqual(ALL);
    }
    for (const group of GROUPS) mended.add(group);
    const [count, skipped] = await Promise.all([queue.retry(), codeOf(direct.skip(ids.c1)), line.sweep()]);
    await untilEmpty(queue);
    await worker.stop();
    expect(count).toBeGreaterThanOrEqual(4);
    const dead = await listed(queue.deadLetters(), nameOf);
    expect(dead).toEqual(skipped === 'no error' ? ['c1'] : []);
    expect(byGroup([...dead, ...handled])).toEqual([...ALL, ...round(3), ...round(4)].sort());
    if (dead.length > 0) await queue.discard(ids.c1);
    await expectNothingStored();
  });
});

test('groups that are blocked past retainMs keep their own messages and large bodies, and no others', async () => {
  const { line, queue, expectNothingStored } = await parked({ copied: true });
  const keys = await objectKeys(line);
  const stored = await Promise.all(keys.map(async (key) => String(await line.stores.s3.get(key, {}))));
  const bodies = stored.filter((_, index) => keys[index].includes('/objects/')).map((body) => body.trim());
  expect(bodies.sort()).toEqual(['c1', 'd2']);
  expect(keys.filter((key) => !/\/(objects|runs)\//.test(key))).toEqual([]);
  expect(stored.join()).not.toMatch(/"group":"o"/);
  expect(stored.join()).toMatch(/"group":"a"/);

  expect(await queue.retry()).toBe(5);
  expect(byGroup(await drained(queue, nameOf))).toEqual(ALL);
  await expectNothingStored();
});

test('the pages of a peek miss and repeat nothing when buckets are deleted between them', async () => {
  const { queue, direct, expire } = await parked({ copied: false });
  const pages = await peekPages(queue, {}, async (count) => {
    if (count === 6) {
      await direct.enqueueBatch(messagesOf(round(3)));
      await direct.drain(blocking);
    }
    if (count === 3 || count === 6) await expire();
  });
  expect(byGroup(pages.map(({ name }) => name))).toEqual([...ALL, ...round(3)].sort());
});

test('a peek whose bucket is deleted as it is read lists the copies', async () => {
  const { s3, queue, expire } = await parked({ copied: false });
  let expired: Promise<void>;
  s3.onRequest(async () => {
    expired ??= expire();
    await expired;
  });
  expect(byGroup(await listed(queue.peek({ limit: 100 }), nameOf))).toEqual(ALL);
});

test("stats does not make a worker on its connection pass over what follows a group's copies", async () => {
  const { queue, direct } = await parked({ copied: true });
  await direct.enqueueBatch(messagesOf(['a3', 'a4', 'a5']));
  await direct.drain(blocking);
  await queue.stats();
  await direct.retry();
  expect(byGroup(await drained(queue, nameOf))).toEqual([...ALL, 'a3', 'a4', 'a5'].sort());
});

test('a sweep that read the ledger before every group was recalled keeps their copies', async () => {
  const { zk, line, other, direct, ids, travelTo } = await parked({ copied: true });
  await direct.update({ retainMs: 0 });
  await travelTo(Date.now() + HOUR);
  let isMerging = false;
  const raced = new Promise((resolve) => {
    const stop = zk.onRequest(async ({ path, ops }) => {
      isMerging ||= ops.some((op) => op.path.endsWith('copies.merge'));
      if (!isMerging || !path?.endsWith('.parked/journal')) return;
      stop();
      for (const name of round(1)) await direct.retry(ids[name]);
      const { table } = (await other.queues.current('q')).partitions[0].ledger.parked;
      resolve(await table.drop((await table.snapshot({})).runs));
    });
  });
  await line.sweep();
  expect(await raced).toBe(true);
  expect(byGroup(await drained((await testLine({ root: line.root })).queue('q'), nameOf))).toEqual(ALL);
});

test('why counts every parked group that a limit has held back, until a worker takes it up', async () => {
  override(PARKING, { keptGroups: 0 });
  const { queue, direct, travelTo } = await proxiedQueue({
    ordering: 'group',
    groupRateLimit: { count: 1, perMs: HOUR },
  });
  // These are more than `why` reads of the table.
  await direct.enqueueBatch([...inGroups(130), ...inGroups(130)]);
  expect(await drained(direct)).toHaveLength(130);
  const limits = async () =>
    (await queue.why()).causes.flatMap(({ kind, sentence }) => (kind === 'limit' ? sentence : []));
  expect((await limits()).slice(5)).toEqual(['125 more groups are held back.']);

  await travelTo(Date.now() + 2 * HOUR);
  expect(await limits()).toEqual(['130 groups are held back, or still to be taken up after a hold.']);
  expect(await drained(queue)).toHaveLength(130);
  expect(await limits()).toEqual([]);
});
