import { expect, test } from 'vitest';
import { within } from '../../lib/core/deadline.ts';
import { MAX_TRANSACTION_BYTES, type Op } from '../../lib/zookeeper/index.ts';
import { client, create, ephemeral, proxiedClient, set, until } from './fixtures.ts';

test('a commit gives a result for each op, with paths relative to the root', async () => {
  const { zk } = await proxiedClient();
  const commit = await zk.commit([
    create('/é', 'one'),
    set('/é', 'two'),
    { op: 'check', path: '/é', version: 1 },
    { op: 'create', path: '/é/e-', sequential: true },
    { op: 'create', path: '/', sequential: true },
    { op: 'delete', path: '/é/e-0000000000' },
  ]);
  expect(commit).toEqual({
    outcome: 'committed',
    results: [
      { path: '/é' },
      { stat: expect.objectContaining({ version: 1, dataLength: 3 }) },
      {},
      { path: '/é/e-0000000000' },
      { path: '/0000000001' },
      {},
    ],
  });
  expect(await zk.commit([])).toEqual({ outcome: 'committed', results: [] });
});

test.each(['set', 'check', 'delete'] as const)('version 0 in a %s means version 0, not any version', async (op) => {
  const { zk } = await proxiedClient();
  await zk.commit([create('/a'), set('/a', 'changed', 0)]);
  expect(await zk.commit([{ op, path: '/a', version: 0 }])).toMatchObject({ reason: 'bad-version' });
  expect(await zk.commit([{ op, path: '/a' }])).toMatchObject({ outcome: 'committed' });
});

test.each<[string, Op]>([
  ['no-node', set('/missing')],
  ['node-exists', create('/a')],
  ['bad-version', set('/a', '', 7)],
  ['not-empty', { op: 'delete', path: '/a' }],
])('a refusal for %s names its op and changes nothing', async (reason, op) => {
  const { zk } = await proxiedClient();
  await zk.ensure('/a/b');
  const commit = await zk.commit([create('/before'), op, create('/after')]);
  expect(commit).toEqual({ outcome: 'refused', op, index: 1, reason });
  expect(commit.outcome === 'refused' && commit.op).toBe(op);
  expect(await zk.children('/')).toEqual(['a']);
});

test.each<[string, unknown[]]>([
  ['data that is a string', [{ op: 'set', path: '/', data: 'text' }]],
  ['a version that is not a 32-bit integer', [set('/', '', 2 ** 31)]],
  ['a path with no leading slash', [create('a')]],
  ['a path that the server forbids', [create('/a\0')]],
  ['a child of an ephemeral node', [ephemeral('/a'), create('/a/b')]],
])('%s is invalid input, and costs no connection', async (_, ops) => {
  const { zk, proxy } = await proxiedClient();
  await expect(zk.commit(ops as Op[])).rejects.toMatchObject({ code: 'INVALID_INPUT' });
  expect(await zk.children('/')).toEqual([]);
  expect(proxy.counts.connections).toBe(1);
});

test.each([undefined, 'zoë:secret'])('bytesOf is exact, with auth %s', async (auth) => {
  const { zk, proxy } = await proxiedClient({ auth });
  const ops: Op[] = [create('/é', 'data'), set('/é', 'more'), { op: 'check', path: '/' }, { op: 'delete', path: '/é' }];
  const sizes: number[] = [];
  proxy.onRequest(({ bytes }) => void sizes.push(bytes));
  for (const op of ops) await zk.commit([op]);
  expect(sizes).toEqual(ops.map((op) => 17 + zk.bytesOf(op)));
});

test('the largest transaction commits, and one byte more is refused unsent', async () => {
  const { zk, proxy } = await proxiedClient();
  const room = MAX_TRANSACTION_BYTES - zk.bytesOf(create('/a'));
  await expect(zk.commit([create('/a', 'x'.repeat(room + 1))])).rejects.toMatchObject({ code: 'TOO_LARGE' });
  await expect(zk.get(`/${'x'.repeat(2 ** 20)}`)).rejects.toMatchObject({ code: 'TOO_LARGE' });
  expect(proxy.counts.transactions).toBe(0);
  await zk.commit([create('/a', 'x'.repeat(room))]);
  expect((await zk.get('/a'))?.data.toString()).toBe('x'.repeat(room));
});

test('a transaction whose reply is lost is unknown, and is not sent again', async () => {
  const { zk, proxy } = await proxiedClient();
  const lost = proxy.loseReply(({ ops }) => ops[0]?.sequential === true);
  expect(await zk.commit([{ op: 'create', path: '/e-', sequential: true }])).toEqual({ outcome: 'unknown' });
  await lost;
  expect(await zk.children('/', { fresh: true })).toEqual(['e-0000000000']);
});

test('a transaction that is lost on its way is unknown, and is not sent again', async () => {
  const { zk, proxy } = await proxiedClient();
  void proxy.loseRequest();
  expect(await zk.commit([create('/a')])).toEqual({ outcome: 'unknown' });
  expect(await zk.children('/', { fresh: true })).toEqual([]);
});

test('once sent, a transaction is unknown when its deadline passes or its signal is aborted', async () => {
  const { zk, proxy } = await proxiedClient();
  const controller = new AbortController();
  proxy.silence();
  const commits = [zk.commit([create('/a')], within(50)), zk.commit([create('/b')], { signal: controller.signal })];
  controller.abort();
  expect(await Promise.all(commits)).toEqual([{ outcome: 'unknown' }, { outcome: 'unknown' }]);
  proxy.up();
  expect(await zk.children('/')).toEqual(['a', 'b']);
});

test('a transaction that fails while waiting for a connection is never sent later', async () => {
  const { zk, proxy } = await proxiedClient();
  void proxy.loseRequest(undefined, { thenDown: true });
  await zk.commit([create('/lost')]);

  const controller = new AbortController();
  const aborted = zk.commit([create('/aborted')], { signal: controller.signal });
  controller.abort(new Error('stop'));
  await expect(aborted).rejects.toThrow('stop');
  await expect(zk.commit([create('/late')], within(50))).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  proxy.up();
  await zk.get('/');
  await expect(zk.commit([create('/past')], within(-1))).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  expect(await zk.children('/', { fresh: true })).toEqual([]);
});

test('calls keep their order, both before and after there is a connection', async () => {
  const { other } = await proxiedClient();
  const zk = client({ root: other.root });
  const append = () => zk.commit([{ op: 'create', path: '/e-', sequential: true }]);
  const connected = zk.session();
  const commits = Array.from({ length: 100 }, append);
  await connected;
  commits.push(...Array.from({ length: 100 }, append));
  expect(await Promise.all(commits)).toMatchObject(
    commits.map((_, index) => ({ results: [{ path: `/e-${String(index).padStart(10, '0')}` }] })),
  );
});

test('a session is refused more ephemeral paths than a server can clean up, until some are deleted', async () => {
  const { zk, other } = await proxiedClient();
  const paths = Array.from({ length: 14 }, (_, index) => `/${index}-${'x'.repeat(60_000)}`);
  const last = [ephemeral(paths.pop() as string)];
  for (const path of paths) await zk.commit([ephemeral(path)]);
  await expect(zk.commit(last)).rejects.toMatchObject({ code: 'OVERLOADED' });

  await zk.commit([{ op: 'delete', path: paths[0] as string }]);
  expect(await zk.commit(last)).toMatchObject({ outcome: 'committed' });

  await other.commit([{ op: 'delete', path: paths[1] as string }]);
  await until(() => zk.commit([ephemeral(paths[0] as string)]));
  await zk.close();
  expect(await other.children('/')).toEqual([]);
});
