import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { existsSync, mkdirSync, readdirSync, readFileSync, renameSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { readlink, symlink } from 'node:fs/promises';
import { type AddressInfo, connect, createServer } from 'node:net';
import { dirname, join, resolve } from 'node:path';
import { parseEnv } from 'node:util';
import { LOOPBACK } from '../../../infra/local/server-process.ts';
import { CommandFailure, EXIT } from '../shell/exit.ts';

const NAME = '.bucketline';
export const SETTINGS_FILE = 'env';
export const TOKEN_FILE = 'admin-token';

export function makeDevFolder(directory: string): string {
  const folder = resolve(directory, NAME);
  mkdirSync(folder, { recursive: true, mode: 0o700 });
  writeFileSync(join(folder, '.gitignore'), '*\n');
  return folder;
}

/** Finds the nearest `.bucketline/` at or above `directory`. Another user's could send our messages anywhere. */
export function findDevFolder(directory: string): string | undefined {
  const folder = join(directory, NAME);
  const found = statSync(folder, { throwIfNoEntry: false });
  if (found?.isDirectory() && found.uid === process.getuid?.()) return folder;
  return dirname(directory) === directory ? undefined : findDevFolder(dirname(directory));
}

/** The secrets are made at the first start and kept, so that they still work after a restart. */
export function secretsOf(folder: string): Record<string, string> {
  const keep = (name: string, fresh: string): string => {
    const file = join(folder, name);
    if (!existsSync(file)) writePrivately(file, `${fresh}\n`);
    return readFileSync(file, 'utf8').trim();
  };
  return {
    BUCKETLINE_ADMIN_TOKEN: keep(TOKEN_FILE, randomBytes(32).toString('hex')),
    BUCKETLINE_SIGNING_SECRET: keep('signing-secret', `whsec_${randomBytes(32).toString('base64')}`),
  };
}

/** Reads the variables that the latest start wrote, if there was one. */
export function readSettings(folder: string): NodeJS.ProcessEnv {
  const file = join(folder, SETTINGS_FILE);
  return existsSync(file) ? (parseEnv(readFileSync(file, 'utf8')) as NodeJS.ProcessEnv) : {};
}

/** Writes the variables in the form that `node --env-file` and a shell both read. */
export function writeSettings(folder: string, settings: Record<string, string>): void {
  const lines = Object.entries(settings).map(([name, value]) => `${name}='${value}'\n`);
  writePrivately(join(folder, SETTINGS_FILE), lines.join(''));
}

function writePrivately(file: string, text: string): void {
  writeFileSync(`${file}.new`, text, { mode: 0o600, flush: true });
  renameSync(`${file}.new`, file);
}

// Each start of `dev` makes the link `run-<next number>`, which holds its process id and a port that it keeps open.
// Only one of several starts can make a given link. The system frees the id and the port however the process ends, and
// either alone could be another program's by now.
const RUN = /^run-(\d+)$/;

/** Gives the id of the process that runs `dev` on this folder, if one does. */
export function ownerOf(folder: string): Promise<number | undefined> {
  return processOf(folder, latestRun(folder));
}

/** Makes the folder this process's, until it ends. */
export async function lockFolder(folder: string): Promise<void> {
  const refusal = (which: string): CommandFailure =>
    new CommandFailure(
      EXIT.conflict,
      `"bucketline dev" is already running in this folder${which}. Use it, or stop it first.`,
    );
  const latest = latestRun(folder);
  const owner = await processOf(folder, latest);
  if (owner) throw refusal(`, as process ${owner}`);

  const presence = createServer((socket) => socket.destroy()).unref();
  await once(presence.listen(0, LOOPBACK), 'listening');
  const { port } = presence.address() as AddressInfo;
  await symlink(`${process.pid}:${port}`, join(folder, `run-${latest + 1}`)).catch((error) => {
    throw error.code === 'EEXIST' ? refusal('') : error;
  });
  rmSync(join(folder, `run-${latest}`), { force: true });
}

function latestRun(folder: string): number {
  return Math.max(0, ...readdirSync(folder).map((name) => Number(RUN.exec(name)?.[1] ?? 0)));
}

async function processOf(folder: string, run: number): Promise<number | undefined> {
  try {
    const [pid, port] = (await readlink(join(folder, `run-${run}`))).split(':');
    process.kill(Number(pid), 0);
    const socket = connect(Number(port), LOOPBACK);
    await once(socket, 'connect');
    socket.destroy();
    return Number(pid);
  } catch {
    return undefined;
  }
}
