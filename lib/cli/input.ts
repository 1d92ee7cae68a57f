import { fstatSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { PassThrough, pipeline, type Readable } from 'node:stream';
import { setImmediate } from 'node:timers/promises';
import { getSystemErrorMap } from 'node:util';
import { quote } from '../core/input.ts';
import { LIMITS } from '../core/limits.ts';
import { EXIT, Failure } from './exit.ts';
import { note } from './output.ts';

// What arrives while one batch is being stored makes the next.
const READ_AHEAD_BYTES = 256 * 1024;

export interface Input {
  /** Someone is typing it, and a progress bar would erase their words. */
  isTyped: boolean;
  /** Ends with an error once `signal` is aborted. */
  chunks(signal: AbortSignal): AsyncIterable<Buffer>;
  /** From 0 to 1, if the size is known. */
  fractionRead(): number | undefined;
}

/** A file, or standard input if there is none or it is "-". */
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
      // An error of either comes out of the loop.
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

/** A small body as bytes, which can share a segment. A larger one stays a stream, and gets an S3 object of its own. */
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
  throw new Failure(EXIT.usage, `Cannot read ${quote(file)}: ${reason}. Name a file, or pipe the message in.`);
}
