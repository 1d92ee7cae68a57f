import type { Command } from 'commander';
import type { Cause, Diagnosis, Holder, Subject } from '../../admin/diagnosis.ts';
import { withQueue } from '../connection.ts';
import { formatDate } from '../dates.ts';
import { examples, report, table } from '../output.ts';
import { formatAge, parseDuration } from '../values.ts';

const LABEL_WIDTH = 14;

export function registerWhy(program: Command): void {
  program
    .command('why <queue>')
    .description('Say why a queue is not moving, and which command mends it')
    .option('--hung-after-ms <duration>', 'when to take a running handler for hung (default: 1m)', parseDuration)
    .option('--json', 'print JSON')
    .addHelpText('after', examples('why orders', 'why renders --hung-after-ms 2h --json'))
    .action((name: string, flags: { hungAfterMs?: number; json?: boolean }) =>
      withQueue(name, async (queue) => {
        const diagnosis = await queue.why({ hungAfterMs: flags.hungAfterMs });
        await report(flags, diagnosis, ...linesOf(diagnosis));
      }),
    );
}

function linesOf({ queue, at, summary, causes, running, history }: Diagnosis): string[] {
  const leases = running.map(({ messageId, group, since, holder, lastError }) => ({
    message: messageId,
    group,
    since: since && relative(since, at),
    'held by': holder && nameOf(holder),
    'last error': lastError,
  }));
  const events = history.map((event) => labelled(relative(event.at, at), `${event.kind} ${event.detail}`.trimEnd()));
  const release = `bucketline release ${queue} ${running[0]?.messageId ?? '<id>'}`;
  return [
    `${queue}: ${summary}`,
    ...causes.flatMap((cause) => paragraph(cause, at)),
    ...section('Running longest:', leases.length > 0 ? [...table(leases), `To take one back: ${release}`] : []),
    ...section('Recent history:', events),
  ];
}

function paragraph(cause: Cause, now: Date): string[] {
  const fields = Object.entries({ ...fieldsOf(cause, now), Run: cause.command, 'Or give up': cause.alternative });
  return ['', cause.sentence, ...fields.flatMap(([label, text]) => (text ? `  ${labelled(label, text)}` : []))];
}

function section(heading: string, lines: string[]): string[] {
  return lines.length > 0 ? ['', heading, ...lines.map((line) => `  ${line}`)] : [];
}

function labelled(label: string, text: string): string {
  return label.padEnd(LABEL_WIDTH) + text;
}

function fieldsOf(subject: Subject, now: Date): Record<string, string | undefined> {
  const time = (at: Date | undefined): string | undefined => at && `${relative(at, now)} (${formatDate(at)})`;
  return {
    Since: time(subject.since),
    Message: subject.messageId,
    Group: subject.group,
    Attempts: subject.attempts?.toString(),
    'Held by': subject.holder && nameOf(subject.holder),
    'Last error': subject.lastError,
    [subject.holder ? 'Times out' : 'Next attempt']: time(subject.nextAttemptAt),
  };
}

function nameOf({ host, pid }: Holder): string {
  return host === undefined ? 'a consumer that pulls leases' : `process ${pid} on ${host}`;
}

function relative(at: Date, now: Date): string {
  const ms = at.getTime() - now.getTime();
  return ms > 0 ? `in ${formatAge(ms)}` : `${formatAge(-ms)} ago`;
}
