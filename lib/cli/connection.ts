import { closest, distance } from 'fastest-levenshtein';
import { hasCode } from '../errors.ts';
import type { Line, Queue } from '../index.ts';
import { quote } from '../input.ts';
import type { Logger } from '../logger.ts';
import { findStores } from './environment.ts';
import { EXIT, Failure } from './exit.ts';

/** Connects for the length of `work`. The library is loaded only now, which keeps `--help` quick. */
export async function withLine<T>(work: (line: Line) => Promise<T>, logger?: Logger): Promise<T> {
  await findStores();
  const { connect } = await import('../index.ts');
  const line = await connect({ logger });
  try {
    return await work(line);
  } finally {
    await line.close();
  }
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
