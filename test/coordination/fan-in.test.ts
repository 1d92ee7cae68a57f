import { expect, onTestFinished, test, vi } from 'vitest';
import { Coordination } from '../../lib/coordination/index.ts';
import { COORDINATION_LIMITS } from '../../lib/coordination/limits.ts';
import { silent } from '../../lib/core/logger.ts';
import { type FanInMessage, type FanInOptions, type Line, PermanentError } from '../../lib/index.ts';
import { proxied, testLine } from '../harness/line.ts';
import { runTree } from './crowd.ts';
import { eventually, failure, peer, range, sweepAhead, unreliable, writes, YEAR_MS, znodesOf } from './fixture.ts';

async function setUp(options: Partial<FanInOptions> = {}) {
  const line = await testLine();
  await line.createQueue('out');
  return { line, fanIn: await line.createFanIn('f', { parties: 2, queue: 'out', ...options }) };
}

async function sent(line: Line) {
  const bodies: FanInMessage[] = [];
  await line.queue('out').drain(async (message) => void bodies.push(await message.json()));
  return bodies;
}

const firing = ({ ops }: { ops: { data?: Buffer }[] }) => ops.some(({ data }) => data?.includes('"outcome"'));

test('the last arrival enqueues one message with every result, and a first arrival stands', async () => {
  const { line, fanIn } = await setUp();
  expect(await fanIn.arrive('b', { result: { rows: 2 } })).toEqual({ duplicate: false, late: false });
  expect(await fanIn.arrive('b', { failed: true })).toEqual({ duplicate: true, late: false });
  expect(await fanIn.status()).toMatchObject({ name: 'f', queue: 'out', arrived: 1, outcome: undefined });
  expect(await sent(line)).toEqual([]);
  await (await peer(line)).fanIn('f').arrive('a');
  expect(await fanIn.arrive('a')).toEqual({ duplicate: true, late: false });
  expect(await fanIn.arrive('c')).toEqual({ duplicate: false, late: true });
  const arrivals = [
    { member: 'b', failed: false, result: { rows: 2 } },
    { member: 'a', failed: false },
  ];
  expect(await sent(line)).toEqual([{ name: 'f', outcome: 'complete', parties: 2, arrivals, missing: [] }]);
  expect(await line.listFanIns()).toMatchObject([{ name: 'f', outcome: 'complete', arrived: 2 }]);
});

test('a failed member makes the outcome failed once all are in, and a stranger is refused', async () => {
  const { line, fanIn } = await setUp({ parties: ['a', 'b'] });
  await fanIn.arrive('b', { failed: true });
  await expect(fanIn.arrive('x')).rejects.toMatchObject({ code: 'INVALID_INPUT' });
  expect(await fanIn.status()).toMatchObject({ outcome: undefined, failed: 1, missing: ['a'] });
  expect(await line.listFanIns()).toMatchObject([{ outcome: undefined, arrived: 1, failed: 1 }]);
  await fanIn.arrive('a');
  expect(await sent(line)).toMatchObject([
    { outcome: 'failed', arrivals: [{ member: 'a' }, { member: 'b', failed: true }] },
  ]);
});

test('creating it again is harmless with the same options, and a conflict with others', async () => {
  const { line, fanIn } = await setUp({ parties: ['a', 'b'] });
  const create = (options: object) => line.createFanIn('f', { parties: ['b', 'a'], queue: 'out', ...options });
  expect([fanIn.created, (await create({})).created]).toEqual([true, false]);
  for (const options of [{ parties: 2 }, { timeoutMs: 5 }, { group: 'g' }]) {
    await expect(create(options)).rejects.toMatchObject({ code: 'CONFLICT' });
  }
});

test('what could never be enqueued or counted is refused at once', async () => {
  const { line, fanIn } = await setUp();
  await line.createQueue('grouped', { ordering: 'group' });
  const create = (options: object) => failure(line.createFanIn('g', { parties: 1, queue: 'out', ...options }));
  expect(await create({ queue: 'grouped' })).toMatchObject({
    code: 'INVALID_INPUT',
    message: expect.stringMatching(/needs a "group"/),
  });
  expect(await create({ queue: 'nowhere' })).toMatchObject({ code: 'NOT_FOUND' });
  for (const options of [{ parties: 1001 }, { timeout: 1 }, { fanIn: { name: 'g', member: 'm' } }]) {
    expect(await create(options)).toMatchObject({ code: 'INVALID_INPUT' });
  }
  await expect(line.fanIn('g').arrive('a')).rejects.toMatchObject({ code: 'NOT_FOUND' });
  const circle: unknown[] = [];
  circle.push(circle);
  for (const result of [1n, circle, new Map(), { n: Number.NaN }, () => {}]) {
    await expect(fanIn.arrive('a', { result })).rejects.toMatchObject({ code: 'INVALID_INPUT' });
  }
  for (const result of ['x'.repeat(COORDINATION_LIMITS.resultBytes), range(100_000)]) {
    await expect(fanIn.arrive('a', { result })).rejects.toMatchObject({ code: 'TOO_LARGE' });
  }
  expect((await fanIn.status()).arrived).toBe(0);

  await (await line.createFanIn('g', { parties: 1, queue: 'grouped', group: 'night' })).arrive('a');
  expect(await line.queue('grouped').peek()).toMatchObject([{ group: 'night', contentType: 'application/json' }]);
});

test('a timeout fires with no sweep while its creator is there', async () => {
  const { line } = await setUp({ parties: ['a', 'b'], timeoutMs: 50 });
  await eventually(async () => expect(await line.listFanIns()).toMatchObject([{ outcome: 'timeout' }]));
  expect(await line.fanIn('f').arrive('a')).toEqual({ duplicate: false, late: true });
  expect(await sent(line)).toMatchObject([{ outcome: 'timeout', arrivals: [], missing: ['a', 'b'] }]);
});

test('a timeout fires once through two sweepers with no caller alive, and not before its time', async () => {
  const { line: creator, fanIn } = await setUp({ parties: ['a', 'b'], timeoutMs: 60_000 });
  await fanIn.arrive('a', { result: 1 });
  const [line, other] = [await peer(creator), await peer(creator)];
  await creator.close();
  expect((await line.sweep()).firedFanIns).toBe(0);
  const passes = await Promise.all([sweepAhead(line, 61_000), sweepAhead(other, 61_000)]);
  expect(passes[0].firedFanIns + passes[1].firedFanIns).toBe(1);
  expect(await sent(line)).toMatchObject([
    { outcome: 'timeout', arrivals: [{ member: 'a', result: 1 }], missing: ['b'] },
  ]);
  expect((await sweepAhead(line, 62_000)).removedFanIns).toBe(0);
  expect((await sweepAhead(line, YEAR_MS)).removedFanIns).toBe(1);
  expect(await znodesOf(line, 'fan-ins', 'f')).toEqual([]);
});

test('an arrival that beats the timeout to the write is in the message', async () => {
  const { line, fanIn } = await setUp({ parties: 1, timeoutMs: 60_000 });
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
  proxy.onRequest(async (request) => void (firing(request) && (await fanIn.arrive('a'))));
  expect((await sweepAhead(faulty, 61_000)).firedFanIns).toBe(0);
  expect(await sent(line)).toMatchObject([{ outcome: 'complete', arrivals: [{ member: 'a' }] }]);
});

test('a timeout that is overtaken by an arrival that does not fill the fan-in still has it', async () => {
  const { line, fanIn } = await setUp({ timeoutMs: 60_000 });
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
  proxy.onRequest(async (request) => void (firing(request) && (await fanIn.arrive('a'))));
  expect((await sweepAhead(faulty, 61_000)).firedFanIns).toBe(1);
  expect(await sent(line)).toMatchObject([{ outcome: 'timeout', arrivals: [{ member: 'a' }] }]);
});

test.each(['pass', 'drop-reply'] as const)(
  'of arrivals that race for the last places, the first count (%s)',
  async (verdict) => {
    const { line, fanIn } = await setUp();
    const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
    const remove = proxy.onRequest(async (request) => {
      if (!writes('check', '/state')(request)) return;
      remove();
      await fanIn.arrive('a');
      return verdict;
    });
    const racing = [faulty.fanIn('f').arrive('b'), faulty.fanIn('f').arrive('c', { failed: true })];
    expect(await Promise.all(racing)).toMatchObject([{ late: false }, { late: true }]);
    expect(await sent(line)).toMatchObject([{ outcome: 'complete', arrivals: [{ member: 'a' }, { member: 'b' }] }]);
    expect(await fanIn.status()).toMatchObject({ arrived: 2, failed: 0 });
  },
);

test('an arrival too many is late every time, also if its node was never taken away', async () => {
  const { line, fanIn } = await setUp({ parties: 1 });
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
  const rival = await proxied(line.root);
  // The rival's arrival is stored and its message is not, so the fan-in is full and has not fired.
  const stalled = rival.zk.loseRequest(firing, { thenDown: true });
  proxy.onRequest(async (request) => {
    if (writes('check', '/state')(request)) await Promise.race([failure(rival.line.fanIn('f').arrive('a')), stalled]);
    return writes('delete', '/fan-ins/')(request) && request.ops.length === 1 ? 'drop' : 'pass';
  });
  expect(await faulty.fanIn('f').arrive('b')).toEqual({ duplicate: false, late: true });
  expect(await fanIn.arrive('b')).toEqual({ duplicate: false, late: true });
  expect(await sent(line)).toMatchObject([{ arrivals: [{ member: 'a' }] }]);
});

test('a timeout that comes while ZooKeeper is away fires when it is back, with no sweep', async () => {
  const line = await testLine();
  await line.createQueue('out');
  const logger = { ...silent, warn: vi.fn() };
  const { line: faulty, zk: proxy } = await proxied(line.root, { timeoutMs: 3000, logger });
  await faulty.createFanIn('f', { parties: 1, queue: 'out', timeoutMs: 1500 });
  proxy.down();
  await eventually(() => expect(logger.warn.mock.calls.flat()).toContainEqual(expect.objectContaining({ fanIn: 'f' })));
  proxy.up();
  await eventually(async () => expect(await line.listFanIns()).toMatchObject([{ outcome: 'timeout' }]));
});

test('the sweep enqueues the message of a last caller that died', async () => {
  const { line } = await setUp({ parties: 1 });
  const { line: faulty, zk: proxy } = await proxied(line.root);
  const lost = proxy.loseRequest(firing, { thenDown: true });
  const arriving = failure(faulty.fanIn('f').arrive('a'));
  await lost;
  await faulty.close({ timeoutMs: 0 });
  expect((await line.sweep()).firedFanIns).toBe(1);
  expect(await arriving).toMatchObject({
    code: 'OUTCOME_UNKNOWN',
    message: expect.stringMatching(/arrival .* is stored/),
  });
  await line.fanIn('f').arrive('a');
  expect(await sent(line)).toHaveLength(1);
});

test('lost writes neither count a member twice nor enqueue twice', async () => {
  const { line } = await setUp({ parties: 20 });
  const others = await Promise.all(range(2).map(() => proxied(line.root)));
  const faults = others.map(({ zk: proxy }, index) => {
    void proxy.loseReply(firing);
    return unreliable(proxy, index + 21, 8);
  });
  let counted = 0;
  await Promise.all(
    others.map(async ({ line: faulty }) => {
      for (const member of range(20)) if (!(await faulty.fanIn('f').arrive(`${member}`)).duplicate) counted++;
    }),
  );
  expect(counted).toBe(20);
  expect((await sent(line)).map(({ arrivals }) => arrivals.length)).toEqual([20]);
  expect(faults.reduce((sum, { count }) => sum + count, 0)).toBeGreaterThan(2);
});

test('a write that was read from a deleted fan-in does not land on a new one of its name', async () => {
  const { line, fanIn } = await setUp({ parties: 1 });
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
  const remove = proxy.onRequest(async (request) => {
    if (!writes('check', '/state')(request)) return;
    remove();
    await fanIn.delete();
    await line.createFanIn('f', { parties: 3, queue: 'out' });
  });
  await faulty.fanIn('f').arrive('a');
  expect(await fanIn.status()).toMatchObject({ parties: 3, arrived: 1, outcome: undefined });
});

test('a fan-in whose queue is gone keeps its message until the queue is back', async () => {
  const { line, fanIn } = await setUp({ parties: 1 });
  await line.deleteQueue('out');
  await expect(fanIn.arrive('a')).rejects.toMatchObject({
    code: 'NOT_FOUND',
    message: expect.stringMatching(/is stored/),
  });
  expect((await line.sweep()).firedFanIns).toBe(0);
  await line.createQueue('out');
  expect((await line.sweep()).firedFanIns).toBe(1);
  expect(await sent(line)).toMatchObject([{ outcome: 'complete' }]);
});

test('a message arrives when it ends, and what cannot be counted neither wedges its queue nor vanishes', async () => {
  const results = { good: 7, exhausted: 0, odd: 1n, huge: 'x'.repeat(10_000) };
  const { line } = await setUp({ parties: Object.keys(results) });
  const jobs = await line.createQueue('jobs', { onExhausted: 'dead-letter' });
  await jobs.enqueueBatch([
    { body: 'good', fanIn: { name: 'mistyped', member: 'good' } },
    { body: 'good', fanIn: { name: 'f', member: 'stranger' } },
    ...Object.keys(results).map((member) => ({ body: member, fanIn: { name: 'f', member } })),
  ]);
  const drained = await jobs.drain(async (message) => {
    const job = (await message.text()) as keyof typeof results;
    if (job === 'exhausted') throw new PermanentError('no figures');
    return results[job];
  });
  expect(drained).toEqual({ completed: 5, failed: 1, remaining: 0 });
  expect((await sent(line))[0]?.arrivals).toMatchObject([
    { member: 'good', failed: false, result: 7 },
    { member: 'exhausted', failed: true, error: expect.stringContaining('no figures') },
    { member: 'odd', failed: true, error: expect.stringContaining('BigInt') },
    { member: 'huge', failed: true, error: expect.stringContaining('8192 bytes') },
  ]);
  expect((await line.listRefusedArrivals()).sort((a, b) => a.name.localeCompare(b.name))).toMatchObject([
    { name: 'f', member: 'stranger', reason: expect.stringContaining('not among') },
    { name: 'mistyped', member: 'good', result: 7, reason: expect.stringContaining('does not exist') },
  ]);
  await sweepAhead(line, YEAR_MS);
  expect(await line.listRefusedArrivals()).toEqual([]);
});

const BOTH_KINDS = [{ parties: 2 }, { parties: ['a', 'b'] }];

test.each(BOTH_KINDS)(
  'until it fires, a success replaces a failure and nothing replaces a success (%j)',
  async (kind) => {
    const { line, fanIn } = await setUp(kind);
    await fanIn.arrive('a', { failed: true, result: 'first' });
    expect(await fanIn.arrive('a', { failed: true, result: 'second' })).toEqual({ duplicate: true, late: false });
    expect(await fanIn.arrive('a', { result: 1 })).toEqual({ duplicate: false, late: false });
    expect(await fanIn.arrive('a', { failed: true })).toEqual({ duplicate: true, late: false });
    expect(await fanIn.arrive('a', { result: 2 })).toEqual({ duplicate: true, late: false });
    expect(await fanIn.status()).toMatchObject({ arrived: 1, failed: 0, outcome: undefined });
    expect(await line.listFanIns()).toMatchObject([{ arrived: 1, failed: 0 }]);
    await Promise.all([fanIn.arrive('b', { failed: true }), fanIn.arrive('b', { result: 3 })]);
    const arrivals = [
      { member: 'a', failed: false, result: 1 },
      { member: 'b', failed: false, result: 3 },
    ];
    expect(await sent(line)).toEqual([{ name: 'f', outcome: 'complete', parties: 2, arrivals, missing: [] }]);
  },
);

test('a failure stands once the fan-in has fired', async () => {
  const { fanIn } = await setUp({ parties: 1 });
  await fanIn.arrive('a', { failed: true });
  expect(await fanIn.arrive('a', { result: 1 })).toEqual({ duplicate: true, late: false });
  expect(await fanIn.status()).toMatchObject({ outcome: 'failed', failed: 1, arrivals: [{ failed: true }] });
});

test('a blocked member that is retried with success arrives with its result', async () => {
  const { line, fanIn } = await setUp();
  const jobs = await line.createQueue('jobs', { maxAttempts: 1 });
  await jobs.enqueue('a', { fanIn: { name: 'f', member: 'a' } });
  await jobs.drain(() => Promise.reject(new Error('not yet')));
  expect(await fanIn.status()).toMatchObject({ failed: 1 });
  await jobs.retry();
  await jobs.drain(async () => 7);
  await fanIn.arrive('b');
  const [message] = await sent(line);
  expect([message?.outcome, message?.arrivals[0]]).toEqual(['complete', { member: 'a', failed: false, result: 7 }]);
});

test.each(BOTH_KINDS)('of two successes that race to replace a failure, one counts (%j)', async (kind) => {
  const { line, fanIn } = await setUp(kind);
  await fanIn.arrive('a', { failed: true });
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
  proxy.onRequest(async (request) => {
    if (writes('check', '/state')(request)) await fanIn.arrive('a', { result: 'first' });
  });
  expect(await faulty.fanIn('f').arrive('a', { result: 'second' })).toMatchObject({ duplicate: true });
  expect((await fanIn.status()).arrivals).toEqual([{ member: 'a', failed: false, result: 'first' }]);
  expect(await line.listFanIns()).toMatchObject([{ arrived: 1, failed: 0 }]);
});

test('a success that beats the message to the write is in the message', async () => {
  const { line, fanIn } = await setUp({ timeoutMs: 60_000 });
  await fanIn.arrive('a', { failed: true });
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
  proxy.onRequest(async (request) => void (firing(request) && (await fanIn.arrive('a', { result: 1 }))));
  await sweepAhead(faulty, 61_000);
  expect(await sent(line)).toMatchObject([{ arrivals: [{ member: 'a', failed: false, result: 1 }] }]);
});

function prepare(line: Line, member: string, ended: { failed: boolean; result?: unknown }) {
  const coordination = new Coordination(line.stores, line.queues);
  onTestFinished(() => coordination.close());
  return coordination.prepareArrival({ name: 'f', member }, ended, {});
}

async function commit(line: Line, ...arrivals: Awaited<ReturnType<typeof prepare>>[]) {
  const { outcome } = await line.stores.zookeeper.commit(arrivals.flatMap(({ ops }) => ops));
  expect(outcome).toBe('committed');
}

const pendingIn = (line: Line) => line.stores.zookeeper.children('/fan-ins/pending');

test('a prepared arrival counts only once its ops are committed', async () => {
  const { line, fanIn } = await setUp({ parties: 1 });
  const arrival = await prepare(line, 'a', { failed: true, result: 'no figures' });
  await arrival.deliver();
  await line.sweep();
  expect(await fanIn.status()).toMatchObject({ arrived: 0 });
  await commit(line, arrival);
  await arrival.deliver();
  expect(await sent(line)).toMatchObject([{ outcome: 'failed', arrivals: [{ member: 'a', error: 'no figures' }] }]);
  expect(await pendingIn(line)).toEqual([]);
});

test('fifty prepared arrivals share a transaction, and count once each while a sweep races their delivery', async () => {
  const { line } = await setUp({ parties: 50 });
  const ended = { failed: true, result: 'x'.repeat(1000) };
  const arrivals = await Promise.all(range(50).map((member) => prepare(line, `${member}`, ended)));
  await commit(line, ...arrivals);
  await Promise.all([line.sweep(), ...arrivals.map(({ deliver }) => deliver())]);
  expect((await sent(line)).map(({ arrivals }) => arrivals.length)).toEqual([50]);
  expect([await pendingIn(line), await line.listRefusedArrivals()]).toEqual([[], []]);
});

test('the sweep delivers a committed arrival whose caller died', async () => {
  const { line } = await setUp({ parties: 1 });
  await commit(line, await prepare(line, 'a', { failed: false, result: 7 }));
  expect((await line.sweep()).firedFanIns).toBe(1);
  expect(await sent(line)).toMatchObject([{ outcome: 'complete', arrivals: [{ member: 'a', result: 7 }] }]);
  expect(await pendingIn(line)).toEqual([]);
});

test('a delivery that ZooKeeper does not answer resolves, and leaves the arrival to the sweep', async () => {
  const { line } = await setUp({ parties: 1 });
  const { line: faulty, zk: proxy } = await proxied(line.root, { timeoutMs: 2000 });
  const arrival = await prepare(faulty, 'a', { failed: true });
  await commit(line, arrival);
  proxy.down();
  await arrival.deliver();
  expect((await line.sweep()).firedFanIns).toBe(1);
});

test('a fan-in that fills takes in the committed arrivals that nobody has delivered', async () => {
  const { line, fanIn } = await setUp();
  await fanIn.arrive('a', { failed: true });
  await commit(line, await prepare(line, 'a', { failed: false, result: 7 }));
  await fanIn.arrive('b');
  expect(await sent(line)).toMatchObject([{ outcome: 'complete', arrivals: [{ result: 7 }, { member: 'b' }] }]);
});

test('an arrival that was committed before the timeout counts, however late it is delivered', async () => {
  const { line: creator } = await setUp({ parties: 1, timeoutMs: 3000 });
  const line = await peer(creator);
  await commit(line, await prepare(line, 'a', { failed: false }));
  const { timesOutAt } = await creator.fanIn('f').status();
  await creator.close();
  await eventually(() => expect(Date.now()).toBeGreaterThan(Number(timesOutAt) + 200));
  await line.sweep();
  expect(await sent(line)).toMatchObject([{ outcome: 'complete' }]);
});

test.each(['deleted', 'missing'])(
  'an arrival for a %s fan-in does not count for a later one of its name',
  async (how) => {
    const { line, fanIn } = await setUp();
    if (how === 'missing') await fanIn.delete();
    const arrival = await prepare(line, 'a', { failed: false, result: 7 });
    if (how === 'deleted') await fanIn.delete();
    await commit(line, arrival);
    await line.createFanIn('f', { parties: 1, queue: 'out' });
    await line.sweep();
    expect(await fanIn.status()).toMatchObject({ arrived: 0 });
    expect(await line.listRefusedArrivals()).toMatchObject([{ name: 'f', member: 'a', result: 7 }]);
    expect(await pendingIn(line)).toEqual([]);
  },
);

test('a tree of fan-ins, with every arrival sent twice, enqueues one final message', async () => {
  const line = await testLine();
  expect(await runTree([line, await peer(line)], 4, 50)).toEqual([200]);
});
