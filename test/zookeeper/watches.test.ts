import { expect, test, vi } from 'vitest';
import { fourLetterWord } from '../harness/zookeeper-proxy.ts';
import { create, proxiedClient, set, until } from './fixtures.ts';

async function watching() {
  const stores = await proxiedClient();
  const onChange = vi.fn();
  // A notification comes ahead of the reply to any later read.
  const calls = () => stores.zk.stat('/').then(() => onChange.mock.calls.length);
  return { ...stores, onChange, calls, watch: stores.zk.watch(onChange) };
}

test.each(['get', 'stat', 'children'] as const)('%s watches a node being made, changed and deleted', async (read) => {
  const { zk, other, watch, calls } = await watching();
  const change = read === 'children' ? [create('/a/b'), { op: 'delete', path: '/a/b' } as const] : [set('/a')];
  for (const [step, ops] of [[create('/a')], change, [{ op: 'delete', path: '/a' } as const]].entries()) {
    expect((await zk[read]('/a', { watch })) === undefined).toBe(step === 0);
    expect(await calls()).toBe(step);
    await other.commit(ops);
    expect(await calls()).toBe(step + 1);
    expect(zk.counters.watches).toBe(0);
  }
});

test.each([
  ['get', 1],
  ['children', 1],
  ['children', 2],
] as const)('a node made between the requests of a %s, after %i of them, is not missed', async (read, earlier) => {
  const { zk, other, proxy, watch, calls } = await watching();
  let answered = 0;
  let seen = 0;
  proxy.onRequest(async () => {
    if (seen++ < earlier) return { reply: () => void answered++ };
    if (seen > earlier + 1) return 'pass';
    await until(() => expect(answered).toBe(earlier));
    await other.commit([create('/a')]);
  });
  expect(await zk[read]('/a', { watch })).toBeDefined();
  await other.commit([read === 'get' ? set('/a') : create('/a/b')]);
  expect(await calls()).toBeGreaterThan(0);
});

test('a watch that is set many times on a path is called once, and then not until it is set again', async () => {
  const { zk, other, watch, calls } = await watching();
  await Promise.all(Array.from({ length: 100 }, () => zk.get('/', { watch })));
  expect(zk.counters.watches).toBe(1);
  await other.commit([set('/')]);
  await other.commit([set('/')]);
  expect(await calls()).toBe(1);
  expect(zk.counters.notifications).toBe(1);
});

test('a change of data leaves the watch on the children in place', async () => {
  const { zk, other, watch, calls } = await watching();
  await Promise.all([zk.get('/', { watch }), zk.children('/', { watch })]);
  await other.commit([set('/')]);
  await other.commit([create('/a')]);
  expect(await calls()).toBe(2);
});

test('a closed watch leaves nothing on the client or the server, even if a read was under way', async () => {
  const { zk, other, proxy, watch, calls } = await watching();
  await Promise.all([zk.get('/a', { watch }), zk.children('/', { watch }), zk.children('/b', { watch })]);
  expect(await fourLetterWord('wchp')).toContain(`${zk.root}/a`);
  const underWay = zk.stat('/c', { watch });
  watch.close();
  await Promise.all([underWay, zk.get('/d', { watch })]);
  expect(zk.counters.watches).toBe(0);
  expect(await fourLetterWord('wchp')).not.toContain(zk.root);

  await other.commit(['/a', '/b', '/c', '/d'].map((path) => create(path)));
  expect(await calls()).toBe(0);
  expect(proxy.counts).toMatchObject({ notifications: 0, connections: 1 });
});

test('a watch that is closed, or that throws, does not disturb another on the same path', async () => {
  const { zk, other, proxy, watch, calls } = await watching();
  const closed = zk.watch(() => {});
  const throwing = zk.watch(() => {
    throw new Error('broken');
  });
  for (const each of [closed, throwing, watch]) await zk.get('/', { watch: each });
  closed.close();
  await other.commit([set('/')]);
  expect(await calls()).toBe(1);
  expect(proxy.counts.connections).toBe(1);
});

test.each(['cut', 'expireSessions'] as const)(
  'after %s a watch is called once, and can be set again',
  async (fault) => {
    const { zk, other, proxy, watch, onChange, calls } = await watching();
    await Promise.all([zk.get('/a', { watch }), zk.get('/b', { watch }), zk.children('/', { watch })]);
    await proxy[fault]();
    await until(() => expect(onChange).toHaveBeenCalled());
    expect(await calls()).toBe(1);
    expect(zk.counters.watches).toBe(0);

    await zk.get('/a', { watch });
    await other.commit([create('/a')]);
    expect(await calls()).toBe(2);
  },
);

test.each(['get', 'stat'])('a %s that crosses the news of a deletion leaves no watch on the server', async (read) => {
  const { zk, other, proxy, watch } = await watching();
  await other.commit([create('/a')]);
  await zk.stat('/a', { watch });
  const remove = proxy.onRequest(async () => {
    remove();
    await other.commit([{ op: 'delete', path: '/a' }]);
  });
  await zk[read]('/a', { watch });

  watch.close();
  await zk.stat('/');
  expect(await fourLetterWord('wchp')).not.toContain(zk.root);
});
