import { setImmediate } from 'node:timers/promises';
import type { Deadline } from '../core/deadline.ts';
import { BucketlineError, hasCode, messageOf } from '../core/errors.ts';
import { LIMITS } from '../core/limits.ts';
import type { BatchOutcome } from '../core/types.ts';
import type { Objects } from '../storage/objects.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { notFound } from '../storage/queue-metadata.ts';
import { encodedBytes } from '../storage/segment.ts';
import { MAX_TRANSACTION_BYTES } from '../zookeeper/index.ts';
import { type Content, contentOf, isSmall, type StreamProgress } from './body.ts';
import { behind, type Outgoing } from './commit.ts';
import type { Draft } from './draft.ts';

/** What the entry and the counters may need of a transaction. The rest is for keys and intents. */
const RESERVED_BYTES = 200_000;
const KEY_BYTES = 150;
/** Each large body on its way holds buffers and an intent, so only the first few of the waiting ones go at once. */
const UPLOADS_AHEAD = 16;
const CHECK_EVERY_MS = 100;

/** The messages of one call and group. */
export interface Chain {
  error?: BucketlineError;
}

export interface Pending {
  draft: Draft;
  chain: Chain | undefined;
  settle(outcome: BatchOutcome): void;
}

interface Waiting extends Pending, StreamProgress {
  since: number;
  content?: Content;
  /** Set while its body is on the way to S3. */
  uploading?: Promise<void>;
  failure?: BucketlineError;
}

type StoreSegment = (messages: Outgoing[], deadline: Deadline) => Promise<BatchOutcome[]>;

/**
 * Group commit for one log, or for its timers. One segment is in flight at a time, and the calls that arrive
 * meanwhile share the next. That keeps call order too.
 */
export class Batcher {
  readonly #queue: QueueMetadata;
  readonly #objects: Objects;
  readonly #store: StoreSegment;
  readonly #opsPerCommit: number;
  #waiting: Waiting[] = [];
  /** How many of `#waiting` have been taken. Shifting a long array would cost its length each time. */
  #taken = 0;
  /** Those of `#waiting` with a body outside the segment, in order. */
  readonly #large = new Set<Waiting>();
  #flushing: Promise<void> | undefined;
  #progressAt = 0;

  constructor(queue: QueueMetadata, objects: Objects, store: StoreSegment) {
    const { stores, paths } = queue;
    this.#queue = queue;
    this.#objects = objects;
    this.#store = store;
    const opBytes = stores.zookeeper.bytesOf({ op: 'create', path: paths.keys }) + KEY_BYTES;
    this.#opsPerCommit = Math.floor((MAX_TRANSACTION_BYTES - RESERVED_BYTES) / opBytes);
  }

  add(pending: Pending): void {
    const waiting = Object.assign(pending, { since: performance.now() });
    this.#waiting.push(waiting);
    if (!isSmall(pending.draft.source) && this.#large.add(waiting).size <= UPLOADS_AHEAD) this.#prepare(waiting);
    this.#flushing ??= this.#flush();
  }

  async #flush(): Promise<void> {
    // Lets the callers of this turn of the event loop, and those just answered, into the same segment.
    for (await setImmediate(); this.#taken < this.#waiting.length; await setImmediate()) {
      const front = this.#waiting[this.#taken] as Waiting;
      this.#prepare(front);
      if (front.uploading) {
        const checking = setInterval(() => this.#answerStranded(front), CHECK_EVERY_MS).unref();
        await front.uploading;
        clearInterval(checking);
      }
      const segment = this.#take();
      this.#uploadAhead();
      if (segment.length > 0) await this.#commit(segment);
    }
    this.#flushing = undefined;
  }

  #uploadAhead(): void {
    let started = 0;
    for (const waiting of this.#large) {
      if (started++ === UPLOADS_AHEAD) return;
      this.#prepare(waiting);
    }
  }

  /** An upload has no deadline, so this answers the calls behind it that are aborted, or held up by a silent stream. */
  #answerStranded(front: Waiting): void {
    const limit = performance.now() - this.#queue.stores.timeoutMs;
    const stalled = (front.starvedSince ?? Infinity) < limit;
    const staying = this.#waiting.slice(this.#taken + 1).filter((waiting) => {
      const { since, chain, uploading } = waiting;
      waiting.failure ??= this.#failureOf(waiting);
      if (stalled && since < limit && (!chain || chain !== front.chain)) {
        waiting.failure ??= notStored(
          'an earlier message on this connection is a stream that has stopped giving data.',
        );
      }
      if (!waiting.failure) return true;
      // These keep their place, to give up their object and to tell their chain in order.
      if (uploading || chain) waiting.settle({ error: waiting.failure });
      else this.#drop(waiting, waiting.failure);
      return uploading || chain;
    });
    [this.#waiting, this.#taken] = [[front, ...staying], 0];
  }

  #failureOf({ failure, draft: { signal } }: Waiting): BucketlineError | undefined {
    const { deleted, name } = this.#queue;
    return failure ?? (signal?.aborted ? asFailure(signal.reason) : deleted ? notFound(name) : undefined);
  }

  #prepare(waiting: Waiting): void {
    if (waiting.content || waiting.uploading || this.#failureOf(waiting) || waiting.chain?.error) return;
    if (performance.now() > this.#deadline(waiting)) {
      waiting.failure = notStored('those before it could not be.');
      return;
    }
    const content = contentOf(this.#queue, this.#objects, waiting.draft, waiting);
    if (content instanceof Promise) waiting.uploading = this.#upload(waiting, content);
    else waiting.content = content;
  }

  async #upload(waiting: Waiting, content: Promise<Content>): Promise<void> {
    try {
      waiting.content = await content;
      this.#progressAt = performance.now();
    } catch (error) {
      waiting.failure = asFailure(error);
      if (!hasCode(error, 'UNAVAILABLE')) this.#progressAt = performance.now();
    }
    waiting.uploading = undefined;
  }

  /** Time spent behind messages that got on does not count, or no long batch could meet its deadline. */
  #deadline({ since }: Waiting): number {
    return Math.max(since, this.#progressAt) + this.#queue.stores.timeoutMs;
  }

  /** The messages at the front that are ready and fit in a segment and a transaction. */
  #take(): (Waiting & Outgoing)[] {
    const segment: (Waiting & Outgoing)[] = [];
    let [bytes, ops] = [0, 0];
    for (; this.#taken < this.#waiting.length && segment.length < LIMITS.segmentMessages; this.#taken++) {
      const next = this.#waiting[this.#taken] as Waiting;
      this.#prepare(next);
      if (next.uploading) break;
      const { draft, content, chain } = next;
      const failure = this.#failureOf(next);
      if (failure || chain?.error || !content) {
        // What was taken before it may yet fail, and a chain must hear of its failures in order.
        if (segment.length > 0) break;
        this.#drop(next, failure);
        continue;
      }
      bytes += encodedBytes(draft, content.body.length);
      ops += Number(draft.idempotencyKey !== undefined) + Number(content.object !== undefined);
      // A caller's upload may be refused, and must not take other messages with it.
      const alone = 'upload' in draft.source || 'upload' in (segment[0]?.draft.source ?? {});
      // After an outage, a call that is nearly out of time must not pass its deadline on to a new one.
      const younger = this.#deadline(next) - this.#deadline(segment[0] ?? next) > this.#queue.stores.timeoutMs / 2;
      if (segment.length > 0 && (alone || younger || bytes > LIMITS.segmentBytes || ops > this.#opsPerCommit)) break;
      this.#large.delete(next);
      segment.push(next as Waiting & Outgoing);
    }
    if (this.#taken * 2 >= this.#waiting.length) [this.#waiting, this.#taken] = [this.#waiting.slice(this.#taken), 0];
    return segment;
  }

  #drop(waiting: Waiting, failure: BucketlineError | undefined): void {
    const { draft, content, chain, settle } = waiting;
    this.#large.delete(waiting);
    if (content?.object && !('upload' in draft.source)) void this.#objects.abandon([content.object]);
    const error = failure ?? behind(chain?.error as BucketlineError);
    if (chain) chain.error ??= error;
    settle({ error });
  }

  async #commit(segment: (Waiting & Outgoing)[]): Promise<void> {
    const deadline = this.#deadline(segment[0] as Waiting);
    let outcomes: BatchOutcome[];
    try {
      outcomes = await this.#store(segment, { endsAt: deadline });
      this.#progressAt = performance.now();
    } catch (error) {
      const failed = { error: asFailure(error) };
      outcomes = segment.map(() => failed);
    }
    segment.forEach(({ chain, settle }, index) => {
      const outcome = outcomes[index] as BatchOutcome;
      if (chain && 'error' in outcome) chain.error ??= outcome.error;
      settle(outcome);
    });
  }
}

/** Only a caller's own stream or signal gives errors of other kinds, and then nothing was stored. */
function asFailure(cause: unknown): BucketlineError {
  return cause instanceof BucketlineError ? cause : notStored(messageOf(cause), cause);
}

function notStored(reason: string, cause?: unknown): BucketlineError {
  return new BucketlineError('UNAVAILABLE', `The message was not stored: ${reason}`, { cause });
}
