import { lambdaRuntime } from '../lib/delivery/runtime.ts';
import { sweepHandler } from '../lib/delivery/sweep.ts';

export const handler = sweepHandler(lambdaRuntime());
