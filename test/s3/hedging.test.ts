import { expect, onTestFinished, test, vi } from 'vitest';
import { S3Requests } from '../../lib/s3/connection.ts';
import { HEDGE_HEADER, Hedging } from '../../lib/s3/hedging.ts';
import { setUp } from './fixture.ts';

const BYTES = Buffer.from('the bytes');
const isHedge = ({ headers }) => HEDGE_HEADER in headers;
const never = () => new Promise(() => {});

/** Makes requests that each take `ms`, and gives the times at which they were hedged. */
function simulated() {
  vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout', 'setImmediate', 'performance'] });
  onTestFinished(() => void vi.useRealTimers());
  const hedging = new Hedging();
  const request = (ms, { times = 1, bytes = 0 } = {}) => {
    const hedges = [];
    for (let left = times; left > 0; left--) {
      const start = performance.now();
      const stop = hedging.watch(bytes, () => hedges.push(Math.floor((performance.now() - start) / 10) * 10));
      vi.advanceTimersByTime(ms);
      stop(true);
    }
    return hedges;
  };
  return { hedging, request };
}

test('a request is hedged at twice the usual time of its size, and at most twice', () => {
  const { request } = simulated();
  expect(request(1000)).toEqual([100, 200]);
  expect(request(30, { times: 200 })).toEqual([]);
  expect(request(1000)).toEqual([60, 120]);
  expect(request(200, { bytes: 2 ** 21 })).toEqual([]);
});

test('a slow request that finds no hedge left gets one when later requests have earned it', () => {
  const { hedging, request } = simulated();
  request(1000);
  const hedge = vi.fn();
  hedging.watch(0, hedge);
  vi.advanceTimersByTime(300);
  expect(hedge).not.toHaveBeenCalled();
  request(10, { times: 12 });
  vi.advanceTimersByTime(110);
  expect(hedge).toHaveBeenCalledOnce();
});

test('an S3 that has become slow altogether is soon left alone', () => {
  const { request } = simulated();
  request(30, { times: 200 });
  expect(request(1000, { times: 8 }).length).toBeGreaterThan(0);
  expect(request(1000, { times: 100 })).toEqual([]);
});

test('hedges stay under a tenth of the requests, however many are slow', () => {
  const { request } = simulated();
  const hedges = Array.from({ length: 1000 }, (_, index) => request(index % 3 === 0 ? 1000 : 30)).flat();
  expect(hedges.length).toBeGreaterThan(50);
  expect(hedges.length).toBeLessThan(100);
});

test('hedges begin again some time after a hold', () => {
  const { hedging, request } = simulated();
  hedging.hold();
  expect(request(1000)).toEqual([]);
  request(30, { times: 400 });
  expect(request(1000)).toEqual([60, 120]);
});

test('the hedges of a large PUT leave a slow link to its first try in time', async () => {
  vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout', 'setImmediate', 'performance'] });
  onTestFinished(() => void vi.useRealTimers());
  const [bytes, bytesPerMs] = [2 ** 21, 300];
  const sending = new Set();
  const send = ({ request }) =>
    new Promise((resolve, reject) => {
      const put = { left: bytes, resolve };
      sending.add(put);
      request('put').abortSignal.onabort = () => sending.delete(put) && reject(new Error('aborted'));
    });
  const s3 = new S3Requests('bucket', { config: { requestHandler: {} } });
  const outcome = s3.call({ silenceMs: Infinity, hedge: { kind: 'put', bytes } }, send).catch(({ code }) => code);
  for (let ms = 0; ms < 11_000; ms += 100) {
    await vi.advanceTimersByTimeAsync(100);
    for (const put of sending) {
      put.left -= (100 * bytesPerMs) / sending.size;
      if (put.left <= 0) put.resolve('stored');
    }
  }
  expect(await outcome).toBe('stored');
  expect(s3.counters).toMatchObject({ put: 1, hedge: 2 });
});

test('a PUT and a GET that get no answer are answered by their hedges', async () => {
  const { proxy, payloads, folder } = await setUp();
  proxy.takeHedges();
  proxy.onRequest((request) => (isHedge(request) ? undefined : never()));
  await payloads.put(`${folder}a`, BYTES, {}, { hedged: true });
  expect(await payloads.get(`${folder}a`, {}, { start: 4, end: 9 })).toEqual(Buffer.from('bytes'));
  expect(payloads.counters.hedge).toBeGreaterThanOrEqual(2);
});

test('a PUT that its hedge has passed is not aborted, and a hedge that finds the object stored is an answer', async () => {
  const s3 = new S3Requests('bucket', { config: { requestHandler: {} } });
  const signals = [];
  await s3.call({ hedge: { kind: 'put', bytes: 1 } }, async ({ request, isHedge }) => {
    signals.push(request('put').abortSignal);
    if (!isHedge) await never();
  });
  expect(signals[0].aborted).toBe(false);

  const { proxy, payloads, folder } = await setUp();
  proxy.takeHedges();
  proxy.onRequest(async (request, forward) => void (isHedge(request) || (await forward().then(never))));
  await payloads.put(`${folder}a`, BYTES, {}, { hedged: true });
  expect(proxy.requests.map(({ headers }) => headers['if-none-match']).slice(0, 2)).toEqual([undefined, '*']);
  expect(payloads.counters.put).toBe(1);
});

test.each([
  ['a PUT whose key may get other bytes', async () => false],
  [
    'any request after S3 has asked to slow down',
    async ({ proxy, payloads, folder }) => {
      proxy.fail(503, { times: 1 });
      await payloads.put(`${folder}first`, BYTES);
      return true;
    },
  ],
])('%s is not hedged', async (_, prepare) => {
  const fixture = await setUp();
  const { proxy, payloads, folder } = fixture;
  const hedged = await prepare(fixture);
  proxy.takeHedges();
  proxy.delay(400);
  await payloads.put(`${folder}a`, BYTES, {}, { hedged });
  expect(payloads.counters.hedge).toBe(0);
});
