import { constants } from 'node:os';
import type { Command } from 'commander';
import { runChild } from './child.ts';
import { EXIT, Failure } from './exit.ts';
import { STOP_SIGNALS } from './signals.ts';

// What `bucketline barrier` and `bucketline lock` have in common.

export interface InspectionFlags {
  list?: boolean;
  status?: boolean;
  reset?: boolean;
  json?: boolean;
}

type Task = { do: 'list' } | { do: 'status' | 'reset' | 'run'; name: string };

/** Inspection is by flags and not by subcommands, so that any word can be a name. */
export function guardedCommand(program: Command, noun: string, resetDoes: string): Command {
  return program
    .command(`${noun} [name] [command...]`)
    .usage(`<name> [options] -- <command...>`)
    .option('--list', `list the ${noun}s`)
    .option('--status', 'show who is in and who is waiting')
    .option('--reset', resetDoes)
    .option('--json', 'print JSON, with --list, --status or --reset')
    .showHelpAfterError(`(Options of your own command go after "--": bucketline ${noun} <name> -- <command...>)`);
}

export function taskOf(noun: string, name: string | undefined, command: string[], flags: InspectionFlags): Task {
  const asked = (['list', 'status', 'reset'] as const).filter((flag) => flags[flag]);
  const [task = 'run'] = asked;
  if (asked.length + Math.sign(command.length) === 1) {
    if (task === 'list' && name === undefined) return { do: task };
    if (task !== 'list' && name !== undefined) return { do: task, name };
  }
  throw new Failure(
    EXIT.usage,
    `Use one of: ${noun} <name> -- <command...>, ${noun} <name> --status, ${noun} <name> --reset, ${noun} --list.`,
  );
}

/** Ctrl-C ends the wait. From then on no signal ends this process before it has given up its place. */
export function untilInterrupted<T>(wait: (signal: AbortSignal) => Promise<T>): Promise<T> {
  const interrupted = new AbortController();
  for (const name of STOP_SIGNALS) {
    process.on(name, () => interrupted.abort(new Failure(128 + constants.signals[name], `Stopped by ${name}.`)));
  }
  return wait(interrupted.signal);
}

/** Gives the command's exit status. If the guard is lost, it stops the command and throws the reason. */
export async function runGuarded(
  command: string[],
  env: NodeJS.ProcessEnv,
  guard: { signal: AbortSignal },
): Promise<number> {
  const status = await runChild(command, { env, signal: guard.signal });
  guard.signal.throwIfAborted();
  return status;
}
