import { afterEach, expect, test, vi } from 'vitest';
import { retryAfterMs } from '../../lib/push/headers.ts';

const NOW = Date.UTC(2026, 10, 6, 8, 49, 0);

afterEach(() => vi.unstubAllEnvs());

test.each([
  ['120', 120_000],
  [' 1.5 ', 1500],
  ['Fri, 06 Nov 2026 08:49:37 GMT', 37_000],
  ['Friday, 06-Nov-26 08:49:37 GMT', 37_000],
  ['Fri Nov  6 08:49:37 2026', 37_000],
  ['fri, 06 nov 2026 08:49:37 gmt', 37_000],
  ['9'.repeat(400), 86_400_000],
])('Retry-After %j is honoured, in any time zone', (value, ms) => {
  vi.stubEnv('TZ', 'Asia/Tokyo');
  expect(retryAfterMs({ 'retry-after': value }, NOW)).toBe(ms);
});

test.each([undefined, '', '0', '-5', 'soon', 'in 2030', 'Fri, 06 Nov 2026 08:00:00 GMT'])(
  "Retry-After %j leaves the delay to the queue's own back-off",
  (value) => expect(retryAfterMs({ 'retry-after': value }, NOW)).toBeUndefined(),
);

test("a date is measured on the target's clock", () => {
  const headers = { date: 'Mon, 02 Nov 2026 10:00:00 GMT', 'retry-after': 'Mon, 02 Nov 2026 10:00:30 GMT' };
  expect(retryAfterMs(headers, NOW)).toBe(30_000);
});
