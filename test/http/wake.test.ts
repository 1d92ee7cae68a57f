import { expect, test } from 'vitest';
import { apiRoutes } from '../../lib/http/api.ts';
import { httpHandler } from '../../lib/http/pipeline/handler.ts';
import { route } from '../../lib/http/pipeline/route.ts';
import { WAKE_KEY } from '../../lib/lambda/wake.ts';
import { testS3 } from '../admin/diagnosis-fixture.ts';
import { testLine } from '../harness/line.ts';
import { ADMIN, testRuntime } from './fixture.ts';

const added = route('POST /queues/{queue}/added', { name: 'added', summary: '', scope: 'admin', async handle() {} });
const partlyStored = { messages: [{ body: 'new' }, { body: 'other', idempotencyKey: 'k' }] };

test.each([
  ['an enqueue', 1, 'POST /queues/q/messages', {}, 202],
  ['a route that says nothing about it', 1, 'POST /queues/q/added', {}, 204],
  ['a batch that fails part-way', 1, 'POST /queues/q/batches', partlyStored, 409],
  ['a reading', 0, 'GET /queues/q', {}, 200],
  ['a refused request', 0, 'POST /queues/q/webhooks', {}, 404],
  ['a lease', 0, 'POST /queues/q/leases', {}, 200],
])('in Lambda, %s wakes the drain %i time(s)', async (_, wakes, request, body, status) => {
  const s3 = await testS3();
  const line = await testLine({ s3: s3.client() });
  const queue = await line.createQueue('q', { target: { url: 'http://127.0.0.1:1' } });
  await queue.enqueue('first', { idempotencyKey: 'k' });
  const handler = httpHandler(testRuntime(line, { AWS_LAMBDA_FUNCTION_NAME: 'api' }), [...apiRoutes(), added]);

  const [httpMethod, path] = request.split(' ');
  const reply = await handler({
    httpMethod,
    path,
    headers: { Authorization: `Bearer ${ADMIN}` },
    body: JSON.stringify(body),
  });
  expect(reply).toMatchObject({ statusCode: status, headers: { 'cache-control': 'no-store' } });
  expect(s3.requests.filter(({ key }) => key === WAKE_KEY)).toHaveLength(wakes);
});
