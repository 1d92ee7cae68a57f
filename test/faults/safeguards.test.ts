import { expect, test } from 'vitest';
import { drained, fill, gate, settled, testQueue } from '../consumer/fixture.ts';
import { until } from '../harness/line.ts';
import type { ZooKeeperProxy } from '../harness/zookeeper-proxy.ts';

// Races that a fault run meets only by chance, each brought about on purpose.

/** Holds the next transaction that writes to such a path until `meanwhile` has been done. */
function beforeWrite(proxy: ZooKeeperProxy, ending: string, meanwhile: () => Promise<unknown>) {
  const remove = proxy.onRequest(async ({ ops }) => {
    if (!ops.some(({ op, path }) => op !== 'check' && path.endsWith(ending))) return;
    remove();
    await meanwhile();
  });
}

test('a claim that was decided on an old ledger is refused', async () => {
  const { queue, distant } = await testQueue();
  await fill(queue, ['a']);
  const slow = await distant();
  let first = [];
  beforeWrite(slow.zk, '/ledger', async () => {
    first = await queue.lease();
  });

  const second = await slow.queue.lease();
  expect([first.length, second.length]).toEqual([1, 0]);
});

test('an append that reaches its bucket after the seal goes to the next one', async () => {
  const { queue, stored, distant } = await testQueue();
  await fill(queue, ['a']);
  const log = stored.partitions[0].log(0);
  const slow = await distant();
  beforeWrite(slow.zk, '/e-', async () => {
    await log.seal((await log.tail({})).bucket, {});
    await fill(queue, ['b']);
  });

  await slow.queue.enqueue('c');
  expect(await drained(queue)).toEqual(['a', 'b', 'c']);
});

test('a worker that is wrongly told that an owner has gone cannot take its lease', async () => {
  const { queue, stored, distant } = await testQueue();
  const running = gate();
  const attempts = [];
  const handler = async ({ attempt }) => {
    attempts.push(attempt);
    await running.opened;
  };
  await fill(queue, ['a']);
  queue.consume(handler);
  await until(() => attempts.length === 1);

  // The owner is missing from its first list of workers, as from that of a server that lags.
  const [{ id }] = await queue.workers();
  const hideOwner = (frame) => void frame.write('0'.repeat(id.length), frame.indexOf(id));
  const rival = await distant();
  let lists = 0;
  rival.zk.onRequest(({ type, path }) => {
    if (type !== 'children' || !path?.endsWith(stored.paths.workers)) return 'pass';
    return ++lists === 1 ? { reply: hideOwner } : 'pass';
  });
  rival.queue.consume(handler);
  await until(() => lists > 1 || attempts.length > 1);

  running.open();
  await settled(queue);
  expect(attempts).toEqual([1]);
});
