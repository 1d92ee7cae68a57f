import stringWidth from 'string-width';
import type { Logger } from '../core/logger.ts';

// Control characters drive a terminal, and the bidirectional ones reorder what it shows.
const UNSAFE = /[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu;
const SHORT_ESCAPES: Record<string, string> = { '\n': '\\n', '\r': '\\r', '\t': '\\t' };
const CLEAR_LINE = '\r\x1b[K';

let outputFailure: NodeJS.ErrnoException | undefined;
let hasStatus = false;

/** Text as one inert line. The escapes are JSON's, so compact JSON keeps its meaning. */
export function visible(text: string): string {
  return text.replace(
    UNSAFE,
    (unit) => SHORT_ESCAPES[unit] ?? `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );
}

/** Writes lines of the result to standard output. It never rejects: see `failureOfOutput`. */
export function print(...lines: string[]): Promise<void> {
  showStatus('');
  return new Promise((resolve) => {
    process.stdout.write(lines.map((line) => `${visible(line)}\n`).join(''), (error) => {
      outputFailure ??= error ?? undefined;
      resolve();
    });
  });
}

/** Why standard output takes no more, such as `EPIPE` once its reader has gone. */
export function failureOfOutput(): NodeJS.ErrnoException | undefined {
  return outputFailure;
}

/** Says something beside the result, on standard error. */
export function note(line: string): void {
  showStatus('');
  process.stderr.write(`${visible(line)}\n`);
}

/** Shows a line that the next output replaces, on a terminal only. */
export function showStatus(line: string): void {
  if (!process.stderr.isTTY || (!line && !hasStatus)) return;
  process.stderr.write(CLEAR_LINE + visible(line).slice(0, (process.stderr.columns || 80) - 1));
  hasStatus = line !== '';
}

/** Prints `value` for `--json`, and otherwise the lines for people. */
export function report(flags: { json?: boolean }, value: unknown, ...lines: string[]): Promise<void> {
  return flags.json ? print(JSON.stringify(value)) : print(...lines);
}

export type Cell = string | number | undefined;

/** Aligned lines, with numbers to the right. A column that is empty throughout is left out, with its heading. */
export function table(rows: Record<string, Cell>[]): string[] {
  const headings = Object.keys(rows[0] ?? {}).filter((heading) => rows.some((row) => row[heading] !== undefined));
  const columns = headings.map((heading) => {
    const isNumeric = rows.some((row) => typeof row[heading] === 'number');
    const cells = [heading.toUpperCase(), ...rows.map((row) => textOf(row[heading]))];
    const width = cells.reduce((widest, cell) => Math.max(widest, stringWidth(cell)), 0);
    return cells.map((cell) => {
      const padding = ' '.repeat(width - stringWidth(cell));
      return isNumeric ? padding + cell : cell + padding;
    });
  });
  return (columns[0] ?? []).map((_, row) =>
    columns
      .map((column) => column[row])
      .join('  ')
      .trimEnd(),
  );
}

function textOf(cell: Cell): string {
  return typeof cell === 'number' ? cell.toLocaleString('en-US') : visible(cell ?? '-');
}

/** `count(2, 'message')` is "2 messages". */
export function count(number: number, noun: string): string {
  return `${textOf(number)} ${noun}${number === 1 ? '' : 's'}`;
}

/** The end of a command's `--help`. Each example is what follows the word `bucketline`. */
export function examples(...commands: string[]): string {
  return `\nExample${commands.length > 1 ? 's' : ''}:\n${commands.map((command) => `  $ bucketline ${command}`).join('\n')}`;
}

function noteEvent(fields: object, message: string): void {
  const details = JSON.stringify(fields, (_, value) => (value instanceof Error ? value.message : value));
  note(details === '{}' ? message : `${message} ${details}`);
}

/** Shows the library's warnings to someone who is watching. */
export const terminalLogger: Logger = { debug() {}, info() {}, warn: noteEvent, error: noteEvent };
