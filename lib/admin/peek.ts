import type * as z from 'zod';
import { BucketlineError } from '../core/errors.ts';
import type { peekOptionsSchema } from '../core/options.ts';
import type { PeekedMessage } from '../core/types.ts';
import { type GroupBacklog, isBlocked, PRIORITIES } from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import { groupKey, padded, partitionOf } from '../storage/layout.ts';
import type { Log } from '../storage/log.ts';
import { viewOf } from '../storage/message-view.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { LogProgress, scan } from './scan.ts';
import { survey } from './stats.ts';

/** The unfinished messages: highest priority first, then partition by partition, oldest first. It changes nothing. */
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
      logs.map(({ log, reader, tail }) => ({ log, reader, tail, progress: new LogProgress(reader, ledger) })),
    )
    .sort((a, b) => b.log.priority - a.log.priority);

  let left = options.limit;
  for (const { log, reader, tail, progress } of logs) {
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
export function offsetAfter(log: Log, after: string): number {
  if (after < cursorOf(log, 0)) return 0;
  return after.startsWith(cursorOf(log, 0).slice(0, 5)) ? Number(after.slice(5)) + 1 : Infinity;
}
