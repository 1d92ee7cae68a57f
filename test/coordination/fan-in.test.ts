import { expect, test, vi } from 'vitest';
import { LIMITS } from '../../lib/coordination/limits.ts';
import { silent } from '../../lib/core/logger.ts';
import { type FanInMessage, type FanInOptions, type Line, PermanentError } from '../../lib/index.ts';
import { testLine } from '../harness/line.ts';
import { runTree } from './crowd.ts';
import {
  eventually,
  failure,
  peer,
  proxied,
  range,
  sweepAhead,
  unreliable,
  writes,
  YEAR_MS,
  znodesOf,
} from './fixture.ts';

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
  for (const result of ['x'.repeat(LIMITS.resultBytes), range(100_000)]) {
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
  const { faulty, proxy } = await proxied(line, { sessionTimeoutMs: 30_000 });
  proxy.onRequest(async (request) => void (firing(request) && (await fanIn.arrive('a'))));
  expect((await sweepAhead(faulty, 61_000)).firedFanIns).toBe(0);
  expect(await sent(line)).toMatchObject([{ outcome: 'complete', arrivals: [{ member: 'a' }] }]);
});

test('a timeout that is overtaken by an arrival that does not fill the fan-in still has it', async () => {
  const { line, fanIn } = await setUp({ timeoutMs: 60_000 });
  const { faulty, proxy } = await proxied(line, { sessionTimeoutMs: 30_000 });
  proxy.onRequest(async (request) => void (firing(request) && (await fanIn.arrive('a'))));
  expect((await sweepAhead(faulty, 61_000)).firedFanIns).toBe(1);
  expect(await sent(line)).toMatchObject([{ outcome: 'timeout', arrivals: [{ member: 'a' }] }]);
});

test.each(['pass', 'drop-reply'] as const)(
  'of arrivals that race for the last places, the first count (%s)',
  async (verdict) => {
    const { line, fanIn } = await setUp();
    const { faulty, proxy } = await proxied(line, { sessionTimeoutMs: 30_000 });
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
  const { faulty, proxy } = await proxied(line, { sessionTimeoutMs: 30_000 });
  const rival = await proxied(line);
  // The rival's arrival is stored and its message is not, so the fan-in is full and has not fired.
  const stalled = rival.proxy.loseRequest(firing, { thenDown: true });
  proxy.onRequest(async (request) => {
    if (writes('check', '/state')(request)) await Promise.race([failure(rival.faulty.fanIn('f').arrive('a')), stalled]);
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
  const { faulty, proxy } = await proxied(line, { timeoutMs: 3000, logger });
  await faulty.createFanIn('f', { parties: 1, queue: 'out', timeoutMs: 1500 });
  proxy.down();
  await eventually(() => expect(logger.warn.mock.calls.flat()).toContainEqual(expect.objectContaining({ fanIn: 'f' })));
  proxy.up();
  await eventually(async () => expect(await line.listFanIns()).toMatchObject([{ outcome: 'timeout' }]));
});

test('the sweep enqueues the message of a last caller that died', async () => {
  const { line } = await setUp({ parties: 1 });
  const { faulty, proxy } = await proxied(line);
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
  const others = await Promise.all(range(2).map(() => proxied(line)));
  const faults = others.map(({ proxy }, index) => {
    void proxy.loseReply(firing);
    return unreliable(proxy, index + 21, 8);
  });
  let counted = 0;
  await Promise.all(
    others.map(async ({ faulty }) => {
      for (const member of range(20)) if (!(await faulty.fanIn('f').arrive(`${member}`)).duplicate) counted++;
    }),
  );
  expect(counted).toBe(20);
  expect((await sent(line)).map(({ arrivals }) => arrivals.length)).toEqual([20]);
  expect(faults.reduce((sum, { count }) => sum + count, 0)).toBeGreaterThan(2);
});

test('a write that was read from a deleted fan-in does not land on a new one of its name', async () => {
  const { line, fanIn } = await setUp({ parties: 1 });
  const { faulty, proxy } = await proxied(line, { sessionTimeoutMs: 30_000 });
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

test('a tree of fan-ins, with every arrival sent twice, enqueues one final message', async () => {
  const line = await testLine();
  expect(await runTree([line, await peer(line)], 4, 50)).toEqual([200]);
});
