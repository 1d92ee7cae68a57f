import { BucketlineError, hasCode, messageOf } from '../errors.ts';
import { quote } from '../input.ts';
import type { StoredBody } from '../payloads/types.ts';
import { encodeRecord } from '../record.ts';
import { type Wait, within } from '../wait.ts';
import { createRecord, readRecord, untilWon } from '../znodes.ts';
import type { Op } from '../zookeeper/index.ts';
import { newId } from './layout.ts';
import { DAY_MS, HOUR_MS, LIMITS, MINUTE_MS } from './limits.ts';
import type { MessageHeader, StoredMessage } from './log/segment.ts';
import type { StoredQueue } from './stored-queue.ts';

/** How long an object may stay without an owner: one written at once, and one that a caller sends at its own pace. */
export const QUICK_WRITE_MS = HOUR_MS;
export const SLOW_WRITE_MS = DAY_MS;
/** A request may still reach S3 for this long after its sender has given up on it. */
export const LATE_WRITE_MS = 2 * MINUTE_MS;
const COPY_TIMEOUT_MS = 15 * MINUTE_MS;

/** It can be adopted while its znode has version 0. Writing it again abandons the object for good. */
interface Intent {
  expiresAt: number;
}

const EXPIRED: Intent = { expiresAt: 0 };

/**
 * S3 objects outside the buckets: large bodies, and the segments of timers and dead letters.
 *
 * Each has exactly one owner in ZooKeeper from before it is written until after it is deleted: an entry, a timer, a
 * dead letter, or else an intent. Ownership passes inside transactions, so a crash leaks nothing and loses nothing.
 */
export class Objects {
  readonly #queue: StoredQueue;
  /** Intents on their way to ZooKeeper, which a count there does not show yet. */
  #announcing = 0;
  #sweeping: Promise<number> | undefined;

  constructor(queue: StoredQueue) {
    this.#queue = queue;
  }

  key(id: string): string {
    return `${this.#queue.prefix}objects/${id}`;
  }

  bodyOf({ object, size, checksum, etag }: MessageHeader): StoredBody | undefined {
    return object === undefined ? undefined : { key: this.key(object), size, checksum, etag };
  }

  /** Comes before the objects are written. */
  async announce(ids: string[], forMs: number, wait: Wait): Promise<void> {
    const queue = this.#queue;
    const reserve = async (): Promise<boolean> => {
      const fits = (await this.count(wait)) + this.#announcing < LIMITS.uploads;
      if (fits) this.#announcing += ids.length;
      return fits;
    };
    if (!(await reserve()) && !(await this.#makeRoom().then(reserve))) {
      throw new BucketlineError(
        'OVERLOADED',
        `Queue ${quote(queue.name)} has ${LIMITS.uploads} uploads that are not enqueued yet. Try again later.`,
      );
    }
    try {
      const intent: Intent = { expiresAt: (await queue.now(wait)) + forMs };
      const ops = ids.map((id) => createRecord(this.#path(id), intent));
      await untilWon(
        'announce an upload',
        wait,
        async () => (await queue.commit(ops, wait)).outcome === 'committed' || undefined,
      );
    } catch (error) {
      // An intent is not a message: whatever became of it, the caller's message is not stored.
      if (!hasCode(error, 'OUTCOME_UNKNOWN')) throw error;
      throw new BucketlineError('UNAVAILABLE', 'ZooKeeper was lost before anything was stored.', { cause: error });
    } finally {
      this.#announcing -= ids.length;
    }
  }

  /** How many objects have no owner but an intent. */
  async count(wait: Wait): Promise<number> {
    return (await this.#queue.context.zookeeper.stat(this.#queue.paths.objects, wait))?.numChildren ?? 0;
  }

  /** Takes an object over from its intent. Refused once the intent is abandoned. */
  adopt(id: string): Op {
    return { op: 'delete', path: this.#path(id), version: 0 };
  }

  /** Gives an object up, in the transaction that removes its owner. */
  disown(id: string): Op {
    return createRecord(this.#path(id), EXPIRED);
  }

  /**
   * Leaves objects to the sweeper, and gives those that can now never be adopted. It is safe even while an adoption
   * is in doubt, because only one of the two can commit. If ZooKeeper is away, the intents expire by themselves.
   */
  async abandon(ids: string[], wait: Wait = this.#queue.wait(), intent = EXPIRED): Promise<string[]> {
    const { zookeeper } = this.#queue.context;
    const data = encodeRecord(intent);
    const commits = await Promise.allSettled(
      ids.map((id) => zookeeper.commit([{ op: 'set', path: this.#path(id), data }], wait)),
    );
    return ids.filter((_, index) => {
      const commit = commits[index];
      return commit?.status === 'fulfilled' && commit.value.outcome === 'committed';
    });
  }

  /** For an object whose write has failed and may yet land: the sweeper leaves its intent until that is past. */
  async abandonWrite(id: string): Promise<void> {
    await this.abandon([id], this.#queue.wait(), { expiresAt: this.#queue.clock.latest() + LATE_WRITE_MS });
  }

  /** Deletes those of the objects that have no owner, and gives their number. */
  async #collect(ids: string[], signal?: AbortSignal): Promise<number> {
    const queue = this.#queue;
    const { zookeeper, payloads } = queue.context;
    const abandoned = await this.abandon(ids, queue.wait(signal));
    await payloads.delete(
      abandoned.map((id) => this.key(id)),
      { signal },
    );
    await Promise.all(
      abandoned.map((id) => zookeeper.commit([{ op: 'delete', path: this.#path(id) }], queue.wait(signal))),
    );
    return abandoned.length;
  }

  /** Collects after work that has succeeded, so a failure is only left to the sweeper. */
  async tidy(ids: string[], signal?: AbortSignal): Promise<void> {
    const { context, name } = this.#queue;
    await this.#collect(ids, signal).catch((error: unknown) => {
      context.logger.debug({ queue: name, error: messageOf(error) }, 'Objects were left to the sweeper');
    });
  }

  /** Deletes the objects whose intents have expired. */
  async sweep(signal?: AbortSignal): Promise<number> {
    const wait = this.#queue.wait(signal);
    const intents = await this.expiries(wait);
    const now = await this.#queue.now(wait);
    const expired = intents.filter(({ expiresAt }) => expiresAt <= now).map(({ id }) => id);
    return this.#collect(expired, signal);
  }

  /** When each intent may go. Abandoned ones go at once if they could otherwise cost a new upload its room. */
  async expiries(wait: Wait): Promise<(Intent & { id: string })[]> {
    const { zookeeper } = this.#queue.context;
    const ids = (await zookeeper.children(this.#queue.paths.objects, wait)) ?? [];
    const crowded = ids.length >= LIMITS.uploads / 2;
    const intents = ids.map(async (id) => {
      const intent = await readRecord<Intent>(zookeeper, this.#path(id), wait);
      return intent ? { id, ...(crowded && intent.version > 0 ? EXPIRED : intent.value) } : [];
    });
    return (await Promise.all(intents)).flat();
  }

  /** A message for a second place. Its large body, if it has one, is copied under a new intent. */
  async duplicate(message: StoredMessage, signal?: AbortSignal): Promise<StoredMessage> {
    const { header } = message;
    if (header.object === undefined) return message;
    const { payloads } = this.#queue.context;
    const object = newId();
    await this.announce([object], QUICK_WRITE_MS, this.#queue.wait(signal));
    // A source that is gone leaves the copy missing too, which whoever reads it is told.
    await payloads.copy(this.key(header.object), this.key(object), within(COPY_TIMEOUT_MS, signal));
    const etag = header.etag && (await payloads.head(this.key(object), this.#queue.wait(signal)))?.etag;
    return { ...message, header: { ...header, object, etag } };
  }

  /** One sweep serves all the callers that find the quota full, since it reads every intent. */
  #makeRoom(): Promise<number> {
    this.#sweeping ??= this.sweep().finally(() => {
      this.#sweeping = undefined;
    });
    return this.#sweeping;
  }

  #path(id: string): string {
    return `${this.#queue.paths.objects}/${id}`;
  }
}

export function objectsOf(messages: StoredMessage[]): string[] {
  return messages.map(({ header }) => header.object).filter((object) => object !== undefined);
}
