import { finished } from 'node:stream/promises';
import { BucketlineError, hasCode } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { DeadLetter } from '../core/types.ts';
import type { Partition } from '../ledger/partition.ts';
import type { DeadLetters, NamedLetter } from '../storage/dead-letters.ts';
import { idOf } from '../storage/dead-letters.ts';
import { fromOrigin } from '../storage/entry.ts';
import { recordEvent } from '../storage/history.ts';
import { newId } from '../storage/layout.ts';
import type { LogReader } from '../storage/log-reader.ts';
import { LogWriter } from '../storage/log-writer.ts';
import { viewOf } from '../storage/message-view.ts';
import type { Objects } from '../storage/objects.ts';
import { largeBodyOf } from '../storage/objects.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { recordRemovals, removalOfIds } from '../storage/removals.ts';
import type { StoredMessage } from '../storage/segment.ts';
import { afresh, countThatFit, encodeSegment, isIntact, objectsOf } from '../storage/segment.ts';
import { publish } from '../storage/segment-writer.ts';
import type { Op } from '../zookeeper/index.ts';
import { retryOnConflict } from '../zookeeper/records.ts';
import { parseCursor } from './peek.ts';
import { inSteps } from './steps.ts';

const PER_READ = 50;

interface DeadLetterParts {
  queue: QueueMetadata;
  partitions: Partition[];
  deadLetters: DeadLetters;
  objects: Objects;
}

/** Lists the dead letters in the order in which they stood in the log. */
export async function* listDeadLetters(
  queue: QueueMetadata,
  deadLetters: DeadLetters,
  after: string | undefined,
): AsyncIterable<DeadLetter> {
  const start = parseCursor(after, /^\d{16}\.\d+\.\d_/);

  const names = (await deadLetters.names(queue.deadline())).filter((name) => name > start);
  while (names.length > 0) {
    const letters = await deadLetters.read(names.splice(0, PER_READ), queue.deadline());
    const page = letters.map(async (letter) => {
      const { name: cursor, priority, attempts, error, entry } = letter;
      const message = await deadLetters.message(letter, queue.deadline());
      // A letter that has just been redriven or discarded has lost its segment, and is not damaged.
      if (!isIntact(message) && (await deadLetters.read([cursor], queue.deadline())).length === 0) return [];
      const stack = message.header.failure?.stack;
      const failedAt = queue.clock.dateOf(entry.at);
      return { ...viewOf(queue, priority, message), cursor, attempts, error, stack, failedAt };
    });
    yield* (await Promise.all(page)).flat();
  }
}

/**
 * Appends dead letters to their logs, under their own ids and with no attempt used. Gives their number. Those that
 * cannot be read stay where they are, which is an error if no other was moved.
 */
export async function redrive(parts: DeadLetterParts, id: string | undefined): Promise<number> {
  const { queue, deadLetters } = parts;
  const names = await namesOf(parts, id);
  const unreadable = new Set<string>();
  const count = await inSteps('redrive', async (tally) => {
    while (names.length > 0) {
      const page = names.splice(0, PER_READ);
      for (let more = true; more; ) {
        more = await retryOnConflict('redrive dead letters', queue.deadline(), async () => {
          // Each round reads again, so one that another caller took is simply no longer there.
          const readable = page.filter((name) => !unreadable.has(name));
          const letters = await deadLetters.read(readable, queue.deadline());
          const [first] = letters;
          if (!first) return false;
          const ofOneLog = letters.filter(
            ({ partition, priority }) => partition === first.partition && priority === first.priority,
          );
          const moved = await redriveSome(parts, ofOneLog, unreadable);
          tally.count += moved ?? 0;
          return moved === undefined ? undefined : true;
        });
      }
    }
  });
  // One that seemed unreadable may only have been taken by another caller.
  const [left] = count === 0 ? await deadLetters.read([...unreadable].slice(0, PER_READ), queue.deadline()) : [];
  if (left) {
    const problem = `Dead letter ${idOf(left.name)} cannot be read, because an S3 object of it is missing or damaged.`;
    throw new BucketlineError('CORRUPT_PAYLOAD', `${problem} Restore the object and redrive it, or discard it.`);
  }
  if (count > 0) await recordEvent(queue, 'redrive', id ?? `${count} messages`);
  return count;
}

export async function discard(parts: DeadLetterParts, id: string): Promise<void> {
  const { queue, partitions, deadLetters, objects } = parts;
  const names = await namesOf(parts, id);
  const deadline = queue.deadline();
  const unused = await retryOnConflict('discard a dead letter', deadline, async () => {
    const letters = await deadLetters.read(names, deadline);
    if (!letters[0]) throw noSuchLetter(queue, id);
    const partition = partitions[letters[0].partition] as Partition;
    const removed = await removalOfIds(partition.log(letters[0].priority), [id], deadline);
    const owned = letters.flatMap(ownedBy);
    const ops = [...removal(objects, letters, owned), ...(await recordRemovals(partition, removed, deadline))];
    return (await queue.commit(ops, deadline)).outcome === 'committed' ? owned : undefined;
  });
  await objects.tidy(unused);
  await recordEvent(queue, 'discard', id);
}

/** Gives how many of the first letters of one log it moved, or nothing if another caller came first. */
async function redriveSome(
  parts: DeadLetterParts,
  all: NamedLetter[],
  unreadable: Set<string>,
): Promise<number | undefined> {
  const { queue, partitions, objects } = parts;
  const { partition, priority } = all[0] as NamedLetter;
  const reader = (partitions[partition] as Partition).reader(priority);
  const found = await Promise.all(
    all.map(async (letter) => ({ letter, message: await wholeMessage(parts, reader, letter) })),
  );
  for (const { letter, message } of found) if (!message) unreadable.add(letter.name);
  const readable = found.flatMap(({ letter, message }) => (message ? { letter, message: afresh(message) } : []));
  const moving = readable.slice(0, countThatFit(readable.map(({ message }) => message)));
  const [letters, messages] = [moving.map(({ letter }) => letter), moving.map(({ message }) => message)];

  // A letter's large body stays where it is, and its new entry owns it. One that was copied from the log is adopted.
  const [bodies, owned] = [objectsOf(messages), letters.flatMap(ownedBy)];
  const spent = owned.filter((id) => !bodies.includes(id));
  const adoptions = bodies.filter((id) => !owned.includes(id)).map((id) => objects.adopt(id));
  const writer = new LogWriter(reader.log, encodeSegment(newId(), messages));
  const ops = [...removal(objects, letters, spent), ...adoptions];
  const moved = moving.length === 0 || (await publish(writer, ops, queue.deadline())) === 'committed';
  const copies = readable.flatMap(({ letter, message }) =>
    objectsOf([message]).filter((id) => !ownedBy(letter).includes(id)),
  );
  await objects.tidy(
    moved ? [...spent, ...copies.filter((id) => !bodies.includes(id))] : [...copies, ...writer.objects],
  );
  return moved ? moving.length : undefined;
}

/** A letter's message. If the letter has only a damaged copy, the original may have been restored in the log since. */
async function wholeMessage(
  { queue, deadLetters, objects }: DeadLetterParts,
  reader: LogReader,
  letter: NamedLetter,
): Promise<StoredMessage | undefined> {
  const { s3 } = queue.stores;
  const wasDamaged = letter.error.startsWith('CORRUPT_PAYLOAD');
  const isWhole = async (message: StoredMessage): Promise<boolean> => {
    const large = largeBodyOf(queue, message.header);
    if (!large || !isIntact(message)) return isIntact(message);
    if (!wasDamaged) return (await s3.head(large.key, queue.deadline()))?.size === large.size;
    const error = await finished(s3.download(large).resume()).catch((error: unknown) => error);
    if (error && !hasCode(error, 'CORRUPT_PAYLOAD')) throw error;
    return !error;
  };
  const own = await deadLetters.message(letter, queue.deadline());
  if (await isWhole(own)) return own;
  const original = own.header.origin
    ? await fromOrigin(queue, own, queue.deadline())
    : await reader.readOneToDeliver(Number.parseInt(letter.name, 10), queue.deadline());
  // The stand-in for a message that was lost may not have had its id.
  const isSame = original.header.id === idOf(letter.name) || (wasDamaged && own.header.lost);
  return isSame && (await isWhole(original)) ? objects.duplicate(original) : undefined;
}

function ownedBy({ entry }: NamedLetter): string[] {
  return [entry.segment, ...(entry.objects ?? [])];
}

function removal(objects: Objects, letters: NamedLetter[], disowned: string[]): Op[] {
  return [...letters.map(({ path }): Op => ({ op: 'delete', path })), ...disowned.map((id) => objects.disown(id))];
}

async function namesOf({ queue, deadLetters }: DeadLetterParts, id: string | undefined): Promise<string[]> {
  const names = await deadLetters.names(queue.deadline(), id);
  if (names.length > 0 || id === undefined) return names;
  throw noSuchLetter(queue, id);
}

function noSuchLetter({ name }: QueueMetadata, id: string): BucketlineError {
  return new BucketlineError(
    'NOT_FOUND',
    `Queue ${quote(name)} has no dead letter ${quote(id)}. "bucketline dead-letters ${name}" lists those it has.`,
  );
}
