import { type Command, Option } from 'commander';
import { parseInput } from '../../core/input.ts';
import type { MessageOptions } from '../../core/options.ts';
import type { Queue } from '../../library/queue.ts';
import { withQueue } from '../connection.ts';
import { parseDate } from '../dates.ts';
import { EXIT, Failure } from '../exit.ts';
import { asBody, type Input, openInput } from '../input.ts';
import { count, examples, note, report } from '../output.ts';
import { withProgress } from '../progress.ts';
import { stopRequests } from '../signals.ts';
import { pairParser, parseDuration, parseInteger } from '../values.ts';

interface Flags extends Omit<MessageOptions, 'attributes' | 'fanIn'> {
  lines?: boolean;
  json?: boolean;
  attribute?: Record<string, string>;
  fanIn?: string;
  fanInMember?: string;
}

export function registerEnqueue(program: Command): void {
  program
    .command('enqueue <queue> [file]')
    .description('Add a file, or standard input, as a message')
    .option('--lines', 'add one message for each line')
    .option('--group <group>', 'the group within which order holds')
    .option('--idempotency-key <key>', "makes a repeat harmless; with --lines, each line's key is <key>:<line number>")
    .option('--priority <0-9>', 'higher goes first', parseInteger)
    .option('--delay-ms <duration>', 'deliver after this long', parseDuration)
    .addOption(new Option('--deliver-at <time>', 'deliver at this time').argParser(parseDate).conflicts('delayMs'))
    .option('--attribute <name=value>', 'an attribute; repeat for more', pairParser('='))
    .option('--content-type <type>', "the body's media type")
    .addOption(new Option('--fan-in <name>', 'arrive at this fan-in when the message ends').conflicts('lines'))
    .option('--fan-in-member <member>', 'the member to arrive as')
    .option('--json', 'print JSON')
    .addHelpText(
      'after',
      examples(
        'enqueue orders order.json --content-type application/json',
        'enqueue orders orders.jsonl --lines --idempotency-key march-import',
        'enqueue reminders note.txt --delay-ms 1h30m --attribute channel=email',
      ),
    )
    .action(enqueue);
}

async function enqueue(name: string, file: string | undefined, flags: Flags): Promise<void> {
  const { lines, json, attribute: attributes, fanIn, fanInMember: member, ...plain } = flags;
  if ((fanIn === undefined) !== (member === undefined)) {
    throw new Failure(EXIT.usage, 'Give --fan-in and --fan-in-member together.');
  }
  // Checked now, and not after someone has typed or piped the input.
  const { messageOptionsSchema } = await import('../../core/options.ts');
  const given = { ...plain, attributes, fanIn: fanIn === undefined ? undefined : { name: fanIn, member } };
  const options = parseInput(messageOptionsSchema, given, 'option');
  const input = await openInput(file);
  await withQueue(name, (queue) => (lines ? enqueueLines : enqueueWhole)(queue, input, options, { json }));
}

async function enqueueWhole(queue: Queue, input: Input, options: MessageOptions, flags: Flags): Promise<void> {
  // Half a body must not become a message.
  const signal = stopRequests().gently;
  let isRead = false;
  const result = await withProgress(input.isTyped ? undefined : 'Uploading', async (advance) => {
    async function* chunks(): AsyncGenerator<Buffer> {
      let bytes = 0;
      for await (const chunk of input.chunks(signal)) {
        bytes += chunk.length;
        advance(`${(bytes / 2 ** 20).toFixed(1)} MiB`, input.fractionRead());
        yield chunk;
      }
      isRead = true;
    }
    return queue.enqueue(await asBody(chunks()), options);
  }).catch((error) => {
    throw signal.aborted && !isRead ? new Failure(EXIT.interrupted, 'Interrupted. Nothing was stored.') : error;
  });
  if (result.duplicate && !flags.json) note('A message with this idempotency key is stored already. This is its id:');
  await report(flags, result, result.id);
}

async function enqueueLines(queue: Queue, input: Input, options: MessageOptions, flags: Flags): Promise<void> {
  const { sendLines } = await import('../send-lines.ts');
  const signal = stopRequests().gently;
  const sent = await withProgress(input.isTyped ? undefined : 'Enqueuing', (advance) =>
    sendLines(queue, input.chunks(signal), options, {
      signal,
      onProgress: ({ enqueued, duplicates }) => advance(count(enqueued + duplicates, 'line'), input.fractionRead()),
    }),
  );
  const skipped = sent.duplicates > 0 ? `, and skipped ${count(sent.duplicates, 'duplicate')}` : '';
  await report(flags, sent, `Enqueued ${count(sent.enqueued, 'message')}${skipped}.`);
}
