import type { Command } from 'commander';
import { quote } from '../../core/input.ts';
import type { Queue } from '../../library/queue.ts';
import { withQueue } from '../connection.ts';
import { type Drained, untilDrained } from '../drained.ts';
import { EXIT, Failure } from '../exit.ts';
import { Jobs } from '../jobs.ts';
import { count, examples, note } from '../output.ts';
import { aborted, stopRequests } from '../signals.ts';
import { parseCount } from '../values.ts';

interface Flags {
  concurrency: number;
  drain?: boolean;
}

const ABOUT_THE_COMMAND = `
The command reads the body on standard input. Exit status 0 finishes the message,
and any other fails the attempt. It finds these in its environment:
  BUCKETLINE_QUEUE, BUCKETLINE_MESSAGE_ID, BUCKETLINE_GROUP, BUCKETLINE_ATTEMPT,
  BUCKETLINE_FENCING_TOKEN, BUCKETLINE_CONTENT_TYPE, BUCKETLINE_ENQUEUED_AT,
  BUCKETLINE_ATTRIBUTES (JSON) and BUCKETLINE_ATTRIBUTE_<NAME>`;

export function registerWork(program: Command): void {
  program
    .command('work <queue> <command...>')
    .usage('<queue> [options] -- <command...>')
    .description('Run a command for each message')
    .option('--concurrency <n>', 'commands at once, as far as the ordering allows', parseCount, 1)
    .option('--drain', 'exit once the queue is empty; with status 8 if it is blocked or paused')
    .showHelpAfterError('(Options of your own command go after "--": bucketline work <queue> -- <command...>)')
    .addHelpText('after', ABOUT_THE_COMMAND)
    .addHelpText('after', examples('work orders --concurrency 8 -- ./ship.sh', 'work orders --drain -- jq .total'))
    .action((name: string, command: string[], flags: Flags) => withQueue(name, (queue) => work(queue, command, flags)));
}

async function work(queue: Queue, command: string[], { concurrency, drain }: Flags): Promise<void> {
  const { gently, now } = stopRequests();
  const jobs = new Jobs(queue, command, concurrency);
  if (!drain && process.stderr.isTTY) note(`Waiting for messages in queue ${quote(queue.name)}. Ctrl-C stops.`);

  let drained: Drained | undefined;
  try {
    const ended = drain ? untilDrained(queue, () => jobs.running > 0, jobs.halted) : aborted(jobs.halted);
    drained = (await Promise.race([ended, aborted(gently), aborted(jobs.halted)])) ?? undefined;
  } finally {
    if (gently.aborted && jobs.running > 0) {
      note(`Waiting for ${count(jobs.running, 'running command')}. Ctrl-C again stops at once.`);
    }
    await jobs.stop(now);
  }
  if (drained) conclude(queue.name, drained);
  else if (drain && gently.aborted) throw new Failure(EXIT.interrupted, 'Stopped before the queue was drained.');
}

function conclude(name: string, { state, stats }: Drained): void {
  if (state === 'paused') {
    throw new Failure(EXIT.stuck, `Queue ${quote(name)} is paused. Let it go on with: bucketline resume ${name}`);
  }
  if (state === 'blocked') {
    const groups = count(stats.blockedGroups, 'blocked group');
    throw new Failure(EXIT.stuck, `Queue ${quote(name)} has ${groups}. See why with: bucketline blocked ${name}`);
  }
  if (stats.delayed > 0) note(`Left ${count(stats.delayed, 'delayed message')} for later.`);
}
