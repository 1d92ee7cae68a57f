// Makes the fixture of a new stored format: node --import tsx test/format/generate.ts
// That of a released format stands for users' data, so it is never made again, and this will not overwrite one.

import { DAY_MS, HOUR_MS, LIMITS, MINUTE_MS } from '../../lib/core/limits.ts';
import { silent } from '../../lib/core/logger.ts';
import { FORMAT } from '../../lib/core/record.ts';
import { createToken } from '../../lib/http/pipeline/tokens.ts';
import { listen } from '../../lib/http/server.ts';
import { COPYING } from '../../lib/ledger/lag.ts';
import { PARKING } from '../../lib/ledger/parking.ts';
import { RECENT_KEYS } from '../../lib/storage/messages/idempotency-keys.ts';
import { TABLE_KINDS } from '../faults/table-kinds.ts';
import startServers from '../harness/global-setup.ts';
import { openLine } from '../harness/line.ts';
import { dieAt } from '../harness/mortal.ts';
import { zookeeperProxy } from '../harness/zookeeper-proxy.ts';
import { sqsClient } from '../sqs/client.ts';
import { dump } from './dump.ts';

const START = Date.parse('2026-12-01T12:00:00Z');
const root = '/bucketline';

// Keeps the fixture small. A reader goes by a message's header, and not by this limit.
Object.assign(LIMITS, { sharedBodyBytes: 200 });
const large = (text: string) => text.padEnd(201, '.');

// So that a few rows are folded into S3, and a few groups are parked and copied.
for (const kind of Object.values(TABLE_KINDS)) kind.foldAt = 3;
Object.assign(RECENT_KEYS, { foldAt: 5 });
Object.assign(PARKING, { keptGroups: 1 });
Object.assign(COPYING, { lagBytes: 2000 });
// A failure's stack is stored, and would have the paths of whoever runs this.
Error.stackTraceLimit = 0;

const stopServers = await startServers();
const proxy = await zookeeperProxy();
let aheadMs = START - Date.now();
proxy.shiftTime(aheadMs);
const line = await openLine({ root, zookeeper: proxy.address });

async function leased(queue) {
  const [message] = await queue.lease({ leaseMs: HOUR_MS });
  return message.lease;
}

async function upload(queue, body: string) {
  const { upload, url, headers } = await queue.createUpload({ size: body.length });
  await fetch(url, { method: 'PUT', headers, body });
  return upload;
}

/** What needs a sweep comes first, since a sweep would tidy away some of the later states. */
async function swept() {
  const buckets = await line.createQueue('buckets', { bucketEntries: 10 });
  for (let index = 0; index < 10; index++) await buckets.enqueue(index === 5 ? large('folded') : `folded ${index}`);
  await buckets.enqueue('sealed 0');
  for (let done = 0; done < 2; done++) await buckets.ack(await leased(buckets));

  const timers = await line.createQueue('timers');
  await timers.enqueueBatch([
    { body: large('in two days'), delayMs: 2 * DAY_MS },
    { body: 'moved', delayMs: MINUTE_MS },
    { body: 'in two hours', delayMs: 2 * HOUR_MS },
  ]);
  await timers.enqueue('in a day', { delayMs: DAY_MS });

  aheadMs += 5 * MINUTE_MS;
  proxy.shiftTime(aheadMs);
  await line.stores.zookeeper.commit([{ op: 'set', path: '/clock' }]);
  await line.sweep();
  for (let index = 1; index < 10; index++) await buckets.enqueue(`sealed ${index}`);
  await buckets.enqueue('open');
  // So many that each of the open bucket's counters has a part in their number.
  await buckets.enqueueBatch(Array.from({ length: 124 }, (_, index) => ({ body: `batch ${index}` })));
}

/** Gives every kind of table some rows, which the sweep then folds. */
async function tabled() {
  const keyed = await line.createQueue('keyed', { dedupeWindowMs: DAY_MS });
  for (let index = 0; index < 8; index++) await keyed.enqueue(`${index}`, { idempotencyKey: `key ${index}` });

  const parked = await line.createQueue('parked', { ordering: 'group', maxAttempts: 1 });
  for (const place of [1, 2, 3]) {
    await parked.enqueueBatch([...'abcdef'].map((group) => ({ body: `${group}${place}`.padEnd(150), group })));
  }
  await parked.drain(() => Promise.reject(new Error('Down')));

  const dead = await line.createQueue('dead', { ordering: 'none', maxAttempts: 1 });
  await dead.enqueueBatch([...'01234'].map((body) => ({ body })));
  await dead.drain(() => Promise.reject(new Error('Down')));

  const changed = await line.createQueue('changed');
  const send = async (body: string, delayMs = 0) => (await changed.enqueue(body, { delayMs })).id;
  const finished = await send('finished');
  await changed.ack(await leased(changed));
  const [cancelled, , cancelledTimer, rescheduled] = [
    await send('cancelled'),
    await send('kept'),
    await send('cancelled timer', HOUR_MS),
    await send('rescheduled', HOUR_MS),
    await send('in two hours', 2 * HOUR_MS),
  ];
  await changed.cancel(cancelled);
  await changed.cancel(cancelledTimer);
  await changed.reschedule(rescheduled, { delayMs: DAY_MS });
  return { finished, cancelled, cancelledTimer, rescheduled };
}

async function controlled() {
  const limits = { maxConcurrency: 5, groupRateLimit: { count: 1, perMs: HOUR_MS } };
  const limited = await line.createQueue('limited', { ordering: 'group', ...limits });
  await limited.enqueueBatch(['a1', 'a2', 'b1'].map((body) => ({ body, group: body[0] })));
  await limited.pause({ group: 'b' });
  await limited.ack(await leased(limited));

  const scheduled = await line.createQueue('scheduled');
  await scheduled.schedule('nightly', { cron: '30 2 * * *', timeZone: 'Europe/Berlin', body: 'report', missed: 'all' });
  await scheduled.enqueue('traced', { traceparent: `00-${'a'.repeat(32)}-${'b'.repeat(16)}-01` });
}

async function overSqs() {
  const admin = 'the-admin-token-of-the-fixture-and-no-secret';
  const runtime = { connection: async () => line, env: { BUCKETLINE_ADMIN_TOKEN: admin }, logger: silent };
  const server = await listen(runtime, { port: 0, host: '127.0.0.1' });
  const sqs = sqsClient(`${server.url}/sqs`, admin);
  try {
    const Attributes = { FifoQueue: 'true', VisibilityTimeout: '3600' };
    const { QueueUrl } = await sqs.createQueue({ QueueName: 'orders.fifo', Attributes, tags: { team: 'shop' } });
    const MessageAttributes = { total: { DataType: 'Number', StringValue: '12' } };
    for (const MessageBody of ['received', 'next']) {
      const order = { MessageGroupId: 'a', MessageDeduplicationId: MessageBody };
      await sqs.sendMessage({ QueueUrl, MessageBody, MessageAttributes, ...order });
    }
    const { Messages } = await sqs.receiveMessage({ QueueUrl });
    return { admin, receipt: Messages[0].ReceiptHandle };
  } finally {
    sqs.destroy();
    await server.close();
  }
}

async function waiting() {
  const bodies = await line.createQueue('bodies', { inlineBytes: 1000 });
  await bodies.enqueue('inline');
  await bodies.update({ inlineBytes: 0 });
  await bodies.enqueue({ city: 'Tromsø' }, { attributes: { größe: '1' }, idempotencyKey: 'json' });
  await bodies.enqueue(Buffer.from('bytes'), { contentType: 'image/png' });
  await bodies.enqueue(large('large'), { idempotencyKey: 'large' });
  await bodies.enqueueUpload(await upload(bodies, 'uploaded'));
  await bodies.enqueue('keyed', { idempotencyKey: 'key' });
  await bodies.enqueueBatch([{ body: 'left' }, { body: 'keyed', idempotencyKey: 'key' }, { body: 'right' }]);

  const spread = await line.createQueue('spread', { ordering: 'group', partitions: 3 });
  for (const priority of [0, 9, 4]) {
    await spread.enqueueBatch([...'abcdef'].map((group) => ({ body: `${group}${priority}`, group, priority })));
  }

  // Too many for their entry to name their groups.
  const mixed = await line.createQueue('mixed', { ordering: 'group' });
  await mixed.enqueueBatch(Array.from({ length: 33 }, (_, index) => ({ body: `${index}`, group: `${index % 2}` })));

  const paused = await line.createQueue('paused', { maxAttempts: 7, handlerTimeoutMs: MINUTE_MS });
  await paused.enqueue('paused');
  await paused.pause();

  await (await line.createQueue('deleted')).enqueue('deleted');
  await line.deleteQueue('deleted');
  return { upload: await upload(bodies, 'not enqueued') };
}

async function inFlight() {
  const worked = await line.createQueue('worked');
  await worked.enqueueBatch([{ body: 'running' }, { body: 'next' }]);
  await new Promise((started) => worked.consume(() => new Promise(started)));

  const pulled = await line.createQueue('pulled');
  await pulled.enqueueBatch([{ body: 'leased' }, { body: 'purged' }]);
  const lease = await leased(pulled);
  await pulled.purge();
  await pulled.enqueue('next');
  return { lease };
}

async function failed() {
  const retry = { error: 'Later', retryAfterMs: HOUR_MS };
  const unordered = await line.createQueue('unordered', { ordering: 'none', maxRetryDelayMs: DAY_MS });
  for (const body of ['dead', large('dead'), large('retried')]) {
    await unordered.enqueue(body);
    await unordered.fail(await leased(unordered), body.startsWith('dead') ? { error: 'No', permanent: true } : retry);
  }
  await unordered.enqueue('soon');
  await unordered.fail(await leased(unordered), { ...retry, retryAfterMs: 5 * MINUTE_MS });

  const failing = await line.createQueue('failing', { ordering: 'group', partitions: 3, maxRetryDelayMs: DAY_MS });
  const head = async (group: string) => {
    await failing.enqueueBatch([1, 2].map((place) => ({ body: `${group} ${place}`, group })));
    return leased(failing);
  };
  await failing.fail(await head('retrying'), retry);
  await failing.fail(await head('blocked'), { error: 'No', permanent: true });
  const lease = await head('exhausted');
  // Its consumer dies when the failure is stored and the group is not yet blocked.
  await dieAt(2, { root, aheadMs }, (other) => other.queue('failing').fail(lease, { error: 'Never', permanent: true }));
}

async function coordinated() {
  await line.sequence('invoices').next({ above: 2 ** 32 });
  await line.sequence('invoices').next();
  await (await line.lock('released').acquire()).release();
  await (await line.lock('held').acquire()).release();
  await line.lock('held').acquire();

  const barrier = line.barrier('nightly', { parties: ['a', 'b'] });
  const enter = () => Promise.all(['a', 'b'].map((member) => barrier.enter({ member })));
  await Promise.all((await enter()).map((round) => round.leave()));
  await enter();

  const shards = await line.createQueue('shards');
  await shards.enqueue('lost', { fanIn: { name: 'missing', member: 'a' } });
  await shards.ack(await leased(shards));
  await line.createQueue('merged');
  await (await line.createFanIn('fired', { parties: 1, queue: 'merged' })).arrive('only');
  await (await line.createFanIn('named', { parties: ['a', 'b'], queue: 'merged' })).arrive('b', { result: 'B' });
  await shards.enqueue('A', { fanIn: { name: 'named', member: 'a' } });
  const counted = await line.createFanIn('counted', { parties: 3, queue: 'merged' });
  await counted.arrive('z', { result: { rows: 3 } });
  await counted.arrive('y', { failed: true });
}

try {
  const ids = await tabled();
  await controlled();
  await swept();
  const secrets = { ...ids, ...(await waiting()), ...(await inFlight()), ...(await overSqs()) };
  await failed();
  await coordinated();
  const { token } = await createToken(line.stores, { scopes: ['enqueue', 'read'], queues: ['bodies'] });
  await dump(line, FORMAT, { ...secrets, token });
} finally {
  await line.close({ timeoutMs: 0 });
  await proxy.close();
  await stopServers();
}
