import { BucketlineError } from '../core/errors.ts';
import { LIMITS } from '../core/limits.ts';
import type { ReplayOptions } from '../core/options.ts';
import type { Partition } from '../ledger/partition.ts';
import type { DeadLetters } from '../storage/dead-letters.ts';
import { idOf } from '../storage/dead-letters.ts';
import { recordEvent } from '../storage/history.ts';
import { newId } from '../storage/layout.ts';
import type { Log } from '../storage/log.ts';
import type { LogReader } from '../storage/log-reader.ts';
import { LogWriter } from '../storage/log-writer.ts';
import type { Objects } from '../storage/objects.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import {
  corruption,
  countThatFit,
  encodeSegment,
  isIntact,
  messageId,
  objectsOf,
  type StoredMessage,
} from '../storage/segment.ts';
import { publish } from '../storage/segment-writer.ts';
import { type Located, LogProgress, scan } from './scan.ts';
import { survey } from './stats.ts';

/** Each copied body holds an intent until its segment is stored. */
const OBJECTS_PER_SEGMENT = 20;

interface ReplayedQueue {
  queue: QueueMetadata;
  partitions: Partition[];
  deadLetters: DeadLetters;
  objects: Objects;
}

/** Appends copies of retained, finished messages to their logs, under new ids. Gives their number. */
export async function replay(
  { queue, partitions, deadLetters, objects }: ReplayedQueue,
  options: ReplayOptions,
): Promise<number> {
  const { group, signal, onProgress } = options;
  const [since, until] = [options.since?.getTime() ?? 0, options.until?.getTime() ?? Infinity];
  if (since > until) throw new BucketlineError('INVALID_INPUT', '"since" is later than "until".');
  const surveys = await survey(partitions, queue.deadline(signal));
  const dead = new Set((await deadLetters.names(queue.deadline(signal))).map(idOf));
  let replayed = 0;

  const replayLog = async (reader: LogReader, progress: LogProgress): Promise<void> => {
    const { log } = reader;
    const wanted = (located: Located): boolean => {
      const { id, at, again, group: its } = located.message.header;
      const finished = !progress.backlogOf(located) && !dead.has(id);
      return finished && !again && at >= since && at <= until && (group === undefined || its === group);
    };
    const pending: StoredMessage[] = [];
    const flush = async (): Promise<void> => {
      replayed += await appendCopies(log, objects, pending, signal);
      onProgress?.(replayed);
    };
    for await (const segment of scan(reader, await firstRetained(log), progress.frontier, since)) {
      signal?.throwIfAborted();
      for (const { offset, message } of segment.filter(wanted)) {
        if (isIntact(message)) pending.push(message);
        // The sweeper may be deleting just behind the scan.
        else if (offset >= (await firstRetained(log))) {
          while (pending.length > 0) await flush();
          throw stoppedAt(message, replayed);
        }
      }
      while (countThatFit(pending) < pending.length || pending.length >= LIMITS.segmentMessages) await flush();
    }
    while (pending.length > 0) await flush();
  };
  for (const { logs, ledger } of surveys)
    for (const { reader } of logs) await replayLog(reader, new LogProgress(reader, ledger));
  await recordEvent(queue, 'replay', `${replayed} messages`);
  return replayed;
}

/** Takes one segment's worth from the front of `pending`. */
async function appendCopies(
  log: Log,
  objects: Objects,
  pending: StoredMessage[],
  signal?: AbortSignal,
): Promise<number> {
  const { queue } = log;
  const id = newId();
  const copies: StoredMessage[] = [];
  const at = queue.clock.latest();
  for (let large = 0, fit = countThatFit(pending); copies.length < fit && large < OBJECTS_PER_SEGMENT; ) {
    const { header, body } = await objects.duplicate(pending[copies.length] as StoredMessage, signal);
    if (header.object !== undefined) large++;
    copies.push({ header: { ...header, id: messageId(id, copies.length), at, fanIn: undefined, again: true }, body });
  }
  const adoptions = objectsOf(copies).map((object) => objects.adopt(object));
  if (
    (await publish(new LogWriter(log, encodeSegment(id, copies)), adoptions, queue.deadline(signal))) !== 'committed'
  ) {
    throw new BucketlineError('UNAVAILABLE', 'The replay took so long to copy large bodies that the copies expired.');
  }
  return pending.splice(0, copies.length).length;
}

async function firstRetained(log: Log): Promise<number> {
  for (const deadline = log.queue.deadline(); ; ) {
    const bucket = await log.bucket((await log.head(deadline)).value.first, deadline);
    if (bucket) return bucket.value.offset;
  }
}

function stoppedAt({ header }: StoredMessage, replayed: number): BucketlineError {
  const when = new Date(header.at).toISOString();
  return new BucketlineError(
    'CORRUPT_PAYLOAD',
    `${corruption(header).message} The replay stopped after ${replayed} messages. To go on, replay since just after ${when}.`,
  );
}
