import { BucketlineError } from '../errors.ts';
import { quote } from '../input.ts';
import type { Wait } from '../wait.ts';
import { createIfMissing, createRecord, readRecord } from '../znodes.ts';
import type { Op } from '../zookeeper/index.ts';
import { newId, padded, partitionOf } from './layout.ts';
import { LIMITS } from './limits.ts';
import { type Entry, readEntry } from './log/entry.ts';
import { encodeSegment, portable, type StoredMessage } from './log/segment.ts';
import { objectsOf, QUICK_WRITE_MS } from './objects.ts';
import type { StoredQueue } from './stored-queue.ts';

/** Where a message stood in its log, and why it left. Its segment is its own, so it outlives its bucket. */
interface Letter {
  entry: Entry;
  partition: number;
  priority: number;
  attempts: number;
  error: string;
}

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
  readonly #queue: StoredQueue;

  constructor(queue: StoredQueue) {
    this.#queue = queue;
  }

  async count(wait: Wait): Promise<number> {
    const { zookeeper } = this.#queue.context;
    const stats = await Promise.all((await this.#shards(wait)).map((shard) => zookeeper.stat(shard, wait)));
    return stats.reduce((sum, stat) => sum + (stat?.numChildren ?? 0), 0);
  }

  /** In order. With an id, only those of that message. */
  async names(wait: Wait, id?: string): Promise<string[]> {
    const { zookeeper } = this.#queue.context;
    const shards = id === undefined ? await this.#shards(wait) : [this.#shardOf(id)];
    const names = (await Promise.all(shards.map((shard) => zookeeper.children(shard, wait)))).flatMap(
      (all) => all ?? [],
    );
    return names.filter((name) => id === undefined || idOf(name) === id).sort();
  }

  /** Those that have gone since they were listed are left out. */
  async read(names: string[], wait: Wait): Promise<NamedLetter[]> {
    const letters = names.map(async (name) => {
      const path = `${this.#shardOf(idOf(name))}/${name}`;
      const record = await readRecord<Letter>(this.#queue.context.zookeeper, path, wait);
      return record ? [{ ...record.value, name, path }] : [];
    });
    return (await Promise.all(letters)).flat();
  }

  async message({ entry, name }: NamedLetter, wait: Wait): Promise<StoredMessage> {
    const { context, objects } = this.#queue;
    const [message] = (await readEntry(entry, context.payloads, objects.key(entry.segment), wait)) as [StoredMessage];
    return { ...message, header: { ...message.header, id: idOf(name) } };
  }

  /** Copies a message out of its bucket. Its ops go in the transaction that takes it off the ledger. */
  async prepare(
    original: StoredMessage,
    offset: number,
    letter: Omit<Letter, 'entry'>,
    signal?: AbortSignal,
  ): Promise<PreparedLetter> {
    const queue = this.#queue;
    const { zookeeper, payloads } = queue.context;
    const shard = this.#shardOf(original.header.id);
    const path = `${shard}/${padded(offset, 16)}.${letter.partition}.${letter.priority}_${original.header.id}`;
    const [existing, room] = await Promise.all([path, shard].map((node) => zookeeper.stat(node, queue.wait(signal))));
    if (existing) return { ops: [{ op: 'check', path }], objects: [] };
    if (!room) await createIfMissing(zookeeper, shard, queue.wait(signal));
    else if (room.numChildren >= LIMITS.deadLettersPerShard) {
      throw new BucketlineError(
        'OVERLOADED',
        `Queue ${quote(queue.name)} has no room for another dead letter. Redrive or discard some.`,
      );
    }

    const message = await queue.objects.duplicate(portable(original, {}), signal);
    const segment = encodeSegment(newId(), [message]);
    await queue.objects.announce([segment.id], QUICK_WRITE_MS, queue.wait(signal));
    await payloads.put(queue.objects.key(segment.id), segment.bytes, queue.wait(signal));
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
      ops: [createRecord(path, { ...letter, entry }), ...objects.map((id) => queue.objects.adopt(id))],
      objects,
    };
  }

  async #shards(wait: Wait): Promise<string[]> {
    const { context, paths } = this.#queue;
    return ((await context.zookeeper.children(paths.dead, wait)) ?? []).map((shard) => `${paths.dead}/${shard}`);
  }

  #shardOf(id: string): string {
    return `${this.#queue.paths.dead}/${partitionOf(id, LIMITS.deadLetterShards)}`;
  }
}

export function idOf(name: string): string {
  return name.slice(name.indexOf('_') + 1);
}
