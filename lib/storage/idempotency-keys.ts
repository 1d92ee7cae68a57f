import { hash } from 'node:crypto';
import type { Deadline } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { LIMITS } from '../core/limits.ts';
import { decodeRecord, encodeRecord } from '../core/record.ts';
import type { Op, Znode } from '../zookeeper/index.ts';
import { createIfMissing } from '../zookeeper/records.ts';
import type { QueueMetadata } from './queue-metadata.ts';

const DELETES_PER_COMMIT = 1000;

/** What an idempotency key's znode holds. */
export interface KeyRecord {
  id: string;
  content: string;
  /** When its message is due, if that is delayed. */
  due?: number;
}

/** Reads a key's znode. Its dedupe window starts when it was written, or when its message is due if that is later. */
function decodeKey({ data, stat }: Znode): { record: KeyRecord; windowStart: number } {
  const record = decodeRecord<KeyRecord>(data, 'An idempotency key');
  return { record, windowStart: Math.max(stat.mtime, record.due ?? 0) };
}

/** Names a key's znode, below `keys/`: one of 256 shards, and the rest of its hash. */
export function keyName(key: string): string {
  const digest = hash('sha256', key);
  return `${digest.slice(0, 2)}/${digest.slice(2, 32)}`;
}

/** What one commit knows of its idempotency keys. It assumes them new until ZooKeeper refuses one. */
export class Keys {
  /** Keys that earlier messages hold. */
  readonly taken = new Map<string, KeyRecord>();
  readonly #queue: QueueMetadata;
  readonly #names: string[];
  /** Keys whose window has passed, with the version to replace. */
  readonly #expired = new Map<string, number>();
  readonly #full = new Set<string>();
  /** The version of `keys`, which every deletion of a key raises. */
  #deletions = 0;

  constructor(queue: QueueMetadata, names: string[]) {
    this.#queue = queue;
    this.#names = names;
  }

  /** Sees that each key's shard exists, and makes room in it if it can. */
  async prepare(deadline: Deadline): Promise<void> {
    const { stores, paths } = this.#queue;
    const size = async (shard: string): Promise<number | undefined> => {
      return (await stores.zookeeper.stat(`${paths.keys}/${shard}`, deadline))?.numChildren;
    };
    const prepareShard = async (shard: string): Promise<void> => {
      const keys = await size(shard);
      if (keys === undefined) return createIfMissing(stores.zookeeper, `${paths.keys}/${shard}`, deadline);
      if (keys < LIMITS.keysPerShard) return;
      // The window may just have been shortened, as the refusal advises.
      await this.#queue.reload(deadline);
      await expireShard(this.#queue, shard, deadline);
      if (((await size(shard)) ?? 0) >= LIMITS.keysPerShard) this.#full.add(shard);
    };
    this.#full.clear();
    await Promise.all([...new Set(this.#names.map((key) => key.slice(0, 2)))].map(prepareShard));
    // A repeat of a key in a full shard is a duplicate and not a refusal, so the keys have to be read.
    if (this.#full.size > 0) await this.read(deadline);
  }

  /** Gives the error for a new key whose shard is full. */
  refusal(name: string): BucketlineError | undefined {
    if (!this.#full.has(name.slice(0, 2))) return undefined;
    return new BucketlineError(
      'OVERLOADED',
      `Queue ${quote(this.#queue.name)} holds as many idempotency keys as it can. ` +
        'Try again later, or shorten "dedupeWindowMs".',
    );
  }

  async read(deadline: Deadline): Promise<void> {
    const { stores, paths } = this.#queue;
    const wanted = [paths.keys, ...this.#names.map((name) => `${paths.keys}/${name}`)];
    // A duplicate commits nothing, so no transaction would show that the window has changed or the queue is gone.
    const [[folder, ...nodes]] = await Promise.all([
      Promise.all(wanted.map((path) => stores.zookeeper.get(path, deadline))),
      this.#queue.reload(deadline),
    ]);
    const { settings } = this.#queue;
    const now = await this.#queue.now(deadline);
    this.#deletions = folder?.stat.version ?? 0;
    this.taken.clear();
    this.#expired.clear();
    this.#names.forEach((name, index) => {
      const node = nodes[index];
      if (!node) return;
      const { record, windowStart } = decodeKey(node);
      if (windowStart + settings.dedupeWindowMs <= now) this.#expired.set(name, node.stat.version);
      else this.taken.set(name, record);
    });
  }

  /** Takes keys for new messages. */
  ops(records: Map<string, KeyRecord>): Op[] {
    const { keys } = this.#queue.paths;
    const ops = [...records].map(([name, record]): Op => {
      const [path, data, version] = [`${keys}/${name}`, encodeRecord(record), this.#expired.get(name)];
      return version === undefined ? { op: 'create', path, data } : { op: 'set', path, data, version };
    });
    // A key that was deleted and taken again could have the same version, so this checks that no key has been deleted.
    if (this.#expired.size > 0) ops.push({ op: 'check', path: keys, version: this.#deletions });
    return ops;
  }
}

/** No key in a shard has a window that starts before this. */
export function oldestKeyAt({ data, stat }: Znode): number {
  return data.length > 0 ? decodeRecord<{ oldest: number }>(data, 'A shard of keys').oldest : stat.ctime;
}

/**
 * Deletes a shard's expired keys, and gives their number. It stops at the first refusal, which means that another sweeper
 * or a producer is at work on the same keys.
 */
export async function expireShard(queue: QueueMetadata, shard: string, deadline: Deadline): Promise<number> {
  const { zookeeper } = queue.stores;
  const { keys } = queue.paths;
  const path = `${keys}/${shard}`;
  const { version: settingsVersion, settings } = queue;
  // Every deletion writes `keys`, so its version, read first, shows whether a key was deleted and taken again meanwhile.
  let version = (await zookeeper.stat(keys, deadline))?.version;
  const now = await queue.now(deadline);
  const names = (await zookeeper.children(path, deadline)) ?? [];
  const nodes = await Promise.all(names.map((name) => zookeeper.get(`${path}/${name}`, deadline)));
  if (version === undefined) return 0;

  let oldest = Infinity;
  const ops = names.flatMap((name, index): Op[] => {
    const node = nodes[index];
    if (!node) return [];
    const { windowStart } = decodeKey(node);
    if (windowStart + settings.dedupeWindowMs <= now) {
      return [{ op: 'delete', path: `${path}/${name}`, version: node.stat.version }];
    }
    // A key that is written after this starts its window sooner than one whose message is not due yet.
    oldest = Math.min(oldest, windowStart, now);
    return [];
  });
  const count = ops.length;
  for (let start = 0; start < count; start += DELETES_PER_COMMIT) {
    const deletes = ops.slice(start, start + DELETES_PER_COMMIT);
    const commit = await queue.commit(
      [{ op: 'set', path: keys, version: version++ }, ...deletes],
      deadline,
      settingsVersion,
    );
    if (commit.outcome === 'refused') return start;
  }
  await zookeeper.commit(
    [oldest === Infinity ? { op: 'delete', path } : { op: 'set', path, data: encodeRecord({ oldest }) }],
    deadline,
  );
  return count;
}
