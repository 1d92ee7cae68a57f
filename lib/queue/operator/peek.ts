import type * as z from 'zod';
import { groupKey, partitionOf } from '../layout.ts';
import { isBlocked, type Lag } from '../ledger/ledger.ts';
import { viewOf } from '../message.ts';
import type { peekOptionsSchema } from '../options.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { PeekedMessage } from '../types.ts';
import { cursorOf, offsetAfter, parseCursor } from './cursor.ts';
import { Progress, scan } from './scan.ts';
import { survey } from './survey.ts';

/** The unfinished messages: highest priority first, then partition by partition, oldest first. It changes nothing. */
export async function* peek(
  queue: StoredQueue,
  options: z.output<typeof peekOptionsSchema>,
): AsyncIterable<PeekedMessage> {
  const { group } = options;
  const after = parseCursor(options.after);
  const routed = queue.settings.ordering === 'group' ? group : undefined;
  const logs = (await survey(queue, queue.wait()))
    .filter(({ partition }) => routed === undefined || partition.index === partitionOf(routed, queue.partitions.length))
    .flatMap(({ logs, ledger }) => logs.map(({ log, tail }) => ({ log, tail, progress: new Progress(log, ledger) })))
    .sort((a, b) => b.log.priority - a.log.priority);

  let left = options.limit;
  for (const { log, tail, progress } of logs) {
    for (const [from, to] of progress.ranges(tail.end, routed && groupKey(routed))) {
      for await (const segment of scan(log, Math.max(from, offsetAfter(log, after)), to)) {
        for (const located of segment) {
          const { offset, message } = located;
          const lag = progress.lagOf(located);
          if ((offset < progress.frontier && !lag) || (group !== undefined && message.header.group !== group)) continue;
          const attempts = (message.header.attempts ?? 0) + (lag?.first === offset ? lag.attempts : 0);
          const state = stateOf(queue, lag, offset);
          yield { ...viewOf(queue, log.priority, message), cursor: cursorOf(log, offset), state, attempts };
          if (--left === 0) return;
        }
      }
    }
  }
}

function stateOf({ settings }: StoredQueue, lag: Lag | undefined, offset: number): PeekedMessage['state'] {
  if (lag?.lease && offset <= lag.lease.last) return 'in-flight';
  if (lag?.first !== offset || !lag.failed) return 'waiting';
  return isBlocked(lag, settings) ? 'blocked' : 'retrying';
}
