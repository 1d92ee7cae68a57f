import { randomBytes, randomUUID } from 'node:crypto';
import { S3Client } from '@aws-sdk/client-s3';
import { silent } from '../../dist/lib/core/logger.js';
import { fourLetterWord } from '../harness/zookeeper-proxy.ts';
import { range, sizeOf } from './measure.ts';
import { metered } from './systems/metered.js';

export const TOKEN = randomBytes(24).toString('hex');
const FILLER = randomBytes(1024).toString('base64url');

/** Text that begins with its number and its due time, as processes/checked-worker.js reads them. */
export function textOf(number, bytes = 100, due = 0) {
  return String(number).padStart(10, '0') + String(due).padStart(13, '0') + FILLER.slice(0, bytes - 23);
}

/** Enqueues `messageOf(0)`, `messageOf(1)` and so on in order, in batches of 1,000 of which a few are under way. */
export async function fill(queue, count, messageOf) {
  let sent = 0;
  const send = async () => {
    while (sent < count) {
      const from = sent;
      sent = Math.min(count, sent + 1000);
      await queue.enqueueBatch(range(sent - from, from).map(messageOf));
    }
  };
  await Promise.all(range(4).map(send));
}

/** Makes a case that runs once for each size, under a root of its own so that a sweep meets no other's queues. */
export function atEachSize(work) {
  return async (bench) => {
    for (const size of bench.sizes) {
      const trial = new Trial(bench, size);
      trial.connection = await trial.connect();
      await work(trial);
      await trial.close();
    }
  };
}

/** One run of a case about scale. */
class Trial {
  root = `/scale-${randomUUID()}`;
  /** What the titles of its rows begin with. */
  title = '';
  #bench;
  #size;
  #connections = [];

  constructor(bench, size) {
    this.servers = bench.servers;
    this.tiny = size === 'tiny';
    this.#bench = bench;
    this.#size = size;
  }

  get line() {
    return this.connection.line;
  }

  size(full, tiny) {
    return { full, tenth: Math.ceil(full / 10), tiny }[this.#size];
  }

  async connect(options) {
    this.#connections.push(await metered({ root: this.root, ...options }));
    return this.#connections.at(-1);
  }

  /** What a function or the HTTP server runs on, with a new connection. */
  async runtime() {
    const connection = await this.connect();
    return { connection: async () => connection, env: { BUCKETLINE_ADMIN_TOKEN: TOKEN }, logger: silent };
  }

  /** Gives a function that makes connections whose S3 is so far away. */
  async distant(delayMs) {
    const { endpoint } = await this.servers.startProcess('slow-s3.js', { port: this.servers.minio.port, delayMs });
    const requestHandler = () => ({ httpAgent: { keepAlive: true, maxSockets: 256 } });
    return () =>
      this.connect({ s3: new S3Client({ endpoint, forcePathStyle: true, requestHandler: requestHandler() }) });
  }

  /** Runs processes/checked-worker.js to its end. */
  work(queues, settings) {
    const names = [queues].flat().map(({ name }) => name);
    const all = { root: this.root, queues: names, ...settings };
    return this.servers.startProcess('checked-worker.js', all);
  }

  /** The requests and bytes that ZooKeeper itself says it received during `work`, with the time and this process's CPU. */
  async costOf(work) {
    const read = async () => {
      const figures = await fourLetterWord('mntr', this.servers.zookeeper.address);
      const figure = (name) => Number(new RegExp(`^zk_${name}\\s+(\\d+)`, 'm').exec(figures)[1]);
      const { user, system } = process.cpuUsage();
      return [figure('packets_received'), figure('bytes_received_count'), (user + system) / 1000, performance.now()];
    };
    const before = await read();
    const result = await work();
    const [requests, bytes, cpuMs, ms] = (await read()).map((value, index) => value - before[index]);
    return { requests, bytes, cpuMs, ms, result };
  }

  report(what, unit, value, limit) {
    this.#bench.bound(`${this.title}: ${what}`, unit, value, limit);
  }

  compare(what, unit, results, target) {
    this.#bench.report(`${this.title}: ${what}`, unit, results, [[Object.keys(results)[1], target]]);
  }

  reportFill(what, count, { ms, cpuMs }) {
    this.report(what, 'a second', (1000 * count) / ms);
    this.report("the producer's CPU for each", 'µs', (1000 * cpuMs) / count);
  }

  reportMemory(...workers) {
    this.report("the worker's peak memory", 'MB', Math.max(...workers.map(({ residentMb }) => residentMb)), 300);
  }

  async reportZnodes() {
    await this.line.sweep();
    this.report(
      'znodes after a sweep',
      'znodes',
      (await sizeOf(this.connection.stores.zookeeper, '/data')).znodes,
      5000,
    );
  }

  close() {
    return Promise.all(this.#connections.map(({ line }) => line.close()));
  }
}
