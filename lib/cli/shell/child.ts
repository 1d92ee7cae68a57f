import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import type { Socket } from 'node:net';
import { constants } from 'node:os';
import { onAbort } from '../../core/abort.ts';
import { quote } from '../../core/input.ts';
import { EXIT, STOP_SIGNALS, StartFailure } from './exit.ts';
import type { JobStreams } from './job-streams.ts';

/** This is the environment before `dev`'s settings are put in it. Users' commands get it, and so keep their AWS account. */
export const USER_ENVIRONMENT: Readonly<NodeJS.ProcessEnv> = { ...process.env };

const GRACE_MS = 5000;
/** Each line that this script reads lists the running commands. When its input closes, it kills those listed last. */
const WATCHER = 'while read -r line; do running=$line; done; [ -z "$running" ] || kill -s KILL -- $running';
const START_ERRORS: Record<string, string> = {
  ENOENT: 'there is no such program. For a shell line, use: sh -c "..."',
  EACCES: 'it is not executable.',
};

interface RunOptions {
  /** These are added to the user's own environment. `undefined` removes a variable. */
  env?: NodeJS.ProcessEnv;
  /** Aborting it sends SIGTERM to the command and all that it started, and SIGKILL 5 s later. */
  signal?: AbortSignal;
  /** Once SIGTERM is sent, this may give a shorter wait for SIGKILL. */
  graceMs?(): Promise<number>;
  /** A command with streams of its own is a job, which our signals do not reach. Any other shares our streams and signals. */
  streams?: JobStreams;
}

/** Runs users' commands. They are killed if this process dies, since its leases and locks then pass to another. */
export class Supervisor {
  readonly #running = new Set<number>();
  readonly #watcher: Socket;

  constructor() {
    const shell = spawn('/bin/sh', ['-c', WATCHER], { detached: true, stdio: ['pipe', 'ignore', 'ignore'] });
    shell.unref();
    this.#watcher = (shell.stdin as Socket).on('error', () => {}).unref();
  }

  /** Runs a command with no shell. After signal N its status is 128 + N, as in a shell. */
  async run(command: string[], options: RunOptions): Promise<{ status: number; killedBy?: NodeJS.Signals }> {
    const { env, signal, streams } = options;
    signal?.throwIfAborted();
    // A process group lets us end all that the command starts. Only one that may need the terminal stays in ours.
    const detached = streams !== undefined || !process.stdin.isTTY;
    const [program = '', ...args] = command;
    let child: ChildProcess;
    try {
      child = spawn(program, args, {
        env: { ...USER_ENVIRONMENT, ...env },
        detached,
        stdio: streams?.stdio ?? 'inherit',
      });
      if (!child.pid) await once(child, 'spawn');
    } catch (error) {
      const { code = '', message } = error as NodeJS.ErrnoException;
      const status = code === 'ENOENT' ? EXIT.noSuchCommand : EXIT.cannotRun;
      throw new StartFailure(status, `Cannot run ${quote(program)}: ${START_ERRORS[code] ?? message}`);
    }

    const target = Number(child.pid) * (detached ? -1 : 1);
    this.#running.add(target);
    this.#tellWatcher();
    const force = (): unknown => child.exitCode === null && child.signalCode === null && kill(target, 'SIGKILL');
    using _ = onAbort(signal, () => {
      kill(target, 'SIGTERM');
      setTimeout(force, GRACE_MS);
      void options.graceMs?.().then((ms) => ms < GRACE_MS && setTimeout(force, ms));
    });
    const passOn = (name: NodeJS.Signals): void => {
      // A command in our own process group has already had Ctrl-C from the terminal.
      if (detached || name !== 'SIGINT') kill(target, name);
    };
    if (!streams) for (const name of STOP_SIGNALS) process.on(name, passOn);

    const [code, killedBy] = (await once(child, 'exit')) as [number | null, NodeJS.Signals];
    await streams?.close();
    // What a stopped command or a failed job has left running must not run beside the retry.
    if (signal?.aborted || (streams && code !== 0)) kill(target, 'SIGKILL');
    for (const name of STOP_SIGNALS) process.off(name, passOn);
    this.#running.delete(target);
    this.#tellWatcher();
    return code === null ? { status: 128 + constants.signals[killedBy], killedBy } : { status: code };
  }

  #tellWatcher(): void {
    this.#watcher.write(`${[...this.#running].join(' ')}\n`);
  }
}

function kill(target: number, name: NodeJS.Signals): void {
  try {
    process.kill(target, name);
  } catch {
    // It has ended already.
  }
}
