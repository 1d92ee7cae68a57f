import { unlessAborted } from '../../core/abort.ts';
import { chunks } from '../../core/chunks.ts';
import { type Deadline, within } from '../../core/deadline.ts';
import { BucketlineError, hasCode, messageOf } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import { DAY_MS, HOUR_MS, LIMITS, MINUTE_MS } from '../../core/limits.ts';
import { encodeRecord } from '../../core/record.ts';
import type { StoredBody } from '../../s3/index.ts';
import type { Op } from '../../zookeeper/index.ts';
import { createRecord, readRecord, retryOnConflict } from '../../zookeeper/records.ts';
import { clearIdleNote } from '../idle-note.ts';
import { newId, objectKey } from '../layout.ts';
import type { QueueMetadata } from '../queue-metadata.ts';
import { trashOps } from '../trash.ts';
import type { MessageHeader, StoredMessage } from './segment.ts';

/** How long an object may stay without an owner: one written at once, and one that a caller sends at its own pace. */
export const QUICK_WRITE_MS = HOUR_MS;
export const SLOW_WRITE_MS = DAY_MS;
/** A request may still reach S3 for this long after its sender has given up on it. */
export const LATE_WRITE_MS = 2 * MINUTE_MS;
/** The time that S3 is given to copy the largest body. */
const COPY_TIMEOUT_MS = 15 * MINUTE_MS;
const INTENTS_PER_COMMIT = 1000;

/** Owns an object that nothing else does yet. Writing its znode a second time abandons the object for good. */
interface Intent {
  expiresAt: number;
}

interface Expiry extends Intent {
  id: string;
  /** Until then a write of the object may still land, even if its intent goes sooner. */
  writableUntil: number;
}

const EXPIRED: Intent = { expiresAt: 0 };

/** Disposing of it abandons the copies that were not adopted, so that work which keeps failing cannot fill the quota of uploads. */
export interface Copier extends AsyncDisposable {
  /** Gives a message with a copy of its large body, under a new intent. If the body is lost, the result is not intact. */
  duplicate(message: StoredMessage): Promise<StoredMessage>;
}

/**
 * The S3 objects of large bodies.
 *
 * Each has exactly one owner in ZooKeeper from before it is written until it is in the trash: an entry, a table's
 * row, or else an intent. Ownership passes inside transactions, so a crash leaks nothing and loses nothing.
 */
export class Objects {
  readonly #queue: QueueMetadata;
  /** Intents on their way to ZooKeeper, which a count there does not show yet. */
  #announcing = 0;
  #sweeping: Promise<void> | undefined;

  constructor(queue: QueueMetadata) {
    this.#queue = queue;
  }

  /** Stores an intent for each of some objects, which must be done before they are written. */
  async announce(ids: string[], forMs: number, deadline: Deadline): Promise<void> {
    const queue = this.#queue;
    const reserve = async (): Promise<boolean> => {
      const fits = (await countIntents(queue, deadline)) + this.#announcing < LIMITS.uploads;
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
      const intent: Intent = { expiresAt: (await queue.now(deadline)) + forMs };
      const ops = ids.map((id) => createRecord(this.#path(id), intent));
      await retryOnConflict(
        'announce an upload',
        deadline,
        async () => (await queue.commit(ops, deadline)).outcome === 'committed' || undefined,
      );
    } catch (error) {
      // An intent is not a message: whatever became of it, the caller's message is not stored.
      if (!hasCode(error, 'OUTCOME_UNKNOWN')) throw error;
      throw new BucketlineError('UNAVAILABLE', 'ZooKeeper was lost before anything was stored.', { cause: error });
    } finally {
      this.#announcing -= ids.length;
    }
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
  async abandon(ids: string[], deadline: Deadline = this.#queue.deadline(), intent = EXPIRED): Promise<string[]> {
    const { zookeeper } = this.#queue.stores;
    const data = encodeRecord(intent);
    const commits = await Promise.allSettled(
      ids.map((id) => zookeeper.commit([{ op: 'set', path: this.#path(id), data }], deadline)),
    );
    return ids.filter((_, index) => {
      const commit = commits[index];
      return commit?.status === 'fulfilled' && commit.value.outcome === 'committed';
    });
  }

  /** Gives up an object whose write has failed. The sweeper waits until that write can no longer land. */
  async abandonWrite(id: string, landsWithinMs = LATE_WRITE_MS): Promise<void> {
    await this.abandon([id], this.#queue.deadline(), { expiresAt: this.#queue.clock.latest() + landsWithinMs });
  }

  /** Puts those of the objects that have no owner in the trash. */
  async #collect(ids: string[], signal?: AbortSignal): Promise<void> {
    const deadline = this.#queue.deadline(signal);
    await Promise.all((await this.abandon(ids, deadline)).map((id) => this.#trash([id], deadline)));
  }

  /** Replaces abandoned intents with trash. It is refused if another sweep has taken one of them. */
  async #trash(ids: string[], deadline: Deadline, notBefore?: number): Promise<void> {
    const queue = this.#queue;
    const deletes = ids.map((id): Op => ({ op: 'delete', path: this.#path(id) }));
    const trash = trashOps(queue.paths, { keys: ids.map((id) => objectKey(queue, id)), notBefore });
    await queue.stores.zookeeper.commit([...deletes, ...trash, clearIdleNote(queue.paths)], deadline);
  }

  /** Collects after work that has succeeded, so a failure is only left to the sweeper. */
  async tidy(ids: string[], signal?: AbortSignal): Promise<void> {
    const { stores, name } = this.#queue;
    await this.#collect(ids, signal).catch((error: unknown) => {
      stores.logger.debug({ queue: name, error: messageOf(error) }, 'Objects were left to the sweeper');
    });
  }

  /** Puts the objects whose intents have expired in the trash. */
  async sweep(signal?: AbortSignal): Promise<void> {
    const deadline = this.#queue.deadline(signal);
    const intents = await this.expiries(deadline);
    const now = await this.#queue.now(deadline);
    const expired = intents.filter(({ expiresAt }) => expiresAt <= now);
    const idsOf = (some: Expiry[]): string[] => some.map(({ id }) => id);
    await this.#collect(idsOf(expired.filter(({ writableUntil }) => writableUntil <= now)), signal);
    // These wait in the trash, so they share its znodes.
    const early = expired.filter(({ writableUntil }) => writableUntil > now);
    for (const some of chunks(early, INTENTS_PER_COMMIT)) {
      const notBefore = Math.max(...some.map(({ writableUntil }) => writableUntil));
      await this.#trash(idsOf(some), this.#queue.deadline(signal), notBefore);
    }
  }

  /** When each intent may go. Abandoned ones go at once if they could otherwise cost a new upload its room. */
  async expiries(deadline: Deadline): Promise<Expiry[]> {
    const { zookeeper } = this.#queue.stores;
    const ids = (await zookeeper.children(this.#queue.paths.objects, deadline)) ?? [];
    const crowded = ids.length >= LIMITS.uploads / 2;
    const intents = ids.map(async (id) => {
      const intent = await readRecord<Intent>(zookeeper, this.#path(id), deadline);
      if (!intent) return [];
      return { id, writableUntil: intent.value.expiresAt, ...(crowded && intent.version > 0 ? EXPIRED : intent.value) };
    });
    return (await Promise.all(intents)).flat();
  }

  copier(signal?: AbortSignal): Copier {
    const abandons: (() => Promise<void>)[] = [];
    let isDisposed = false;
    return {
      duplicate: async (message) => {
        const { object: source, size } = message.header;
        if (source === undefined) return message;
        if (isDisposed) throw new Error('The work that wanted this copy has ended.');
        const object = newId();
        const copy = this.#copy(message, source, object, signal);
        // S3 goes on with a copy whose caller has left.
        const landsWithinMs = LATE_WRITE_MS + Math.ceil((COPY_TIMEOUT_MS * size) / LIMITS.bodyBytes);
        const abandon = (): Promise<void> => this.abandonWrite(object, landsWithinMs);
        abandons.push(() => copy.then(abandon, abandon));
        return copy;
      },
      [Symbol.asyncDispose]: async () => {
        isDisposed = true;
        // A caller that has given up does not wait for this.
        await unlessAborted(signal, Promise.all(abandons.map((abandon) => abandon()))).catch(() => {});
      },
    };
  }

  async #copy(message: StoredMessage, source: string, object: string, signal?: AbortSignal): Promise<StoredMessage> {
    const { header } = message;
    const queue = this.#queue;
    const { s3 } = queue.stores;
    const [from, to] = [objectKey(queue, source), objectKey(queue, object)];
    await this.announce([object], QUICK_WRITE_MS, queue.deadline(signal));
    const etagOf = async (key: string): Promise<string | undefined> =>
      (await s3.head(key, queue.deadline(signal)))?.etag;
    // A copy may get another ETag, which vouches for it only if the source still has its own.
    const intact =
      (await s3.copy(from, to, within(COPY_TIMEOUT_MS, signal))) &&
      (!header.etag || (await etagOf(from)) === header.etag);
    const etag = header.etag && intact ? await etagOf(to) : header.etag;
    return { ...message, header: { ...header, object, etag }, intact };
  }

  /** One sweep serves all the callers that find the quota full, since it reads every intent. */
  #makeRoom(): Promise<void> {
    this.#sweeping ??= this.sweep().finally(() => {
      this.#sweeping = undefined;
    });
    return this.#sweeping;
  }

  #path(id: string): string {
    return `${this.#queue.paths.objects}/${id}`;
  }
}

/** Where a message's body is and how to check it, if it has an object of its own. */
export function largeBodyOf(queue: QueueMetadata, header: MessageHeader): StoredBody | undefined {
  const { object, size, checksum, etag } = header;
  return object === undefined ? undefined : { key: objectKey(queue, object), size, checksum, etag };
}

/** How many objects have no owner but an intent. */
export async function countIntents({ stores, paths }: QueueMetadata, deadline: Deadline): Promise<number> {
  return (await stores.zookeeper.stat(paths.objects, deadline))?.numChildren ?? 0;
}
