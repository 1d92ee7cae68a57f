import { discardAll, listDeadLetters, redriveAll } from '../admin/dead-letters.ts';
import type { Diagnosis, Timeline } from '../admin/diagnosis.ts';
import { blocked, release, retry, type Selector, skip, skipAll } from '../admin/failures.ts';
import { find } from '../admin/find.ts';
import { pause, resume, updateSettings } from '../admin/flow-control.ts';
import { getMessage, statusesOf } from '../admin/lookup.ts';
import { peek } from '../admin/peek.ts';
import { purge, purgeGroup } from '../admin/purge.ts';
import { infoOf } from '../admin/queues.ts';
import { replay } from '../admin/replay.ts';
import { idOf } from '../admin/resolve-uuid.ts';
import { nextDueMs, stats, survey } from '../admin/stats.ts';
import { timeline } from '../admin/timeline.ts';
import { why } from '../admin/why/index.ts';
import { batchHandler, singleHandler } from '../consumer/handler.ts';
import { listWorkers } from '../consumer/presence.ts';
import { PulledLease } from '../consumer/pulled-lease.ts';
import type { Worker } from '../consumer/worker.ts';
import { BucketlineError } from '../core/errors.ts';
import { parseInput } from '../core/input.ts';
import { LIMITS } from '../core/limits.ts';
import { type Listing, listing } from '../core/listing.ts';
import * as schemas from '../core/options.ts';
import { type WhyOptions, whyOptionsSchema } from '../core/options.ts';
import type { Schedule, Scheduled, ScheduleOptions } from '../core/schedule-types.ts';
import type { Settings, SettingsInput } from '../core/settings.ts';
import type * as types from '../core/types.ts';
import type { QueueEvent, WorkerInfo } from '../core/types.ts';
import { draftOf, draftsOf, uploadDraft } from '../producer/draft.ts';
import { definitionOf, parseScheduleName } from '../producer/schedules/definition.ts';
import { listSchedules, untilNextOccurrence } from '../producer/schedules/timetable.ts';
import { readHistory } from '../storage/history.ts';
import type { QueueParts, QueueRegistry } from './queue-registry.ts';
import type { WorkerRegistry } from './worker-registry.ts';

type GroupOrAll = { group: string } | { all: true };

/**
 * A queue, by name. Making one costs nothing, and it looks for the queue on first use. The calls that look at it or mend
 * it see every write that came before them.
 */
export class Queue {
  readonly name: string;
  /** It came from the `createQueue` call that made the queue. */
  readonly created: boolean;
  readonly #queues: QueueRegistry;
  readonly #workers: WorkerRegistry;

  /** @internal */
  constructor(name: string, queues: QueueRegistry, workers: WorkerRegistry, created = false) {
    this.name = name;
    this.created = created;
    this.#queues = queues;
    this.#workers = workers;
  }

  /** Resolves once both stores have the message. Calls keep their order even when they are not awaited. */
  enqueue(body: types.Body, options: schemas.EnqueueOptions = {}): Promise<types.Enqueued> {
    return this.#queues.enqueue(this.name, () => draftOf(body, options));
  }

  /** Any number of messages, in order. If only some are stored, it throws a `BatchError` that says which. */
  enqueueBatch(messages: types.BatchMessage[]): Promise<types.Enqueued[]> {
    return this.#queues.enqueueBatch(this.name, () => draftsOf(messages));
  }

  /** A presigned PUT, for a body that should not pass through this process. `enqueueUpload` makes it a message. */
  async createUpload(options: schemas.UploadOptions): Promise<types.Upload> {
    const { size } = parseInput(schemas.uploadOptionsSchema, options, 'upload option');
    return this.#use(({ producer }) => producer.createUpload(size));
  }

  enqueueUpload(upload: string, options: schemas.EnqueueOptions = {}): Promise<types.Enqueued> {
    return this.#queues.enqueue(this.name, () => uploadDraft(upload, options));
  }

  /** Creates or replaces a schedule, which enqueues one message at each of its times. Repeating it changes nothing. */
  async schedule(name: string, options: ScheduleOptions): Promise<Scheduled> {
    const definition = definitionOf(name, options);
    return (await this.#current()).scheduler.put(definition);
  }

  /** Lists the schedules by name. `after` is the name to go on from. */
  schedules(options: schemas.ListOptions = {}): Listing<Schedule> {
    return this.#list(({ queue }) => listSchedules(queue, afterOf(options)));
  }

  /** The messages that the schedule has enqueued stay. */
  async unschedule(name: string): Promise<void> {
    return (await this.#current()).scheduler.delete(parseScheduleName(name));
  }

  /** Return to finish a message, and throw to have it retried. */
  consume(handler: types.Handler, options: schemas.ConsumeOptions = {}): Worker {
    const { concurrency } = parseInput(schemas.consumeOptionsSchema, options, 'consume option');
    return this.#workers.consume(this.name, singleHandler(handler), concurrency);
  }

  /** Return nothing to finish the batch, or `{ failed }`. What follows a failed message in its group comes again. */
  consumeBatch(handler: types.BatchHandler, options: schemas.ConsumeBatchOptions = {}): Worker {
    const { concurrency, maxMessages } = parseInput(schemas.consumeBatchOptionsSchema, options, 'consume option');
    return this.#workers.consume(this.name, batchHandler(handler, maxMessages), concurrency);
  }

  /** Works until nothing can be claimed for `idleMs`, the deadline is near, or the signal is aborted. */
  async drain(handler: types.Handler, options: schemas.DrainOptions = {}): Promise<types.DrainResult> {
    const parsed = parseInput(schemas.drainOptionsSchema, options, 'drain option');
    return this.#workers.drain(this.name, singleHandler(handler), parsed);
  }

  async drainBatch(handler: types.BatchHandler, options: schemas.DrainBatchOptions = {}): Promise<types.DrainResult> {
    const parsed = parseInput(schemas.drainBatchOptionsSchema, options, 'drain option');
    return this.#workers.drain(this.name, batchHandler(handler, parsed.maxMessages), parsed);
  }

  /** Leases messages, at most one of each group, to a consumer that will `ack` or `fail` them from any process. */
  async lease(options: schemas.LeaseOptions = {}): Promise<types.LeasedMessage[]> {
    const parsed = parseInput(schemas.leaseOptionsSchema, options, 'lease option');
    return this.#workers.lease(await this.#current(), parsed);
  }

  async ack(lease: string, options: schemas.AckOptions = {}): Promise<void> {
    const { result } = parseInput(schemas.ackOptionsSchema, options, 'ack option');
    return this.#use((parts) => new PulledLease(parts, lease).ack(result));
  }

  async fail(lease: string, options: schemas.FailOptions = {}): Promise<void> {
    const parsed = parseInput(schemas.failOptionsSchema, options, 'fail option');
    return new PulledLease(await this.#current(), lease).fail(parsed);
  }

  /** Makes a lease last `leaseMs` from now, and gives its new end. */
  async extend(lease: string, options: schemas.ExtendOptions = {}): Promise<Date> {
    const { leaseMs } = parseInput(schemas.extendOptionsSchema, options, 'extend option');
    return this.#use((parts) => new PulledLease(parts, lease).extend(leaseMs));
  }

  async info(): Promise<types.QueueInfo> {
    return infoOf((await this.#current()).queue.record);
  }

  async stats(): Promise<types.Stats> {
    const { queue, partitions, deadLetters } = await this.#current();
    const deadline = queue.deadline();
    return stats(queue, survey(partitions, deadline), deadLetters, deadline);
  }

  /** Whether the queue is moving, what holds it up, and the command that mends each cause. */
  async why(options: WhyOptions = {}): Promise<Diagnosis> {
    const { hungAfterMs } = parseInput(whyOptionsSchema, options, 'why option');
    return why(await this.#current(), hungAfterMs);
  }

  /** The last 50 takeovers, timeouts and operators' actions, newest first. */
  async history(): Promise<QueueEvent[]> {
    const { queue } = await this.#current();
    return readHistory(queue, queue.deadline());
  }

  /** The dated buckets, gathered into at most 48 periods, and how far the drain has come. */
  async timeline(): Promise<Timeline> {
    const { queue, partitions } = await this.#current();
    return timeline(partitions, queue.deadline());
  }

  /** How long until a worker would have work: 0 if it has now, `undefined` if that takes an enqueue or an operator. */
  async nextDueMs({ schedules = true }: { schedules?: boolean } = {}): Promise<number | undefined> {
    const { queue, partitions } = await this.#current();
    const deadline = queue.deadline();
    if (!schedules || !queue.record.scheduled || queue.record.paused) return nextDueMs(queue, partitions, deadline);
    // The timetable is read first, so that an occurrence which fires meanwhile is not missed.
    const occurrenceMs = await untilNextOccurrence(queue, deadline);
    return Math.min(occurrenceMs, (await nextDueMs(queue, partitions, deadline)) ?? Infinity);
  }

  async workers(): Promise<WorkerInfo[]> {
    const { queue } = await this.#current();
    return listWorkers(queue, queue.deadline());
  }

  /** The next unfinished messages, 10 unless `limit` says otherwise. */
  peek(options: schemas.PeekOptions = {}): Listing<types.PeekedMessage> {
    return this.#list(({ queue, partitions }) =>
      peek(queue, partitions, parseInput(schemas.peekOptionsSchema, options, 'peek option')),
    );
  }

  /** Where a message stands, for as long as it is retained. */
  async get(which: string | { idempotencyKey: string }): Promise<types.MessageStatus | undefined> {
    const parts = await this.#current();
    const found = await getMessage(parts, isObject(which) ? which : await idOf(parts, which));
    return found && (await statusesOf(parts.queue, [found]))[0];
  }

  /** The retained messages that match, oldest first, finished and delayed ones included. */
  find(options: schemas.FindOptions = {}): Listing<types.FoundMessage> {
    return this.#list((parts) => find(parts, parseInput(schemas.findOptionsSchema, options, 'find option')));
  }

  /** Once it resolves, the message is never handed out. It is a `CONFLICT` if the message is running, finished or dead. */
  async cancel(id: string): Promise<void> {
    return this.#use(async (parts) => parts.amendments.cancel(await idOf(parts, id)));
  }

  /** Gives a delayed message another time. It keeps its id. */
  async reschedule(id: string, options: schemas.RescheduleOptions): Promise<void> {
    const { delayMs = 0, deliverAt } = parseInput(schemas.rescheduleOptionsSchema, options, 'reschedule option');
    return this.#use(async (parts) => {
      const { queue, amendments } = parts;
      const now = (await queue.stores.zookeeper.clock(queue.deadline())).latest();
      const due = deliverAt ? queue.clock.timeOf(deliverAt) : now + Math.ceil(delayMs);
      if (due > now + LIMITS.delayMs)
        throw new BucketlineError('INVALID_INPUT', '"deliverAt" may be at most 366 days ahead.');
      return amendments.reschedule(await idOf(parts, id), due);
    });
  }

  /** Changes the settings that are given. Running workers take them up at once. */
  async update(changes: SettingsInput): Promise<Settings> {
    const { queue, partitions } = await this.#current();
    await updateSettings(queue, partitions, changes);
    return infoOf(queue.record).settings;
  }

  /** Once it resolves, no more messages are handed out, or none of one group. Enqueues go on. */
  async pause(options: schemas.PauseOptions = {}): Promise<void> {
    const { group } = parseInput(schemas.pauseOptionsSchema, options, 'pause option');
    return pause((await this.#current()).queue, group);
  }

  /** Ends the pause of the queue or of one group, and any hold that a `RateLimited` has put on the same. */
  async resume(options: schemas.PauseOptions = {}): Promise<void> {
    const { group } = parseInput(schemas.pauseOptionsSchema, options, 'resume option');
    const { queue, partitions } = await this.#current();
    return resume(queue, partitions, group);
  }

  /** Removes what is waiting, blocked or delayed, in all groups or one, and gives how many. Running messages and dead letters stay. */
  async purge(which?: { group: string }): Promise<number> {
    const group = which === undefined ? which : parseInput(schemas.groupSelectionSchema, which, 'purge option').group;
    const parts = await this.#current();
    return group === undefined ? purge(parts.queue, parts.partitions, parts.objects) : purgeGroup(parts, group);
  }

  /** Takes a message from a hung consumer, at no cost in attempts. */
  async release(id: string): Promise<void> {
    const parts = await this.#current();
    return release(parts.queue, parts.partitions, await idOf(parts, id));
  }

  /** The exhausted message at the head of each blocked group. */
  blocked(options: schemas.ListOptions = {}): Listing<types.BlockedMessage> {
    return this.#list(({ queue, partitions }) => blocked(queue, partitions, afterOf(options)));
  }

  /** Has a blocked or failing message, a group's, or all of them, tried again now. Gives how many. */
  async retry(which?: string | { group: string }): Promise<number> {
    const parts = await this.#current();
    return retry(parts.queue, parts.partitions, await selectorOf(parts, which, 'retry'));
  }

  /** Moves a blocked or failing message to the dead letters, so that its group goes on. */
  skip(id: string): Promise<void>;
  /** Skips a group's blocked or failing message, or every blocked one. Gives how many. */
  skip(which: GroupOrAll): Promise<number>;
  async skip(which: string | GroupOrAll): Promise<unknown> {
    const parts = await this.#current();
    return isObject(which) ? skipAll(parts, groupOf(which, 'skip')) : skip(parts, await idOf(parts, which));
  }

  deadLetters(options: schemas.ListOptions = {}): Listing<types.DeadLetter> {
    return this.#list(({ queue, deadLetters }) => listDeadLetters(queue, deadLetters, afterOf(options)));
  }

  /** Puts a dead letter, a group's, or all of them, at the end of the queue. Gives how many. */
  async redrive(which?: string | { group: string }): Promise<number> {
    const parts = await this.#current();
    const { id, group } = await selectorOf(parts, which, 'redrive');
    return id === undefined ? redriveAll(parts, group) : parts.lettersById.take('redrive', id);
  }

  discard(id: string): Promise<void>;
  /** Deletes a group's dead letters, or all of them. Gives how many. */
  discard(which: GroupOrAll): Promise<number>;
  async discard(which: string | GroupOrAll): Promise<unknown> {
    const parts = await this.#current();
    if (isObject(which)) return discardAll(parts, groupOf(which, 'discard'));
    return void (await parts.lettersById.take('discard', await idOf(parts, which)));
  }

  /** Enqueues retained, finished messages again, in their order and under new ids. Gives how many. */
  async replay(options: schemas.ReplayOptions = {}): Promise<number> {
    const parsed = parseInput(schemas.replayOptionsSchema, options, 'replay option');
    return replay(await this.#current(), parsed);
  }

  #use<T>(work: (parts: QueueParts) => Promise<T>): Promise<T> {
    return this.#queues.use(this.name, work);
  }

  #current(): Promise<QueueParts> {
    return this.#queues.current(this.name);
  }

  #list<T>(items: (parts: QueueParts) => AsyncIterable<T>): Listing<T> {
    const current = (): Promise<QueueParts> => this.#current();
    return listing(async function* () {
      yield* items(await current());
    });
  }
}

function isObject(which: unknown): which is object {
  return typeof which === 'object' && which !== null;
}

async function selectorOf(parts: QueueParts, which: unknown, call: string): Promise<Selector> {
  if (isObject(which)) return parseInput(schemas.groupSelectionSchema, which, `${call} option`);
  return which === undefined ? {} : { id: await idOf(parts, which) };
}

function groupOf(which: object, call: string): string | undefined {
  return parseInput(schemas.groupOrAllSchema, which, `${call} option`).group;
}

function afterOf(options: schemas.ListOptions): string | undefined {
  return parseInput(schemas.listOptionsSchema, options, 'listing option').after;
}
