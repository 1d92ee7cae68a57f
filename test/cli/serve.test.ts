import { randomBytes } from 'node:crypto';
import type { ServerResponse } from 'node:http';
import { text } from 'node:stream/consumers';
import { expect, test } from 'vitest';
import { testCli } from '../harness/cli.ts';
import { testLine, until } from '../harness/line.ts';
import { listen, newSecret } from '../push/target.ts';

const SECRETS = {
  BUCKETLINE_ADMIN_TOKEN: randomBytes(32).toString('hex'),
  BUCKETLINE_SIGNING_SECRET: newSecret(),
};

/** A target that answers only when the test does. */
async function startTarget() {
  const held: { body: string; response: ServerResponse }[] = [];
  const { port } = await listen(async (request, response) => held.push({ body: await text(request), response }));
  return { held, port };
}

test('serve takes a message with a token, delivers it, sweeps, and lets a delivery end before it stops', async () => {
  const line = await testLine();
  const cli = testCli(line, SECRETS);
  const { held, port } = await startTarget();
  const serving = cli.start(['serve', '--port', '0', '--log-level', 'debug']);
  const [, url] = await serving.shows(/^Listening on (http:\/\/127\.0\.0\.1:\d+)\n/);
  await serving.shows(/"msg":"Swept"/);
  const [{ id, token }] = await Promise.all([
    cli.json(['token', 'create', '--scopes', 'Enqueue,read', '--queues', 'hooks']),
    cli.json(['create', 'hooks', '--target', `http://127.0.0.1:${port}/`]),
  ]);
  const post = async () => {
    const headers = { authorization: `Bearer ${token}` };
    return (await fetch(`${url}/queues/hooks/messages`, { method: 'POST', headers, body: 'private words' })).status;
  };
  expect(await post()).toBe(202);
  await until(() => held.length === 1);
  expect(held[0].body).toBe('private words');

  expect((await cli.run(['token', 'list'])).stdout).toMatch(new RegExp(`\n${id} +enqueue,read +hooks `));
  await cli.json(['token', 'revoke', id]);
  await expect
    .poll(async () => (await fetch(`${url}/queues/hooks`, { headers: { authorization: `Bearer ${token}` } })).status, {
      timeout: 20_000,
    })
    .toBe(401);

  serving.child.kill('SIGTERM');
  await serving.shows(/"msg":"Stopping/);
  held[0].response.end();
  const { status, stderr } = await serving.ended;
  expect(status).toBe(0);
  expect(await line.queue('hooks').stats()).toMatchObject({ waiting: 0, inFlight: 0, workers: 0 });
  for (const entry of stderr.trimEnd().split('\n')) expect(JSON.parse(entry)).toHaveProperty('level');
  for (const secret of [...Object.values(SECRETS), token, 'private words']) expect(stderr).not.toContain(secret);
});

test('serve refuses a missing or weak admin token, and a busy port', async () => {
  const cli = testCli(await testLine(), SECRETS);
  const { port } = await startTarget();
  const [missing, weak, busy] = await Promise.all([
    cli.run(['serve', '--port', '0'], { env: { BUCKETLINE_ADMIN_TOKEN: undefined } }),
    // It does not wait for the stores to say so.
    cli.run(['serve', '--port', '0'], {
      env: { BUCKETLINE_ADMIN_TOKEN: 'password', BUCKETLINE_ZOOKEEPER: '127.0.0.1:1' },
    }),
    cli.run(['serve', '--port', `${port}`]),
  ]);
  for (const refused of [missing, weak]) {
    expect(refused).toEqual({
      status: 2,
      stdout: '',
      stderr: expect.stringMatching(/^bucketline: .*ADMIN_TOKEN.*\n$/),
    });
  }
  expect(busy).toMatchObject({ status: 4, stderr: expect.stringContaining(`Port ${port} is in use`) });
});
