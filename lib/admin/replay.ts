import { BucketlineError } from '../core/errors.ts';
import type { ReplayOptions } from '../core/options.ts';
import { LogProgress } from '../ledger/log-progress.ts';
import type { Partition } from '../ledger/partition.ts';
import type { Backlogs } from '../ledger/store.ts';
import { recordAction } from '../storage/history.ts';
import type { Entry } from '../storage/log/entry.ts';
import type { Log } from '../storage/log/log.ts';
import type { Located, LogReader } from '../storage/log/log-reader.ts';
import { LogWriter } from '../storage/log/log-writer.ts';
import { readRemovals, removedAmong } from '../storage/log/removals.ts';
import { publish } from '../storage/log/segment-writer.ts';
import { fromOrigin } from '../storage/log/timers.ts';
import { newStem } from '../storage/messages/message-id.ts';
import type { Objects } from '../storage/messages/objects.ts';
import {
  afresh,
  corruption,
  countThatFit,
  encodeSegment,
  isIntact,
  messageId,
  objectsOf,
  portable,
  type StoredMessage,
} from '../storage/messages/segment.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { inSteps, type Tally } from './steps.ts';
import type { StoredQueue } from './stored-queue.ts';

/** Each copied body holds an intent until its segment is stored. */
const OBJECTS_PER_SEGMENT = 20;
/** A message's time and its entry's are separate readings of ZooKeeper's clock, so the first may be the later. */
const CLOCK_SLACK_MS = 60_000;

/** Appends copies of retained, finished messages to their logs, under new ids. Gives their number, as a dry run does too. */
export async function replay(
  { queue, partitions, deadLetters, objects }: StoredQueue,
  options: ReplayOptions,
): Promise<number> {
  const { signal, onProgress, dryRun } = options;
  if (options.since && options.until && options.since > options.until) {
    throw new BucketlineError('INVALID_INPUT', '"since" is later than "until".');
  }
  const replayLog = async (log: Log, segments: AsyncIterable<StoredMessage[]>, tally: Tally): Promise<void> => {
    const pending: StoredMessage[] = [];
    const flush = async (): Promise<void> => {
      const count = dryRun ? pending.length : await appendCopies(log, objects, pending, signal);
      if (count === 0) throw stoppedAt(queue, pending[0] as StoredMessage, tally.count);
      tally.count += pending.splice(0, count).length;
      onProgress?.(tally.count);
    };
    for await (const messages of segments) {
      signal?.throwIfAborted();
      pending.push(...messages);
      while (countThatFit(pending) < pending.length) await flush();
    }
    while (pending.length > 0) await flush();
  };

  const replayAll = async (tally: Tally): Promise<void> => {
    const surveys = await Promise.all(partitions.map(({ ledger }) => ledger.readWith('all', queue.deadline(signal))));
    // Messages move from the ledger to the dead letters, the log and the removals, so in that order none is missed.
    const dead = new Set(await deadLetters.ids(signal));
    for (const partition of partitions) {
      for (const log of await partition.logs(queue.deadline(signal))) {
        const reader = partition.reader(log.priority);
        const progress = new LogProgress(reader, surveys[partition.index] as Backlogs);
        await replayLog(log, finishedMessages(partition, reader, progress, dead, options), tally);
      }
    }
  };

  if (dryRun) {
    const tally = { count: 0 };
    await replayAll(tally);
    return tally.count;
  }
  const replayed = await inSteps('replay', (tally) => queue.whileSuspended('retention', () => replayAll(tally)));
  await recordAction(queue, 'replay', `${replayed} messages`);
  return replayed;
}

/**
 * The messages of a log that the options choose and a handler has finished, once each. A message that was redriven
 * has several places in the log, and the last of them tells what became of it. Each comes with the time when it joined
 * the log as its `at`.
 */
async function* finishedMessages(
  partition: Partition,
  reader: LogReader,
  progress: LogProgress,
  dead: ReadonlySet<string>,
  { group, finishedSince, ...times }: ReplayOptions,
): AsyncIterable<StoredMessage[]> {
  const { log } = reader;
  const { queue } = log;
  const [since, until] = [
    times.since ? queue.clock.timeOf(times.since) : 0,
    times.until ? queue.clock.timeOf(times.until) : Infinity,
  ];
  const excluded = new Set<string>();
  const [first, { end }] = await Promise.all([log.firstRetained(queue.deadline()), log.tail(queue.deadline())]);
  const removedIn = removedAmong(await readRemovals(partition), log.priority);
  const { ledger } = await partition.ledger.read(queue.deadline());
  const earlier =
    finishedSince &&
    new LogProgress(reader, await partition.ledger.notes.unfinishedAt(queue.clock.timeOf(finishedSince), ledger));

  const finishedAmong = async (segment: Located[]): Promise<Located[]> => {
    const removed = removedIn(segment);
    const offsets = segment.map(({ offset }) => offset);
    const cancelled = await partition.cancelledAmong(log.priority, offsets, queue.deadline());
    return segment.filter((located) => {
      const { offset, message } = located;
      const isGone = removed.has(located) || cancelled.has(offset) || dead.has(message.header.id);
      return offset < progress.frontier && !progress.backlogOf(located) && !isGone;
    });
  };
  const isInTime = (located: Located): boolean =>
    !earlier || located.offset >= earlier.frontier || earlier.backlogOf(located) !== undefined;
  const isRecent = (entry: Entry): boolean => entry.at >= since - CLOCK_SLACK_MS;

  const finishedLater = new Set<string>();
  for await (const segment of reader.scan(first, end, (entry) => entry.again !== false && isRecent(entry))) {
    const finished = new Set(await finishedAmong(segment));
    for (const located of segment.filter(({ message: { header } }) => header.again && !header.replayed)) {
      const { id } = located.message.header;
      const isFinished = finished.has(located) && !isReplayed(located) && isInTime(located);
      (isFinished ? finishedLater : excluded).add(id);
      if (isFinished) excluded.delete(id);
    }
  }

  for await (const segment of reader.scan(first, Math.min(progress.frontier, end), isRecent)) {
    const chosen = (await finishedAmong(segment)).filter((located) => {
      const { id, group: its } = located.message.header;
      const joinedAt = joinTime(located);
      if (isReplayed(located) || excluded.has(id) || (finishedLater.has(id) && !isIntact(located.message)))
        return false;
      if (joinedAt < since || joinedAt > until || (group !== undefined && its !== group)) return false;
      if (!finishedLater.has(id)) return isInTime(located);
      excluded.add(id);
      return true;
    });
    const read = async (located: Located): Promise<StoredMessage> =>
      portable(await fromOrigin(queue, located.message, queue.deadline()), { at: joinTime(located) });
    yield await Promise.all(chosen.map(read));
  }
}

/** Format 1 has no flag for the copy that a replay made, but only such a copy is `again` in its first segment. */
function isReplayed({ message: { header }, entry }: Located): boolean {
  return header.replayed ?? (header.again === true && header.id.startsWith(entry?.segment ?? '-'));
}

/** A message that was first stored in another segment joined the log when this one did. */
function joinTime({ message: { header }, entry }: Located): number {
  return !entry || header.id.startsWith(entry.segment) ? header.at : entry.at;
}

/** Stores one segment's worth from the front of `pending`, up to any that cannot be copied whole. Gives their number. */
async function appendCopies(
  log: Log,
  objects: Objects,
  pending: StoredMessage[],
  signal?: AbortSignal,
): Promise<number> {
  const { queue } = log;
  const at = (await queue.stores.zookeeper.clock(queue.deadline(signal))).latest();
  const id = newStem(log, at)(at);
  const copies: StoredMessage[] = [];
  await using copier = objects.copier(signal);
  for (let large = 0, fit = countThatFit(pending); copies.length < fit && large < OBJECTS_PER_SEGMENT; ) {
    const copy = await copier.duplicate(pending[copies.length] as StoredMessage);
    if (!isIntact(copy)) {
      await objects.tidy(objectsOf([copy]));
      break;
    }
    if (copy.header.object !== undefined) large++;
    copies.push(
      afresh(copy, { id: messageId(id, copies.length), at, fanIn: undefined, replayed: true, moved: undefined }),
    );
  }
  if (copies.length === 0) return 0;

  const adoptions = objectsOf(copies).map((object) => objects.adopt(object));
  const writer = new LogWriter(log, encodeSegment(id, copies), at);
  if ((await publish(writer, adoptions, queue.deadline(signal))) === 'committed') return copies.length;
  throw new BucketlineError('UNAVAILABLE', 'The replay took so long to copy large bodies that the copies expired.');
}

function stoppedAt({ clock }: QueueMetadata, { header }: StoredMessage, replayed: number): BucketlineError {
  const when = clock.dateOf(header.at).toISOString();
  return new BucketlineError(
    'CORRUPT_PAYLOAD',
    `${corruption(header).message} The replay stopped after ${replayed} messages. To go on, replay since just after ${when}.`,
  );
}
