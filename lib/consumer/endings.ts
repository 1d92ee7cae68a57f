import type { Deadline } from '../core/deadline.ts';
import { hasCode } from '../core/errors.ts';
import { MINUTE_MS } from '../core/limits.ts';
import type { FanInRef } from '../core/message-types.ts';
import { block, removeHead, sameHead } from '../ledger/intervene.ts';
import type { Change, GroupBacklog, Ledger } from '../ledger/ledger.ts';
import { beginChange, isSolo } from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import type { DeadLetters, LetterFacts, PreparedLetter } from '../storage/dead-letters.ts';
import { unmasked } from '../storage/entry.ts';
import { newId } from '../storage/layout.ts';
import type { Objects } from '../storage/objects.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { MessageHeader, StoredMessage } from '../storage/segment.ts';
import { countThatFit, encodeSegment, objectsOf, portable } from '../storage/segment.ts';
import { publish, TimerWriter } from '../storage/segment-writer.ts';
import type { Op } from '../zookeeper/index.ts';
import { retryOnConflict } from '../zookeeper/records.ts';

const PER_COMMIT = 50;
/** A retry further off than this would keep buckets from being deleted. */
const LONG_RETRY_MS = 10 * MINUTE_MS;
/** In a ledger with more backlogs than this, any retry that is not about to come makes room. */
const CROWDED_BACKLOGS = 500;
const IMMINENT_MS = 250;

/** Tells a fan-in how a message ended. It may be told more than once, and throws only for a fault that will pass. */
export type Arrive = (
  fanIn: FanInRef,
  outcome: { failed: boolean; result?: unknown },
  deadline: Deadline,
) => Promise<void>;

/** Whether anything waits to hear of the message's end. */
export function isAwaited({ fanIn }: MessageHeader): boolean {
  return fanIn !== undefined;
}

/**
 * What happens to a message when its attempts are over, whoever saw them end: its fan-in is told, and a failed one
 * blocks its group, becomes a dead letter, or in a `none` queue waits in the timers for a distant retry.
 */
export class Endings {
  readonly #queue: QueueMetadata;
  readonly #objects: Objects;
  readonly #deadLetters: DeadLetters;
  readonly #arrive: Arrive;

  constructor(queue: QueueMetadata, objects: Objects, deadLetters: DeadLetters, arrive: Arrive) {
    this.#queue = queue;
    this.#objects = objects;
    this.#deadLetters = deadLetters;
    this.#arrive = arrive;
  }

  /** Comes before the acknowledgement, so that a crash between the two repeats an arrival and never loses one. */
  succeeded(header: MessageHeader, result: unknown, signal?: AbortSignal): Promise<void> {
    return this.#tellFanIn(header, false, result, signal);
  }

  /** Gives a message up, and prepares its dead letter. The letter's ops go in the transaction that removes it. */
  async giveUp(
    message: StoredMessage,
    offset: number,
    facts: LetterFacts,
    signal?: AbortSignal,
  ): Promise<PreparedLetter> {
    await this.#tellFanIn(message.header, true, facts.error, signal);
    return this.#deadLetters.prepare(message, offset, facts, signal);
  }

  /** Blocks the group of each exhausted head, or moves the head to the dead letters, as the queue's settings say. */
  async retire(partition: Partition, backlogs: GroupBacklog[], signal?: AbortSignal): Promise<void> {
    for (let start = 0; start < backlogs.length; start += PER_COMMIT) {
      await this.#retire(partition, backlogs.slice(start, start + PER_COMMIT), false, signal);
    }
  }

  /** Moves a failed head to the dead letters whatever the settings. Gives false if it was handed out or moved first. */
  async deadLetter(partition: Partition, backlog: GroupBacklog): Promise<boolean> {
    return (await this.#retire(partition, [backlog], true)) > 0;
  }

  /** The retries that should wait in the timers. Only a `none` queue has any, since elsewhere they keep their place. */
  deferrable({ backlogs }: Ledger, now: number): GroupBacklog[] {
    if (this.#queue.settings.ordering !== 'none' || this.#queue.suspendedUntil > now) return [];
    const after = now + (backlogs.length > CROWDED_BACKLOGS ? IMMINENT_MS : LONG_RETRY_MS);
    return backlogs.filter((backlog) => backlog.state === 'ready' && backlog.retryAt > after);
  }

  /** Gives false if the timers are full. The retries then stay in the ledger, which costs only room. */
  async defer(partition: Partition, backlogs: GroupBacklog[], signal?: AbortSignal): Promise<boolean> {
    try {
      for (const priority of new Set(backlogs.map((backlog) => backlog.priority))) {
        const left = backlogs.filter((backlog) => backlog.priority === priority).sort((a, b) => a.first - b.first);
        while (left.length > 0) {
          left.splice(0, await this.#deferSome(partition, priority, left.slice(0, 4 * PER_COMMIT), signal));
        }
      }
      return true;
    } catch (error) {
      if (!hasCode(error, 'OVERLOADED')) throw error;
      return false;
    }
  }

  async #tellFanIn({ fanIn }: MessageHeader, failed: boolean, result: unknown, signal?: AbortSignal): Promise<void> {
    if (fanIn) await this.#arrive(fanIn, { failed, result }, this.#queue.deadline(signal));
  }

  async #retire(
    partition: Partition,
    backlogs: GroupBacklog[],
    always: boolean,
    signal?: AbortSignal,
  ): Promise<number> {
    // A message whose group is lost can be the head of several backlogs, and gets one dead letter.
    const prepared = new Map<string, Promise<PreparedLetter | undefined>>();
    const letters = await Promise.all(
      backlogs.map((backlog) => {
        const place = `${backlog.priority}.${backlog.first}`;
        if (!prepared.has(place)) prepared.set(place, this.#letterFor(partition, backlog, always, signal));
        return prepared.get(place);
      }),
    );
    const edit = (change: Change, ops: Op[]): (PreparedLetter | undefined)[] => {
      const retired = backlogs.flatMap((seen, index) => {
        const [backlog, letter] = [sameHead(change, seen), letters[index]];
        if (!backlog) return [];
        if (letter) removeHead(change, backlog);
        else block(change, backlog);
        return [letter];
      });
      for (const letter of new Set(retired)) ops.push(...(letter?.ops ?? []));
      return retired;
    };
    const retired = await partition.ledger.change(this.#queue.deadline(signal), edit).catch((error: unknown) => {
      // Another consumer wrote one of the letters first. The next try will find it there.
      if (!hasCode(error, 'CONFLICT')) throw error;
      return [] as (PreparedLetter | undefined)[];
    });
    const unused = [...new Set(letters)].flatMap((letter) => (retired.includes(letter) ? [] : (letter?.objects ?? [])));
    await this.#objects.tidy(unused, signal);
    return retired.length;
  }

  /** The dead letter for a backlog's head, or nothing if the head is to block its group. */
  async #letterFor(
    partition: Partition,
    backlog: GroupBacklog,
    always: boolean,
    signal?: AbortSignal,
  ): Promise<PreparedLetter | undefined> {
    const { priority, first } = backlog;
    const { ordering, onExhausted } = this.#queue.settings;
    const reader = partition.reader(priority);
    const deadline = this.#queue.deadline(signal);
    const [message, failure] = await Promise.all([
      reader.readOne(first, deadline),
      partition.ledger.failure(backlog, deadline),
    ]);
    const error = failure?.error ?? '';

    // A message whose group is lost has no group to block.
    const groupless = ordering === 'group' && (isSolo(backlog) || reader.groupAt(first) === null);
    if (!always && !groupless && onExhausted === 'block')
      return void (await this.#tellFanIn(message.header, true, error, signal));
    const facts = {
      partition: partition.index,
      priority,
      attempts: (message.header.attempts ?? 0) + backlog.attempts,
      error,
    };
    return this.giveUp(portable(message, { failure: { error, stack: failure?.stack } }), first, facts, signal).catch(
      (cause: unknown) => {
        // With no room among the dead letters it blocks, so that nothing is dropped.
        if (always || !hasCode(cause, 'OVERLOADED')) throw cause;
        return undefined;
      },
    );
  }

  /** Moves as many of the retries as fit in one segment, and gives their number. */
  async #deferSome(partition: Partition, priority: number, all: GroupBacklog[], signal?: AbortSignal): Promise<number> {
    const objects = this.#objects;
    const offsets = all.map(({ first }) => first);
    const originals = await partition.reader(priority).read(offsets, this.#queue.deadline(signal));
    const backlogs = all.slice(0, countThatFit(originals));
    const messages = await Promise.all(
      backlogs.map(({ retryAt, attempts, excused }, index) => {
        const original = originals[index] as StoredMessage;
        const used = (original.header.attempts ?? 0) + attempts - excused;
        return objects.duplicate(portable(original, { due: retryAt, attempts: used, again: true }), signal);
      }),
    );
    const writer = new TimerWriter(partition.log(priority), encodeSegment(newId(), messages));
    const deadline = this.#queue.deadline(signal);
    await writer.upload(deadline);

    const stayed = await retryOnConflict('move retries to the timers', deadline, async () => {
      const before = await partition.ledger.read(deadline);
      const change = beginChange(before.ledger);
      const masked = backlogs.flatMap((seen, index) => {
        const backlog = sameHead(change, seen);
        if (backlog?.retryAt !== seen.retryAt) return index;
        removeHead(change, backlog);
        return [];
      });
      if (!change.changed) return masked;
      const adoptions = objectsOf(unmasked(messages, masked)).map((id) => objects.adopt(id));
      const ops: Op[] = [...partition.ledger.ops(before, change), ...adoptions];
      return (await publish(writer, ops, deadline, masked)) === 'committed' ? masked : undefined;
    });
    const unused = objectsOf(messages.filter((_, index) => stayed.includes(index)));
    await objects.tidy(stayed.length === backlogs.length ? [...unused, ...writer.objects] : unused, signal);
    return backlogs.length;
  }
}
