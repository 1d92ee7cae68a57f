import type { Logger } from '../core/logger.ts';
import type { Connection } from './connect.ts';

/** What a function's handler needs from the process that hosts it, be that Lambda or `serve`. */
export interface Runtime {
  connection(): Promise<Connection>;
  env: NodeJS.ProcessEnv;
  logger: Logger;
}
