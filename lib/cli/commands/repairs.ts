import type { Command } from 'commander';
import { quote } from '../../core/input.ts';
import type { Queue } from '../../library/queue.ts';
import { withQueue } from '../connection.ts';
import { count, examples, report } from '../output.ts';
import { withProgress } from '../progress.ts';

/** A call on a queue that takes a message's id at most. */
interface Repair {
  usage: string;
  description: string;
  /** Resolves to the result for `--json`, and to the same in words. */
  run(queue: Queue, id: string): Promise<[object, string]>;
}

const REPAIRS: Repair[] = [
  {
    usage: 'pause <queue>',
    description: 'Stop handing out messages; enqueues go on',
    async run(queue) {
      await queue.pause();
      return [{ paused: true }, `Paused queue ${quote(queue.name)}.`];
    },
  },
  {
    usage: 'resume <queue>',
    description: 'Hand out messages again',
    async run(queue) {
      await queue.resume();
      return [{ paused: false }, `Resumed queue ${quote(queue.name)}.`];
    },
  },
  {
    usage: 'release <queue> <id>',
    description: 'Take a message from a hung worker',
    async run(queue, id) {
      await queue.release(id);
      return [{ released: 1 }, `Released message ${id}.`];
    },
  },
  {
    usage: 'retry <queue> [id]',
    description: 'Try a blocked message again, or all of them',
    async run(queue, id?: string) {
      const retried = await queue.retry(id);
      return [{ retried }, `${count(retried, 'message')} will be tried again.`];
    },
  },
  {
    usage: 'skip <queue> <id>',
    description: 'Move a blocked message to the dead letters',
    async run(queue, id) {
      await queue.skip(id);
      return [{ skipped: 1 }, `Moved message ${id} to the dead letters.`];
    },
  },
  {
    usage: 'redrive <queue> [id]',
    description: 'Put a dead letter back in the queue, or all of them',
    async run(queue, id?: string) {
      const redriven = await queue.redrive(id);
      return [{ redriven }, `Put ${count(redriven, 'dead letter')} back in the queue.`];
    },
  },
  {
    usage: 'discard <queue> <id>',
    description: 'Remove a dead letter for good',
    async run(queue, id) {
      await queue.discard(id);
      return [{ discarded: 1 }, `Discarded dead letter ${id}.`];
    },
  },
];

export function registerRepairs(program: Command): void {
  for (const { usage, description, run } of REPAIRS) {
    const example = usage.replace('<queue>', 'orders').replace('<id>', '"$id"');
    const shown = new Set([example.replace(' [id]', ''), example.replace('[id]', '"$id"')]);
    const command = program
      .command(usage)
      .description(description)
      .option('--json', 'print JSON')
      .addHelpText('after', examples(...shown));
    command.action(() => {
      const [name, id] = command.processedArgs;
      return withQueue(name, async (queue) => {
        const [result, words] = await withProgress('Working', () => run(queue, id));
        await report(command.opts(), result, words);
      });
    });
  }
}
