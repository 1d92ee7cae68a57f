import { expect, test } from 'vitest';
import { HOUR_MS } from '../../lib/core/limits.ts';
import { inGroups } from '../admin/diagnosis-fixture.ts';
import { proxied, testLine, testRoot, until } from '../harness/line.ts';
import { numbers } from '../harness/queue.ts';
import { testApi, testQueue } from './fixture.ts';

const named = ({ actions }, name) => actions.find((action) => action.name === name);
const send = (call, { path, body }, more = {}) => call(`POST ${path}`, { json: { ...body, ...more } });

test('each action that a message offers can be sent as it is, and none is offered to a reader', async () => {
  const { call, queue, token } = await testQueue({ ordering: 'group' });
  const { id } = await queue.enqueue('x', { group: 'g', delayMs: HOUR_MS });
  const status = async (options) => (await call(`GET /queues/q/messages/${id}`, options)).body;
  const perform = async (name, state, more) => {
    expect((await send(call, named(await status(), name), more)).status, name).toBeLessThan(300);
    if (state) expect((await status()).state, name).toBe(state);
  };
  const lease = async () => (await queue.lease({ waitMs: 20_000 }))[0].lease;
  expect((await status({ token: await token(['read']) })).actions).toBeUndefined();
  await perform('reschedule', 'delayed', { deliverAt: new Date(Date.now() + 2 * HOUR_MS) });
  await perform('deliver');
  await lease();
  await perform('release', 'waiting');
  await queue.fail(await lease(), { permanent: true });
  await perform('retry');
  await queue.fail(await lease(), { permanent: true });
  await perform('skip', 'dead');
  await perform('redrive', 'waiting');
  await perform('cancel', 'cancelled');
  expect((await status()).actions).toEqual([]);
});

test('a release spares an attempt that began after it was offered', async () => {
  const { call, queue } = await testQueue();
  const { id } = await queue.enqueue('x');
  const offered = async () => named((await call('GET /queues/q/why?hungAfterMs=0')).body.causes[0], 'release');
  await queue.lease();
  const first = await offered();
  await queue.release(id);
  await queue.lease();
  expect(await send(call, first)).toMatchObject({
    status: 409,
    body: { detail: expect.stringContaining('Attempt 1') },
  });
  expect((await queue.get(id)).state).toBe('in-flight');
  const second = await offered();
  expect((await send(call, second)).status).toBe(204);

  // A retry counts the attempts from the start again.
  await queue.fail((await queue.lease())[0].lease, { permanent: true });
  await queue.retry(id);
  await queue.lease();
  expect((await send(call, second)).status).toBe(409);
});

test('two operators who redrive all at once move each dead letter once, and are told how many they moved', async () => {
  const { call, queue } = await testQueue({ ordering: 'group' });
  await queue.enqueueBatch(inGroups(5));
  for (const { lease } of await queue.lease({ maxMessages: 5 })) await queue.fail(lease, { permanent: true });
  await queue.skip({ all: true });
  const action = named((await call('GET /queues/q')).body, 'redriveAll');
  const answers = await Promise.all([send(call, action), send(call, action)]);
  expect(answers.reduce((sum, { status, body }) => sum + (status === 409 ? 0 : body.count), 0)).toBe(5);
  expect(await queue.stats()).toMatchObject({ dead: 0, waiting: 5 });
});

test('a redrive of all is refused if the count has changed, and the list has what why says', async () => {
  const { call, queue } = await testQueue({ ordering: 'group' });
  await queue.enqueueBatch(inGroups(2));
  for (const { lease } of await queue.lease({ maxMessages: 2 })) await queue.fail(lease, { permanent: true });
  await queue.skip({ group: 'g0' });
  const [listed] = (await call('GET /queues?why=true')).body.queues;
  expect(listed.why).toEqual({ moving: false, summary: (await queue.why()).summary, kinds: ['blocked-group'] });
  await queue.skip({ group: 'g1' });
  expect((await send(call, named(listed, 'redriveAll'))).status).toBe(409);
  expect((await send(call, named((await call('GET /queues/q')).body, 'redriveAll'))).body).toEqual({ count: 2 });
  expect((await send(call, named(listed, 'retryAll'))).body).toEqual({ count: 0 });
  expect((await call('GET /queues/q/totals')).body).toEqual({ enqueued: 4, finished: 0, failedAttempts: 2 });
});

test('a page of queues asks S3 and catches up with ZooKeeper once, and reads each ledger once', async () => {
  const { zk, s3, line } = await proxied(testRoot());
  const other = await testLine({ root: line.root });
  const { call } = await testApi({ line });
  const names = numbers(20).map((number) => `q${number}`);
  await Promise.all(names.map(async (name) => (await other.createQueue(name)).enqueue('x')));
  const list = async () => (await call('GET /queues?why=true')).body.queues;
  await list();
  await other.queue('q0').pause();

  const paths = [];
  zk.onRequest(({ path }) => void paths.push(path));
  const { counters } = line.stores.zookeeper;
  const { writes } = counters;
  s3.requests.length = 0;
  const [first, ...rest] = await list();
  expect(first).toMatchObject({ stats: { paused: true }, why: { kinds: ['paused'] } });
  expect(rest).toMatchObject(Array(19).fill({ stats: { waiting: 1 }, why: { kinds: ['no-worker'] } }));
  // A slow request may be hedged, and the clock may need a write.
  expect(s3.requests.length).toBeLessThan(5);
  expect(counters.writes - writes).toBeLessThan(5);
  // Its time of writing takes a second request.
  expect(paths.filter((path) => path?.endsWith('/ledger'))).toHaveLength(2 * names.length);

  s3.fail(403);
  for (const { why } of await list()) expect(why.kinds).toContain('s3-unavailable');
});

test('a reset spares a later holder of a lock, and a later round of a barrier', async () => {
  const { call, line } = await testApi();
  const offered = (path) => until(async () => named((await call(`GET ${path}`)).body, 'reset'));
  const held = await line.lock('l').acquire();
  const first = await offered('/locks/l');
  await held.release();
  await line.lock('l').acquire();
  expect((await send(call, first)).body).toEqual({ evicted: false });
  expect((await send(call, await offered('/locks/l'))).body).toEqual({ evicted: true });

  const barrier = line.barrier('b', { parties: 2 });
  const entering = barrier.enter();
  const early = await offered('/barriers/b');
  await Promise.all((await Promise.all([entering, barrier.enter()])).map((round) => round.leave()));
  const broken = expect(barrier.enter()).rejects.toMatchObject({ code: 'BARRIER_BROKEN' });
  const late = await offered('/barriers/b');
  expect((await send(call, early)).body).toEqual({ rounds: 0 });
  expect((await send(call, late)).body).toEqual({ rounds: 1 });
  await broken;
});
