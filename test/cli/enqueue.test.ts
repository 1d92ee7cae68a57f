import { randomBytes } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { testCli } from '../harness/cli.ts';
import { testLine, until } from '../harness/line.ts';
import { listen } from '../push/target.ts';

async function setUp(settings = {}) {
  const line = await testLine();
  const queue = await line.createQueue('orders', settings);
  const texts = async () => Promise.all((await queue.peek({ limit: 5000 })).map((message) => message.text()));
  return { queue, texts, cli: testCli(line) };
}

test('a file, standard input and empty input each become one message, byte for byte', async () => {
  const { queue, cli } = await setUp();
  const bodies = [randomBytes(3_000_000), Buffer.from('\ufeffa\r\n\r\n'), Buffer.alloc(0)];
  writeFileSync(join(cli.folder, 'big file'), bodies[0]);
  const runs = [
    await cli.run(['enqueue', 'orders', 'big file']),
    await cli.run(['enqueue', 'orders'], { input: bodies[1] }),
    await cli.run(['enqueue', 'orders', '-']),
  ];
  const messages = await queue.peek();
  expect(runs).toEqual(messages.map(({ id }) => ({ status: 0, stdout: `${id}\n`, stderr: '' })));
  for (const [index, message] of messages.entries()) expect((await message.bytes()).equals(bodies[index])).toBe(true);
});

test('flags set the options of the message', async () => {
  const { queue, cli } = await setUp({ ordering: 'group' });
  const flags = '--group g --priority 7 --attribute a=1=2 --attribute b=ü --content-type text/csv --idempotency-key k';
  const first = await cli.json(['enqueue', 'orders', ...flags.split(' ')], { input: 'x' });
  const [again] = await Promise.all([
    cli.json(['enqueue', 'orders', ...flags.split(' ')], { input: 'x' }),
    cli.json(['enqueue', 'orders', '--group', 'g', '--delay-ms', '1h30m']),
    cli.json(['enqueue', 'orders', '--group', 'g', '--deliver-at', 'in 2 days']),
  ]);
  expect(again).toEqual({ id: first.id, duplicate: true });
  expect(await queue.peek()).toMatchObject([
    { id: first.id, group: 'g', priority: 7, attributes: { a: '1=2', b: 'ü' }, contentType: 'text/csv' },
  ]);
  expect((await queue.stats()).delayed).toBe(2);
  // A small body shares a segment, and so has no address of its own.
  expect(await queue.lease()).toMatchObject([{ id: first.id, bodyUrl: undefined }]);
});

test('lines keep their order across batches, and sending them again under a key adds only the new ones', async () => {
  const { texts, cli } = await setUp();
  const lines = Array.from({ length: 1500 }, (_, n) => `line ${n}`);
  const send = (some: string[]) =>
    cli.json(['enqueue', 'orders', '--lines', '--idempotency-key', 'k'], { input: `\ufeff${some.join('\r\n\r\n')}` });
  expect(await send(lines.slice(0, 10))).toEqual({ enqueued: 10, duplicates: 0 });
  expect(await send(lines)).toEqual({ enqueued: 1490, duplicates: 10 });
  expect(await texts()).toEqual(lines);
});

test('slow input is sent as it comes, and a failure says how far it got', async () => {
  const { queue, cli } = await setUp();
  await queue.enqueue('other content', { idempotencyKey: 'k:4' });
  const running = cli.start(['enqueue', 'orders', '--lines', '--idempotency-key', 'k']);
  running.child.stdin.write('one\n\ntwo\n');
  await until(async () => (await queue.stats()).waiting === 3);
  running.child.stdin.write('three\n');
  const { status, stderr } = await running.ended;
  expect(stderr).toMatch(/^bucketline: .*other content\. Stored 2 lines\. The first not stored is line 4\.\n$/);
  expect(status).toBe(4);
});

test('after a line fails in the midst of a batch, no later line is stored', async () => {
  const { queue, texts, cli } = await setUp();
  await queue.enqueue('other content', { idempotencyKey: 'k:1200' });
  const lines = Array.from({ length: 4000 }, (_, n) => `line ${n + 1}`);
  const input = lines.join('\n');
  const { stderr } = await cli.run(['enqueue', 'orders', '--lines', '--idempotency-key', 'k'], { input });
  expect(stderr).toMatch(/Stored 1,199 lines\. The first not stored is line 1200\.\n$/);
  expect(await texts()).toEqual(['other content', ...lines.slice(0, 1199)]);
});

test('while S3 is down, lines are not read ahead, and none is stored after those that failed', async () => {
  const { texts, cli } = await setUp({ inlineBytes: 0 });
  const s3 = await listen((_request, response) => response.writeHead(503).end());
  const env = { AWS_ENDPOINT_URL_S3: s3.url, BUCKETLINE_TIMEOUT_MS: '4000' };
  const running = cli.start(['enqueue', 'orders', '--lines'], { env });
  const mebibyte = Buffer.alloc(2 ** 20, `${'x'.repeat(1023)}\n`);
  let taken = 0;
  while (taken < 100 && !(await new Promise((resolve) => running.child.stdin.write(mebibyte, resolve)))) taken++;
  expect(taken).toBeLessThan(5);
  expect(await running.ended).toMatchObject({ status: 5, stderr: expect.stringContaining('Stored 0 lines') });
  expect(await texts()).toEqual([]);
});

test('lines that are not UTF-8 are stored byte for byte', async () => {
  const { queue, cli } = await setUp();
  await cli.json(['enqueue', 'orders', '--lines'], { input: Buffer.from('caf\xe9 \n\xff\x00\r\x80\n', 'latin1') });
  const bodies = await Promise.all((await queue.peek()).map((message) => message.bytes()));
  expect(bodies.map((body) => body.toString('latin1'))).toEqual(['caf\xe9 ', '\xff\x00\r\x80']);
});

test('Ctrl-C stores no half line', async () => {
  const { texts, cli } = await setUp();
  const running = cli.start(['enqueue', 'orders', '--lines']);
  running.child.stdin.write('one\ntw');
  await until(async () => (await texts()).length === 1);
  running.signalGroup('SIGINT');
  expect(await running.ended).toMatchObject({ status: 130, stderr: expect.stringContaining('Stored 1 line.') });
  expect(await texts()).toEqual(['one']);
});

test('Ctrl-C stores no half body', async () => {
  const { texts, cli } = await setUp();
  const running = cli.start(['enqueue', 'orders']);
  // More than a pipe holds, so the command is reading by the time that this is written.
  await new Promise((resolve) => running.child.stdin.write(Buffer.alloc(2_000_000), resolve));
  running.signalGroup('SIGINT');
  expect(await running.ended).toMatchObject({ status: 130, stderr: expect.stringContaining('Nothing was stored') });
  expect(await texts()).toEqual([]);
});

test('bad input is refused in one line, and nothing is stored', async () => {
  const { texts, cli } = await setUp();
  const cases: [string[], RegExp, Buffer?][] = [
    [['missing.json'], /Cannot read "missing.json": no such file/],
    [['.'], /it is a folder/],
    [['--priority', '10'], /"priority"/],
    [['--deliver-at', '2027-03-01 09:00'], /time zone/],
    [['--lines'], /UTF-16.*Stored 0 lines/, Buffer.from('\ufeffa\r\nb\r\n', 'utf16le')],
  ];
  await Promise.all(
    cases.map(async ([args, cause, input = '']) => {
      const { status, stderr } = await cli.run(['enqueue', 'orders', ...args], { input });
      expect(stderr).toMatch(cause);
      expect(stderr).toMatch(/^bucketline: .+\n$/);
      expect(status).toBe(2);
    }),
  );
  expect(await texts()).toEqual([]);
});
