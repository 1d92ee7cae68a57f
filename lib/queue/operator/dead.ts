import { BucketlineError } from '../../errors.ts';
import { quote } from '../../input.ts';
import { untilWon } from '../../znodes.ts';
import type { Op } from '../../zookeeper/index.ts';
import type { NamedLetter } from '../dead-letters.ts';
import { recordEvent } from '../history.ts';
import { newId } from '../layout.ts';
import { LogPlacement, publish } from '../log/placement.ts';
import { countThatFit, encodeSegment, portable } from '../log/segment.ts';
import { viewOf } from '../message.ts';
import type { Partition } from '../partition.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { DeadLetter } from '../types.ts';
import { parseCursor } from './cursor.ts';

const PER_READ = 50;

/** In the order in which they stood in the log. */
export async function* deadLetters(queue: StoredQueue, after: string | undefined): AsyncIterable<DeadLetter> {
  const start = parseCursor(after, /^\d{16}\.\d+\.\d_/);
  const store = queue.deadLetters;
  const names = (await store.names(queue.wait())).filter((name) => name > start);
  while (names.length > 0) {
    const letters = await store.read(names.splice(0, PER_READ), queue.wait());
    yield* await Promise.all(
      letters.map(async (letter) => {
        const { name: cursor, priority, attempts, error, entry } = letter;
        const view = viewOf(queue, priority, await store.message(letter, queue.wait()));
        return { ...view, cursor, attempts, error, failedAt: new Date(entry.at) };
      }),
    );
  }
}

/** Appends dead letters to their logs, under their own ids and with no attempt used. Gives their number. */
export async function redrive(queue: StoredQueue, id: string | undefined): Promise<number> {
  const names = await namesOf(queue, id);
  let count = 0;
  while (names.length > 0) {
    const page = names.splice(0, PER_READ);
    const redriveNext = async (): Promise<number | undefined> => {
      // Each round reads again, so one that another caller took is simply no longer there.
      const letters = await queue.deadLetters.read(page, queue.wait());
      const [first] = letters;
      if (!first) return 0;
      const ofOneLog = letters.filter(
        ({ partition, priority }) => partition === first.partition && priority === first.priority,
      );
      return redriveSome(queue.partitions[first.partition] as Partition, first.priority, ofOneLog);
    };
    for (let moved = Infinity; moved > 0; count += moved) {
      moved = await untilWon('redrive dead letters', queue.wait(), redriveNext);
    }
  }
  if (count > 0) await recordEvent(queue, 'redrive', id ?? `${count} messages`);
  return count;
}

export async function discard(queue: StoredQueue, id: string): Promise<void> {
  const names = await namesOf(queue, id);
  const wait = queue.wait();
  const objects = await untilWon('discard a dead letter', wait, async () => {
    const letters = await queue.deadLetters.read(names, wait);
    if (letters.length === 0) throw noSuchLetter(queue, id);
    const owned = letters.flatMap(({ entry }) => [entry.segment, ...(entry.objects ?? [])]);
    return (await queue.commit(removal(queue, letters, owned), wait)).outcome === 'committed' ? owned : undefined;
  });
  await queue.objects.tidy(objects);
  await recordEvent(queue, 'discard', id);
}

/** Gives how many of the first letters it moved, or nothing if another caller came first. */
async function redriveSome(partition: Partition, priority: number, all: NamedLetter[]): Promise<number | undefined> {
  const { queue } = partition;
  const wait = queue.wait();
  const stored = await Promise.all(all.map((letter) => queue.deadLetters.message(letter, wait)));
  const letters = all.slice(0, countThatFit(stored));
  const messages = stored
    .slice(0, letters.length)
    .map((message) => portable(message, { attempts: undefined, again: true }));
  // A large body stays where it is, and its new entry owns it.
  const segments = letters.map(({ entry }) => entry.segment);
  const placement = new LogPlacement(partition.log(priority), encodeSegment(newId(), messages));
  if ((await publish(placement, removal(queue, letters, segments), wait)) !== 'committed') return undefined;
  await queue.objects.tidy(segments);
  return letters.length;
}

function removal({ objects }: StoredQueue, letters: NamedLetter[], disowned: string[]): Op[] {
  return [...letters.map(({ path }): Op => ({ op: 'delete', path })), ...disowned.map((id) => objects.disown(id))];
}

async function namesOf(queue: StoredQueue, id: string | undefined): Promise<string[]> {
  const names = await queue.deadLetters.names(queue.wait(), id);
  if (names.length > 0 || id === undefined) return names;
  throw noSuchLetter(queue, id);
}

function noSuchLetter({ name }: StoredQueue, id: string): BucketlineError {
  return new BucketlineError(
    'NOT_FOUND',
    `Queue ${quote(name)} has no dead letter ${quote(id)}. "bucketline dead-letters ${name}" lists those it has.`,
  );
}
