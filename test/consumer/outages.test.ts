import { expect, test } from 'vitest';
import type { Message } from '../../lib/index.ts';
import { until } from '../harness/line.ts';
import type { ProxiedRequest } from '../harness/zookeeper-proxy.ts';
import { aborted, drained, fill, gate, numbered, settled, testQueue } from './fixture.ts';

const writes = (part: string) => (request: ProxiedRequest) => request.ops.some(({ path }) => path.includes(part));

function recorder() {
  const seen: string[] = [];
  return { seen, handler: async ({ text, attempt }: Message) => void seen.push(`${await text()}/${attempt}`) };
}

test.each(['loseReply', 'loseRequest'] as const)(
  'with %s on claims and acknowledgements, each message comes once, in order',
  async (fault) => {
    const { queue, distant } = await testQueue();
    await fill(queue, numbered(8));
    const far = await distant();
    const lost = far.zk[fault](writes('/ledger'), { times: 5 });
    expect(await drained(far.queue)).toEqual(numbered(8));
    await lost;
  },
);

test('lost replies leave a worker one presence and one place in the idle line', async () => {
  const { queue, distant, idle, ephemerals } = await testQueue();
  const far = await distant();
  const lost = ['/workers/', '/idle/'].map((part) => far.zk.loseReply(writes(part)));
  const worker = far.queue.consume(() => {});
  await Promise.all(lost);
  await fill(queue, ['a']);
  await settled(queue);
  await idle(1);
  expect(await ephemerals()).toHaveLength(2);
  await worker.stop();
  expect(await ephemerals()).toEqual([]);
});

test('an idle worker whose session expires takes the next message', async () => {
  const { queue, distant, idle } = await testQueue();
  const far = await distant();
  const { seen, handler } = recorder();
  far.queue.consume(handler);
  await idle(1);
  await far.zk.expireSessions();
  await fill(queue, ['a']);
  await settled(queue);
  expect(seen).toEqual(['a/1']);
});

test('an outage of ZooKeeper that outlasts the session aborts the handler, but does not use up its message', async () => {
  const { queue, distant } = await testQueue({ maxAttempts: 1 });
  await fill(queue, ['a', 'b']);
  const far = await distant({ sessionTimeoutMs: 2000 });
  const seen: string[] = [];
  let lost = 0;
  far.queue
    .consume(async (message) => {
      if (seen.push(await message.text()) > 1) return;
      far.zk.down();
      await aborted(message);
      far.zk.up();
    })
    .on('lost', () => lost++);
  await settled(queue);
  expect({ seen, lost }).toEqual({ seen: ['a', 'a', 'b'], lost: 1 });
});

test('a drain rides out a short outage of ZooKeeper', async () => {
  const { queue, distant } = await testQueue({ maxAttempts: 1 });
  await fill(queue, ['a', 'b']);
  const far = await distant();
  const { seen, handler } = recorder();
  void far.zk.loseReply(writes('/ledger'), { times: 2, thenDown: true }).then(() => {
    setTimeout(far.zk.up, 200);
  });
  expect(await far.queue.drain(handler)).toEqual({ completed: 2, failed: 0, remaining: 0 });
  expect(seen).toEqual(['a/1', 'b/1']);
});

test('while S3 is down a drain says so and a worker waits, and neither spends an attempt', async () => {
  const { queue, distant } = await testQueue({ maxAttempts: 1 });
  await fill(queue, ['a', 'b']);
  const far = await distant({ timeoutMs: 2000 });
  const { seen, handler } = recorder();
  far.s3.down();
  await expect(far.queue.drain(handler)).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  far.queue.consume(handler).once('error', far.s3.up);
  await settled(queue);
  expect(seen).toEqual(['a/1', 'b/1']);
});

test('a fetch that is slower than the lease costs no attempt, and the message runs once', async () => {
  const { queue, distant } = await testQueue({ maxAttempts: 1, handlerTimeoutMs: 500 });
  await fill(queue, ['a']);
  const far = await distant();
  const { seen, handler } = recorder();
  const fetch = gate();
  far.s3.onRequest(() => fetch.opened);
  let ledgerWrites = 0;
  far.zk.onRequest((request) => {
    if (writes('/ledger')(request) && ++ledgerWrites === 2) fetch.open();
  });
  expect(await far.queue.drain(handler)).toEqual({ completed: 1, failed: 0, remaining: 0 });
  expect(seen).toEqual(['a/1']);
});

test('stop() does not wait for a fetch that hangs', async () => {
  const { queue, distant } = await testQueue();
  await fill(queue, ['a']);
  const far = await distant({ timeoutMs: 120_000 });
  far.s3.silence();
  const worker = far.queue.consume(() => {});
  await until(() => far.s3.requests.length > 0);
  await worker.stop();
  expect(far.s3.requests).toHaveLength(1);
  expect(await queue.peek()).toMatchObject([{ state: 'waiting', attempts: 0 }]);
});

test.each(['/ledger', '/workers'])(
  'a busy worker learns that its message was released, though its first read of %s fails',
  async (part) => {
    const { queue, distant } = await testQueue({ ordering: 'none' });
    const [id] = await fill(queue, ['a', 'b']);
    const far = await distant({ timeoutMs: 1000 });
    const failed = gate();
    let held: Message | undefined;
    far.queue
      .consume((message) => {
        held ??= message;
        return aborted(message);
      })
      .on('error', () => failed.open());
    await until(() => held);
    // With another worker's lease in the ledger, it reads who is present too.
    queue.consume(aborted);
    await settled(queue, { inFlight: 2 });
    far.zk.onRequest(({ path }) => (path?.endsWith(part) ? failed.opened : undefined));
    await queue.release(id);
    await failed.opened;
    await until(() => held?.signal.aborted, 10_000);
    expect(held?.signal.reason).toMatchObject({ code: 'LEASE_LOST' });
  },
);

test.each([
  ['its own worker', 1],
  ['a worker that saw none of them', 2],
])('outages during long jobs cost no attempt and no concurrency, when %s takes over', async (_, workers) => {
  const { queue, distant } = await testQueue({ ordering: 'none', maxAttempts: 1 });
  await fill(queue, numbered(4));
  const sides = await Promise.all(numbered(workers).map(() => distant({ sessionTimeoutMs: 1500 })));
  const running = sides.map(() => 0);
  for (const [index, side] of sides.entries()) {
    const handler = async (message: Message) => {
      running[index]++;
      await aborted(message);
      running[index]--;
    };
    side.queue.consume(handler, { concurrency: 4 }).on('error', () => {});
    await until(() => running[0] === 4);
  }
  for (let outage = 0; outage < 4; outage++) {
    const cut = await until(() => sides[running.indexOf(4)]);
    cut.zk.down();
    await until(() => running[sides.indexOf(cut)] === 0 && running.includes(4) === workers > 1);
    cut.zk.up();
    const { lostLeases } = (await cut.line.queues.current('jobs')).partitions[0];
    await until(() => !lostLeases?.size && running.includes(4));
  }
  expect(await queue.stats()).toMatchObject({ inFlight: 4, dead: 0 });
});

test('a lease that runs out while ZooKeeper is away costs no attempt', async () => {
  const { queue, distant, idle } = await testQueue({ maxAttempts: 1 });
  await fill(queue, ['a']);
  const [{ leaseExpiresAt }] = await queue.lease({ leaseMs: 4000 });
  const far = await distant();
  const { seen, handler } = recorder();
  far.queue.consume(handler).on('error', () => {});
  await idle(1);
  far.zk.down();
  await until(() => Date.now() > Number(leaseExpiresAt) + 100);
  far.zk.up();
  await until(async () => seen.length + (await queue.stats()).blockedGroups);
  expect(seen).toEqual(['a/2']);
});

test('a lease that runs out while ZooKeeper is away costs no attempt when the next consumer pulls too', async () => {
  const { queue, distant } = await testQueue({ maxAttempts: 1 });
  await fill(queue, ['a']);
  const far = await distant();
  const [{ leaseExpiresAt }] = await far.queue.lease({ leaseMs: 2000 });
  far.zk.down();
  await until(() => Date.now() > Number(leaseExpiresAt) + 100);
  far.zk.up();
  expect(await far.queue.lease({ leaseMs: 1000, waitMs: 2000 })).toMatchObject([{ attempt: 2 }]);
  // This lease began after the outage, so it is charged.
  await until(async () => (await far.queue.lease()) && (await queue.stats()).blockedGroups);
});

test.each([1, 2])(
  'a worker that alone is cut off past its handlerTimeoutMs costs none of %i attempts',
  async (maxAttempts) => {
    const { queue, distant } = await testQueue({ maxAttempts, handlerTimeoutMs: 300, retryDelayMs: 0 });
    await fill(queue, ['a']);
    const far = await distant({ sessionTimeoutMs: 6000 });
    far.queue.consume(() => far.zk.down()).on('error', () => {});
    await settled(queue, { inFlight: 1 });
    let failures = 0;
    queue.consume(() => Promise.reject(new Error(`Failure ${++failures}`))).on('failed', () => {});
    await settled(queue, { blockedGroups: 1 });
    far.zk.up();
    expect(await queue.blocked()).toMatchObject([{ error: `Failure ${maxAttempts}` }]);
  },
);
