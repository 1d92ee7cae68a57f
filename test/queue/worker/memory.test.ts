import { expect, test } from 'vitest';
import { contextOf } from '../../../lib/line.ts';
import { QueueName } from '../../../lib/queue/queue-name.ts';
import { until } from '../../harness/line.ts';
import { fill, gate, testQueue } from './fixture.ts';

test('a worker frees the segments that are finished, and fetches none twice', async () => {
  const { line, queue, payloads } = await testQueue();
  for (const bodies of [['a0', 'a1'], ['a2', 'a3'], ['a4']]) await fill(queue, bodies);
  const { reader } = (await new QueueName(contextOf(line), 'jobs').current()).partitions[0].log(0);
  const inMemory = () => [0, 2, 4].filter((offset) => reader.cached([offset]));
  const [reached, held] = [gate(), gate()];

  queue.consume(async (message) => {
    if ((await message.text()) !== 'a3') return;
    reached.open();
    await held.opened;
  });
  await reached.opened;
  await until(() => inMemory().includes(4));
  const midway = inMemory();
  held.open();
  expect(midway).toEqual([2, 4]);
  await until(() => inMemory().length === 0);
  expect(payloads.counters.get).toBe(3);
});
