import { afterEach, expect, test, vi } from 'vitest';
import { apiHandler } from '../../lib/http/api.ts';
import { testLine, until } from '../harness/line.ts';
import { ADMIN, ALL_BYTES, testApi, testQueue } from './fixture.ts';

const LEASES = 'POST /queues/q/leases';

afterEach(() => vi.restoreAllMocks());

/** Resolves to the library's own calls, once a long poll has reached it. */
async function polling(queue, start) {
  const lease = vi.spyOn(Object.getPrototypeOf(queue), 'lease');
  const answer = start();
  await until(() => lease.mock.calls.length > 0);
  return { answer, options: lease.mock.calls[0][0], ended: lease.mock.results[0].value.catch(() => {}) };
}

test('a lease is extended, failed and finished on any instance, and keeps its order', async () => {
  const { call, line, queue } = await testQueue();
  const other = await testApi({ line: await testLine({ root: line.root }) });
  await queue.enqueueBatch([{ body: ALL_BYTES, attributes: { a: 'b' } }, { body: '' }]);

  const { messages } = (await call(LEASES, { json: { maxMessages: 10 } })).body;
  expect(messages).toMatchObject([{ attempt: 1, attributes: { a: 'b' }, bodyBase64: ALL_BYTES.toString('base64') }]);
  const [first] = messages;
  const extended = await other.call(`${LEASES}/${first.lease}/extend`, { json: { leaseMs: 600_000 } });
  expect(extended.status).toBe(204);
  expect(extended.headers.get('bucketline-lease-expires-at') > first.leaseExpiresAt).toBe(true);
  expect((await other.call(`${LEASES}/${first.lease}/fail`, { json: { retryAfterMs: 0 } })).status).toBe(204);

  const [again] = (await call(LEASES, { json: { waitMs: 20_000 } })).body.messages;
  expect(again).toMatchObject({ id: first.id, attempt: 2 });
  expect((await other.call(`${LEASES}/${again.lease}/ack`)).status).toBe(204);
  expect((await call(LEASES)).body.messages).toMatchObject([{ bodyBase64: '' }]);
});

test("an expired lease's ack gets 409, and the message comes again with attempt 2", async () => {
  const { call, queue } = await testQueue({ retryDelayMs: 0 });
  await queue.enqueue('slow');
  const [first] = (await call(LEASES, { json: { leaseMs: 50 } })).body.messages;
  const [second] = (await call(LEASES, { json: { waitMs: 20_000 } })).body.messages;
  expect(second).toMatchObject({ id: first.id, attempt: 2 });
  expect(second.fencingToken).toBeGreaterThan(first.fencingToken);
  for (const verb of ['ack', 'fail', 'extend']) {
    expect(await call(`${LEASES}/${first.lease}/${verb}`)).toMatchObject({ status: 409, body: { code: 'LEASE_LOST' } });
  }
});

test('a lease that was altered, or is from another queue, finishes nothing', async () => {
  const { call, line, queue } = await testQueue();
  await line.createQueue('other');
  await queue.enqueue('one');
  const [{ lease }] = (await call(LEASES)).body.messages;
  const altered = `${lease.slice(0, -3)}${lease.at(-3) === 'a' ? 'b' : 'a'}${lease.slice(-2)}`;
  for (const path of [`q/leases/${altered}`, 'q/leases/nonsense', `other/leases/${lease}`]) {
    expect((await call(`POST /queues/${path}/ack`)).status).toBeOneOf([400, 409]);
  }
  expect((await queue.stats()).inFlight).toBe(1);
});

test('a long poll gets a message that comes while it waits, and waits no longer than a gateway', async () => {
  const { call, queue } = await testQueue();
  const { answer, options } = await polling(queue, () => call(LEASES, { json: { waitMs: 600_000 } }));
  const { id } = await queue.enqueue('late');
  expect((await answer).body.messages).toMatchObject([{ id }]);
  expect(options.waitMs).toBe(20_000);
});

test('a long poll ends before its function does', async () => {
  const { runtime } = await testQueue();
  const headers = { authorization: `Bearer ${ADMIN}` };
  const event = { httpMethod: 'POST', path: '/queues/q/leases', headers, body: '{"waitMs":20000}' };
  const reply = await apiHandler(runtime)(event, { getRemainingTimeInMillis: () => 3050 });
  expect(reply).toMatchObject({ statusCode: 200, body: '{"messages":[]}' });
});

test('a long poll whose caller has hung up takes no message', async () => {
  const { call, queue, runtime } = await testQueue();
  const caller = new AbortController();
  const { options, ended } = await polling(queue, () =>
    call(LEASES, { json: { waitMs: 20_000 }, signal: caller.signal }).catch(() => {}),
  );
  caller.abort();
  await ended;
  expect(options.signal.aborted).toBe(true);
  await queue.enqueue('one');
  expect((await call(LEASES)).body.messages).toMatchObject([{ attempt: 1 }]);
  expect(runtime.logged).toEqual([]);
});

test('closing the server answers its long polls', async () => {
  const { call, queue, server } = await testQueue();
  const { answer } = await polling(queue, () => call(LEASES, { json: { waitMs: 20_000 } }));
  await server.close();
  expect(await answer).toMatchObject({ status: 200, body: { messages: [] } });
});
