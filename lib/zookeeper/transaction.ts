import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { Acl } from './config.ts';
import { CONNECTION_LOSS, errorFor, REFUSALS, sizeOf, type ZooKeeperReply } from './protocol.ts';
import type { Commit, Op } from './types.ts';

/** The most that `bytesOf` may add up to in one transaction. A server hangs up on a frame above 1,048,575 bytes. */
export const MAX_TRANSACTION_BYTES = 1_000_000;

/** Keeps a read's request far from the frame limit too. */
const MAX_PATH_LENGTH = 65_536;

type AnyFields = { data?: Buffer; version?: number; ephemeral?: boolean; sequential?: boolean };

export function absolute(root: string, path: string): string {
  if (!path.startsWith('/')) {
    throw new BucketlineError('INVALID_INPUT', `The ZooKeeper path ${quote(path)} must begin with a slash.`);
  }
  if (path.length > MAX_PATH_LENGTH) {
    throw new BucketlineError('TOO_LARGE', `The path ${quote(path)} is longer than ${MAX_PATH_LENGTH} characters.`);
  }
  return path === '/' ? root : root + path;
}

/** It gives every op the same shape, which keeps the code that sends them quick. */
export function resolveOp(root: string, given: Op): Op {
  const { op, path, data, version, ephemeral, sequential } = given as Op & AnyFields;
  // The name of a sequential node may be nothing but its number.
  const full = sequential && path === '/' ? `${root}/` : absolute(root, path);
  return { op, path: full, data, version, ephemeral, sequential } as Op;
}

/** Refuses what the server would hang up on, and what the client would send as something else. */
export function assertSendable(ops: Op[], acl: Acl): void {
  let bytes = 0;
  for (const op of ops) {
    if ('data' in op && op.data !== undefined && !Buffer.isBuffer(op.data)) {
      throw new BucketlineError('INVALID_INPUT', `The data for ${quote(op.path)} must be a Buffer.`);
    }
    if ('version' in op && op.version !== undefined && op.version !== (op.version | 0)) {
      throw new BucketlineError('INVALID_INPUT', `The version for ${quote(op.path)} must be a 32-bit integer.`);
    }
    bytes += sizeOf(op, acl);
  }
  if (bytes > MAX_TRANSACTION_BYTES) {
    throw new BucketlineError(
      'TOO_LARGE',
      `A ZooKeeper transaction of ${bytes} bytes is over the limit of ${MAX_TRANSACTION_BYTES}. Split it.`,
    );
  }
}

/** What a reply means for the caller's ops, whose paths are relative to `root`. */
export function outcomeOf(root: string, ops: Op[], { code, index = 0, results }: ZooKeeperReply): Commit {
  if (results) {
    for (const result of results) if (result.path) result.path = result.path.slice(root.length) || '/';
    return { outcome: 'committed', results };
  }
  if (code === CONNECTION_LOSS) return { outcome: 'unknown' };
  const op = ops[index] as Op;
  const reason = REFUSALS.get(code);
  if (!reason) throw errorFor(code, absolute(root, op.path));
  return { outcome: 'refused', op, index, reason };
}
