import { closest, distance } from 'fastest-levenshtein';
import { hasCode } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { Logger } from '../core/logger.ts';
import type { Connection } from '../library/connect.ts';
import type { Line } from '../library/line.ts';
import type { Queue } from '../library/queue.ts';
import { findStores } from './environment.ts';
import { EXIT, Failure } from './exit.ts';

/** Connects for the length of `work`. The library is loaded only now, which keeps `--help` quick. */
export async function withConnection<T>(work: (connection: Connection) => Promise<T>, logger?: Logger): Promise<T> {
  await findStores();
  const { openConnection } = await import('../library/connect.ts');
  const connection = await openConnection({ logger });
  try {
    return await work(connection);
  } finally {
    await connection.line.close();
  }
}

export function withLine<T>(work: (line: Line) => Promise<T>, logger?: Logger): Promise<T> {
  return withConnection(({ line }) => work(line), logger);
}

/** As `withLine`, for a queue that must exist. */
export function withQueue<T>(name: string, work: (queue: Queue, line: Line) => Promise<T>): Promise<T> {
  return withLine(async (line) => {
    const queue = line.queue(name);
    try {
      await queue.info();
    } catch (error) {
      if (!hasCode(error, 'NOT_FOUND')) throw error;
      const names = (await line.listQueues()).map((other) => other.name);
      throw new Failure(EXIT.notFound, `Queue ${quote(name)} does not exist. ${adviceFor(name, names)}`);
    }
    return work(queue, line);
  });
}

function adviceFor(name: string, names: string[]): string {
  const typed = name.toLowerCase();
  const folded = names.map((other) => other.toLowerCase());
  const index = folded.indexOf(closest(typed, folded));
  const nearest = names[index];
  const isNear = nearest && distance(typed, nearest.toLowerCase()) <= Math.max(2, name.length / 3);
  return isNear ? `Did you mean ${quote(nearest)}?` : `Create it with: bucketline create ${name}`;
}
