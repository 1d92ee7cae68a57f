import { setTimeout as sleep } from 'node:timers/promises';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Receivers } from '../../lib/consumer/receivers.ts';
import { PARKING } from '../../lib/ledger/parking.ts';
import { Inbox } from '../../lib/sqs/inbox.ts';
import { SqsService } from '../../lib/sqs/service.ts';
import { until } from '../harness/line.ts';
import { DAY, HOUR, numbers, override } from '../harness/queue.ts';
import { queueOn, redriveTo, refused, testSqs } from './fixture.ts';

const LEGACY = 'AWS.SimpleQueueService.';
const SOON = { timeout: 30_000 };

test("a queue has SQS's defaults, and creating it again is harmless unless an attribute differs", async () => {
  const { sqs, create, line, url } = await testSqs();
  const queue = await create('orders.fifo', { VisibilityTimeout: '5' });
  expect(queue.QueueUrl).toBe(`${url}/sqs/000000000000/orders.fifo`);
  expect((await line.queue('orders.fifo').info()).settings.ordering).toBe('group');
  await queue.set({ ContentBasedDeduplication: 'True', Policy: '' });
  expect(await queue.attributes()).toEqual({
    QueueArn: queue.arn,
    ApproximateNumberOfMessages: '0',
    ApproximateNumberOfMessagesNotVisible: '0',
    ApproximateNumberOfMessagesDelayed: '0',
    CreatedTimestamp: expect.stringMatching(/^\d{10}$/),
    LastModifiedTimestamp: expect.stringMatching(/^\d{10}$/),
    VisibilityTimeout: '5',
    MaximumMessageSize: '1048576',
    MessageRetentionPeriod: '345600',
    DelaySeconds: '0',
    ReceiveMessageWaitTimeSeconds: '0',
    SqsManagedSseEnabled: 'true',
    FifoQueue: 'true',
    ContentBasedDeduplication: 'true',
    DeduplicationScope: 'queue',
    FifoThroughputLimit: 'perQueue',
  });
  await create('orders.fifo', { DelaySeconds: '0' });
  await refused(create('orders.fifo', { VisibilityTimeout: '6' }), 'QueueAlreadyExists', 'attribute VisibilityTimeout');
  const racing = await Promise.all([create('raced'), create('raced')]);
  expect((await sqs.getQueueUrl({ QueueName: 'raced' })).QueueUrl).toBe(racing[1].QueueUrl);
  await queueOn(sqs, 'https://sqs.eu-west-1.amazonaws.com/123456789012/raced').send('by its old URL');
  expect(await racing[0].bodies()).toEqual(['by its old URL']);
});

test('a bad name or attribute, and what is not supported, are refused by name', async () => {
  const { sqs, create } = await testSqs();
  const { QueueUrl, set } = await create('q');
  await refused(create('a/b'), 'InvalidParameterValue', '1 to 80 in length');
  await refused(create('plain', { FifoQueue: 'true' }), 'InvalidParameterValue', '.fifo suffix');
  await refused(set({ Color: 'red' }), 'InvalidAttributeName', 'Unknown Attribute Color.');
  await refused(set({ ContentBasedDeduplication: 'true' }), 'InvalidAttributeName');
  await refused(set({ DelaySeconds: '901' }), 'InvalidAttributeValue', 'DelaySeconds');
  await refused(set({ Policy: '{}' }), `${LEGACY}UnsupportedOperation`, 'Policy');
  await refused(create('keyed', { KmsMasterKeyId: 'alias/k' }), `${LEGACY}UnsupportedOperation`, 'KmsMasterKeyId');
  await refused(sqs.removePermission({ QueueUrl, Label: 'l' }), `${LEGACY}UnsupportedOperation`, 'RemovePermission');
  const error = await refused(sqs.getQueueUrl({ QueueName: 'a/q' }), `${LEGACY}NonExistentQueue`);
  expect(error.name).toBe('QueueDoesNotExist');
  expect((await sqs.listQueues({})).QueueUrls).toEqual([QueueUrl]);
});

test('throughput by group needs deduplication by group, whichever of the two is set', async () => {
  const { create } = await testSqs();
  const byGroup = { FifoThroughputLimit: 'perMessageGroupId' };
  await refused(create('q.fifo', byGroup), 'InvalidAttributeValue', 'must be messageGroup');
  const queue = await create('q.fifo', { DeduplicationScope: 'messageGroup' });
  await queue.set(byGroup);
  await refused(queue.set({ DeduplicationScope: 'queue' }), 'InvalidAttributeValue', 'must be messageGroup');
});

test('queues are listed by prefix and in pages, and carry tags', async () => {
  const { sqs, create } = await testSqs();
  const urls = (await Promise.all(['a1', 'a2', 'a3', 'b'].map((name) => create(name)))).map((each) => each.QueueUrl);
  const first = await sqs.listQueues({ QueueNamePrefix: 'a', MaxResults: 2 });
  const second = await sqs.listQueues({ QueueNamePrefix: 'a', MaxResults: 2, NextToken: first.NextToken });
  expect([first.QueueUrls, second.QueueUrls, second.NextToken]).toEqual([urls.slice(0, 2), [urls[2]], undefined]);
  expect((await sqs.listQueues({ QueueNamePrefix: 'z' })).QueueUrls).toBeUndefined();

  const { QueueUrl } = await sqs.createQueue({ QueueName: 'tagged', tags: { team: 'a', old: '' } });
  await sqs.tagQueue({ QueueUrl, Tags: { team: 'b', Team: 'c' } });
  await sqs.untagQueue({ QueueUrl, TagKeys: ['old', 'never'] });
  const Tags = Object.fromEntries(Array.from({ length: 49 }, (_, n) => [`k${n}`, 'v']));
  await refused(sqs.tagQueue({ QueueUrl, Tags }), 'InvalidParameterValue', 'Too many tags');
  await refused(sqs.tagQueue({ QueueUrl, Tags: {} }), 'MissingParameter', 'Tags');
  await refused(sqs.untagQueue({ QueueUrl, TagKeys: [] }), 'InvalidParameterValue', 'Tag keys');
  expect((await sqs.listQueueTags({ QueueUrl })).Tags).toEqual({ team: 'b', Team: 'c' });
});

test('a purge takes messages in every state, and a purge or a deletion holds for a minute', async () => {
  const { sqs, create, line } = await testSqs();
  const queue = await create('q.fifo');
  const { QueueUrl } = queue;
  await queue.send('a1', { MessageDeduplicationId: 'same' });
  const [held] = await queue.receive();
  await queue.send('b1');
  await line.queue(queue.name).lease();
  await queue.send('a2');
  await queue.set({ DelaySeconds: '900' });
  await queue.send('a3');
  expect(await queue.counts()).toEqual([1, 2, 1]);
  await sqs.purgeQueue({ QueueUrl });
  expect(await queue.counts()).toEqual([0, 0, 0]);
  await refused(sqs.purgeQueue({ QueueUrl }), `${LEGACY}PurgeQueueInProgress`);
  await queue.set({ DelaySeconds: '0' });
  await queue.send('a4', { MessageDeduplicationId: 'same' });
  await queue.delete(held);
  expect(await queue.bodies()).toEqual(['a4']);

  const polling = refused(queue.receive({ WaitTimeSeconds: 20 }), `${LEGACY}NonExistentQueue`);
  await sqs.deleteQueue({ QueueUrl });
  await polling;
  await refused(queue.send('a5'), `${LEGACY}NonExistentQueue`);
  await refused(create('q.fifo'), `${LEGACY}QueueDeletedRecently`);
});

test('a message expires after the retention period, which a queue has only if SQS gave it one', async () => {
  const { sqs, create, line, url } = await testSqs();
  const queue = await create('q', { MessageRetentionPeriod: '60' });
  await line.createQueue('native', { ordering: 'none' });
  const native = queueOn(sqs, `${url}/sqs/000000000000/native`);
  await native.set({ VisibilityTimeout: '10' });
  const { clock } = (await line.queues.current('q')).queue;
  const latest = vi.spyOn(clock, 'latest').mockReturnValue(clock.latest() - 15 * 86_400_000);
  await Promise.all([queue.send('old'), native.send('old')]);
  latest.mockRestore();
  await queue.send('new');
  expect(await queue.bodies({ MaxNumberOfMessages: 1 })).toEqual(['new']);
  expect(await queue.counts()).toEqual([0, 1, 0]);
  expect(await native.bodies()).toEqual(['old']);
});

test.each(['q', 'q.fifo'])(
  'a short poll of %s gets past expired messages that take seconds to drop, and takes no others',
  async (name) => {
    const { create, line } = await testSqs();
    const queue = await create(name, { MessageRetentionPeriod: '60' });
    const { clock } = (await line.queues.current(name)).queue;
    const latest = vi.spyOn(clock, 'latest').mockReturnValue(clock.latest() - DAY);
    await line.queue(name).enqueueBatch(numbers(9).map((body) => ({ body, group: 'abc'[Number(body) % 3] })));
    latest.mockRestore();
    await queue.fill('a1', 'a2', 'a3');

    const { receive } = Receivers.prototype;
    const slow = vi.spyOn(Receivers.prototype, 'receive').mockImplementation(function (...args) {
      return sleep(250).then(() => receive.apply(this, args));
    });
    onTestFinished(() => slow.mockRestore());
    expect(await queue.bodies({ MaxNumberOfMessages: 1, VisibilityTimeout: 0, WaitTimeSeconds: 0 })).toEqual(['a1']);
    expect(await queue.counts()).toEqual([3, 0, 0]);
    const left = (await queue.receive()).map(({ Body, Attributes }) => `${Body} ${Attributes.ApproximateReceiveCount}`);
    expect(left).toEqual(['a1 2', 'a2 1', 'a3 1']);
  },
);

test('a message that was delayed for longer than the retention period is still received', async () => {
  const { create, line } = await testSqs();
  const queue = await create('q', { MessageRetentionPeriod: '60' });
  const { clock } = (await line.queues.current('q')).queue;
  const latest = vi.spyOn(clock, 'latest').mockReturnValue(clock.latest() - 86_400_000);
  await line.queue('q').enqueue('late', { delayMs: 86_400_000 });
  latest.mockRestore();
  expect(await queue.bodies({ WaitTimeSeconds: 10 })).toEqual(['late']);
});

test('a queue that is its own dead-letter queue keeps its messages in their order', async () => {
  const queue = await (await testSqs()).create('q.fifo');
  await queue.set(redriveTo(queue, 1));
  await queue.fill('a1', 'a2');
  const next = () => queue.bodies({ MaxNumberOfMessages: 1, VisibilityTimeout: 0 });
  expect([await next(), await next(), await next()]).toEqual([['a1'], ['a1'], ['a1']]);
});

test('a message that was received too often moves to the dead-letter queue, and its group goes on', async () => {
  const { sqs, create } = await testSqs();
  const dead = await create('dead.fifo');
  const queue = await create('q.fifo', redriveTo(dead, '2'));
  const MessageAttributes = { n: { DataType: 'Number', StringValue: '1' } };
  const { MessageId } = await queue.send('a1', { MessageAttributes });
  await queue.send('a2');
  const next = () => queue.bodies({ MaxNumberOfMessages: 1, VisibilityTimeout: 0 });
  expect([await next(), await next(), await next()]).toEqual([['a1'], ['a1'], ['a2']]);
  const Attributes = { DeadLetterQueueSourceArn: queue.arn, ApproximateReceiveCount: '3', MessageGroupId: 'a' };
  expect(await dead.receive()).toMatchObject([{ MessageId, Body: 'a1', MessageAttributes, Attributes }]);
  expect((await sqs.listDeadLetterSourceQueues({ QueueUrl: dead.QueueUrl })).queueUrls).toEqual([queue.QueueUrl]);

  await sqs.deleteQueue({ QueueUrl: dead.QueueUrl });
  expect([await next(), await next(), await next()]).toEqual([['a2'], ['a2'], ['a2']]);
});

test('a redrive policy must name a queue of the same type that allows it', async () => {
  const { create } = await testSqs();
  const closed = { RedriveAllowPolicy: '{"redrivePermission":"denyAll"}' };
  const [queue, fifo, dead] = await Promise.all([create('q'), create('q.fifo'), create('dead', closed)]);
  for (const [policy, words] of [
    [{ RedrivePolicy: '[' }, 'not a valid JSON map'],
    [redriveTo(dead, undefined), 'mandatory attribute: maxReceiveCount'],
    [redriveTo(dead, 1001), 'from 1 to 1000'],
    [redriveTo({ arn: `${dead.arn}2` }, 1), 'does not exist'],
    [redriveTo(fifo, 1), 'same type'],
    [redriveTo(dead, 1), 'RedriveAllowPolicy attribute prevents'],
  ])
    await refused(queue.set(policy), 'InvalidParameterValue', words);
  await dead.set({
    RedriveAllowPolicy: JSON.stringify({ redrivePermission: 'byQueue', sourceQueueArns: [queue.arn] }),
  });
  await queue.set(redriveTo(dead, '3'));
  expect(await queue.attributes()).toMatchObject(redriveTo(dead, 3));
  await queue.set({ RedrivePolicy: '' });
  expect(await queue.attributes()).not.toHaveProperty('RedrivePolicy');
});

async function withDeadLetters(...bodies) {
  const api = await testSqs();
  const dead = await api.create('dead.fifo');
  const queue = await api.create('q.fifo', redriveTo(dead, 1));
  await queue.fill(...bodies);
  while ((await queue.receive({ VisibilityTimeout: 0 })).length > 0);
  const task = async () => (await api.sqs.listMessageMoveTasks({ SourceArn: dead.arn })).Results[0];
  return { ...api, dead, queue, task };
}

test('a move task takes dead letters back to their queue, in order and as new messages', async () => {
  const { sqs, dead, queue, task } = await withDeadLetters('a1', 'a2', 'a3');
  await refused(sqs.startMessageMoveTask({ SourceArn: queue.arn }), 'InvalidParameterValue', 'Dead Letter Queue');
  await refused(sqs.startMessageMoveTask({ SourceArn: `${dead.arn}2` }), 'ResourceNotFoundException');
  await sqs.startMessageMoveTask({ SourceArn: dead.arn });
  const moved = { ApproximateNumberOfMessagesMoved: 3, ApproximateNumberOfMessagesToMove: 3 };
  await expect.poll(task, SOON).toMatchObject({ Status: 'COMPLETED', ...moved });
  const back = await queue.receive();
  expect(back.map(({ Body, Attributes }) => Body + Attributes.ApproximateReceiveCount)).toEqual(['a11', 'a21', 'a31']);
  expect(await dead.counts()).toEqual([0, 0, 0]);
});

test('a move task fails at a message that came from no queue, and has moved those before it', async () => {
  const { sqs, dead, queue, task } = await withDeadLetters('a1', 'a2');
  await dead.send('a3');
  await sqs.startMessageMoveTask({ SourceArn: dead.arn });
  const failed = { Status: 'FAILED', FailureReason: 'CouldNotDetermineMessageSource' };
  await expect.poll(task, SOON).toMatchObject({ ...failed, ApproximateNumberOfMessagesMoved: 2 });
  expect([await queue.bodies(), await dead.bodies()]).toEqual([['a1', 'a2'], ['a3']]);
});

test('a move task waits for a group that is locked, and dead-letters nothing further', async () => {
  const { sqs, create, dead, queue, task } = await withDeadLetters('a1', 'a2', 'a3');
  await dead.set(redriveTo(await create('deader.fifo'), 1));
  await dead.receive({ MaxNumberOfMessages: 1, VisibilityTimeout: 2 });
  await sqs.startMessageMoveTask({ SourceArn: dead.arn });
  await expect.poll(task, SOON).toMatchObject({ Status: 'COMPLETED' });
  expect(await queue.bodies()).toEqual(['a1', 'a2', 'a3']);
});

/** Waits until a move task has found nothing to receive, and has decided to look again. */
async function untilMoveWaits() {
  const receive = vi.spyOn(Inbox.prototype, 'receive');
  onTestFinished(() => receive.mockRestore());
  await until(() => receive.mock.settledResults.slice(0, -1).some(({ value }) => value?.length === 0));
}

test('a move task waits for a queue that is paused', async () => {
  const { sqs, line, dead, queue, task } = await withDeadLetters('a1', 'a2');
  await line.queue(dead.name).pause();
  await sqs.startMessageMoveTask({ SourceArn: dead.arn });
  await untilMoveWaits();
  expect(await task()).toMatchObject({ Status: 'RUNNING', ApproximateNumberOfMessagesMoved: 0 });
  await line.queue(dead.name).resume();
  await expect.poll(task, SOON).toMatchObject({ Status: 'COMPLETED' });
  expect(await queue.bodies()).toEqual(['a1', 'a2']);
});

test.each(['rateLimit', 'groupRateLimit'])('a move task waits for the %s of its source', async (limit) => {
  const { sqs, line, dead, queue, task } = await withDeadLetters('a1', 'a2');
  await line.queue(dead.name).update({ [limit]: { count: 1, perMs: HOUR } });
  await sqs.startMessageMoveTask({ SourceArn: dead.arn });
  await untilMoveWaits();
  expect(await task()).toMatchObject({ Status: 'RUNNING', ApproximateNumberOfMessagesMoved: 1 });
  await line.queue(dead.name).update({ [limit]: null });
  await expect.poll(task, SOON).toMatchObject({ Status: 'COMPLETED' });
  expect(await queue.bodies()).toEqual(['a1', 'a2']);
});

test.each([
  { ordering: 'group', keptGroups: 16, others: ['b1', 'b2'] },
  { ordering: 'group', keptGroups: 0, others: ['b1', 'b2'] },
  { ordering: 'strict', keptGroups: 16, others: [] },
])('a move task moves what it can, and then fails at a blocked group: %o', async ({ ordering, keptGroups, others }) => {
  override(PARKING, { keptGroups });
  const { sqs, create, line } = await testSqs();
  const dead = await line.createQueue('dead.fifo', { ordering, onExhausted: 'block' });
  const SourceArn = queueOn(sqs, dead.name).arn;
  const queue = await create('q.fifo', redriveTo({ arn: SourceArn }, 1));
  await dead.enqueueBatch(['a1', 'a2', 'b1', 'b2'].map((body) => ({ body, group: body[0] })));
  await dead.fail((await dead.lease())[0].lease, { permanent: true });
  const task = async () => (await sqs.listMessageMoveTasks({ SourceArn })).Results[0];

  await dead.pause();
  await sqs.startMessageMoveTask({ SourceArn, DestinationArn: queue.arn });
  if (others.length > 0) await untilMoveWaits();
  await dead.resume();
  await expect.poll(task, SOON).toMatchObject({
    Status: 'FAILED',
    FailureReason: expect.stringMatching(/blocked.*bucketline why dead.fifo/),
    ApproximateNumberOfMessagesMoved: others.length,
  });
  expect(await queue.bodies()).toEqual(others);

  await dead.retry();
  await sqs.startMessageMoveTask({ SourceArn, DestinationArn: queue.arn });
  await expect.poll(task, SOON).toMatchObject({ Status: 'COMPLETED' });
  expect(await dead.stats()).toMatchObject({ waiting: 0, inFlight: 0 });
});

test('a dead-letter queue that refuses a message does not keep its source from being received', async () => {
  const { create, line } = await testSqs();
  const queue = await create('q', redriveTo(await create('dead'), 1));
  await line.deleteQueue('dead');
  await line.createQueue('dead', { ordering: 'group' });
  await queue.send('old');
  await queue.receive({ VisibilityTimeout: 0 });
  await queue.send('new');
  expect(await queue.bodies()).toEqual(['old', 'new']);
});

test('a move task outlives its process, runs alone, and can be cancelled', async () => {
  const { sqs, server, line, dead, queue } = await withDeadLetters('a0');
  await Promise.all(Array.from({ length: 70 }, (_, n) => dead.send(`b${n}`)));
  const start = { SourceArn: dead.arn, DestinationArn: queue.arn, MaxNumberOfMessagesPerSecond: 1 };
  const { TaskHandle } = await sqs.startMessageMoveTask(start);
  await refused(sqs.startMessageMoveTask(start), 'InvalidParameterValue', 'already a task running');
  await server.close();

  const next = await testSqs({ line });
  const task = async () => (await next.sqs.listMessageMoveTasks({ SourceArn: dead.arn })).Results[0];
  const before = (await task()).ApproximateNumberOfMessagesMoved;
  const sweeps = [];
  const sweep = async () => {
    sweeps.push(new SqsService().resumeMoves(line, new AbortController().signal));
    return (await task()).ApproximateNumberOfMessagesMoved;
  };
  await expect.poll(sweep, { ...SOON, interval: 200 }).toBeGreaterThan(before + 1);
  await next.sqs.cancelMessageMoveTask({ TaskHandle });
  await Promise.all(sweeps);
  const { Status, ApproximateNumberOfMessagesMoved: moved } = await task();
  const [[back], [left]] = await Promise.all([queue, dead].map(({ QueueUrl }) => queueOn(next.sqs, QueueUrl).counts()));
  expect([Status, back, left]).toEqual(['CANCELLED', moved, 71 - moved]);
});
