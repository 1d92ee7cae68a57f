import { expect, test } from 'vitest';
import { codeOf, drained, isAppend, MINUTE, numbers, oneByOne, proxiedQueue, znodes } from '../harness/queue.ts';

const markersOf = async (line) => (await znodes(line, '/receipts')).filter(({ path }) => path.split('/').length === 4);

test('a writer needs one commit marker however much it writes, and old ones go without a sweeper', async () => {
  const { line, queue, travelTo } = await proxiedQueue({ inlineBytes: 1024 });
  const slot = Math.ceil(Date.now() / (5 * MINUTE)) * 5 * MINUTE;
  for (const start of [slot, slot + 20 * MINUTE]) {
    await travelTo(start + MINUTE);
    await oneByOne(queue, numbers(5));
    expect(await markersOf(line)).toHaveLength(1);
  }
  await travelTo(slot + 40 * MINUTE);
  await line.sweep();
  expect(await markersOf(line)).toEqual([]);
});

test('a write whose commit marker has expired before it could be read has an unknown outcome, and is not repeated', async () => {
  const { zk, queue, direct, other } = await proxiedQueue();
  const lost = zk.loseReply(isAppend, { thenDown: true });
  const code = codeOf(queue.enqueue('once'));
  await lost;
  await other.stores.zookeeper.remove('/receipts');
  zk.up();
  expect(await code).toBe('OUTCOME_UNKNOWN');
  await queue.enqueue('next');
  expect(await drained(direct)).toEqual(['once', 'next']);
});

test('a write that was given up cannot land after a later one', async () => {
  const { zk, line, other } = await proxiedQueue();
  const { markers } = line.stores;
  const givingUp = new AbortController();
  const lost = zk.loseRequest(({ ops }) => ops.some(({ path }) => path.endsWith('/late')), { thenDown: true });
  const code = codeOf(markers.commit([{ op: 'create', path: '/late' }], { signal: givingUp.signal }));
  const ops = (await lost).ops.map((op) => ({ ...op, path: op.path.slice(line.root.length) }));
  givingUp.abort();
  expect(await code).toBe('OUTCOME_UNKNOWN');
  zk.up();
  await markers.commit([{ op: 'create', path: '/next' }]);
  expect(await other.stores.zookeeper.commit(ops)).toMatchObject({ outcome: 'refused', reason: 'bad-version' });
});

test('a burst of writes spreads its commit markers, and full shards are OVERLOADED', async () => {
  const { line, travelTo } = await proxiedQueue();
  await travelTo(Math.ceil(Date.now() / (5 * MINUTE)) * 5 * MINUTE + MINUTE);
  const { markers, zookeeper } = line.stores;
  await Promise.all(numbers(250).map(() => markers.commit([])));
  const shards = await zookeeper.children('/receipts');
  expect(shards).toHaveLength(3);

  // The 251st commit marker would go to the shard that has 50.
  const { path } = (await znodes(line, '/receipts')).find(({ numChildren }) => numChildren === 50);
  await zookeeper.commit(numbers(3950).map((name) => ({ op: 'create', path: `${path}/${name}` })));
  const codes = await Promise.all(numbers(251).map(() => codeOf(markers.commit([]))));
  expect(codes.filter((code) => code !== 'no error')).toEqual(['OVERLOADED']);
});
