// The bytes of a transaction and of every reply. The client builds a generic record for each field of them, which
// takes a fifth of a busy worker's time, and it sends version 0 as "any version".

import { OK } from './codes.ts';
import type { Settings } from './settings.ts';
import { sizeOf } from './transaction.ts';
import type { Op, Stat, Znode } from './types.ts';

export type WatchKind = 'data' | 'children';
export type Change = 'created' | 'deleted' | WatchKind;

/** Paths are absolute here. */
export type Request =
  | { type: 'get' | 'stat' | 'children'; path: string; watch: boolean }
  | { type: 'multi'; ops: Op[] }
  | { type: 'unwatch'; path: string; kind: WatchKind }
  | { type: 'sync' | 'close' };

export interface Reply {
  /** For a failed transaction, the code of the op at `index`. */
  code: number;
  index?: number;
  znode?: Znode;
  stat?: Stat;
  children?: string[];
  results?: { path?: string; stat?: Stat }[];
}

const OP_TYPES = { create: 1, delete: 2, set: 5, check: 13 };
const FAILED = -1;
const ALL_PERMISSIONS = 31;
const ANY_VERSION = -1;
const EMPTY = Buffer.alloc(0);
/** Each op begins with its type, whether it is the last, and an error code. One more such header ends the list. */
const END_OF_OPS = Buffer.from('ffffffff01ffffffff', 'hex');
const STAT_BYTES = 68;

export function transactionBytes(ops: Op[], acl: Settings['acl']): number {
  return ops.reduce((sum, op) => sum + sizeOf(op, acl), END_OF_OPS.length);
}

/** Writes exactly `transactionBytes` from `start` on. */
export function writeTransaction(ops: Op[], acl: Settings['acl'], bytes: Buffer, start: number): void {
  let at = start;
  const int = (value: number): void => {
    at = bytes.writeInt32BE(value, at);
  };
  const field = (value: string | Buffer): void => {
    const length = typeof value === 'string' ? bytes.write(value, at + 4) : value.copy(bytes, at + 4);
    int(length);
    at += length;
  };

  for (const op of ops) {
    int(OP_TYPES[op.op]);
    bytes[at++] = 0;
    int(-1);
    field(op.path);
    if (op.op === 'create' || op.op === 'set') field(op.data ?? EMPTY);
    if (op.op === 'create') {
      // A list of one ACL, and then the node's mode.
      int(1);
      int(ALL_PERMISSIONS);
      field(acl.scheme);
      field(acl.id);
      int((op.ephemeral ? 1 : 0) | (op.sequential ? 2 : 0));
    } else {
      int(op.version ?? ANY_VERSION);
    }
  }
  bytes.set(END_OF_OPS, at);
}

/** The reply to a request that the server did not refuse. Throws if it is cut short. */
export function readReply(type: Request['type'], bytes: Buffer, start: number): Reply {
  const reader = new Reader(bytes, start);
  switch (type) {
    case 'get':
      return { code: OK, znode: { data: reader.field(), stat: reader.stat() } };
    case 'stat':
      return { code: OK, stat: reader.stat() };
    case 'children':
      return { code: OK, children: Array.from({ length: reader.int() }, () => reader.field().toString()) };
    case 'multi':
      return readResults(reader);
    default:
      return { code: OK };
  }
}

function readResults(reader: Reader): Reply {
  const results: Reply['results'] = [];
  for (;;) {
    const [type, last, code] = [reader.int(), reader.flag(), reader.int()];
    if (last) return { code: OK, results };
    // In a failed transaction, the ops before the culprit have failed with code 0.
    if (type === FAILED && code !== OK) return { code, index: results.length };
    if (type === FAILED) reader.int();
    if (type === OP_TYPES.create) results.push({ path: reader.field().toString() });
    else results.push(type === OP_TYPES.set ? { stat: reader.stat() } : {});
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

  stat(): Stat {
    const [bytes, at] = [this.#bytes, this.#pass(STAT_BYTES)];
    const [childChanges, numChildren] = [bytes.readInt32BE(at + 36), bytes.readInt32BE(at + 56)];
    return {
      czxid: bytes.readBigInt64BE(at),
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
