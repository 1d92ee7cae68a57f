import type { Command } from 'commander';
import { messageOf } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import { confirm } from '../confirm.ts';
import { withLine, withQueue } from '../connection.ts';
import { parseDate } from '../dates.ts';
import { EXIT, Failure, statusOf } from '../exit.ts';
import { count, examples, report, table } from '../output.ts';
import { withProgress } from '../progress.ts';
import { stopRequests } from '../signals.ts';

interface ReplayFlags {
  since?: Date;
  until?: Date;
  group?: string;
  json?: boolean;
}

export function registerHousekeeping(program: Command): void {
  program
    .command('replay <queue>')
    .description('Enqueue finished messages again, in their order')
    .option('--since <time>', 'from this time', parseDate)
    .option('--until <time>', 'up to this time', parseDate)
    .option('--group <group>', 'only this group')
    .option('--json', 'print JSON')
    .addHelpText('after', examples('replay orders --since "2h ago"', 'replay orders --until 2027-03-01T09:00Z'))
    .action(replay);

  program
    .command('purge <queue>')
    .description("Remove a queue's waiting, blocked and delayed messages")
    .option('-y, --yes', 'do not ask first')
    .option('--json', 'print JSON')
    .addHelpText('after', examples('purge orders --yes'))
    .action(purge);

  program
    .command('sweep')
    .description('Run one pass of housekeeping now')
    .option('--json', 'print JSON')
    .addHelpText('after', examples('sweep'))
    .action(sweep);
}

function replay(name: string, { json, ...range }: ReplayFlags): Promise<void> {
  if (range.since && range.until && range.since > range.until) {
    throw new Failure(EXIT.usage, '--since is later than --until. Swap them.');
  }
  return withQueue(name, async (queue) => {
    const signal = stopRequests().gently;
    let replayed = 0;
    try {
      replayed = await withProgress('Replaying', (advance) => {
        const onProgress = (soFar: number): void => {
          replayed = soFar;
          advance(count(soFar, 'message'));
        };
        return queue.replay({ ...range, signal, onProgress });
      });
      signal.throwIfAborted();
    } catch (error) {
      const soFar = `Replayed ${count(replayed, 'message')}, and then`;
      if (signal.aborted) throw new Failure(EXIT.interrupted, `${soFar} was interrupted.`);
      throw replayed === 0 ? error : new Failure(statusOf(error), `${soFar} failed: ${messageOf(error)}`);
    }
    await report({ json }, { replayed }, `Replayed ${count(replayed, 'message')}.`);
  });
}

function purge(name: string, flags: { yes?: boolean; json?: boolean }): Promise<void> {
  return withQueue(name, async (queue) => {
    if (!flags.yes) {
      const { waiting, delayed } = await queue.stats();
      await confirm(`This removes ${count(waiting + delayed, 'message')} from queue ${quote(name)} for good.`);
    }
    const purged = await withProgress('Purging', () => queue.purge());
    await report(flags, { purged }, `Purged ${count(purged, 'message')}.`);
  });
}

function sweep(flags: { json?: boolean }): Promise<void> {
  return withLine(async (line) => {
    const result = await withProgress('Sweeping', () => line.sweep());
    const rows = Object.entries(result).map(([name, number]) => ({
      swept: name.replace(/[A-Z]/g, (letter) => ` ${letter.toLowerCase()}`),
      count: number,
    }));
    await report(flags, result, ...table(rows));
  });
}
