import net from 'node:net';
import tls from 'node:tls';
import { messageOf } from '../core/errors.ts';
import { ClientAdapter, type SessionCredentials } from './client-adapter.ts';
import { ageOf, type LocalTime, localTime } from './clock.ts';
import type { ServerAddress, ZooKeeperConfig } from './config.ts';
import { frameSplitter, LOST, OK, type WatchEvent, type ZooKeeperReply, type ZooKeeperRequest } from './protocol.ts';

export type Handshake =
  | { outcome: 'accepted'; credentials: SessionCredentials; sent: LocalTime }
  | { outcome: 'expired' }
  | { outcome: 'failed'; cause: string };

interface ConnectionEvents {
  answered(): void;
  replied(request: ZooKeeperRequest, reply: ZooKeeperReply): void;
  /** The leader, which decides on expiry, has heard of the session since `sent`. */
  confirmed(sent: LocalTime): void;
  changed(path: string, event: WatchEvent): void;
  closed(cause: string): void;
}

interface DialOptions {
  server: ServerAddress;
  lookup?: net.LookupFunction;
  /** The session to resume. Without one the server makes a new session. */
  credentials: SessionCredentials | undefined;
  /** A server that has not seen this transaction hangs up. */
  zxid: bigint;
  timeoutMs: number;
}

// Silence is counted in ticks of a timer, not in elapsed time. A blocked event loop misses its ticks and reads the
// socket between any two, so the server is never blamed for this process's delay. A dead server is noticed in time
// to resume the session on another.
const TICKS_PER_SESSION = 12;
const TICKS_PER_HEARTBEAT = 2;
const SILENT_TICKS = 5;

/** One TCP connection. It never reconnects, and every request on it gets a reply, if only `CONNECTION_LOSS`. */
export class ServerConnection {
  readonly handshake: Promise<Handshake>;
  readonly server: ServerAddress;
  /** Whoever adopts the connection after its handshake sets these. */
  events: ConnectionEvents | undefined;
  open = true;
  /** The session has since been resumed on another connection, so nothing more should be sent on this one. */
  superseded = false;
  /** It identifies the server's TLS certificate. */
  fingerprint: string | undefined;
  readonly #socket: net.Socket;
  readonly #adapter: ClientAdapter;
  #settleHandshake: (handshake: Handshake) => void = () => {};
  #timer: NodeJS.Timeout;
  /** When the handshake, and after it the latest heartbeat, was sent. */
  #lastSent = localTime();
  #accepted = false;
  #silentTicks = 0;

  constructor(config: ZooKeeperConfig, { server, lookup, credentials, zxid, timeoutMs }: DialOptions) {
    this.server = server;
    this.handshake = new Promise((resolve) => (this.#settleHandshake = resolve));
    this.#adapter = new ClientAdapter(config, credentials, zxid, {
      write: (bytes) => this.#write(bytes),
      connected: (granted) => this.#connected(granted),
      replied: () => this.events?.answered(),
      changed: (path, event) => this.events?.changed(path, event),
    });
    const split = frameSplitter((frame) => this.open && this.#adapter.receive(frame));
    const { host, port, servername } = server;
    const ready = (): void => {
      if (config.tls) this.fingerprint = (this.#socket as tls.TLSSocket).getPeerCertificate().fingerprint256;
      this.#lastSent = localTime();
      this.#adapter.sendHandshake();
    };
    this.#socket = config.tls
      ? tls.connect({ servername, lookup, ...config.tls, host, port }, ready)
      : net.connect({ host, port, lookup }, ready);
    this.#socket
      .unref()
      .setNoDelay()
      .on('error', (error: NodeJS.ErrnoException) => this.destroy(error.message || String(error.code)))
      .on('close', () => this.destroy('it closed the connection'))
      .on('data', (chunk: Buffer) => {
        this.#silentTicks = 0;
        try {
          split(chunk);
        } catch (error) {
          this.destroy(messageOf(error));
        }
      });
    this.#timer = setInterval(() => this.#countSilence(), timeoutMs / SILENT_TICKS).unref();
  }

  get zxid(): bigint {
    return this.#adapter.zxid;
  }

  /** It may be called only after the handshake was accepted. */
  request(request: ZooKeeperRequest): Promise<ZooKeeperReply> {
    return new Promise((resolve) => {
      if (!this.open) return resolve(LOST);
      this.#adapter.send(request, (reply) => {
        this.events?.replied(request, reply);
        resolve(reply);
      });
    });
  }

  /** Asks the server to end the session, and then hangs up. Says whether the session is known to be over. */
  async closeSession(timeoutMs: number): Promise<boolean> {
    const timer = setTimeout(() => this.destroy('it did not answer'), timeoutMs);
    const { outcome } = await this.handshake;
    const over = outcome === 'accepted' ? (await this.request({ type: 'close' })).code === OK : outcome === 'expired';
    clearTimeout(timer);
    this.destroy('the session was closed');
    return over;
  }

  /** Hangs up after the sockets have been read once more, so that the replies which have arrived still count. */
  supersede(): void {
    this.superseded = true;
    setTimeout(() => setImmediate(() => this.destroy('the session was resumed while the event loop was blocked')));
  }

  destroy(cause: string): void {
    if (!this.open) return;
    this.open = false;
    clearInterval(this.#timer);
    this.#socket.destroy();
    this.#settleHandshake({ outcome: 'failed', cause });
    this.#adapter.failPending();
    this.events?.closed(cause);
  }

  /** Requests made in one turn of the event loop share a system call. */
  #write(bytes: Buffer): void {
    if (!this.#socket.writableCorked) {
      this.#socket.cork();
      process.nextTick(() => this.#socket.uncork());
    }
    this.#socket.write(bytes);
  }

  #connected(credentials: SessionCredentials | undefined): void {
    if (!credentials) {
      this.#settleHandshake({ outcome: 'expired' });
      this.destroy('it had expired the session');
      return;
    }
    this.#settleHandshake({ outcome: 'accepted', credentials, sent: this.#lastSent });
    this.#accepted = true;
    clearInterval(this.#timer);
    const tickMs = credentials.timeoutMs / TICKS_PER_SESSION;
    this.#timer = setInterval(() => {
      this.#countSilence();
      // The heartbeat is due half a tick early, so that a timer's jitter does not put it off by a whole one.
      if (ageOf(this.#lastSent) >= (TICKS_PER_HEARTBEAT - 0.5) * tickMs) void this.#heartbeat();
    }, tickMs).unref();
  }

  #countSilence(): void {
    const waiting = this.#adapter.awaitsReply || !this.#accepted;
    if (waiting && ++this.#silentTicks >= SILENT_TICKS) this.destroy('it did not answer');
  }

  /**
   * A follower that is cut off from its leader goes on answering pings and reads while the leader expires the session.
   * A sync goes to the leader, and writes nothing. Followers report their live sessions only twice a tick, so its reply
   * proves only that the leader has heard of the heartbeat before it.
   */
  async #heartbeat(): Promise<void> {
    const previous = this.#lastSent;
    this.#lastSent = localTime();
    if ((await this.request({ type: 'sync' })).code === OK) this.events?.confirmed(previous);
  }
}
