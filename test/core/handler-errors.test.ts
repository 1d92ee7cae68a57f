import { runInNewContext } from 'node:vm';
import { expect, test } from 'vitest';
import { describeFailure, PermanentError } from '../../lib/core/handler-errors.ts';
import { LIMITS } from '../../lib/core/limits.ts';

const circle = Object.assign(new Error('Round'), { cause: undefined as unknown });
circle.cause = new Error('and round', { cause: circle });

test.each([
  ['an error with no message', new RangeError(), 'RangeError'],
  ['a code', Object.assign(new Error('Declined'), { code: 'card_expired' }), 'Declined (card_expired)'],
  ['an AggregateError', new AggregateError([new Error('One'), 'Two']), 'AggregateError: One: Two'],
  ['a cause that the message repeats', new Error('Failed: gone', { cause: new Error('gone') }), 'Failed: gone'],
  ['causes in a circle', circle, 'Round: and round'],
  ['an error from another realm', runInNewContext('new Error("Far")'), 'Far'],
  ['a plain object', { status: 502, body: { id: 1n } }, '{ status: 502, body: { id: 1 } }'],
  ['a Response', new Response(null, { status: 503 }), expect.stringMatching(/^Response .*status: 503/)],
  ['nothing', undefined, 'undefined'],
  ['an error without a stack', Object.assign(new Error('Bare'), { stack: undefined }), 'Bare'],
  ['an object with a text of its own', { toString: () => 'Quota used up' }, 'Quota used up'],
  ['bytes', Buffer.from('No such file'), 'No such file'],
  [
    'more causes than are kept',
    [...'abcdefgh'].reduceRight((cause, text) => new Error(text, { cause }), new Error('z')),
    'a: b: c: d: e: f: … [cut]',
  ],
  [
    'a value that cannot be read',
    new Proxy({}, { get: () => Promise.any.call(1) }),
    expect.stringContaining('no text'),
  ],
])('the text says what was thrown: %s', (_, thrown, text) => {
  expect(describeFailure(thrown).error).toEqual(text);
});

test('a long message is cut with a mark, and leaves room for its cause and the frames', () => {
  const { error, stack } = describeFailure(new Error('x'.repeat(1e6), { cause: new Error('The cause') }));
  expect(error).toMatch(/^x+… \[cut\]: The cause$/);
  expect(error.length).toBeLessThanOrEqual(LIMITS.errorChars);
  expect(stack).toContain('handler-errors.test.ts');
});

test('a subclass of PermanentError matches only its own errors', () => {
  class BadAddress extends PermanentError {}
  expect([new BadAddress() instanceof PermanentError, new PermanentError() instanceof BadAddress]).toEqual([
    true,
    false,
  ]);
});
