import type { Command } from 'commander';
import type { Barrier } from '../../coordination/barrier.ts';
import type { BarrierStatus } from '../../coordination/types.ts';
import { messageOf } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import type { Line } from '../../library/line.ts';
import { runChild } from '../child.ts';
import { withLine } from '../connection.ts';
import { formatDate } from '../dates.ts';
import { EXIT, Failure } from '../exit.ts';
import { guardedCommand, type InspectionFlags, runGuarded, taskOf, untilInterrupted } from '../guarded.ts';
import { printListing } from '../listings.ts';
import { count, examples, note, report } from '../output.ts';
import { parseCount, parseDuration, parseList } from '../values.ts';

interface Flags extends InspectionFlags {
  parties?: number | string[];
  member?: string;
  timeout?: number;
  leaveTimeout?: number;
  last?: string;
}

const ABOUT_THE_COMMAND = `
The command starts when all the parties are in, and this ends when all are done.
It finds BUCKETLINE_BARRIER, BUCKETLINE_ROUND and BUCKETLINE_MEMBER in its
environment, and its exit status is passed on. One that fails breaks the round:
the other members' commands are stopped, with status 10. After a timeout it is 9.`;

export function registerBarrier(program: Command): void {
  guardedCommand(program, 'barrier', 'break the rounds that are under way')
    .description('Run a command together with others')
    .option('--parties <count or names>', 'how many take part, or their names: a,b,c', parseParties)
    .option('--member <name>', 'the name of this one (default: host and process)')
    .option('--timeout <duration>', 'how long to wait for the others to start (default: no limit)', parseDuration)
    .option('--leave-timeout <duration>', 'how long to wait for them to finish (default: no limit)', parseDuration)
    .option('--last <shell line>', 'run by exactly one member, once all are done')
    .addHelpText('after', ABOUT_THE_COMMAND)
    .addHelpText(
      'after',
      examples(
        'barrier nightly --parties 3 --last ./merge.sh -- ./shard.sh',
        'barrier deploy --parties eu,us --member eu --timeout 10m -- ./switch.sh',
        'barrier nightly --status',
      ),
    )
    .action((name: string | undefined, command: string[], flags: Flags) => {
      const task = taskOf('barrier', name, command, flags);
      if (task.do === 'run' && flags.parties === undefined) {
        throw new Failure(EXIT.usage, 'Say who takes part with --parties: a count, or names such as a,b,c.');
      }
      return withLine(async (line) => {
        if (task.do === 'list') return list(line, flags);
        const barrier = line.barrier(task.name, { parties: flags.parties });
        if (task.do === 'run') return run(barrier, command, flags);
        if (task.do === 'status') return show(await barrier.status(), flags);
        const rounds = await barrier.reset();
        await report(flags, { rounds }, `Reset ${count(rounds, 'round')} of barrier ${quote(barrier.name)}.`);
      });
    });
}

function parseParties(typed: string): number | string[] {
  return /^\s*[-+]?[\d._]+\s*$/.test(typed) ? parseCount(typed) : parseList(typed);
}

async function run(barrier: Barrier, command: string[], flags: Flags): Promise<void> {
  const round = await untilInterrupted((signal) =>
    barrier.enter({ member: flags.member, timeoutMs: flags.timeout, signal }),
  );
  const env = {
    BUCKETLINE_BARRIER: barrier.name,
    BUCKETLINE_ROUND: String(round.number),
    BUCKETLINE_MEMBER: round.member,
  };
  try {
    process.exitCode = await runGuarded(command, env, round);
    if (process.exitCode !== 0) return;
    const { last } = await untilInterrupted((signal) => round.leave({ timeoutMs: flags.leaveTimeout, signal }));
    if (last && flags.last) process.exitCode = await runChild(['/bin/sh', '-c', flags.last], { env });
  } finally {
    // If this fails, the round breaks when our session ends, and the command's status matters more.
    await round.abandon().catch((error: unknown) => note(messageOf(error)));
  }
}

function list(line: Line, flags: Flags): Promise<void> {
  return printListing(line.listBarriers(), flags, {
    none: 'There are no barriers.',
    json: (status) => status,
    row: ({ name, parties, waiting, inside, rounds }) => {
      const latest = rounds.at(-1);
      const since = latest && formatDate(latest.since);
      return { name, parties, round: latest?.number, state: latest?.state, since, waiting, inside };
    },
  });
}

function show(status: BarrierStatus, flags: Flags): Promise<void> {
  const names = (label: string, all: string[]): string[] =>
    all.length > 0 ? [`  ${label}: ${all.map(quote).join(', ')}`] : [];
  const lines = status.rounds.flatMap(({ number, state, since, members, awaited, lost }) => [
    `Round ${number}: ${state} since ${formatDate(since)}, with ${count(members.length, 'member')}`,
    ...names('members', members),
    ...names('awaited', awaited),
    ...names('lost', lost),
  ]);
  const heading = status.parties === undefined ? 'is not in use' : `is for ${count(status.parties, 'member')}`;
  return report(flags, status, `Barrier ${quote(status.name)} ${heading}.`, ...lines);
}
