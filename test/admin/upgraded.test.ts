import { expect, test } from 'vitest';
import { decodeRecord, encodeRecord } from '../../lib/core/record.ts';
import { PermanentError, RetryAfter } from '../../lib/index.ts';
import { testLine } from '../harness/line.ts';
import { drained, HOUR, pathsOf, plain } from '../harness/queue.ts';

const NEWER_FIELDS = ['again', 'joinedAt', 'retries', 'returned'];
const refuse = () => Promise.reject(new PermanentError('No'));
const putOff = () => Promise.reject(new RetryAfter(HOUR));

/** Takes out of every entry, timer and summary the fields that the first release did not write, and opens the queue anew. */
async function asFirstRelease(line) {
  const { zookeeper } = line.stores;
  for (const path of await pathsOf(line, /\/(e-\d+|summary|\d{14}-\d{16}-\d+)$/)) {
    const record = decodeRecord<{ entry?: object }>((await zookeeper.get(path)).data, path);
    for (const field of NEWER_FIELDS) delete (record.entry ?? record)[field];
    await zookeeper.commit([{ op: 'set', path, data: encodeRecord(record) }]);
  }
  return (await testLine({ root: line.root })).queue('q');
}

test.each([
  ['redriven', (queue) => queue.drain(refuse).then(() => queue.redrive())],
  ['put aside for a retry', (queue) => queue.drain(putOff)],
])(
  'a message that the first release has %s is replayed once if it is finished, and never if purged',
  async (_, act) => {
    const { line, queue } = await plain({ ordering: 'none' });
    await queue.enqueue('finished');
    await act(queue);
    await queue.retry();
    await drained(queue);
    await queue.enqueue('purged');
    await act(queue);
    const upgraded = await asFirstRelease(line);

    expect(await upgraded.replay()).toBe(1);
    expect(await upgraded.purge()).toBe(2);
    expect(await upgraded.replay()).toBe(1);
    expect(await drained(upgraded)).toEqual(['finished']);
  },
);
