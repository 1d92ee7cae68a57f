import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { onTestFinished } from 'vitest';
import { bundled } from './cli-bundle.ts';
import { until } from './line.ts';

export const SESSION_MS = 2000;

export interface WorkerEvent {
  type: 'ready' | 'start' | 'end' | 'completed' | 'lost';
  /** In nanoseconds, on a clock that all processes share. */
  at: number;
  id: string;
  body: string;
  attempt: number;
  fencingToken: number;
  aborted: boolean;
}

/**
 * A connected process, which consumes once `go()` is called. A body that begins with `kill` kills it, one with `hold`
 * runs until its signal is aborted, one with `block` never yields, and one with `slow` takes a moment.
 */
export async function workerProcess(options: {
  root: string;
  queue: string;
  concurrency?: number;
  sessionTimeoutMs?: number;
}) {
  const settings = JSON.stringify({ sessionTimeoutMs: SESSION_MS, ...options });
  const child = spawn(process.execPath, [bundled('worker-child'), settings], { stdio: ['pipe', 'pipe', 'inherit'] });
  const ended = once(child, 'close');
  const events: WorkerEvent[] = [];
  createInterface(child.stdout).on('line', (line) => events.push(JSON.parse(line)));
  onTestFinished(async () => {
    child.kill('SIGKILL');
    await ended;
  });
  const seen = (type: WorkerEvent['type']) => events.filter((event) => event.type === type);
  await until(() => seen('ready').length, 50_000);
  return { child, ended, seen, go: () => void child.stdin.write('\n'), close: () => void child.stdin.end() };
}
