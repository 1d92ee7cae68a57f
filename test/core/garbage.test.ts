import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';

/** Whether a process that holds so many MiB, and grows by so many, gets a full collection within a time. */
async function isCollected({ held, growth, withinMs }) {
  const program = `
    import { constants, PerformanceObserver } from 'node:perf_hooks';
    import { setTimeout as sleep } from 'node:timers/promises';
    import { limitGarbage } from ${JSON.stringify(new URL('../../lib/core/garbage.ts', import.meta.url))};
    globalThis.buffers = [Buffer.allocUnsafeSlow(${held} * 2 ** 20)];
    gc();
    await sleep(50);
    let collected = false;
    new PerformanceObserver((list) => {
      collected ||= list.getEntries().some(({ detail }) => detail.kind === constants.NODE_PERFORMANCE_GC_MAJOR);
    }).observe({ type: 'gc' });
    limitGarbage();
    buffers.push(Buffer.allocUnsafeSlow(${growth} * 2 ** 20));
    await sleep(50);
    limitGarbage();
    for (let ms = 0; ms < ${withinMs} && !collected; ms += 10) await sleep(10);
    console.log(String(collected));`;
  const args = ['--expose-gc', '--no-memory-reducer', '--import', 'tsx', '--input-type=module', '--eval', program];
  return JSON.parse((await promisify(execFile)(process.execPath, args)).stdout);
}

test('a small process is collected after less growth than V8 would wait for', async () => {
  expect(await isCollected({ held: 1, growth: 30, withinMs: 20_000 })).toBe(true);
});

test.for([
  ['little growth', { held: 1, growth: 10 }],
  ['growth that is small beside what the process holds', { held: 300, growth: 30 }],
])('%s is left to V8', async ([, sizes]) => {
  expect(await isCollected({ ...sizes, withinMs: 300 })).toBe(false);
});
