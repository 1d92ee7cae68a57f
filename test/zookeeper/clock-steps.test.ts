import { once } from 'node:events';
import { expect, onTestFinished, test } from 'vitest';
import { testLine, testRoot, until } from '../harness/line.ts';
import { zookeeperProxy } from '../harness/zookeeper-proxy.ts';
import { client, create, set } from './fixtures.ts';

const HOUR_MS = 3_600_000;
/** Far less than any step, and far more than a slow machine takes. */
const SLACK_MS = 30_000;

/** A root whose every connection goes through one proxy. */
async function steppable() {
  const proxy = await zookeeperProxy();
  onTestFinished(() => proxy.close());
  const root = testRoot();
  return {
    proxy,
    zookeeper: () => client({ root, servers: proxy.address }),
    line: () => testLine({ root, zookeeper: proxy.address }),
  };
}

function expectNear(time: number | undefined, expected: number) {
  expect(Math.abs((time as number) - expected)).toBeLessThan(SLACK_MS);
}

function consumed(queue) {
  const bodies: string[] = [];
  queue.consume(async (message) => void bodies.push(await message.text()));
  return bodies;
}

test('a back-off keeps its length when the clock is set back', async () => {
  const { proxy, line } = await steppable();
  const queue = await (await line()).createQueue('q', { retryDelayMs: 1_000 });
  await queue.enqueue('a');
  const attempts: number[] = [];
  const worker = queue.consume(({ attempt }) => {
    if (attempts.push(attempt) < 3) throw new Error('Not yet');
  });
  await once(worker, 'failed');
  proxy.stepClock(-HOUR_MS);
  await queue.enqueue('b', { delayMs: HOUR_MS });
  await until(() => attempts.length === 3, 20_000);
  expect(attempts).toEqual([1, 2, 3]);
});

test.each([
  ['lived through it', 'stepClock', false],
  ['started afterwards', 'stepClock', true],
  ['started afterwards, on a copy whose znodes all have other times', 'shiftTime', true],
] as const)('delays keep their length and order over a step back, in a process that %s', async (_, step, restart) => {
  const { proxy, line } = await steppable();
  let connection = await line();
  await (await connection.createQueue('q')).enqueue('earlier', { delayMs: 2_000 });
  if (restart) await connection.close();
  proxy[step](-HOUR_MS);
  if (restart) connection = await line();
  const queue = connection.queue('q');
  await queue.enqueue('later', { delayMs: 2_500 });
  const bodies = consumed(queue);
  await until(() => bodies.length === 2, 20_000);
  expect(bodies).toEqual(['earlier', 'later']);
});

test('a fan-in times out on time after a step back', async () => {
  const { proxy, line } = await steppable();
  const first = await line();
  await first.createQueue('q');
  await first.createFanIn('f', { parties: 2, queue: 'q', timeoutMs: 1_000 });
  await first.close();
  proxy.stepClock(-HOUR_MS);
  const second = await line();
  await until(async () => (await second.sweep()) && (await second.fanIn('f').status()).outcome, 20_000);
  expect((await second.fanIn('f').status()).outcome).toMatch(/time/);
});

test.each([
  ['was an hour fast and is put right', HOUR_MS],
  ['was right and is set back an hour', 0],
])('deliverAt is neither early nor late after a clock that %s', async (_, aheadMs) => {
  const { proxy, line } = await steppable();
  proxy.stepClock(aheadMs);
  const before = await line();
  await (await before.createQueue('q')).enqueue('first');
  proxy.stepClock(-HOUR_MS);
  const queue = (await line()).queue('q');
  const deliverAt = new Date(Date.now() + 2_000);
  await queue.enqueue('second', { deliverAt });
  const bodies = consumed(queue);
  await until(() => bodies.length === 2, 20_000);
  expect(Date.now()).toBeGreaterThan(deliverAt.getTime() - 1_000);
});

test("a znode's times stay on the clock, whether it was written before, between or after steps", async () => {
  const { proxy, zookeeper } = await steppable();
  const [writer, reader] = [zookeeper(), zookeeper()];
  await writer.clock();
  await reader.clock();
  for (const [index, stepMs] of [0, -HOUR_MS, 0, -HOUR_MS, 2 * HOUR_MS, 0].entries()) {
    proxy.stepClock(stepMs);
    const commit = await writer.commit([create(`/${index}`), set(`/${index}`)]);
    expectNear(commit.results[1].stat.mtime, Date.now());
    for (const zk of [reader, zookeeper()]) {
      for (let each = 0; each <= index; each++) {
        const { ctime, mtime } = await zk.stat(`/${each}`);
        for (const time of [ctime, mtime]) expectNear(time, Date.now());
      }
      expectNear((await zk.clock()).earliest(), Date.now());
    }
  }
});

test('a step is corrected once, however many processes see it and however late', async () => {
  const { proxy, zookeeper } = await steppable();
  const [late, ...racing] = Array.from({ length: 6 }, zookeeper);
  await Promise.all([late, ...racing].map((zk) => zk.clock()));
  proxy.stepClock(-HOUR_MS);
  await Promise.all(racing.map((zk) => zk.commit([set('/')])));
  await late.commit([set('/')]);
  for (const zk of [late, ...racing, zookeeper()]) expectNear((await zk.clock()).earliest(), Date.now());
});

test('a step forward uses the correction up, and only the rest of it moves the clock', async () => {
  const { proxy, zookeeper } = await steppable();
  const zk = zookeeper();
  await zk.clock();
  for (const stepMs of [-HOUR_MS, 3 * HOUR_MS]) {
    proxy.stepClock(stepMs);
    await zk.commit([set('/')]);
  }
  for (const each of [zk, zookeeper()]) expectNear((await each.clock()).earliest(), Date.now() + 2 * HOUR_MS);
});

test('a write succeeds after the znodes of the clock were deleted', async () => {
  const { zookeeper } = await steppable();
  const zk = zookeeper();
  await zk.clock();
  await zookeeper().remove('/clock');
  expect(await zk.commit([set('/')])).toMatchObject({ outcome: 'committed', results: [{ stat: { version: 1 } }] });
});
