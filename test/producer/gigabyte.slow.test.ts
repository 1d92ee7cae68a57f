import { execFile } from 'node:child_process';
import { mkdir, mkdtemp, rm } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import { promisify } from 'node:util';
import { expect, onTestFinished, test } from 'vitest';
import { plain } from '../harness/queue.ts';

const run = promisify(execFile);
const REPOSITORY = resolve(import.meta.dirname, '../../..');

const PRODUCE = `
  async function* body() {
    while (size < 2 ** 30) yield seen(Buffer.alloc(65536, size / 65536 % 251));
  }
  await queue.enqueue(body());`;
const CONSUME = `
  await queue.drain(async (message) => {
    for await (const chunk of await message.stream()) seen(chunk);
  });`;

test('a 1 GiB body goes in and comes out in under 250 MB of memory', { timeout: 1_800_000 }, async () => {
  // Inside the package, where the build finds its dependencies.
  await mkdir(join(REPOSITORY, '.tools'), { recursive: true });
  const build = await mkdtemp(join(REPOSITORY, '.tools/build-'));
  onTestFinished(() => rm(build, { recursive: true }));
  await run('npx', ['tsc', '--noCheck', '--outDir', build], { cwd: REPOSITORY });
  const { line } = await plain();

  const measure = async (work) => {
    const program = `
      import { createHash } from 'node:crypto';
      import { connect } from ${JSON.stringify(pathToFileURL(join(build, 'lib/index.js')))};
      const line = await connect({ root: ${JSON.stringify(line.root)}, sessionTimeoutMs: 60000 });
      const queue = line.queue('q');
      const hash = createHash('sha256');
      let size = 0;
      const seen = (chunk) => (hash.update(chunk), (size += chunk.length), chunk);
      ${work}
      await line.close();
      const [residentMB, seconds] = [process.resourceUsage().maxRSS * 1024 / 1e6, process.uptime()].map(Math.round);
      console.log(JSON.stringify({ size, hash: hash.digest('hex'), residentMB, seconds }));`;
    return JSON.parse((await run(process.execPath, ['--input-type=module', '--eval', program])).stdout);
  };
  const [sent, received] = [await measure(PRODUCE), await measure(CONSUME)];
  console.log({ sent, received });
  expect(received).toMatchObject({ size: 2 ** 30, hash: sent.hash });
  expect(Math.max(sent.residentMB, received.residentMB)).toBeLessThan(250);
});
