import { drainHandler } from '../lib/delivery/drain.ts';
import { lambdaRuntime } from '../lib/delivery/runtime.ts';

export const handler = drainHandler(lambdaRuntime());
