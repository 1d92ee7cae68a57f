import { cpSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { startZooKeeper } from '../../infra/local/zookeeper.ts';
import { doctor } from '../../lib/admin/doctor/index.ts';
import { testFolder } from '../harness/cli.ts';
import { testLine } from '../harness/line.ts';

async function serverIn(directory) {
  const server = await startZooKeeper({ directory });
  onTestFinished(() => server.stop());
  return server;
}

test('a backup of both stores, taken and restored as the manual says, gives back its messages', {
  timeout: 240_000,
}, async () => {
  const [live, restored] = [testFolder(), testFolder()];
  const line = await testLine({ zookeeper: (await serverIn(live)).address });
  const queue = await line.createQueue('restored', { retainMs: 0 });
  for (const body of ['one', 'two', 'three']) await queue.enqueue(body);

  cpSync(join(live, 'version-2'), join(restored, 'version-2'), { recursive: true });
  const { s3: payloads } = line.stores;
  const copies = new Map();
  for await (const { objects } of payloads.list('restored/')) {
    for (const { key } of objects) copies.set(key, await payloads.get(key));
  }
  await queue.enqueue('after the backup');
  await queue.drain(() => {});
  await payloads.deletePrefix('restored/');

  const stores = { root: line.root, zookeeper: (await serverIn(restored)).address };
  const faults = async () => (await doctor(stores)).filter(({ status }) => status === 'fault');
  expect(await faults()).toMatchObject([{ detail: expect.stringMatching(/^3 objects are missing/) }]);
  for (const [key, bytes] of copies) await payloads.put(key, bytes);
  expect(await faults()).toEqual([]);
  const bodies = [];
  await (await testLine(stores)).queue('restored').drain(async (message) => bodies.push(await message.text()));
  expect(bodies).toEqual(['one', 'two', 'three']);
});
