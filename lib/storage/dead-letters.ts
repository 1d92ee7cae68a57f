import type { Deadline } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { LIMITS } from '../core/limits.ts';
import type { Op } from '../zookeeper/index.ts';
import { createIfMissing, createRecord, readRecord } from '../zookeeper/records.ts';
import { type Entry, readEntry } from './entry.ts';
import { newId, objectKey, padded, partitionOf } from './layout.ts';
import type { Objects } from './objects.ts';
import { QUICK_WRITE_MS } from './objects.ts';
import type { QueueMetadata } from './queue-metadata.ts';
import { encodeSegment, objectsOf, portable, type StoredMessage } from './segment.ts';

/** Where a message stood in its log, and why it left. Its segment is its own, so it outlives its bucket. */
interface Letter {
  entry: Entry;
  partition: number;
  priority: number;
  attempts: number;
  error: string;
}

export type LetterFacts = Omit<Letter, 'entry'>;

export interface NamedLetter extends Letter {
  /** `<offset>.<partition>.<priority>_<id>`, so that names sort in the order of the log and can be searched by id. */
  name: string;
  path: string;
}

/** A letter whose objects are in S3, still owned by their intents. */
export interface PreparedLetter {
  ops: Op[];
  objects: string[];
}

/** A queue's dead letters: a znode each, in shards by id. */
export class DeadLetters {
  readonly #queue: QueueMetadata;
  readonly #objects: Objects;

  constructor(queue: QueueMetadata, objects: Objects) {
    this.#queue = queue;
    this.#objects = objects;
  }

  async count(deadline: Deadline): Promise<number> {
    const { zookeeper } = this.#queue.stores;
    const stats = await Promise.all((await this.#shards(deadline)).map((shard) => zookeeper.stat(shard, deadline)));
    return stats.reduce((sum, stat) => sum + (stat?.numChildren ?? 0), 0);
  }

  /** Gives the letters' names in order, or with an id only those of that message. */
  async names(deadline: Deadline, id?: string): Promise<string[]> {
    const { zookeeper } = this.#queue.stores;
    const shards = id === undefined ? await this.#shards(deadline) : [this.#shardOf(id)];
    const names = (await Promise.all(shards.map((shard) => zookeeper.children(shard, deadline)))).flatMap(
      (all) => all ?? [],
    );
    return names.filter((name) => id === undefined || idOf(name) === id).sort();
  }

  /** Reads letters by name, and leaves out those that have gone since they were listed. */
  async read(names: string[], deadline: Deadline): Promise<NamedLetter[]> {
    const letters = names.map(async (name) => {
      const path = `${this.#shardOf(idOf(name))}/${name}`;
      const record = await readRecord<Letter>(this.#queue.stores.zookeeper, path, deadline);
      return record ? [{ ...record.value, name, path }] : [];
    });
    return (await Promise.all(letters)).flat();
  }

  async message({ entry, name }: NamedLetter, deadline: Deadline): Promise<StoredMessage> {
    const key = objectKey(this.#queue, entry.segment);
    const [message] = (await readEntry(entry, this.#queue.stores.s3, key, deadline)) as [StoredMessage];
    return message.header.lost ? { ...message, header: { ...message.header, id: idOf(name) } } : message;
  }

  /** Copies a message out of its bucket. Its ops go in the transaction that takes it off the ledger. */
  async prepare(
    original: StoredMessage,
    offset: number,
    letter: LetterFacts,
    signal?: AbortSignal,
  ): Promise<PreparedLetter> {
    const queue = this.#queue;
    const { zookeeper, s3 } = queue.stores;
    const shard = this.#shardOf(original.header.id);
    const path = `${shard}/${padded(offset, 16)}.${letter.partition}.${letter.priority}_${original.header.id}`;
    const [existing, room] = await Promise.all(
      [path, shard].map((node) => zookeeper.stat(node, queue.deadline(signal))),
    );
    if (existing) return { ops: [{ op: 'check', path }], objects: [] };
    if (!room) await createIfMissing(zookeeper, shard, queue.deadline(signal));
    else if (room.numChildren >= LIMITS.deadLettersPerShard) {
      throw new BucketlineError(
        'OVERLOADED',
        `Queue ${quote(queue.name)} has no room for another dead letter. Redrive or discard some.`,
      );
    }

    const message = await this.#objects.duplicate(portable(original, {}), signal);
    const segment = encodeSegment(newId(), [message]);
    await this.#objects.announce([segment.id], QUICK_WRITE_MS, queue.deadline(signal));
    await s3.put(objectKey(queue, segment.id), segment.bytes, queue.deadline(signal));
    const bodies = objectsOf([message]);
    const entry = {
      segment: segment.id,
      count: 1,
      bytes: segment.bytes.length,
      at: queue.clock.latest(),
      objects: bodies,
    };
    const objects = [segment.id, ...bodies];
    return {
      ops: [createRecord(path, { ...letter, entry }), ...objects.map((id) => this.#objects.adopt(id))],
      objects,
    };
  }

  async #shards(deadline: Deadline): Promise<string[]> {
    const { stores, paths } = this.#queue;
    return ((await stores.zookeeper.children(paths.dead, deadline)) ?? []).map((shard) => `${paths.dead}/${shard}`);
  }

  #shardOf(id: string): string {
    return `${this.#queue.paths.dead}/${partitionOf(id, LIMITS.deadLetterShards)}`;
  }
}

export function idOf(name: string): string {
  return name.slice(name.indexOf('_') + 1);
}
