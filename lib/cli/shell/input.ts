import { fstatSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { PassThrough, pipeline, type Readable } from 'node:stream';
import { setImmediate } from 'node:timers/promises';
import { getSystemErrorMap } from 'node:util';
import { BucketlineError } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import { LIMITS } from '../../core/limits.ts';
import { CommandFailure, EXIT } from './exit.ts';
import { note } from './output.ts';

// What arrives while one batch is being stored makes the next.
const READ_AHEAD_BYTES = 256 * 1024;
const LF = 0x0a;
const CR = 0x0d;
const BLANKS = [0x20, 0x09, CR];
const BOM = Buffer.from('\ufeff');
const MAX_LINE_BYTES = 64 * 1024 * 1024;

export interface Input {
  /** Someone is typing it, and a progress bar would erase their words. */
  isTyped: boolean;
  /** This ends with an error once `signal` is aborted. */
  chunks(signal: AbortSignal): AsyncIterable<Buffer>;
  /** Gives a number from 0 to 1, if the size is known. */
  fractionRead(): number | undefined;
}

/** Opens a file, or standard input if there is none or it is "-". */
export async function openInput(file = '-'): Promise<Input> {
  const handle = file === '-' ? undefined : await open(file).catch((error) => refuse(file, reasonOf(error)));
  const stats = fstatSync(handle?.fd ?? 0);
  if (stats.isDirectory()) refuse(file, 'it is a folder');
  let bytesRead = 0;
  const isTyped = !handle && process.stdin.isTTY;
  return {
    isTyped,
    async *chunks(signal) {
      if (isTyped) note('Reading from the terminal. End with Ctrl-D.');
      const source: Readable = handle?.createReadStream({ highWaterMark: READ_AHEAD_BYTES }) ?? process.stdin;
      const buffered = new PassThrough({ highWaterMark: READ_AHEAD_BYTES, signal });
      // An error of either stream is thrown by the loop.
      for await (const chunk of pipeline(source, buffered, () => {})) {
        bytesRead += chunk.length;
        yield chunk;
      }
      // Ctrl-C also ends whatever writes to us, and that end can be seen just before the signal.
      await setImmediate();
      signal.throwIfAborted();
    },
    fractionRead: () => (stats.isFile() && stats.size > 0 ? bytesRead / stats.size : undefined),
  };
}

/** Gives a small body as bytes, which can share a segment. A larger one stays a stream, and gets an S3 object of its own. */
export async function asBody(chunks: AsyncGenerator<Buffer>): Promise<Buffer | AsyncIterable<Buffer>> {
  const start: Buffer[] = [];
  for (let bytes = 0; bytes <= LIMITS.sharedBodyBytes; ) {
    const { done, value } = await chunks.next();
    if (done) return Buffer.concat(start);
    start.push(value);
    bytes += value.length;
  }
  return (async function* (): AsyncIterable<Buffer> {
    yield* start;
    yield* chunks;
  })();
}

function reasonOf({ errno = 0, message }: NodeJS.ErrnoException): string {
  return getSystemErrorMap().get(errno)?.[1] ?? message;
}

function refuse(file: string, reason: string): never {
  throw new CommandFailure(EXIT.usage, `Cannot read ${quote(file)}: ${reason}. Name a file, or pipe the message in.`);
}

export interface InputLine {
  /** It counts from 1, with the blank lines, as an editor does. */
  number: number;
  body: Buffer;
}

/**
 * Yields lines in batches, as soon as a chunk completes them. A leading BOM, line endings and blank lines are left out.
 * All else stays as it is, which is why this works on bytes and never decodes them.
 */
export async function* linesOf(chunks: AsyncIterable<Buffer>): AsyncIterable<InputLine[]> {
  let pieces: Buffer[] = [];
  let bytes = 0;
  let number = 1;
  const take = (): InputLine[] => {
    const whole = withoutEnding(Buffer.concat(pieces));
    const body = number === 1 ? firstLine(whole) : whole;
    const line = { number: number++, body };
    pieces = [];
    bytes = 0;
    return body.every((byte) => BLANKS.includes(byte)) ? [] : [line];
  };

  for await (const chunk of chunks) {
    const lines: InputLine[] = [];
    for (let start = 0; start < chunk.length && bytes <= MAX_LINE_BYTES; ) {
      const end = chunk.indexOf(LF, start);
      const piece = chunk.subarray(start, end < 0 ? undefined : end + 1);
      pieces.push(piece);
      bytes += piece.length - (end < 0 ? 0 : 1);
      if (end < 0 || bytes > MAX_LINE_BYTES) break;
      lines.push(...take());
      start = end + 1;
      if (lines.length === LIMITS.segmentMessages) yield lines.splice(0);
    }
    if (lines.length > 0) yield lines;
    if (bytes > MAX_LINE_BYTES) {
      throw new BucketlineError('TOO_LARGE', `Line ${number} is longer than 64 MiB. Send it alone, without --lines.`);
    }
  }
  const [last] = take();
  if (last?.number === 1 && last.body.includes(CR)) {
    throw new BucketlineError(
      'INVALID_INPUT',
      "The input ends its lines with CR alone. Convert it with: tr '\\r' '\\n'",
    );
  }
  if (last) yield [last];
}

function firstLine(line: Buffer): Buffer {
  // This matches a byte order mark of UTF-16 or UTF-32, or two ASCII characters in UTF-16.
  const start = line.toString('hex', 0, 4);
  if (/^(fffe|feff|0000feff|(?!00)..00(?!00)..00|00(?!00)..00(?!00)..)/.test(start)) {
    throw new BucketlineError(
      'INVALID_INPUT',
      'The input is UTF-16 or UTF-32, which --lines would cut in mid-character. Save it as UTF-8.',
    );
  }
  return line.subarray(0, BOM.length).equals(BOM) ? line.subarray(BOM.length) : line;
}

function withoutEnding(line: Buffer): Buffer {
  return line.at(-1) === LF ? line.subarray(0, line.at(-2) === CR ? -2 : -1) : line;
}
