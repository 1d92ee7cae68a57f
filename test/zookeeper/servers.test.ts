import { execFile } from 'node:child_process';
import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { expect, onTestFinished, test, vi } from 'vitest';
import { portFor } from '../../infra/local/server-process.ts';
import { startZooKeeper, type ZooKeeperOptions } from '../../infra/local/zookeeper.ts';
import { within } from '../../lib/core/deadline.ts';
import { silent } from '../../lib/core/logger.ts';
import { zookeeperProxy } from '../harness/zookeeper-proxy.ts';
import { client, create, set, temporaryDirectory, until } from './fixtures.ts';

async function ownServer(options: Partial<ZooKeeperOptions> = {}) {
  const server = await startZooKeeper({ directory: await temporaryDirectory(), tickMs: 200, ...options });
  onTestFinished(() => server.stop());
  return server;
}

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
  const directory = await temporaryDirectory();
  const request = 'req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext subjectAltName=IP:127.0.0.1';
  await promisify(execFile)('openssl', `${request} -keyout key.pem -out cert.pem`.split(' '), { cwd: directory });
  const cert = await readFile(join(directory, 'cert.pem'), 'utf8');
  const key = await readFile(join(directory, 'key.pem'), 'utf8');
  await writeFile(join(directory, 'server.pem'), key + cert);
  const port = await portFor('ZooKeeper', undefined);
  await ownServer({
    // Debian's build leaves this jar off its class path. Elsewhere the name matches nothing, which Java ignores.
    classPath: ['/usr/share/java/netty-codec.jar'],
    config: {
      secureClientPort: String(port),
      secureClientPortAddress: '127.0.0.1',
      serverCnxnFactory: 'org.apache.zookeeper.server.NettyServerCnxnFactory',
      'ssl.keyStore.location': join(directory, 'server.pem'),
      'ssl.trustStore.location': join(directory, 'cert.pem'),
    },
  });

  const servers = `127.0.0.1:${port}`;
  const zk = client({ servers, tls: { ca: cert, cert, key } });
  await zk.ensure('/', within(30_000));
  await zk.commit([create('/a', 'x'.repeat(100_000))]);
  expect((await zk.get('/a'))?.data).toHaveLength(100_000);

  const wary = client({ servers, tls: { cert, key } });
  await until(() => expect(wary.get('/', within(50))).rejects.toThrow('self-signed certificate'));
  await expect(client({ servers, tls: { cert: 'not one', key } }).get('/', within(50))).rejects.toThrow('PEM');
});
