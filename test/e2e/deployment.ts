import { spawn } from 'node:child_process';
import { randomBytes, randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { cliPath } from '../harness/cli-bundle.ts';
import { newSecret } from '../push/target.ts';

/** A running bucketline, as the end-to-end tests see it. */
export interface Deployment {
  url: string;
  adminToken: string;
  signingSecret: string;
  zookeeper: { servers: string; root: string; auth: string };
  /** The name under which the deployment reaches this machine, if that is not loopback. */
  targetHost?: string;
  stop(): Promise<void>;
}

/** The deployment that BUCKETLINE_TEST_URL names, or else a `bucketline serve` of its own. */
export async function findDeployment(): Promise<Deployment> {
  if (!process.env.BUCKETLINE_TEST_URL) return startServe();
  const setting = (name: string) => {
    const value = process.env[`BUCKETLINE_TEST_${name}`]?.trim();
    if (!value)
      throw new Error(`With BUCKETLINE_TEST_URL, set BUCKETLINE_TEST_${name} too. See docs/local-testing.md.`);
    return value;
  };
  return {
    url: setting('URL').replace(/\/$/, ''),
    adminToken: setting('ADMIN_TOKEN'),
    signingSecret: setting('SIGNING_SECRET'),
    zookeeper: { servers: setting('ZOOKEEPER'), root: setting('ROOT'), auth: setting('ZOOKEEPER_AUTH') },
    targetHost: process.env.BUCKETLINE_TEST_TARGET_HOST,
    stop: async () => {},
  };
}

async function startServe(): Promise<Deployment> {
  const adminToken = randomBytes(32).toString('hex');
  const signingSecret = newSecret();
  const zookeeper = {
    servers: process.env.BUCKETLINE_ZOOKEEPER,
    root: `/e2e-${randomUUID()}`,
    auth: `e2e:${randomUUID()}`,
  };
  const server = await startProgram([process.execPath, cliPath(), 'serve', '--port', '0'], {
    env: {
      ...process.env,
      BUCKETLINE_ADMIN_TOKEN: adminToken,
      BUCKETLINE_SIGNING_SECRET: signingSecret,
      BUCKETLINE_ROOT: zookeeper.root,
      BUCKETLINE_ZOOKEEPER_AUTH: zookeeper.auth,
    },
  });
  return { ...server, adminToken, signingSecret, zookeeper };
}

/** Starts `serve` or `dev`, and waits for it to print its address. */
export async function startProgram([program, ...args]: string[], options: { env: NodeJS.ProcessEnv; cwd?: string }) {
  const child = spawn(program, args, { ...options, stdio: ['ignore', 'pipe', 'pipe'] });
  const ended = once(child, 'close');
  let [stdout, stderr] = ['', ''];
  child.stderr.on('data', (chunk) => {
    stderr += chunk;
  });
  const url = await new Promise<string>((found, failed) => {
    child.stdout.on('data', (chunk) => {
      stdout += chunk;
      const [, address] = /(http:\/\/[\d.]+:\d+)\s/.exec(stdout) ?? [];
      if (address) found(address);
    });
    ended.then(() => failed(new Error(`It ended before it listened:\n${stdout}${stderr}`)), failed);
  });
  const stop = async () => {
    child.kill('SIGTERM');
    await ended;
  };
  return { url, stop };
}

/** Calls the HTTP API as the admin. A plain object goes as JSON, and anything but a 2xx throws. */
export async function call(
  { url, adminToken }: Pick<Deployment, 'url' | 'adminToken'>,
  request: string,
  body?: object | string,
  contentType = 'application/json',
) {
  const [method, path] = request.split(' ');
  const response = await fetch(`${url}${path}`, {
    method,
    headers: { authorization: `Bearer ${adminToken}`, ...(body !== undefined && { 'content-type': contentType }) },
    body: typeof body === 'object' && !Buffer.isBuffer(body) ? JSON.stringify(body) : body,
  });
  const text = await response.text();
  if (!response.ok) throw new Error(`${request} was answered ${response.status}: ${text}`);
  return text && JSON.parse(text);
}
