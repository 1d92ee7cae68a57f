import { parseInput } from '../input.ts';
import { OperatorCalls } from './operator/index.ts';
import * as schemas from './options.ts';
import { createUpload } from './producer/content.ts';
import { draftOf, uploadDraft } from './producer/draft.ts';
import { enqueue, enqueueBatch } from './producer/producer.ts';
import { lease } from './pull/lease.ts';
import { ackLease, extendLease, failLease } from './pull/settle.ts';
import type { QueueName } from './queue-name.ts';
import type * as types from './types.ts';
import { drain } from './worker/drain.ts';
import { batchJob, singleJob } from './worker/job.ts';
import type { Roster } from './worker/roster.ts';
import { Worker } from './worker/worker.ts';

/** A queue, by name. Making one costs nothing, and it looks for the queue on first use. */
export class Queue extends OperatorCalls {
  readonly name: string;
  /** It came from the `createQueue` call that made the queue. */
  readonly created: boolean;
  readonly #name: QueueName;
  readonly #roster: Roster;

  /** @internal */
  constructor(name: QueueName, roster: Roster, created = false) {
    super(name);
    this.name = name.name;
    this.created = created;
    this.#name = name;
    this.#roster = roster;
  }

  /** Resolves once both stores have the message. Calls keep their order even when they are not awaited. */
  async enqueue(body: types.Body, options: schemas.EnqueueOptions = {}): Promise<types.Enqueued> {
    return enqueue(this.#name, draftOf(body, options));
  }

  /** Any number of messages, in order. If only some are stored, it throws a `BatchError` that says which. */
  async enqueueBatch(messages: types.BatchMessage[]): Promise<types.Enqueued[]> {
    return enqueueBatch(this.#name, messages);
  }

  /** A presigned PUT, for a body that should not pass through this process. `enqueueUpload` makes it a message. */
  async createUpload(options: schemas.UploadOptions): Promise<types.Upload> {
    const { size } = parseInput(schemas.uploadOptionsSchema, options, 'upload option');
    return this.#name.use((queue) => createUpload(queue, size));
  }

  async enqueueUpload(upload: string, options: schemas.EnqueueOptions = {}): Promise<types.Enqueued> {
    return enqueue(this.#name, uploadDraft(upload, options));
  }

  /** Return to finish a message, and throw to have it retried. */
  consume(handler: types.Handler, options: schemas.ConsumeOptions = {}): Worker {
    const { concurrency } = parseInput(schemas.consumeOptionsSchema, options, 'consume option');
    return new Worker(this.#name, this.#roster, singleJob(handler), concurrency);
  }

  /** Return nothing to finish the batch, or `{ failed }`. What follows a failed message in its group comes again. */
  consumeBatch(handler: types.BatchHandler, options: schemas.ConsumeBatchOptions = {}): Worker {
    const { concurrency, maxMessages } = parseInput(schemas.consumeBatchOptionsSchema, options, 'consume option');
    return new Worker(this.#name, this.#roster, batchJob(handler, maxMessages), concurrency);
  }

  /** Works until nothing can be claimed for `idleMs`, the deadline is near, or the signal is aborted. */
  async drain(handler: types.Handler, options: schemas.DrainOptions = {}): Promise<types.DrainResult> {
    const parsed = parseInput(schemas.drainOptionsSchema, options, 'drain option');
    return drain(this.#name, this.#roster, singleJob(handler), parsed);
  }

  async drainBatch(handler: types.BatchHandler, options: schemas.DrainBatchOptions = {}): Promise<types.DrainResult> {
    const parsed = parseInput(schemas.drainBatchOptionsSchema, options, 'drain option');
    return drain(this.#name, this.#roster, batchJob(handler, parsed.maxMessages), parsed);
  }

  /** Leases messages, at most one of each group, to a consumer that will `ack` or `fail` them from any process. */
  async lease(options: schemas.LeaseOptions = {}): Promise<types.LeasedMessage[]> {
    const parsed = parseInput(schemas.leaseOptionsSchema, options, 'lease option');
    return lease(await this.#name.current(), parsed);
  }

  async ack(lease: string, options: schemas.AckOptions = {}): Promise<void> {
    const { result } = parseInput(schemas.ackOptionsSchema, options, 'ack option');
    return this.#name.use((queue) => ackLease(queue, lease, result));
  }

  async fail(lease: string, options: schemas.FailOptions = {}): Promise<void> {
    const parsed = parseInput(schemas.failOptionsSchema, options, 'fail option');
    return failLease(await this.#name.current(), lease, parsed);
  }

  /** Makes a lease last `leaseMs` from now, and gives its new end. */
  async extend(lease: string, options: schemas.ExtendOptions = {}): Promise<Date> {
    const { leaseMs } = parseInput(schemas.extendOptionsSchema, options, 'extend option');
    return this.#name.use((queue) => extendLease(queue, lease, leaseMs));
  }
}
