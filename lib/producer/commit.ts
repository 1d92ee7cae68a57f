import { hash } from 'node:crypto';
import { type Deadline, sleep } from '../core/deadline.ts';
import { KeyConflictError } from '../core/enqueue-errors.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { BatchOutcome } from '../core/types.ts';
import { unmasked } from '../storage/log/entry.ts';
import type { Log } from '../storage/log/log.ts';
import { LogWriter } from '../storage/log/log-writer.ts';
import { publish, type SegmentWriter, TimerWriter } from '../storage/log/segment-writer.ts';
import { type KeyRecord, type KeyStore, Keys, keyName } from '../storage/messages/idempotency-keys.ts';
import { newStem } from '../storage/messages/message-id.ts';
import type { Objects } from '../storage/messages/objects.ts';
import { encodeSegment, type MessageHeader, messageId, objectsOf, StoredMessage } from '../storage/messages/segment.ts';
import type { StagedObject } from '../storage/staged-object.ts';
import { putInTrash } from '../storage/trash.ts';
import type { Refused } from '../zookeeper/commit-markers.ts';
import type { Op } from '../zookeeper/index.ts';
import { retryOnConflict } from '../zookeeper/records.ts';
import type { Content } from './body.ts';
import { type Draft, dueOf } from './draft.ts';

/** A commit whose look-up so many folds have outdated suspends them: from afar, it would never fit between two. */
const FOLDS_TO_LOSE = 3;

/** A stamp that is further ahead shows that ZooKeeper's clock was set back. */
const LONGEST_WAIT_MS = 1000;

/** Where a commit keeps what is not in its segment. */
export interface ProducerStores {
  keys: KeyStore;
  objects: Objects;
}

/** A message whose body is ready. */
export interface Outgoing {
  draft: Draft;
  content: Content;
  /** When its call was made. It is never behind ZooKeeper's time, so that no delay ends early. */
  sentAt: number;
  /** What it keeps its order with: its group, or in a `strict` queue the whole queue. A `none` queue has nothing. */
  group?: string;
  /** The messages of one batch and group share this. If one of them fails for any reason, so do those behind it. */
  chain?: object;
  /** A message that has failed by the time of the transaction is left out of it. */
  failure?: BucketlineError;
}

/** Stores messages as one segment, in one transaction with their idempotency keys. Either all are delayed or none is. */
export class SegmentCommit<Message extends Outgoing> {
  readonly messages: Message[];
  readonly #log: Log;
  readonly #stores: ProducerStores;
  readonly #stored: StoredMessage[];
  readonly #writer: SegmentWriter;
  /** The S3 objects that the transaction has taken over. */
  #adopted: string[] = [];
  /** Gives whether the last call of `uploadEarly` has put the segment in S3. */
  #early = Promise.resolve(false);
  #uploading: Promise<void> | undefined;
  #firstKey: string | undefined;
  #isCommitted = false;
  #withdrawing: Promise<boolean> | undefined;

  /** `at` is its stamp. Given `after`, it must not be run unless a recovery would find an upload with that stamp. */
  constructor(log: Log, stores: ProducerStores, messages: Message[], at: number, after?: number) {
    const stem = newStem(log, at);
    const sentAt = (messages.at(-1) as Message).sentAt;
    const id = stem(sentAt);
    this.messages = messages;
    this.#log = log;
    this.#stores = stores;
    this.#stored = messages.map((message, index) => {
      const due = dueOf(message.draft, message.sentAt, log.queue.clock);
      const stored = storedMessage(message, messageId(due === undefined ? id : stem(due), index), at, due);
      stored.header.key = keyOf(message, stored.header, log.queue.settings.dedupeWindowMs);
      if (index === 0 && after !== undefined) stored.header.after = after;
      return stored;
    });

    const delayed = this.#stored[0]?.header.due !== undefined;
    this.#writer = delayed
      ? new TimerWriter(log, this.#stored)
      : new LogWriter(log, encodeSegment(id, this.#stored), sentAt);
  }

  /** Whether `run` had to upload it again under another key. */
  get hasMoved(): boolean {
    return this.#firstKey !== this.#writer.object?.key;
  }

  /** Puts the segment in S3 ahead of `run`, which otherwise does it itself. */
  upload(deadline: Deadline): Promise<void> {
    this.#uploading ??= this.#early.then(async (isUploaded) => {
      if (!isUploaded) await this.#writer.upload(deadline);
      this.#firstKey = this.#writer.object?.key;
    });
    return this.#uploading;
  }

  /** Tries ahead of `upload`, and may be called again once its bucket has been sealed. A failure is left for that to meet. */
  uploadEarly(deadline: Deadline): void {
    const uploading = this.#early.then(() => this.#writer.upload(deadline));
    this.#early = uploading.then(
      () => true,
      () => false,
    );
  }

  /** Commits together with the caller's `ops`. It gives each message's outcome, or the refusal of one of those ops. */
  async run(ops: Op[], deadline: Deadline): Promise<BatchOutcome[] | Refused> {
    const names = this.#stored.map(({ header }) => header.key?.name).filter((name) => name !== undefined);
    const keys = new Keys(this.#stores.keys, names);
    if (this.#writer instanceof LogWriter) {
      // A `deliverAt` just before `sentAt` may still be ahead of ZooKeeper's clock, and no message may come early.
      const deliverAt = this.messages.reduce((last, { draft }) => Math.max(last, draft.deliverAt?.getTime() ?? 0), 0);
      const { clock } = this.#log.queue;
      const earlyMs = clock.timeOf(new Date(deliverAt)) - clock.earliest();
      if (earlyMs > 0) await sleep(earlyMs);
    }
    const attempt = async (): Promise<BatchOutcome[] | Refused | undefined> => {
      // The keys are looked up while the segment is on its way, so that they take no time of their own.
      if (names.length > 0) await Promise.all([this.upload(deadline), keys.lookUp(deadline)]);
      else await this.#uploading;
      const { outcomes, masked, records } = this.#dedupe(keys);
      if (masked.length === this.messages.length) return outcomes;
      const objects = objectsOf(unmasked(this.#stored, masked));
      const adoptions = objects.map((id) => this.#stores.objects.adopt(id));
      const result = await publish(this.#writer, [...ops, ...keys.ops(records), ...adoptions], deadline, masked);
      if (result === 'committed') {
        this.#isCommitted = true;
        this.#adopted = objects;
        keys.committed(records);
        await this.#outlastStamp();
        return outcomes;
      }
      if (ops.includes(result.op)) return result;
      if (adoptions.includes(result.op)) {
        throw new BucketlineError(
          'NOT_FOUND',
          'The upload has expired or was already enqueued. Upload the body again.',
        );
      }
      keys.refusedBy(result.op);
      return undefined;
    };
    const retrying = (each: typeof attempt): Promise<BatchOutcome[] | Refused> =>
      retryOnConflict('store a segment', deadline, each);
    return retrying(() =>
      keys.overtaken < FOLDS_TO_LOSE ? attempt() : this.#log.queue.whileSuspended('key-folds', () => retrying(attempt)),
    );
  }

  /**
   * Comes after `run`, and gives whether a recovery would find the upload. That lists no sealed bucket, and only a commit
   * shows that a bucket is open. So an upload that had none, such as one of repeats, may have to be made again. It never throws.
   */
  async makeFindable(deadline: Deadline): Promise<boolean> {
    if (!(await this.#object())) return false;
    if (this.#isCommitted) return true;
    try {
      await this.#outlastStamp();
      await this.#log.findOpenBucket(deadline);
      await this.#writer.upload(deadline);
      return this.#writer.object !== undefined;
    } catch {
      return false;
    }
  }

  /** Keeps a recovery from delivering the upload of a commit that will never be run, as far as ZooKeeper can be told. */
  async discard(): Promise<void> {
    const object = await this.#object();
    if (object) await putInTrash(this.#log.queue, [object.key]).catch(() => {});
  }

  /** Gives up the S3 objects that were not committed. A caller's own upload is left for it to try again with. */
  abandonUnused(): void {
    const own = objectsOf(
      this.#stored.filter((_, index) => !('upload' in (this.messages[index] as Message).draft.source)),
    );
    const unused = own.filter((id) => !this.#adopted.includes(id));
    if (unused.length > 0) void this.#stores.objects.abandon(unused);
  }

  /**
   * Takes back the upload after its queue was superseded, and gives whether no recovery can deliver it. That is known only of
   * one that was made after ZooKeeper's last restart or recovery. It never throws.
   */
  withdraw(): Promise<boolean> {
    this.#withdrawing ??= this.#withdraw();
    return this.#withdrawing;
  }

  async #withdraw(): Promise<boolean> {
    const object = await this.#object();
    const { queue } = this.#writer;
    const { zookeeper, s3, pairing } = queue.stores;
    const deadline = queue.deadline();
    const attempt = async (key: string): Promise<boolean> => {
      await pairing.establish(deadline);
      const paired = await zookeeper.stat(pairing.path, { ...deadline, fresh: true });
      if (!paired || paired.mtime > (this.#stored[0] as StoredMessage).header.at) return false;
      await s3.delete([key], deadline);
      return true;
    };
    return !object || attempt(object.key).catch(() => false);
  }

  /** What is in S3 once the uploads that have begun have ended. */
  async #object(): Promise<StagedObject | undefined> {
    await Promise.allSettled([this.#early, this.#uploading]);
    return this.#writer.object;
  }

  /** A recovery sorts by the stamps, which may be a little ahead. So no call may answer before its stamp has passed. */
  async #outlastStamp(): Promise<void> {
    const { at } = (this.#stored[0] as StoredMessage).header;
    const aheadMs = at + 1 - this.#log.queue.clock.earliest();
    if (aheadMs > 0 && this.#writer.object) await sleep(Math.min(aheadMs, LONGEST_WAIT_MS));
  }

  /** Gives each message's outcome, the places of those that are not to be stored, and the keys that the others take. */
  #dedupe(keys: Keys): { outcomes: BatchOutcome[]; masked: number[]; records: Map<string, KeyRecord> } {
    const records = new Map<string, KeyRecord>();
    // A conflict stops only the rest of its batch and group.
    const stopped = new Map<object | undefined, BucketlineError>();
    const masked: number[] = [];
    const outcomeOf = (message: Outgoing, { id, key }: MessageHeader): BatchOutcome => {
      if (message.failure) return { error: message.failure };
      const first = key && (keys.taken.get(key.name) ?? records.get(key.name));
      if (first && first.content === key?.content) return { id: first.id, duplicate: true };
      const cause = stopped.get(message.chain);
      if (cause) return { error: behind(cause) };
      if (first) {
        const error = new KeyConflictError(message.draft.idempotencyKey ?? '', first.id);
        if (message.chain) stopped.set(message.chain, error);
        return { error };
      }
      if (key) records.set(key.name, { id, content: key.content, since: key.since });
      return { id, duplicate: false };
    };
    const outcomes = this.#stored.map(({ header }, index) => {
      const outcome = outcomeOf(this.messages[index] as Message, header);
      if ('error' in outcome || outcome.duplicate) masked.push(index);
      return outcome;
    });
    return { outcomes, masked, records };
  }
}

/** The error for a message that was held back so as to leave no gap. Unlike the one before it, it is surely not stored. */
export function behind(cause: BucketlineError): BucketlineError {
  const code = cause.code === 'OUTCOME_UNKNOWN' ? 'UNAVAILABLE' : cause.code;
  const message = `Not stored, because an earlier message of its group failed: ${quote(cause.message)}`;
  return new BucketlineError(code, message, { cause });
}

function storedMessage({ draft, content }: Outgoing, id: string, at: number, due: number | undefined): StoredMessage {
  const { contentType, group, attributes, fanIn, sqs, traceparent, tracestate, scheduled, fires } = draft;
  const { body, size, checksum, etag, object } = content;
  const header: MessageHeader = {
    id,
    at,
    contentType,
    size,
    checksum,
    etag,
    object,
    group,
    attributes,
    fanIn,
    sqs,
    due,
    traceparent,
    tracestate,
    scheduled,
    fires,
    key: undefined,
  };
  return new StoredMessage(header, body);
}

function keyOf(message: Outgoing, { at, due }: MessageHeader, windowMs: number): MessageHeader['key'] {
  const { idempotencyKey, dedupeWindowMs: own } = message.draft;
  // A key with a window of its own is stored as if the queue's window had started that much sooner or later.
  const since = own === undefined ? due : at + own - windowMs;
  return idempotencyKey ? { name: keyName(idempotencyKey), content: contentHash(message), since } : undefined;
}

/** Hashes what must be the same for a message to be a repeat. Its delay may differ, since a retry comes later. */
function contentHash({ draft: { group, priority, attributes = {} }, content }: Outgoing): string {
  const sorted = Object.entries(attributes).sort(([a], [b]) => (a < b ? -1 : 1));
  return hash('sha256', JSON.stringify([content.digest, group, priority, sorted]), 'base64url').slice(0, 22);
}
