import { randomInt } from 'node:crypto';
import type { Deadline } from '../core/deadline.ts';
import { BatchError, inBatch } from '../core/enqueue-errors.ts';
import { BucketlineError, hasCode } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { LIMITS } from '../core/limits.ts';
import type { BatchOutcome, Enqueued, Upload } from '../core/types.ts';
import { partitionOf } from '../storage/layout.ts';
import type { Log } from '../storage/log.ts';
import type { Objects } from '../storage/objects.ts';
import type { PartitionLogs } from '../storage/partition-logs.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { Timers } from '../storage/timers.ts';
import type { Refused } from '../zookeeper/commit-markers.ts';
import type { Op } from '../zookeeper/index.ts';
import type { Chain } from './batcher.ts';
import { Batcher } from './batcher.ts';
import { contentOf, createUpload } from './body.ts';
import { SegmentCommitter } from './commit.ts';
import type { Draft } from './draft.ts';

/** Enqueues to one queue: it picks each message's log, and hands the message to that log's batcher. */
export class Producer {
  readonly #queue: QueueMetadata;
  readonly #partitions: PartitionLogs[];
  readonly #objects: Objects;
  readonly #committer: SegmentCommitter;
  readonly #batchers = new Map<Log | Timers, Batcher>();
  #nextPartition = randomInt(LIMITS.partitions);

  constructor(queue: QueueMetadata, partitions: PartitionLogs[], objects: Objects) {
    this.#queue = queue;
    this.#partitions = partitions;
    this.#objects = objects;
    this.#committer = new SegmentCommitter(queue, objects);
  }

  async enqueue(draft: Draft): Promise<Enqueued> {
    const refusal = this.#refusalOf(draft);
    if (refusal) return this.#refuse(refusal);
    const outcome = await this.#send(draft, undefined);
    if ('error' in outcome) throw outcome.error;
    return outcome;
  }

  async enqueueBatch(drafts: Draft[]): Promise<Enqueued[]> {
    for (const [index, draft] of drafts.entries()) {
      const refusal = this.#refusalOf(draft);
      if (refusal) return this.#refuse(inBatch(refusal, index));
    }
    const { ordering } = this.#queue.settings;
    const chains = new Map<string | number, Chain>();
    const outcomes = await Promise.all(
      drafts.map((draft, index) => {
        const group = ordering === 'none' ? index : ordering === 'group' ? (draft.group ?? '') : '';
        const chain = chains.get(group) ?? {};
        chains.set(group, chain);
        return this.#send(draft, chain);
      }),
    );
    const errors = outcomes.filter((outcome) => 'error' in outcome).map(({ error }) => error);
    const cause = errors.find(({ code }) => code === 'OUTCOME_UNKNOWN') ?? errors[0];
    if (cause) throw new BatchError(outcomes, cause);
    return outcomes as Enqueued[];
  }

  /** Enqueues a message in one transaction with other ops, so that either all happen or none does. */
  async enqueueWith(draft: Draft, ops: Op[], deadline: Deadline): Promise<Enqueued | Refused> {
    const refusal = this.#refusalOf(draft);
    if (refusal) return this.#refuse(refusal);
    const messages = [{ draft, content: await contentOf(this.#queue, this.#objects, draft) }];
    const result = await this.#committer.commit(this.#logFor(draft), this.#isDelayed(draft), messages, ops, deadline);
    const outcome = Array.isArray(result) ? (result[0] as BatchOutcome) : result;
    if ('error' in outcome) throw outcome.error;
    return outcome;
  }

  createUpload(size: number): Promise<Upload> {
    return createUpload(this.#queue, this.#objects, size);
  }

  #send(draft: Draft, chain: Chain | undefined): Promise<BatchOutcome> {
    const batcher = this.#batcherFor(this.#logFor(draft), this.#isDelayed(draft));
    return new Promise((settle) => batcher.add({ draft, chain, settle }));
  }

  #batcherFor(log: Log, delayed: boolean): Batcher {
    const destination = delayed ? log.timers : log;
    const batcher =
      this.#batchers.get(destination) ??
      new Batcher(this.#queue, this.#objects, (messages, deadline) => {
        return this.#committer.commit(log, delayed, messages, [], deadline) as Promise<BatchOutcome[]>;
      });
    this.#batchers.set(destination, batcher);
    return batcher;
  }

  #logFor({ group, priority }: Draft): Log {
    const { length } = this.#partitions;
    const byGroup = this.#queue.settings.ordering === 'group' && group !== undefined;
    const index = byGroup ? partitionOf(group, length) : this.#nextPartition++ % length;
    return (this.#partitions[index] as PartitionLogs).log(priority);
  }

  #isDelayed({ delayMs = 0, deliverAt }: Draft): boolean {
    return deliverAt ? this.#queue.clock.timeOf(deliverAt) > this.#queue.clock.earliest() : delayMs > 0;
  }

  /** Finds the mistakes that depend on the queue's settings or its clock, which `draftOf` cannot know. */
  #refusalOf({ group, deliverAt }: Draft): BucketlineError | undefined {
    const { settings, name, clock } = this.#queue;
    if (settings.ordering === 'group' && group === undefined) {
      const message = `Queue ${quote(name)} is ordered by group, so a message needs a "group".`;
      return new BucketlineError('INVALID_INPUT', message);
    }
    if (deliverAt && deliverAt.getTime() > clock.latest() + LIMITS.delayMs) {
      return new BucketlineError('INVALID_INPUT', '"deliverAt" may be at most 366 days ahead.');
    }
    return undefined;
  }

  /** The name may belong to a queue of another kind by now. The reload then throws, and the call runs again there. */
  async #refuse(refusal: BucketlineError): Promise<never> {
    await this.#queue.reload(this.#queue.deadline()).catch((error: unknown) => {
      if (hasCode(error, 'NOT_FOUND')) throw error;
    });
    throw refusal;
  }
}
