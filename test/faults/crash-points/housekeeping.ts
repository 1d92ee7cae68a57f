import { expect } from 'vitest';
import { batchOf, drained, HOUR, numbers, oneByOne } from '../../harness/queue.ts';
import { leaves } from './appends.ts';
import { unlessDone } from './moves.ts';
import { large, type Operation, type Outcome } from './trial.ts';

const FAN_IN = { parties: ['a', 'b'], queue: 'q' };

function firedOnce({ left }: Outcome) {
  const arrivals = ['a', 'b'].map((member) => ({ member, failed: false, result: member.toUpperCase() }));
  const message = { name: 'job', outcome: 'complete', parties: 2, arrivals, missing: [] };
  expect(left.map((text) => JSON.parse(text))).toEqual([message]);
}

export const HOUSEKEEPING: Operation[] = [
  {
    name: 'a fold',
    prepare: ({ queue }) => oneByOne(queue, ['a', large('b'), 'c']),
    afterMs: 2 * HOUR,
    run: ({ line }) => line.sweep(),
    check: leaves(['a', large('b'), 'c']),
  },
  {
    name: 'the deletion of a folded bucket and of one that is not',
    settings: { bucketEntries: 10, inlineBytes: 1000, dedupeWindowMs: 1 },
    async prepare({ line, queue }) {
      await oneByOne(queue, [large('a'), ...numbers(10)]);
      await line.sweep();
      await queue.update({ inlineBytes: 0 });
      await queue.enqueue(large('b'), { idempotencyKey: 'key' });
      await drained(queue);
      await queue.enqueue(large('kept'), { priority: 1 });
      await queue.update({ retainMs: 0 });
    },
    run: ({ line }) => line.sweep(),
    check: leaves([large('kept')]),
  },
  {
    name: 'the deletion of a queue',
    settings: { onExhausted: 'dead-letter' },
    async prepare({ queue }) {
      await queue.enqueueBatch([...batchOf([large('a'), 'b']), { body: 'c', delayMs: HOUR, idempotencyKey: 'key' }]);
      const [message] = await queue.lease();
      await queue.fail(message.lease, { permanent: true });
    },
    async run({ line, run }) {
      await unlessDone(run, line.deleteQueue('q'));
      if (run === 'again') await (await line.createQueue('q')).enqueue('new', { idempotencyKey: 'key' });
    },
    check: leaves(['new']),
  },
  {
    name: "a fan-in's last arrival",
    prepare: async ({ line }) => (await line.createFanIn('job', FAN_IN)).arrive('a', { result: 'A' }),
    run: ({ line }) => line.fanIn('job').arrive('b', { result: 'B' }),
    check: firedOnce,
  },
  {
    name: "a fan-in's last arrival by a message",
    async prepare({ line }) {
      await (await line.createFanIn('job', FAN_IN)).arrive('a', { result: 'A' });
      await (await line.createQueue('shards')).enqueue('B', { fanIn: { name: 'job', member: 'b' } });
    },
    async run({ line, run }) {
      await line.queue('shards').drain((message) => message.text());
      if (run === 'again') await line.deleteQueue('shards');
    },
    check: firedOnce,
  },
];
