import type { ConnectionOptions } from 'node:tls';
import * as z from 'zod';
import { DEFAULT_TIMEOUT_MS, within } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { parseInput } from '../core/input.ts';
import { MAX_TIMER_MS } from '../core/limits.ts';
import { type Logger, silent } from '../core/logger.ts';
import { decodeRecord } from '../core/record.ts';
import { type S3Client, S3Store } from '../s3/index.ts';
import { CommitMarkers } from '../zookeeper/commit-markers.ts';
import { ZooKeeper } from '../zookeeper/index.ts';

function having<T>(method: string, expected: string): z.ZodType<T, T> {
  return z.custom<T>((value) => typeof Object(value)[method] === 'function', `must be ${expected}`);
}

const milliseconds = z.int().min(1).max(MAX_TIMER_MS);

const optionsSchema = z
  .strictObject({
    /** `host:port,host:port`. */
    zookeeper: z.string(),
    /** `user:password`. With it, every znode made is closed to all others. */
    zookeeperAuth: z.string(),
    zookeeperTls: z.union([z.boolean(), z.custom<ConnectionOptions>((value) => typeof value === 'object')]),
    root: z.string(),
    s3Bucket: z.string().min(1),
    s3: having<S3Client>('send', 'an S3Client'),
    /** How soon a dead worker is replaced, and how long an outage a live one rides out. */
    sessionTimeoutMs: milliseconds,
    /** The deadline of each call. */
    timeoutMs: milliseconds,
    logger: having<Logger>('warn', 'a logger such as pino'),
  })
  .partial();

const environmentSchema = z
  .object({
    BUCKETLINE_ZOOKEEPER: z.string(),
    BUCKETLINE_ZOOKEEPER_AUTH: z.string(),
    BUCKETLINE_ZOOKEEPER_TLS: z.stringbool(),
    BUCKETLINE_ROOT: z.string(),
    BUCKETLINE_S3_BUCKET: z.string(),
    BUCKETLINE_SESSION_TIMEOUT_MS: z.coerce.number().pipe(milliseconds),
    BUCKETLINE_TIMEOUT_MS: z.coerce.number().pipe(milliseconds),
  })
  .partial();

export type ConnectOptions = z.input<typeof optionsSchema>;

/** The clients of the two stores, as one connection has them. */
export interface Stores {
  zookeeper: ZooKeeper;
  s3: S3Store;
  markers: CommitMarkers;
  logger: Logger;
  /** The time that one call may take. */
  timeoutMs: number;
}

/** Takes what the options leave out from the environment, and checks the root's format. It writes nothing. */
export async function openStores(options: ConnectOptions): Promise<Stores> {
  const given = parseInput(optionsSchema, options, 'connect option');
  const env = environment();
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
    return { zookeeper, s3, markers: new CommitMarkers(zookeeper), logger, timeoutMs };
  } catch (error) {
    await zookeeper.close();
    throw error;
  }
}

export async function closeStores({ zookeeper, s3 }: Stores): Promise<void> {
  await zookeeper.close();
  s3.close();
}

/** A variable that is empty counts as not set, and white space round one, as an `.env` file may leave, is dropped. */
function environment(): z.output<typeof environmentSchema> {
  const set = Object.keys(environmentSchema.shape).map((name) => [name, process.env[name]?.trim() || undefined]);
  return parseInput(environmentSchema, Object.fromEntries(set), 'environment variable');
}

function missing(option: string, variable: string): never {
  throw new BucketlineError('INVALID_INPUT', `Set ${variable}, or give connect() the "${option}" option.`);
}
