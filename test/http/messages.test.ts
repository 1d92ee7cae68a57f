import { randomBytes } from 'node:crypto';
import { describe, expect, test } from 'vitest';
import { enqueueHandler, enqueueRoutes } from '../../lib/http/enqueue.ts';
import { testLine } from '../harness/line.ts';
import { ADMIN, ALL_BYTES, received, testQueue, testRuntime } from './fixture.ts';

const SHAPES = {
  'a REST API': (path, query, rest) => ({
    httpMethod: 'POST',
    path,
    multiValueQueryStringParameters: query && Object.fromEntries(query.map(([name, value]) => [name, [value]])),
    requestContext: { stage: 'dev' },
    ...rest,
  }),
  'an HTTP API': (path, query, rest) => ({
    version: '2.0',
    rawPath: `/dev${path}`,
    rawQueryString: new URLSearchParams(query ?? []).toString(),
    requestContext: { stage: 'dev', domainName: 'api.example.test', http: { method: 'POST' } },
    ...rest,
  }),
};

describe.each(Object.entries(SHAPES))('an event from %s', (_, shape) => {
  async function setUp() {
    const line = await testLine();
    const handler = enqueueHandler(testRuntime(line));
    const post = async ({ path = '/queues/q/messages', query = null, headers = {}, ...rest }) => {
      const event = shape(path, query, { headers: { Authorization: `Bearer ${ADMIN}`, ...headers }, ...rest });
      const reply = await handler(event, { getRemainingTimeInMillis: () => 29_000 });
      return { status: reply.statusCode, body: JSON.parse(reply.body) };
    };
    return { queue: await line.createQueue('q'), post };
  }

  test('carries its body byte for byte, and its options', async () => {
    const { queue, post } = await setUp();
    const text = '\uFEFF{ "a": "é\uFFFD" }\r\n';
    await post({ body: ALL_BYTES.toString('base64'), isBase64Encoded: true });
    await post({ body: text, isBase64Encoded: false, headers: { 'Content-Length': `${Buffer.byteLength(text)}` } });
    await post({ body: null });
    await post({ query: Object.entries({ group: 'a+b &é', 'attribute.x.y': '100%' }) });

    const messages = await received(queue);
    expect(messages.map(({ body }) => body)).toEqual([ALL_BYTES, Buffer.from(text), Buffer.alloc(0), Buffer.alloc(0)]);
    expect(messages[3]).toMatchObject({ group: 'a+b &é', attributes: { 'x.y': '100%' } });
  });

  test('gives the same result with content-type, Content-Type or none', async () => {
    const { queue, post } = await setUp();
    for (const headers of [{ 'content-type': 'application/json' }, { 'Content-Type': 'application/json' }, {}]) {
      expect((await post({ body: '{ not json', headers })).status).toBe(202);
      expect((await post({ path: '/queues/q/batches', body: '{"messages":[{"body":"b"}]}', headers })).status).toBe(
        202,
      );
    }
    const messages = await received(queue);
    expect(messages.map(({ text }) => text)).toEqual(Array(3).fill(['{ not json', 'b']).flat());
    expect([0, 2, 4].map((index) => messages[index].contentType)).toEqual([
      'application/json',
      'application/json',
      'application/octet-stream',
    ]);
  });

  test('is refused if the gateway altered its body, or if it is too large', async () => {
    const { queue, post } = await setUp();
    const altered = await post({ body: Buffer.from('café', 'latin1').toString(), headers: { 'content-length': '4' } });
    expect(altered).toMatchObject({ status: 400, body: { detail: expect.stringContaining('not UTF-8') } });
    const large = await post({ body: Buffer.alloc(5_000_000).toString('base64'), isBase64Encoded: true });
    expect(large).toMatchObject({ status: 413, body: { detail: expect.stringMatching(/6 MB.*\/uploads/) } });
    expect(await received(queue)).toEqual([]);
  });
});

test('the enqueue function has the routes that producers use', () => {
  expect(enqueueRoutes.map(({ method, path }) => `${method} ${path.replace('/queues/{queue}', '')}`)).toEqual([
    'POST /messages',
    'POST /batches',
    'POST /uploads',
    'POST /uploads/{upload}',
    'POST /webhooks',
  ]);
});

test('a function that runs out of time still answers with a problem document', async () => {
  const handler = enqueueHandler({ ...testRuntime(undefined), connection: () => new Promise(() => {}) });
  const event = SHAPES['a REST API']('/queues/q/messages', null, { headers: { authorization: `Bearer ${ADMIN}` } });
  const reply = await handler(event, { getRemainingTimeInMillis: () => 260 });
  expect([reply.statusCode, reply.headers['retry-after'], JSON.parse(reply.body).code]).toEqual([
    503,
    '1',
    'OUTCOME_UNKNOWN',
  ]);
});

test('the local server keeps bodies byte for byte, whatever their type', async () => {
  const { call, queue } = await testQueue();
  const bodies = [ALL_BYTES, Buffer.alloc(0), randomBytes(4_500_000)];
  for (const body of bodies) {
    const answer = await call('POST /queues/q/messages', { body, headers: { 'content-type': 'image/png' } });
    expect(answer).toMatchObject({ status: 202, body: { duplicate: false } });
  }
  await call('POST /queues/q/messages', { body: ALL_BYTES, headers: { 'content-type': 'text/plain' } });
  const messages = await received(queue);
  expect(messages.map(({ body }, index) => body.equals(bodies[index % 3]))).toEqual([true, true, true, true]);
  expect(messages.map(({ contentType }) => contentType)).toEqual([...Array(3).fill('image/png'), 'text/plain']);
});

test('the query sets priority, delay and attributes', async () => {
  const { call, queue } = await testQueue();
  await call('POST /queues/q/messages?deliverAt=2020-01-01T01:00:00+01:00&contentType=text/csv', { body: 'past' });
  await call('POST /queues/q/messages?priority=9&attribute.a=x+y&attribute.empty=', { body: 'urgent' });
  await call('POST /queues/q/messages?delayMs=3600000', { body: 'later' });
  expect(await received(queue)).toMatchObject([
    { text: 'urgent', priority: 9, attributes: { a: 'x y', empty: '' } },
    { text: 'past', contentType: 'text/csv' },
  ]);
  expect((await queue.stats()).delayed).toBe(1);
});

test('an idempotency key gives the first id again, or a conflict that names it', async () => {
  const { call, queue } = await testQueue();
  const { id } = await queue.enqueue('one', { idempotencyKey: 'clé', contentType: 'text/plain' });
  const headers = { 'idempotency-key': Buffer.from('clé').toString('latin1'), 'content-type': 'text/plain' };
  expect(await call('POST /queues/q/messages', { body: 'one', headers })).toMatchObject({
    status: 202,
    body: { id, duplicate: true },
  });
  expect(await call('POST /queues/q/messages', { body: 'two', headers })).toMatchObject({
    status: 409,
    body: { code: 'CONFLICT', id },
  });
});

test('a batch takes a byte order mark and base64 as tools write it, and is stored once under a key', async () => {
  const { call, queue } = await testQueue();
  const wrapped = ALL_BYTES.toString('base64').replace(/.{76}/g, '$&\n');
  const messages = [{ body: '' }, { bodyBase64: wrapped }, { bodyBase64: ALL_BYTES.toString('base64url') }];
  const request = { body: `\uFEFF${JSON.stringify({ messages })}\r\n`, headers: { 'idempotency-key': 'k' } };
  const first = await call('POST /queues/q/batches', request);
  const second = await call('POST /queues/q/batches', request);
  expect(second.body.results).toEqual(first.body.results.map(({ id }) => ({ id, duplicate: true })));
  expect((await received(queue)).map(({ body }) => body)).toEqual([Buffer.alloc(0), ALL_BYTES, ALL_BYTES]);
});

test("a failed batch's document tells what became of each message", async () => {
  const { call, queue } = await testQueue({ ordering: 'group' });
  await queue.enqueue('first', { group: 'b', idempotencyKey: 'k' });
  const messages = [
    { body: 'a', group: 'a' },
    { body: 'other', group: 'b', idempotencyKey: 'k' },
  ];
  expect(await call('POST /queues/q/batches', { json: { messages } })).toMatchObject({
    status: 409,
    body: { code: 'CONFLICT', results: [{ duplicate: false }, { error: { code: 'CONFLICT' } }] },
  });
});

test('a body too large for a request goes up and comes down by presigned URL', async () => {
  const { call } = await testQueue();
  const body = randomBytes(7_000_000);
  const { upload, url, headers } = (await call('POST /queues/q/uploads', { json: { size: body.length } })).body;
  expect((await call(`POST /queues/q/uploads/${upload}`)).status).toBeOneOf([400, 404]);
  expect((await fetch(url, { method: 'PUT', headers, body })).status).toBe(200);
  const enqueued = await call(`POST /queues/q/uploads/${upload}`, { json: { contentType: 'video/mp4' } });

  const [leased] = (await call('POST /queues/q/leases')).body.messages;
  expect(leased).toMatchObject({ id: enqueued.body.id, size: body.length, contentType: 'video/mp4' });
  expect(body.equals(Buffer.from(await (await fetch(leased.bodyUrl)).arrayBuffer()))).toBe(true);
});
