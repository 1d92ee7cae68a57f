import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { build } from 'esbuild';
import { expect, onTestFinished, test } from 'vitest';
import { until } from '../harness/line.ts';
import { ALL_BYTES, cuttingProxy, largeKeys, received, testApi } from './fixture.ts';

function start(command, args, options) {
  const child = spawn(command, args, options);
  const closed = once(child, 'close');
  onTestFinished(async () => {
    child.kill('SIGKILL');
    await closed;
  });
  return child;
}

/** Runs a bundle in workerd, with no Node compatibility and no network but loopback. Resolves to its address. */
async function startWorker(script, env) {
  const directory = await mkdtemp(join(tmpdir(), 'bucketline-workerd-'));
  onTestFinished(() => rm(directory, { recursive: true }));
  const bindings = Object.entries(env).map(([name, text]) => `(name = "${name}", text = "${text}")`);
  const config = `using Workerd = import "/workerd/workerd.capnp";
    const config :Workerd.Config = (
      services = [
        (name = "main", worker = (
          modules = [(name = "main.js", esModule = embed "main.js")],
          compatibilityDate = "2025-01-01",
          bindings = [${bindings}],
        )),
        (name = "internet", network = (allow = ["127.0.0.1/32"])),
      ],
      sockets = [(name = "http", address = "127.0.0.1:0", http = (), service = "main")],
    );`;
  await Promise.all([writeFile(join(directory, 'main.js'), script), writeFile(join(directory, 'main.capnp'), config)]);
  const workerd = createRequire(import.meta.url)('workerd').default;
  const stdio = ['ignore', 'inherit', 'inherit', 'pipe'];
  const child = start(workerd, ['serve', 'main.capnp', '--control-fd=3'], { cwd: directory, stdio });
  const [line] = await once(createInterface(child.stdio[3]), 'line');
  return `http://127.0.0.1:${JSON.parse(line).port}`;
}

test('the edge producer runs in workerd, and a cut-off answer leaves one message', async () => {
  const { line, token, url } = await testApi();
  const queue = await line.createQueue('events', { ordering: 'group' });
  const { outputFiles, metafile } = await build({
    entryPoints: ['examples/edge-producer.ts'],
    alias: { 'bucketline/client': './lib/client/index.ts' },
    platform: 'neutral',
    bundle: true,
    write: false,
    metafile: true,
  });
  expect(Object.keys(metafile.inputs).filter((file) => file.includes('node_modules'))).toEqual([]);
  let requests = 0;
  const worker = await startWorker(outputFiles[0].text, {
    BUCKETLINE_URL: await cuttingProxy(url, () => ++requests === 1),
    BUCKETLINE_TOKEN: await token(['enqueue'], ['events']),
  });

  const post = async (body) => (await fetch(`${worker}/?visitor=7`, { method: 'POST', body })).json();
  const small = await post(ALL_BYTES);
  expect(requests).toBe(2);
  const large = await post(Buffer.alloc(5_000_000, 1));
  const messages = await received(queue);
  expect(messages.map(({ id, group, body }) => ({ id, group, size: body.length }))).toEqual([
    { ...small, group: '7', size: 256 },
    { ...large, group: '7', size: 5_000_000 },
  ]);
  expect(messages[0].body).toEqual(ALL_BYTES);
});

test('the Python consumer finishes messages in order, and fails one that it cannot read', async () => {
  const { line, token, url } = await testApi();
  const queue = await line.createQueue('orders', { maxAttempts: 1, onExhausted: 'dead-letter' });
  await queue.enqueueBatch([{ body: { n: 1 } }, { body: 'not JSON' }, { body: { n: 2, large: 'x'.repeat(600_000) } }]);
  const env = { ...process.env, no_proxy: '*', BUCKETLINE_URL: url, BUCKETLINE_TOKEN: await token(['consume']) };
  const python = start('python3', ['examples/consumer.py', 'orders'], { env, stdio: ['ignore', 'pipe', 'inherit'] });
  const printed = [];
  createInterface(python.stdout).on('line', (text) => printed.push(JSON.parse(text).order.n));

  await until(async () => printed.length === 2 && (await queue.stats()).inFlight === 0);
  expect(printed).toEqual([1, 2]);
  expect(await queue.deadLetters()).toMatchObject([{ error: expect.stringContaining('JSONDecodeError') }]);
});

test('the Python consumer exhausts a message whose large body was replaced', async () => {
  const { line, token, url } = await testApi();
  const queue = await line.createQueue('q', { onExhausted: 'dead-letter' });
  await queue.enqueue('1'.padEnd(600_000));
  await line.stores.s3.put((await largeKeys(line))[0], Buffer.from('2'.padEnd(600_000)));
  const env = { ...process.env, no_proxy: '*', BUCKETLINE_URL: url, BUCKETLINE_TOKEN: await token(['consume']) };
  start('python3', ['examples/consumer.py', 'q'], { env, stdio: ['ignore', 'ignore', 'inherit'] });
  await until(async () => (await queue.stats()).dead === 1);
  expect(await queue.deadLetters()).toMatchObject([{ attempts: 1, error: expect.stringMatching(/^CORRUPT_PAYLOAD/) }]);
});

test('requests in workerd share one client, and check a large body', async () => {
  const { line, token, url } = await testApi();
  const queue = await line.createQueue('q');
  const contents = `import { createClient } from './lib/client/index.ts';
    let queue;
    export default {
      async fetch(request, env) {
        queue ??= createClient({ url: env.URL, token: env.TOKEN }).queue('q');
        if (request.method === 'POST') return Response.json(await queue.enqueue(await request.arrayBuffer()));
        return new Response(await (await queue.lease())[0].stream());
      },
    };`;
  const { outputFiles } = await build({
    stdin: { contents, resolveDir: '.' },
    platform: 'neutral',
    bundle: true,
    write: false,
  });
  const worker = await startWorker(outputFiles[0].text, { URL: url, TOKEN: await token(['enqueue', 'consume']) });
  const large = 'x'.repeat(600_000);
  const post = async (body) => (await fetch(worker, { method: 'POST', body })).status;
  await post(large);
  expect(await Promise.all(Array.from({ length: 20 }, () => post('small')))).toEqual(Array(20).fill(200));
  expect((await queue.stats()).waiting).toBe(21);
  expect((await (await fetch(worker)).text()) === large).toBe(true);
});
