import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { Refusal } from './types.ts';

export const OK = 0;
export const CONNECTION_LOSS = -4;
export const NO_NODE = -101;
export const NO_AUTH = -102;
const BAD_ARGUMENTS = -8;
const NO_CHILDREN_FOR_EPHEMERALS = -108;
const NO_WATCHER = -121;
const QUOTA_EXCEEDED = -125;

export const REFUSALS: ReadonlyMap<number, Refusal> = new Map([
  [NO_NODE, 'no-node'],
  [-103, 'bad-version'],
  [-110, 'node-exists'],
  [-111, 'not-empty'],
]);

const ABOUT_THE_REQUEST: ReadonlySet<number> = new Set([
  OK,
  ...REFUSALS.keys(),
  NO_AUTH,
  BAD_ARGUMENTS,
  NO_CHILDREN_FOR_EPHEMERALS,
  NO_WATCHER,
  QUOTA_EXCEEDED,
]);

/** Any other code (the session expired or moved, the server is overloaded, one yet to be invented) calls for a new one. */
export function spoilsConnection(code: number): boolean {
  return !ABOUT_THE_REQUEST.has(code);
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
    case QUOTA_EXCEEDED:
      return new BucketlineError('OVERLOADED', `${what}: its quota is used up. Raise it with ZooKeeper's setquota.`);
    case NO_CHILDREN_FOR_EPHEMERALS:
      return new BucketlineError('INVALID_INPUT', `${what}: an ephemeral node cannot have children.`);
    default:
      return new BucketlineError('INVALID_INPUT', `${what}: it is not a valid path (error ${code}).`);
  }
}
