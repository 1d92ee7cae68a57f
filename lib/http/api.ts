import * as z from 'zod';
import type { Runtime } from '../library/runtime.ts';
import { enqueueRoutes } from './enqueue.ts';
import { type HttpHandler, httpHandler } from './handler.ts';
import { timed } from './metrics/process.ts';
import { openApiDocument } from './openapi.ts';
import { type Route, route } from './route.ts';
import { coordinationRoutes } from './routes/coordination.ts';
import { dashboardRoutes } from './routes/dashboard.ts';
import { diagnosisRoutes } from './routes/diagnosis.ts';
import { fanInRoutes } from './routes/fan-ins.ts';
import { healthRoute } from './routes/health.ts';
import { leaseRoutes } from './routes/leases.ts';
import { listingRoutes } from './routes/listings.ts';
import { metricsRoute } from './routes/metrics.ts';
import { operatorRoutes } from './routes/operator.ts';
import { queueRoutes } from './routes/queues.ts';
import { tokenRoutes } from './routes/tokens.ts';

let document: Record<string, unknown> | undefined;

const openApiRoute = route({
  name: 'getOpenApi',
  summary: 'Read this description of the API',
  method: 'GET',
  path: '/openapi.json',
  scope: 'public',
  status: 200,
  response: z.record(z.string(), z.unknown()),
  async handle() {
    document ??= openApiDocument(ROUTES);
    return document;
  },
});

/** Every route. A new one needs its declaration and a place in this list, and nothing else. */
export const ROUTES: Route[] = [
  ...enqueueRoutes,
  ...leaseRoutes,
  ...queueRoutes,
  ...listingRoutes,
  ...diagnosisRoutes,
  ...operatorRoutes,
  ...fanInRoutes,
  ...coordinationRoutes,
  ...tokenRoutes,
  ...dashboardRoutes,
  metricsRoute,
  healthRoute,
  openApiRoute,
];

/** It also serves the enqueue function's routes, so a gateway may send it anything. */
export function apiHandler(runtime: Runtime): HttpHandler {
  return httpHandler(runtime, ROUTES.map(timed));
}
