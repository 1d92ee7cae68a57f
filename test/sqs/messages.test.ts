import { randomUUID } from 'node:crypto';
import { Consumer } from 'sqs-consumer';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Receivers } from '../../lib/consumer/receivers.ts';
import { sqsHandler } from '../../lib/lambda.ts';
import { Inbox } from '../../lib/sqs/inbox.ts';
import { keyName } from '../../lib/storage/messages/idempotency-keys.ts';
import { testLine } from '../harness/line.ts';
import { ALL_BYTES, received } from '../http/fixture.ts';
import { queueOn, refused, testSqs } from './fixture.ts';

const MIB = 1024 * 1024;
const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/;
const string = (StringValue) => ({ DataType: 'String', StringValue });
const rises = (numbers) => numbers.every((number, index) => index === 0 || BigInt(number) > BigInt(numbers[index - 1]));
const TYPED = {
  text: string('grüß'),
  amount: { DataType: 'Number.cents', StringValue: '-1.50e2' },
  bytes: { DataType: 'Binary.png', BinaryValue: new Uint8Array(ALL_BYTES) },
};

test('a message comes back as it was sent, with its typed attributes and their digests', async () => {
  const queue = await (await testSqs()).create('q.fifo');
  const MessageAttributes = { ...TYPED, long: string('x'.repeat(100_000)) };
  const MessageSystemAttributes = { AWSTraceHeader: string('Root=1-2-3') };
  const body = '\ufeffa\r\n"😀"';
  const given = { MessageGroupId: 'g', MessageDeduplicationId: 'd', MessageAttributes, MessageSystemAttributes };
  const sent = await queue.send(body, given);
  expect(sent.MessageId).toMatch(UUID);
  expect(await queue.receive({ VisibilityTimeout: 0 })).toEqual([
    {
      MessageId: sent.MessageId,
      ReceiptHandle: expect.any(String),
      Body: body,
      MD5OfBody: sent.MD5OfMessageBody,
      MessageAttributes,
      MD5OfMessageAttributes: sent.MD5OfMessageAttributes,
      Attributes: {
        SenderId: 'admin',
        SentTimestamp: expect.stringMatching(/^\d{13}$/),
        ApproximateFirstReceiveTimestamp: expect.stringMatching(/^\d{13}$/),
        ApproximateReceiveCount: '1',
        AWSTraceHeader: 'Root=1-2-3',
        MessageGroupId: 'g',
        MessageDeduplicationId: 'd',
        SequenceNumber: sent.SequenceNumber,
      },
    },
  ]);
  const asked = { MessageAttributeNames: ['te.*', 'bytes'], MessageSystemAttributeNames: ['ApproximateReceiveCount'] };
  const [again] = await queue.receive(asked);
  expect(Object.keys(again.MessageAttributes)).toEqual(['text', 'bytes']);
  expect(again.Attributes).toEqual({ ApproximateReceiveCount: '2' });
});

test('a receive takes as much as it can of one group, which stays locked until all of that is settled', async () => {
  const queue = await (await testSqs()).create('q.fifo');
  await queue.fill('a1', 'b1', 'a2', 'a3', 'a4');
  const [a1, a2, a3] = await queue.receive({ MaxNumberOfMessages: 3 });
  expect([a1.Body, a2.Body, a3.Body]).toEqual(['a1', 'a2', 'a3']);
  expect(await queue.bodies()).toEqual(['b1']);

  await queue.delete(a2);
  await queue.hide(a3, 0);
  expect(await queue.bodies()).toEqual([]);
  expect(await queue.counts()).toEqual([2, 2, 0]);
  await queue.hide(a1, 0);
  const again = await queue.receive();
  expect(again.map(({ Body, Attributes }) => Body + Attributes.ApproximateReceiveCount)).toEqual(['a12', 'a32', 'a41']);
  expect(again[0].Attributes.ApproximateFirstReceiveTimestamp).toBe(a1.Attributes.ApproximateFirstReceiveTimestamp);

  await refused(queue.delete(a1), 'InvalidParameterValue', 'The receipt handle has expired.');
  for (const message of [again[2], again[0], again[0], again[1]]) await queue.delete(message);
  await refused(queue.hide(again[0], 5), 'InvalidParameterValue', 'Message does not exist');
  expect(await queue.counts()).toEqual([0, 1, 0]);
});

test('the first messages of a receive come again once they are visible, and what is behind a hidden one waits', async () => {
  const queue = await (await testSqs()).create('q.fifo', { VisibilityTimeout: '600' });
  await queue.fill('a1', 'a2', 'a3', 'a4');
  const [a1, a2, a3] = await queue.receive({ MaxNumberOfMessages: 3 });
  await queue.hide(a3, 0);
  await queue.hide(a1, 1);
  const again = await queue.receive({ WaitTimeSeconds: 20, ReceiveRequestAttemptId: 'try' });
  expect(again).toMatchObject([{ Body: 'a1', Attributes: { ApproximateReceiveCount: '2' } }]);
  expect(await queue.receive({ ReceiveRequestAttemptId: 'try' })).toEqual(again);
  expect(await queue.counts()).toEqual([2, 2, 0]);
  await queue.delete(again[0]);
  expect(await queue.bodies({ ReceiveRequestAttemptId: 'try' })).toEqual([]);
  await queue.delete(a2);
  expect(await queue.bodies({ WaitTimeSeconds: 20 })).toEqual(['a3', 'a4']);
});

test("an operator's release ends the whole of a receive", async () => {
  const { create, line } = await testSqs();
  const queue = await create('q.fifo', { VisibilityTimeout: '600' });
  await queue.fill('a1', 'a2');
  const [a1] = await queue.receive();
  await line.queue('q.fifo').release(a1.MessageId);
  await queue.delete((await queue.receive({ MaxNumberOfMessages: 1 }))[0]);
  expect(await queue.bodies()).toEqual(['a2']);
});

test('a group that comes back lets the others go first', async () => {
  const queue = await (await testSqs()).create('q.fifo');
  await queue.fill('a1', 'a2', 'b1');
  expect(await queue.bodies({ MaxNumberOfMessages: 2, VisibilityTimeout: 0 })).toEqual(['a1', 'a2']);
  expect(await queue.bodies()).toEqual(['b1', 'a1', 'a2']);
});

test('a message that was deleted out of turn does not reach a worker either', async () => {
  const { create, line } = await testSqs();
  const queue = await create('q.fifo');
  await queue.fill('a1', 'a2', 'a3', 'a4');
  const [a1, a2, a3, a4] = await queue.receive();
  await Promise.all([queue.delete(a2), queue.delete(a4), queue.hide(a1, 0), queue.hide(a3, 0)]);
  expect((await received(line.queue('q.fifo'))).map(({ text }) => text)).toEqual(['a1', 'a3']);
  expect(await queue.counts()).toEqual([0, 0, 0]);
});

test('in a standard queue any handle deletes its message, and a handle is good for no other queue', async () => {
  const { create } = await testSqs();
  const [queue, other] = await Promise.all([create('q'), create('other')]);
  await queue.send('x');
  const [first] = await queue.receive({ VisibilityTimeout: 0 });
  await queue.hide(first, 30);
  expect(await queue.bodies()).toEqual(['x']);
  await refused(other.delete(first), 'ReceiptHandleIsInvalid');
  await refused(queue.delete({ ReceiptHandle: 'garbage' }), 'ReceiptHandleIsInvalid', '"garbage"');
  await queue.delete(first);
  expect(await queue.counts()).toEqual([0, 0, 0]);
});

test('a long poll ends for a new message, at the end of a delay, and at the end of a visibility timeout', async () => {
  const queue = await (await testSqs()).create('q');
  const polling = queue.bodies({ WaitTimeSeconds: 20, VisibilityTimeout: 1 });
  await queue.send('now');
  expect(await polling).toEqual(['now']);
  expect(await queue.bodies({ WaitTimeSeconds: 20 })).toEqual(['now']);
  const sentAt = Date.now();
  await queue.send('later', { DelaySeconds: 1 });
  expect(await queue.bodies({ WaitTimeSeconds: 20 })).toEqual(['later']);
  expect(Date.now() - sentAt).toBeGreaterThanOrEqual(990);
  expect(await queue.bodies({ WaitTimeSeconds: 1 })).toEqual([]);
});

test('a duplicate is dropped whatever its content, also once the first is deleted', async () => {
  const { create } = await testSqs();
  const queue = await create('q.fifo', { ContentBasedDeduplication: 'true' });
  const first = await queue.send('a1', { MessageDeduplicationId: 'same' });
  await queue.delete((await queue.receive())[0]);
  const { MessageId, SequenceNumber } = first;
  expect(await queue.send('b2', { MessageDeduplicationId: 'same' })).toMatchObject({ MessageId, SequenceNumber });
  for (const body of ['a3', 'a3', 'a4']) await queue.send(body, { MessageDeduplicationId: undefined });
  expect(await queue.bodies()).toEqual(['a3', 'a4']);

  const byGroup = await create('groups.fifo', { DeduplicationScope: 'messageGroup' });
  for (const body of ['a1', 'b1', 'a2']) await byGroup.send(body, { MessageDeduplicationId: 'same' });
  expect(await byGroup.bodies()).toEqual(['a1', 'b1']);
});

test('a duplicate is dropped after its sender has moved the keys to S3', async () => {
  const { create, line } = await testSqs();
  const queue = await create('q.fifo');
  const { MessageId } = await queue.send('a1', { MessageDeduplicationId: 'same' });
  const { keys, queue: metadata } = await line.queues.current('q.fifo');
  const reads = vi.spyOn(line.stores.zookeeper, 'get');
  await keys.fold(0);
  expect(reads.mock.calls.filter(([path]) => path.startsWith(`${metadata.paths.keys}/`))).toEqual([]);
  expect(await keys.parent({})).toMatchObject({ numChildren: 0 });
  expect(await queue.send('a2', { MessageDeduplicationId: 'same' })).toMatchObject({ MessageId });
  expect(await queue.bodies()).toEqual(['a1']);
});

test('a fold takes nothing from memory for a key that a restored ZooKeeper may have given to another', async () => {
  const { create, line } = await testSqs();
  const queue = await create('q.fifo');
  const other = queueOn((await testSqs({ line: await testLine({ root: line.root }) })).sqs, queue.QueueUrl);
  await queue.send('a1', { MessageDeduplicationId: 'same' });
  const { keys, queue: metadata } = await line.queues.current('q.fifo');
  const { zookeeper } = line.stores;
  await zookeeper.commit([{ op: 'delete', path: `${metadata.paths.keys}/${keyName('same')}` }], {});
  zookeeper.counters.sessionExpiries++;
  const { MessageId } = await other.send('a2', { MessageDeduplicationId: 'same' });
  await keys.fold(0);
  expect(await queue.send('a3', { MessageDeduplicationId: 'same' })).toMatchObject({ MessageId });
});

test('sequence numbers rise in the order of delivery, and are those that racing senders were given', async () => {
  const one = await testSqs();
  const queue = await one.create('q.fifo');
  const other = queueOn((await testSqs({ line: await testLine({ root: one.line.root }) })).sqs, queue.QueueUrl);
  const sent = new Map();
  const sender = async (via, name) => {
    for (let n = 0; n < 5; n++) sent.set(`a${name}${n}`, (await via.send(`a${name}${n}`)).SequenceNumber);
  };
  await Promise.all([sender(queue, 'w'), sender(other, 'x'), sender(queue, 'y'), sender(other, 'z')]);
  const got = [];
  // A receive may have fewer messages than are waiting, as in SQS.
  for (let via = queue, some = await via.receive(); some.length > 0; some = await via.receive()) {
    got.push(...some);
    await Promise.all(some.map(other.delete));
    via = via === queue ? other : queue;
  }
  const numbers = got.map(({ Attributes }) => Attributes.SequenceNumber);
  expect([numbers.length, rises(numbers)]).toEqual([20, true]);
  expect(numbers).toEqual(got.map(({ Body }) => sent.get(Body)));

  await queue.set({ DelaySeconds: '900' });
  for (const body of ['a1', 'a2']) numbers.push((await queue.send(body)).SequenceNumber);
  expect(rises(numbers)).toBe(true);
});

test('a receive that is repeated under its attempt id gets the same messages and handles', async () => {
  const queue = await (await testSqs()).create('q.fifo');
  await queue.fill('a1', 'a2', 'b1');
  const first = await queue.receive({ ReceiveRequestAttemptId: 'try' });
  expect(first).toHaveLength(3);
  expect(await queue.receive({ ReceiveRequestAttemptId: 'another' })).toEqual([]);
  expect(await queue.receive({ ReceiveRequestAttemptId: 'try' })).toEqual(first);
});

/** Receives from `q.fifo` as a process of its own would, always under one attempt id. */
async function tryToReceive(line, options) {
  const terms = { maxMessages: 1, visibilityMs: 300_000, waitMs: 0, owner: 'a'.repeat(24), ...options };
  return new Inbox(0).receive(line.queues, await line.queues.current('q.fifo'), terms);
}

test.for([
  ['a retry has been given them', true, []],
  ['there is no retry', false, ['a1']],
])('a receive whose caller has gone hands its messages back only if nobody has them: %s', async ([, retries, left]) => {
  const { create, line } = await testSqs();
  const queue = await create('q.fifo');
  await queue.send('a1');
  const caller = new AbortController();
  const reserve = async () => {
    if (retries) expect(await tryToReceive(line)).toMatchObject([{ body: 'a1' }]);
    caller.abort(new Error('gone'));
  };
  await expect(tryToReceive(line, { signal: caller.signal, reserve })).rejects.toThrow('gone');
  expect(await queue.bodies()).toEqual(left);
});

test('a retry gets no more than it asks for, though two earlier tries each got a message', async () => {
  const { create, line } = await testSqs();
  const queue = await create('q.fifo');
  const receivers = vi.spyOn(Receivers.prototype, 'receive');
  onTestFinished(() => receivers.mockRestore());
  const tries = [1, 2].map(() => tryToReceive(line, { waitMs: 20_000 }));
  await expect.poll(() => receivers.mock.calls.length).toBe(2);
  await queue.fill('a1', 'b1');
  expect((await Promise.all(tries)).flat()).toHaveLength(2);
  expect(await tryToReceive(line)).toMatchObject([{ body: 'a1' }]);
});

test('one bad entry does not fail its batch, and a bad batch is refused whole', async () => {
  const { sqs, create } = await testSqs();
  const { QueueUrl, receive, counts } = await create('q', { MaximumMessageSize: '1024' });
  const send = (...bodies) =>
    sqs.sendMessageBatch({ QueueUrl, Entries: bodies.map((MessageBody, id) => ({ Id: `m${id}`, MessageBody })) });
  const sent = await send('good', 'bad\0', 'also good', 'x'.repeat(1025));
  expect(sent.Successful.map(({ Id }) => Id)).toEqual(['m0', 'm2']);
  expect(sent.Failed).toMatchObject([
    { Id: 'm1', Code: 'InvalidMessageContents', SenderFault: true },
    { Id: 'm3', Message: expect.stringContaining('cannot be validated') },
  ]);

  const handles = [...(await receive()), { ReceiptHandle: 'bad' }];
  const Entries = handles.map(({ ReceiptHandle }, id) => ({ Id: `m${id}`, ReceiptHandle, VisibilityTimeout: 60 }));
  for (const call of ['changeMessageVisibilityBatch', 'deleteMessageBatch']) {
    const { Successful, Failed } = await sqs[call]({ QueueUrl, Entries });
    expect([Successful.length, Failed]).toMatchObject([2, [{ Id: 'm2', Code: 'ReceiptHandleIsInvalid' }]]);
  }

  const late = await sqs.changeMessageVisibilityBatch({ QueueUrl, Entries: Entries.slice(0, 1) });
  expect(late.Failed).toMatchObject([
    { Code: 'ReceiptHandleIsInvalid', Message: expect.stringMatching(/^Message does/) },
  ]);

  const LEGACY = 'AWS.SimpleQueueService.';
  await refused(send(), `${LEGACY}EmptyBatchRequest`);
  await refused(send(...'abcdefghijk'), `${LEGACY}TooManyEntriesInBatchRequest`, 'You have sent 11.');
  await refused(send('x'.repeat(MIB), 'y'), `${LEGACY}BatchRequestTooLong`, `You have sent ${MIB + 1} bytes.`);
  const twice = [Entries[0], Entries[0]];
  await refused(sqs.deleteMessageBatch({ QueueUrl, Entries: twice }), `${LEGACY}BatchEntryIdsNotDistinct`);
  await refused(sqs.deleteMessageBatch({ QueueUrl, Entries: [{ Id: 'a.b' }] }), `${LEGACY}InvalidBatchEntryId`);
  expect(await counts()).toEqual([0, 0, 0]);
});

test('what breaks a rule of SQS is refused by name, and nothing is stored', async () => {
  const { create } = await testSqs();
  const [standard, fifo] = await Promise.all([create('q'), create('q.fifo')]);
  const attribute = (name, value) => standard.send('x', { MessageAttributes: { [name]: value } });
  const eleven = Object.fromEntries([...'abcdefghijk'].map((name) => [name, string('x')]));
  await refused(standard.send(''), 'MissingParameter', 'MessageBody');
  await refused(standard.send('\ud800'), 'InvalidMessageContents');
  await refused(fifo.send('x', { MessageGroupId: undefined }), 'MissingParameter', 'MessageGroupId');
  for (const [call, words] of [
    [() => standard.send('x'.repeat(MIB - 7), { MessageAttributes: { a: string('b') } }), `shorter than ${MIB} bytes`],
    [() => standard.send('x', { DelaySeconds: 901 }), 'DelaySeconds must be >= 0'],
    [() => standard.send('x', { MessageDeduplicationId: 'd' }), 'not valid for this queue type'],
    [() => standard.send('x', { MessageAttributes: eleven }), 'exceeds the allowed maximum'],
    [() => attribute('AWS.own', string('x')), 'reserved'],
    [() => attribute('a b', string('x')), 'can only contain'],
    [() => attribute('a', string('')), 'non-empty value'],
    [() => attribute('a', { DataType: 'Number', StringValue: 'ten' }), 'to a number'],
    [() => attribute('a', { DataType: 'Number', StringValue: `1.${'0'.repeat(37)}1` }), '38 precision digits'],
    [() => attribute('a', { DataType: 'Date', StringValue: 'x' }), 'type prefixes'],
    [() => fifo.send('x', { DelaySeconds: 1 }), 'not valid for this queue type'],
    [() => fifo.send('x', { MessageDeduplicationId: undefined }), 'ContentBasedDeduplication'],
    [() => fifo.send('x', { MessageGroupId: 'a b' }), 'alphanumeric and punctuation'],
    [() => standard.receive({ MaxNumberOfMessages: 11 }), 'between 1 and 10'],
    [() => standard.receive({ WaitTimeSeconds: 21 }), '>= 0 and <= 20'],
    [() => standard.receive({ VisibilityTimeout: 43_201 }), 'between 0 and 43200'],
  ])
    await refused(call(), 'InvalidParameterValue', words);
  expect([await standard.counts(), await fifo.counts()].flat()).toEqual([0, 0, 0, 0, 0, 0]);
});

test('large messages that do not fit one answer come in the next, with no receive counted', async () => {
  const queue = await (await testSqs()).create('q');
  await queue.fill('a'.repeat(MIB), '"'.repeat(MIB));
  const got = [await queue.receive(), await queue.receive()];
  expect(
    got.map((all) => all.map(({ Body, Attributes }) => [Body.length, Attributes.ApproximateReceiveCount])),
  ).toEqual([[[MIB, '1']], [[MIB, '1']]]);
});

test('a message sent one way is received any other, and one that SQS cannot carry is kept as a dead letter', async () => {
  const { line, sqs, url } = await testSqs();
  const native = await line.createQueue('native.fifo', {
    ordering: 'group',
    partitions: 4,
    onExhausted: 'dead-letter',
  });
  const queue = queueOn(sqs, `${url}/sqs/000000000000/native.fifo`);
  await native.enqueue({ n: 1 }, { group: 'a', attributes: { color: 'red' } });
  await native.enqueue(ALL_BYTES, { group: 'a' });
  await native.enqueue('after', { group: 'a' });
  const first = await queue.receive();
  expect(first).toMatchObject([{ Body: '{"n":1}', MessageAttributes: { color: string('red') } }]);
  await queue.delete(first[0]);
  const [after] = await queue.receive({ WaitTimeSeconds: 20 });
  expect([after.Body, after.Attributes.ApproximateReceiveCount]).toEqual(['after', '1']);
  expect(await native.deadLetters()).toMatchObject([{ error: expect.stringContaining('not UTF-8') }]);
  await queue.delete(after);

  await queue.send('b1', { MessageAttributes: { color: string('blue') } });
  expect(await received(native)).toMatchObject([{ text: 'b1', group: 'b', attributes: { color: 'blue' } }]);
});

test("receives keep to the queue's limits", async () => {
  const { line, create } = await testSqs();
  const queue = await create('q');
  await line.queue('q').update({ maxConcurrency: 2, rateLimit: { count: 3, perMs: 600_000 } });
  await queue.fill(...'abcde');
  const first = await queue.receive();
  expect([first.length, await queue.bodies()]).toEqual([2, []]);
  await Promise.all(first.map(queue.delete));
  expect([await queue.bodies({ WaitTimeSeconds: 20 }), await queue.bodies()]).toEqual([['c'], []]);
});

test('a message is found and cancelled by the id that its sender was given', async () => {
  const { line, create, call } = await testSqs();
  const queue = await create('q');
  const [now, later] = [await queue.send('now'), await queue.send('later', { DelaySeconds: 900 })];
  await queue.receive();
  expect((await call(`GET /queues/q/messages/${now.MessageId}`)).body).toMatchObject({ state: 'in-flight' });
  await line.queue('q').cancel(later.MessageId);
  expect(await line.queue('q').get(later.MessageId.toUpperCase())).toMatchObject({ state: 'cancelled', size: 5 });
  expect(await line.queue('q').get(randomUUID())).toBeUndefined();
});

test('a receive runs the schedules of its queue', async () => {
  const { line, create } = await testSqs();
  const queue = await create('q');
  await line.queue('q').schedule('tick', { cron: '* * * * * *', body: 'tock' });
  expect(await queue.bodies({ WaitTimeSeconds: 20, MaxNumberOfMessages: 1 })).toEqual(['tock']);
});

test('deleting a message tells its fan-in', async () => {
  const { line, create } = await testSqs();
  const [queue, done] = await Promise.all([create('q'), create('done')]);
  await line.createFanIn('all', { parties: 1, queue: 'done' });
  await line.queue('q').enqueue('x', { fanIn: { name: 'all', member: 'only' } });
  await queue.delete((await queue.receive())[0]);
  expect(await done.bodies({ WaitTimeSeconds: 20 })).toEqual([expect.stringContaining('"all"')]);
});

test('sqsHandler gives what was sent, and runs as many batches at once as it is told', async () => {
  const { line, create } = await testSqs();
  const queue = await create('q.fifo');
  const sent = await queue.send('a1', { MessageDeduplicationId: 'once', MessageAttributes: TYPED });
  await queue.send('b1');
  const records = [];
  const handler = async ({ Records }) => {
    records.push(...Records);
    await vi.waitUntil(() => records.length === 2, 30_000);
    return { batchItemFailures: Records[0].body === 'a1' ? [{ itemIdentifier: sent.MessageId }] : [] };
  };
  await line.queue('q.fifo').update({ retryDelayMs: 600_000 });
  const drained = await sqsHandler(line.queue('q.fifo'), handler, { concurrency: 2, maxMessages: 1 })();
  expect(drained).toMatchObject({ completed: 1, failed: 1 });
  expect(records.find(({ body }) => body === 'a1')).toMatchObject({
    messageId: sent.MessageId,
    md5OfMessageAttributes: sent.MD5OfMessageAttributes,
    attributes: { MessageDeduplicationId: 'once', SequenceNumber: sent.SequenceNumber },
    messageAttributes: {
      amount: { dataType: 'Number.cents', stringValue: '-1.50e2' },
      bytes: { dataType: 'Binary.png', binaryValue: ALL_BYTES.toString('base64') },
    },
  });
});

test('sqs-consumer works through a FIFO queue in order, with a failure on the way', async () => {
  const { sqs, create } = await testSqs();
  const queue = await create('q.fifo');
  const bodies = [...'abc'].flatMap((group) => [0, 1, 2, 3, 4, 5, 6].map((n) => group + n));
  await queue.fill(...bodies);
  const done = [];
  let failed = false;
  const handleMessageBatch = async (messages) => {
    if (!failed) {
      failed = true;
      throw new Error('Once.');
    }
    done.push(...messages.map(({ Body }) => Body));
    return messages;
  };
  const options = { queueUrl: queue.QueueUrl, sqs, batchSize: 4, terminateVisibilityTimeout: true, handleMessageBatch };
  const consumers = [0, 1].map(() => Consumer.create({ ...options, suppressFifoWarning: true }));
  for (const consumer of consumers) consumer.on('error', () => {}).start();
  onTestFinished(() => consumers.forEach((consumer) => void consumer.stop({ abort: true })));
  await expect.poll(queue.counts, { timeout: 30_000 }).toEqual([0, 0, 0]);
  expect(done.toSorted((a, b) => a[0].localeCompare(b[0]))).toEqual(bodies);
});
