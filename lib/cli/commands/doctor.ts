import type { Command } from 'commander';
import { findStores } from '../environment.ts';
import { EXIT, Failure } from '../exit.ts';
import { count, examples, report, table } from '../output.ts';
import { withProgress } from '../progress.ts';

export function registerDoctor(program: Command): void {
  program
    .command('doctor')
    .description('Check both stores, and that every waiting message has its payload')
    .option('--json', 'print JSON')
    .addHelpText('after', '\nIt changes none of your data, and exits 1 if it finds a fault.')
    .addHelpText('after', examples('doctor', 'doctor --json'))
    .action(examine);
}

async function examine(flags: { json?: boolean }): Promise<void> {
  await findStores();
  const { doctor } = await import('../../admin/doctor/index.ts');
  const checks = await withProgress('Checking', (advance) =>
    doctor({}, (messages, done, queues) => advance(count(messages, 'message'), queues > 1 ? done / queues : undefined)),
  );
  const faults = checks.filter(({ status }) => status === 'fault').length;
  const rows = checks.map(({ name, status, detail }) => ({
    check: name,
    result: status === 'fault' ? 'FAULT' : status,
    detail,
  }));
  await report(flags, { healthy: faults === 0, checks }, ...table(rows));
  if (faults > 0) throw new Failure(EXIT.failed, `Found ${count(faults, 'fault')}.`);
}
