import type { Context } from 'aws-lambda';
import type { Logger } from '../core/logger.ts';
import { type Connection, openConnection } from '../library/connect.ts';
import type { Runtime } from '../library/runtime.ts';

/** A function keeps this much of its time to give up its znodes and answer before Lambda ends it. */
const EXIT_MS = 2000;
/** This is Lambda's longest time-out. */
const LONGEST_RUN_MS = 900_000;

/**
 * Keeps one connection for the life of a warm function. It is made on first use, because a failure while Lambda loads the
 * module could be given no proper answer.
 */
export function lambdaRuntime(): Runtime {
  const logger = lazyLogger();
  let connecting: Promise<Connection> | undefined;
  const connection = async (): Promise<Connection> => {
    connecting ??= openConnection({ logger }).catch((error) => {
      connecting = undefined;
      throw error;
    });
    // Nobody closes this connection, so it must not keep a test or a script from ending.
    (await connecting).stores.zookeeper.allowExitOnIdle();
    return connecting;
  };
  return { connection, env: process.env, logger };
}

/** Most instances never log, so pino is loaded for the first line and not at every cold start. */
function lazyLogger(): Logger {
  let loading: Promise<Logger> | undefined;
  const at =
    (level: keyof Logger) =>
    (fields: object, message: string): void => {
      loading ??= import('pino').then(({ default: pino }) =>
        pino({ base: undefined, formatters: { level: (level) => ({ level }) } }),
      );
      void loading.then((logger) => logger[level](fields, message));
    };
  return { debug() {}, info: at('info'), warn: at('warn'), error: at('error') };
}

export function inLambda({ env }: Runtime): boolean {
  return Boolean(env.AWS_LAMBDA_FUNCTION_NAME);
}

/** The time by which an invocation's work must have ended. A test or a script may call a handler with no context. */
export function deadlineOf(context: Partial<Context> | undefined, now: number): number {
  const remainingMs = context?.getRemainingTimeInMillis?.() ?? LONGEST_RUN_MS;
  return now + remainingMs - Math.min(EXIT_MS, remainingMs / 5);
}
