import type { ConsumedQueue } from '../consumer/consumer.ts';
import type { Deadline } from '../core/deadline.ts';
import { encodeRecord } from '../core/record.ts';
import type { Partition } from '../ledger/partition.ts';
import { newId } from '../storage/layout.ts';
import type { Log } from '../storage/log.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { encodeSegment, objectsOf, portable } from '../storage/segment.ts';
import { BucketWriter, publish } from '../storage/segment-writer.ts';
import { type Delayed, type LoadedTimer, movedMessage, remainder, spentObjects, without } from '../storage/timers.ts';
import type { Op } from '../zookeeper/index.ts';
import { retryOnConflict } from '../zookeeper/records.ts';

// `retry` and `skip` for the retries of a `none` queue that have been deferred to its timers. Only a timer's segment
// tells them from delayed messages, so every timer is read.

const TIMERS_PER_READ = 32;
/** Stands in for the last error of a retry that format 1 stored without it. */
const SKIPPED = 'Skipped while it waited for a retry.';

/** Some of the retries in one timer. */
interface Deferred {
  log: Log;
  timer: LoadedTimer;
  retries: Delayed[];
}

/** Moves one deferred retry, or all, back to the log. Gives their number. */
export function retryDeferred(queue: QueueMetadata, partitions: Partition[], id: string | undefined): Promise<number> {
  return takeEach(queue, partitions, id, (deferred) => {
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
  return (await takeEach(queue, partitions, id, deadLetter)) > 0;
}

/** The ids of the retries that wait in a log's timers. */
export async function deferredIds(log: Log): Promise<string[]> {
  const ids: string[] = [];
  if (!(await log.timers.summary(log.queue.deadline())).value.retries) return ids;
  const done = new Set<number>();
  for await (const { arrival, delayed } of timersOf(log, done)) {
    done.add(arrival);
    for (const { message } of delayed) if (message.header.again) ids.push(message.header.id);
  }
  return ids;
}

/** Offers `move` the retries that are deferred now, timer by timer, and gives how many it took. */
async function takeEach(
  queue: QueueMetadata,
  partitions: Partition[],
  id: string | undefined,
  move: (deferred: Deferred) => Promise<boolean>,
): Promise<number> {
  if (queue.settings.ordering !== 'none') return 0;
  const wanted = ({ message: { header } }: Delayed): boolean =>
    header.again === true && (id ?? header.id) === header.id;
  const logs = (await Promise.all(partitions.map((partition) => partition.logs(queue.deadline())))).flat();
  let count = 0;
  for (const log of logs) {
    const done = new Set<number>();
    for await (const timer of timersOf(log, done)) {
      const retries = timer.delayed.filter(wanted);
      if (retries.length > 0 && !(await move({ log, timer, retries }))) continue;
      done.add(timer.arrival);
      count += retries.length;
      if (id !== undefined && count > 0) return count;
    }
  }
  return count;
}

/** The timers that are there now, each until its arrival is in `done`: one that was changed meanwhile comes again. */
async function* timersOf(log: Log, done: ReadonlySet<number>): AsyncIterable<LoadedTimer> {
  const { queue, timers } = log;
  const { arrivals } = (await timers.summary(queue.deadline())).value;
  for (;;) {
    const names = (await timers.all()).filter(({ arrival }) => arrival < arrivals && !done.has(arrival));
    if (names.length === 0) return;
    while (names.length > 0) {
      const page = names.splice(0, TIMERS_PER_READ).map((name) => timers.load([name], queue.deadline()));
      for (const loaded of await Promise.all(page)) yield* loaded ?? [];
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
  const taken = await retryOnConflict('take a retry from the timers', deadline, async () => {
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
  return [...change, ...timers.changeSummary(summary, without(summary.value, [[timer, retries.length]], toLog))];
}
