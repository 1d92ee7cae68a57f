import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { build } from 'esbuild';
import { type S3Proxy, s3Proxy } from '../harness/s3-proxy.ts';
import { type ZooKeeperProxy, zookeeperProxy } from '../harness/zookeeper-proxy.ts';
import type { Recorder } from './history.ts';
import { CALL_TIMEOUT_MS, type Orders, type Part, SESSION_TIMEOUT_MS } from './plan.ts';

export interface Setting {
  /** From `bundleActor`. */
  actor: string;
  zookeepers: string[];
  /** The variables that point at S3. */
  s3: Record<string, string | undefined>;
  root: string;
  record: Recorder;
}

/** The S3 that the tests share. */
export function sharedS3(): Setting['s3'] {
  return Object.fromEntries(Object.entries(process.env).filter(([name]) => /^AWS_|_S3_BUCKET$/.test(name)));
}

/** As one file, the actor starts in a fraction of the time. */
export async function bundleActor(directory: string): Promise<string> {
  const outfile = join(directory, 'actor.cjs');
  const entryPoints = [join(import.meta.dirname, 'actor/main.ts')];
  await build({
    entryPoints,
    outfile,
    bundle: true,
    platform: 'node',
    target: 'node20',
    mainFields: ['module', 'main'],
    logLevel: 'error',
  });
  return outfile;
}

/** One process of the cast through all its lives, and the proxies that are its only way to the stores. */
export class Player {
  readonly zookeepers: ZooKeeperProxy[];
  readonly s3: S3Proxy;
  readonly #part: Part;
  readonly #setting: Setting;
  #child: ChildProcess | undefined;
  #lives = 0;

  private constructor(part: Part, setting: Setting, zookeepers: ZooKeeperProxy[], s3: S3Proxy) {
    this.#part = part;
    this.#setting = setting;
    this.zookeepers = zookeepers;
    this.s3 = s3;
    // The proxy's list of requests would grow for as long as the run.
    s3.onRequest(() => void s3.requests.pop());
  }

  static async create(part: Part, setting: Setting): Promise<Player> {
    const zookeepers = await Promise.all(setting.zookeepers.map((address) => zookeeperProxy(address)));
    return new Player(part, setting, zookeepers, await s3Proxy(setting.s3.AWS_ENDPOINT_URL_S3));
  }

  /** Of its present life. */
  get name(): string {
    return `${this.#part.name}.${this.#lives}`;
  }

  /** Does nothing if it is running. Resolves when it has connected, or is gone. */
  async start(): Promise<void> {
    if (this.#child) return;
    this.#lives++;
    const { name } = this;
    const { actor, record, root, s3 } = this.#setting;
    const env = {
      ...s3,
      AWS_ENDPOINT_URL_S3: this.s3.endpoint,
      AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED: 'true',
      AWS_CONFIG_FILE: '/dev/null',
      AWS_SHARED_CREDENTIALS_FILE: '/dev/null',
      BUCKETLINE_ZOOKEEPER: this.zookeepers.map(({ address }) => address).join(),
      BUCKETLINE_ROOT: root,
      BUCKETLINE_SESSION_TIMEOUT_MS: String(SESSION_TIMEOUT_MS),
      BUCKETLINE_TIMEOUT_MS: String(CALL_TIMEOUT_MS),
    };
    record({ e: 'spawned', process: name, roles: this.#part.roles });
    const child = fork(actor, [JSON.stringify({ ...this.#part, name })], {
      env,
      execArgv: ['--expose-gc'],
      stdio: ['ignore', 'ignore', 'pipe', 'ipc'],
    });
    this.#child = child;
    let stderr = '';
    child.stderr?.on('data', (chunk) => {
      stderr = (stderr + chunk).slice(-2000);
    });
    await new Promise((resolve) => {
      child.once('message', resolve).once('close', (status, signal) => {
        const crashed = this.#child === child;
        if (crashed) this.#child = undefined;
        record({
          e: 'gone',
          process: name,
          crash: crashed ? `it ended with ${signal ?? status}. ${stderr}` : undefined,
        });
        resolve(undefined);
      });
    });
  }

  /** Gives whether there was a process to kill. */
  async kill(): Promise<boolean> {
    const child = this.#child;
    this.#child = undefined;
    if (!child?.kill('SIGKILL')) return false;
    await once(child, 'close');
    return true;
  }

  signal(signal: 'SIGSTOP' | 'SIGCONT'): boolean {
    return this.#child?.kill(signal) ?? false;
  }

  order(orders: Partial<Orders>): void {
    this.#child?.send(Object.assign(this.#part.orders, orders), () => {});
  }

  measure(): Promise<{ heapBytes: number; sockets: number }> {
    return this.#ask('measure');
  }

  /** Resolves once it has stopped making work, and its last calls have been answered. */
  rest(): Promise<void> {
    return this.#ask('rest');
  }

  async close(): Promise<void> {
    await this.kill();
    await Promise.all([this.s3, ...this.zookeepers].map((proxy) => proxy.close()));
  }

  async #ask(request: 'measure' | 'rest') {
    const child = this.#child as ChildProcess;
    child.send(request);
    const [answer] = await once(child, 'message', { signal: AbortSignal.timeout(60_000) }).catch(() => {
      throw new Error(`${this.name} did not ${request} within a minute.`);
    });
    return answer;
  }
}
