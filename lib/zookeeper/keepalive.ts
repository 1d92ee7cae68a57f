import { MessageChannel, receiveMessageOnPort, Worker } from 'node:worker_threads';
import { messageOf } from '../core/errors.ts';
import type { SessionCredentials } from './client-adapter.ts';
import type { LocalTime } from './clock.ts';
import type { ZooKeeperConfig } from './config.ts';

/**
 * The thread's program. It is text that needs only Node's own modules, so that no bundler can move or rewrite it. The
 * main thread keeps putting off a time in shared memory, which wakes nothing. Once that has passed, it sends the handshake
 * that resumes the session, which the leader counts as contact, reports when it did, and hangs up. Every twentieth of the
 * timeout it tries the next server, and each time round them it begins at the next address of a name.
 */
const PROGRAM = `
const { port, servers, tls, pinned, id, password, timeoutMs, origin, due } = require('node:worker_threads').workerData;
const transport = require(tls ? 'node:tls' : 'node:net');
const secureContext = tls && transport.createSecureContext(tls);
const now = () => Number(process.hrtime.bigint()) / 1e6 - origin;

// The frame holds its length, the protocol's version, a zxid of 0, the timeout, the session's id and its password.
const handshake = Buffer.concat([Buffer.alloc(20), id, Buffer.from([0, 0, 0, password.length]), password]);
handshake.writeInt32BE(handshake.length - 4, 0);
handshake.writeInt32BE(timeoutMs, 16);
let [timer, fingerprint, turn] = [undefined, undefined, 0];

function renewAt(time) {
  clearTimeout(timer);
  timer = setTimeout(renew, Math.max(0, time - now()));
}

const lookupFrom = (round) => (host, options, done) =>
  require('node:dns').lookup(host, { ...options, all: true }, (error, found) => {
    if (error) return done(error);
    found.sort((a, b) => a.address.localeCompare(b.address));
    done(null, [...found.splice(round % found.length), ...found]);
  });

function renew() {
  const dueAt = Number(Atomics.load(due, 0));
  if (dueAt > now()) return renewAt(dueAt);
  const [sent, index] = [{ monotonic: now(), wall: Date.now() }, turn++];
  renewAt(sent.monotonic + timeoutMs / 20);
  const { servername, ...address } = servers[index % servers.length];
  const dialling = { servername, autoSelectFamily: true, lookup: lookupFrom(Math.floor(index / servers.length)) };
  const socket = transport.connect({ ...dialling, ...tls, secureContext, ...address }, () => {
    if (pinned && socket.getPeerCertificate().fingerprint256 !== fingerprint) socket.destroy();
    else socket.write(handshake);
  });
  socket.setTimeout(timeoutMs / 2, () => socket.destroy()).on('error', () => {});
  socket.on('readable', () => {
    const reply = socket.read(20);
    if (!reply) return;
    socket.destroy();
    // For a session that has expired, the server grants no time and gives another id.
    if (reply.length < 20 || reply.readInt32BE(8) <= 0 || !reply.subarray(12).equals(id)) return;
    port.postMessage(sent);
    turn = index;
    renewAt(sent.monotonic + timeoutMs / 4);
  });
}

port.on('message', (message) => {
  fingerprint = message.fingerprint;
  renewAt(0);
});`;

/**
 * A thread that keeps a session from expiring while the event loop is blocked. It stops with its process, so one that
 * is killed or frozen still loses the session, and it never keeps the process alive.
 */
export class KeepaliveThread {
  readonly #channel = new MessageChannel();
  readonly #due = new BigInt64Array(new SharedArrayBuffer(8));
  /** The last message to the thread, which begins its work with the first. */
  #sent: { fingerprint: string | undefined } | undefined;
  #worker: Worker | undefined;

  /** The thread starts by itself, also if the event loop is blocked from here on. */
  constructor({ servers, tls, logger }: ZooKeeperConfig, credentials: SessionCredentials) {
    const failed = (error: unknown): void =>
      logger.warn({ error: messageOf(error) }, 'No thread keeps the ZooKeeper session while the event loop is blocked');
    // These two options cannot be given to a thread, which then trusts just the certificate that they last accepted.
    const { checkServerIdentity, secureContext, ...plain } = tls ?? {};
    const pinned = Boolean(checkServerIdentity ?? secureContext);
    const port = this.#channel.port2;
    const origin = Number(process.hrtime.bigint()) / 1e6 - performance.now();
    const secure = tls && (pinned ? { ...plain, rejectUnauthorized: false } : plain);
    try {
      this.#worker = new Worker(PROGRAM, {
        eval: true,
        workerData: { ...credentials, port, servers, tls: secure, pinned, origin, due: this.#due },
        transferList: [port],
        resourceLimits: { maxYoungGenerationSizeMb: 1 },
        // Loaders and preloaded agents would slow its start and take memory.
        execArgv: [],
        env: { ...process.env, NODE_OPTIONS: '' },
      });
      this.#worker.on('error', failed).unref();
    } catch (error) {
      failed(error);
    }
  }

  /** Has the thread do nothing until `time`, on the clock of `performance.now()`. */
  postpone(time: number, fingerprint: string | undefined): void {
    Atomics.store(this.#due, 0, BigInt(Math.ceil(time)));
    if (this.#sent && this.#sent.fingerprint === fingerprint) return;
    this.#sent = { fingerprint };
    this.#channel.port1.postMessage(this.#sent);
  }

  /** When the thread sent the next of its accepted handshakes that has not been asked for yet. */
  nextRenewal(): LocalTime | undefined {
    return receiveMessageOnPort(this.#channel.port1)?.message;
  }

  stop(): void {
    this.#channel.port1.close();
    void this.#worker?.terminate();
  }
}
