import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { build } from 'esbuild';
import { afterAll, beforeAll, expect, onTestFinished, test, vi } from 'vitest';
import { within } from '../../lib/core/deadline.ts';
import { CommitMarkers } from '../../lib/zookeeper/commit-markers.ts';
import { testLine, testRoot, until } from '../harness/line.ts';
import { zookeeperProxy } from '../harness/zookeeper-proxy.ts';
import { block, client, create, ephemeral, tlsServer } from './fixtures.ts';

const SESSION_MS = 3_000;
const BLOCK_MS = 5_000;

let bundles: string;

beforeAll(async () => {
  bundles = await mkdtemp(join(tmpdir(), 'bucketline-bundles-'));
  const entryPoints = [join(import.meta.dirname, 'blocking-program.ts')];
  const shared = { entryPoints, bundle: true, minify: true, platform: 'node', target: 'node20' } as const;
  const banner = { js: "const require = process.getBuiltinModule('module').createRequire(import.meta.url);" };
  await build({ ...shared, format: 'esm', banner, outfile: join(bundles, 'program.mjs') });
  await build({ ...shared, format: 'cjs', keepNames: true, logLevel: 'error', outfile: join(bundles, 'program.cjs') });
}, 120_000);
afterAll(() => rm(bundles, { recursive: true }));

function run(options: object, file = 'program.mjs') {
  const settings = JSON.stringify({ sessionTimeoutMs: SESSION_MS, timeoutMs: 4_000, blockMs: BLOCK_MS, ...options });
  const child = spawn(process.execPath, [join(bundles, file), settings], { stdio: ['pipe', 'pipe', 'inherit'] });
  const exited = once(child, 'close');
  const events: { type: string }[] = [];
  createInterface(child.stdout).on('line', (line) => events.push(JSON.parse(line)));
  onTestFinished(async () => {
    child.kill('SIGKILL');
    await exited;
  });
  const seen = (...types: string[]) => events.filter(({ type }) => types.includes(type));
  return { child, exited, seen };
}

/** Waits for a worker to finish so many messages, each at its first attempt, and then to exit by itself. */
async function expectCleanRun({ child, exited, seen }: ReturnType<typeof run>, count: number) {
  await until(() => seen('completed').length === count || seen('lost', 'failed', 'error').length, 50_000);
  expect(seen('lost', 'failed', 'error')).toEqual([]);
  expect(seen('start')).toMatchObject(Array(count).fill({ attempt: 1 }));
  expect(seen('done')).toMatchObject(Array(count).fill({ aborted: false }));
  child.stdin.end();
  expect(await exited).toEqual([0, null]);
}

async function queueOf(bodies: string[], options = {}) {
  const line = await testLine(options);
  const queue = await line.createQueue('q');
  for (const body of bodies) await queue.enqueue(body);
  return line;
}

test.each(['program.mjs', 'program.cjs'])('handlers in %s that outlast the session run once', async (file) => {
  const { root } = await queueOf(['once', 'once', 'quick']);
  await expectCleanRun(run({ root }, file), 3);
});

test('a handler that yields only for a moment between computations runs once', async () => {
  const { root } = await queueOf(['in pieces']);
  await expectCleanRun(run({ root }), 1);
});

test('a call that a handler made before it blocked is answered after it', async () => {
  const { root } = await queueOf(['with a call in flight']);
  await expectCleanRun(run({ root }), 1);
});

test.each([0, 3])('an enqueue that began %i turns of the event loop before a block succeeds', async (turns) => {
  const line = await queueOf([]);
  const out = await line.createQueue('out');
  await line.queue('q').enqueue('warm');
  await line.queue('q').enqueue(`with an enqueue ${turns}`);
  await expectCleanRun(run({ root: line.root }), 2);
  expect(await out.stats()).toMatchObject({ waiting: 2 });
});

test('a blocking handler costs the other workers of its connection nothing', async () => {
  const line = await queueOf([...Array(20).fill('quick'), 'once']);
  const other = await line.createQueue('other', { ordering: 'none', partitions: 4 });
  await other.enqueueBatch(Array(400).fill({ body: 'quick' }));
  await expectCleanRun(run({ root: line.root, queues: ['q', 'other'], concurrency: 4 }), 421);
});

test('a session moves to another server during a block, past one that is silent', async () => {
  const proxies = await Promise.all([zookeeperProxy(), zookeeperProxy(), zookeeperProxy()]);
  onTestFinished(async () => void (await Promise.all(proxies.map((proxy) => proxy.close()))));
  const [first, second, third] = proxies;
  const { root } = await queueOf(['once']);
  second.down();
  third.down();
  const worker = run({ root, zookeeper: proxies.map(({ address }) => address).join(), blockMs: 3 * SESSION_MS });
  await until(() => worker.seen('blocked').length);
  const before = first.counts.connections;
  await until(() => first.counts.connections > before);
  first.down();
  second.up();
  second.silence();
  third.up();
  await expectCleanRun(worker, 1);
});

test('a holder keeps its lock through a block, with TLS and a password', async () => {
  const { servers, tls } = await tlsServer();
  const shared = { root: testRoot(), zookeeper: servers, zookeeperAuth: 'queue:secret', timeoutMs: 30_000 };
  const line = await testLine({ ...shared, zookeeperTls: tls });
  // The certificate is not for this name, so only the program's own check accepts it.
  const ownCheck = { zookeeperTls: { ...tls, servername: 'elsewhere.test' }, ownIdentityCheck: true };
  for (const options of [{ zookeeperTls: tls }, ownCheck]) {
    const holder = run({ ...shared, ...options, role: 'lock' });
    expect(await holder.exited).toEqual([0, null]);
    expect(holder.seen('done')).toMatchObject([{ aborted: false }]);
  }
  expect((await line.lock('l').status()).totals).toMatchObject({ acquisitions: 2, expiries: 0 });
}, 120_000);

test("a barrier's member that blocks does not break its round", async () => {
  const line = await testLine();
  const member = run({ root: line.root, role: 'barrier' });
  await (await line.barrier('b', { parties: 2 }).enter()).leave();
  expect(await member.exited).toEqual([0, null]);
  expect(member.seen('done')).toMatchObject([{ aborted: false }]);
});

test.each(['SIGKILL', 'SIGSTOP'] as const)('a blocked holder still loses its lock to %s', async (signal) => {
  const proxy = await zookeeperProxy();
  onTestFinished(() => proxy.close());
  const line = await testLine();
  const holder = run({ root: line.root, zookeeper: proxy.address, role: 'lock' });
  await until(() => proxy.counts.connections > 1 && holder.seen('blocked').length);
  holder.child.kill(signal);
  await line.lock('l').acquire({ timeoutMs: 3 * SESSION_MS });
  if (signal === 'SIGKILL') return;
  holder.child.kill('SIGCONT');
  await until(() => holder.seen('done').length);
  expect(holder.seen('done')).toMatchObject([{ aborted: true }]);
});

test('a write that was in flight during a block happens once, although its deadline has passed', async () => {
  const zk = client({ sessionTimeoutMs: SESSION_MS });
  const markers = new CommitMarkers(zk);
  await markers.commit([{ op: 'check', path: '/' }]);
  const session = await zk.session();
  await zk.commit([ephemeral('/presence')]);
  const writes = [];
  for (let step = 0; step < 10; step++) {
    writes.push(markers.commit([create(`/${step}`)], within(2_000)));
    await (step < 5 ? new Promise(setImmediate) : undefined);
  }
  block(BLOCK_MS);
  expect(await Promise.all(writes)).toMatchObject(Array(10).fill({ outcome: 'committed' }));
  expect((await zk.stat('/presence'))?.owner).toBe(session.id);
});

test('a thread is started only for a session with an ephemeral node, and ends with it', async () => {
  const started = vi.fn();
  process.on('worker', started);
  onTestFinished(() => void process.off('worker', started));
  const zk = client();
  await zk.ensure('/a');
  expect(started).not.toHaveBeenCalled();
  await Promise.all([zk.commit([ephemeral('/b')]), zk.commit([ephemeral('/c')])]);
  expect(started).toHaveBeenCalledOnce();
  const [thread] = started.mock.calls[0];
  await zk.close();
  await until(() => thread.threadId === -1);
});
