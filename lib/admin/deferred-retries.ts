import type { ConsumedQueue } from '../consumer/consumer.ts';
import type { Deadline } from '../core/deadline.ts';
import { encodeRecord } from '../core/record.ts';
import type { Partition } from '../ledger/partition.ts';
import { newId } from '../storage/layout.ts';
import type { Log } from '../storage/log.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { encodeSegment, objectsOf, portable } from '../storage/segment.ts';
import { BucketWriter, publish } from '../storage/segment-writer.ts';
import {
  afterTaking,
  type Delayed,
  type LoadedTimer,
  movedMessage,
  remainder,
  spentObjects,
  type TimerName,
} from '../storage/timers.ts';
import type { Op } from '../zookeeper/index.ts';
import type { Tally } from './steps.ts';

// What operators can do with the retries of a `none` queue that have been deferred to its timers.

const TIMERS_PER_READ = 32;
/** Stands in for the last error of a retry that format 1 stored without it. */
const SKIPPED = 'Skipped while it waited for a retry.';

/** Some of the retries in one timer. */
interface Deferred {
  log: Log;
  timer: LoadedTimer;
  retries: Delayed[];
}

/** Moves one deferred retry, or all, back to the log. */
export function retryDeferred(
  queue: QueueMetadata,
  partitions: Partition[],
  id: string | undefined,
  tally: Tally,
): Promise<void> {
  return takeEach(queue, partitions, id, tally, (deferred) => {
    const messages = deferred.retries.map(movedMessage);
    const writer = new BucketWriter(deferred.log, encodeSegment(newId(), messages));
    return take(deferred, 'log', async (ops, deadline) => (await publish(writer, ops, deadline)) === 'committed');
  });
}

/** Moves a deferred retry to the dead letters, and says whether there was one. */
export async function skipDeferred({ queue, partitions, endings }: ConsumedQueue, id: string): Promise<boolean> {
  const deadLetter = async (deferred: Deferred): Promise<boolean> => {
    const { log, retries } = deferred;
    const message = portable((retries[0] as Delayed).message, { due: undefined });
    const { attempts = 0, failure } = message.header;
    const facts = { partition: log.partition, priority: log.priority, attempts, error: failure?.error ?? SKIPPED };
    // A letter's path is never used twice. This offset is past those of its earlier letters, and before any that it gets.
    const offset = (await log.tail(queue.deadline())).end - 1;
    const letter = await endings.giveUp(message, offset, facts);
    const taken = await take(deferred, 'dead letters', async (ops, deadline) => {
      return (await queue.commit([...(await ops()), ...letter.ops], deadline)).outcome === 'committed';
    });
    await (taken ? letter.committed() : log.timers.objects.tidy(letter.objects));
    return taken;
  };
  const tally = { count: 0 };
  await takeEach(queue, partitions, id, tally, deadLetter);
  return tally.count > 0;
}

/** The messages in a log's timers that have been in the log before, by the arrival of their timer from `firstArrival`. */
export async function* deferredRetries(log: Log, firstArrival = 0): AsyncIterable<Delayed> {
  const done = new Set<number>();
  for await (const { arrival, delayed } of timersOf(log, done, firstArrival)) {
    done.add(arrival);
    yield* delayed.filter(({ message }) => message.header.again).sort((a, b) => a.index - b.index);
  }
}

/** Offers `move` the retries that are deferred now, timer by timer, and counts those that it takes. */
async function takeEach(
  queue: QueueMetadata,
  partitions: Partition[],
  id: string | undefined,
  tally: Tally,
  move: (deferred: Deferred) => Promise<boolean>,
): Promise<void> {
  if (queue.settings.ordering !== 'none') return;
  const wanted = ({ message: { header } }: Delayed): boolean =>
    header.again === true && (id ?? header.id) === header.id;
  const logs = (await Promise.all(partitions.map((partition) => partition.logs(queue.deadline())))).flat();
  for (const log of logs) {
    const done = new Set<number>();
    for await (const timer of timersOf(log, done)) {
      const retries = timer.delayed.filter(wanted);
      if (retries.length > 0 && !(await move({ log, timer, retries }))) continue;
      done.add(timer.arrival);
      tally.count += retries.length;
      if (id !== undefined && retries.length > 0) return;
    }
  }
}

/**
 * The timers that are there now and may hold retries, each until its arrival is in `done`: one that was changed meanwhile
 * comes again.
 */
async function* timersOf(log: Log, done: Set<number>, firstArrival = 0): AsyncIterable<LoadedTimer> {
  const { queue, timers } = log;
  const { arrivals } = (await timers.summary(queue.deadline())).value;
  const load = async (name: TimerName): Promise<LoadedTimer[]> => {
    if ((await timers.read([name], queue.deadline()))?.[0]?.entry.again === false) done.add(name.arrival);
    return done.has(name.arrival) ? [] : ((await timers.load([name], queue.deadline())) ?? []);
  };
  for (;;) {
    const names = (await timers.all())
      .filter(({ arrival }) => firstArrival <= arrival && arrival < arrivals && !done.has(arrival))
      .sort((a, b) => a.arrival - b.arrival);
    if (names.length === 0) return;
    // The first reads are small, because a listing may want only a few messages.
    for (let count = 1; names.length > 0; count = Math.min(2 * count, TIMERS_PER_READ)) {
      yield* (await Promise.all(names.splice(0, count).map(load))).flat();
    }
  }
}

/** Has `commit` take retries out of their timer. Gives false if the timer changed first. */
async function take(
  deferred: Deferred,
  to: 'log' | 'dead letters',
  commit: (ops: () => Promise<Op[]>, deadline: Deadline) => Promise<boolean>,
): Promise<boolean> {
  const { log, timer, retries } = deferred;
  const { stores } = log.queue;
  const { objects } = log.timers;
  const deadline = log.queue.deadline();
  // A dead letter has its own copy of a large body.
  const unused = to === 'log' ? [] : objectsOf(retries.map(({ message }) => message));
  const spent = retries.length === timer.waiting ? [...unused, ...spentObjects(timer)] : unused;
  const ops = async (): Promise<Op[]> => [
    ...(await removal(deferred, to === 'log', deadline)),
    ...spent.map((id) => objects.disown(id)),
  ];
  const taken = await log.queue.retryAgainstConsumers('take a retry from the timers', deadline, async () => {
    if ((await stores.zookeeper.stat(timer.path, deadline))?.version !== timer.version) return false;
    return (await commit(ops, deadline)) || undefined;
  });
  if (taken) await objects.tidy(spent);
  return taken;
}

/** Masks the retries in their timer, which gets a new name if its first message is among them. */
async function removal(
  { log: { timers }, timer, retries }: Deferred,
  toLog: boolean,
  deadline: Deadline,
): Promise<Op[]> {
  const { path, version, delayed } = timer;
  const rest = delayed.filter((one) => !retries.includes(one));
  const smaller = remainder(timer, rest);
  smaller.entry.masked = [...(timer.entry.masked ?? []), ...retries.map(({ index }) => index)];
  smaller.entry.count -= retries.length;
  const renamed = rest.slice(0, 1).map((at) => ({ at, timer: smaller }));
  const change: Op[] =
    rest[0] === delayed[0]
      ? [{ op: 'set', path, version, data: encodeRecord(smaller) }]
      : [{ op: 'delete', path, version }, ...(await timers.place(renamed, deadline))];
  const summary = await timers.summary(deadline);
  return [...change, ...timers.changeSummary(summary, afterTaking(summary.value, [[timer, retries.length]], toLog))];
}
