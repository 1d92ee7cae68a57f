// The only file that touches node-zookeeper-client. The client shakes hands, authenticates, sends requests and pairs
// them with replies. It is never given a real socket, so its reconnecting, timers and watch lists, which are not safe,
// never run.

// @ts-expect-error The package has no types.
import ConnectionManager from 'node-zookeeper-client/lib/ConnectionManager.js';
// @ts-expect-error The package has no types.
import jute from 'node-zookeeper-client/lib/jute/index.js';
import { OK } from './codes.ts';
import { type Change, type Reply, type Request, readReply, transactionBytes, writeTransaction } from './packets.ts';
import type { Settings } from './settings.ts';
import type { Op } from './types.ts';

// biome-ignore lint/suspicious/noExplicitAny: the client's internals have no types
type Internal = any;

/** What it takes to carry a session over to another connection. */
export interface Ticket {
  id: Buffer;
  password: Buffer;
  timeoutMs: number;
  /** Numbering goes on across connections: a server matches a write to its request by session and number. */
  nextXid: number;
}

export interface WireEvents {
  write(bytes: Buffer): void;
  /** The answer to the handshake: no ticket means that the session has expired. */
  greeted(ticket: Ticket | undefined): void;
  /** Replies come in the order of the requests. */
  replied(reply: Reply): void;
  changed(path: string, change: Change): void;
}

const { OP_CODES, protocol } = jute;
const { STATES } = ConnectionManager;
const REMOVE_WATCHES = 18;
const MAX_XID = 2 ** 31 - 1;
/** Where the parts of a reply lie in its frame. */
const AT = { xid: 4, zxid: 8, code: 16, body: 20 };
const CHANGES: Record<number, Change> = { 1: 'created', 2: 'deleted', 3: 'data', 4: 'children' };

/** The protocol of one TCP connection, without the I/O. */
export class Wire {
  /** The latest transaction that a reply has shown. */
  zxid: bigint;
  readonly #client: Internal;
  readonly #acl: Settings['acl'];
  readonly #events: WireEvents;
  #ticket: Ticket | undefined;
  /** The reply that the client is pairing. */
  #frame: Buffer = Buffer.alloc(0);
  #code = OK;

  constructor(settings: Settings, ticket: Ticket | undefined, zxid: bigint, events: WireEvents) {
    this.zxid = zxid;
    this.#ticket = ticket;
    this.#events = events;
    this.#acl = settings.acl;

    const session = {
      sessionTimeout: settings.sessionTimeoutMs,
      sessionId: ticket?.id,
      sessionPassword: ticket?.password,
    };
    const client = new ConnectionManager('unused', session, () => {});
    client.zxid.writeBigInt64BE(zxid);
    client.socket = {
      write(bytes: Buffer): boolean {
        events.write(bytes);
        return true;
      },
      destroy(): never {
        throw new Error('it sent a reply that matches no request');
      },
      setTimeout(): void {},
    };
    client.watcherManager.emit = ({ path, type }: Internal): void => {
      const change = CHANGES[type];
      if (change) events.changed(path, change);
    };
    // Queued now, the password goes out ahead of every request.
    if (settings.auth) client.addAuthInfo('digest', Buffer.from(settings.auth));
    this.#client = client;
  }

  greet(): void {
    this.#client.setState(STATES.CONNECTING);
    this.#client.onSocketConnected();
  }

  send(request: Request): void {
    const ticket = this.#ticket as Ticket;
    this.#client.xid = ticket.nextXid;
    ticket.nextXid = (ticket.nextXid % MAX_XID) + 1;

    const [type, payload] = this.#encode(request);
    const header = new protocol.RequestHeader(0, type);
    this.#client.queue(new jute.Request(header, payload), () => {
      this.#events.replied(this.#code === OK ? readReply(request.type, this.#frame, AT.body) : { code: this.#code });
    });
    // The request has been written. Told that the reply answers a delete, the client leaves its body alone.
    header.type = OP_CODES.DELETE;
  }

  /** Takes exactly one frame: given more, the client recurses once for each. Throws if the frame makes no sense. */
  receive(frame: Buffer): void {
    if (this.#client.state === STATES.CONNECTING) {
      this.#client.onSocketData(frame);
      this.#greeted();
      return;
    }
    const xid = frame.readInt32BE(AT.xid);
    this.#code = frame.readInt32BE(AT.code);
    if (xid < 0 && this.#code !== OK) throw new Error(`it answered with error ${this.#code}`);
    if (xid >= 0) {
      const zxid = frame.readBigInt64BE(AT.zxid);
      if (zxid > this.zxid) this.zxid = zxid;
    }
    // The client throws on a code that it does not know, and takes a stack trace for one that it does.
    frame.writeInt32BE(OK, AT.code);
    this.#frame = frame;
    this.#client.onSocketData(frame);
  }

  #greeted(): void {
    const { state, sessionId: id, sessionPassword: password, sessionTimeout: timeoutMs } = this.#client;
    if (state !== STATES.CONNECTED) this.#ticket = undefined;
    else this.#ticket = Object.assign(this.#ticket ?? { id, password, nextXid: 1 }, { timeoutMs });
    this.#events.greeted(this.#ticket);
  }

  #encode(request: Request): [type: number, payload: Internal] {
    switch (request.type) {
      case 'get':
        return [OP_CODES.GET_DATA, new protocol.GetDataRequest(request.path, request.watch)];
      case 'stat':
        return [OP_CODES.EXISTS, new protocol.ExistsRequest(request.path, request.watch)];
      case 'children':
        return [OP_CODES.GET_CHILDREN2, new protocol.GetChildren2Request(request.path, request.watch)];
      case 'multi':
        return [OP_CODES.MULTI, this.#transaction(request.ops)];
      case 'unwatch':
        // A path and a number, like a delete.
        return [REMOVE_WATCHES, new protocol.DeleteRequest(request.path, request.kind === 'children' ? 1 : 2)];
      case 'sync':
        // Only a path, like a request for an ACL.
        return [OP_CODES.SYNC, new protocol.GetACLRequest('/')];
      case 'close':
        return [OP_CODES.CLOSE_SESSION, null];
    }
  }

  /** In the shape of the client's own records. */
  #transaction(ops: Op[]): Internal {
    const length = transactionBytes(ops, this.#acl);
    return {
      byteLength: (): number => length,
      serialize: (bytes: Buffer, start: number): number => {
        writeTransaction(ops, this.#acl, bytes, start);
        return length;
      },
    };
  }
}
