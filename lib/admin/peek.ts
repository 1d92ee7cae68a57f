import type * as z from 'zod';
import { BucketlineError } from '../core/errors.ts';
import { LIMITS } from '../core/limits.ts';
import type { peekOptionsSchema } from '../core/options.ts';
import type { PeekedMessage } from '../core/types.ts';
import { type GroupBacklog, isBlocked, PRIORITIES } from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import { groupKey, padded, partitionOf } from '../storage/layout.ts';
import type { Log } from '../storage/log.ts';
import { viewOf } from '../storage/message-view.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { deferredRetries } from './deferred-retries.ts';
import { LogProgress, scan } from './scan.ts';
import { survey } from './stats.ts';

/** In a cursor, the retries that wait in a log's timers take the offsets from here on, which no log reaches. */
const DEFERRED_OFFSET = 8e15;

/** The unfinished messages: highest priority first, then partition by partition, in the order of the log. */
export async function* peek(
  queue: QueueMetadata,
  partitions: Partition[],
  options: z.output<typeof peekOptionsSchema>,
): AsyncIterable<PeekedMessage> {
  const { group } = options;
  const after = parseCursor(options.after);
  const routed = queue.settings.ordering === 'group' ? group : undefined;
  const logs = (await survey(partitions, queue.deadline()))
    .filter(({ partition }) => routed === undefined || partition.index === partitionOf(routed, partitions.length))
    .flatMap(({ logs, ledger }) =>
      logs.map(({ log, reader, tail, timers }) => ({
        log,
        reader,
        tail,
        timers,
        progress: new LogProgress(reader, ledger),
      })),
    )
    .sort((a, b) => b.log.priority - a.log.priority);

  let left = options.limit;
  for (const { log, reader, tail, timers, progress } of logs) {
    for (const [from, to] of progress.ranges(tail.end, routed && groupKey(routed))) {
      for await (const segment of scan(reader, Math.max(from, offsetAfter(log, after)), to)) {
        for (const located of segment) {
          const { offset, message } = located;
          const backlog = progress.backlogOf(located);
          if ((offset < progress.frontier && !backlog) || (group !== undefined && message.header.group !== group))
            continue;
          const attempts = (message.header.attempts ?? 0) + (backlog?.first === offset ? backlog.attempts : 0);
          const state = stateOf(queue, backlog, offset);
          yield { ...viewOf(queue, log.priority, message), cursor: cursorOf(log, offset), state, attempts };
          if (--left === 0) return;
        }
      }
    }
    if (!timers.retries) continue;
    let next = Math.max(DEFERRED_OFFSET, offsetAfter(log, after));
    if (next === Infinity) continue;
    const firstArrival = Math.floor((next - DEFERRED_OFFSET) / LIMITS.segmentMessages);
    for await (const { message, arrival, index } of deferredRetries(log, firstArrival)) {
      const offset = DEFERRED_OFFSET + arrival * LIMITS.segmentMessages + index;
      const { attempts = 0, group: its } = message.header;
      if (offset < next || (group ?? its) !== its) continue;
      yield { ...viewOf(queue, log.priority, message), cursor: cursorOf(log, offset), state: 'retrying', attempts };
      if (--left === 0) return;
      next = offset + 1;
    }
  }
}

function stateOf(
  { settings }: QueueMetadata,
  backlog: GroupBacklog | undefined,
  offset: number,
): PeekedMessage['state'] {
  if (backlog?.lease && offset <= backlog.lease.last) return 'in-flight';
  if (backlog?.first !== offset || !backlog.failed) return 'waiting';
  return isBlocked(backlog, settings) ? 'blocked' : 'retrying';
}

/** A message's place in a listing. Cursors sort as listings do: by priority, highest first, then partition and offset. */
export function cursorOf({ priority, partition }: Log, offset: number): string {
  return `${PRIORITIES - 1 - priority}.${padded(partition, 2)}.${padded(offset, 16)}`;
}

export function parseCursor(after: string | undefined, form = /^\d\.\d{2}\.\d{16}$/): string {
  if (after === undefined || form.test(after)) return after ?? '';
  throw new BucketlineError('INVALID_INPUT', 'Invalid "after": give the "cursor" of an item in the same listing.');
}

/** The first offset of a log that comes after a cursor. */
function offsetAfter(log: Log, after: string): number {
  if (after < cursorOf(log, 0)) return 0;
  return after.startsWith(cursorOf(log, 0).slice(0, 5)) ? Number(after.slice(5)) + 1 : Infinity;
}
