import { expect, onTestFinished, test, vi } from 'vitest';
import { within } from '../../lib/core/deadline.ts';
import { ServerClock } from '../../lib/zookeeper/clock.ts';
import type { Clock } from '../../lib/zookeeper/index.ts';
import { client, proxiedClient, set } from './fixtures.ts';

const DAY_MS = 86_400_000;

/** The server runs on this machine, so its time is the real `Date.now()`. */
function expectToHold(clock: Clock, shiftMs = 0) {
  expect(clock.earliest()).toBeLessThanOrEqual(vi.getRealSystemTime() + shiftMs);
  expect(vi.getRealSystemTime() + shiftMs).toBeLessThanOrEqual(clock.latest());
  expect(clock.latest() - clock.earliest()).toBeLessThan(10_000);
}

test('the clock works before there is a root', async () => {
  expectToHold(await client().clock());
});

test('concurrent callers share one write, which outlives the one that gives up', async () => {
  const { zk, other, proxy } = await proxiedClient();
  proxy.silence();
  const impatient = zk.clock(within(20));
  const patient = Promise.all([zk.clock(), zk.clock(), zk.clock()]);
  await expect(impatient).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  proxy.up();
  for (const clock of await patient) expectToHold(clock);
  expect((await other.stat('/clock'))?.version).toBe(1);
});

test("the clock follows ZooKeeper's time forwards from any commit, and does not follow it back", async () => {
  const { zk, proxy } = await proxiedClient();
  const clock = await zk.clock();
  for (const shiftMs of [3 * DAY_MS, -DAY_MS]) {
    proxy.shiftTime(shiftMs);
    await zk.commit([set('/')]);
    expect(Math.abs(clock.earliest() - Date.now() - 3 * DAY_MS)).toBeLessThan(2_000);
  }
});

test('a jump of the local clock costs a write, and does not move the answer', async () => {
  const { zk, other } = await proxiedClient();
  const clock = await zk.clock();
  onTestFinished(() => void vi.useRealTimers());
  vi.setSystemTime(Date.now() + 5 * DAY_MS);
  expectToHold(clock);
  expectToHold(await zk.clock());
  expect((await other.stat('/clock'))?.version).toBe(2);
});

test('bounds are trusted while they are close and recent, and a slow write does not loosen them', () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const clock = new ServerClock();
  const write = (mtime: number, tookMs: number) => clock.learn(mtime, performance.now() - tookMs);
  expect(clock.trusted()).toBe(false);
  write(5_000, 900);
  expect([clock.earliest(), clock.latest(), clock.trusted()]).toEqual([5_000, 5_901, false]);
  write(5_400, 2);
  write(5_000, 900);
  expect([clock.earliest(), clock.latest(), clock.trusted()]).toEqual([5_400, 5_403, true]);
  vi.advanceTimersByTime(29_000);
  expect([clock.earliest(), clock.latest(), clock.trusted()]).toEqual([34_394, 34_409, true]);
  vi.advanceTimersByTime(2_000);
  expect(clock.trusted()).toBe(false);
});
