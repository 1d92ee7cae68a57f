import { apiHandler } from '../lib/http/api.ts';
import { lambdaRuntime } from '../lib/lambda/runtime.ts';

export const handler = apiHandler(lambdaRuntime());
