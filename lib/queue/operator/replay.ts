import { BucketlineError } from '../../errors.ts';
import { idOf } from '../dead-letters.ts';
import { recordEvent } from '../history.ts';
import { newId } from '../layout.ts';
import { LIMITS } from '../limits.ts';
import type { Log } from '../log/log.ts';
import { LogPlacement, publish } from '../log/placement.ts';
import { corruption, countThatFit, encodeSegment, isIntact, messageId, type StoredMessage } from '../log/segment.ts';
import { objectsOf } from '../objects.ts';
import type { ReplayOptions } from '../options.ts';
import type { StoredQueue } from '../stored-queue.ts';
import { type Located, Progress, scan } from './scan.ts';
import { survey } from './survey.ts';

/** Each copied body holds an intent until its segment is stored. */
const OBJECTS_PER_SEGMENT = 20;

/** Appends copies of retained, finished messages to their logs, under new ids. Gives their number. */
export async function replay(queue: StoredQueue, options: ReplayOptions): Promise<number> {
  const { group, signal, onProgress } = options;
  const [since, until] = [options.since?.getTime() ?? 0, options.until?.getTime() ?? Infinity];
  if (since > until) throw new BucketlineError('INVALID_INPUT', '"since" is later than "until".');
  const surveys = await survey(queue, queue.wait(signal));
  const dead = new Set((await queue.deadLetters.names(queue.wait(signal))).map(idOf));
  let replayed = 0;

  const replayLog = async (log: Log, progress: Progress): Promise<void> => {
    const wanted = (located: Located): boolean => {
      const { id, at, again, group: its } = located.message.header;
      const finished = !progress.lagOf(located) && !dead.has(id);
      return finished && !again && at >= since && at <= until && (group === undefined || its === group);
    };
    const pending: StoredMessage[] = [];
    const flush = async (): Promise<void> => {
      replayed += await appendCopies(log, pending, signal);
      onProgress?.(replayed);
    };
    for await (const segment of scan(log, await firstRetained(log), progress.frontier, since)) {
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
  for (const { logs, ledger } of surveys) for (const { log } of logs) await replayLog(log, new Progress(log, ledger));
  await recordEvent(queue, 'replay', `${replayed} messages`);
  return replayed;
}

/** Takes one segment's worth from the front of `pending`. */
async function appendCopies(log: Log, pending: StoredMessage[], signal?: AbortSignal): Promise<number> {
  const { queue } = log;
  const id = newId();
  const copies: StoredMessage[] = [];
  const at = queue.clock.latest();
  for (let objects = 0, fit = countThatFit(pending); copies.length < fit && objects < OBJECTS_PER_SEGMENT; ) {
    const { header, body } = await queue.objects.duplicate(pending[copies.length] as StoredMessage, signal);
    if (header.object !== undefined) objects++;
    copies.push({ header: { ...header, id: messageId(id, copies.length), at, fanIn: undefined, again: true }, body });
  }
  const adoptions = objectsOf(copies).map((object) => queue.objects.adopt(object));
  if (
    (await publish(new LogPlacement(log, encodeSegment(id, copies)), adoptions, queue.wait(signal))) !== 'committed'
  ) {
    throw new BucketlineError('UNAVAILABLE', 'The replay took so long to copy large bodies that the copies expired.');
  }
  return pending.splice(0, copies.length).length;
}

async function firstRetained(log: Log): Promise<number> {
  for (const wait = log.queue.wait(); ; ) {
    const bucket = await log.bucket((await log.head(wait)).value.first, wait);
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
