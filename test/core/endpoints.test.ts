import { expect, test } from 'vitest';
import { isLinkLocal, parseGroupFrom, sourceSchema, targetSchema } from '../../lib/core/endpoints.ts';

// These are all pure functions: no address in this file is ever connected to or looked up.

test.each([
  '169.254.169.254',
  '169.254.0.1.',
  '2852039166',
  '0xA9FEA9FE',
  '0251.0376.0251.0376',
  '169.254.43518',
  '::ffff:169.254.169.254',
  '[0:0:0:0:0:FFFF:A9FE:A9FE]',
  '::169.254.170.2',
  '64:ff9b::a9fe:a9fe',
  '2002:a9fe:a9fe::1',
  'fe80::1%eth0',
  '[febf::1]',
  'fd00:ec2::254',
  '100.100.100.200',
  'Metadata.Google.Internal.',
])('%s is link-local or a metadata service', (host) => {
  expect(isLinkLocal(host)).toBe(true);
});

test.each([
  'example.com',
  'metadata.example.com',
  '127.0.0.1',
  '10.0.0.8',
  '169.253.255.255',
  '169.255.0.0',
  '::1',
  '::ffff:10.0.0.8',
  '[2001:db8::a9fe:a9fe]',
  'fec0::1',
])('%s is not', (host) => {
  expect(isLinkLocal(host)).toBe(false);
});

test.each([
  [{ url: 'http://0xa9fea9fe/' }, 'link-local'],
  [{ url: 'ftp://example.com' }, 'http'],
  [{ url: 'example.com' }, 'http'],
  [{ url: 'https://me:secret@example.com' }, 'password'],
  [{ headers: { 'X-A': 'one\r\ntwo' } }, 'one line'],
  [{ headers: { 'a b': 'c' } }, 'not a header name'],
  [{ headers: { 'Webhook-Signature': 'c' } }, 'sets itself'],
  [{ headers: { a: '1', A: '2' } }, 'twice'],
  [{ headers: { a: 'x'.repeat(9000) } }, '8192'],
])('a bad target is refused, with the reason (%#)', (target, reason) => {
  expect(targetSchema.safeParse({ url: 'https://example.com', ...target }).error.issues[0].message).toContain(reason);
});

test.each([
  ['X-GitHub-Event', { header: 'x-github-event' }],
  ['header:Tenant', { header: 'tenant' }],
  [' Header: X-Tenant ', { header: 'x-tenant' }],
  ['$.a.b', { path: ['a', 'b'] }],
  ['json:a.b', { path: ['a', 'b'] }],
  ['json:$.a', { path: ['a'] }],
  ['json:order-id', { path: ['order-id'] }],
  ['repository.full_name', { path: ['repository', 'full_name'] }],
  ["$.items[0]['a.b']", { path: ['items', '0', 'a.b'] }],
])('groupFrom %j is understood', (setting, meaning) => {
  expect(parseGroupFrom(setting)).toEqual(meaning);
});

test.each(['customer', 'body.id', 'headers.x-tenant', 'query:a', 'header:', 'json:', '$', '$..id', '$.a[*]', ''])(
  'groupFrom %j is refused, with the forms to use',
  (groupFrom) => {
    const { error } = sourceSchema.safeParse({ provider: 'github', secretEnv: 'BUCKETLINE_SOURCE_A', groupFrom });
    expect(error.issues[0].message).toMatch(/header:.*\$\./);
  },
);

test('a source can name no variable but its own kind', () => {
  expect(sourceSchema.safeParse({ provider: 'github', secretEnv: 'BUCKETLINE_ADMIN_TOKEN' }).success).toBe(false);
});
