import { expect, onTestFinished, test } from 'vitest';
import { doctor } from '../../lib/admin/doctor/index.ts';
import { testCli } from '../harness/cli.ts';
import { testLine, testRoot, until } from '../harness/line.ts';
import { HOUR, large, objectKeys, plain } from '../harness/queue.ts';
import { zookeeperProxy } from '../harness/zookeeper-proxy.ts';
import { brokenWorker, testS3, untilStats } from './diagnosis-fixture.ts';

const having = (checks, status) => checks.filter((check) => check.status === status).map(({ name }) => name);
const detailOf = (checks, name) => checks.find((check) => check.name === name).detail;

async function keysOf(line, prefix) {
  const keys = [];
  for await (const { objects } of line.stores.s3.list(prefix)) keys.push(...objects.map(({ key }) => key));
  return keys;
}

async function treeOf(zookeeper, path = '') {
  const [{ version }, children] = await Promise.all([zookeeper.stat(path || '/'), zookeeper.children(path || '/')]);
  const below = await Promise.all(children.map((child) => treeOf(zookeeper, `${path}/${child}`)));
  return [`${path} ${version}`, ...below.flat()];
}

/** A dead letter, a folded bucket, an open one, a large body and a timer: 15 messages. */
async function stocked() {
  const line = await testLine();
  const name = `q${line.root.slice(-12)}`;
  const queue = await line.createQueue(name, { bucketEntries: 10, onExhausted: 'dead-letter' });
  await queue.enqueue('dead');
  const { worker } = brokenWorker(queue);
  await untilStats(queue, { dead: 1 });
  await worker.stop();
  for (let index = 0; index < 12; index++) await queue.enqueue(index);
  await queue.enqueue(Buffer.alloc(600_000));
  await queue.enqueue('later', { delayMs: 3_600_000 });
  await line.sweep();
  return { line, name, root: line.root };
}

test('sound stores pass, by listing and with nothing changed', async () => {
  const { line, name, root } = await stocked();
  const s3 = await testS3();
  const stores = async () => [await treeOf(line.stores.zookeeper), await keysOf(line, `${name}/`)];
  const before = await stores();
  const checks = await doctor({ root, s3: s3.client() });
  expect([...having(checks, 'fault'), ...having(checks, 'skipped')]).toEqual([]);
  expect(detailOf(checks, 'Payloads')).toBe('15 messages checked. Nothing is missing in 1 queue.');
  expect(await stores()).toEqual(before);
  expect(await keysOf(line, '_doctor/')).toEqual([]);
  expect(s3.requests.filter(({ key }) => key.startsWith(name) && !key.includes('/index-'))).toEqual([]);
});

test('an empty root is left unmade', async () => {
  const line = await testLine();
  expect(having(await doctor({ root: line.root }), 'fault')).toEqual([]);
  expect(await line.stores.zookeeper.stat('/', { fresh: true })).toBeUndefined();
});

test('each object that a message needs is missed, and the command then exits 1', async () => {
  const { line, name, root } = await stocked();
  const { s3: payloads } = line.stores;
  const keys = await keysOf(line, `${name}/`);
  const index = keys.find((key) => key.includes('/index-'));
  const [cut, ...lost] = keys.filter((key) => key !== index).sort((a, b) => b.length - a.length || (a < b ? 1 : -1));
  await payloads.put(cut, Buffer.from('short'));
  await payloads.delete(lost);
  // The segment that the dead letter came from is needed no more.
  expect((await doctor({ root })).at(-1)).toMatchObject({
    name: `Queue ${name}`,
    detail: expect.stringMatching(/^16 objects are missing/),
  });

  await payloads.delete([cut, index]);
  await (await line.createQueue('sound')).enqueue('x');
  const { status, stdout } = await testCli(line).run(['doctor']);
  expect(status).toBe(1);
  expect(stdout).toMatch(
    new RegExp(`Nothing is missing in 1 queue.\nQueue ${name} +FAULT +The index ${index} is missing`),
  );
});

test('a large body is missed also when its timer has given up another message', async () => {
  const { line, queue } = await plain();
  await queue.enqueueBatch([
    { body: 'soon', delayMs: 1 },
    { body: large('x'), delayMs: HOUR },
  ]);
  await until(async () => (await line.sweep()) && (await queue.stats()).delayed === 1);
  const { s3: payloads } = line.stores;
  for (const key of await objectKeys(line)) {
    if ((await payloads.head(key)).size === large('x').length) await payloads.delete([key]);
  }
  expect(detailOf(await doctor({ root: line.root }), 'Queue q')).toMatch(/^1 object is missing/);
});

test('a message that is finished and swept during the check is not missed', async () => {
  const line = await testLine();
  const queue = await line.createQueue('q', { retainMs: 0 });
  await queue.enqueue('x');
  const s3 = await testS3();
  let deleted = 0;
  s3.onRequest(async ({ query }) => {
    if (!query.prefix?.startsWith('q/')) return;
    await queue.drain(() => {});
    deleted += await line.stores.s3.deletePrefix(query.prefix);
  });
  expect(having(await doctor({ root: line.root, s3: s3.client() }), 'fault')).toEqual([]);
  expect(deleted).toBe(1);
});

test('an outage of ZooKeeper does not hide a right that S3 denies', async () => {
  const [proxy, s3] = await Promise.all([zookeeperProxy(), testS3()]);
  onTestFinished(() => proxy.close());
  proxy.down();
  s3.fail(403, { match: 'PutObject' });
  const checks = await doctor({ root: testRoot(), zookeeper: proxy.address, s3: s3.client(), timeoutMs: 2500 });
  expect(having(checks, 'fault')).toEqual(['ZooKeeper reach', 'S3 put']);
  expect(having(checks, 'ok')).toEqual(['S3 list', 'S3 get', 'S3 delete', 'S3 lifecycle']);
});

test('nothing is put where it could not be deleted', async () => {
  const s3 = await testS3();
  s3.fail(403, { match: 'DeleteObjects' });
  const checks = await doctor({ root: testRoot(), s3: s3.client() });
  expect([having(checks, 'fault'), having(checks, 'skipped')]).toEqual([['S3 delete'], ['S3 put']]);
});

test('a wrong password, a newer format and a shortened session are each named', async () => {
  const [closed, newer] = await Promise.all([testLine({ zookeeperAuth: 'app:right-one' }), testLine()]);
  await Promise.all([closed.createQueue('q'), newer.createQueue('q')]);
  await newer.stores.zookeeper.commit([{ op: 'set', path: '/', data: Buffer.from([3, 0, 0, 0, 0, 0]) }]);
  const [wrong, format, session] = await Promise.all([
    doctor({ root: closed.root, zookeeperAuth: 'app:wrong-one' }),
    doctor({ root: newer.root }),
    doctor({ root: closed.root, zookeeperAuth: 'app:right-one', sessionTimeoutMs: 600_000 }),
  ]);
  expect([wrong, format, session].map((checks) => having(checks, 'fault'))).toEqual([
    ['ZooKeeper password'],
    ['Format'],
    [],
  ]);
  expect(detailOf(session, 'ZooKeeper session')).toMatch(/grants 60000 ms, not the 600000 ms.*maxSessionTimeout/);
  expect(JSON.stringify([wrong, session])).not.toContain('-one');
});

test('a slow ZooKeeper gets a warning', async () => {
  const proxy = await zookeeperProxy();
  onTestFinished(() => proxy.close());
  proxy.delay(55);
  expect(having(await doctor({ root: testRoot(), zookeeper: proxy.address }), 'warning')).toContain(
    'ZooKeeper latency',
  );
});

test.each([
  ['', 'fault'],
  ['ord', 'fault'],
  ['logs/', 'warning'],
])('a rule that expires the prefix "%s" is a %s', async (prefix, status) => {
  const [line, s3] = await Promise.all([testLine(), testS3()]);
  await line.createQueue('orders');
  const rule = `<ID>tidy</ID><Status>Enabled</Status><Filter><Prefix>${prefix}</Prefix></Filter>`;
  const body = `<LifecycleConfiguration><Rule>${rule}<Expiration><Days>7</Days></Expiration></Rule></LifecycleConfiguration>`;
  s3.onRequest(({ query }) => ('lifecycle' in query ? { status: 200, body } : undefined));
  const checks = await doctor({ root: line.root, s3: s3.client() });
  expect(checks).toContainEqual({ name: 'S3 lifecycle', status, detail: expect.stringContaining('"tidy"') });
});
