import { hash } from 'node:crypto';
import { readdirSync, readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { age, repair, scaleTop, textOfBase64 } from '../../lib/dashboard/browser/index.ts';
import { apiRoutes } from '../../lib/http/api.ts';
import { testApi } from '../http/fixture.ts';

const FOLDER = 'lib/dashboard/browser';

test('the page needs no token, and its policy allows only its own script, style and origin', async () => {
  const { call } = await testApi();
  const { body, headers } = await call('GET /dashboard', { token: null });
  const policy = headers.get('content-security-policy');
  for (const tag of ['script', 'style']) {
    const [, content] = new RegExp(`<${tag}[^>]*>(.*?)</${tag}>`, 's').exec(body);
    expect(policy).toContain(`${tag}-src 'sha256-${hash('sha256', content, 'base64')}';`);
  }
  expect(policy).toMatch(/^default-src 'none';.*connect-src 'self';.*require-trusted-types-for 'script'$/);
  expect((await call('GET /', { token: null })).status).toBe(200);
});

test("the browser's files hold only what the page's script can carry", () => {
  const index = readFileSync(`${FOLDER}/index.ts`, 'utf8');
  for (const file of readdirSync(FOLDER).filter((name) => name !== 'index.ts')) {
    const source = readFileSync(`${FOLDER}/${file}`, 'utf8');
    const starts = source.split('\n').filter((line) => /^\w/.test(line));
    const allowed = /^(import type |import \{.*\} from '\.\/|(export )?(interface|type) |export (async )?function )/;
    expect(starts.filter((line) => !allowed.test(line) || /^import \{.* as /.test(line))).toEqual([]);
    expect(index.includes(`'./${file}'`), file).toBe(source.includes('export function'));
  }
});

test('the button for each command has a route', () => {
  const actions = [
    ...['resume', 'retry', 'redrive'].map((verb) => repair(verb, '{queue}')),
    ...['release', 'retry', 'skip', 'redrive', 'discard'].map((verb) => repair(verb, '{queue}', '{id}')),
  ];
  const posts = apiRoutes()
    .filter(({ method }) => method === 'POST')
    .map(({ path }) => path);
  expect(posts).toEqual(expect.arrayContaining(actions.map(({ path }) => path)));
});

test('ages, scales and previews read well at their edges', () => {
  expect([0, 999, 61_000, 3_600_000, 90_061_000].map(age)).toEqual(['0s', '0s', '1m 1s', '1h', '1d 1h']);
  expect([1, 3, 10, 11, 999, 1_000_001].map(scaleTop)).toEqual([2, 4, 10, 12, 1000, 1_200_000]);
  const cut = Buffer.from('aé').subarray(0, 2).toString('base64');
  expect([textOfBase64(cut, true), textOfBase64(cut, false)]).toEqual(['a', undefined]);
});
