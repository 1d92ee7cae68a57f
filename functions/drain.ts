import { deliveryHandler } from '../lib/lambda/drain.ts';
import { lambdaRuntime } from '../lib/lambda/runtime.ts';

export const handler = deliveryHandler(lambdaRuntime());
