import { execFile } from 'node:child_process';
import { mkdir, mkdtemp, rm } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import { promisify } from 'node:util';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { plain } from '../harness/queue.ts';

const run = promisify(execFile);
const REPOSITORY = resolve(import.meta.dirname, '../..');
let build;

beforeAll(async () => {
  // The build goes inside the package, where it finds its dependencies.
  await mkdir(join(REPOSITORY, '.tools'), { recursive: true });
  build = await mkdtemp(join(REPOSITORY, '.tools/build-'));
  await run('npx', ['tsc', '--noCheck', '--outDir', build], { cwd: REPOSITORY });
}, 300_000);
afterAll(() => rm(build, { recursive: true }));

/** Runs a program that has `queue` and fills `result`, in a process with 256 MB of heap. */
async function measure(line, work) {
  const program = `
    import { createHash } from 'node:crypto';
    import { connect } from ${JSON.stringify(pathToFileURL(join(build, 'lib/index.js')))};
    const line = await connect({ root: ${JSON.stringify(line.root)}, sessionTimeoutMs: 60000, timeoutMs: 60000 });
    const queue = line.queue('q');
    const result = {};
    ${work}
    await line.close();
    const [residentMB, seconds] = [process.resourceUsage().maxRSS * 1024 / 1e6, process.uptime()].map(Math.round);
    console.log(JSON.stringify({ ...result, residentMB, seconds }));`;
  const { stdout } = await run(process.execPath, [
    '--max-old-space-size=256',
    '--input-type=module',
    '--eval',
    program,
  ]);
  console.log(stdout);
  return JSON.parse(stdout);
}

test.each([
  ['500,000 small', 500_000, "'x'.repeat(100)"],
  ['500,000 with attributes', 500_000, "{ index }, { attributes: { a: String(index).padEnd(4000, 'v') } }"],
  ['5,000 large', 5000, 'Buffer.alloc(600_000, index)'],
])(
  '%s un-awaited enqueues fit in the heap, and those stored are the first',
  { timeout: 600_000 },
  async (_, count, args) => {
    const { line, queue } = await plain();
    const { stored, rest } = await measure(
      line,
      `const codeOf = (error) => error.code;
    const calls = Array.from({ length: ${count} }, (_, index) => queue.enqueue(${args}).then(() => 'stored', codeOf));
    const codes = await Promise.all(calls);
    result.stored = codes.indexOf('OVERLOADED');
    result.rest = [...new Set(codes.slice(result.stored))];`,
    );
    expect(rest).toEqual(['OVERLOADED']);
    expect(stored).toBeGreaterThan(100);
    expect((await queue.stats()).waiting).toBe(stored);
  },
);

test('one batch of twice the cap is stored whole', { timeout: 600_000 }, async () => {
  const { line, queue } = await plain();
  await measure(line, 'await queue.enqueueBatch(Array.from({ length: 200_000 }, (_, body) => ({ body })));');
  expect((await queue.stats()).waiting).toBe(200_000);
});

test('a 1 GiB body goes in and comes out in under 250 MB of memory', { timeout: 1_800_000 }, async () => {
  const { line } = await plain();
  const hashed = (work) => `
    const hash = createHash('sha256');
    let size = 0;
    const seen = (chunk) => (hash.update(chunk), (size += chunk.length), chunk);
    ${work}
    Object.assign(result, { size, hash: hash.digest('hex') });`;
  const produce = `
    async function* body() {
      while (size < 2 ** 30) yield seen(Buffer.alloc(65536, size / 65536 % 251));
    }
    await queue.enqueue(body());`;
  const consume = `
    await queue.drain(async (message) => {
      for await (const chunk of await message.stream()) seen(chunk);
    });`;
  const [sent, received] = [await measure(line, hashed(produce)), await measure(line, hashed(consume))];
  expect(received).toMatchObject({ size: 2 ** 30, hash: sent.hash });
  expect(Math.max(sent.residentMB, received.residentMB)).toBeLessThan(250);
});
