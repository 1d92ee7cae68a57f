// The only file that touches node-zookeeper-client, and it uses the package's insides, not its public API. The package's
// ConnectionManager does the handshake, sends the password and decodes notifications. It is never given a real socket, so
// its reconnecting, timers and watch lists, which are not safe, never run.

// @ts-expect-error The package has no types.
import ConnectionManager from 'node-zookeeper-client/lib/ConnectionManager.js';
import type { Acl, ZooKeeperConfig } from './config.ts';
import {
  AUTH_REQUIRED,
  encodeRequest,
  endsConnection,
  LOST,
  OK,
  readReply,
  type WatchEvent,
  type ZooKeeperReply,
  type ZooKeeperRequest,
} from './protocol.ts';

// biome-ignore lint/suspicious/noExplicitAny: the client's internals have no types
type Internal = any;

/** What it takes to carry a session over to another connection. */
export interface SessionCredentials {
  id: Buffer;
  password: Buffer;
  timeoutMs: number;
  /** Numbering goes on across connections: a server matches a write to its request by session and number. */
  nextXid: number;
}

interface AdapterEvents {
  write(bytes: Buffer): void;
  /** The server has answered the handshake. Without credentials, the session has expired. */
  connected(credentials: SessionCredentials | undefined): void;
  replied(): void;
  changed(path: string, change: WatchEvent): void;
}

interface Pending {
  xid: number;
  type: ZooKeeperRequest['type'];
  resolve(reply: ZooKeeperReply): void;
}

const { STATES } = ConnectionManager;
const MAX_XID = 2 ** 31 - 1;
/** Where the parts of a reply lie in its frame. */
const AT = { xid: 4, zxid: 8, code: 16, body: 20 };
const CHANGES: Record<number, WatchEvent> = { 1: 'created', 2: 'deleted', 3: 'data', 4: 'children' };

/** The protocol of one TCP connection, without the I/O. */
export class ClientAdapter {
  /** The latest transaction that a reply has shown. */
  zxid: bigint;
  readonly #client: Internal;
  readonly #acl: Acl;
  readonly #events: AdapterEvents;
  #credentials: SessionCredentials | undefined;
  /** A server answers in the order of the requests. */
  readonly #pending: Pending[] = [];

  constructor(
    config: ZooKeeperConfig,
    credentials: SessionCredentials | undefined,
    zxid: bigint,
    events: AdapterEvents,
  ) {
    this.zxid = zxid;
    this.#credentials = credentials;
    this.#events = events;
    this.#acl = config.acl;

    const session = {
      sessionTimeout: config.sessionTimeoutMs,
      sessionId: credentials?.id,
      sessionPassword: credentials?.password,
    };
    const client = new ConnectionManager('unused', session, () => {});
    client.zxid.writeBigInt64BE(zxid);
    client.socket = {
      write(bytes: Buffer): boolean {
        events.write(bytes);
        return true;
      },
      setTimeout(): void {},
    };
    client.watcherManager.emit = ({ path, type }: Internal): void => {
      const change = CHANGES[type];
      if (change) events.changed(path, change);
    };
    // Queued now, the password goes out ahead of every request.
    if (config.auth) client.addAuthInfo('digest', Buffer.from(config.auth));
    this.#client = client;
  }

  get awaitsReply(): boolean {
    return this.#pending.length > 0;
  }

  sendHandshake(): void {
    this.#client.setState(STATES.CONNECTING);
    this.#client.onSocketConnected();
  }

  send(request: ZooKeeperRequest, resolve: (reply: ZooKeeperReply) => void): void {
    const credentials = this.#credentials as SessionCredentials;
    const xid = credentials.nextXid;
    const frame = encodeRequest(xid, request, this.#acl);
    credentials.nextXid = (xid % MAX_XID) + 1;
    this.#pending.push({ xid, type: request.type, resolve });
    this.#events.write(frame);
  }

  /** Takes exactly one frame: given more, the client recurses once for each. Throws if the frame makes no sense. */
  receive(frame: Buffer): void {
    if (this.#client.state === STATES.CONNECTING) {
      this.#client.onSocketData(frame);
      this.#handshakeAnswered();
      return;
    }
    const [xid, code] = [frame.readInt32BE(AT.xid), frame.readInt32BE(AT.code)];
    // The server answers only the first request, but has refused them all.
    if (code === AUTH_REQUIRED) this.failPending({ code });
    if (xid < 0 ? code !== OK : endsConnection(code)) throw new Error(`it answered with error ${code}`);
    if (xid >= 0) this.#answer(xid, code, frame);
    else this.#client.onSocketData(frame);
  }

  /** Answers every request that is still waiting. */
  failPending(reply = LOST): void {
    for (const { resolve } of this.#pending.splice(0)) resolve(reply);
  }

  #answer(xid: number, code: number, frame: Buffer): void {
    const request = this.#pending[0];
    if (request?.xid !== xid) throw new Error('it sent a reply that matches no request');
    const zxid = frame.readBigInt64BE(AT.zxid);
    if (zxid > this.zxid) this.zxid = zxid;
    const reply = code === OK ? readReply(request.type, frame, AT.body) : { code };
    if (endsConnection(reply.code)) throw new Error(`it answered with error ${reply.code}`);
    this.#events.replied();
    this.#pending.shift();
    request.resolve(reply);
  }

  #handshakeAnswered(): void {
    const { state, sessionId: id, sessionPassword: password, sessionTimeout: timeoutMs } = this.#client;
    // ClickHouse Keeper resumes no session. It grants a new one, which has none of the old one's ephemeral nodes.
    const replaced = this.#credentials && !this.#credentials.id.equals(id);
    if (state !== STATES.CONNECTED || replaced) this.#credentials = undefined;
    else this.#credentials = Object.assign(this.#credentials ?? { id, password, nextXid: 1 }, { timeoutMs });
    this.#events.connected(this.#credentials);
  }
}
