import net from 'node:net';
import tls from 'node:tls';
import { messageOf } from '../core/errors.ts';
import { CONNECTION_LOSS, OK, spoilsConnection } from './codes.ts';
import { frameSplitter } from './frames.ts';
import { ageOf, type Moment, now } from './moment.ts';
import type { Change, Reply, Request } from './packets.ts';
import type { Server, Settings } from './settings.ts';
import { type Ticket, Wire } from './wire.ts';

export type Greeting =
  { outcome: 'accepted'; ticket: Ticket; sent: Moment } | { outcome: 'expired' } | { outcome: 'failed'; cause: string };

export interface ConnectionEvents {
  answered(): void;
  /** The leader, which decides on expiry, has heard of the session since `sent`. */
  confirmed(sent: Moment): void;
  changed(path: string, change: Change): void;
  closed(cause: string): void;
}

export interface Handshake {
  server: Server;
  /** The session to resume. Without one the server makes a new session. */
  ticket: Ticket | undefined;
  /** A server that has not seen this transaction hangs up. */
  zxid: bigint;
  timeoutMs: number;
}

interface Pending {
  resolve(reply: Reply): void;
  next?: Pending;
}

// Silence is counted in beats of a timer, not in elapsed time. A blocked event loop misses its beats and reads the
// socket between any two, so the server is never blamed for this process's delay. A dead server is noticed in time
// to resume the session on another.
const BEATS_PER_SESSION = 12;
const BEATS_PER_HEARTBEAT = 2;
const SILENT_BEATS = 5;

const LOST: Reply = { code: CONNECTION_LOSS };

/** One TCP connection. It never reconnects, and every request on it gets a reply, if only `CONNECTION_LOSS`. */
export class Connection {
  readonly greeting: Promise<Greeting>;
  readonly server: Server;
  /** Set by whoever adopts the connection after its greeting. */
  events: ConnectionEvents | undefined;
  readonly #socket: net.Socket;
  readonly #wire: Wire;
  #greet: (greeting: Greeting) => void = () => {};
  #timer: NodeJS.Timeout;
  #first: Pending | undefined;
  #last: Pending | undefined;
  /** When the handshake, and after it the latest heartbeat, was sent. */
  #hailed: Moment = now();
  #greeted = false;
  #silentBeats = 0;
  #open = true;

  constructor(settings: Settings, { server, ticket, zxid, timeoutMs }: Handshake) {
    this.server = server;
    this.greeting = new Promise((resolve) => {
      this.#greet = resolve;
    });
    this.#wire = new Wire(settings, ticket, zxid, {
      write: (bytes) => this.#write(bytes),
      greeted: (granted) => this.#onGreeting(granted),
      replied: (reply) => this.#replied(reply),
      changed: (path, change) => this.events?.changed(path, change),
    });
    const split = frameSplitter((frame) => {
      if (this.#open) this.#wire.receive(frame);
    });
    this.#socket = dial(server, settings.tls, () => {
      this.#hailed = now();
      this.#wire.greet();
    })
      .setNoDelay()
      .on('error', (error: NodeJS.ErrnoException) => this.destroy(error.message || String(error.code)))
      .on('close', () => this.destroy('it closed the connection'))
      .on('data', (chunk: Buffer) => {
        this.#silentBeats = 0;
        try {
          split(chunk);
        } catch (error) {
          this.destroy(messageOf(error));
        }
      });
    this.#timer = setInterval(() => this.#countSilence(), timeoutMs / SILENT_BEATS);
  }

  get open(): boolean {
    return this.#open;
  }

  get zxid(): bigint {
    return this.#wire.zxid;
  }

  /** Only for a connection whose greeting was accepted. */
  request(request: Request): Promise<Reply> {
    if (!this.#open) return Promise.resolve(LOST);
    return new Promise((resolve) => {
      const pending: Pending = { resolve };
      this.#wire.send(request);
      if (this.#last) this.#last.next = pending;
      else this.#first = pending;
      this.#last = pending;
    });
  }

  destroy(cause: string): void {
    if (!this.#open) return;
    this.#open = false;
    clearInterval(this.#timer);
    this.#socket.destroy();
    this.#greet({ outcome: 'failed', cause });
    for (let pending = this.#first; pending; pending = pending.next) pending.resolve(LOST);
    this.#first = this.#last = undefined;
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

  #onGreeting(ticket: Ticket | undefined): void {
    if (!ticket) {
      this.#greet({ outcome: 'expired' });
      this.destroy('it had expired the session');
      return;
    }
    this.#greet({ outcome: 'accepted', ticket, sent: this.#hailed });
    this.#greeted = true;
    clearInterval(this.#timer);
    const beatMs = ticket.timeoutMs / BEATS_PER_SESSION;
    this.#timer = setInterval(() => {
      this.#countSilence();
      // Half a beat early, so that a timer's jitter does not put it off by a whole one.
      if (ageOf(this.#hailed) >= (BEATS_PER_HEARTBEAT - 0.5) * beatMs) void this.#heartbeat();
    }, beatMs);
  }

  #replied(reply: Reply): void {
    if (spoilsConnection(reply.code)) {
      this.destroy(`it answered with error ${reply.code}`);
      return;
    }
    const { resolve, next } = this.#first as Pending;
    this.#first = next;
    if (!next) this.#last = undefined;
    this.events?.answered();
    resolve(reply);
  }

  #countSilence(): void {
    if ((this.#first || !this.#greeted) && ++this.#silentBeats >= SILENT_BEATS) this.destroy('it did not answer');
  }

  /**
   * A follower that is cut off from its leader goes on answering pings and reads while the leader expires the session.
   * A sync goes to the leader, and writes nothing. Followers report their live sessions only twice a tick, so its reply
   * vouches for the heartbeat before it.
   */
  async #heartbeat(): Promise<void> {
    const previous = this.#hailed;
    this.#hailed = now();
    const { code } = await this.request({ type: 'sync' });
    if (code === OK) this.events?.confirmed(previous);
  }
}

function dial({ host, port }: Server, secure: tls.ConnectionOptions | undefined, onReady: () => void): net.Socket {
  if (!secure) return net.connect({ host, port }, onReady);
  return tls.connect({ servername: net.isIP(host) ? undefined : host, ...secure, host, port }, onReady);
}
