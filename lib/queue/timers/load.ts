import type { Wait } from '../../wait.ts';
import { readRecord } from '../../znodes.ts';
import { type Entry, readEntry } from '../log/entry.ts';
import type { Log } from '../log/log.ts';
import type { StoredMessage } from '../log/segment.ts';
import { objectsOf } from '../objects.ts';
import { compareDue, type Due, type Timer, type TimerName } from './timers.ts';

const BYTES_PER_LOAD = 16 * 1024 * 1024;

export interface Delayed extends Due {
  message: StoredMessage;
}

interface FoundTimer extends TimerName, Timer {
  version: number;
}

export interface LoadedTimer extends FoundTimer {
  /** Its messages that have not moved, in order. */
  delayed: Delayed[];
}

/** Gives nothing if one of them has been taken away since it was listed. */
export async function readTimers(log: Log, names: TimerName[], wait: Wait): Promise<FoundTimer[] | undefined> {
  const { zookeeper } = log.queue.context;
  const records = await Promise.all(names.map(({ path }) => readRecord<Timer>(zookeeper, path, wait)));
  const timers = names.flatMap((name, index) => {
    const record = records[index];
    return record ? { ...name, ...record.value, version: record.version } : [];
  });
  return timers.length === names.length ? timers : undefined;
}

/** The first of some timers with their messages, as many as memory allows. Nothing, if one has been taken away. */
export async function load(log: Log, names: TimerName[], wait: Wait): Promise<LoadedTimer[] | undefined> {
  const { context, objects } = log.queue;
  let bytes = 0;
  const timers = (await readTimers(log, names, wait))?.filter(({ entry }) => {
    bytes += entry.bytes;
    return bytes <= BYTES_PER_LOAD;
  });
  const withMessages = async (timer: FoundTimer): Promise<LoadedTimer> => {
    const messages = await readEntry(timer.entry, context.payloads, objects.key(timer.entry.segment), wait);
    const all = placesIn(timer.entry).map((index, nth) => {
      const message = messages[nth] as StoredMessage;
      return { message, due: message.header.due ?? timer.due, arrival: timer.arrival, index };
    });
    return { ...timer, delayed: all.sort(compareDue).slice(-timer.waiting) };
  };
  return timers && Promise.all(timers.map(withMessages));
}

/** A timer once only `rest` is left in it. The large bodies of the others have gone with their messages. */
export function remainder({ entry, delayed }: LoadedTimer, rest: Delayed[]): Timer {
  const staying = new Set(rest);
  const gone = new Set(objectsOf(delayed.filter((one) => !staying.has(one)).map(({ message }) => message)));
  const objects = entry.objects?.filter((id) => !gone.has(id));
  return { entry: { ...entry, objects: objects?.length ? objects : undefined }, waiting: rest.length };
}

/** What a timer owns. */
export function ownedObjects({ entry: { inline, segment, objects = [] } }: Timer): string[] {
  return inline === undefined ? [segment, ...objects] : objects;
}

/** What a timer still owns when all its messages have left: its segment, and if that was lost, their large bodies. */
export function spentObjects(timer: LoadedTimer): string[] {
  return ownedObjects(remainder(timer, []));
}

/** Where in their segment the messages that count are. */
function placesIn({ count, masked = [] }: Entry): number[] {
  const skipped = new Set(masked);
  return Array.from({ length: count + masked.length }, (_, place) => place).filter((place) => !skipped.has(place));
}
