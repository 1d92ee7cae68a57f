import { finished } from 'node:stream/promises';
import { Coalescer } from '../core/coalescer.ts';
import type { Deadline } from '../core/deadline.ts';
import { BucketlineError, hasCode } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { DeadLetter } from '../core/types.ts';
import type { Partition } from '../ledger/partition.ts';
import { recordAction } from '../storage/history.ts';
import { newId } from '../storage/layout.ts';
import { LogWriter } from '../storage/log/log-writer.ts';
import { recordRemovals, removalsOf } from '../storage/log/removals.ts';
import { publish } from '../storage/log/segment-writer.ts';
import { fromOrigin } from '../storage/log/timers.ts';
import { type DeadLetters, type Letter, letterName } from '../storage/messages/dead-letters.ts';
import { movedRow, movedTo } from '../storage/messages/marks.ts';
import { viewOf } from '../storage/messages/message-view.ts';
import { type Copier, largeBodyOf } from '../storage/messages/objects.ts';
import {
  afresh,
  countThatFit,
  encodeSegment,
  isIntact,
  lostMessage,
  messageId,
  objectsOf,
  type StoredMessage,
} from '../storage/messages/segment.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { runTime } from '../storage/tables/run.ts';
import { UnreadableRun } from '../storage/tables/run-reader.ts';
import { retryOnConflict } from '../zookeeper/records.ts';
import { parseCursor } from './peek.ts';
import { inSteps, type Tally } from './steps.ts';
import type { StoredQueue } from './stored-queue.ts';
import { inGroup } from './wording.ts';

/** A redrive holds this much in memory, and shares it out among the logs that the letters came from. */
const PAGE = { letters: 4000, bytes: 8 * 1024 * 1024 };
const IDS_PER_REMOVAL = 100;
const DISCARDS_PER_COMMIT = 1000;

/** Lists the dead letters in the order in which they stood in the log, and then a stand-in for each run that cannot be read. */
export async function* listDeadLetters(
  queue: QueueMetadata,
  deadLetters: DeadLetters,
  after: string | undefined,
): AsyncIterable<DeadLetter> {
  const from = parseCursor(after, /^\d{16}\.\d+\.\d_/);
  const shown = (letter: Letter): DeadLetter => {
    const { priority, message, attempts, error, stack, at } = letter;
    const failedAt = queue.clock.dateOf(at);
    return { ...viewOf(queue, priority, message), cursor: letterName(letter), attempts, error, stack, failedAt };
  };
  const unreadable = new Map<string, BucketlineError>();
  for await (const letters of deadLetters.after(from, unreadable)) yield* letters.map(shown);
  for (const run of [...unreadable.keys()].sort()) {
    const error = `CORRUPT_PAYLOAD: Some dead letters cannot be listed. ${unreadable.get(run)?.message}`;
    const place = { partition: 0, priority: 0, offset: Number.MAX_SAFE_INTEGER, attempts: 0, at: runTime(run) };
    const standIn = shown({ ...place, error, message: lostMessage(messageId(run, 0), place.at) });
    if (standIn.cursor > from) yield standIn;
  }
}

/**
 * Appends all dead letters, or a group's, to their logs, under their own ids and with no attempt used. Gives their
 * number. Those that cannot be read stay where they are, which is an error if no other was moved.
 */
export async function redriveAll(parts: StoredQueue, group: string | undefined): Promise<number> {
  const moving = new Redrive(parts);
  const count = await inSteps('redrive', (tally) => moving.all(group, tally));
  if (count === 0) for (const error of moving.unreadable.values()) throw error;
  if (count > 0) await recordAction(parts.queue, 'redrive', inGroup(count, group));
  return count;
}

/** Deletes all dead letters, or a group's, and gives their number. Those that cannot be read stay, as for a redrive. */
export async function discardAll(parts: StoredQueue, group: string | undefined): Promise<number> {
  const unreadable = new Map<string, BucketlineError>();
  const count = await inSteps('discard', (tally) =>
    inPages(parts, group, unreadable, async (letters, removals) => {
      for (let step = 0; letters.length > 0; step++) {
        const some = letters.splice(0, DISCARDS_PER_COMMIT);
        if (!(await discardLetters(parts, some, removals + step, parts.queue.deadline()))) return undefined;
        tally.count += some.length;
      }
      return true;
    }),
  );
  if (count === 0) for (const error of unreadable.values()) throw error;
  if (count > 0) await recordAction(parts.queue, 'discard', inGroup(count, group));
  return count;
}

/**
 * Has `take` remove the letters that there are now, a page at a time. It gets the count of removals before the page was read,
 * and gives nothing if another caller has come first.
 */
async function inPages(
  { queue, deadLetters, partitions }: StoredQueue,
  group: string | undefined,
  unreadable: Map<string, BucketlineError>,
  take: (letters: Letter[], removals: number) => Promise<true | undefined>,
): Promise<void> {
  // A message that fails again comes back at a later offset, and is not redriven twice.
  const ends = await Promise.all(partitions.map((partition) => partition.ends(queue.deadline())));
  const isMeant = ({ partition, priority, offset, message }: Letter): boolean =>
    offset < (ends[partition]?.[priority] ?? 0) && (group === undefined || message.header.group === group);
  const pageAfter = async (name: string): Promise<Letter[]> => {
    const page: Letter[] = [];
    let bytes = 0;
    for await (const letters of deadLetters.after(name, unreadable, 2 ** 20)) {
      page.push(...letters);
      for (const { message } of letters) bytes += message.body.length;
      if (page.length >= PAGE.letters || bytes >= PAGE.bytes) break;
    }
    return page;
  };
  for (let after: string | null = ''; after !== null; ) {
    const from: string = after;
    after = await retryOnConflict('take dead letters', queue.deadline(), async () => {
      // After a lost race the page is read again, and what another caller took is no longer in it.
      const removals = await deadLetters.removals(queue.deadline());
      const page = await pageAfter(from);
      if (!(await take(page.filter(isMeant), removals))) return undefined;
      const last = page.at(-1);
      return last && last.offset < Math.max(...ends.flat()) ? letterName(last) : null;
    });
  }
}

/** How many letters of a message were taken, or why none was. */
type Taken = number | BucketlineError;

/** Takes dead letters by their ids. A queue allows one removal at a time, so calls that are made together share one. */
export class LettersById {
  readonly #parts: StoredQueue;
  readonly #calls = new Coalescer<string, Taken>(async (call, ids, deadline) => {
    const distinct = [...new Set(ids)];
    const taken = await (call === 'discard' ? discard : redrive)(this.#parts, distinct, deadline);
    return ids.map((id, index) => (ids.indexOf(id) === index && taken.get(id)) || noSuchLetter(this.#parts.queue, id));
  }, IDS_PER_REMOVAL);

  constructor(parts: StoredQueue) {
    this.#parts = parts;
  }

  async take(call: 'redrive' | 'discard', id: string): Promise<number> {
    const { queue } = this.#parts;
    const taken = await this.#calls.add(call, id, queue.stores.timeoutMs);
    if (typeof taken !== 'number') throw taken;
    await recordAction(queue, call, id);
    return taken;
  }
}

/** The letters of some messages. For one that may be in a run which cannot be read, it notes that error. */
async function lettersOf(
  deadLetters: DeadLetters,
  ids: string[],
  errors: Map<string, Taken>,
  deadline: Deadline,
): Promise<Letter[]> {
  const read = (id: string): Promise<Letter[]> =>
    deadLetters.of(id, deadline).catch((error: unknown) => {
      if (!(error instanceof UnreadableRun)) throw error;
      errors.set(id, error);
      return [];
    });
  // The first look-up fetches most of what the others need.
  const first = await read(ids[0] as string);
  return first.concat(...(await Promise.all(ids.slice(1).map(read))));
}

async function redrive(parts: StoredQueue, ids: string[], deadline: Deadline): Promise<Map<string, Taken>> {
  const moving = new Redrive(parts);
  await inSteps('redrive', (tally) => moving.some(ids, tally, deadline));
  return new Map<string, Taken>([...moving.unreadable, ...moving.moved]);
}

async function discard(parts: StoredQueue, ids: string[], deadline: Deadline): Promise<Map<string, Taken>> {
  const taken = new Map<string, Taken>();
  const discarded = await retryOnConflict('discard a dead letter', deadline, async () => {
    const removals = await parts.deadLetters.removals(deadline);
    const letters = await lettersOf(parts.deadLetters, ids, taken, deadline);
    return letters.length === 0 || (await discardLetters(parts, letters, removals, deadline)) ? letters : undefined;
  });
  for (const { message } of discarded) taken.set(message.header.id, 1);
  return taken;
}

/** Deletes letters that were read after so many removals, and gives false if another caller has removed some since. */
async function discardLetters(
  { queue, partitions, deadLetters, objects }: StoredQueue,
  letters: Letter[],
  removals: number,
  deadline: Deadline,
): Promise<boolean> {
  const bodies = objectsOf(letters.map(({ message }) => message));
  const records = partitions.map((partition) => {
    const own = letters.filter((letter) => letter.partition === partition.index);
    const removed = [...new Set(own.map(({ priority }) => priority))].flatMap((priority) =>
      removalsOf(
        priority,
        own.filter((letter) => letter.priority === priority),
      ),
    );
    return recordRemovals(partition, removed, deadline);
  });
  const [removal, ...recorded] = await Promise.all([deadLetters.removal(letters, removals, deadline), ...records]);
  const ops = [...removal(), ...bodies.map((id) => objects.disown(id)), ...recorded.flat()];
  if ((await queue.commit(ops, deadline)).outcome === 'refused') return false;
  deadLetters.table.appended();
  await objects.tidy(bodies);
  return true;
}

class Redrive {
  /** By the id of a message or a run: why its letter had to stay, and how many of its letters were moved. */
  readonly unreadable = new Map<string, BucketlineError>();
  readonly moved = new Map<string, number>();
  readonly #parts: StoredQueue;

  constructor(parts: StoredQueue) {
    this.#parts = parts;
  }

  async some(ids: string[], tally: Tally, deadline: Deadline): Promise<void> {
    const { deadLetters } = this.#parts;
    await retryOnConflict('redrive a dead letter', deadline, async () => {
      const removals = await deadLetters.removals(deadline);
      return this.#move(await lettersOf(deadLetters, ids, this.unreadable, deadline), removals, tally);
    });
  }

  all(group: string | undefined, tally: Tally): Promise<void> {
    return inPages(this.#parts, group, this.unreadable, (letters, removals) => this.#move(letters, removals, tally));
  }

  /** Moves letters that were read after so many removals, and gives nothing if another caller has removed some since. */
  async #move(letters: Letter[], removals: number, tally: Tally): Promise<true | undefined> {
    const logs = new Map<string, Letter[]>();
    for (const letter of letters) {
      const log = `${letter.partition}.${letter.priority}`;
      logs
        .set(log, logs.get(log) ?? [])
        .get(log)
        ?.push(letter);
    }
    for (const left of logs.values()) {
      while (left.length > 0) {
        const count = await this.#append(left.splice(0, countThatFit(left.map(({ message }) => message))), removals);
        if (count === undefined) return undefined;
        if (count > 0) removals++;
        tally.count += count;
      }
    }
    return true;
  }

  /** Gives how many of some letters of one log it moved, or nothing if another caller came first. */
  async #append(all: Letter[], removals: number): Promise<number | undefined> {
    const { queue, partitions, deadLetters, objects } = this.#parts;
    await using copier = objects.copier();
    const wholes = await Promise.all(all.map((letter) => this.#wholeMessage(letter, copier)));
    const letters = all.filter((_, index) => wholes[index]);
    if (!letters[0]) return 0;
    const now = (await queue.stores.zookeeper.clock(queue.deadline())).latest();
    const messages = wholes.flatMap((message) => (message ? movedTo(afresh(message), now) : []));

    // A letter's large body stays where it is, and its new entry owns it. One that was copied from the log is adopted.
    const [bodies, owned] = [objectsOf(messages), objectsOf(letters.map(({ message }) => message))];
    const spent = owned.filter((id) => !bodies.includes(id));
    const copies = bodies.filter((id) => !owned.includes(id));
    const deadline = queue.deadline();
    const log = (partitions[letters[0].partition] as Partition).log(letters[0].priority);
    const writer = new LogWriter(log, encodeSegment(newId(), messages), now);
    const { marks } = log.timers;
    const [removal, marked] = await Promise.all([
      deadLetters.removal(letters, removals, deadline),
      marks.stage(messages.map(movedRow), deadline),
      writer.upload(deadline),
    ]);
    const ownership = [...spent.map((id) => objects.disown(id)), ...copies.map((id) => objects.adopt(id))];
    const moved = (await publish(writer, () => [...removal(), ...marked(), ...ownership], deadline)) === 'committed';
    if (moved) for (const { table } of [deadLetters, marks]) table.appended();
    for (const { id } of moved ? letters.map(({ message }) => message.header) : [])
      this.moved.set(id, (this.moved.get(id) ?? 0) + 1);
    await objects.tidy(moved ? spent : copies);
    return moved ? letters.length : undefined;
  }

  /** A letter's message. If the letter has only a damaged copy, the original may have been restored in the log since. */
  async #wholeMessage(
    { message: own, error, partition, priority, offset }: Letter,
    copier: Copier,
  ): Promise<StoredMessage | undefined> {
    const { queue, partitions } = this.#parts;
    const { s3 } = queue.stores;
    const wasDamaged = error.startsWith('CORRUPT_PAYLOAD');
    const isWhole = async (message: StoredMessage): Promise<boolean> => {
      const large = largeBodyOf(queue, message.header);
      if (!large || !isIntact(message)) return isIntact(message);
      if (!wasDamaged) return (await s3.head(large.key, queue.deadline()))?.size === large.size;
      const error = await finished(s3.download(large).resume()).catch((error: unknown) => error);
      if (error && !hasCode(error, 'CORRUPT_PAYLOAD')) throw error;
      return !error;
    };
    if (await isWhole(own)) return own;

    const reader = (partitions[partition] as Partition).reader(priority);
    const [original] = own.header.origin
      ? [await fromOrigin(queue, own, queue.deadline())]
      : ((await reader.readToDeliver([offset], queue.deadline())) as [StoredMessage]);
    // The stand-in for a message that was lost may not have had its id.
    const isSame = original.header.id === own.header.id || (wasDamaged && own.header.lost);
    if (isSame && (await isWhole(original))) return copier.duplicate(original);
    const problem = `Dead letter ${own.header.id} cannot be read, because an S3 object of it is missing or damaged.`;
    const advice = 'Restore the object and redrive it, or discard it.';
    this.unreadable.set(own.header.id, new BucketlineError('CORRUPT_PAYLOAD', `${problem} ${advice}`));
    return undefined;
  }
}

function noSuchLetter({ name }: QueueMetadata, id: string): BucketlineError {
  return new BucketlineError(
    'NOT_FOUND',
    `Queue ${quote(name)} has no dead letter ${quote(id)}. "bucketline dead-letters ${name}" lists those it has.`,
  );
}
