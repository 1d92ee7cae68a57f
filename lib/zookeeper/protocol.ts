// ZooKeeper's wire format: its frames, its error codes, its requests and their replies. node-zookeeper-client is not used
// for these, because its generic records take a fifth of a busy worker's time, and it sends version 0 as "any version".

import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { NO_BYTES } from '../core/record.ts';
import type { Acl } from './config.ts';
import type { Op, Read, ReadResult, Refusal, Stat, Znode } from './types.ts';

export type WatchKind = 'data' | 'children';
export type WatchEvent = 'created' | 'deleted' | WatchKind;

/** Paths are absolute here. */
export type ZooKeeperRequest =
  | { type: 'get' | 'stat' | 'children'; path: string; watch?: boolean }
  | { type: 'multi'; ops: Op[] }
  | { type: 'multi-read'; reads: Read[] }
  | { type: 'unwatch'; path: string; kind: WatchKind }
  | { type: 'sync' | 'close' };

export interface ZooKeeperReply {
  /** For a failed transaction, the code of the op at `index`. */
  code: number;
  index?: number;
  znode?: Znode;
  stat?: Stat;
  children?: string[];
  results?: { path?: string; stat?: Stat }[];
  reads?: ReadResult[];
}

export const OK = 0;
export const CONNECTION_LOSS = -4;
export const NO_NODE = -101;
export const NO_AUTH = -102;
const BAD_ARGUMENTS = -8;
const NO_CHILDREN_FOR_EPHEMERALS = -108;
const NO_WATCHER = -121;
/** The server takes no request from this client, and hangs up after saying so. */
export const AUTH_REQUIRED = -124;
const QUOTA_EXCEEDED = -125;

export const LOST: ZooKeeperReply = { code: CONNECTION_LOSS };

export const REFUSALS: ReadonlyMap<number, Refusal> = new Map([
  [NO_NODE, 'no-node'],
  [-103, 'bad-version'],
  [-110, 'node-exists'],
  [-111, 'not-empty'],
]);

const OTHER_REQUEST_ERRORS = [NO_AUTH, BAD_ARGUMENTS, NO_CHILDREN_FOR_EPHEMERALS, NO_WATCHER, QUOTA_EXCEEDED];

/** A code that is not about the request (the session expired or moved, or it is unknown) calls for a new connection. */
export function endsConnection(code: number): boolean {
  return code !== OK && !REFUSALS.has(code) && !OTHER_REQUEST_ERRORS.includes(code);
}

/** The error for a code that no second try would change. */
export function errorFor(code: number, path: string): BucketlineError {
  const what = `ZooKeeper refused ${quote(path)}`;
  switch (code) {
    case NO_AUTH:
      return new BucketlineError(
        'UNAUTHORIZED',
        `${what}: the password in BUCKETLINE_ZOOKEEPER_AUTH is wrong or missing.`,
      );
    case AUTH_REQUIRED:
      return new BucketlineError(
        'UNAUTHORIZED',
        `${what}: it requires SASL or another authentication scheme (error ${code}). bucketline has no SASL. Add "digest" ` +
          "to the server's enforce.auth.schemes in place of sessionRequireClientSASLAuth, and set BUCKETLINE_ZOOKEEPER_AUTH.",
      );
    case QUOTA_EXCEEDED:
      return new BucketlineError('OVERLOADED', `${what}: its quota is used up. Raise it with ZooKeeper's setquota.`);
    case NO_CHILDREN_FOR_EPHEMERALS:
      return new BucketlineError('INVALID_INPUT', `${what}: an ephemeral node cannot have children.`);
    default:
      return new BucketlineError('INVALID_INPUT', `${what}: it is not a valid path (error ${code}).`);
  }
}

const LENGTH_BYTES = 4;
/** No reply is this long, but text from another kind of server is when it is read as a length. */
const MAX_FRAME_BYTES = 256 * 1024 * 1024;

/** Cuts a stream into ZooKeeper's frames, each with its length prefix, joining the chunks of a long one only once. */
export function frameSplitter(onFrame: (frame: Buffer) => void): (chunk: Buffer) => void {
  let chunks: Buffer[] = [];
  let held = 0;
  let needed = LENGTH_BYTES;

  return (chunk) => {
    chunks.push(chunk);
    held += chunk.length;
    if (held < needed) return;

    const bytes = chunks.length === 1 ? chunk : Buffer.concat(chunks, held);
    let start = 0;
    for (;;) {
      needed = LENGTH_BYTES + (held < LENGTH_BYTES ? 0 : bytes.readUInt32BE(start));
      if (needed > MAX_FRAME_BYTES) throw new Error('what it sent is not the ZooKeeper protocol');
      if (held < needed) break;
      onFrame(bytes.subarray(start, start + needed));
      start += needed;
      held -= needed;
    }
    chunks = held === 0 ? [] : [bytes.subarray(start)];
  };
}

const REQUEST_TYPES = { stat: 3, get: 4, sync: 9, children: 12, multi: 14, unwatch: 18, 'multi-read': 22, close: -11 };
const OP_TYPES = { create: 1, delete: 2, set: 5, check: 13 };
const READ_TYPES = { data: 4, children: 8 };
const WATCH_TYPES = { children: 1, data: 2 };
const FAILED = -1;
const ALL_PERMISSIONS = 31;
const ANY_VERSION = -1;
/** A request begins with its length, its number and its type. */
const REQUEST_HEADER_BYTES = 12;
/** Each op begins with its type, whether it is the last, and an error code. One more such header ends the list. */
const OP_HEADER_BYTES = 9;
const STAT_BYTES = 68;

/** The encoded size of an op whose path is absolute. */
export function sizeOf(op: Op, { scheme, id }: Acl): number {
  const common = OP_HEADER_BYTES + 8 + Buffer.byteLength(op.path);
  if (op.op === 'delete' || op.op === 'check') return common;
  const withData = common + 4 + (op.data?.length ?? 0);
  return op.op === 'set' ? withData : withData + 16 + scheme.length + Buffer.byteLength(id);
}

/** The encoded size of a read whose path is absolute. */
export function sizeOfRead({ path }: Read): number {
  return OP_HEADER_BYTES + 5 + Buffer.byteLength(path);
}

/** The frame of the request with the number `xid`. */
export function encodeRequest(xid: number, request: ZooKeeperRequest, acl: Acl): Buffer {
  const writer = new Writer(REQUEST_HEADER_BYTES + roomFor(request, acl));
  writer.int(xid).int(REQUEST_TYPES[request.type]);
  switch (request.type) {
    case 'get':
    case 'stat':
    case 'children':
      return writer.field(request.path).flag(request.watch).frame();
    case 'multi':
      for (const op of request.ops) writeOp(writer, op, acl);
      return writer.endOfOps().frame();
    case 'multi-read':
      for (const { of, path } of request.reads) writer.opHeader(READ_TYPES[of]).field(path).flag(false);
      return writer.endOfOps().frame();
    case 'unwatch':
      return writer.field(request.path).int(WATCH_TYPES[request.kind]).frame();
    case 'sync':
      return writer.field('/').frame();
    case 'close':
      return writer.frame();
  }
}

/** No less than what follows a request's header. */
function roomFor(request: ZooKeeperRequest, acl: Acl): number {
  if (request.type === 'multi') return request.ops.reduce((sum, op) => sum + sizeOf(op, acl), OP_HEADER_BYTES);
  if (request.type === 'multi-read')
    return request.reads.reduce((sum, read) => sum + sizeOfRead(read), OP_HEADER_BYTES);
  return 8 + ('path' in request ? Buffer.byteLength(request.path) : 0);
}

function writeOp(writer: Writer, op: Op, { scheme, id }: Acl): void {
  writer.opHeader(OP_TYPES[op.op]).field(op.path);
  if (op.op === 'create' || op.op === 'set') writer.field(op.data ?? NO_BYTES);
  if (op.op === 'create') {
    // A list of one ACL, and then the node's mode.
    writer.int(1).int(ALL_PERMISSIONS).field(scheme).field(id);
    writer.int((op.ephemeral ? 1 : 0) | (op.sequential ? 2 : 0));
  } else {
    writer.int(op.version ?? ANY_VERSION);
  }
}

class Writer {
  readonly #bytes: Buffer;
  #at = LENGTH_BYTES;

  constructor(room: number) {
    this.#bytes = Buffer.allocUnsafe(room);
  }

  int(value: number): this {
    this.#at = this.#bytes.writeInt32BE(value, this.#at);
    return this;
  }

  flag(value = false): this {
    this.#bytes[this.#at++] = Number(value);
    return this;
  }

  field(value: string | Buffer): this {
    const start = this.#at + LENGTH_BYTES;
    const length = typeof value === 'string' ? this.#bytes.write(value, start) : value.length;
    if (typeof value !== 'string') this.#bytes.set(value, start);
    this.int(length);
    this.#at += length;
    return this;
  }

  opHeader(type: number): this {
    return this.int(type).flag(false).int(-1);
  }

  endOfOps(): this {
    return this.int(-1).flag(true).int(-1);
  }

  frame(): Buffer {
    this.#bytes.writeInt32BE(this.#at - LENGTH_BYTES);
    return this.#bytes.subarray(0, this.#at);
  }
}

/** Reads the reply to a request that the server did not refuse. Throws if it is cut short. */
export function readReply(type: ZooKeeperRequest['type'], bytes: Buffer, start: number): ZooKeeperReply {
  const reader = new Reader(bytes, start);
  switch (type) {
    case 'get':
      return { code: OK, znode: { data: reader.field(), stat: reader.stat() } };
    case 'stat':
      return { code: OK, stat: reader.stat() };
    case 'children':
      return { code: OK, children: reader.names() };
    case 'multi':
      return readResults(reader);
    case 'multi-read':
      return readReads(reader);
    default:
      return { code: OK };
  }
}

function readResults(reader: Reader): ZooKeeperReply {
  const results: ZooKeeperReply['results'] = [];
  for (;;) {
    const [type, last, code] = [reader.int(), reader.flag(), reader.int()];
    if (last) return { code: OK, results };
    // In a failed transaction, the ops before the one at fault have failed with code 0.
    if (type === FAILED && code !== OK) return { code, index: results.length };
    if (type === FAILED) reader.int();
    if (type === OP_TYPES.create) results.push({ path: reader.field().toString() });
    else results.push(type === OP_TYPES.set ? { stat: reader.stat() } : {});
  }
}

function readReads(reader: Reader): ZooKeeperReply {
  const reads: ReadResult[] = [];
  for (;;) {
    const [type, last, code] = [reader.int(), reader.flag(), reader.int()];
    if (last) return { code: OK, reads };
    if (type === READ_TYPES.data) reads.push({ znode: { data: reader.field(), stat: reader.stat() } });
    else if (type === READ_TYPES.children) reads.push({ children: reader.names().sort() });
    else if (reader.int() === NO_NODE) reads.push({});
    else return { code };
  }
}

class Reader {
  readonly #bytes: Buffer;
  #at: number;

  constructor(bytes: Buffer, start: number) {
    this.#bytes = bytes;
    this.#at = start;
  }

  int(): number {
    return this.#bytes.readInt32BE(this.#pass(4));
  }

  flag(): boolean {
    return this.#bytes[this.#pass(1)] !== 0;
  }

  /** A znode that was made without data has a length of -1. */
  field(): Buffer {
    const start = this.#pass(Math.max(0, this.int()));
    return this.#bytes.subarray(start, this.#at);
  }

  names(): string[] {
    return Array.from({ length: this.int() }, () => this.field().toString());
  }

  stat(): Stat {
    const [bytes, at] = [this.#bytes, this.#pass(STAT_BYTES)];
    const [childChanges, numChildren] = [bytes.readInt32BE(at + 36), bytes.readInt32BE(at + 56)];
    return {
      czxid: bytes.readBigInt64BE(at),
      mzxid: bytes.readInt32BE(at + 8) * 2 ** 32 + bytes.readUInt32BE(at + 12),
      // The low six bytes of eight hold any time.
      ctime: bytes.readIntBE(at + 18, 6),
      mtime: bytes.readIntBE(at + 26, 6),
      version: bytes.readInt32BE(at + 32),
      // The changes are creations and deletions, and `numChildren` is their difference.
      childrenCreated: ((childChanges + numChildren) >>> 0) / 2,
      owner: bytes.readBigInt64BE(at + 44) === 0n ? undefined : bytes.toString('hex', at + 44, at + 52),
      dataLength: bytes.readInt32BE(at + 52),
      numChildren,
    };
  }

  /** Moves past some bytes, and gives where they begin. */
  #pass(length: number): number {
    this.#at += length;
    if (this.#at > this.#bytes.length) throw new Error('it sent a reply that is cut short');
    return this.#at - length;
  }
}
