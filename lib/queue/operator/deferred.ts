import { encodeRecord } from '../../record.ts';
import type { Wait } from '../../wait.ts';
import { untilWon } from '../../znodes.ts';
import type { Op } from '../../zookeeper/index.ts';
import { newId } from '../layout.ts';
import type { Log } from '../log/log.ts';
import { LogPlacement, publish } from '../log/placement.ts';
import { encodeSegment, portable } from '../log/segment.ts';
import { objectsOf } from '../objects.ts';
import type { StoredQueue } from '../stored-queue.ts';
import { type Delayed, type LoadedTimer, load, remainder, spentObjects } from '../timers/load.ts';
import { without } from '../timers/timers.ts';

// `retry` and `skip` for the retries of a `none` queue that have been deferred to its timers. Only a timer's segment
// tells them from delayed messages, so every timer is read.

const TIMERS_PER_READ = 32;
/** A message's last error stays behind when it leaves the ledger. */
const SKIPPED = 'Skipped while it waited for a retry.';

/** Some of the retries in one timer. */
interface Deferred {
  log: Log;
  timer: LoadedTimer;
  retries: Delayed[];
}

/** Moves one deferred retry, or all, back to the log. Gives their number. */
export function retryDeferred(queue: StoredQueue, id: string | undefined): Promise<number> {
  return takeEach(queue, id, (deferred) => {
    const messages = deferred.retries.map(({ message }) => portable(message, { due: undefined }));
    const placement = new LogPlacement(deferred.log, encodeSegment(newId(), messages));
    return take(deferred, [], async (ops, wait) => (await publish(placement, ops, wait)) === 'committed');
  });
}

/** Moves a deferred retry to the dead letters, and says whether there was one. */
export async function skipDeferred(queue: StoredQueue, id: string): Promise<boolean> {
  const bury = async (deferred: Deferred): Promise<boolean> => {
    const { log, retries } = deferred;
    const message = portable((retries[0] as Delayed).message, { due: undefined });
    const { fanIn, attempts = 0 } = message.header;
    if (fanIn) await queue.context.arrive(fanIn, { failed: true, result: SKIPPED }, queue.wait());
    const facts = { partition: log.partition.index, priority: log.priority, attempts, error: SKIPPED };
    // A letter's path is never used twice. This offset is past those of its earlier letters, and before any that it gets.
    const offset = (await log.tail(queue.wait())).end - 1;
    const letter = await queue.deadLetters.prepare(message, offset, facts);
    // The letter has its own copy of a large body.
    const taken = await take(deferred, objectsOf([message]), async (ops, wait) => {
      return (await queue.commit([...(await ops()), ...letter.ops], wait)).outcome === 'committed';
    });
    if (!taken) await queue.objects.tidy(letter.objects);
    return taken;
  };
  return (await takeEach(queue, id, bury)) > 0;
}

/** Offers `move` the retries that are deferred now, timer by timer, and gives how many it took. */
async function takeEach(
  queue: StoredQueue,
  id: string | undefined,
  move: (deferred: Deferred) => Promise<boolean>,
): Promise<number> {
  if (queue.settings.ordering !== 'none') return 0;
  const wanted = ({ message: { header } }: Delayed): boolean =>
    header.again === true && (id ?? header.id) === header.id;
  const logs = (await Promise.all(queue.partitions.map((partition) => partition.logs(queue.wait())))).flat();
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
  const { arrivals } = (await timers.summary(queue.wait())).value;
  for (;;) {
    const names = (await timers.all()).filter(({ arrival }) => arrival < arrivals && !done.has(arrival));
    if (names.length === 0) return;
    while (names.length > 0) {
      const page = names.splice(0, TIMERS_PER_READ).map((name) => load(log, [name], queue.wait()));
      for (const loaded of await Promise.all(page)) yield* loaded ?? [];
    }
  }
}

/** Has `commit` take retries out of their timer, and gives up the `unused` objects. False if the timer changed first. */
async function take(
  deferred: Deferred,
  unused: string[],
  commit: (ops: () => Promise<Op[]>, wait: Wait) => Promise<boolean>,
): Promise<boolean> {
  const { log, timer, retries } = deferred;
  const { context, objects } = log.queue;
  const wait = log.queue.wait();
  const spent = retries.length === timer.waiting ? [...unused, ...spentObjects(timer)] : unused;
  const ops = async (): Promise<Op[]> => [...(await removal(deferred, wait)), ...spent.map((id) => objects.disown(id))];
  const taken = await untilWon('take a retry from the timers', wait, async () => {
    if ((await context.zookeeper.stat(timer.path, wait))?.version !== timer.version) return false;
    return (await commit(ops, wait)) || undefined;
  });
  if (taken) await objects.tidy(spent);
  return taken;
}

/** Masks the retries in their timer, which gets a new name if its first message is among them. */
async function removal({ log: { timers }, timer, retries }: Deferred, wait: Wait): Promise<Op[]> {
  const { path, version, delayed } = timer;
  const rest = delayed.filter((one) => !retries.includes(one));
  const smaller = remainder(timer, rest);
  smaller.entry.masked = [...(timer.entry.masked ?? []), ...retries.map(({ index }) => index)];
  smaller.entry.count -= retries.length;
  const renamed = rest.slice(0, 1).map((at) => ({ at, timer: smaller }));
  const change: Op[] =
    rest[0] === delayed[0]
      ? [{ op: 'set', path, version, data: encodeRecord(smaller) }]
      : [{ op: 'delete', path, version }, ...(await timers.place(renamed, wait))];
  const summary = await timers.summary(wait);
  return [...change, ...timers.changeSummary(summary, without(summary.value, rest.length > 0 ? 0 : 1, retries.length))];
}
