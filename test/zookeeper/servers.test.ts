import { expect, onTestFinished, test, vi } from 'vitest';
import { within } from '../../lib/core/deadline.ts';
import { silent } from '../../lib/core/logger.ts';
import { zookeeperProxy } from '../harness/zookeeper-proxy.ts';
import { client, create, ownServer, set, tlsServer, until } from './fixtures.ts';

test('a server that is behind is never read, unless all are, as after a wipe', async () => {
  const behind = await ownServer();
  const [toCurrent, toBehind] = await Promise.all([zookeeperProxy(), zookeeperProxy(behind.address)]);
  onTestFinished(async () => void (await Promise.all([toCurrent.close(), toBehind.close()])));
  const logger = { ...silent, warn: vi.fn() };
  const zk = client({ servers: `${toCurrent.address},${toBehind.address}`, sessionTimeoutMs: 40_000, logger });
  toBehind.down();
  await zk.ensure('/');
  await Promise.all(Array.from({ length: 50 }, () => zk.commit([set('/', 'new')])));

  toBehind.up();
  for (const fault of [toCurrent.cut, toCurrent.expireSessions, toCurrent.cut, toCurrent.expireSessions]) {
    await fault();
    expect(String((await zk.get('/'))?.data)).toBe('new');
  }
  expect(toBehind.counts.connections).toBeGreaterThan(0);

  const session = await zk.session();
  const tries = toBehind.counts.connections;
  toCurrent.down();
  const read = zk.get('/', within(30_000));
  await until(() => expect(toBehind.counts.connections).toBeGreaterThan(tries + 2));
  expect(await Promise.race([read, 'still waiting'])).toBe('still waiting');

  // Only a new session may start from less history. This ends the old one without the wait.
  onTestFinished(() => void vi.useRealTimers());
  vi.setSystemTime(Date.now() + session.timeoutMs);
  expect(session.alive()).toBe(false);
  expect(await read).toBeUndefined();
  expect(logger.warn).toHaveBeenCalledWith(expect.anything(), expect.stringContaining('wiped or restored'));

  await zk.ensure('/');
  const next = await zk.session();
  toBehind.cut();
  expect(await zk.get('/')).toBeDefined();
  expect(await zk.session()).toBe(next);
});

test('TLS works with a trusted certificate, and is refused with any other', async () => {
  const { servers, tls } = await tlsServer();
  const { cert, key } = tls;
  const zk = client({ servers, tls });
  await zk.ensure('/', within(30_000));
  await zk.commit([create('/a', 'x'.repeat(100_000))]);
  expect((await zk.get('/a'))?.data).toHaveLength(100_000);

  const wary = client({ servers, tls: { cert, key } });
  await until(() => expect(wary.get('/', within(50))).rejects.toThrow('self-signed certificate'));
  await expect(client({ servers, tls: { cert: 'not one', key } }).get('/', within(50))).rejects.toThrow('PEM');
});
