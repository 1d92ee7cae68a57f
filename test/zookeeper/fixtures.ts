import { execFile } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { mkdtemp, readFile, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { onTestFinished, vi } from 'vitest';
import { portFor } from '../../infra/local/server-process.ts';
import { startZooKeeper } from '../../infra/local/zookeeper.ts';
import { type Op, ZooKeeper, type ZooKeeperOptions } from '../../lib/zookeeper/index.ts';
import { sharedServer, zookeeperProxy } from '../harness/zookeeper-proxy.ts';

/** A client that is closed when the test ends: of the shared server and with a new root, unless told otherwise. */
export function client(options: Partial<ZooKeeperOptions> = {}) {
  const zk = new ZooKeeper({ servers: sharedServer(), root: `/test-${randomUUID()}`, ...options });
  onTestFinished(() => zk.close());
  return zk;
}

/** `zk` goes through `proxy`; `other` shares its root and goes straight to the server. The root exists. */
export async function proxiedClient(options: Partial<ZooKeeperOptions> = {}) {
  const proxy = await zookeeperProxy();
  onTestFinished(() => proxy.close());
  const other = client({ auth: options.auth });
  await other.ensure('/');
  const zk = client({ servers: proxy.address, root: other.root, ...options });
  await zk.get('/');
  return { zk, other, proxy };
}

export async function temporaryDirectory() {
  const directory = await mkdtemp(join(tmpdir(), 'bucketline-zookeeper-'));
  onTestFinished(() => rm(directory, { recursive: true, force: true }));
  return directory;
}

export async function ownServer(options = {}) {
  const server = await startZooKeeper({ directory: await temporaryDirectory(), tickMs: 200, ...options });
  onTestFinished(() => server.stop());
  return server;
}

/** A server of the test's own that takes TLS connections, and the options that it accepts. */
export async function tlsServer() {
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

  return { servers: `127.0.0.1:${port}`, tls: { ca: cert, cert, key } };
}

export const create = (path: string, data = ''): Op => ({ op: 'create', path, data: Buffer.from(data) });
export const ephemeral = (path: string): Op => ({ op: 'create', path, ephemeral: true });
export const set = (path: string, data = '', version?: number): Op => ({
  op: 'set',
  path,
  data: Buffer.from(data),
  version,
});

export const until = (check: () => unknown) => vi.waitFor(check, { timeout: 20_000, interval: 5 });

/** Stops this thread, timers and sockets included, as a long computation does. */
export function block(ms: number) {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
}
