import { writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { build } from 'esbuild';
import { afterAll, beforeAll, expect, onTestFinished, test } from 'vitest';
import { BUNDLING } from '../../infra/aws/bundle.ts';
import { apiHandler } from '../../lib/http/api.ts';
import { createToken, revokeToken } from '../../lib/http/pipeline/tokens.ts';
import { brokenWorker, untilStats } from '../admin/diagnosis-fixture.ts';
import { launchChromium } from '../harness/chromium.ts';
import { testFolder } from '../harness/cli.ts';
import { testLine, until } from '../harness/line.ts';
import { testServe } from '../harness/serve.ts';
import { ADMIN, testRuntime, testServer } from '../http/fixture.ts';

const HTML = '<img src=x onerror=alert(1)><b>bold</b>';

let browser;
beforeAll(async () => {
  browser = await launchChromium();
});
afterAll(() => browser.close());

/** A page that has signed in by keyboard. The test fails if it asks for anything outside `url`, or breaks its policy. */
async function signedIn(url, token, options = {}) {
  const page = await browser.newPage(options);
  const problems = [];
  page.on('pageerror', (error) => problems.push(error.message));
  page.on('console', (message) => /policy|trusted/i.test(message.text()) && problems.push(message.text()));
  page.on(
    'request',
    (request) => request.url().startsWith(url.replace(/\/dashboard$/, '')) || problems.push(request.url()),
  );
  onTestFinished(async () => {
    await page.close();
    expect(problems).toEqual([]);
  });
  await page.goto(url);
  await page.keyboard.type(token);
  await page.keyboard.press('Enter');
  return page;
}

async function tabTo(page, text) {
  await page.getByText(text, { exact: true }).first().waitFor();
  for (let presses = 0; presses < 40; presses++) {
    await page.keyboard.press('Tab');
    if ((await page.evaluate('document.activeElement.textContent')) === text) return;
  }
  throw new Error(`The Tab key does not reach "${text}".`);
}

async function withBlockedGroup() {
  const line = await testLine();
  const queue = await line.createQueue('orders', { ordering: 'group' });
  const message = { body: `body ${HTML}`, group: `group ${HTML}`, attributes: { note: `attribute ${HTML}` } };
  await queue.enqueueBatch([message, message]);
  const { mend } = brokenWorker(queue, `error ${HTML}`);
  await untilStats(queue, { blockedGroups: 1 });
  return { line, queue, mend };
}

test('by keyboard alone, an operator signs in, finds a blocked group, retries it and sees the queue empty', async () => {
  const { line, mend } = await withBlockedGroup();
  await line.createQueue('alerts');
  const { url, token } = await testServe(line);
  const page = await signedIn(url, token);
  await tabTo(page, 'orders');
  expect(await page.locator('tbody tr').first().innerText()).toMatch(/orders\s+Blocked/);
  await page.keyboard.press('Enter');
  await page.getByText('Not moving: a group is blocked.').waitFor();
  await tabTo(page, 'Retry');
  await page.waitForResponse(/\/why$/);
  mend();
  await page.keyboard.press('Enter');
  await page.getByText('Nothing is waiting.').waitFor();
  await page.getByText('The queue is empty').waitFor();
});

test('HTML in a body, group, attribute or error shows as text, and nothing overflows a phone', async () => {
  const { line } = await withBlockedGroup();
  const { url, token } = await testServe(line);
  const page = await signedIn(`${url}/dashboard`, token, { viewport: { width: 360, height: 740 }, isMobile: true });
  await page.getByRole('link', { name: 'orders' }).click();
  await page.getByRole('link', { name: 'Blocked' }).click();
  await page.getByRole('button', { name: 'Retry all' }).waitFor();
  await page.locator('summary').click();
  await page.getByText('Not moving').waitFor();
  const text = await page.locator('main').innerText();
  for (const part of ['body', 'group', 'attribute', 'error']) expect(text).toContain(`${part} ${HTML}`);
  expect(await page.locator('img, b').count()).toBe(0);
  const rightmost = '[...document.querySelectorAll("button, td, dd, a")].map((e) => e.getBoundingClientRect().right)';
  expect(Math.max(...(await page.evaluate(rightmost)))).toBeLessThanOrEqual(360);
});

test('pause, skip, redrive and discard work, and the page follows changes made elsewhere', async () => {
  const { line, queue } = await withBlockedGroup();
  const { url, token } = await testServe(line);
  const page = await signedIn(url, token);
  const press = (name) => page.getByRole('button', { name, exact: true }).first().click();
  await page.getByRole('link', { name: 'orders' }).click();
  await press('Pause');
  await page.getByText('Paused. Enqueues go on.').waitFor();
  await press('Skip');
  await page.getByText('Moved to the dead letters.').waitFor();
  await page.getByRole('link', { name: 'Dead letters' }).click();
  await press('Redrive');
  await untilStats(queue, { paused: true, dead: 0, waiting: 2 });
  await page.getByText('No dead letters').waitFor();

  await queue.resume();
  await untilStats(queue, { blockedGroups: 1 });
  await queue.skip((await queue.blocked())[0].id);
  page.once('dialog', (dialog) => dialog.accept());
  await press('Discard');
  await untilStats(queue, { dead: 0 });
  await page.getByRole('link', { name: 'Workers' }).click();
  await page.getByRole('cell', { name: String(process.pid), exact: true }).waitFor();
  await page.getByRole('link', { name: 'History' }).click();
  await page.getByRole('cell', { name: 'Discard' }).waitFor();
});

test('a wrong token is refused, a reader gets no buttons, and a revoked token signs out', async () => {
  const { line } = await withBlockedGroup();
  const { url } = await testServe(line);
  const page = await signedIn(url, 'not-the-token');
  await page.getByText('The token is wrong').waitFor();
  const reader = await createToken(line.stores, { scopes: ['read'] });
  await page.getByLabel('Token').fill(` Bearer ${reader.token} `);
  await page.keyboard.press('Enter');
  await page.getByRole('link', { name: 'orders' }).click();
  await page.reload();
  await page.getByText('Not moving').waitFor();
  expect(await page.getByRole('button').allInnerTexts()).toEqual(['Sign out', 'Copy']);
  await revokeToken(line.stores, reader.id);
  await page.getByLabel('Token').waitFor();
});

test("the minified Lambda bundle serves it under a stage's prefix, with who is missing at a barrier", async () => {
  const { outputFiles } = await build({ ...BUNDLING, entryPoints: ['lib/dashboard/page.ts'] });
  const file = join(testFolder(), 'page.mjs');
  await writeFile(file, outputFiles[0].contents);
  const bundled = (await import(file)).dashboardPage('/dashboard');
  const line = await testLine();
  const handler = apiHandler(testRuntime(line));
  const url = await testServer(async ({ url, method, headers }, response) => {
    const [rawPath, rawQueryString = ''] = url.split('?');
    const event = {
      version: '2.0',
      rawPath,
      rawQueryString,
      headers,
      requestContext: { stage: 'prod', http: { method } },
    };
    const reply =
      rawPath === '/prod/dashboard' ? { statusCode: 200, ...bundled, body: bundled.page } : await handler(event, {});
    response.writeHead(reply.statusCode, reply.headers).end(reply.body);
  });
  const entered = line.barrier(HTML, { parties: ['east', 'west'] }).enter({ member: 'east' });
  const broken = expect(entered).rejects.toMatchObject({ code: 'BARRIER_BROKEN' });

  const page = await signedIn(`${url}/prod/dashboard`, ADMIN);
  await page.getByRole('link', { name: 'Barriers' }).click();
  await until(async () => /Missing\s+west\s+Arrived\s+east/.test(await page.locator('main').innerText()));
  expect(await page.locator('h2').innerText()).toContain(HTML);
  page.once('dialog', (dialog) => dialog.accept());
  await page.getByRole('button', { name: 'Reset' }).click();
  await broken;
});
