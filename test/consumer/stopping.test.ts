import { once } from 'node:events';
import { expect, test } from 'vitest';
import type { Worker } from '../../lib/index.ts';
import { testLine, until } from '../harness/line.ts';
import { aborted, drained, fill, gate, HOUR_MS, numbered, settled, testQueue } from './fixture.ts';

test('stop() lets a running handler finish, and starts no other', async () => {
  const { queue, ephemerals } = await testQueue();
  await fill(queue, ['a', 'b']);
  const [started, finish] = [gate(), gate()];
  const worker = queue.consume(() => {
    started.open();
    return finish.opened;
  });
  await started.opened;
  const stopping = worker.stop();
  expect(await queue.stats()).toMatchObject({ inFlight: 1, workers: 1 });
  finish.open();
  await Promise.all([stopping, worker.stop(), worker.done]);
  expect(await ephemerals()).toEqual([]);
  expect(await drained(queue)).toEqual(['b']);
});

test('a worker that is stopped at once leaves nothing', async () => {
  const { queue, ephemerals } = await testQueue();
  await fill(queue, ['a']);
  await queue.consume(() => {}).stop();
  expect(await ephemerals()).toEqual([]);
  expect(await queue.peek()).toMatchObject([{ state: 'waiting', attempts: 0 }]);
});

test('close() aborts handlers after its timeout, hands their messages back, and ends a drain with its result', async () => {
  const { line, queue, elsewhere } = await testQueue({ ordering: 'none' });
  await fill(queue, ['a', 'b']);
  const other = await elsewhere();
  let started = 0;
  queue.consume(() => new Promise(() => started++));
  const draining = queue.drain((message) => {
    started++;
    return aborted(message);
  });
  await until(() => started === 2);
  await line.close({ timeoutMs: 10 });
  expect(await draining).toMatchObject({ completed: 0, failed: 0 });
  expect(await other.peek()).toMatchObject(new Array(2).fill({ state: 'waiting', attempts: 0 }));
  expect(() => queue.consume(() => {})).toThrow('closed');
});

test('a drain near its deadline leaves no lease and no ephemeral node, and costs no attempt', async () => {
  const { queue, ephemerals } = await testQueue({ ordering: 'none', partitions: 2, maxAttempts: 1 });
  await fill(queue, numbered(3));
  let started = 0;
  const handler = async (message: Parameters<typeof aborted>[0]) => {
    started++;
    await aborted(message);
    throw message.signal.reason;
  };
  const result = await queue.drain(handler, { concurrency: 4, idleMs: Infinity, deadline: Date.now() + 2000 });
  expect({ ...result, started }).toEqual({ completed: 0, failed: 0, remaining: 3, started: 3 });
  expect(await ephemerals()).toEqual([]);
  expect(await queue.peek()).toMatchObject(new Array(3).fill({ state: 'waiting', attempts: 0 }));
});

test("a drain claims nothing without a handler's budget, but a long handlerTimeoutMs does not stop it", async () => {
  const { queue } = await testQueue({ handlerTimeoutMs: HOUR_MS });
  await fill(queue, ['a']);
  const deadline = Date.now() + 30_000;
  expect(await queue.drain(() => {}, { deadline, handlerBudgetMs: 30_000 })).toMatchObject({ remaining: 1 });
  expect(await queue.drain(() => {}, { deadline: new Date(0) })).toMatchObject({ remaining: 1 });
  expect(await queue.drain(() => {}, { deadline })).toEqual({ completed: 1, failed: 0, remaining: 0 });
});

test('a drain with idleMs takes what arrives meanwhile, and its signal stops it gently', async () => {
  const { queue, idle, ephemerals } = await testQueue();
  const stop = new AbortController();
  const draining = queue.drain(() => stop.abort(), { idleMs: HOUR_MS, signal: stop.signal });
  await idle(1);
  await fill(queue, ['a', 'b']);
  expect(await draining).toEqual({ completed: 1, failed: 0, remaining: 1 });
  expect(await ephemerals()).toEqual([]);
});

test('of two drains that race for the last message, the loser leaves nothing behind', async () => {
  const { queue, tree, stored, elsewhere, ephemerals } = await testQueue({ ordering: 'none' });
  const rivals = [queue, await elsewhere()];
  for (const body of numbered(5)) {
    await fill(queue, [body]);
    const before = (await tree(stored.paths.partitions)).length;
    expect((await Promise.all(rivals.map((rival) => drained(rival)))).flat()).toEqual([body]);
    expect(await tree(stored.paths.partitions)).toHaveLength(before);
  }
  expect(await ephemerals()).toEqual([]);
  await settled(queue);
});

test('a worker or drain on a mistyped queue fails by name, and makes nothing', async () => {
  const { line } = await testQueue();
  const missing = { code: 'NOT_FOUND', message: expect.stringContaining('"jbos"') };
  const worker = line.queue('jbos').consume(() => {});
  expect(await once(worker, 'error')).toMatchObject([missing]);
  await worker.done;
  await expect(line.queue('jbos').drain(() => {})).rejects.toMatchObject(missing);
  expect(await line.listQueues()).toMatchObject([{ name: 'jobs' }]);
});

test('deleting a queue stops its workers, busy or idle, and its long polls', async () => {
  const { line, queue, elsewhere, idle } = await testQueue();
  await fill(queue, ['a']);
  const other = await elsewhere();
  const busy = other.consume(aborted);
  await settled(queue, { inFlight: 1 });
  const workers = [busy, ...numbered(3).map(() => other.consume(aborted))];
  const errors = workers.map((worker) => once(worker, 'error'));
  const polling = other.lease({ waitMs: HOUR_MS }).catch((error) => [error]);
  await idle(4);
  await line.deleteQueue('jobs');
  expect(await Promise.all([...errors, polling])).toMatchObject(new Array(5).fill([{ code: 'NOT_FOUND' }]));
  await Promise.all(workers.map(({ done }) => done));
});

test.each(['stop', 'close', 'stop from a timer'])(
  '%s, awaited in a handler, finishes its message and stops',
  async (how) => {
    const { line, queue, elsewhere, ephemerals } = await testQueue();
    await fill(queue, ['a', 'b']);
    const own = await testLine({ root: line.root });
    const worker = own.queue('jobs').consume(async (message) => {
      await message.text();
      if (how === 'stop from a timer') await new Promise((resolve) => setTimeout(() => worker.stop().then(resolve)));
      else await (how === 'stop' ? worker.stop() : own.close());
    });
    await worker.done;
    expect(await ephemerals()).toEqual([]);
    expect(await drained(await elsewhere())).toEqual(['b']);
  },
);

test("a handler that stops another worker waits for that one's handlers", async () => {
  const { queue } = await testQueue({ ordering: 'none' });
  await fill(queue, ['a']);
  const [finish, asked] = [gate(), gate()];
  const events: string[] = [];
  const other = queue.consume(() => finish.opened.then(() => events.push('finished')));
  await settled(queue, { inFlight: 1 });
  await fill(queue, ['b']);
  queue.consume(async () => {
    asked.open();
    await other.stop();
    events.push('stopped');
  });
  await asked.opened;
  await settled(queue, { inFlight: 2 });
  finish.open();
  await settled(queue);
  expect(events).toEqual(['finished', 'stopped']);
});

test('handlers of two workers may each stop both', async () => {
  const { queue } = await testQueue({ ordering: 'none' });
  await fill(queue, ['a', 'b']);
  const together = gate();
  const workers: Worker[] = numbered(2).map(() =>
    queue.consume(() => together.opened.then(() => Promise.all(workers.map((worker) => worker.stop())))),
  );
  await settled(queue, { inFlight: 2 });
  together.open();
  await settled(queue, { waiting: 0, inFlight: 0, workers: 0 });
});

test('the handler of a drain may stop the worker whose handler awaits that drain', async () => {
  const { queue } = await testQueue({ ordering: 'none' });
  await fill(queue, ['a', 'b']);
  const worker: Worker = queue.consume(() => queue.drain(() => worker.stop()));
  await settled(queue, { waiting: 0, inFlight: 0, workers: 0 });
});

test('any number of calls may share a signal without a warning', async () => {
  const { line, queue, idle } = await testQueue();
  const warnings: Error[] = [];
  const note = (warning: Error) => void warnings.push(warning);
  process.on('warning', note);
  const stop = new AbortController();
  const { signal } = stop;
  const calls = numbered(12).flatMap(() => [
    queue.drain(() => {}, { signal, idleMs: HOUR_MS }),
    queue.lease({ signal, waitMs: HOUR_MS }),
    line.sweep({ signal }),
  ]);
  // The polls share one place.
  await idle(13);
  stop.abort();
  await Promise.all(calls);
  process.off('warning', note);
  expect(warnings).toEqual([]);
});

test('a move of delayed messages that has begun is finished, though its worker stops at once', async () => {
  const { queue, payloads } = await testQueue();
  await queue.enqueue('later', { delayMs: 100 });
  const { put } = payloads;
  const [moving, release] = [gate(), gate()];
  payloads.put = async (...call) => {
    moving.open();
    await release.opened;
    return put.apply(payloads, call);
  };
  const worker = queue.consume(() => {});
  await moving.opened;
  await worker.stop({ timeoutMs: 0 });
  release.open();
  await until(async () => (await queue.stats()).delayed === 0);
  expect(await queue.stats()).toMatchObject({ waiting: 1 });
});
