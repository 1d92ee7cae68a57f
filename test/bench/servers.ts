import { execFileSync, fork, spawn } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { chmodSync, chownSync, existsSync, mkdirSync, mkdtempSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { answers, freePort, LOOPBACK, startServer } from '../../infra/local/server-process.ts';
import { startZooKeeper } from '../../infra/local/zookeeper.ts';
import { startMinio } from '../harness/minio.ts';

// As a server would run it: the optimising compiler and a real heap.
const JVM = ['-XX:TieredStopAtLevel=4', '-Xms512m', '-Xmx2g'];
const ZOO_CFG = { '4lw.commands.whitelist': '*' };
const POSTGRES = '/usr/lib/postgresql';
const REPO = join(import.meta.dirname, '../..');

/** Every server syncs each write to the same disk before it answers. */
export class Servers {
  folder = mkdtempSync(join(tmpdir(), 'bucketline-bench-'));
  #running = [];

  async start() {
    if (!existsSync(POSTGRES)) throw new Error('The peers need servers. Run: apt-get install redis-server postgresql');
    chmodSync(this.folder, 0o755);
    const directory = join(this.folder, 'zookeeper');
    this.zookeeper = this.#keep(await startZooKeeper({ directory, config: ZOO_CFG, jvmOptions: JVM }));
    this.minio = this.#keep(await startMinio({ directory: join(this.folder, 'minio'), bucket: 'bench' }));
    this.redisPort = await this.#startRedis();
    this.postgresPort = await this.#startPostgres();
    for (const name of Object.keys(process.env)) if (/^(AWS|BUCKETLINE)_/.test(name)) delete process.env[name];
    Object.assign(process.env, this.minio.env, { BUCKETLINE_ZOOKEEPER: this.zookeeper.address });
  }

  async startEnsemble() {
    const peers = {};
    for (const id of [1, 2, 3]) peers[`server.${id}`] = `${LOOPBACK}:${await freePort()}:${await freePort()}`;
    const start = (id) => {
      const config = { ...ZOO_CFG, ...peers, myid: String(id) };
      return startZooKeeper({ directory: join(this.folder, `member-${id}`), config, jvmOptions: JVM });
    };
    const members = (await Promise.all([1, 2, 3].map(start))).map((member) => this.#keep(member));
    const stop = () => Promise.all(members.map((member) => member.stop()));
    return { address: members.map(({ address }) => address).join(','), stop };
  }

  /** Runs `bucketline serve` as it was built. */
  async startServe(zookeeper = this.zookeeper.address) {
    const token = randomBytes(24).toString('hex');
    const env = { ...process.env, BUCKETLINE_ZOOKEEPER: zookeeper, BUCKETLINE_ADMIN_TOKEN: token };
    const args = [join(REPO, 'dist/lib/cli/main.js'), 'serve', '--port', '0', '--log-level', 'error'];
    const { child, stop } = this.adopt(spawn(process.execPath, args, { env, stdio: ['ignore', 'pipe', 'inherit'] }));
    const [url] = /http:\S+/.exec(await once(child.stdout, 'data'));
    return { url, token, stop };
  }

  /** Unlike the others, it keeps nothing on disk. Maven fetches it the first time. */
  async startElasticMq() {
    const jars = join(REPO, '.cache/elasticmq');
    const pom = join(import.meta.dirname, 'elasticmq/pom.xml');
    run([
      'mvn',
      '-B',
      '-q',
      '--strict-checksums',
      '-f',
      pom,
      'dependency:copy-dependencies',
      `-DoutputDirectory=${jars}`,
    ]);
    const [port, config] = [await freePort(), join(this.folder, 'elasticmq.conf')];
    const settings = [
      'include classpath("application.conf")',
      `node-address { host = "${LOOPBACK}", port = ${port} }`,
      `rest-sqs { bind-hostname = "${LOOPBACK}", bind-port = ${port} }`,
      'rest-stats.enabled = false',
    ];
    writeFileSync(config, settings.join('\n'));
    const command = ['java', ...JVM, `-Dconfig.file=${config}`, '-cp', `${jars}/*`, 'org.elasticmq.server.Main'];
    const url = `http://${LOOPBACK}:${port}`;
    const [logFile, isReady] = [join(this.folder, 'elasticmq.log'), () => answers(`${url}/health`)];
    return { url, ...this.#keep(await startServer({ name: 'ElasticMQ', command, port, logFile, isReady })) };
  }

  /** Runs a file of processes/, and gives the first thing that it reports. */
  async startProcess(name, settings) {
    const child = fork(join(import.meta.dirname, 'processes', name), [JSON.stringify(settings)], { execArgv: [] });
    const { exited, stop } = this.adopt(child);
    const died = exited.then(() => Promise.reject(new Error(`${name} ended early.`)));
    const [report] = await Promise.race([once(child, 'message'), died]);
    return { ...report, stop };
  }

  /** Has a child process end with the servers at the latest. */
  adopt(child) {
    const exited = once(child, 'exit');
    return this.#keep({ child, exited, stop: () => child.kill() && exited });
  }

  async stop() {
    await Promise.all(this.#running.map((server) => server.stop()));
    rmSync(this.folder, { recursive: true, force: true, maxRetries: 5 });
  }

  #keep(server) {
    this.#running.push(server);
    return server;
  }

  async #startRedis() {
    const port = await freePort();
    const durable = [
      '--appendonly',
      'yes',
      '--appendfsync',
      'always',
      '--save',
      '',
      '--maxmemory-policy',
      'noeviction',
    ];
    const command = ['redis-server', '--bind', LOOPBACK, '--port', String(port), '--dir', this.folder, ...durable];
    const isReady = async () => run(['redis-cli', '-h', LOOPBACK, '-p', String(port), 'ping']).includes('PONG');
    this.#keep(await startServer({ name: 'Redis', command, port, logFile: join(this.folder, 'redis.log'), isReady }));
    return port;
  }

  async #startPostgres() {
    const bin = join(POSTGRES, readdirSync(POSTGRES).sort((a, b) => b - a)[0], 'bin');
    const [data, port] = [join(this.folder, 'postgres'), await freePort()];
    mkdirSync(data);
    // PostgreSQL refuses to run as root.
    const root = process.getuid() === 0;
    const user = root ? ['setpriv', '--reuid=postgres', '--regid=postgres', '--clear-groups', '--pdeathsig=KILL'] : [];
    if (root) chownSync(data, Number(run(['id', '-u', 'postgres'])), Number(run(['id', '-g', 'postgres'])));
    run([...user, join(bin, 'initdb'), '-D', data, '-U', 'bench', '-A', 'trust', '--no-sync']);
    const settings = [
      `listen_addresses=${LOOPBACK}`,
      'unix_socket_directories=',
      'shared_buffers=1GB',
      'max_wal_size=8GB',
    ];
    const command = [
      ...user,
      join(bin, 'postgres'),
      '-D',
      data,
      '-p',
      String(port),
      ...settings.flatMap((s) => ['-c', s]),
    ];
    const isReady = async () =>
      run([join(bin, 'pg_isready'), '-h', LOOPBACK, '-p', String(port)]).includes('accepting');
    const logFile = join(this.folder, 'postgres.log');
    const server = await startServer({ name: 'PostgreSQL', command, port, logFile, isReady });
    // Killed outright, it would leave its shared memory and its children behind.
    const stop = async () => {
      run([...user, join(bin, 'pg_ctl'), '-D', data, '-m', 'immediate', '--no-wait', 'stop']);
      await new Promise((resolve) => setTimeout(resolve, 500));
      await server.stop();
    };
    this.#keep({ stop });
    return port;
  }
}

function run([command, ...args]) {
  return execFileSync(command, args, { cwd: '/', encoding: 'utf8', stdio: ['ignore', 'pipe', 'pipe'] });
}
