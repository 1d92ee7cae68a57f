import { Registry } from 'prom-client';
import { contextOf } from '../../line.ts';
import { QUEUES } from '../../queue/layout.ts';
import { within } from '../../wait.ts';
import { addCoordinationMetrics } from '../metrics/coordination.ts';
import { addProcessMetrics } from '../metrics/process.ts';
import { addQueueMetrics } from '../metrics/queues.ts';
import { type Route, route } from '../route.ts';

export const metricsRoute: Route = route({
  name: 'getMetrics',
  summary: 'Read the Prometheus metrics. A token for some queues gets only theirs',
  method: 'GET',
  path: '/metrics',
  scope: 'read',
  status: 200,
  response: Registry.PROMETHEUS_CONTENT_TYPE,
  async handle({ caller, runtime, line }) {
    const open = await line();
    const context = contextOf(open);
    // One for each scrape, so that nothing of a deleted queue, or of another caller's, is left in it.
    const registry = new Registry();
    if (!caller.queues) {
      // First, or its probes would wait behind the other reads and measure those.
      await addProcessMetrics(registry, runtime, context);
      await addCoordinationMetrics(registry, open);
    }
    const names = caller.queues ?? (await context.zookeeper.children(QUEUES, within(context.timeoutMs))) ?? [];
    await addQueueMetrics(registry, open, names);
    return registry.metrics();
  },
});
