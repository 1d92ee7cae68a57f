import { DEFAULT_TIMEOUT_MS, type Deadline, within } from '../core/deadline.ts';
import { BucketlineError, hasCode } from '../core/errors.ts';
import { parseInput } from '../core/input.ts';
import { LIMITS } from '../core/limits.ts';
import { type Logger, silent } from '../core/logger.ts';
import { decodeRecord, encodeRecord, FORMAT } from '../core/record.ts';
import { Semaphore } from '../core/semaphore.ts';
import { S3Store } from '../s3/index.ts';
import { CommitMarkers } from '../zookeeper/commit-markers.ts';
import { ZooKeeper } from '../zookeeper/index.ts';
import { Cache } from './cache.ts';
import { Checkpoints } from './checkpoints.ts';
import { type ConnectOptions, connectEnvironment, connectOptionsSchema } from './connect-options.ts';
import { Pairing } from './pairing.ts';

/** The most that one move of timers weighs. */
export const MOVE_BYTES = 2 * LIMITS.segmentBytes;

/** The clients of the two stores, as one connection has them. */
export interface Stores {
  zookeeper: ZooKeeper;
  s3: S3Store;
  markers: CommitMarkers;
  pairing: Pairing;
  checkpoints: Checkpoints;
  cache: Cache;
  /** Queues, and their logs, take turns at this work, or its memory would grow with their number. Moves of timers weigh their bytes. */
  turns: Record<'smallMoves' | 'largeMoves' | 'copies', Semaphore>;
  logger: Logger;
  /** The time that one call may take. */
  timeoutMs: number;
}

/** Takes what the options leave out from the environment, and checks the root's format. It writes nothing. */
export async function openStores(options: ConnectOptions, variables = process.env): Promise<Stores> {
  const given = parseInput(connectOptionsSchema, options, 'connect option');
  const env = connectEnvironment(variables);
  const { logger = silent, timeoutMs = env.BUCKETLINE_TIMEOUT_MS ?? DEFAULT_TIMEOUT_MS } = given;
  const servers = given.zookeeper ?? env.BUCKETLINE_ZOOKEEPER ?? missing('zookeeper', 'BUCKETLINE_ZOOKEEPER');
  const bucket = given.s3Bucket ?? env.BUCKETLINE_S3_BUCKET ?? missing('s3Bucket', 'BUCKETLINE_S3_BUCKET');
  const zookeeper = new ZooKeeper({
    servers,
    root: given.root ?? env.BUCKETLINE_ROOT ?? '/bucketline',
    auth: given.zookeeperAuth ?? env.BUCKETLINE_ZOOKEEPER_AUTH,
    tls: given.zookeeperTls ?? env.BUCKETLINE_ZOOKEEPER_TLS,
    sessionTimeoutMs: given.sessionTimeoutMs ?? env.BUCKETLINE_SESSION_TIMEOUT_MS,
    logger,
  });
  try {
    const root = await zookeeper.get('/', within(timeoutMs));
    // An empty root is one that an operator made beforehand.
    if (root?.data.length) decodeRecord(root.data, `The ZooKeeper root ${zookeeper.root}`);
    const s3 = new S3Store({ bucket, client: given.s3, timeoutMs, afterStalls: zookeeper.afterStalls });
    const clients = { zookeeper, s3, pairing: new Pairing(zookeeper, s3, timeoutMs), logger, timeoutMs };
    const checkpoints = new Checkpoints(clients);
    const moves = (): Semaphore => new Semaphore(2 * MOVE_BYTES, { first: MOVE_BYTES });
    const turns = { smallMoves: moves(), largeMoves: moves(), copies: new Semaphore(1) };
    return { ...clients, markers: new CommitMarkers(zookeeper), checkpoints, cache: new Cache(), turns };
  } catch (error) {
    await zookeeper.close();
    throw error;
  }
}

/** Whether an older release can connect to the root, and so may have queues in it. */
export async function admitsOlderReleases({ zookeeper }: Stores, deadline: Deadline): Promise<boolean> {
  const root = await zookeeper.get('/', deadline);
  return root !== undefined && root.data[0] !== FORMAT;
}

/** Makes older releases refuse the root when they connect. An operator who made the root may have left it read-only. */
export async function refuseOlderReleases(stores: Stores, deadline: Deadline): Promise<void> {
  if (!(await admitsOlderReleases(stores, deadline))) return;
  await stores.zookeeper
    .commit([{ op: 'set', path: '/', data: encodeRecord({}) }], deadline)
    .catch((error: unknown) => {
      if (!hasCode(error, 'UNAUTHORIZED')) throw error;
    });
}

export async function closeStores({ zookeeper, s3 }: Stores): Promise<void> {
  await zookeeper.close();
  s3.close();
}

function missing(option: string, variable: string): never {
  throw new BucketlineError('INVALID_INPUT', `Set ${variable}, or give connect() the "${option}" option.`);
}
