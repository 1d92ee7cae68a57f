import { connect, type Line } from '../index.ts';
import type { Logger } from '../logger.ts';

/** What a function's handler needs from the process that hosts it, be that Lambda or `serve`. */
export interface Runtime {
  line(): Promise<Line>;
  env: NodeJS.ProcessEnv;
  logger: Logger;
}

/**
 * One connection for the life of a warm function. It is made on first use, because a failure while Lambda loads the
 * module could be given no proper answer.
 */
export function lambdaRuntime(): Runtime {
  const logger = lazyLogger();
  let connecting: Promise<Line> | undefined;
  const line = (): Promise<Line> => {
    connecting ??= connect({ logger }).catch((error) => {
      connecting = undefined;
      throw error;
    });
    return connecting;
  };
  return { line, env: process.env, logger };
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
