import type { MessageEnding, PreparedArrival } from '../coordination/fan-in.ts';
import type { Deadline } from '../core/deadline.ts';
import type { FanInRef } from '../core/message-types.ts';
import type { StoredFailure } from '../ledger/failures.ts';
import { block, forgetSetbacks, removeHead, sameHeads } from '../ledger/intervene.ts';
import type { GroupBacklog } from '../ledger/ledger.ts';
import { isSolo } from '../ledger/ledger.ts';
import { parkFreed } from '../ledger/parking.ts';
import type { Partition } from '../ledger/partition.ts';
import type { DeadLetters, Letter } from '../storage/messages/dead-letters.ts';
import { letterName } from '../storage/messages/dead-letters.ts';
import type { Copier, Objects } from '../storage/messages/objects.ts';
import type { MessageHeader } from '../storage/messages/segment.ts';
import { objectsOf } from '../storage/messages/segment.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { UnreadableRun } from '../storage/tables/run-reader.ts';
import type { Op } from '../zookeeper/index.ts';

/** A message may bring a fan-in's arrival and a large body's intent into the transaction. A plain one does not. */
const PER_COMMIT = { any: 100, plain: 1000, bytes: 4 * 1024 * 1024 };

/** How fan-ins hear that a message has ended. */
export interface Arrivals {
  arrive(fanIn: FanInRef, ending: MessageEnding, deadline: Deadline): Promise<void>;
  prepareArrival(fanIn: FanInRef, ending: MessageEnding, deadline: Deadline): Promise<PreparedArrival>;
}

/** The end of a message, for the transaction that brings it about. Nothing shows of it unless that commits. */
export interface PreparedEnding {
  ops: Op[];
  /** Must be called once `ops` are committed. It never throws. */
  committed(): Promise<void>;
}

export interface RetireOptions {
  signal?: AbortSignal;
  /** Is left each head whose large body would have to be copied for its letter, which may take minutes. */
  onLarge?(backlog: GroupBacklog): void;
}

/** What is to become of an exhausted message. */
interface Retirement extends PreparedEnding {
  backlog: GroupBacklog;
  /** Without one, it blocks its group. */
  letter: Letter | undefined;
}

/**
 * What happens to a message when its attempts are over, whoever saw them end: its fan-in is told, and a failed one
 * blocks its group or becomes a dead letter.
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
  async succeeded(
    { fanIn, traceparent, tracestate }: MessageHeader,
    result: unknown,
    signal: AbortSignal,
  ): Promise<void> {
    if (fanIn)
      await this.#arrivals.arrive(
        fanIn,
        { failed: false, result, traceparent, tracestate },
        this.#queue.deadline(signal),
      );
  }

  /** Prepares what a message's fan-in is to hear, if it has one. */
  async prepare(header: MessageHeader, ending: MessageEnding, signal?: AbortSignal): Promise<PreparedEnding> {
    const { fanIn, traceparent, tracestate } = header;
    const arrival =
      fanIn &&
      (await this.#arrivals.prepareArrival(
        fanIn,
        { ...ending, traceparent, tracestate },
        this.#queue.deadline(signal),
      ));
    return { ops: arrival?.ops ?? [], committed: async () => arrival?.deliver() };
  }

  /** Blocks the group of each exhausted head, or moves the head to the dead letters, as the queue's settings say. */
  async retire(partition: Partition, backlogs: GroupBacklog[], options: RetireOptions = {}): Promise<void> {
    for (const left = [...backlogs]; left.length > 0; )
      await this.#retire(partition, left.splice(0, countForCommit(partition, left)), false, options);
  }

  /** Moves the first of some failed heads to the dead letters whatever the settings. Gives how many: none if one has moved on. */
  deadLetter(partition: Partition, backlogs: GroupBacklog[]): Promise<number> {
    return this.#retire(partition, backlogs.slice(0, PER_COMMIT.any), true);
  }

  async #retire(
    partition: Partition,
    backlogs: GroupBacklog[],
    always: boolean,
    options: RetireOptions = {},
  ): Promise<number> {
    const queue = this.#queue;
    const { signal } = options;
    const failures = await partition.ledger.failures.of(backlogs, queue.deadline(signal));
    // A message whose group is lost can be the head of several backlogs, and is retired from one at a time.
    const places = new Set<string>();
    await using copier = this.#objects.copier(signal);
    const prepared = await Promise.all(
      backlogs.flatMap((backlog, index) => {
        const place = `${backlog.priority}.${backlog.first}`;
        return places.size < places.add(place).size
          ? this.#retirementOf(partition, backlog, failures[index], always, copier, options)
          : [];
      }),
    );
    const retirements = prepared.filter((retirement) => retirement !== undefined);
    const letters = retirements.flatMap(({ letter }) => letter ?? []);
    const bodies = objectsOf(letters.map(({ message }) => message));
    const staged = letters.length > 0 ? await this.#deadLetters.stage(letters, queue.deadline(signal)) : undefined;

    const deadline = queue.deadline(signal);
    const retired = await partition.ledger.tryChange(deadline, async (change, ops) => {
      if (always)
        await partition.ledger.recall(
          change,
          backlogs.map(({ group }) => group),
          deadline,
        );
      const heads = sameHeads(
        change,
        retirements.map(({ backlog }) => backlog),
      );
      // The letters are one run, so if one of their messages has moved on, the next try writes another.
      if (retirements.some(({ letter }, index) => letter && !heads[index])) return [];
      const isRepeat = await this.#hasLetter(letters, deadline);
      const done = retirements.filter(({ letter, ops: arrival }, index) => {
        const head = heads[index];
        if (!head || (isRepeat && letter && letter !== isRepeat)) return false;
        (letter ? removeHead : block)(change, head);
        ops.push(...arrival);
        return true;
      });
      if (staged && !isRepeat) ops.push(...staged(), ...bodies.map((id) => this.#objects.adopt(id)));
      if (always && done.length > 0) forgetSetbacks(change);
      if (always && done.length > 0) parkFreed(change, queue.settings, queue.clock.earliest());
      return done;
    });

    const stored = retired?.filter(({ letter }) => letter).length === letters.length;
    if (staged && stored) this.#deadLetters.table.appended();
    else await Promise.all([this.#objects.tidy(bodies, signal), staged?.object?.abandon()]);
    await Promise.all((retired ?? []).map(({ committed }) => committed()));
    return retired?.length ?? 0;
  }

  /** Gives one of some letters that is there already, as that of a lost message is if another backlog has had it too. */
  async #hasLetter(letters: Letter[], deadline: Deadline): Promise<Letter | undefined> {
    for (const letter of letters.filter(({ message }) => message.header.lost)) {
      const existing = await this.#deadLetters.of(letter.message.header.id, deadline).catch((error: unknown) => {
        if (!(error instanceof UnreadableRun)) throw error;
        return [];
      });
      if (existing.some((other) => letterName(other) === letterName(letter))) return letter;
    }
    return undefined;
  }

  async #retirementOf(
    partition: Partition,
    backlog: GroupBacklog,
    failure: StoredFailure | undefined,
    always: boolean,
    copier: Copier,
    { signal, onLarge }: RetireOptions,
  ): Promise<Retirement | undefined> {
    const queue = this.#queue;
    const { priority, first: offset } = backlog;
    const { ordering, onExhausted } = queue.settings;
    const message = await partition.head(backlog, queue.deadline(signal));

    // A stand-in for a lost copy only guesses at an offset, and a message whose group is lost has no group to block.
    const isGuess =
      message.header.lost && !isSolo(backlog) && offset < (partition.ledger.last?.copiedTo[priority] ?? 0);
    const groupless = ordering === 'group' && (isSolo(backlog) || partition.reader(priority).groupAt(offset) === null);
    const blocks = !always && (isGuess || (!groupless && onExhausted === 'block'));
    if (!blocks && message.header.object && onLarge) return void onLarge(backlog);

    const { error = '', stack } = failure ?? {};
    const ending = await this.prepare(message.header, { failed: true, result: error }, signal);
    if (blocks) return { backlog, letter: undefined, ...ending };

    const attempts = (message.header.attempts ?? 0) + backlog.attempts;
    const facts = { partition: partition.index, priority, offset, attempts, error, stack, at: queue.clock.latest() };
    return { backlog, letter: { message: await copier.duplicate(message), ...facts }, ...ending };
  }
}

/** How many of some heads one commit retires. Their letters are all in memory at once, and several times over. */
function countForCommit(partition: Partition, backlogs: GroupBacklog[]): number {
  let [bytes, most] = [0, PER_COMMIT.plain];
  const over = backlogs.findIndex((backlog, index) => {
    const { header, body } = partition.cachedHead(backlog) ?? {};
    if (!header || header.fanIn || header.object || header.lost) most = PER_COMMIT.any;
    bytes += body?.length ?? 0;
    return index >= most || (index > 0 && bytes > PER_COMMIT.bytes);
  });
  return over === -1 ? backlogs.length : over;
}
