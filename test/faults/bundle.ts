import { basename, join } from 'node:path';
import { build } from 'esbuild';

/** Builds a program of this folder into one file in `directory`, which starts quickly and needs no TypeScript loader. */
export async function bundle(program: string, directory: string): Promise<string> {
  const outfile = join(directory, `${basename(program, '.ts')}.cjs`);
  await build({
    entryPoints: [join(import.meta.dirname, program)],
    outfile,
    bundle: true,
    platform: 'node',
    target: 'node20',
    mainFields: ['module', 'main'],
    logLevel: 'error',
  });
  return outfile;
}
