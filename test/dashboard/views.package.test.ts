import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { build } from 'esbuild';
import { expect, test } from 'vitest';
import { BUNDLING } from '../../infra/aws/bundle.ts';
import { HOUR_MS } from '../../lib/core/limits.ts';
import { createToken, revokeToken } from '../../lib/http/pipeline/tokens.ts';
import { inGroups, untilEmpty, untilStats } from '../admin/diagnosis-fixture.ts';
import { testFolder } from '../harness/cli.ts';
import {
  confirm,
  expectAccessible,
  HTML,
  says,
  shows,
  signedIn,
  testStage,
  useChromium,
  withBlocked,
  withDeadLetters,
} from './fixture.ts';

useChromium();

test('the list of queues agrees with why, and puts those in trouble first', async () => {
  const { line, url } = await testStage();
  await withDeadLetters(line, 3);
  await line.createQueue('a-quiet');
  const hung = await line.createQueue('pdfs');
  await hung.enqueue('x');
  await hung.lease({ leaseMs: HOUR_MS });
  // A lease counts as hung after a minute, which is too long to wait.
  const [{ ledger }] = (await line.queues.current('pdfs')).partitions;
  await ledger.change({}, async (change) => {
    const [backlog] = change.ledger.backlogs;
    backlog.lease = { ...backlog.lease, since: backlog.lease.since - HOUR_MS };
    change.changed = true;
  });
  const hooks = await line.createQueue('webhooks', { target: { url: 'http://127.0.0.1:1/' } });
  await hooks.enqueue('x');
  await hooks.fail((await hooks.lease())[0].lease, { error: '502', retryAfterMs: HOUR_MS });

  const page = await signedIn(url);
  await shows(page, /pdfs.*Hung.*webhooks.*Target failing.*orders.*Dead letters.*a-quiet.*Idle/s, 'tbody');
  for (const name of ['pdfs', 'webhooks']) await shows(page, (await line.queue(name).why()).summary);
  await expectAccessible(page);
});

test('schedules show their next times, limits what waits for them, and the other tabs their rows', async () => {
  const { line, url } = await testStage();
  const queue = await line.createQueue('q', { ordering: 'group', rateLimit: { count: 1, perMs: HOUR_MS } });
  await queue.schedule('new-year', { cron: '30 2 1 1 *', timeZone: 'Asia/Tokyo', group: 'g' });
  await queue.enqueueBatch(inGroups(3));
  await queue.pause({ group: HTML });
  queue.consume(() => {});
  await untilStats(queue, { waiting: 2, inFlight: 0 });
  const page = await signedIn(url, { at: '#/queues/q' });
  const open = async (tab, text) => {
    await page.getByRole('link', { name: tab }).click();
    await shows(page, text, '.contents');
    await expectAccessible(page);
  };
  await open('Schedules', /new-year\s+30 2 1 1 \*\s+Asia\/Tokyo.*(Jan 1, \d+, 02:30:00 GMT\+9\s*){5}/s);
  await open('Limits', /rateLimit\s+The queue\s+1 start in 3,600,000 ms\s+Reached.*Messages wait for rateLimit/s);
  expect(await confirm(page, 'Resume', page.locator('.contents'))).toContain(HTML);
  await says(page, 'Resumed.');
  expect((await queue.stats()).pausedGroups).toBeUndefined();
  await open('Workers', String(process.pid));
  await open('History', /Resume.*Pause.*Schedule/s);
});

test('the chart follows what is enqueued, finished and failed', async () => {
  const { line, url } = await testStage();
  const queue = await line.createQueue('q', { ordering: 'none', retryDelayMs: 1 });
  const page = await signedIn(url, { at: '#/queues/q' });
  await shows(page, /Enqueued\s+0\s+Finished\s+0\s+Failed\s+0/);
  await queue.enqueueBatch(inGroups(30));
  queue
    .consume(({ group, attempt }) => group === 'g0' && attempt < 3 && Promise.reject(new Error('No')))
    .on('failed', () => {});
  await untilEmpty(queue);
  await shows(page, /Enqueued\s+30\s+Finished\s+30\s+Failed\s+2/);
  for (const series of ['enqueued', 'finished', 'failedAttempts']) {
    const points = await page.locator(`polyline.${series}`).getAttribute('points');
    expect(Math.min(...points.split(' ').map((point) => Number(point.split(',')[1]))), series).toBeLessThan(100);
  }
});

test("the Lambda bundle's page finds a fan-in, and shows who is missing and who failed", async () => {
  const stage = await testStage();
  const { outputFiles } = await build({ ...BUNDLING, entryPoints: ['lib/dashboard/page.ts'] });
  const file = join(testFolder(), 'page.mjs');
  await writeFile(file, outputFiles[0].contents);
  const { page: body, headers } = await (await import(file)).dashboardPage('/dashboard');
  stage.intercept = (request) => (request === 'GET /prod/dashboard' ? { statusCode: 200, headers, body } : undefined);
  await stage.line.createQueue('reports');
  await stage.line.createFanIn('other', { parties: 2, queue: 'reports' });
  const fanIn = await stage.line.createFanIn('sales 100%', { parties: ['eu', 'us', 'asia'], queue: 'reports' });
  await fanIn.arrive('eu');
  await fanIn.arrive('us', { failed: true });

  const page = await signedIn(stage.url);
  await page.getByRole('link', { name: 'Fan-ins' }).click();
  await page.getByLabel('Filter fan-ins').fill('sales');
  await shows(page, /^\s*sales 100%\s+Waiting\s+2 of 3 arrived/, 'tbody');
  await expectAccessible(page);
  await page.getByRole('link', { name: 'sales 100%' }).click();
  await shows(page, /Missing\s+asia\s+Failed\s+us\s+Arrived\s+eu/);
  await expectAccessible(page);
  await page.getByRole('link', { name: 'All fan-ins' }).click();
  expect(await page.getByLabel('Filter fan-ins').inputValue()).toBe('sales');
});

test('a queue that is deleted while its page is open leaves one message', async () => {
  const { line, url } = await testStage();
  await (await line.createQueue('orders')).enqueue('x');
  const page = await signedIn(url, { at: '#/queues/orders' });
  await shows(page, /Waiting\s+1/);
  await line.deleteQueue('orders');
  await shows(page, /^There is no queue "orders"\s+It has been deleted, or never existed. See all queues$/);
  await shows(page, 'Live', '.live');
  expect(await page.locator('main').getByRole('alert').count()).toBe(1);
  await expectAccessible(page);
});

test('a reader gets no actions, a 503 does not sign out, and a 401 does', async () => {
  const stage = await testStage();
  const { line } = stage;
  await withBlocked(line);
  const page = await signedIn(stage.url, { token: 'not-the-token', at: '#/queues/orders' });
  await shows(page, 'The token is wrong');
  await expectAccessible(page);
  const reader = await createToken(line.stores, { scopes: ['read'] });
  await page.getByLabel('Token').fill(` Bearer ${reader.token} `);
  await page.keyboard.press('Enter');
  await shows(page, /Not moving.*Page 1/s);
  expect(await page.getByRole('button').allInnerTexts()).toEqual(['Sign out', 'Copy', 'Previous', 'Next']);

  stage.intercept = (request) => (request.endsWith('/dashboard') ? undefined : { statusCode: 503 });
  await page.reload();
  await shows(page, 'The service answered 503.', 'header');
  stage.intercept = undefined;
  await shows(page, 'Not moving');
  await revokeToken(line.stores, reader.id);
  await page.getByLabel('Token').waitFor();
});
