import fc from 'fast-check';
import { expect, test } from 'vitest';
import { pairParser, parseDate, parseDuration, parseInteger } from '../../lib/cli/shell/flags.ts';
import { formatDuration } from '../../lib/cli/shell/output.ts';

test.each([
  ['250', 250],
  ['250ms', 250],
  ['90s', 90_000],
  ['1h30m', 5_400_000],
  [' 1H 30M ', 5_400_000],
  ['1 hour, 30 minutes', 5_400_000],
  ['1.5h', 5_400_000],
  ['2 weeks', 1_209_600_000],
  ['0', 0],
])('the duration %j is %d ms', (typed, ms) => {
  expect(parseDuration(typed)).toBe(ms);
});

test.each(['', 'soon', '1h30', '-5s', '1,5h', '1.5', '3 months', '1M', '5s!', '1e3s', '01:30'])(
  'the duration %j is refused, not guessed at',
  (typed) => expect(() => parseDuration(typed)).toThrow(/duration such as|minutes or months/),
);

test('a duration that is printed can be typed again', () => {
  const property = fc.property(fc.nat(400 * 86_400_000), (ms) => parseDuration(formatDuration(ms)) === ms);
  fc.assert(property, { seed: 1 });
});

test.each([
  '2027-03-01T09:00Z',
  '2027-03-01t09:00:00.000z',
  '2027-03-01 09:00:00 UTC',
  '2027-03-01 10:00:00+01',
  '2027-03-01 14:30:00 +0530',
  '2027-02-28T23:00-10:00',
  '2027/3/1 9:00 gmt',
  '1 Mar 2027 10:00 UTC+1',
  '01-MAR-2027 09:00Z',
  'March 1st, 2027 at 9:00 am UTC',
  'Mar 1, 2027, 12:00 PM +03:00',
  'Mon, 01 Mar 2027 09:00:00 GMT',
  'Mon Mar  1 09:00:00 UTC 2027',
])('%j is nine in the morning, UTC, on 1 March 2027', (typed) => {
  expect(parseDate(typed)).toEqual(new Date('2027-03-01T09:00:00Z'));
});

test('a day with a zone is its midnight, and a time may be relative', () => {
  expect(parseDate('2027-03-01 UTC')).toEqual(new Date('2027-03-01T00:00:00Z'));
  const before = Date.now();
  const moments = [parseDate('2h ago').getTime() + 7_200_000, parseDate('in 90 minutes').getTime() - 5_400_000];
  for (const moment of moments) expect(moment >= before && moment <= Date.now()).toBe(true);
});

test.each([
  ['2027-03-01T09:00', /time zone/],
  ['2027-03-01', /time zone/],
  ['2027-03-01 09:00 IST', /time zone/],
  ['01/03/2027 09:00 UTC', /either way round/],
  ['2027-02-30T09:00Z', /no such day/],
  ['2027-03-01T25:00Z', /no such day/],
  ['1 Foo 2027 UTC', /no such day/],
  ['2027-03-01 at noon UTC', /Give a time such as/],
  ['2h', /Give a time such as/],
])('the time %j is refused with its cause', (typed, cause) => {
  expect(() => parseDate(typed)).toThrow(cause);
});

test.each(['', '1.5', '1,000', '0x10', '-1', '5x'])('%j is not a whole number', (typed) => {
  expect(() => parseInteger(typed)).toThrow(/whole number/);
});

test('a pair keeps the separators in its value, and a name is given once', () => {
  const parse = pairParser('=');
  expect(parse('b=', parse('a=x=y'))).toEqual({ a: 'x=y', b: '' });
  expect(() => parse('a=2', { a: '1' })).toThrow(/twice/);
  expect(() => parse('a')).toThrow(/name=value/);
});
