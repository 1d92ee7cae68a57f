import { createHash, randomBytes } from 'node:crypto';
import { expect, onTestFinished, test } from 'vitest';
import { deliverToTargets } from '../../lib/push/targets.ts';
import { testLine, until } from '../harness/line.ts';
import { testRuntime } from './runtime.ts';
import { listen } from './target.ts';

const MIB = 1024 * 1024;

test('a body of 1 GiB goes from S3 to its target unchanged, in flat memory', async () => {
  const line = await testLine();
  let received;
  let peak = 0;
  const target = await listen(async (request, response) => {
    const hash = createHash('sha256');
    for await (const chunk of request) hash.update(chunk);
    received = hash.digest('hex');
    response.end();
  });
  const queue = await line.createQueue('large', { target: { url: target.url, timeoutMs: 240_000 } });
  const sent = createHash('sha256');
  async function* body() {
    for (let count = 0; count < 1024; count++) {
      const chunk = randomBytes(MIB);
      sent.update(chunk);
      yield chunk;
    }
  }
  await queue.enqueue(body());

  const before = process.memoryUsage.rss();
  const stop = new AbortController();
  const delivering = deliverToTargets(testRuntime(line), { signal: stop.signal });
  onTestFinished(() => {
    stop.abort();
    return delivering;
  });
  await until(() => {
    peak = Math.max(peak, process.memoryUsage.rss());
    return received;
  }, 240_000);
  console.log(`Memory grew by ${Math.round((peak - before) / MIB)} MiB, to ${Math.round(peak / MIB)} MiB`);
  expect(received).toBe(sent.digest('hex'));
  expect(peak - before).toBeLessThan(150 * MIB);
}, 480_000);
