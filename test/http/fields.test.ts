import fc from 'fast-check';
import { expect, test } from 'vitest';
import { instant } from '../../lib/http/pipeline/fields.ts';
import { measureJson, parseJson, pathOf, queryOf } from '../../lib/http/pipeline/request.ts';

test.each([
  '2030-01-31T09:00:00Z',
  '2030-01-31t09:00:00z',
  '2030-01-31 09:00Z',
  '2030-01-31 09:00:00 UTC',
  '2030-01-31T09:00:00,000400Z',
  '2030-01-31T14:30:00+05:30',
  '2030-01-31T14:30:00+0530',
  '2030-01-31T14:30:00 05:30',
  '2030-01-31 14:30:00  0530',
  '2030-01-31 10:00:00+01',
  'Thu, 31 Jan 2030 09:00:00 GMT',
  '2030/01/31 10:00 +01:00',
  ' 2030-01-30T23:00:00-10:00\n',
])('%j is the same instant', (text) => {
  expect(instant.parse(text)).toEqual(new Date('2030-01-31T09:00:00Z'));
});

test.each([
  ['2030-01-31T09:00:00', 'ambiguous'],
  ['2030-01-31 09:00', 'ambiguous'],
  ['2030-01-31', 'ambiguous'],
  ['2030-02-30T09:00Z', 'no such day'],
  ['2030-13-01T09:00Z', 'no such day'],
  ['2030-01-31T25:00Z', 'no such day'],
  ['01/02/2030', 'either way round'],
  ['1896080400', 'ISO 8601'],
])('%j is refused, with the reason', (text, reason) => {
  expect(instant.safeParse(text).error.issues[0].message).toContain(reason);
});

test('any text survives as the name or value of an attribute in a query', () => {
  const text = fc.string({ unit: 'binary' }).filter((each) => each !== '__proto__');
  const property = fc.property(text, text, (name, value) => {
    const rawQueryString = new URLSearchParams([[`attribute.${name}`, value]]).toString();
    expect(Object.entries(queryOf({ rawQueryString }).attribute)).toEqual([[name, value]]);
  });
  fc.assert(property, { seed: 1 });
});

test('a path is decoded once, whichever gateway passed it on', () => {
  const encoded = '/a/50%25';
  const v2 = (rawPath, domainName) => ({ version: '2.0', rawPath, requestContext: { stage: '$default', domainName } });
  expect(pathOf({ path: encoded, requestContext: { stage: 'a', domainName: 'rest.test' } })).toBe(encoded);
  expect(pathOf(v2('/a/50%', 'http-api.test'))).toBe(encoded);
  expect(pathOf(v2(encoded, 'id.lambda-url.region.test'))).toBe(encoded);
});

test('brackets and quotes inside strings do not count as nesting', () => {
  const value = { a: `\\"${'['.repeat(100)}\\`, b: '{'.repeat(100) };
  expect(() => measureJson(Buffer.from(JSON.stringify(value)))).not.toThrow();
  expect(parseJson(Buffer.from(JSON.stringify(value)))).toEqual(value);
});
