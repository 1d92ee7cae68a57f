import { fileURLToPath } from 'node:url';
import { type BuildOptions, build } from 'esbuild';
import { zipSync } from 'fflate';

/** The ZooKeeper client and pino are CommonJS, and load Node's modules with `require`. */
const BANNER =
  "import { createRequire as makeRequire } from 'node:module'; const require = makeRequire(import.meta.url);";

export const BUNDLING = {
  bundle: true,
  write: false,
  platform: 'node',
  target: 'node20',
  format: 'esm',
  // The AWS SDK's ES modules can be pruned, and its CommonJS cannot.
  mainFields: ['module', 'main'],
  // Names are left as they are. Stack traces stay readable, and a start is quicker than with a source map or `keepNames`.
  minifyWhitespace: true,
  minifySyntax: true,
  banner: { js: BANNER },
} satisfies BuildOptions;

/** The zip of one function: its compiled module with all that it imports, in one file, and any `extras`. */
export async function bundle(name: string, extras: Record<string, Uint8Array>): Promise<Uint8Array> {
  const { outputFiles } = await build({
    entryPoints: [fileURLToPath(new URL(`../../functions/${name}.js`, import.meta.url))],
    ...BUNDLING,
  });
  const code = Object.fromEntries(outputFiles.map(({ contents }) => [`functions/${name}.mjs`, contents]));
  // With a fixed date the same code makes the same zip, and Serverless can tell that nothing has changed.
  return zipSync({ ...code, ...extras }, { mtime: '2000-01-02T00:00', os: 3, attrs: 0o100644 << 16 });
}
