import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';
import { testRoot } from '../harness/line.ts';
import { newSecret, testTarget } from '../push/target.ts';

/** Runs a script in a process of its own, and gives what it prints. It rejects unless the script ends by itself. */
async function run(script: string) {
  const env = {
    ...process.env,
    BUCKETLINE_ROOT: testRoot(),
    BUCKETLINE_SIGNING_SECRET: newSecret(),
    BUCKETLINE_ADMIN_TOKEN: newSecret(),
  };
  const source = `
    import * as lambda from './lib/lambda.ts';
    const line = await lambda.warmLine();
    ${script}
    setTimeout(() => console.log('Something keeps the process alive.'), 5000).unref();`;
  const args = ['--import', 'tsx', '--input-type=module', '--eval', source];
  return (await promisify(execFile)(process.execPath, args, { env, timeout: 50_000 })).stdout.trim().split('\n');
}

test('a script that calls handlers ends by itself at once, and they share one session', async () => {
  const output = await run(`
    const queue = await line.createQueue('orders');
    for (const make of [lambda.sqsHandler, lambda.drainHandler, lambda.drainBatchHandler]) {
      await queue.enqueue('a');
      console.log((await make('orders', async () => {})()).completed);
    }
    console.log((await lambda.warmLine()) === line);`);
  expect(output).toEqual(['1', '1', '1', 'true']);
});

test('an invocation whose handler waits on nothing still runs to its deadline and answers', async () => {
  const output = await run(`
    await (await line.createQueue('orders')).enqueue('a');
    const handler = lambda.sqsHandler('orders', () => new Promise(() => {}));
    console.log((await handler({}, { getRemainingTimeInMillis: () => 4000 })).remaining);`);
  expect(output).toEqual(['1']);
});

test('a wait on the warm connection keeps the process alive', async () => {
  const output = await run(`
    const held = await line.lock('one').acquire();
    setTimeout(() => held.release(), 500).unref();
    await (await line.lock('one').acquire()).release();
    const queue = await line.createQueue('orders');
    setTimeout(() => queue.enqueue('late'), 500).unref();
    const worker = queue.consume(async (message) => console.log(await message.text()));
    worker.on('completed', () => worker.stop());
    await worker.done;`);
  expect(output).toEqual(['late']);
});

test("a script that calls the deployment's four functions ends by itself", async () => {
  const target = await testTarget();
  const output = await run(`
    await line.createQueue('orders', { target: { url: '${target.url}' } });
    const call = async (name, event) => (await import('./functions/' + name + '.ts')).handler(event);
    const request = (method, rawPath) => ({
      version: '2.0',
      rawPath,
      headers: { authorization: 'Bearer ' + process.env.BUCKETLINE_ADMIN_TOKEN },
      requestContext: { http: { method, path: rawPath } },
      body: method === 'POST' ? 'a' : undefined,
    });
    console.log((await call('enqueue', request('POST', '/queues/orders/messages'))).statusCode);
    console.log((await call('api', request('GET', '/queues'))).statusCode);
    await call('drain');
    console.log((await call('sweep')).deletedObjects);`);
  expect(output).toEqual([expect.stringMatching(/^20\d$/), '200', '0']);
  expect(target.texts()).toEqual(['a']);
});
