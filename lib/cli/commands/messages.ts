import { isUtf8 } from 'node:buffer';
import { hasCode } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import { LIMITS } from '../../core/limits.ts';
import type { BlockedMessage, MessageView, PeekedMessage } from '../../core/types.ts';
import { type CliCommand, parseCount } from '../shell/flags.ts';
import { formatDate, note, printListing, type View } from '../shell/output.ts';
import { withQueue } from '../stores/connection.ts';

const PREVIEW_CHARS = 60;

interface PageFlags {
  limit?: number;
  after?: string;
  json?: boolean;
}

export function registerMessages(program: CliCommand): void {
  const listing = (name: string, summary: string, example: string, limit?: number): CliCommand =>
    program
      .subcommand(`${name} <queue>`, summary)
      .examples(example)
      .option('--limit <n>', 'show at most this many', parseCount, limit)
      .option('--after <cursor>', 'go on from an earlier listing')
      .jsonOption('print JSON, with bodies of up to 512 KiB');

  listing('peek', 'Show the next messages without taking them', 'peek orders --group customer-7 --limit 50', 10)
    .option('--group <group>', 'only this group')
    .action(peek);
  listing('blocked', 'Show the messages that block their groups', 'blocked orders').action(blocked);
  listing('dead-letters', 'Show the messages that were given up', 'dead-letters orders --limit 20').action(deadLetters);
}

function peek(name: string, flags: PageFlags & { limit: number; group?: string }): Promise<void> {
  const view = { none: `Found no messages in queue ${quote(name)}.`, ...PEEKED };
  const { limit, group, after } = flags;
  return withQueue(name, (queue) => printPage(queue.peek({ limit: limit + 1, group, after }), flags, view));
}

function blocked(name: string, flags: PageFlags): Promise<void> {
  const view = { none: `Queue ${quote(name)} has no blocked groups.`, ...EXHAUSTED };
  return withQueue(name, (queue) => printPage(queue.blocked({ after: flags.after }), flags, view));
}

function deadLetters(name: string, flags: PageFlags): Promise<void> {
  const view = { none: `Queue ${quote(name)} has no dead letters.`, ...EXHAUSTED };
  return withQueue(name, (queue) => printPage(queue.deadLetters({ after: flags.after }), flags, view));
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
    const { attempts, failedAt, error, stack, cursor } = message;
    return { ...fieldsOf(message), attempts, failedAt, error, stack, cursor, ...(await bodyOf(message)) };
  },
};

type ShownBody = { body: string } | { bodyBase64: string } | { bodyError: string } | Record<string, never>;

/** One large or damaged body must not spoil the listing. */
async function bodyOf(message: MessageView): Promise<ShownBody> {
  if (message.size > LIMITS.sharedBodyBytes) return {};
  try {
    const bytes = await message.bytes();
    return isUtf8(bytes) ? { body: bytes.toString() } : { bodyBase64: bytes.toString('base64') };
  } catch (error) {
    if (!hasCode(error, 'CORRUPT_PAYLOAD')) throw error;
    return { bodyError: error.message };
  }
}

async function previewOf(message: MessageView): Promise<string> {
  const shown = await bodyOf(message);
  if ('bodyError' in shown) return '(damaged)';
  if (!('body' in shown)) return 'bodyBase64' in shown ? '(binary)' : '(large)';
  const start = [...shown.body.slice(0, 2 * PREVIEW_CHARS)].slice(0, PREVIEW_CHARS).join('');
  return start === shown.body ? start : `${start}…`;
}

/** Gives the fields that every listed message has. */
function fieldsOf({ id, group, priority, attributes, contentType, size, enqueuedAt }: MessageView): object {
  return { id, group, priority, attributes, contentType, size, enqueuedAt };
}
