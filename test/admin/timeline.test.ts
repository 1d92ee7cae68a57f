import fc from 'fast-check';
import { expect, onTestFinished, test } from 'vitest';
import { progressIn } from '../../lib/admin/timeline.ts';
import { PermanentError } from '../../lib/index.ts';
import { emptyLedger, newBacklog } from '../../lib/ledger/ledger.ts';
import { testLine } from '../harness/line.ts';
import { zookeeperProxy } from '../harness/zookeeper-proxy.ts';
import { inGroups } from './diagnosis-fixture.ts';

const total = (periods, key) => periods.reduce((sum, period) => sum + period[key], 0);

test('each bucket shows what is finished, held back and unread, with the drain between', async () => {
  const queue = await (await testLine()).createQueue('q', { ordering: 'group', bucketEntries: 10, inlineBytes: 4096 });
  expect(await queue.timeline()).toEqual({ periods: [], position: undefined });
  for (let index = 0; index < 20; index++) await queue.enqueue(index, { group: index % 10 === 3 ? 'bad' : 'good' });
  await queue.drain(({ group }) => (group === 'bad' ? Promise.reject(new PermanentError('No')) : undefined));
  for (let index = 0; index < 5; index++) await queue.enqueue(index, { group: 'good' });

  const { periods, position } = await queue.timeline();
  expect(['finished', 'lagging', 'unread'].map((key) => total(periods, key))).toEqual([18, 2, 5]);
  expect(periods).toHaveLength((await queue.stats()).buckets);
  expect(periods[0].name).toMatch(/^\d{4}-\d\d-\d\d\/\d\d\/000000$/);
  const place = periods.findIndex(({ name }) => name === position);
  expect([total(periods.slice(0, place), 'unread'), periods[place].unread > 0]).toEqual([0, true]);
});

test('a backlog of many days is shown by day, across partitions and priorities', async () => {
  const proxy = await zookeeperProxy();
  onTestFinished(() => proxy.close());
  const line = await testLine();
  const queue = await line.createQueue('q', { ordering: 'group', partitions: 2, inlineBytes: 4096 });
  for (let day = 1; day <= 14; day++) {
    proxy.shiftTime((day - 20) * 86_400_000);
    const earlier = await testLine({ root: line.root, zookeeper: proxy.address });
    await earlier.queue('q').enqueueBatch(inGroups(day).map((message) => ({ ...message, priority: day % 2 })));
    await earlier.close();
  }
  const { periods, position } = await queue.timeline();
  expect(periods.map(({ unread }) => unread)).toEqual(Array.from({ length: 14 }, (_, index) => index + 1));
  expect(position).toMatch(/^\d{4}-\d\d-\d\d$/);
});

test('however a log is cut into periods, they add up to its ledger', () => {
  const offset = fc.nat(200);
  const property = fc.property(fc.uniqueArray(offset, { minLength: 1 }), offset, offset, (own, ahead, cut) => {
    const [first, last] = [Math.min(...own), Math.max(...own)];
    const ledger = {
      ...emptyLedger(),
      frontiers: [last + 1],
      backlogs: [{ ...newBacklog('g', 0, first), last, count: own.length }],
    };
    const end = last + 1 + ahead;
    const middle = Math.min(cut, end);
    const periods = [progressIn(ledger, 0, 0, middle), progressIn(ledger, 0, middle, end)];
    expect(['lagging', 'unread'].map((key) => total(periods, key))).toEqual([own.length, ahead]);
    expect(periods.every(({ finished }) => finished >= 0)).toBe(true);
  });
  fc.assert(property, { seed: 7, numRuns: 300 });
});
