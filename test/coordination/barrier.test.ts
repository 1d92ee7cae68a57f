import { once } from 'node:events';
import { expect, test } from 'vitest';
import type { Line, Round } from '../../lib/index.ts';
import { proxied, testLine } from '../harness/line.ts';
import { passRounds } from './crowd.ts';
import { eventually, failure, peer, range, sweepAhead, unreliable, writes, YEAR_MS, znodesOf } from './fixture.ts';

const enter = (line: Line, member: string, parties: number | string[] = 2, timeoutMs?: number) =>
  line.barrier('b', { parties }).enter({ member, timeoutMs });
const status = (line: Line) => line.barrier('b').status();
const waiting = (line: Line, count: number) => eventually(async () => expect((await status(line)).waiting).toBe(count));
const awaited = (line: Line, names: string[]) =>
  eventually(async () => expect((await status(line)).rounds[0]?.awaited).toEqual(names));
const aborted = async ({ signal }: Round) => (signal.aborted || (await once(signal, 'abort'))) && signal.reason;
const lasts = async (rounds: Round[]) =>
  (await Promise.all(rounds.map((round) => round.leave()))).filter(({ last }) => last).length;

test('200 members on 10 connections pass three rounds, none early and one last in each', async () => {
  const line = await testLine();
  const lines = await Promise.all(range(10).map(() => peer(line)));
  expect(await passRounds(lines, 'b', 200, 3)).toEqual([1, 2, 3]);
  expect((await status(line)).totals).toMatchObject({ rounds: 3, members: 600, brokenRounds: 0 });
});

test('lost writes and two eager sweepers open no round early and strand nobody', async () => {
  const line = await testLine();
  const others = await Promise.all(range(3).map(() => proxied(line.root)));
  const faults = others.map(({ zk: proxy }, index) => unreliable(proxy, index + 11, 8));
  let running = true;
  const sweepers = range(2).map(async () => {
    while (running) await sweepAhead(line, YEAR_MS);
  });
  const lines = others.map(({ line: faulty }) => faulty);
  await passRounds(lines, 'b', 6, 6).finally(() => {
    running = false;
    return Promise.all(sweepers);
  });
  expect(faults.reduce((sum, { count }) => sum + count, 0)).toBeGreaterThan(5);
});

test.each([
  ['arriving', writes('create', '/present/')],
  ['opening', writes('create', '/roster')],
  ['leaving', writes('create', '/done/')],
  ['closing', ({ ops }: { ops: { data?: Buffer }[] }) => ops.some(({ data }) => data?.includes('finished'))],
])('a lost reply or request while %s changes nothing', async (_, match) => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root);
  for (const [index, lose] of [proxy.loseReply, proxy.loseRequest].entries()) {
    const lost = lose(match);
    const entering = enter(line, 'a');
    await waiting(line, 1);
    const [a, b] = await Promise.all([entering, enter(faulty, 'b')]);
    expect([a.number, b.number]).toEqual([index + 1, index + 1]);
    const leaving = a.leave();
    await eventually(async () => expect((await status(line)).inside).toBe(1));
    expect([await b.leave(), await leaving]).toEqual([{ last: true }, { last: false }]);
    await lost;
  }
});

test('a member may enter and leave before a slow one has seen the opening', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
  const slow = enter(faulty, 'slow');
  await waiting(line, 1);
  proxy.silence();
  const leaving = (await enter(line, 'quick')).leave();
  await awaited(line, ['slow']);
  proxy.up();
  expect([await (await slow).leave(), await leaving]).toEqual([{ last: true }, { last: false }]);
});

test('a member that enters twice under one name counts once, and its second call joins the next round', async () => {
  const line = await testLine();
  const first = enter(line, 'a');
  await waiting(line, 1);
  expect(await failure(enter(await peer(line), 'a', 2, 0))).toMatchObject({ code: 'TIMEOUT', arrived: ['a'] });
  const second = enter(line, 'a');
  const rounds = await Promise.all([first, enter(line, 'b')]);
  expect(rounds.map(({ number }) => number)).toEqual([1, 1]);
  expect(await lasts(rounds)).toBe(1);
  expect((await Promise.all([second, enter(line, 'b')])).map(({ number }) => number)).toEqual([2, 2]);
});

test('when one member never leaves, the others time out and name it', async () => {
  const line = await testLine();
  const [a, b, c] = await Promise.all([enter(line, 'a', 3), enter(line, 'b', 3), enter(await peer(line), 'c', 3)]);
  await failure(a.leave({ timeoutMs: 0 }));
  for (const error of await Promise.all([a, b].reverse().map((round) => failure(round.leave({ timeoutMs: 50 }))))) {
    expect(error).toMatchObject({ code: 'TIMEOUT', missing: ['c'], message: expect.stringContaining('"c"') });
    expect(error.arrived.sort()).toEqual(['a', 'b']);
  }
  expect(await lasts([a, c])).toBe(1);
  expect((await status(line)).totals).toMatchObject({ timeouts: 3, brokenRounds: 0 });
});

test('callers too many join the next rounds', async () => {
  const line = await testLine();
  const lines = [line, await peer(line)];
  const rounds = await Promise.all(
    range(12).map((index) => (lines[index % 2] as Line).barrier('b', { parties: 3 }).enter()),
  );
  expect(rounds.map(({ number }) => number).sort()).toEqual(range(12).map((index) => Math.floor(index / 3) + 1));
  expect(await lasts(rounds)).toBe(4);
});

test('a timeout says who arrived and who is missing, and the caller no longer counts', async () => {
  const line = await testLine();
  const long = `../${'é'.repeat(120)}`;
  const parties = [long, 'b', 'c'];
  const patient = enter(line, long, parties);
  await waiting(line, 1);
  expect(await failure(enter(line, 'b', parties, 20))).toMatchObject({
    code: 'TIMEOUT',
    arrived: [long, 'b'],
    missing: ['c'],
  });
  expect(await failure(enter(line, 'c', parties, 0))).toMatchObject({ missing: ['b'] });
  expect(await status(await peer(line))).toMatchObject({
    parties: 3,
    rounds: [{ number: 1, state: 'gathering', members: [long], awaited: ['b', 'c'], since: expect.any(Date) }],
    totals: { timeouts: 2 },
  });
  expect(await lasts(await Promise.all([patient, enter(line, 'b', parties), enter(line, 'c', parties)]))).toBe(1);
  expect((await status(line)).totals.waitedMs).toBeGreaterThan(10);
});

test('a member that withdraws while the round is being opened keeps it shut', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
  const cancel = new AbortController();
  const withdrawn = failure(line.barrier('b', { parties: 2 }).enter({ member: 'a', signal: cancel.signal }));
  await waiting(line, 1);
  proxy.onRequest(async (request) => {
    if (!writes('create', '/roster')(request)) return;
    cancel.abort('enough');
    await withdrawn;
  });
  expect(await failure(enter(faulty, 'b', 2, 0))).toMatchObject({ code: 'TIMEOUT', arrived: ['b'] });
  expect(await withdrawn).toBe('enough');
});

test('a caller that is aborted before it has arrived does not open the round', async () => {
  const line = await testLine();
  void failure(enter(line, 'a'));
  await waiting(line, 1);
  const cancel = new AbortController();
  const entering = failure(line.barrier('b', { parties: 2 }).enter({ member: 'b', signal: cancel.signal }));
  cancel.abort('enough');
  expect(await entering).toBe('enough');
  expect(await line.barrier('b').status()).toMatchObject({ waiting: 1, totals: { rounds: 0 } });
});

test('a caller that was told of its failure does not arrive once ZooKeeper is back', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
  void failure(enter(line, 'a'));
  await waiting(line, 1);
  void proxy.loseRequest(writes('create', '/present/'), { thenDown: true });
  expect(await failure(enter(faulty, 'b', 2, 0))).toMatchObject({ code: 'UNAVAILABLE' });
  const requests = [];
  proxy.onRequest((request) => void requests.push(request));
  proxy.up();
  await faulty.barrier('b').status();
  await faulty.close();
  expect(requests.filter(writes('create', '/present/'))).toEqual([]);
  expect(await line.barrier('b').status()).toMatchObject({ waiting: 1, totals: { rounds: 0 } });
});

test('a member whose withdrawal comes just after the opening is let in', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root, { sessionTimeoutMs: 30_000 });
  let other: Round | undefined;
  proxy.onRequest(async (request) => {
    if (writes('delete', '/present/')(request)) other ??= await enter(line, 'b');
  });
  expect(await lasts([await enter(faulty, 'a', 2, 0), other as Round])).toBe(1);
});

test('a member whose session expires while it waits enters again by itself', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root);
  const entering = enter(faulty, 'a');
  await waiting(line, 1);
  await proxy.expireSessions();
  expect(await lasts(await Promise.all([entering, enter(line, 'b')]))).toBe(1);
});

test('members that die inside break the round by name, and the next round is whole', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root);
  const [a, b, c, d] = await Promise.all([
    enter(line, 'a', 4),
    enter(line, 'b', 4),
    enter(faulty, 'c', 4),
    enter(faulty, 'd', 4),
  ]);
  const leaving = failure(a.leave());
  await proxy.expireSessions();
  for (const error of [await leaving, await aborted(b), await failure(b.leave())]) {
    expect(error.code).toBe('BARRIER_BROKEN');
    expect([...error.lost].sort()).toEqual(['c', 'd']);
  }
  expect(await aborted(c)).toMatchObject({ code: 'BARRIER_BROKEN', lost: ['c'] });
  expect(await failure(d.leave())).toMatchObject({ code: 'BARRIER_BROKEN', lost: ['d'] });
  expect((await status(line)).totals).toMatchObject({ brokenRounds: 1, expiries: 2 });
  expect(await passRounds([line, faulty], 'b', 4, 1)).toEqual([2]);
});

test('a member that was let in but expired before it heard breaks the round, and is told so', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root);
  const entering = failure(enter(faulty, 'a'));
  await waiting(line, 1);
  proxy.down();
  const b = await enter(line, 'b');
  await proxy.expireSessions();
  expect(await aborted(b)).toMatchObject({ lost: ['a'] });
  proxy.up();
  expect(await entering).toMatchObject({ code: 'BARRIER_BROKEN', lost: ['a'] });
});

test('a member that expires after it is done breaks nothing, and leaves no member unwatched', async () => {
  const line = await testLine();
  const [second, third] = [await proxied(line.root), await proxied(line.root)];
  const entering = [];
  for (const [index, one] of [line, second.line].entries()) {
    entering.push(enter(one, `m${index}`, 3));
    await waiting(line, index + 1);
  }
  const [m0, m1] = (await Promise.all([...entering, enter(third.line, 'm2', 3)])) as [Round, Round];
  const leaving = failure(m1.leave());
  await awaited(line, ['m0', 'm2']);
  second.zk.down();
  await second.zk.expireSessions();
  await third.zk.expireSessions();
  expect(await aborted(m0)).toMatchObject({ lost: ['m2'] });
  second.zk.up();
  expect(await leaving).toMatchObject({ lost: ['m2'] });
});

test('if the final leaver dies before it closes the round, another member is last', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root);
  const [a, b] = await Promise.all([enter(line, 'a'), enter(faulty, 'b')]);
  const first = a.leave();
  await awaited(line, ['b']);
  const lost = proxy.loseReply(writes('create', '/done/'), { thenDown: true });
  const second = b.leave();
  await lost;
  await proxy.expireSessions();
  expect(await first).toEqual({ last: true });
  proxy.up();
  expect(await second).toEqual({ last: false });
});

test('abandoning a round or closing the connection is not a finish', async () => {
  const line = await testLine();
  const other = await peer(line);
  const [a, b] = await Promise.all([enter(line, 'a'), enter(other, 'b')]);
  await b.abandon();
  expect(await aborted(a)).toMatchObject({ lost: ['b'] });
  const [c, d] = await Promise.all([enter(line, 'c'), enter(other, 'd')]);
  const next = failure(enter(other, 'e'));
  await waiting(line, 1);
  await other.close();
  expect([await aborted(c), await aborted(d)]).toMatchObject([{ lost: ['d'] }, { lost: ['d'] }]);
  expect(await next).toMatchObject({ code: 'UNAVAILABLE' });
  expect((await status(line)).waiting).toBe(0);
});

test('callers that disagree about the parties conflict, until the barrier is idle', async () => {
  const line = await testLine();
  const a = enter(line, 'a', ['a', 'b']);
  await waiting(line, 1);
  for (const parties of [2, 3, ['b', 'c']])
    expect(await failure(enter(line, 'b', parties))).toMatchObject({ code: 'CONFLICT' });
  const rounds = await Promise.all([a, enter(line, 'b', ['b', 'a'])]);
  expect(await failure(enter(line, 'c', 1))).toMatchObject({ code: 'CONFLICT' });
  await lasts(rounds);
  expect(await passRounds([line], 'b', 1, 1)).toEqual([2]);
});

test('a reset breaks the rounds that are open or gathering', async () => {
  const line = await testLine();
  expect(await line.barrier('b').reset()).toBe(0);
  const [a, b] = await Promise.all([enter(line, 'a'), enter(line, 'b')]);
  const calls = [failure(a.leave()), aborted(b), failure(enter(line, 'c'))];
  await waiting(line, 1);
  expect(await (await peer(line)).barrier('b').reset()).toBe(2);
  for (const error of await Promise.all(calls)) expect(error).toMatchObject({ code: 'BARRIER_BROKEN', lost: [] });
  expect(await passRounds([line], 'b', 2, 1)).toEqual([3]);
});

test('the sweeper ends a round whose members all died, and later removes the barrier', async () => {
  const line = await testLine();
  const { line: faulty, zk: proxy } = await proxied(line.root);
  await enter(faulty, 'a', 1);
  expect((await sweepAhead(line, YEAR_MS)).removedBarriers).toBe(0);
  await proxy.expireSessions();
  expect((await line.sweep()).removedBarriers).toBe(0);
  expect(await line.listBarriers()).toMatchObject([
    { name: 'b', inside: 0, rounds: [{ state: 'broken', lost: ['a'] }] },
  ]);
  expect((await sweepAhead(line, YEAR_MS)).removedBarriers).toBe(1);
  expect(await znodesOf(line, 'barriers', 'b')).toEqual([]);
});

test('a busy barrier keeps only its latest rounds, with no sweeper', async () => {
  const line = await testLine();
  await passRounds([line], 'b', 2, 12);
  await eventually(async () => {
    expect((await znodesOf(line, 'barriers', 'b')).filter((path) => path.endsWith('/roster'))).toHaveLength(3);
  });
});

test('bad options are refused', async () => {
  const line = await testLine();
  const many = range(1001).map(String);
  for (const parties of [0, 1001, 1.5, '2', [], ['a', 'a'], [''], many, ['"'.repeat(200)]]) {
    expect(() => line.barrier('b', { parties } as never)).toThrow(/Invalid barrier option "parties/);
  }
  expect(() => line.barrier('b', { size: 2 } as never)).toThrow(/size/);
  const named = line.barrier('b', { parties: ['a'] });
  const calls = [
    line.barrier('b').enter(),
    named.enter(),
    named.enter({ member: 'x' }),
    named.enter({ who: 'a' } as never),
  ];
  for (const error of await Promise.all(calls.map(failure))) expect(error.code).toBe('INVALID_INPUT');
  expect(await line.listBarriers()).toEqual([]);
});
