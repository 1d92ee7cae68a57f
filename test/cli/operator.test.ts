import { expect, test } from 'vitest';
import { freePort } from '../../infra/local/server-process.ts';
import { PermanentError } from '../../lib/core/handler-errors.ts';
import { testCli } from '../harness/cli.ts';
import { testLine } from '../harness/line.ts';

async function setUp(settings = {}) {
  const line = await testLine();
  return { line, queue: await line.createQueue('orders', settings), cli: testCli(line) };
}

const refuse = (reason: string) => () => {
  throw new PermanentError(reason);
};

test('create takes settings as people type them, is harmless twice, and refuses other settings', async () => {
  const { line, cli } = await setUp();
  const args = 'create jobs --ordering Group --max-attempts 5 --retry-delay-ms 2s --retain-ms 1h30m'.split(' ');
  expect((await cli.run(args)).stdout).toMatch(/^Created queue "jobs"\.[\s\S]*\nretain-ms +1h30m\n/);
  const { settings } = await line.queue('jobs').info();
  expect(settings).toMatchObject({ ordering: 'group', maxAttempts: 5, retryDelayMs: 2000, retainMs: 5_400_000 });
  const [again, other] = await Promise.all([cli.json(args), cli.run(['create', 'jobs', '--ordering', 'none'])]);
  expect(again).toEqual({ name: 'jobs', created: false, settings });
  expect(other.status).toBe(4);
});

test("update changes only what is named, and a target's headers are not shown or sent to a new host", async () => {
  const { queue, cli } = await setUp({
    handlerTimeoutMs: 5000,
    target: { url: 'http://127.0.0.1:1/a', concurrency: 3 },
  });
  const { stdout } = await cli.run(['update', 'orders', '--target-header', 'authorization: Bearer s3cret', '--json']);
  expect(stdout + (await cli.run(['list', '--json'])).stdout).not.toContain('s3cret');
  expect((await queue.info()).settings).toMatchObject({
    handlerTimeoutMs: 5000,
    target: { url: 'http://127.0.0.1:1/a', concurrency: 3, headers: { authorization: 'Bearer s3cret' } },
  });
  const moved = await cli.json(['update', 'orders', '--target', 'http://127.0.0.1:2/']);
  expect(moved.settings.target).toEqual({ url: 'http://127.0.0.1:2/', concurrency: 3, timeoutMs: 30_000, headers: {} });
  const { settings } = await cli.json(['update', 'orders', '--no-target', '--no-handler-timeout-ms']);
  expect([settings.target, settings.handlerTimeoutMs]).toEqual([undefined, undefined]);
});

test('stats, list and peek show the queues, as tables and as JSON', async () => {
  const { line, queue, cli } = await setUp();
  await line.createQueue('empty');
  await queue.enqueueBatch([{ body: 'first' }, { body: Buffer.from([0xff]) }, { body: 'third' }]);
  await cli.run(['pause', 'orders']);
  const [one, all, list, page] = await Promise.all([
    cli.json(['stats', 'orders']),
    cli.run(['stats']),
    cli.run(['list']),
    cli.run(['peek', 'orders', '--limit', '2', '--json']),
  ]);
  expect(one).toMatchObject({ name: 'orders', waiting: 3, paused: true });
  expect(all.stdout).toMatch(/^QUEUE +WAITING .*\nempty +0 .*active\norders +3 .*paused\n$/);
  expect(list.stdout).toMatch(/\norders +strict +1 +paused/);
  expect(JSON.parse(page.stdout)).toMatchObject([{ body: 'first' }, { bodyBase64: '/w==' }]);
  const after = /--after (\S+)/.exec(page.stderr)?.[1] ?? '';
  const [rest] = await Promise.all([cli.run(['peek', 'orders', '--after', after]), cli.run(['resume', 'orders'])]);
  expect(rest.stdout).toMatch(/^ID .*\n.* third\n$/);
  expect((await queue.info()).paused).toBe(false);
});

test('blocked messages can be retried or skipped, and dead letters redriven or discarded', async () => {
  const { queue, cli } = await setUp({ ordering: 'group' });
  const [a, b, c] = await queue.enqueueBatch(['a', 'b', 'c'].map((group) => ({ body: group, group })));
  await queue.drain(refuse('no stock'));
  await Promise.all([cli.json(['skip', 'orders', a.id]), cli.json(['skip', 'orders', b.id])]);
  const [blocked, dead] = await Promise.all([cli.json(['blocked', 'orders']), cli.json(['dead-letters', 'orders'])]);
  expect(blocked).toMatchObject([{ id: c.id, body: 'c', error: expect.stringContaining('no stock') }]);
  expect(dead.map(({ body }) => body).sort()).toEqual(['a', 'b']);
  const results = await Promise.all([
    cli.json(['retry', 'orders']),
    cli.json(['redrive', 'orders', a.id]),
    cli.json(['discard', 'orders', b.id]),
  ]);
  expect(results).toEqual([{ retried: 1 }, { redriven: 1 }, { discarded: 1 }]);
  expect(await queue.stats()).toMatchObject({ waiting: 2, dead: 0, blockedGroups: 0 });
});

test('release frees a held message, replay brings back a finished one, and sweep reports its pass', async () => {
  const { queue, cli } = await setUp();
  const { id } = await queue.enqueue('a');
  await queue.lease();
  await cli.json(['release', 'orders', id]);
  expect((await queue.drain(() => {})).completed).toBe(1);
  const [none, swept] = await Promise.all([cli.json(['replay', 'orders', '--until', '2h ago']), cli.json(['sweep'])]);
  expect([none, swept]).toMatchObject([{ replayed: 0 }, { deletedObjects: 0 }]);
  expect((await cli.run(['replay', 'orders', '--since', '2h ago'])).stdout).toBe('Replayed 1 message.\n');
});

test('terminal escapes in a body, group, attribute, error or argument are shown as text', async () => {
  const { queue, cli } = await setUp({ ordering: 'group' });
  const hostile = '\x1b[2J\x9b31m\x07';
  await queue.enqueue(hostile, { group: hostile, attributes: { [hostile]: hostile } });
  await queue.drain(refuse(hostile));
  const commands = [['peek', 'orders'], ['blocked', 'orders'], ['blocked', 'orders', '--json'], [hostile]];
  for (const { stdout, stderr } of await Promise.all(commands.map((args) => cli.run(args)))) {
    expect(stdout + stderr).toContain('\\u001b[2J\\u009b31m\\u0007');
    expect(stdout + stderr).not.toMatch(/[^\P{Cc}\n]/u);
  }
});

test('purge warns of as many messages as it then removes', async () => {
  const { queue, cli } = await setUp();
  await queue.enqueueBatch([{ body: 'running' }, { body: 'waiting' }, { body: 'delayed', delayMs: 3_600_000 }]);
  await queue.lease({ leaseMs: 600_000 });
  expect((await cli.run(['purge', 'orders'])).stderr).toContain('removes 2 messages');
  expect(await cli.json(['purge', 'orders', '--yes'])).toEqual({ purged: 2 });
});

test('without a terminal, purge and delete need --yes', async () => {
  const { line, queue, cli } = await setUp();
  await queue.enqueue('a');
  for (const refused of await Promise.all(
    ['purge', 'delete'].map((name) => cli.run([name, 'orders'], { input: 'y\n' })),
  )) {
    expect(refused).toMatchObject({ status: 2, stderr: expect.stringContaining('--yes') });
  }
  expect(await cli.json(['purge', 'orders', '--yes'])).toEqual({ purged: 1 });
  await cli.json(['delete', 'orders', '--yes']);
  expect(await line.listQueues()).toEqual([]);
});

// The script(1) of macOS takes other arguments.
test.runIf(process.platform === 'linux')('at a terminal, purge asks first and long work shows a bar', async () => {
  const { queue, cli } = await setUp();
  await queue.enqueue('a');
  const purge = async (answer: string) => {
    const running = cli.start(['purge', 'orders'], { shell: 'script -qec "$*" /dev/null' });
    await running.shows(/removes 1 message .* \[y\/N\]/);
    running.child.stdin.write(answer);
    return [(await running.ended).status, (await queue.stats()).waiting];
  };
  expect(await purge('\n')).toEqual([1, 1]);
  expect(await purge('Yes\n')).toEqual([0, 0]);

  // The record begins with this very command, which the pattern must not match.
  const producer = 'echo a; until grep -q \\"[1] line\\" seen; do sleep 0.05; done';
  const shown = cli.start(['enqueue', 'orders', '--lines'], { shell: `script -qfec "(${producer}) | $*" seen` });
  expect((await shown.ended).stdout).toMatch(/Enqueuing {2}[█░]{24} {2}1 line[\s\S]*Enqueued 1 message\./);
});

test('a mistyped queue gets a suggestion, and nothing is made', async () => {
  const { line, cli } = await setUp();
  const [near, far] = await Promise.all([cli.run(['enqueue', 'Ordres']), cli.run(['stats', 'invoices'])]);
  expect(near).toEqual({
    status: 3,
    stdout: '',
    stderr: 'bucketline: Queue "Ordres" does not exist. Did you mean "orders"?\n',
  });
  expect(far.stderr).toContain('bucketline create invoices');
  expect(await line.listQueues()).toHaveLength(1);
});

test('a closed pipe ends a listing quietly', async () => {
  const { queue, cli } = await setUp();
  await queue.enqueueBatch(Array(200).fill({ body: 'x'.repeat(2000) }));
  const ended = await cli.run(['peek', 'orders', '--limit', '200', '--json'], { shell: '"$@" | head -1' });
  expect(ended).toEqual({ status: 0, stdout: '[\n', stderr: '' });
});

test('stores that cannot be reached are one line and status 5', async () => {
  const env = { BUCKETLINE_ZOOKEEPER: `127.0.0.1:${await freePort()}`, BUCKETLINE_TIMEOUT_MS: '200' };
  expect(await testCli().run(['list'], { env })).toMatchObject({
    status: 5,
    stderr: expect.stringMatching(/^bucketline: .*ZooKeeper.*\n$/),
  });
});
