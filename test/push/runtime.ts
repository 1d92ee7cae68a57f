import { randomUUID } from 'node:crypto';
import type { Context } from 'aws-lambda';
import type { Line } from '../../lib/index.ts';
import { newSecret } from './target.ts';

export const IN_LAMBDA = { AWS_LAMBDA_FUNCTION_NAME: 'bucketline-test-drain' };

/** How long a drain stays when nothing is due. */
export const LINGER_MS = 300;

/** A runtime on this line, which keeps what is logged. */
export function testRuntime(line: Line, env: NodeJS.ProcessEnv = {}) {
  const logs: Record<string, unknown>[] = [];
  const at = (level: string) => (fields: object, message: string) => void logs.push({ level, message, ...fields });
  return {
    connection: async () => line,
    env: { BUCKETLINE_SIGNING_SECRET: newSecret(), ...env },
    logger: { debug: at('debug'), info: at('info'), warn: at('warn'), error: at('error') },
    logs,
  };
}

export function lambdaContext(timeoutMs = 900_000) {
  const deadline = Date.now() + timeoutMs;
  return {
    awsRequestId: randomUUID(),
    functionName: 'own',
    invokedFunctionArn: 'arn:aws:lambda:eu-west-1:123456789012:function:own',
    getRemainingTimeInMillis: () => deadline - Date.now(),
  } as Context;
}
