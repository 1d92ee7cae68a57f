import { sleep } from '../../core/deadline.ts';
import { messageOf } from '../../core/errors.ts';
import { MINUTE_MS } from '../../core/limits.ts';
import type { Logger } from '../../core/logger.ts';
import { listen } from '../../http/server.ts';
import type { Connection } from '../../library/connect.ts';
import type { Line } from '../../library/line.ts';
import type { Runtime } from '../../library/runtime.ts';
import { deliverToTargets } from '../../push/targets.ts';
import { aborted, EXIT, Failure, type StopRequests } from '../shell/exit.ts';

interface ServiceOptions {
  host: string;
  /** It listens on the first that is free. */
  ports: number[];
  logger: Logger;
  stop: StopRequests;
  onListening(url: string): Promise<unknown>;
}

/** Does in one process what the four functions do in Lambda, until it is asked to stop. */
export async function runService(
  connection: Connection,
  { host, ports, logger, stop, onListening }: ServiceOptions,
): Promise<void> {
  const { line } = connection;
  const runtime: Runtime = { connection: async () => connection, env: process.env, logger };
  const server = await listenOnFirst(runtime, host, ports);
  const ending = new AbortController();
  const { signal } = ending;
  const loops = [deliverToTargets(runtime, { signal }), sweepOnSchedule(line, logger, signal)];
  try {
    await Promise.race([...loops, aborted(stop.gently), onListening(server.url).then(() => aborted(signal))]);
  } finally {
    logger.info({}, 'Stopping once running requests and deliveries have ended');
    ending.abort();
    await Promise.race([Promise.allSettled([server.close(), ...loops]), aborted(stop.now)]);
    if (stop.now.aborted) await line.close({ timeoutMs: 0 });
  }
}

async function listenOnFirst(runtime: Runtime, host: string, ports: number[]): ReturnType<typeof listen> {
  for (const port of ports) {
    try {
      return await listen(runtime, { host, port });
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== 'EADDRINUSE') throw error;
    }
  }
  throw new Failure(
    EXIT.conflict,
    `Port ${ports[0]} is in use. Stop the program that has it, or choose another --port.`,
  );
}

async function sweepOnSchedule(line: Line, logger: Logger, signal: AbortSignal): Promise<void> {
  while (!signal.aborted) {
    try {
      logger.debug(await line.sweep({ signal }), 'Swept');
    } catch (error) {
      if (!signal.aborted) logger.warn({ error: messageOf(error) }, 'A sweep failed; the next is in a minute');
    }
    await sleep(MINUTE_MS, signal);
  }
}
