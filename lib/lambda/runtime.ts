import type { Logger } from '../core/logger.ts';
import type { Connection } from '../library/connect.ts';
import { openConnection } from '../library/connect.ts';
import type { Runtime } from '../library/runtime.ts';
/**
 * One connection for the life of a warm function. It is made on first use, because a failure while Lambda loads the
 * module could be given no proper answer.
 */
export function lambdaRuntime(): Runtime {
  const logger = lazyLogger();
  let connecting: Promise<Connection> | undefined;
  const connection = (): Promise<Connection> => {
    connecting ??= openConnection({ logger }).catch((error) => {
      connecting = undefined;
      throw error;
    });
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
