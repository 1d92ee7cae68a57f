import { Registry } from 'prom-client';
import { within } from '../../core/deadline.ts';
import { QUEUES } from '../../storage/layout.ts';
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
  async handle({ caller, runtime }) {
    const { line, stores, queues } = await runtime.connection();
    // One for each scrape, so that nothing of a deleted queue, or of another caller's, is left in it.
    const registry = new Registry();
    if (!caller.queues) {
      // First, or its probes would wait behind the other reads and measure those.
      await addProcessMetrics(registry, runtime, stores);
      await addCoordinationMetrics(registry, line);
    }
    const names = caller.queues ?? (await stores.zookeeper.children(QUEUES, within(stores.timeoutMs))) ?? [];
    await addQueueMetrics(registry, { line, stores, queues }, names);
    return registry.metrics();
  },
});
