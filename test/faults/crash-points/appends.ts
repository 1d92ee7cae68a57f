import { Readable } from 'node:stream';
import { expect } from 'vitest';
import { HOUR, MINUTE, numbers, oneByOne } from '../../harness/queue.ts';
import { large, type Operation, type Outcome } from './trial.ts';

export const leaves =
  (left: string[], dead: string[] = []) =>
  (outcome: Outcome) =>
    expect({ left: outcome.left, dead: outcome.dead }).toEqual({ left, dead });

/** Without a key each run makes a message of its own, and what the first was told about its own must be true. */
const asTold =
  (before: string[], body = (run: string) => run) =>
  ({ left, dead, error }: Outcome) => {
    const stored = error?.code === 'OUTCOME_UNKNOWN' ? left.includes(body('first')) : !error;
    expect([left, dead]).toEqual([[...before, ...(stored ? [body('first')] : []), body('again')], []]);
  };

const keyed = (body: string, options = {}) => ({ body, idempotencyKey: body, ...options });

async function upload(queue, body: string) {
  const { upload, url, headers } = await queue.createUpload({ size: body.length });
  expect((await fetch(url, { method: 'PUT', headers, body })).status).toBe(200);
  return upload;
}

export const APPENDS: Operation[] = [
  {
    name: 'the first append to a log',
    run: ({ queue, run }) => queue.enqueue(run),
    check: asTold([]),
  },
  {
    name: 'an append to an empty bucket that nobody repeats',
    run: async ({ queue, run }) => run === 'first' && queue.enqueue(large('only')),
    check: ({ left, error }) => expect(error ? [[], [large('only')]] : [[large('only')]]).toContainEqual(left),
  },
  {
    name: 'an append with keys, some of them known',
    prepare: ({ queue }) => queue.enqueueBatch([keyed('b'), keyed(large('d'))]),
    async run({ queue, prepared }) {
      const results = await queue.enqueueBatch(['a', 'b', large('c'), large('d'), 'a', 'e'].map((body) => keyed(body)));
      expect([results[1], results[3]]).toEqual(prepared.map(({ id }) => ({ id, duplicate: true })));
    },
    check: leaves(['b', large('d'), 'a', large('c'), 'e']),
  },
  {
    name: 'an append of a large body',
    prepare: ({ queue }) => queue.enqueue('before'),
    run: ({ queue, run }) => queue.enqueue(large(run)),
    check: asTold(['before'], large),
  },
  {
    name: 'an append of a stream',
    prepare: ({ queue }) => queue.enqueue('before'),
    run: ({ queue, run }) => queue.enqueue(Readable.from([Buffer.from(large(run))])),
    check: asTold(['before'], large),
  },
  {
    name: 'an upload and its append',
    prepare: ({ queue }) => queue.enqueue('before'),
    run: async ({ queue }) => queue.enqueueUpload(await upload(queue, 'uploaded'), { idempotencyKey: 'key' }),
    check: leaves(['before', 'uploaded']),
  },
  {
    name: 'an append of the same upload',
    prepare: ({ queue }) => upload(queue, 'uploaded'),
    run: ({ queue, prepared }) => queue.enqueueUpload(prepared, { idempotencyKey: 'key' }),
    check: leaves(['uploaded']),
  },
  {
    name: 'an append of delayed messages',
    run: ({ queue }) => queue.enqueueBatch([keyed(large('b'), { delayMs: 2 * HOUR }), keyed('a', { delayMs: HOUR })]),
    check: leaves(['a', large('b')]),
  },
  {
    name: 'the seal of a full bucket',
    settings: { bucketEntries: 10, inlineBytes: 1000 },
    async prepare({ queue }) {
      await oneByOne(queue, numbers(9));
      await queue.update({ inlineBytes: 0 });
    },
    run: ({ queue }) => queue.enqueue('9', { idempotencyKey: '9' }).then(() => queue.enqueueBatch([keyed('10')])),
    check: leaves(numbers(11)),
  },
  {
    name: 'the seal of a bucket whose day is over',
    prepare: ({ queue }) => queue.enqueue('before'),
    afterMs: 24 * HOUR + MINUTE,
    run: ({ queue, run }) => queue.enqueue(run),
    check: asTold(['before']),
  },
];
