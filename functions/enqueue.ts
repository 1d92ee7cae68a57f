import { enqueueHandler } from '../lib/http/enqueue.ts';
import { lambdaRuntime } from '../lib/lambda/runtime.ts';

export const handler = enqueueHandler(lambdaRuntime());
