import fc from 'fast-check';
import { expect, test } from 'vitest';
import { checkOptions } from '../../lib/client/prepare.ts';
import { LIMITS } from '../../lib/core/limits.ts';
import { messageOptionsSchema } from '../../lib/core/options.ts';
import { draftOf } from '../../lib/producer/draft.ts';

const TEXTS = [
  ...['', ' a', 'a\n', '\uD800', '__proto__'],
  ...[128, 255, 256, 512, 4095].flatMap((size) => ['a'.repeat(size), 'a'.repeat(size + 1), 'é'.repeat(size >> 1)]),
  ...[128, 256, 512].map((size) => `${'é'.repeat(size / 2)}a`),
];
const attributes = (count: number) => Object.fromEntries(Array.from({ length: count }, (_, name) => [name, '']));
const VALUES = [
  ...[undefined, null, true, [], {}, new Map(), new Date(0), new Date(Number.NaN)],
  ...[-1, 0, 1.5, 9, 10, LIMITS.delayMs, LIMITS.delayMs + 1, Number.NaN, Infinity],
  ...[attributes(32), attributes(33), { a: 1 }, { a: undefined }, { name: 'a' }, { name: 'a', member: 'b', c: 'd' }],
  ...TEXTS.flatMap((text) => [
    text,
    { [text]: '' },
    { a: text },
    { name: text, member: 'b' },
    { name: 'a', member: text },
  ]),
];
const NAMES = [...Object.keys(messageOptionsSchema.shape), 'grup', 'constructor'];

function accepts(check: () => unknown) {
  try {
    check();
    return true;
  } catch (error) {
    expect(error.code).toBe('INVALID_INPUT');
    return false;
  }
}

function expectAgreement(options: object) {
  const label = JSON.stringify(options).slice(0, 200);
  expect(
    accepts(() => checkOptions(options)),
    label,
  ).toBe(accepts(() => draftOf('', options)));
}

test('the client refuses exactly the options that the library refuses', () => {
  for (const name of NAMES) for (const value of VALUES) expectAgreement({ [name]: value });
  expectAgreement({ delayMs: 0, deliverAt: new Date(0) });
  const several = fc.dictionary(fc.constantFrom(...NAMES), fc.constantFrom(...VALUES), { maxKeys: 3 });
  fc.assert(fc.property(several, expectAgreement), { seed: 1, numRuns: 500 });
});

test('a time may be text, and is at most 366 days ahead', () => {
  expect(checkOptions({ deliverAt: '31 Jan 2020 10:00 +01:00' })).toEqual({ deliverAt: '2020-01-31T09:00:00.000Z' });
  expect(() => checkOptions({ deliverAt: '2020-01-31 09:00' })).toThrow('ambiguous');
  expect(() => checkOptions({ deliverAt: new Date(Date.now() + LIMITS.delayMs + 60_000) })).toThrow('366 days');
});
