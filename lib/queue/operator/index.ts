import * as z from 'zod';
import { parseInput } from '../../input.ts';
import { type Listing, listing } from '../../listing.ts';
import { infoOf } from '../catalog.ts';
import { timeline } from '../diagnosis/timeline.ts';
import type { Diagnosis, Timeline } from '../diagnosis/types.ts';
import { type WhyOptions, why, whyOptionsSchema } from '../diagnosis/why.ts';
import { type QueueEvent, readHistory, recordEvent } from '../history.ts';
import * as schemas from '../options.ts';
import type { QueueName } from '../queue-name.ts';
import { differences, type Settings, type SettingsInput, withChanges } from '../settings.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type * as types from '../types.ts';
import { listWorkers, type WorkerInfo } from '../worker/presence.ts';
import { deadLetters, discard, redrive } from './dead.ts';
import { blocked, release, retry, skip } from './failed.ts';
import { peek } from './peek.ts';
import { purge } from './purge.ts';
import { replay } from './replay.ts';
import { nextDueMs, stats } from './stats.ts';

const idSchema = z.string().min(1).max(100);

/** The half of a `Queue` that looks at it and mends it. Each call sees every write that came before it. */
export abstract class OperatorCalls {
  readonly #name: QueueName;

  /** @internal */
  constructor(name: QueueName) {
    this.#name = name;
  }

  async info(): Promise<types.QueueInfo> {
    return infoOf((await this.#name.current()).record);
  }

  async stats(): Promise<types.Stats> {
    const queue = await this.#name.current();
    return stats(queue, queue.wait());
  }

  /** Whether the queue is moving, what holds it up, and the command that mends each cause. */
  async why(options: WhyOptions = {}): Promise<Diagnosis> {
    const { hungAfterMs } = parseInput(whyOptionsSchema, options, 'why option');
    return why(await this.#name.current(), hungAfterMs);
  }

  /** The last 50 takeovers, timeouts and operators' actions, newest first. */
  async history(): Promise<QueueEvent[]> {
    const queue = await this.#name.current();
    return readHistory(queue, queue.wait());
  }

  /** The dated buckets, gathered into at most 48 periods, and how far the drain has come. */
  async timeline(): Promise<Timeline> {
    const queue = await this.#name.current();
    return timeline(queue, queue.wait());
  }

  /** How long until a worker would have work: 0 if it has now, `undefined` if that takes an enqueue or an operator. */
  async nextDueMs(): Promise<number | undefined> {
    const queue = await this.#name.current();
    return nextDueMs(queue, queue.wait());
  }

  async workers(): Promise<WorkerInfo[]> {
    const queue = await this.#name.current();
    return listWorkers(queue, queue.wait());
  }

  /** The next unfinished messages, 10 unless `limit` says otherwise. */
  peek(options: schemas.PeekOptions = {}): Listing<types.PeekedMessage> {
    return this.#list((queue) => peek(queue, parseInput(schemas.peekOptionsSchema, options, 'peek option')));
  }

  /** Changes the settings that are given. Running workers take them up at once. */
  async update(changes: SettingsInput): Promise<Settings> {
    const queue = await this.#name.current();
    const before = queue.settings;
    await queue.update((record) => ({ ...record, settings: withChanges(record.settings, changes) }), queue.wait());
    await recordEvent(queue, 'update', differences(before, queue.settings).join(', '));
    return infoOf(queue.record).settings;
  }

  /** Once it resolves, no more messages are handed out. Enqueues go on. */
  pause(): Promise<void> {
    return this.#setPaused(true);
  }

  resume(): Promise<void> {
    return this.#setPaused(false);
  }

  /** Removes what is waiting, blocked or delayed, and gives how many. Running messages and dead letters stay. */
  async purge(): Promise<number> {
    return purge(await this.#name.current());
  }

  /** Takes a message from a hung consumer, at no cost in attempts. */
  async release(id: string): Promise<void> {
    return release(await this.#name.current(), parseId(id));
  }

  /** The exhausted message at the head of each blocked group. */
  blocked(options: schemas.ListOptions = {}): Listing<types.BlockedMessage> {
    return this.#list((queue) => blocked(queue, afterOf(options)));
  }

  /** Has a blocked or failing message, or all of them, tried again now. Gives how many. */
  async retry(id?: string): Promise<number> {
    return retry(await this.#name.current(), id === undefined ? id : parseId(id));
  }

  /** Moves a blocked or failing message to the dead letters, so that its group goes on. */
  async skip(id: string): Promise<void> {
    return skip(await this.#name.current(), parseId(id));
  }

  deadLetters(options: schemas.ListOptions = {}): Listing<types.DeadLetter> {
    return this.#list((queue) => deadLetters(queue, afterOf(options)));
  }

  /** Puts a dead letter, or all of them, at the end of the queue. Gives how many. */
  async redrive(id?: string): Promise<number> {
    return redrive(await this.#name.current(), id === undefined ? id : parseId(id));
  }

  async discard(id: string): Promise<void> {
    return discard(await this.#name.current(), parseId(id));
  }

  /** Enqueues retained, finished messages again, in their order and under new ids. Gives how many. */
  async replay(options: schemas.ReplayOptions = {}): Promise<number> {
    const parsed = parseInput(schemas.replayOptionsSchema, options, 'replay option');
    return replay(await this.#name.current(), parsed);
  }

  async #setPaused(paused: boolean): Promise<void> {
    const queue = await this.#name.current();
    if (queue.record.paused === paused) return;
    await queue.update((record) => ({ ...record, paused }), queue.wait());
    await recordEvent(queue, paused ? 'pause' : 'resume');
  }

  #list<T>(items: (queue: StoredQueue) => AsyncIterable<T>): Listing<T> {
    const name = this.#name;
    return listing(async function* () {
      yield* items(await name.current());
    });
  }
}

function parseId(id: unknown): string {
  return parseInput(idSchema, id, 'message id');
}

function afterOf(options: schemas.ListOptions): string | undefined {
  return parseInput(schemas.listOptionsSchema, options, 'listing option').after;
}
