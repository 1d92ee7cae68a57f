import { expect, onTestFinished, test, vi } from 'vitest';
import { startEmbeddedS3 } from '../../infra/local/s3.ts';
import { doctor } from '../../lib/admin/doctor/index.ts';
import { keep } from '../../lib/admin/recovery/examine.ts';
import { createClient } from '../../lib/s3/index.ts';
import { HOLD_MS } from '../../lib/storage/pairing.ts';
import { testFolder } from '../harness/cli.ts';
import { testLine, until } from '../harness/line.ts';
import { codeOf, drained, HOUR, large, numbers, objectKeys, oneByOne, override, plain } from '../harness/queue.ts';
import { ownZooKeeper, recovered } from './fixture.ts';

const pairingOf = async (stores) => (await doctor(stores)).find(({ name }) => name === 'Pairing');
const mismatchIn = async (queue) => (await queue.why()).causes.find(({ kind }) => kind === 'mismatch');
const start = async (message) => (await message.text()).slice(0, 8);
const WRONG_S3 = { code: 'UNAVAILABLE', message: expect.stringMatching(/lacks this deployment's marker/) };

/** The client of another S3 server, which has an empty bucket of the same name. */
async function anotherS3(line) {
  const { endpoint, env, stop } = await startEmbeddedS3({ directory: testFolder(), bucket: line.stores.s3.bucket });
  onTestFinished(() => stop());
  const credentials = { accessKeyId: env.AWS_ACCESS_KEY_ID, secretAccessKey: env.AWS_SECRET_ACCESS_KEY };
  return createClient({ endpoint, credentials });
}

test('nothing that is done on a copy of ZooKeeper destroys what the real one needs, and a command settles it', async () => {
  const real = await ownZooKeeper();
  const { line, queue } = await plain({ bucketEntries: 10 }, { zookeeper: real.address });
  const other = await line.createQueue('other');
  await oneByOne(queue, [...numbers(15), large('x')]);
  const { id } = await queue.enqueue('reminder', { delayMs: HOUR });
  await other.enqueue('kept');
  await line.sweep();
  const needed = await objectKeys(line);

  const copy = await ownZooKeeper(real.backUp());
  const drill = await testLine({ root: line.root, zookeeper: copy.address });
  await drill.queue('q').update({ retainMs: 0 });
  await drained(drill.queue('q'));
  await drill.queue('q').purge();
  await drill.deleteQueue('other');
  for (const _ of [1, 2, 3]) await drill.sweep();
  expect(await objectKeys(line)).toEqual(expect.arrayContaining(needed));

  await line.sweep();
  const stores = { root: line.root, zookeeper: real.address };
  expect(await pairingOf(stores)).toMatchObject({ status: 'fault', detail: expect.stringMatching(/such as a copy/) });
  expect(await mismatchIn(queue)).toMatchObject({ command: 'bucketline recover --keep' });
  expect(await codeOf(recovered(stores))).toBe('CONFLICT');
  // The copy has been noticed, so even the end of its wait lets it delete nothing.
  override(HOLD_MS, { least: 0, most: 0 });
  for (const _ of [1, 2]) await drill.sweep();
  expect(await mismatchIn(drill.queue('q'))).toMatchObject({ command: 'bucketline recover' });
  await copy.stop();

  await keep(line.stores);
  for (const _ of [1, 2]) await line.sweep();
  expect([await pairingOf(stores), await mismatchIn(queue)]).toMatchObject([{ status: 'ok' }, undefined]);
  await real.restore();
  const after = (await recovered(stores)).line;
  await after.queue('q').reschedule(id, { delayMs: 0 });
  await until(async () => (await after.sweep()) && (await after.queue('q').stats()).delayed === 0);
  expect(await drained(after.queue('q'), start)).toEqual([...numbers(15), 'xxxxxxxx', 'reminder']);
  expect(await drained(after.queue('other'))).toEqual(['kept']);
});

test.each([
  { backup: 'older than the last checkpoint', swept: true, found: 'behind' },
  { backup: 'newer than the last checkpoint', swept: false, found: 'restarted' },
])(
  'a ZooKeeper that is restored to a backup $backup hands out no wrong body, and is recovered',
  async ({ swept, found }) => {
    const server = await ownZooKeeper();
    const { line, queue } = await plain({}, { zookeeper: server.address });
    await queue.enqueue('delayed', { delayMs: HOUR });
    await line.sweep();
    const backup = server.backUp();
    await oneByOne(queue, ['old 1', 'old 2', 'old 3']);
    expect(await queue.peek()).toHaveLength(3);
    if (swept) await line.sweep();

    await server.restore(backup);
    await until(() => queue.stats().catch(() => false));
    await oneByOne(queue, ['new 1', 'new 2', 'new 3']);
    expect(await Promise.all((await queue.peek()).map((message) => message.text()))).toEqual([
      'new 1',
      'new 2',
      'new 3',
    ]);
    await line.sweep();
    const stores = { root: line.root, zookeeper: server.address };
    expect(await pairingOf(stores)).toMatchObject({
      status: swept ? 'fault' : 'warning',
      detail: expect.stringMatching(/bucketline recover/),
    });

    expect((await recovered(stores)).result.found).toBe(found);
    expect((await drained(queue)).sort()).toEqual(['new 1', 'new 2', 'new 3', 'old 1', 'old 2', 'old 3']);
    await line.sweep();
    expect([await queue.stats(), await pairingOf(stores)]).toMatchObject([{ delayed: 1 }, { status: 'ok' }]);
    expect(await codeOf(recovered(stores))).toBe('CONFLICT');
  },
);

test('with another S3 server that has a bucket of the same name, nothing is stored, failed or deleted', async () => {
  const { line, queue } = await plain({ bucketEntries: 10, onExhausted: 'dead-letter', maxAttempts: 1 });
  await oneByOne(queue, numbers(25));
  const stores = { root: line.root, s3: await anotherS3(line) };
  const wrong = await testLine(stores);

  await expect(wrong.sweep()).rejects.toMatchObject(WRONG_S3);
  await expect(wrong.queue('q').enqueue('x')).rejects.toMatchObject(WRONG_S3);
  await expect(wrong.createQueue('other')).rejects.toMatchObject(WRONG_S3);
  await expect(wrong.queue('q').drain(() => {})).rejects.toMatchObject(WRONG_S3);
  expect(await pairingOf(stores)).toMatchObject({ status: 'fault', detail: WRONG_S3.message });
  expect((await wrong.queue('q').why()).causes).toContainEqual(
    expect.objectContaining({ lastError: WRONG_S3.message }),
  );
  expect(await wrong.stores.s3.listAll('', { unchecked: true })).toEqual([]);
  await line.sweep();
  expect(await drained(queue)).toEqual(numbers(25));
});

test('a root that an earlier release wrote is not paired with an S3 server that lacks its objects', async () => {
  const { line, queue } = await plain();
  await queue.enqueue('old');
  await line.stores.s3.deletePrefix(`_bucketline/${encodeURIComponent(line.root)}/`);
  await line.stores.zookeeper.remove('/pairings');
  const stores = { root: line.root, s3: await anotherS3(line) };
  const wrong = await testLine(stores);
  for (const call of [() => wrong.sweep(), () => wrong.createQueue('other'), () => wrong.queue('q').enqueue('x')])
    await expect(call()).rejects.toMatchObject(WRONG_S3);
  expect(await pairingOf(stores)).toMatchObject({ status: 'fault', detail: WRONG_S3.message });
  expect(await wrong.stores.s3.listAll('', { unchecked: true })).toEqual([]);
  expect(await drained((await testLine({ root: line.root })).queue('q'))).toEqual(['old']);
});

test('a new root that another process pairs meanwhile is not taken for one that ZooKeeper has lost', async () => {
  const line = await testLine();
  const other = await testLine({ root: line.root });
  const { pairing } = line.stores;
  const deployments = pairing.deployments.bind(pairing);
  vi.spyOn(pairing, 'deployments').mockImplementationOnce(async (deadline) => {
    await other.createQueue('q');
    return deployments(deadline);
  });
  expect(await pairing.noted({})).toBeUndefined();
  expect(pairing.deployments).toHaveResolvedWith([expect.anything()]);
});
