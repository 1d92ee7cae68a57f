import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { DeadLetter } from '../core/types.ts';
import type { Partition } from '../ledger/partition.ts';
import type { DeadLetters, NamedLetter } from '../storage/dead-letters.ts';
import { recordEvent } from '../storage/history.ts';
import { newId } from '../storage/layout.ts';
import type { Log } from '../storage/log.ts';
import { LogWriter } from '../storage/log-writer.ts';
import { viewOf } from '../storage/message-view.ts';
import type { Objects } from '../storage/objects.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { countThatFit, encodeSegment, portable } from '../storage/segment.ts';
import { publish } from '../storage/segment-writer.ts';
import type { Op } from '../zookeeper/index.ts';
import { retryOnConflict } from '../zookeeper/records.ts';
import { parseCursor } from './peek.ts';

const PER_READ = 50;

interface DeadLetterParts {
  queue: QueueMetadata;
  deadLetters: DeadLetters;
  objects: Objects;
}

/** In the order in which they stood in the log. */
export async function* listDeadLetters(
  queue: QueueMetadata,
  deadLetters: DeadLetters,
  after: string | undefined,
): AsyncIterable<DeadLetter> {
  const start = parseCursor(after, /^\d{16}\.\d+\.\d_/);

  const names = (await deadLetters.names(queue.deadline())).filter((name) => name > start);
  while (names.length > 0) {
    const letters = await deadLetters.read(names.splice(0, PER_READ), queue.deadline());
    yield* await Promise.all(
      letters.map(async (letter) => {
        const { name: cursor, priority, attempts, error, entry } = letter;
        const message = await deadLetters.message(letter, queue.deadline());
        const stack = message.header.failure?.stack;
        return { ...viewOf(queue, priority, message), cursor, attempts, error, stack, failedAt: new Date(entry.at) };
      }),
    );
  }
}

/** Appends dead letters to their logs, under their own ids and with no attempt used. Gives their number. */
export async function redrive(
  parts: DeadLetterParts,
  partitions: Partition[],
  id: string | undefined,
): Promise<number> {
  const { queue, deadLetters } = parts;
  const names = await namesOf(parts, id);
  let count = 0;
  while (names.length > 0) {
    const page = names.splice(0, PER_READ);
    const redriveNext = async (): Promise<number | undefined> => {
      // Each round reads again, so one that another caller took is simply no longer there.
      const letters = await deadLetters.read(page, queue.deadline());
      const [first] = letters;
      if (!first) return 0;
      const ofOneLog = letters.filter(
        ({ partition, priority }) => partition === first.partition && priority === first.priority,
      );
      return redriveSome(parts, (partitions[first.partition] as Partition).log(first.priority), ofOneLog);
    };
    for (let moved = Infinity; moved > 0; count += moved) {
      moved = await retryOnConflict('redrive dead letters', queue.deadline(), redriveNext);
    }
  }
  if (count > 0) await recordEvent(queue, 'redrive', id ?? `${count} messages`);
  return count;
}

export async function discard(parts: DeadLetterParts, id: string): Promise<void> {
  const { queue, deadLetters, objects } = parts;
  const names = await namesOf(parts, id);
  const deadline = queue.deadline();
  const unused = await retryOnConflict('discard a dead letter', deadline, async () => {
    const letters = await deadLetters.read(names, deadline);
    if (letters.length === 0) throw noSuchLetter(queue, id);
    const owned = letters.flatMap(({ entry }) => [entry.segment, ...(entry.objects ?? [])]);
    return (await queue.commit(removal(objects, letters, owned), deadline)).outcome === 'committed' ? owned : undefined;
  });
  await objects.tidy(unused);
  await recordEvent(queue, 'discard', id);
}

/** Gives how many of the first letters it moved, or nothing if another caller came first. */
async function redriveSome(
  { queue, deadLetters, objects }: DeadLetterParts,
  log: Log,
  all: NamedLetter[],
): Promise<number | undefined> {
  const deadline = queue.deadline();
  const stored = await Promise.all(all.map((letter) => deadLetters.message(letter, deadline)));
  const letters = all.slice(0, countThatFit(stored));
  const messages = stored
    .slice(0, letters.length)
    .map((message) => portable(message, { attempts: undefined, failure: undefined, again: true }));
  // A large body stays where it is, and its new entry owns it.
  const segments = letters.map(({ entry }) => entry.segment);
  const writer = new LogWriter(log, encodeSegment(newId(), messages));
  if ((await publish(writer, removal(objects, letters, segments), deadline)) !== 'committed') return undefined;
  await objects.tidy(segments);
  return letters.length;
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
