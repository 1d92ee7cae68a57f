import { lambdaRuntime } from '../lib/lambda/runtime.ts';
import { sweepHandler } from '../lib/lambda/sweep.ts';

export const handler = sweepHandler(lambdaRuntime());
