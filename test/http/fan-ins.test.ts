import { createClient } from 'bucketline/client';
import { expect, test } from 'vitest';
import { until } from '../harness/line.ts';
import { ADMIN, received, testQueue } from './fixture.ts';

test('a fan-in enqueues one message once its members have arrived, by route, client or message', async () => {
  const { call, line, queue, url } = await testQueue();
  const work = await line.createQueue('work');
  const json = { parties: ['a b%', 'photos/1.png?v=2', 'c'], queue: 'q' };
  expect((await call('PUT /fan-ins/job', { json })).status).toBe(201);
  expect((await call('PUT /fan-ins/job', { json })).status).toBe(200);
  const fanIn = await createClient({ url, token: ADMIN }).createFanIn('job', json);

  const arrive = async (result) => (await call('POST /fan-ins/job/arrivals/a%20b%25', { json: { result } })).body;
  expect([await arrive(1), await arrive(9)]).toMatchObject([{ duplicate: false }, { duplicate: true }]);
  await expect(fanIn.arrive('c', { result: new Set([1]) })).rejects.toMatchObject({ code: 'INVALID_INPUT' });
  await fanIn.arrive('photos/1.png?v=2', { result: 2 });
  expect(await fanIn.status()).toMatchObject({ arrived: 2, missing: ['c'], createdAt: expect.any(Date) });
  await call('POST /queues/work/messages?fanIn.name=job&fanIn.member=c');
  await work.drain(() => 3);

  expect((await received(queue)).map(({ text }) => JSON.parse(text))).toMatchObject([
    { outcome: 'complete', arrivals: [{ result: 1 }, { result: 2 }, { result: 3 }] },
  ]);
  expect((await call('DELETE /fan-ins/job')).status).toBe(204);
  expect((await call('GET /fan-ins/job')).status).toBe(404);
});

test("what a client's handler returns is its message's result, and matters only to a fan-in", async () => {
  const { line, queue, url, token } = await testQueue({ ordering: 'none' });
  const done = await line.createQueue('done');
  await line.createFanIn('job', { parties: ['a', 'b'], queue: 'done' });
  const shard = (member) => ({ body: member, fanIn: { name: 'job', member } });
  await queue.enqueueBatch([{ body: 'plain' }, shard('a'), shard('b')]);
  const remote = createClient({ url, token: await token(['consume'], ['q']) }).queue('q');
  const consumer = remote.consume(async (message) => ((await message.text()) === 'a' ? { total: 3 } : new Map()));
  await until(async () => (await done.stats()).waiting === 1 && (await queue.stats()).dead === 1).finally(
    consumer.stop,
  );

  expect(JSON.parse((await received(done))[0].text).arrivals).toMatchObject([
    { member: 'a', failed: false, result: { total: 3 } },
    { member: 'b', failed: true, error: expect.stringContaining('of type Map') },
  ]);
  expect(await queue.stats()).toMatchObject({ waiting: 0, inFlight: 0, dead: 1 });
});

test("a token for some queues has no way to another queue's fan-in", async () => {
  const { call, line, token: makeToken } = await testQueue();
  await line.createQueue('private');
  await line.createFanIn('theirs', { parties: 2, queue: 'private' });
  const token = await makeToken(['enqueue', 'read'], ['q']);
  expect((await call('PUT /fan-ins/ours', { token, json: { parties: 2, queue: 'q' } })).status).toBe(201);
  expect((await call('POST /fan-ins/ours/arrivals/a', { token })).status).toBe(200);
  expect((await call('GET /fan-ins', { token })).body.fanIns).toMatchObject([{ name: 'ours', arrived: 1 }]);
  expect((await call('PUT /fan-ins/new', { token, json: { parties: 2, queue: 'private' } })).status).toBe(403);

  const fanIn = { name: 'theirs', member: 'a' };
  for (const [request, json] of [
    ['GET /fan-ins/theirs'],
    ['PUT /fan-ins/theirs', { parties: 2, queue: 'q' }],
    ['PUT /fan-ins/child', { parties: 2, queue: 'q', fanIn }],
    ['POST /fan-ins/theirs/arrivals/a'],
    ['POST /fan-ins/theirs/arrivals', { member: 'a' }],
    ['POST /queues/q/messages?fanIn.name=theirs&fanIn.member=a'],
    ['POST /queues/q/batches', { messages: [{ body: '', fanIn }] }],
    ['POST /queues/q/uploads/any', { fanIn }],
  ]) {
    const { status, body } = await call(request, { token, json });
    expect([status, body.detail.includes('private')], request).toEqual([403, false]);
  }
});

test('arrivals that a fan-in could not count are listed in pages', async () => {
  const { call, line, queue } = await testQueue();
  const fanIn = await line.createFanIn('gone', { parties: 3, queue: 'q' });
  await queue.enqueueBatch(['a', 'b'].map((member) => ({ body: '', fanIn: { name: 'gone', member } })));
  await fanIn.delete();
  await queue.drain(() => {});
  const first = (await call('GET /refused-arrivals?limit=1')).body;
  const second = (await call(`GET /refused-arrivals?limit=1&after=${first.next}`)).body;
  expect([...first.arrivals, ...second.arrivals].map(({ member }) => member).sort()).toEqual(['a', 'b']);
  expect(second.next).toBeUndefined();
});

test("a producer's token sees who has arrived, and only a reader's sees what they reported", async () => {
  const { call, line, queue, token: makeToken } = await testQueue({ maxAttempts: 1 });
  const json = { parties: 3, queue: 'q' };
  await (await line.createFanIn('job', json)).arrive('a', { result: 'private result' });
  await queue.enqueue('', { fanIn: { name: 'job', member: 'b' } });
  await queue.drain(() => Promise.reject(new Error('private error')));

  const token = await makeToken(['enqueue']);
  for (const { body } of [await call('GET /fan-ins/job', { token }), await call('PUT /fan-ins/job', { token, json })]) {
    expect(body.arrivals[0]).toEqual({ member: 'a', failed: false });
    expect(JSON.stringify(body)).not.toContain('private');
  }
  const { body } = await call('GET /fan-ins/job', { token: await makeToken(['read']) });
  expect(body.arrivals[0].result).toBe('private result');
});
