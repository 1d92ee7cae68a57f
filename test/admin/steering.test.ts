import { expect, test } from 'vitest';
import { type Message, PermanentError } from '../../lib/index.ts';
import { aborted, drained, fill, gate, HOUR_MS, numbered, settled, testQueue, texts } from '../consumer/fixture.ts';
import { until } from '../harness/line.ts';

test('pause stops the next message but not the running one, and resume wakes the worker', async () => {
  const { queue, elsewhere } = await testQueue();
  await fill(queue, ['a', 'b']);
  const [started, finish] = [gate(), gate()];
  (await elsewhere()).consume(() => {
    started.open();
    return finish.opened;
  });
  await started.opened;
  await queue.pause();
  finish.open();
  await settled(queue, { inFlight: 0 });
  await fill(queue, ['c']);
  expect(await queue.lease()).toEqual([]);
  expect(await queue.stats()).toMatchObject({ paused: true, waiting: 2 });
  await queue.resume();
  await settled(queue);
  expect(await queue.history()).toMatchObject([{ kind: 'resume' }, { kind: 'pause' }]);
});

test('a running worker takes up an update at once', async () => {
  const { queue, elsewhere } = await testQueue({ retryDelayMs: HOUR_MS });
  await fill(queue, ['a']);
  (await elsewhere()).consume(async () => {
    await queue.update({ maxAttempts: 1, onExhausted: 'dead-letter' });
    throw new Error('No');
  });
  await settled(queue, { dead: 1 });
  await expect(queue.update({ ordering: 'none' })).rejects.toMatchObject({ code: 'INVALID_INPUT' });
});

test('purge removes what is waiting, blocked or delayed, and keeps dead letters', async () => {
  const { queue, tree } = await testQueue({ ordering: 'group', partitions: 2 });
  const [skipped] = await fill(queue, ['a1', 'b1', 'b2']);
  await queue.drain(() => Promise.reject(new PermanentError('No')));
  await queue.skip(skipped as string);
  await fill(queue, ['c1'], { priority: 1 });
  await fill(queue, ['d1'], { delayMs: HOUR_MS });
  expect(await queue.purge()).toBe(4);
  expect(await queue.stats()).toMatchObject({ waiting: 0, delayed: 0, blockedGroups: 0, dead: 1 });
  expect((await tree()).filter(({ path }) => path.includes('/failures/'))).toEqual([]);
  await fill(queue, ['b3']);
  expect(await drained(queue)).toEqual(['b3']);
});

test.each(['strict', 'group'] as const)(
  'what is purged behind a running message of a %s queue does not come back with later ones',
  async (ordering) => {
    const { queue } = await testQueue({ ordering });
    await fill(queue, ['a1', 'a2', 'a3']);
    const [running] = await queue.lease();
    expect(await queue.purge()).toBe(2);
    await fill(queue, ['a4']);
    expect(await queue.lease()).toEqual([]);
    expect(await texts(await queue.peek())).toEqual(['a1', 'a4']);
    await queue.fail(running?.lease as string, { retryAfterMs: 0 });
    expect(await drained(queue, 10)).toEqual(['a1', 'a4']);
  },
);

test('release takes a message from a hung worker at no cost, and aborts its handler', async () => {
  const { queue, elsewhere } = await testQueue({ maxAttempts: 2, retryDelayMs: 0 });
  const [id = '', behind = ''] = await fill(queue, ['a', 'b']);
  const runs: Message[] = [];
  const lost: string[] = [];
  (await elsewhere())
    .consume(async (message) => {
      if (runs.push(message) === 1) await aborted(message);
      if (runs.length === 2) throw new Error('Once');
    })
    .on('lost', (message) => lost.push(message.id));
  await until(() => runs.length);
  await expect(queue.release(behind)).rejects.toMatchObject({ code: 'NOT_FOUND' });
  await expect(queue.skip(id)).rejects.toMatchObject({ code: 'CONFLICT' });
  await queue.release(id);
  await settled(queue);
  expect(runs.map((run) => run.id)).toEqual([id, id, id, behind]);
  expect(lost).toEqual([id]);
});

test('retry and skip each free one blocked group, for a worker that is waiting', async () => {
  const { queue, elsewhere } = await testQueue({ ordering: 'group', partitions: 2 });
  const [a = '', b = '', c] = await fill(queue, ['a1', 'b1', 'c1', 'a2', 'b2', 'c2']);
  await queue.drain(() => Promise.reject(new PermanentError('No')));
  const blocked = await queue.blocked();
  expect(await queue.blocked({ after: blocked[0]?.cursor })).toHaveLength(2);
  const seen: string[] = [];
  (await elsewhere()).consume(async ({ text, attempt }) => seen.push(`${await text()}/${attempt}`));
  expect(await queue.retry(a)).toBe(1);
  await until(() => seen.length === 2);
  await queue.skip(b);
  await settled(queue, { waiting: 2, inFlight: 0 });
  expect(seen).toEqual(['a1/1', 'a2/1', 'b2/1']);
  expect(await queue.blocked()).toMatchObject([{ id: c }]);
  expect(await queue.deadLetters()).toMatchObject([{ id: b, error: 'No' }]);
  for (const call of ['retry', 'skip'] as const)
    await expect(queue[call](a)).rejects.toMatchObject({ code: 'NOT_FOUND' });
});

test('an operator far from ZooKeeper gets through while a worker near it writes without a pause', async () => {
  const { queue, distant } = await testQueue({ ordering: 'group', retryDelayMs: 0, maxAttempts: 1_000_000 });
  const [, blocked = ''] = await fill(queue, ['spin', 'a', ...numbered(100, 's')]);
  await queue.lease().then(async ([spin]) => {
    await queue.drain(() => Promise.reject(new PermanentError('No')));
    await queue.fail(spin?.lease as string);
  });
  queue.consume(({ group }) => group === 's' && Promise.reject(new Error('Again')));
  const far = await distant({ timeoutMs: 25_000 });
  far.zk.delay(10);
  await far.queue.skip(blocked);
  expect(await far.queue.purge()).toBeGreaterThanOrEqual(100);
  expect(await far.queue.redrive()).toBe(1);
  await settled(queue, { dead: 0 });
});
