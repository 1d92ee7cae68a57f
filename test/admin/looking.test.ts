import { expect, test } from 'vitest';
import { PermanentError } from '../../lib/index.ts';
import { fill, HOUR_MS, numbered, settled, testQueue, texts } from '../consumer/fixture.ts';

/** A group that is blocked, one that waits for a retry, one that is running, and one that is finished. */
async function busyQueue() {
  const fixture = await testQueue({ ordering: 'group', retryDelayMs: HOUR_MS });
  const { queue } = fixture;
  await fill(queue, ['a1', 'b1', 'd1', 'c1', 'a2', 'd2', 'c2']);
  await fill(queue, ['e1'], { delayMs: HOUR_MS });
  let ended = 0;
  await new Promise<void>((resolve) => {
    const count = () => ++ended === 4 && resolve();
    const handler = ({ group }: { group?: string }) => {
      if (group === 'a') throw new PermanentError('No');
      if (group === 'b') throw new Error('Later');
      return group === 'c' && new Promise(() => {});
    };
    queue.consume(handler, { concurrency: 2 }).on('completed', count).on('failed', count);
  });
  await settled(queue, { inFlight: 1 });
  return fixture;
}

test('stats counts every kind of message', async () => {
  const { queue } = await busyQueue();
  const stats = await queue.stats();
  expect(stats).toMatchObject({ waiting: 4, inFlight: 1, delayed: 1, dead: 0, blockedGroups: 1, workers: 1 });
  expect(stats.oldestAgeMs).toBeGreaterThan(0);
  expect(await queue.workers()).toMatchObject([{ pid: process.pid }]);
});

test('stats costs as many requests for a large backlog as for a small one, and none to S3', async () => {
  const { line, queue, distant } = await testQueue({ bucketEntries: 10, inlineBytes: 4096 });
  const cost = async (entries: number, size: number) => {
    for (const _ of numbered(entries)) await fill(queue, numbered(size));
    await line.sweep();
    const far = await distant();
    const { waiting } = await far.queue.stats();
    return { waiting, requests: far.zk.counts.requests, s3: far.s3.requests.length };
  };
  const small = await cost(11, 1);
  expect(small).toMatchObject({ waiting: 11, s3: 0 });
  expect(await cost(60, 100)).toEqual({ ...small, waiting: 6011 });
});

test('peek shows what is unfinished with its state, by group and page by page', async () => {
  const { queue } = await busyQueue();
  const all = await queue.peek();
  expect(await texts(all)).toEqual(['a1', 'b1', 'c1', 'a2', 'c2']);
  expect(all.map(({ state, attempts }) => `${state} ${attempts}`)).toEqual([
    'blocked 1',
    'retrying 1',
    'in-flight 1',
    'waiting 0',
    'waiting 0',
  ]);
  expect(await texts(await queue.peek({ group: 'c' }))).toEqual(['c1', 'c2']);
  expect(await texts(await queue.peek({ after: all[1]?.cursor, limit: 2 }))).toEqual(['c1', 'a2']);
});

test('peek pages through priorities and partitions without a gap or a repeat', async () => {
  const { queue } = await testQueue({ ordering: 'group', partitions: 3 });
  await fill(queue, [...'abcdef']);
  await fill(queue, [...'ghi'], { priority: 3 });
  const seen = [];
  for (let page = await queue.peek({ limit: 2 }); page.length > 0; ) {
    seen.push(...(await texts(page)));
    page = await queue.peek({ limit: 2, after: page.at(-1)?.cursor });
  }
  expect([seen.slice(0, 3).sort(), seen.slice(3).sort()]).toEqual([[...'ghi'], [...'abcdef']]);
});

test.each(['peek', 'blocked', 'deadLetters'] as const)('%s refuses a mistyped cursor', async (listing) => {
  const { queue } = await testQueue();
  await expect(Promise.resolve(queue[listing]({ after: 'nonsense' }))).rejects.toMatchObject({ code: 'INVALID_INPUT' });
});

test('nextDueMs tells work that is ready from a retry, and from what needs an operator', async () => {
  const { queue } = await testQueue({ retryDelayMs: HOUR_MS, maxAttempts: 2 });
  const fail = () => queue.drain(() => Promise.reject(new Error('No')));
  expect(await queue.nextDueMs()).toBeUndefined();
  await fill(queue, ['a', 'b']);
  expect(await queue.nextDueMs()).toBe(0);
  await fail();
  expect(await queue.nextDueMs()).toBeGreaterThan(HOUR_MS / 2);
  await queue.retry();
  await fail();
  expect(await queue.nextDueMs()).toBeUndefined();
});
