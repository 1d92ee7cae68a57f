import type { Command } from 'commander';
import { quote } from '../../core/input.ts';
import { confirm } from '../confirm.ts';
import { withLine, withQueue } from '../connection.ts';
import { formatDate } from '../dates.ts';
import { EXIT, Failure } from '../exit.ts';
import { printListing } from '../listings.ts';
import { examples, report } from '../output.ts';
import { withProgress } from '../progress.ts';
import { addSettingFlags, type SettingFlags, settingsFrom, settingsTable, withoutSecrets } from '../settings.ts';
import { parseInteger, parseWord } from '../values.ts';

type Flags = SettingFlags & { json?: boolean };

export function registerQueues(program: Command): void {
  const create = program
    .command('create <queue>')
    .description('Make a queue; doing it again is harmless')
    .option('--ordering <kind>', '"strict" (the default), "group" or "none"', parseWord)
    .option('--partitions <n>', 'split the queue, for many workers', parseInteger);
  addSettingFlags(create)
    .option('--json', 'print JSON')
    .addHelpText(
      'after',
      examples(
        'create orders',
        'create orders --ordering group --max-attempts 5 --retry-delay-ms 2s',
        'create hooks --target http://localhost:3000/hooks',
      ),
    )
    .action(createQueue);

  addSettingFlags(program.command('update <queue>').description("Change a queue's settings"))
    .option('--no-handler-timeout-ms', 'let an attempt run without limit')
    .option('--no-target', 'stop delivering')
    .option('--no-source', 'stop taking webhooks')
    .option('--json', 'print JSON')
    .addHelpText('after', examples('update orders --handler-timeout-ms 1h30m', 'update hooks --no-target'))
    .action(updateQueue);

  program
    .command('list')
    .description('List the queues')
    .option('--json', 'print JSON, with every setting')
    .addHelpText('after', examples('list'))
    .action(listQueues);

  program
    .command('delete <queue>')
    .description('Remove a queue and all its messages')
    .option('-y, --yes', 'do not ask first')
    .option('--json', 'print JSON')
    .addHelpText('after', examples('delete orders --yes'))
    .action(deleteQueue);
}

function createQueue(name: string, { json, ...flags }: Flags): Promise<void> {
  const wanted = settingsFrom(flags);
  return withLine(async (line) => {
    const queue = await line.createQueue(name, wanted);
    const settings = withoutSecrets((await queue.info()).settings);
    const outcome = queue.created ? `Created queue ${quote(name)}.` : `Queue ${quote(name)} exists already.`;
    await report({ json }, { name, created: queue.created, settings }, outcome, '', ...settingsTable(settings));
  });
}

function updateQueue(name: string, { json, ...flags }: Flags): Promise<void> {
  if (Object.keys(flags).length === 0) {
    throw new Failure(EXIT.usage, 'Name a setting to change. "bucketline update --help" lists them.');
  }
  return withQueue(name, async (queue) => {
    const stored = (await queue.info()).settings;
    const settings = withoutSecrets(await queue.update(settingsFrom(flags, stored)));
    await report({ json }, { name, settings }, `Updated queue ${quote(name)}.`, '', ...settingsTable(settings));
  });
}

function listQueues(flags: { json?: boolean }): Promise<void> {
  return withLine((line) =>
    printListing(line.listQueues(), flags, {
      none: 'There are no queues. Make one with: bucketline create <queue>',
      json: (info) => ({ ...info, settings: withoutSecrets(info.settings) }),
      row: ({ name, settings, paused, createdAt }) => ({
        queue: name,
        ordering: settings.ordering,
        partitions: settings.partitions,
        state: paused ? 'paused' : 'active',
        created: formatDate(createdAt),
        target: settings.target?.url,
      }),
    }),
  );
}

function deleteQueue(name: string, flags: { yes?: boolean; json?: boolean }): Promise<void> {
  return withQueue(name, async (_, line) => {
    if (!flags.yes) await confirm(`This removes queue ${quote(name)} and all its messages for good.`);
    await withProgress('Deleting', () => line.deleteQueue(name));
    await report(flags, { name, deleted: true }, `Deleted queue ${quote(name)}.`);
  });
}
