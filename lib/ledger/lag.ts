import type { Settings } from '../core/settings.ts';
import { type LogReader, MESSAGE_BYTES } from '../storage/log/log-reader.ts';
import { frontierOf, isSolo, type Ledger } from './ledger.ts';

// How far groups are behind the frontier, and when that calls for copies of their messages.

export const COPYING = {
  /** Groups that are this far behind the frontier are copied. It is well within the cache, which so serves the copy. */
  lagBytes: 12 * 1024 * 1024,
  /** One run is sorted in memory. */
  runBytes: 12 * 1024 * 1024,
  messagesPerLookUp: 2000,
  messagesPerRun: 200_000,
  /** The search for another group takes this long to draw `lagBytes` ahead of groups that stand still. */
  leadMs: 1000,
};

/** The part of a log through which several groups would each have to search. */
export interface Lag {
  from: number;
  to: number;
  /** How many messages make up `COPYING.lagBytes`. */
  window: number;
}

/** A lag is copied only once it spans `COPYING.lagBytes` of the log. */
export function isWorthCopying({ from, to, window }: Lag): boolean {
  return to - from >= window;
}

/** Whether some backlogs may have to search for their messages among those of other groups. */
export function hasScatteredBacklogs({ backlogs, parked }: Ledger, { ordering }: Settings): boolean {
  if (ordering !== 'none') return ordering === 'group';
  return parked.held > 0 || backlogs.some((backlog) => !isSolo(backlog));
}

/** How many messages at the frontier make up `COPYING.lagBytes`, if their groups are mixed. */
function windowOf(ledger: Ledger, reader: LogReader): number | undefined {
  const { priority, queue } = reader.log;
  const frontier = frontierOf(ledger, priority);
  if (!hasScatteredBacklogs(ledger, queue.settings)) return undefined;
  const entry = (reader.index.known(frontier - 1) ?? reader.index.known(frontier))?.entry;
  // A segment of one group is read by that group alone.
  if (!entry || entry.groups?.length === 1) return undefined;
  return Math.ceil(COPYING.lagBytes / (entry.bytes / entry.count + MESSAGE_BYTES));
}

/**
 * How far the frontier may go in a change, given the time since the last. With more slots than groups it runs ahead to find
 * another, and those that it leaves behind are copied. So it starts slowly, and groups that can keep up are never left.
 */
export function horizonOf(ledger: Ledger, reader: LogReader, elapsedMs: number): number {
  const window = windowOf(ledger, reader);
  if (window === undefined) return Infinity;
  const { priority } = reader.log;
  const frontier = frontierOf(ledger, priority);
  let rear = frontier;
  for (const { priority: own, first, failed, heldUntil } of ledger.backlogs)
    if (own === priority && !failed && heldUntil === 0) rear = Math.min(rear, first);
  if (frontier - rear >= window) return Infinity;
  return Math.max(rear + window / 4, frontier + 1 + (window * elapsedMs) / COPYING.leadMs);
}

/** The offsets that groups far behind the frontier still need from the log, if there are several such groups. */
export function lagOf(ledger: Ledger, reader: LogReader): Lag | undefined {
  const window = windowOf(ledger, reader);
  if (window === undefined) return undefined;
  const { priority } = reader.log;
  const frontier = frontierOf(ledger, priority);
  const copiedTo = ledger.copiedTo[priority] ?? 0;
  const isBehind = ({ first, last }: { first: number; last: number }): boolean =>
    first < frontier - window && last >= copiedTo;
  const behind: { first: number; last: number }[] = ledger.backlogs.filter(
    (backlog) => backlog.priority === priority && isBehind(backlog),
  );
  const parked = ledger.parked.logs[priority];
  if (parked && isBehind(parked)) behind.push(parked);
  else if (behind.length < 2) return undefined;
  const from = Math.max(
    copiedTo,
    behind.reduce((lowest, { first }) => Math.min(lowest, first), Infinity),
  );
  return { from, to: behind.reduce((highest, { last }) => Math.max(highest, last + 1), 0), window };
}
