import { getEventListeners } from 'node:events';
import { expect, test } from 'vitest';
import { within } from '../../lib/core/deadline.ts';
import { decodeRecord } from '../../lib/core/record.ts';
import { block, client, create, ephemeral, proxiedClient, set, until } from './fixtures.ts';

test('a missing node reads as undefined', async () => {
  const zk = client();
  expect(await Promise.all([zk.get('/a'), zk.stat('/a'), zk.children('/a')])).toEqual([
    undefined,
    undefined,
    undefined,
  ]);
});

test('a stat holds plain numbers, and names the session that owns the node', async () => {
  const { zk } = await proxiedClient();
  const before = Date.now();
  await zk.commit([ephemeral('/a'), set('/a', 'abc')]);
  const [root, node] = await Promise.all([zk.stat('/'), zk.get('/a')]);
  expect(node).toMatchObject({
    data: Buffer.from('abc'),
    stat: { version: 1, dataLength: 3, numChildren: 0, owner: (await zk.session()).id },
  });
  expect(node?.stat.ctime).toBeGreaterThanOrEqual(before);
  expect(node?.stat.mtime).toBeLessThanOrEqual(Date.now());
  expect(root?.owner).toBeUndefined();
  expect(node?.stat.czxid).toBeGreaterThan(root?.czxid as bigint);
});

test('childrenCreated is the next sequence suffix, whatever was deleted or refused', async () => {
  const { zk } = await proxiedClient();
  await zk.commit([create('/a'), create('/b'), create('/c'), { op: 'delete', path: '/a' }]);
  await zk.commit([create('/d'), create('/b')]);
  expect(await zk.stat('/')).toMatchObject({ childrenCreated: 3, numChildren: 2 });
  expect(await zk.commit([{ op: 'create', path: '/e-', sequential: true }])).toMatchObject({
    results: [{ path: '/e-0000000003' }],
  });
});

test('children are sorted', async () => {
  const { zk } = await proxiedClient();
  const names = Array.from({ length: 200 }, (_, index) => `n-${1000 + index}`);
  await zk.commit(names.toReversed().map((name) => create(`/${name}`)));
  expect(await zk.children('/')).toEqual(names);
});

test('thousands of pipelined reads each get their own answer, and share one abort listener', async () => {
  const { other: zk } = await proxiedClient();
  await zk.commit([create('/0', 'even'), create('/1', 'odd')]);
  const { signal } = new AbortController();
  const reads = Array.from({ length: 5_000 }, (_, index) => zk.get(`/${index % 2}`, { signal }));
  expect(getEventListeners(signal, 'abort')).toHaveLength(1);
  const answers = await Promise.all(reads);
  expect(answers.map((node) => String(node?.data))).toEqual(reads.map((_, index) => (index % 2 ? 'odd' : 'even')));
  expect(getEventListeners(signal, 'abort')).toHaveLength(0);
});

test.each([
  ['its reply is lost', 'drop'],
  ['half of its reply is lost', 'drop-half'],
  ['the session has moved', { error: -118 }],
  ['the error code is one that nobody knows', { error: -999 }],
] as const)('a read is retried on a new connection of the same session when %s', async (_, fate) => {
  const { zk, proxy } = await proxiedClient();
  await zk.commit([create('/a', 'value')]);
  const session = await zk.session();
  const remove = proxy.onRequest(() => {
    remove();
    return { reply: () => fate };
  });
  expect(String((await zk.get('/a'))?.data)).toBe('value');
  expect(proxy.counts.connections).toBe(2);
  expect(await zk.session()).toBe(session);
});

test('a used-up quota is OVERLOADED', async () => {
  const { zk, proxy } = await proxiedClient();
  proxy.onRequest(() => ({ reply: () => ({ error: -125 }) }));
  await expect(zk.commit([create('/a')])).rejects.toMatchObject({ code: 'OVERLOADED' });
});

test('with the server down a read fails at its deadline, naming the server and the cause, and works later', async () => {
  const { zk, proxy } = await proxiedClient();
  proxy.down();
  await until(() =>
    expect(zk.get('/', within(30))).rejects.toMatchObject({
      code: 'UNAVAILABLE',
      message: expect.stringMatching(`at ${proxy.address} .*(ECONNRESET|EPIPE|closed the connection)`),
    }),
  );
  const waiting = zk.get('/');
  proxy.up();
  expect(await waiting).toBeDefined();
});

test('a read from a silent server ends at its deadline, or with the reason of its signal', async () => {
  const { zk, proxy } = await proxiedClient();
  proxy.silence();
  const controller = new AbortController();
  const aborted = zk.get('/', { signal: controller.signal, endsAt: Number.POSITIVE_INFINITY });
  await expect(zk.get('/', within(50))).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  controller.abort(new Error('stop'));
  await expect(aborted).rejects.toThrow('stop');
  proxy.up();
});

test('a reply that arrives while the event loop is blocked beats the deadline', async () => {
  const { other: zk } = await proxiedClient();
  await zk.get('/');
  const read = zk.get('/', within(100));
  await new Promise(process.nextTick);
  block(500);
  expect(await read).toBeDefined();
});

test('ensure makes the root, its parents and the path, when raced, repeated or cut short', async () => {
  const { other, proxy } = await proxiedClient();
  const root = `${other.root}/x/y`;
  const clients = [client({ root, servers: proxy.address }), client({ root, servers: proxy.address })] as const;
  const lost = proxy.loseReply(undefined, { times: 2 });
  await Promise.all([...clients, ...clients].map((zk) => zk.ensure('/a/b')));
  await lost;
  await clients[0].ensure('/');
  const data = async (path: string) => (await other.get(path))?.data as Buffer;
  expect(decodeRecord(await data('/x/y'), 'The root')).toEqual({});
  for (const path of ['/x', '/x/y/a', '/x/y/a/b']) expect(await data(path)).toHaveLength(0);
});

test('remove deletes a tree that no one frame could, when raced, repeated or cut short', async () => {
  const { zk, other, proxy } = await proxiedClient();
  await Promise.all([zk.ensure('/tree/deep/er/still'), zk.ensure('/tree/wide'), zk.ensure('/kept')]);
  for (const part of ['a', 'b', 'c']) {
    const long = `/tree/deep/${part.repeat(2_000)}`;
    await zk.commit([create(long), ...Array.from({ length: 200 }, (_, index) => create(`${long}/${index}`))]);
    await zk.commit(Array.from({ length: 400 }, (_, index) => create(`/tree/wide/${part}${index}`)));
  }
  const lost = proxy.loseReply();
  await Promise.all([zk.remove('/tree'), lost.then(() => other.remove('/tree'))]);
  await zk.remove('/tree');
  expect(await zk.children('/')).toEqual(['kept']);
  expect(proxy.counts.largestFrame).toBeLessThan(2 ** 20);
  await zk.remove('/');
  expect(await other.stat('/')).toBeUndefined();
});

test('a call that is out of time says that ZooKeeper cannot be reached only if that is so', async () => {
  const { zk, proxy } = await proxiedClient({ sessionTimeoutMs: 60_000 });
  for (const each of [zk, client()]) await expect(each.get('/', within(0))).rejects.toThrow('other steps');
  proxy.down();
  await expect(zk.get('/', within(1000))).rejects.toThrow('Check that it is running');
  proxy.up();
});
