import type { MessageEnding, PreparedArrival } from '../coordination/fan-in.ts';
import type { Deadline } from '../core/deadline.ts';
import { hasCode } from '../core/errors.ts';
import { MINUTE_MS } from '../core/limits.ts';
import type { FanInRef } from '../core/message-types.ts';
import { block, forgetSetbacks, removeHead, sameHead } from '../ledger/intervene.ts';
import type { GroupBacklog, Ledger } from '../ledger/ledger.ts';
import { beginChange, isSolo } from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import type { DeadLetters, LetterFacts, PreparedLetter } from '../storage/dead-letters.ts';
import { unmasked } from '../storage/entry.ts';
import { newId } from '../storage/layout.ts';
import type { Objects } from '../storage/objects.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { MessageHeader, StoredMessage } from '../storage/segment.ts';
import { countThatFit, encodeSegment, isIntact, objectsOf, portable } from '../storage/segment.ts';
import { publish, TimerWriter } from '../storage/segment-writer.ts';
import type { Op } from '../zookeeper/index.ts';
import { retryOnConflict } from '../zookeeper/records.ts';

const PER_COMMIT = 50;
/** A retry further off than this would keep buckets from being deleted. */
const LONG_RETRY_MS = 10 * MINUTE_MS;
/** In a ledger with more backlogs than this, any retry that is not about to come makes room. */
const CROWDED_BACKLOGS = 500;
const IMMINENT_MS = 250;

/** How fan-ins hear that a message has ended. */
export interface Arrivals {
  arrive(fanIn: FanInRef, ending: MessageEnding, deadline: Deadline): Promise<void>;
  prepareArrival(fanIn: FanInRef, ending: MessageEnding, deadline: Deadline): Promise<PreparedArrival>;
}

/** The end of a message, for the transaction that brings it about. Nothing shows of it unless that commits. */
export interface PreparedEnding extends PreparedLetter {
  /** Must be called once `ops` are committed. It never throws. */
  committed(): Promise<void>;
}

/** What is to become of an exhausted message. */
interface Retirement extends PreparedEnding {
  blocks: boolean;
}

/**
 * What happens to a message when its attempts are over, whoever saw them end: its fan-in is told, and a failed one
 * blocks its group, becomes a dead letter, or in a `none` queue waits in the timers for a distant retry.
 */
export class Endings {
  readonly #queue: QueueMetadata;
  readonly #objects: Objects;
  readonly #deadLetters: DeadLetters;
  readonly #arrivals: Arrivals;

  constructor(queue: QueueMetadata, objects: Objects, deadLetters: DeadLetters, arrivals: Arrivals) {
    this.#queue = queue;
    this.#objects = objects;
    this.#deadLetters = deadLetters;
    this.#arrivals = arrivals;
  }

  /** A worker calls it before its acknowledgement, so that a crash between the two repeats an arrival and loses none. */
  async succeeded({ fanIn }: MessageHeader, result: unknown, signal: AbortSignal): Promise<void> {
    if (fanIn) await this.#arrivals.arrive(fanIn, { failed: false, result }, this.#queue.deadline(signal));
  }

  /** Prepares what a message's fan-in is to hear, if it has one. */
  async prepare({ fanIn }: MessageHeader, ending: MessageEnding, signal?: AbortSignal): Promise<PreparedEnding> {
    const arrival = fanIn && (await this.#arrivals.prepareArrival(fanIn, ending, this.#queue.deadline(signal)));
    return { ops: arrival?.ops ?? [], objects: [], committed: async () => arrival?.deliver() };
  }

  /** Prepares a message's failure with its dead letter. */
  async giveUp(
    message: StoredMessage,
    offset: number,
    facts: LetterFacts,
    signal?: AbortSignal,
  ): Promise<PreparedEnding> {
    const ending = await this.prepare(message.header, { failed: true, result: facts.error }, signal);
    const { ops, objects } = await this.#deadLetters.prepare(message, offset, facts, signal);
    return { ...ending, ops: [...ops, ...ending.ops], objects };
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
    if (this.#queue.settings.ordering !== 'none' || this.#queue.suspendedUntil('consumers') > now) return [];
    const after = now + (backlogs.length > CROWDED_BACKLOGS ? IMMINENT_MS : LONG_RETRY_MS);
    return backlogs.filter((backlog) => backlog.state === 'ready' && backlog.retryAt > after);
  }

  /** Gives false if some had to stay in the ledger, as when the timers are full. That costs only room. */
  async defer(partition: Partition, backlogs: GroupBacklog[], signal?: AbortSignal): Promise<boolean> {
    let movedAll = true;
    try {
      for (const priority of new Set(backlogs.map((backlog) => backlog.priority))) {
        const left = backlogs.filter((backlog) => backlog.priority === priority).sort((a, b) => a.first - b.first);
        while (left.length > 0) {
          const messages = await this.#retriesOf(partition, left.slice(0, 4 * PER_COMMIT), signal);
          await this.#moveToTimers(partition, left.splice(0, messages.length), messages, signal);
          movedAll &&= messages.every(isIntact);
        }
      }
      return movedAll;
    } catch (error) {
      if (!hasCode(error, 'OVERLOADED')) throw error;
      return false;
    }
  }

  async #retire(
    partition: Partition,
    backlogs: GroupBacklog[],
    always: boolean,
    signal?: AbortSignal,
  ): Promise<number> {
    // A message whose group is lost can be the head of several backlogs, and gets one dead letter.
    const prepared = new Map<string, Promise<Retirement>>();
    const retirements = await Promise.all(
      backlogs.map((backlog) => {
        const place = `${backlog.priority}.${backlog.first}`;
        const retirement = prepared.get(place) ?? this.#retirementOf(partition, backlog, always, signal);
        prepared.set(place, retirement);
        return retirement;
      }),
    );
    // If another consumer writes one of the letters first, this changes nothing, and the next try finds it there.
    const retired = await partition.ledger.tryChange(this.#queue.deadline(signal), (change, ops) => {
      const done = retirements.filter(({ blocks }, index) => {
        const backlog = sameHead(change, backlogs[index] as GroupBacklog);
        if (backlog) (blocks ? block : removeHead)(change, backlog);
        return backlog;
      });
      if (always && done.length > 0) forgetSetbacks(change);
      for (const retirement of new Set(done)) ops.push(...retirement.ops);
      return new Set(done);
    });
    await Promise.all([...(retired ?? [])].map(({ committed }) => committed()));
    const unused = [...new Set(retirements)].flatMap((each) => (retired?.has(each) ? [] : each.objects));
    await this.#objects.tidy(unused, signal);
    return retired?.size ?? 0;
  }

  async #retirementOf(
    partition: Partition,
    backlog: GroupBacklog,
    always: boolean,
    signal?: AbortSignal,
  ): Promise<Retirement> {
    const { priority, first } = backlog;
    const { ordering, onExhausted } = this.#queue.settings;
    const message = await this.#failedHead(partition, backlog, signal);
    const { attempts = 0, failure: { error = '' } = {} } = message.header;
    // A message whose group is lost has no group to block.
    const groupless = ordering === 'group' && (isSolo(backlog) || partition.reader(priority).groupAt(first) === null);
    try {
      const facts = { partition: partition.index, priority, attempts: attempts + backlog.attempts, error };
      if (always || groupless || onExhausted === 'dead-letter') {
        return { ...(await this.giveUp(message, first, facts, signal)), blocks: false };
      }
    } catch (cause) {
      // With no room among the dead letters it blocks, so that nothing is dropped.
      if (always || !hasCode(cause, 'OVERLOADED')) throw cause;
    }
    return { ...(await this.prepare(message.header, { failed: true, result: error }, signal)), blocks: true };
  }

  /** The head of a backlog, with its last error. */
  async #failedHead(partition: Partition, backlog: GroupBacklog, signal?: AbortSignal): Promise<StoredMessage> {
    const deadline = this.#queue.deadline(signal);
    const [message, failure] = await Promise.all([
      partition.reader(backlog.priority).readOneToDeliver(backlog.first, deadline),
      partition.ledger.failure(backlog, deadline),
    ]);
    return failure ? portable(message, { failure: { error: failure.error, stack: failure.stack } }) : message;
  }

  /** The heads of as many backlogs as fit in one segment, each with the age, attempts and error that it keeps. */
  async #retriesOf(partition: Partition, backlogs: GroupBacklog[], signal?: AbortSignal): Promise<StoredMessage[]> {
    const retryOf = async (backlog: GroupBacklog): Promise<StoredMessage> => {
      const message = await this.#failedHead(partition, backlog, signal);
      const { at, attempts = 0, joinedAt } = message.header;
      const { index } = partition.reader(backlog.priority);
      return portable(message, {
        due: backlog.retryAt,
        attempts: attempts + backlog.attempts - backlog.excused,
        joinedAt: joinedAt ?? (await index.find(backlog.first, this.#queue.deadline(signal))).entry?.at ?? at,
        again: true,
      });
    };
    const retries = await Promise.all(backlogs.map(retryOf));
    return Promise.all(retries.slice(0, countThatFit(retries)).map((retry) => this.#objects.duplicate(retry, signal)));
  }

  /** Leaves out a retry that has changed meanwhile, and one that cannot be read, which may yet be restored in the log. */
  async #moveToTimers(
    partition: Partition,
    backlogs: GroupBacklog[],
    messages: StoredMessage[],
    signal?: AbortSignal,
  ): Promise<void> {
    const [queue, objects] = [this.#queue, this.#objects];
    const writer = new TimerWriter(partition.log(backlogs[0]?.priority ?? 0), encodeSegment(newId(), messages));
    const deadline = queue.deadline(signal);
    await writer.upload(deadline);
    const plan = async (): Promise<{ masked: number[]; ops: Op[] }> => {
      const [before] = await Promise.all([partition.ledger.read(deadline), queue.reload(deadline)]);
      const suspended = queue.suspendedUntil('consumers') > queue.clock.earliest();
      const change = beginChange(before.ledger);
      const masked = backlogs.flatMap((seen, index) => {
        const backlog = sameHead(change, seen);
        if (suspended || backlog?.retryAt !== seen.retryAt || !isIntact(messages[index] as StoredMessage)) return index;
        removeHead(change, backlog);
        return [];
      });
      const adoptions = objectsOf(unmasked(messages, masked)).map((id) => objects.adopt(id));
      return { masked, ops: [...partition.ledger.ops(before, change), ...adoptions, queue.unchanged()] };
    };
    const stayed = await retryOnConflict('move retries to the timers', deadline, async () => {
      const { masked, ops } = await plan();
      if (masked.length === backlogs.length) return masked;
      // The ledger is read again just before the commit, or a busy consumer would always write it first.
      const latestOps = async (): Promise<Op[]> => {
        const latest = await plan();
        return latest.masked.join() === masked.join() ? latest.ops : ops;
      };
      return (await publish(writer, latestOps, deadline, masked)) === 'committed' ? masked : undefined;
    });
    const unused = objectsOf(messages.filter((_, index) => stayed.includes(index)));
    await objects.tidy(stayed.length === backlogs.length ? [...unused, ...writer.objects] : unused, signal);
  }
}
