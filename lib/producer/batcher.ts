import { setImmediate } from 'node:timers/promises';
import { flatten } from '../core/chunks.ts';
import type { Deadline } from '../core/deadline.ts';
import { BucketlineError, hasCode, messageOf } from '../core/errors.ts';
import { LIMITS } from '../core/limits.ts';
import { Notifier } from '../core/notifier.ts';
import { sum } from '../core/sum.ts';
import type { BatchOutcome } from '../core/types.ts';
import type { PartitionLogs } from '../storage/log/partition-logs.ts';
import { encodedBytes } from '../storage/messages/segment.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { MAX_TRANSACTION_BYTES } from '../zookeeper/index.ts';
import { type Bodies, type Content, isSmall } from './body.ts';
import type { ProducerStores } from './commit.ts';
import { behind, type Outgoing, SegmentCommit } from './commit.ts';
import { type Draft, dueOf } from './draft.ts';
import { type Flight, Pacing, SLOW_SHARE } from './pacing.ts';
import type { StreamProgress } from './upload-slots.ts';

/** What the entry and the counters may need of a transaction. The rest is for keys and intents. */
const RESERVED_BYTES = 200_000;
const KEY_BYTES = 170;
/** Each large body on its way holds an intent, so only the first few of the waiting ones go at once. */
const UPLOADS_AHEAD = 16;
const CHECK_EVERY_MS = 100;
/** A time that is this far behind an earlier one shows that ZooKeeper's clock was set back. */
const CLOCK_STEP_MS = 1000;

/** A message as it is handed to a batcher. */
export interface Pending extends Pick<Outgoing, 'draft' | 'group' | 'chain'> {
  settle(outcome: BatchOutcome, storeFailed: boolean): void;
}

class Waiting implements Pending, StreamProgress, Omit<Outgoing, 'content'> {
  readonly draft: Draft;
  readonly group: string | undefined;
  readonly chain: object | undefined;
  readonly settle: Pending['settle'];
  /** Its place among the messages of all priorities. */
  readonly sequence: number;
  /** When it was added, on the clock of `performance.now()`. */
  readonly since = performance.now();
  sentAt = 0;
  content?: Content;
  /** It is `uploading` its own large body, and `taken` once it is in a round. */
  state: 'waiting' | 'uploading' | 'taken' | 'answered' = 'waiting';
  failure?: BucketlineError;
  /** Its failure is not of its caller's making, and so is also that of the messages behind it in its group. */
  storeFailed?: boolean;
  starvedSince?: number;
  stop?: () => void;

  constructor({ draft, group, chain, settle }: Pending, sequence: number) {
    this.draft = draft;
    this.group = group;
    this.chain = chain;
    this.settle = settle;
    this.sequence = sequence;
  }
}

type Ready = Waiting & Outgoing;

/** The messages at the front of each priority, and whether any that were ready did not fit. */
interface Taken {
  byPriority: Ready[][];
  isFull: boolean;
}

interface Round extends Flight {
  stamp: number;
  /** The highest priority is first. */
  commits: SegmentCommit<Ready>[];
}

/**
 * Group commit for one partition. Each round stores the messages at the front of each priority, and the calls that arrive
 * meanwhile share the next round. Several rounds may be on their way to S3, and they commit in order. No message is stored
 * before an earlier one of the same or a higher priority, unless that one is not due yet.
 */
export class Batcher {
  readonly #queue: QueueMetadata;
  readonly #partition: PartitionLogs;
  readonly #bodies: Bodies;
  readonly #stores: ProducerStores;
  readonly #opsPerCommit: number;
  /** The messages of each priority in use, in the order of their calls. The highest priority is first. */
  readonly #byPriority: { priority: number; waiting: Waiting[]; lastSentAt: number }[] = [];
  /** The waiting messages whose bodies go outside the segment, in order. */
  readonly #large = new Set<Waiting>();
  /** The rounds that have begun and not ended, oldest first. */
  readonly #rounds: Round[] = [];
  readonly #pacing = new Pacing();
  readonly #changed = new Notifier();
  #added = 0;
  #flushing = false;
  #anyFailed = false;
  #progressAt = 0;
  #checkedAt = 0;
  #lastStamp = 0;

  constructor(partition: PartitionLogs, bodies: Bodies, producerStores: ProducerStores) {
    const { stores, paths } = partition.queue;
    this.#queue = partition.queue;
    this.#partition = partition;
    this.#bodies = bodies;
    this.#stores = producerStores;
    const opBytes = stores.zookeeper.bytesOf({ op: 'create', path: paths.keys }) + KEY_BYTES;
    this.#opsPerCommit = Math.floor((MAX_TRANSACTION_BYTES - RESERVED_BYTES) / opBytes);
  }

  add(pending: Pending): void {
    const message = new Waiting(pending, this.#added++);
    const { draft } = message;
    const { priority } = draft;
    let list = this.#byPriority.find((list) => list.priority === priority);
    if (!list) {
      list = { priority, waiting: [], lastSentAt: 0 };
      this.#byPriority.push(list);
      this.#byPriority.sort((a, b) => b.priority - a.priority);
    }
    list.waiting.push(message);
    if (!isSmall(draft) && this.#large.add(message).size <= UPLOADS_AHEAD) this.#prepare(message);
    if (this.#flushing) this.#changed.notify();
    else void this.#flush();
  }

  async #flush(): Promise<void> {
    this.#flushing = true;
    // Each pause lets the callers of this turn of the event loop, and those just answered, into the same round.
    await setImmediate();
    while (this.#byPriority.some(({ waiting }) => waiting.length > 0)) {
      if (this.#large.size > 0 && performance.now() - this.#checkedAt >= CHECK_EVERY_MS) this.#failStranded();
      let waitMs = this.#waitMs();
      const taken = waitMs === 0 ? this.#takeRound() : undefined;
      if (this.#rounds.length === 0) this.#answerFailed();
      this.#uploadAhead();
      if (taken?.byPriority.some((messages) => messages.length > 0)) {
        await this.#begin(taken);
        await setImmediate();
      } else if (this.#byPriority.some(({ waiting }) => waiting.length > 0)) {
        waitMs = Math.min(waitMs || Infinity, this.#large.size > 0 ? CHECK_EVERY_MS : Infinity);
        const timer = waitMs < Infinity ? setTimeout(() => this.#changed.notify(), waitMs).unref() : undefined;
        await this.#changed.wait();
        clearTimeout(timer);
      }
    }
    this.#flushing = false;
  }

  /** The time until another round may begin. */
  #waitMs(): number {
    const hasMore = this.#byPriority.some(({ waiting }) => waiting.length > 0 && waiting.at(-1)?.state !== 'taken');
    if (this.#isBehindFailure() || (!hasMore && this.#rounds.length > 0)) return Infinity;
    const { stores, settings } = this.#queue;
    const limits = { timeoutMs: stores.timeoutMs, bucketEntries: settings.bucketEntries };
    return this.#pacing.waitMs(this.#rounds, performance.now(), limits);
  }

  /** While rounds are on their way, failures are answered only between commits, and nothing new begins until then. */
  #isBehindFailure(): boolean {
    return this.#anyFailed && this.#rounds.length > 0;
  }

  #uploadAhead(): void {
    let started = 0;
    for (const message of this.#large) {
      if (started++ === UPLOADS_AHEAD) return;
      this.#prepare(message);
    }
  }

  /** Makes a small body ready, or starts the upload of a large one. */
  #prepare(message: Waiting): void {
    if (message.state !== 'waiting' || this.#hasFailed(message) || message.content) return;
    const content = this.#bodies.contentOf(message.draft, message);
    if (content instanceof Promise) void this.#upload(message, content);
    else message.content = content;
  }

  async #upload(message: Waiting, content: Promise<Content>): Promise<void> {
    message.state = 'uploading';
    try {
      message.content = await content;
      this.#progressAt = performance.now();
    } catch (error) {
      // An abort can look like the failure of the store that it interrupted, so that is looked for first.
      if (!this.#hasFailed(message)) this.#fail(message, asFailure(error), isStoreFailure(error, message.draft));
      if (!hasCode(error, 'UNAVAILABLE')) this.#progressAt = performance.now();
    }
    if (message.state === 'uploading') message.state = 'waiting';
    else this.#bodies.abandon(message.draft, message.content);
    this.#changed.notify();
  }

  /** Time spent behind messages that were stored does not count, or no long batch could meet its deadline. */
  #deadline({ since }: Waiting): number {
    return Math.max(since, this.#progressAt) + this.#queue.stores.timeoutMs;
  }

  /** Time for which the event loop was blocked does not count either. That is costly to ask, and so is asked last. */
  #isLate(message: Waiting, now: number): boolean {
    const deadline = this.#deadline(message);
    return now > deadline && now > this.#queue.stores.zookeeper.afterStalls(deadline);
  }

  /** Gives the messages to store next. They stay in their lists until they are answered. */
  #takeRound(): Taken {
    const now = performance.now();
    const clockOffset = this.#queue.clock.latest() - now;
    // No message may be taken that came after one of a higher priority which stays behind.
    let firstLeft = Infinity;
    let late: BucketlineError | undefined;
    let isFull = false;
    const byPriority = this.#byPriority.map(({ waiting }) => {
      const taken: Ready[] = [];
      let [bytes, ops, firstDue] = [0, 0, Infinity];
      const left = waiting.find((next) => {
        if (next.state === 'taken' || next.state === 'answered') return false;
        if (next.sequence > firstLeft || taken.length === LIMITS.segmentMessages) return true;
        if (next.state === 'waiting' && this.#isLate(next, now) && !this.#hasFailed(next)) {
          late ??= notStored('those before it could not be.');
          this.#fail(next, late, true);
        }
        this.#prepare(next);
        const { draft, content, failure } = next;
        if (failure || !content) return !failure;
        bytes += encodedBytes(draft, content.body.length);
        ops += Number(draft.idempotencyKey !== undefined) + Number(content.object !== undefined);
        const first = taken[0];
        const full = bytes > LIMITS.segmentBytes || ops > this.#opsPerCommit;
        if (first && (full || !this.#mayShare(first, next))) return true;
        // A round stores its delayed messages last, so a call that was made after one fell due needs a later round.
        const sentAt = Math.ceil(draft.calledAt + clockOffset);
        const due = dueOf(draft, sentAt, this.#queue.clock);
        if (first && due === undefined && firstDue <= sentAt) return true;
        firstDue = Math.min(firstDue, due ?? Infinity);
        taken.push(next as Ready);
        return false;
      });
      firstLeft = Math.min(firstLeft, left?.sequence ?? Infinity);
      isFull ||= taken.length === LIMITS.segmentMessages || bytes > LIMITS.segmentBytes;
      return taken;
    });
    return { byPriority, isFull };
  }

  #mayShare(first: Waiting, next: Waiting): boolean {
    // A caller's upload may be refused, and must not take other messages with it.
    if ('upload' in first.draft.source || 'upload' in next.draft.source) return false;
    // After an outage, a call that is nearly out of time must not pass its deadline on to a new one.
    return this.#deadline(next) - this.#deadline(first) <= this.#queue.stores.timeoutMs / 2;
  }

  /** Makes a round's segments, and starts their uploads. */
  async #begin({ byPriority, isFull }: Taken): Promise<void> {
    const { stores, clock, settings } = this.#queue;
    for (const messages of byPriority) await this.#attempt(messages, (deadline) => stores.zookeeper.clock(deadline));
    const messages = flatten(byPriority).filter(({ failure }) => !failure);
    if (messages.length === 0 || this.#isBehindFailure()) return;

    // A recovery orders the rounds by their stamps, so those that overlap must not share one.
    const after = this.#rounds.at(-1)?.stamp;
    this.#lastStamp = notBefore(this.#lastStamp + Number(after !== undefined), clock.latest());
    const commits = flatten(byPriority.map((messages) => this.#segmentsOf(messages, after)));
    const bytes = sum(messages, ({ content }) => content.body.length);
    this.#rounds.push({
      stamp: this.#lastStamp,
      commits,
      begunAt: performance.now(),
      endsAt: this.#deadline(messages[0] as Ready),
      load: bytes + sum(this.#rounds, ({ bytes }) => bytes),
      bytes,
      isFull,
      isOneUpload: commits.length === 1 && bytes >= settings.inlineBytes,
    });
    if (this.#rounds.length === 1) void this.#commitRounds();
    else this.#uploadEarly(commits);
  }

  /** An upload that is not quick is left for its turn, or on a slow link it would make the rounds before it late. */
  #uploadEarly(commits: Round['commits']): void {
    const quickBy = performance.now() + SLOW_SHARE * this.#queue.stores.timeoutMs;
    for (const commit of commits)
      commit.uploadEarly({ endsAt: Math.min(quickBy, this.#deadline(commit.messages[0] as Ready)) });
  }

  async #commitRounds(): Promise<void> {
    for (let round = this.#rounds[0]; round; round = this.#rounds[0]) {
      const uploads = round.commits.map((commit) =>
        this.#attempt(commit.messages, (deadline) => commit.upload(deadline)),
      );
      const uploadedAt = Promise.all(uploads).then(() => performance.now());
      // A failed upload may fail messages in another segment of its round. A lone one looks up its keys meanwhile.
      if (round.commits.length > 1) await uploadedAt;
      for (const commit of round.commits) await this.#commit(commit);
      const readyAt = await uploadedAt;
      const now = performance.now();
      this.#pacing.ended(round, now, now - readyAt, this.#queue.stores.timeoutMs);
      // A recovery leaves out what follows a missing upload, so none of that may be accepted.
      const leavesGap = this.#rounds.length > 1 && !(await this.#makeFindable(round));
      this.#rounds.shift();
      if (leavesGap) this.#failRoundsBehind(round);
      this.#answerFailed();
      for (const { waiting } of this.#byPriority) {
        const unanswered = waiting.findIndex(({ state }) => state !== 'answered');
        waiting.splice(0, unanswered === -1 ? waiting.length : unanswered);
      }
      this.#changed.notify();
    }
  }

  async #commit(commit: SegmentCommit<Ready>): Promise<void> {
    if (this.#queue.superseded) await this.#withdraw();
    this.#answerFailed();
    await this.#attempt(commit.messages, async (deadline) => {
      const outcomes = (await commit.run([], deadline)) as BatchOutcome[];
      this.#progressAt = performance.now();
      commit.messages.forEach((message, index) => {
        const outcome = outcomes[index] as BatchOutcome;
        if ('error' in outcome) this.#fail(message, outcome.error, false);
        else this.#answer(message, outcome);
      });
    });
    commit.abandonUnused();
    if (this.#queue.superseded) await this.#withdraw();
    // The rounds behind have gone to the bucket that was sealed, and would each find that out only in its turn.
    else if (commit.hasMoved) this.#uploadEarly(this.#rounds.slice(1).flatMap(({ commits }) => commits));
  }

  async #makeFindable({ commits: [commit] }: Round): Promise<boolean> {
    const { endsAt } = this.#rounds[1] as Round;
    const deadline = { endsAt: Math.max(endsAt, this.#progressAt + this.#queue.stores.timeoutMs) };
    if (!this.#queue.superseded && (await commit?.makeFindable(deadline))) return true;
    if (this.#queue.superseded) await this.#withdraw();
    return false;
  }

  #failRoundsBehind({ commits }: Round): void {
    const stranded = this.#rounds.splice(0).flatMap(({ commits }) => commits);
    const cause = commits.flatMap(({ messages }) => messages).find(({ storeFailed }) => storeFailed)?.failure;
    const failure = cause ? behind(cause) : notStored('those before it could not be.');
    for (const commit of stranded) {
      for (const message of commit.messages) this.#fail(message, failure, true);
      // After the next checkpoint, a recovery can no longer tell that the upload before them is missing.
      void commit.discard();
    }
  }

  /** The calls on a superseded queue are made again on its successor, which must not also get their uploads. */
  async #withdraw(): Promise<void> {
    const unstored = this.#rounds
      .flatMap(({ commits }) => commits)
      .filter(({ messages }) => messages.some(({ state, failure }) => failure || state !== 'answered'));
    for (const message of unstored.flatMap(({ messages }) => messages)) this.#fail(message, this.#queue.gone(), true);
    const withdrawn = await Promise.all(unstored.map((commit) => commit.withdraw()));
    this.#queue.hasStrayUploads ||= withdrawn.includes(false);
  }

  /** Gives the messages of one priority their times, and makes a segment of the delayed ones and one of the others. */
  #segmentsOf(taken: Ready[], after: number | undefined): SegmentCommit<Ready>[] {
    const messages = taken.filter(({ failure }) => !failure);
    const list = this.#byPriority.find(({ priority }) => priority === messages[0]?.draft.priority);
    if (!list) return [];
    const [now, latest] = [performance.now(), this.#queue.clock.latest()];
    const immediate: Ready[] = [];
    const delayed: Ready[] = [];
    for (const message of messages) {
      list.lastSentAt = notBefore(list.lastSentAt, Math.ceil(latest - (now - message.draft.calledAt)));
      message.sentAt = list.lastSentAt;
      message.state = 'taken';
      (dueOf(message.draft, message.sentAt, this.#queue.clock) === undefined ? immediate : delayed).push(message);
    }
    return [immediate, delayed]
      .filter((segment) => segment.length > 0)
      .map(
        (segment) =>
          new SegmentCommit(this.#partition.log(list.priority), this.#stores, segment, this.#lastStamp, after),
      );
  }

  /** Does a step for those of some messages that have not failed, and fails them if it throws. */
  async #attempt(messages: Waiting[], step: (deadline: Deadline) => Promise<unknown>): Promise<void> {
    const first = messages.find(({ failure }) => !failure);
    try {
      if (first) await step({ endsAt: this.#deadline(first) });
    } catch (error) {
      const failure = asFailure(error);
      for (const message of messages) this.#fail(message, failure, isStoreFailure(failure, message.draft));
    }
  }

  /** Says whether a message has failed, and fails it first if its call was aborted or its queue deleted. */
  #hasFailed(message: Waiting): boolean {
    if (message.failure) return true;
    const { signal } = message.draft;
    if (signal?.aborted) {
      this.#fail(message, asFailure(signal.reason), false);
      // The time that its upload took does not count against the messages behind it.
      if (message.state === 'uploading') this.#progressAt = performance.now();
    } else if (this.#queue.deleted) this.#fail(message, this.#queue.gone(), true);
    return message.failure !== undefined;
  }

  #fail(message: Waiting, failure: BucketlineError, storeFailed: boolean): void {
    if (message.failure) return;
    Object.assign(message, { failure, storeFailed });
    this.#anyFailed = true;
  }

  /** An upload has no deadline, so this fails the calls behind it that are aborted, or held up by a silent stream. */
  #failStranded(): void {
    this.#checkedAt = performance.now();
    const limit = this.#checkedAt - this.#queue.stores.timeoutMs;
    let stalled: Waiting | undefined;
    let failure: BucketlineError | undefined;
    for (const { waiting } of this.#byPriority) {
      for (const message of waiting) {
        if (message.state === 'taken' || this.#hasFailed(message)) continue;
        if (!stalled || message.sequence < stalled.sequence) {
          if (message === waiting[0] && (message.starvedSince ?? Infinity) < limit) stalled = message;
          continue;
        }
        if (message.since >= limit || (message.chain && message.chain === stalled.chain)) continue;
        failure ??= notStored('an earlier message on this connection is a stream that has stopped giving data.');
        this.#fail(message, failure, true);
      }
    }
  }

  /**
   * Answers the messages that have failed, and at the same moment fails those that must not be stored without them. So a
   * caller who hears of a failure finds nothing of that group still waiting behind it. It finds nothing before it either:
   * a failure is kept back while earlier messages of its group are in a round.
   */
  #answerFailed(): void {
    if (!this.#anyFailed) return;
    this.#anyFailed = false;
    // This holds the first failed message of each chain and group, and the error that those behind it share.
    const causes = new Map<unknown, { sequence: number; failure: BucketlineError; error?: BucketlineError }>();
    for (const { failure, storeFailed, sequence, chain, group } of this.#byPriority.flatMap(({ waiting }) => waiting)) {
      if (!failure) continue;
      for (const key of storeFailed ? [chain, group] : [chain]) {
        if (key !== undefined && sequence < (causes.get(key)?.sequence ?? Infinity))
          causes.set(key, { sequence, failure });
      }
    }
    for (const list of this.#byPriority) {
      const inRounds = new Set<string | undefined>();
      list.waiting = list.waiting.filter((message) => {
        if (message.state === 'answered') return false;
        for (const cause of [causes.get(message.group), causes.get(message.chain)]) {
          if (cause && cause.sequence < message.sequence) message.failure ??= cause.error ??= behind(cause.failure);
        }
        if (!message.failure) {
          if (message.state === 'taken' && message.group !== undefined) inRounds.add(message.group);
          return true;
        }
        if (inRounds.has(message.group)) {
          this.#anyFailed = true;
          return true;
        }
        this.#answer(message, { error: message.failure });
        message.stop?.();
        this.#bodies.abandon(message.draft, message.content);
        return false;
      });
    }
  }

  #answer(message: Waiting, outcome: BatchOutcome): void {
    message.state = 'answered';
    this.#large.delete(message);
    message.settle(outcome, message.storeFailed === true);
  }
}

/** The upper bound on ZooKeeper's time can drop a little as it narrows, and the times of messages must not follow it. */
function notBefore(last: number, time: number): number {
  return time > last || last - time >= CLOCK_STEP_MS ? time : last;
}

/** Tells the failure of a store from a fault in the caller's own body, stream, signal or upload. */
function isStoreFailure(error: unknown, { source }: Draft): boolean {
  if (!(error instanceof BucketlineError) || hasCode(error, 'INVALID_INPUT', 'TOO_LARGE')) return false;
  return !('upload' in source && hasCode(error, 'NOT_FOUND'));
}

/** Only a caller's own stream or signal gives errors of other kinds, and then nothing was stored. */
function asFailure(cause: unknown): BucketlineError {
  return cause instanceof BucketlineError ? cause : notStored(messageOf(cause), cause);
}

function notStored(reason: string, cause?: unknown): BucketlineError {
  return new BucketlineError('UNAVAILABLE', `The message was not stored: ${reason}`, { cause });
}
