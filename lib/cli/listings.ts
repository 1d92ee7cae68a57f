import { isUtf8 } from 'node:buffer';
import { hasCode } from '../core/errors.ts';
import { LIMITS } from '../core/limits.ts';
import type { MessageView } from '../core/types.ts';
import { type Cell, failureOfOutput, note, print, table } from './output.ts';
import { withProgress } from './progress.ts';

const PREVIEW_CHARS = 60;

export interface View<T> {
  /** What to say when there are none. */
  none: string;
  row(item: T): Record<string, Cell> | Promise<Record<string, Cell>>;
  json(item: T): object | Promise<object>;
}

/** A table, or for `--json` an array that is written as it is read, an item on each line. */
export async function printListing<T>(
  items: AsyncIterable<T> | Iterable<T>,
  flags: { json?: boolean },
  view: View<T>,
): Promise<void> {
  if (!flags.json) {
    const rows: Record<string, Cell>[] = [];
    await withProgress('Reading', async (advance) => {
      for await (const item of items) advance(`${rows.push(await view.row(item))}`);
    });
    if (rows.length === 0) note(view.none);
    for (const line of table(rows)) await print(line);
    return;
  }
  let previous: string | undefined;
  for await (const item of items) {
    await print(previous ? `  ${previous},` : '[');
    if (failureOfOutput()) return;
    previous = JSON.stringify(await view.json(item));
  }
  await (previous ? print(`  ${previous}`, ']') : print('[]'));
}

type ShownBody = { body: string } | { bodyBase64: string } | { bodyError: string } | Record<string, never>;

/** One large or damaged body must not spoil the listing. */
export async function bodyOf(message: MessageView): Promise<ShownBody> {
  if (message.size > LIMITS.sharedBodyBytes) return {};
  try {
    const bytes = await message.bytes();
    return isUtf8(bytes) ? { body: bytes.toString() } : { bodyBase64: bytes.toString('base64') };
  } catch (error) {
    if (!hasCode(error, 'CORRUPT_PAYLOAD')) throw error;
    return { bodyError: error.message };
  }
}

export async function previewOf(message: MessageView): Promise<string> {
  const shown = await bodyOf(message);
  if ('bodyError' in shown) return '(damaged)';
  if (!('body' in shown)) return 'bodyBase64' in shown ? '(binary)' : '(large)';
  const start = [...shown.body.slice(0, 2 * PREVIEW_CHARS)].slice(0, PREVIEW_CHARS).join('');
  return start === shown.body ? start : `${start}…`;
}

/** The fields that every listed message has. */
export function fieldsOf({ id, group, priority, attributes, contentType, size, enqueuedAt }: MessageView): object {
  return { id, group, priority, attributes, contentType, size, enqueuedAt };
}
