import { expect, onTestFinished, test, vi } from 'vitest';
import { deliveryHandler } from '../../lib/lambda/drain.ts';
import { LeaderLock, WAKE_KEY, wakeIfIdle } from '../../lib/lambda/wake.ts';
import { testLine, until } from '../harness/line.ts';
import { s3Proxy } from '../harness/s3-proxy.ts';
import { IN_LAMBDA, LINGER_MS, lambdaContext, testRuntime } from '../push/runtime.ts';
import { testTarget } from '../push/target.ts';

test('a run that is short of time wakes a successor, and works on until that one leads', async () => {
  const [line, target, s3] = await Promise.all([testLine(), testTarget(), s3Proxy()]);
  onTestFinished(() => s3.close());
  const queue = await line.createQueue('orders', { target: { url: target.url, timeoutMs: 1000 } });
  const send = async () => {
    const count = target.received.length;
    await queue.enqueue(count);
    await target.got(count + 1);
  };
  const runtime = testRuntime(await testLine({ root: line.root, s3: s3.client() }), IN_LAMBDA);
  await queue.enqueue(0);
  const context = lambdaContext(16_000);
  const first = deliveryHandler(runtime, LINGER_MS)({}, context);
  await target.got(1);
  // Something due soon keeps both runs at work.
  await queue.enqueue('later', { delayMs: 50_000 });
  await until(() => s3.requests.some(({ key }) => key === WAKE_KEY));
  await send();

  const second = deliveryHandler(testRuntime(await testLine({ root: line.root }), IN_LAMBDA), LINGER_MS)(
    {},
    lambdaContext(),
  );
  await first;
  // It left because it was relieved, and not because its time was up.
  expect(context.getRemainingTimeInMillis()).toBeGreaterThan(2500);
  await send();
  await queue.purge();
  await second;
  expect(target.texts()).toEqual(['0', '1', '2']);
  expect(target.received.map(({ headers }) => headers['bucketline-attempt'])).toEqual(['1', '1', '1']);
});

test('a message that arrives just as a run gives up the lock is delivered by that run', async () => {
  const [line, target] = await Promise.all([testLine(), testTarget()]);
  const queue = await line.createQueue('orders', { target: { url: target.url } });
  const runtime = testRuntime(line, IN_LAMBDA);
  const release = LeaderLock.prototype.release;
  const spy = vi.spyOn(LeaderLock.prototype, 'release').mockImplementationOnce(async function () {
    await until(async () => (await queue.workers()).length === 0);
    await queue.enqueue('late');
    await wakeIfIdle(runtime, queue);
    await release.call(this);
  });
  onTestFinished(() => spy.mockRestore());
  await queue.enqueue('first');
  await deliveryHandler(runtime, LINGER_MS)({}, lambdaContext());
  expect(target.texts()).toEqual(['first', 'late']);
  expect(await new LeaderLock(line.stores).holder()).toBeUndefined();
});
