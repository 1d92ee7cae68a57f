import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import type { Socket } from 'node:net';
import { constants } from 'node:os';
import type { Readable } from 'node:stream';
import { quote } from '../core/input.ts';
import { USER_ENVIRONMENT } from './environment.ts';
import { EXIT, Failure } from './exit.ts';
import { STOP_SIGNALS } from './signals.ts';

const GRACE_MS = 5000;

interface ChildOptions {
  /** Added to the user's own environment. `undefined` removes a variable. */
  env?: NodeJS.ProcessEnv;
  /** Ends the command and all that it started: SIGTERM, and SIGKILL 5 s later. */
  signal?: AbortSignal;
  /**
   * With it the command is a job: it reads this, and our signals do not reach it. Without it the command stands in
   * for us: it reads our standard input, and our signals are passed on.
   */
  input?: Readable;
}

/** The command never ran. */
export class StartFailure extends Failure {
  constructor(program: string, { code, message }: NodeJS.ErrnoException) {
    const reasons: Record<string, string> = {
      ENOENT: 'there is no such program. For a shell line, use: sh -c "..."',
      EACCES: 'it is not executable.',
    };
    const status = code === 'ENOENT' ? EXIT.noSuchCommand : EXIT.cannotRun;
    super(status, `Cannot run ${quote(program)}: ${reasons[code ?? ''] ?? message}`);
  }
}

/**
 * Runs a user's command, with no shell, and resolves to its exit status (128 + N after signal N). It rejects with
 * `StartFailure`, or with the error of `input`. The command does not outlive this process.
 */
export async function runChild(command: string[], { env, signal, input }: ChildOptions = {}): Promise<number> {
  signal?.throwIfAborted();
  // A process group lets us end all that it starts. Only a command that may need the terminal stays in ours.
  const detached = input !== undefined || !process.stdin.isTTY;
  const [program = '', ...args] = command;
  let child: ChildProcess;
  let inputFailure: Error | undefined;
  input?.on('error', (error) => {
    inputFailure = error;
  });
  try {
    const stdin = input ? 'pipe' : 'inherit';
    child = spawn(program, args, { env: { ...USER_ENVIRONMENT, ...env }, detached, stdio: [stdin, 1, 2] });
    if (!child.pid) await once(child, 'spawn');
  } catch (error) {
    input?.destroy();
    throw new StartFailure(program, error as NodeJS.ErrnoException);
  }

  const target = Number(child.pid) * (detached ? -1 : 1);
  const send = (name: NodeJS.Signals): void => {
    try {
      process.kill(target, name);
    } catch {
      // It has ended already.
    }
  };
  let escalation: NodeJS.Timeout | undefined;
  const end = (): void => {
    send('SIGTERM');
    escalation = setTimeout(send, GRACE_MS, 'SIGKILL');
  };
  const passOn = (name: NodeJS.Signals): void => {
    // In our own group it has had Ctrl-C from the terminal.
    if (detached || name !== 'SIGINT') send(name);
  };
  const passed = input ? [] : STOP_SIGNALS;
  const untether = tether(target);
  signal?.addEventListener('abort', end);
  for (const name of passed) process.on(name, passOn);
  if (input && child.stdin) {
    // The command need not read it all.
    child.stdin.on('error', () => {});
    // Its input stays open until it is dead, so that it never takes part of a body for the whole.
    input.on('error', () => send('SIGKILL')).pipe(child.stdin);
  }

  const [status, endedBy] = (await once(child, 'exit')) as [number | null, NodeJS.Signals];
  if (signal?.aborted) send('SIGKILL');
  clearTimeout(escalation);
  signal?.removeEventListener('abort', end);
  for (const name of passed) process.off(name, passOn);
  untether();
  input?.destroy();
  if (inputFailure) throw inputFailure;
  return status ?? 128 + constants.signals[endedBy];
}

// Each line lists what is running. The pipe closes when we die, however we die, and what was listed last goes too.
const WATCHER = 'while read -r line; do running=$line; done; [ -z "$running" ] || kill -s KILL -- $running';
const tethered = new Set<number>();
let watcher: Socket | undefined;

/** Our leases and locks end with us, so a command that went on would run beside its successor. */
function tether(target: number): () => void {
  if (!watcher) {
    const shell = spawn('/bin/sh', ['-c', WATCHER], { detached: true, stdio: ['pipe', 'ignore', 'ignore'] });
    shell.unref();
    watcher = (shell.stdin as Socket).on('error', () => {}).unref();
  }
  const tell = (): void => void watcher?.write(`${[...tethered].join(' ')}\n`);
  tethered.add(target);
  tell();
  return () => {
    tethered.delete(target);
    tell();
  };
}
