import { hash } from 'node:crypto';
import { existsSync, mkdirSync, mkdtempSync, readdirSync, renameSync, rmSync, statSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { buildSync } from 'esbuild';

const REPOSITORY = resolve(import.meta.dirname, '../..');
// Inside the package, where the command finds package.json and what it loads by name.
const BUNDLES = join(REPOSITORY, '.cache/cli');
const STALE_MS = 3_600_000;

let bundle: string | undefined;

/** A program as a bundle, which starts several times faster than its source. Test files share it until a source changes. */
export function bundled(program: 'main' | 'worker-child') {
  bundle ??= join(BUNDLES, versionOfSources());
  if (!existsSync(bundle)) build(bundle);
  return join(bundle, `${program}.js`);
}

export const cliPath = () => bundled('main');

function versionOfSources() {
  const sources = ['lib', 'infra/local'].flatMap((folder) =>
    readdirSync(join(REPOSITORY, folder), { recursive: true }).map((file) => join(folder, file)),
  );
  const files = [...sources, 'package-lock.json', 'test/harness/cli-bundle.ts', 'test/harness/worker-child.ts'];
  return hash('sha1', files.map((file) => `${file} ${changedAt(join(REPOSITORY, file))}`).join('\n'));
}

function changedAt(path: string) {
  return statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0;
}

function build(folder: string) {
  mkdirSync(BUNDLES, { recursive: true });
  for (const old of readdirSync(BUNDLES).map((name) => join(BUNDLES, name))) {
    const at = changedAt(old);
    if (at && Date.now() - at > STALE_MS) rmSync(old, { recursive: true, force: true });
  }
  const outdir = mkdtempSync(join(BUNDLES, 'partial-'));
  buildSync({
    absWorkingDir: REPOSITORY,
    entryPoints: ['lib/cli/main.ts', 'infra/local/s3-server.ts', 'test/harness/worker-child.ts'],
    entryNames: '[name]',
    outdir,
    bundle: true,
    splitting: true,
    minifyWhitespace: true,
    format: 'esm',
    platform: 'node',
    target: 'node20',
    mainFields: ['module', 'main'],
    external: ['pino', 'standardwebhooks'],
    banner: { js: "const require = process.getBuiltinModule('module').createRequire(import.meta.url);" },
  });
  try {
    renameSync(outdir, folder);
  } catch (error) {
    // Another test file was first.
    if (!existsSync(folder)) throw error;
    rmSync(outdir, { recursive: true });
  }
}
