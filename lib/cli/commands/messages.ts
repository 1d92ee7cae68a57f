import type { Command } from 'commander';
import { quote } from '../../core/input.ts';
import type { BlockedMessage, PeekedMessage } from '../../core/types.ts';
import { withQueue } from '../connection.ts';
import { formatDate } from '../dates.ts';
import { bodyOf, fieldsOf, previewOf, printListing, type View } from '../listings.ts';
import { examples, note } from '../output.ts';
import { parseCount } from '../values.ts';

interface PageFlags {
  limit?: number;
  after?: string;
  json?: boolean;
}

export function registerMessages(program: Command): void {
  const listing = (name: string, description: string, limit?: number): Command =>
    program
      .command(`${name} <queue>`)
      .description(description)
      .option('--limit <n>', 'show at most this many', parseCount, limit)
      .option('--after <cursor>', 'go on from an earlier listing')
      .option('--json', 'print JSON, with bodies of up to 512 KiB');

  listing('peek', 'Show the next messages without taking them', 10)
    .option('--group <group>', 'only this group')
    .addHelpText('after', examples('peek orders --group customer-7 --limit 50'))
    .action((name: string, flags: PageFlags & { limit: number; group?: string }) =>
      withQueue(name, (queue) => {
        const messages = queue.peek({ limit: flags.limit + 1, group: flags.group, after: flags.after });
        return printPage(messages, flags, { none: `Found no messages in queue ${quote(name)}.`, ...PEEKED });
      }),
    );

  listing('blocked', 'Show the messages that block their groups')
    .addHelpText('after', examples('blocked orders'))
    .action((name: string, flags: PageFlags) =>
      withQueue(name, (queue) => {
        const none = `Queue ${quote(name)} has no blocked groups.`;
        return printPage(queue.blocked({ after: flags.after }), flags, { none, ...EXHAUSTED });
      }),
    );

  listing('dead-letters', 'Show the messages that were given up')
    .addHelpText('after', examples('dead-letters orders --limit 20 --json'))
    .action((name: string, flags: PageFlags) =>
      withQueue(name, (queue) => {
        const none = `Queue ${quote(name)} has no dead letters.`;
        return printPage(queue.deadLetters({ after: flags.after }), flags, { none, ...EXHAUSTED });
      }),
    );
}

async function printPage<T extends { cursor: string }>(
  messages: AsyncIterable<T>,
  flags: PageFlags,
  view: View<T>,
): Promise<void> {
  let cursor = '';
  let hasMore = false;
  async function* page(): AsyncIterable<T> {
    let shown = 0;
    for await (const message of messages) {
      hasMore = shown++ === flags.limit;
      if (hasMore) return;
      cursor = message.cursor;
      yield message;
    }
  }
  await printListing(page(), flags, view);
  if (hasMore) note(`There are more. To go on, add: --after ${cursor}`);
}

const PEEKED: Omit<View<PeekedMessage>, 'none'> = {
  row: async (message) => ({
    id: message.id,
    group: message.group,
    priority: message.priority || undefined,
    state: message.state,
    attempts: message.attempts,
    enqueued: formatDate(message.enqueuedAt),
    bytes: message.size,
    body: await previewOf(message),
  }),
  json: async (message) => {
    const { state, attempts, cursor } = message;
    return { ...fieldsOf(message), state, attempts, cursor, ...(await bodyOf(message)) };
  },
};

const EXHAUSTED: Omit<View<BlockedMessage>, 'none'> = {
  row: ({ id, group, attempts, failedAt, error }) => ({ id, group, attempts, failed: formatDate(failedAt), error }),
  json: async (message) => {
    const { attempts, failedAt, error, cursor } = message;
    return { ...fieldsOf(message), attempts, failedAt, error, cursor, ...(await bodyOf(message)) };
  },
};
