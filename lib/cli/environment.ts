import { devNull } from 'node:os';
import { dirname } from 'node:path';
import { quote } from '../core/input.ts';
import { findDevFolder, readSettings } from './dev/folder.ts';
import { ownerOf } from './dev/ownership.ts';
import { EXIT, Failure } from './exit.ts';

/** The environment as the user gave it. Their commands get this one, and so keep their own AWS account. */
export const USER_ENVIRONMENT: NodeJS.ProcessEnv = { ...process.env };

const ABOUT_STORES = /^(AWS_|BUCKETLINE_(ZOOKEEPER|ROOT$|S3_|ADMIN_TOKEN|SIGNING_SECRET))/;

export function namesStores(env: NodeJS.ProcessEnv): boolean {
  return Boolean(env.BUCKETLINE_ZOOKEEPER || env.BUCKETLINE_S3_BUCKET);
}

/** Points this process at the stores of `bucketline dev`, with nothing left of any others. */
export function useDevSettings(settings: NodeJS.ProcessEnv): void {
  for (const name of Object.keys(process.env)) if (ABOUT_STORES.test(name)) delete process.env[name];
  Object.assign(process.env, settings, { AWS_CONFIG_FILE: devNull, AWS_SHARED_CREDENTIALS_FILE: devNull });
}

/** Unless the environment names stores, takes those of the `bucketline dev` in this folder or above. */
export async function findStores(): Promise<void> {
  if (namesStores(process.env)) return;
  const folder = findDevFolder(process.cwd());
  if (!folder) {
    throw new Failure(
      EXIT.usage,
      'No stores are set. Run "bucketline dev" in this folder, or set BUCKETLINE_ZOOKEEPER and BUCKETLINE_S3_BUCKET.',
    );
  }
  const where = quote(dirname(folder));
  if (!(await ownerOf(folder))) {
    throw new Failure(EXIT.unavailable, `"bucketline dev" is not running in ${where}. Start it there, and try again.`);
  }
  const settings = readSettings(folder);
  if (!namesStores(settings)) throw new Failure(EXIT.unavailable, `"bucketline dev" is still starting in ${where}.`);
  useDevSettings(settings);
}
