import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import { build } from 'esbuild';
import { expect, test } from 'vitest';
import { ADMIN, received, testQueue } from '../http/fixture.ts';

test('500,000 enqueues that are not awaited fit in 256 MB of heap, and leave no gap', async () => {
  const { url, queue } = await testQueue();
  const contents = `import { createClient } from './lib/client/index.ts';
    const queue = createClient({ url: process.env.URL, token: process.env.TOKEN }).queue('q');
    const counts = {};
    const count = ({ code = 'stored' }) => (counts[code] = (counts[code] ?? 0) + 1);
    const calls = Array.from({ length: 500_000 }, (_, index) => queue.enqueue(String(index)));
    Promise.allSettled(calls).then((all) => all.forEach(({ value, reason }) => count(value ?? reason)));
    process.on('exit', () => console.log(JSON.stringify(counts)));`;
  const { outputFiles } = await build({
    stdin: { contents, resolveDir: '.' },
    bundle: true,
    minify: true,
    write: false,
  });
  const env = { URL: url, TOKEN: ADMIN };
  const { stdout } = await promisify(execFile)(
    process.execPath,
    ['--max-old-space-size=256', '-e', outputFiles[0].text],
    { env },
  );
  expect(JSON.parse(stdout)).toEqual({ stored: 20_000, OVERLOADED: 480_000 });
  expect((await received(queue)).filter(({ text }, index) => text !== `${index}`)).toEqual([]);
}, 400_000);
