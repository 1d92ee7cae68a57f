import type { Command } from 'commander';
import type { Lock } from '../../coordination/lock.ts';
import type { LockStatus } from '../../coordination/types.ts';
import { messageOf } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import type { Line } from '../../library/line.ts';
import { withLine } from '../connection.ts';
import { formatDate } from '../dates.ts';
import { guardedCommand, type InspectionFlags, runGuarded, taskOf, untilInterrupted } from '../guarded.ts';
import { printListing } from '../listings.ts';
import { examples, note, report, table } from '../output.ts';
import { parseDuration } from '../values.ts';

interface Flags extends InspectionFlags {
  timeout?: number;
}

const ABOUT_THE_COMMAND = `
The command finds BUCKETLINE_LOCK and BUCKETLINE_FENCING_TOKEN in its environment,
and its exit status is passed on. If the lock is lost, the command is stopped and
the status is 10. After --timeout it is 9.`;

export function registerLock(program: Command): void {
  guardedCommand(program, 'lock', 'take the lock from its holder')
    .description('Run a command while holding a lock')
    .option('--timeout <duration>', 'how long to wait for the lock; 0 tries once (default: no limit)', parseDuration)
    .addHelpText('after', ABOUT_THE_COMMAND)
    .addHelpText('after', examples('lock migrate --timeout 5m -- ./migrate.sh', 'lock migrate --status', 'lock --list'))
    .action((name: string | undefined, command: string[], flags: Flags) => {
      const task = taskOf('lock', name, command, flags);
      return withLine(async (line) => {
        if (task.do === 'list') return list(line, flags);
        const lock = line.lock(task.name);
        if (task.do === 'run') return run(lock, command, flags);
        if (task.do === 'status') return show(await lock.status(), flags);
        const evicted = await lock.reset();
        const what = `lock ${quote(lock.name)}`;
        await report(flags, { evicted }, evicted ? `Took ${what} from its holder.` : `Nobody holds ${what}.`);
      });
    });
}

async function run(lock: Lock, command: string[], { timeout }: Flags): Promise<void> {
  const held = await untilInterrupted((signal) => lock.acquire({ timeoutMs: timeout, signal }));
  try {
    const env = { BUCKETLINE_LOCK: lock.name, BUCKETLINE_FENCING_TOKEN: String(held.fencingToken) };
    process.exitCode = await runGuarded(command, env, held);
  } finally {
    // The lock goes with our session anyway, and the command's status matters more.
    await held.release().catch((error: unknown) => note(messageOf(error)));
  }
}

function list(line: Line, flags: Flags): Promise<void> {
  return printListing(line.listLocks(), flags, {
    none: 'There are no locks.',
    json: (status) => status,
    row: ({ name, holder, waiters }) => ({
      name,
      holder: holder ? `${holder.host}:${holder.pid}` : '-',
      since: holder && formatDate(holder.since),
      waiting: waiters.length,
    }),
  });
}

function show(status: LockStatus, flags: Flags): Promise<void> {
  const { name, holder, waiters } = status;
  const rows = [...(holder ? [holder] : []), ...waiters].map((caller) => ({
    state: caller === holder ? `holds token ${holder.fencingToken}` : 'waits',
    host: caller.host,
    pid: String(caller.pid),
    since: formatDate(caller.since),
  }));
  return report(flags, status, ...(rows.length > 0 ? table(rows) : [`Lock ${quote(name)} is free.`]));
}
