import type { Command } from 'commander';
import type { Stats } from '../../core/types.ts';
import { eachQueue } from '../../library/each-queue.ts';
import type { Line } from '../../library/line.ts';
import type { Queue } from '../../library/queue.ts';
import { withLine, withQueue } from '../connection.ts';
import { printListing } from '../listings.ts';
import { type Cell, examples, report, table } from '../output.ts';
import { formatAge } from '../values.ts';

type NamedStats = Stats & { name: string };

export function registerStats(program: Command): void {
  program
    .command('stats [queue]')
    .description('Count the messages of one queue, or of all')
    .option('--json', 'print JSON')
    .addHelpText('after', examples('stats', 'stats orders --json'))
    .action(showStats);
}

function showStats(name: string | undefined, flags: { json?: boolean }): Promise<void> {
  if (name === undefined) {
    const none = 'There are no queues. Make one with: bucketline create <queue>';
    return withLine((line) => printListing(statsOfAll(line), flags, { none, row, json: (stats) => stats }));
  }
  return withQueue(name, async (queue) => {
    const stats = await statsOf(queue);
    await report(flags, stats, ...table([row(stats)]));
  });
}

async function statsOf(queue: Queue): Promise<NamedStats> {
  return { name: queue.name, ...(await queue.stats()) };
}

async function* statsOfAll(line: Line): AsyncIterable<NamedStats> {
  const names = (await line.listQueues()).map(({ name }) => name);
  yield* eachQueue(line, names, statsOf);
}

function row(stats: NamedStats): Record<string, Cell> {
  return {
    queue: stats.name,
    waiting: stats.waiting,
    'in flight': stats.inFlight,
    delayed: stats.delayed,
    dead: stats.dead,
    'blocked groups': stats.blockedGroups,
    workers: stats.workers,
    oldest: stats.oldestAgeMs > 0 ? formatAge(stats.oldestAgeMs) : '-',
    state: stats.paused ? 'paused' : 'active',
  };
}
