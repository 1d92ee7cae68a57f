import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, constants, createWriteStream, openSync } from 'node:fs';
import { mkdtemp, rm } from 'node:fs/promises';
import { Socket } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pipeline } from 'node:stream/promises';
import { sleep } from '../../core/deadline.ts';
import { messageOf } from '../../core/errors.ts';
import type { Message } from '../../core/types.ts';
import { EXIT, StartFailure } from './exit.ts';
import { write } from './output.ts';

const TAIL_BYTES = 4096;
const CUT_MARK = '[cut] …';

/**
 * The standard input and standard error of one command. The input is a temporary file that is whole and checked before
 * the command starts, because a command takes the end of a pipe for the end of the body, whatever closed the pipe.
 */
export class JobStreams {
  readonly stdio: [stdin: number, stdout: number, stderr: number];
  readonly #body: number;
  readonly #stderr: Socket;
  readonly #copied: Promise<void>;
  #tail = Buffer.alloc(0);
  #isClosed = false;

  /** The files lose their names before they get any content, so nothing is left on disk however this process ends. */
  static async open(): Promise<JobStreams> {
    try {
      // A container whose file system is read-only still has /dev/shm.
      const folder = await mkdtemp(join(tmpdir(), 'bucketline-')).catch(() => mkdtemp('/dev/shm/bucketline-'));
      // Node's own pipes are sockets, which a command cannot open as /dev/stderr.
      const mkfifo = spawn('/bin/sh', ['-c', 'command -p mkfifo stderr'], {
        cwd: folder,
        detached: true,
        stdio: 'ignore',
      });
      return await once(mkfifo, 'exit')
        .then(() => new JobStreams(join(folder, 'stdin'), join(folder, 'stderr')))
        .finally(() => rm(folder, { recursive: true }));
    } catch (error) {
      throw new StartFailure(
        EXIT.failed,
        `Cannot make temporary files. Set TMPDIR to a folder for them: ${messageOf(error)}`,
      );
    }
  }

  private constructor(file: string, fifo: string) {
    this.#body = openSync(file, 'wx', 0o600);
    this.#stderr = new Socket({ fd: openSync(fifo, constants.O_RDONLY | constants.O_NONBLOCK), writable: false });
    this.stdio = [openSync(file, 'r'), 1, openSync(fifo, 'w')];
    this.#copied = this.#copyStderr();
  }

  /** Stores the body as the command's input. It rejects if the body is damaged. */
  async fill(message: Message, signal: AbortSignal): Promise<void> {
    await pipeline(await message.stream(), createWriteStream('', { fd: this.#body }), { signal });
  }

  /** Waits until what the command wrote has been passed on. It waits only briefly for a process left in the background. */
  async close(): Promise<void> {
    if (this.#isClosed) return;
    this.#isClosed = true;
    closeSync(this.stdio[0]);
    closeSync(this.stdio[2]);
    // Each turn lets the copy take what is in the pipe, even if our own standard error is read slowly.
    for (let turn = 0; turn < 8 && !this.#stderr.destroyed; turn++) {
      await Promise.race([this.#copied, sleep(25).then(() => write(process.stderr, ''))]);
    }
  }

  /** The end of what the command wrote to standard error, with a mark if its start is left out. */
  stderrTail(maxChars: number): string {
    const text = this.#tail.toString().trim();
    if (text.length <= maxChars && this.#stderr.bytesRead <= TAIL_BYTES) return text;
    return CUT_MARK + text.slice(CUT_MARK.length - maxChars).replace(/^\p{Surrogate}/u, '');
  }

  async #copyStderr(): Promise<void> {
    for await (const chunk of this.#stderr) {
      this.#tail = Buffer.concat([this.#tail, chunk]).subarray(-TAIL_BYTES);
      await write(process.stderr, chunk);
    }
  }
}
