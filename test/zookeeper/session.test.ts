import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { promisify } from 'node:util';
import { expect, onTestFinished, test, vi } from 'vitest';
import { within } from '../../lib/core/deadline.ts';
import { sharedServer, zookeeperProxy } from '../harness/zookeeper-proxy.ts';
import { block, client, create, ephemeral, proxiedClient, until } from './fixtures.ts';

test('a session has the timeout that the server granted', async () => {
  expect((await client({ sessionTimeoutMs: 3_600_000 }).session()).timeoutMs).toBe(60_000);
});

test('a session and its ephemeral nodes outlive a cut connection', async () => {
  const { zk, proxy } = await proxiedClient();
  const session = await zk.session();
  await zk.commit([ephemeral('/a')], { session });
  proxy.cut();
  expect((await zk.stat('/a'))?.owner).toBe(session.id);
  expect(await zk.commit([create('/b')], { session })).toMatchObject({ outcome: 'committed' });
  expect(zk.counters.sessionExpiries).toBe(0);
});

test('an expired session aborts its signal and refuses its writes, and other calls get a new one', async () => {
  const { zk, proxy } = await proxiedClient();
  const session = await zk.session();
  await zk.commit([ephemeral('/a')]);
  await Promise.all([once(session.signal, 'abort'), proxy.expireSessions()]);
  expect(session.signal.reason).toMatchObject({ code: 'LEASE_LOST' });
  await expect(zk.commit([create('/b')], { session })).rejects.toMatchObject({ code: 'LEASE_LOST' });
  expect(await zk.children('/')).toEqual([]);
  expect((await zk.session()).id).not.toBe(session.id);
  expect(zk.counters.sessionExpiries).toBe(1);
});

test('cut off from the server, a session is given up before anyone can see its nodes go', async () => {
  const { zk, other, proxy } = await proxiedClient({ sessionTimeoutMs: 1_500 });
  const session = await zk.session();
  await zk.commit([ephemeral('/a')]);
  proxy.down();
  // A write to a connection that is not yet known to be cut would have an unknown outcome.
  await until(() => expect(proxy.counts.refused).toBeGreaterThan(0));

  const waiting = zk.commit([create('/b')], { session, ...within(60_000) }).catch((error) => error);
  await until(async () => expect(await other.stat('/a')).toBeUndefined());
  expect(session.signal.aborted).toBe(true);
  expect(await waiting).toMatchObject({ code: 'LEASE_LOST' });
});

test('an idle session lives on past its timeout, and a blocked event loop costs it no connection', async () => {
  const { zk, other, proxy } = await proxiedClient({ sessionTimeoutMs: 3_000 });
  const session = await zk.session();
  const start = performance.now();
  const read = zk.get('/');
  block(1_400);
  await read;
  await until(() => expect(performance.now() - start).toBeGreaterThan(3_300));
  expect(session.alive()).toBe(true);
  await zk.commit([ephemeral('/a')], { session });
  expect((await other.stat('/a'))?.owner).toBe(session.id);
  expect(proxy.counts.connections).toBe(1);
});

test('a session moves from a server that falls silent to another, and a silent handshake times out', async () => {
  const proxies = await Promise.all([zookeeperProxy(), zookeeperProxy(), zookeeperProxy()]);
  onTestFinished(async () => void (await Promise.all(proxies.map((proxy) => proxy.close()))));
  const [first, second, third] = proxies;
  const zk = client({ servers: proxies.map(({ address }) => address).join(), sessionTimeoutMs: 4_000 });
  second.down();
  third.down();
  const session = await zk.session();
  await zk.ensure('/');
  first.silence();
  second.up();
  expect(await zk.get('/')).toBeDefined();
  expect(await zk.session()).toBe(session);

  const newcomer = client({ servers: first.address, sessionTimeoutMs: 400 });
  const before = first.counts.connections;
  const connecting = newcomer.session();
  await until(() => expect(first.counts.connections).toBeGreaterThan(before + 1));
  first.up();
  expect((await connecting).id).not.toBe(session.id);
});

test('after a freeze longer than the session, the very first call works, on a new session', async () => {
  const zk = client({ sessionTimeoutMs: 2_000 });
  await zk.ensure('/');
  const session = await zk.session();
  block(2_000);
  const commit = zk.commit([ephemeral('/a')]);
  expect(session.signal.aborted).toBe(true);
  expect(await commit).toMatchObject({ outcome: 'committed' });
  expect((await zk.stat('/a'))?.owner).not.toBe(session.id);
});

test('a freeze that only the wall clock shows costs the session, whose nodes then go early', async () => {
  const { zk, other } = await proxiedClient({ sessionTimeoutMs: 60_000 });
  const session = await zk.session();
  await zk.commit([ephemeral('/a')]);
  onTestFinished(() => void vi.useRealTimers());
  vi.setSystemTime(Date.now() - 86_400_000);
  expect(session.alive()).toBe(true);
  vi.setSystemTime(Date.now() + 2 * 86_400_000);
  expect(session.alive()).toBe(false);
  expect(await zk.commit([create('/b')])).toMatchObject({ outcome: 'committed' });
  await until(async () => expect(await other.children('/')).toEqual(['b']));
});

test.each(['connected', 'just cut off'])('close, when %s, removes ephemeral nodes at once', async (state) => {
  const { zk, other, proxy } = await proxiedClient();
  const session = await zk.session();
  await zk.commit([ephemeral('/a')]);
  if (state !== 'connected') proxy.cut();
  await zk.close();
  expect(await other.children('/')).toEqual([]);
  expect(session.alive()).toBe(false);
  expect(zk.counters.sessionExpiries).toBe(0);
});

test('close ends every pending call and watch, however silent the server, and later calls fail', async () => {
  const { zk, proxy } = await proxiedClient();
  const onChange = vi.fn();
  await zk.get('/', { watch: zk.watch(onChange) });
  proxy.silence();
  const pending = Promise.allSettled([zk.commit([create('/a')]), zk.get('/'), zk.clock()]);
  const closed = zk.close();
  const unavailable = { reason: { code: 'UNAVAILABLE' } };
  expect(await pending).toMatchObject([{ value: { outcome: 'unknown' } }, unavailable, unavailable]);
  expect(onChange).toHaveBeenCalledOnce();
  expect(await Promise.allSettled([zk.session(), zk.commit([]), zk.ensure('/a'), zk.remove('/a')])).toMatchObject(
    Array(4).fill(unavailable),
  );
  await closed;
});

test('a process exits by itself after close, at whatever stage of connecting that came', async () => {
  const program = `
    import { ZooKeeper } from ${JSON.stringify(new URL('../../lib/zookeeper/index.ts', import.meta.url).href)};
    const open = () => new ZooKeeper({ servers: process.argv[1], root: '/nothing', sessionTimeoutMs: 5000 });
    open();
    for (let turns = 0; turns < 2000; turns = turns * 2 + 1) {
      const zk = open();
      const read = zk.get('/', { endsAt: Infinity }).catch(() => {});
      for (let turn = 0; turn < turns; turn++) await new Promise(setImmediate);
      await Promise.all([zk.close(), read]);
    }
    console.log(process.getActiveResourcesInfo().includes('Timeout') ? 'a timer is left' : 'done');`;
  const options = ['--import', 'tsx', '--input-type=module', '--eval', program, sharedServer()];
  const { stdout } = await promisify(execFile)(process.execPath, options, { timeout: 50_000 });
  expect(stdout).toBe('done\n');
});
