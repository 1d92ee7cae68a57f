import fc from 'fast-check';
import { expect, test } from 'vitest';
import { table, visible } from '../../lib/cli/shell/output.ts';

test('nothing that drives a terminal gets through', () => {
  expect(visible('\x1b[2J\x9b1m\x07\r\n\u202eé')).toBe('\\u001b[2J\\u009b1m\\u0007\\r\\n\\u202eé');
});

test('JSON means the same once it is made visible', () => {
  const property = fc.property(fc.string({ unit: 'binary' }), (text) => {
    expect(JSON.parse(visible(JSON.stringify(`\x9b${text}`)))).toBe(`\x9b${text}`);
  });
  fc.assert(property, { seed: 1 });
});

test('a table lines up wide characters and numbers, and leaves out an empty column', () => {
  const rows = [
    { group: '注文', unused: undefined, n: 1200, note: 'a\tb' },
    { group: undefined, unused: undefined, n: 7, note: 'c' },
  ];
  expect(table(rows)).toEqual(['GROUP      N  NOTE', '注文   1,200  a\\tb', '-          7  c']);
});
