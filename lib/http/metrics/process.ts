import { Counter, Gauge, Histogram, type Registry } from 'prom-client';
import type { Runtime } from '../../library/runtime.ts';
import type { Stores } from '../../storage/stores.ts';
import { type Probe, probeStores } from '../probes.ts';
import { statusOf } from '../problems.ts';
import type { Route } from '../route.ts';
import { addFamilies, type Family } from './families.ts';

// What only the process that answers a scrape can know. Every name here begins with `bucketline_process_`.

const LATENCY_STEPS = [0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30];

const PROBES: Family<Probe>[] = [
  [
    'process_store_up',
    '1 if the store answered this process during the scrape.',
    ({ error }) => Number(error === undefined),
  ],
  ['process_store_latency_seconds', 'How long that took.', ({ seconds }) => seconds],
];

const latencies = new WeakMap<Runtime, Histogram>();

/** The same route, with its latency recorded. Requests that are refused before they reach a route are not counted. */
export function timed(route: Route): Route {
  return {
    ...route,
    async handle(call) {
      const stop = latencyOf(call.runtime).startTimer({ route: route.name });
      try {
        const result = await route.handle(call);
        stop({ outcome: 'ok' });
        return result;
      } catch (error) {
        stop({ outcome: statusOf(error) >= 500 ? 'failed' : 'refused' });
        throw error;
      }
    },
  };
}

export async function addProcessMetrics(registry: Registry, runtime: Runtime, stores: Stores): Promise<void> {
  const { zookeeper, s3 } = stores;
  const probes = (await probeStores(stores)).map((probe): [string, Probe] => [probe.store.toLowerCase(), probe]);
  addFamilies(registry, 'store', PROBES, probes);

  const { reads, writes, watches, sessionExpiries } = zookeeper.counters;
  const requests = (store: string): Family<number>[] => [[`process_${store}_requests_total`, 'Requests sent.', Number]];
  addFamilies(registry, 'kind', requests('zookeeper'), Object.entries({ read: reads, write: writes }));
  addFamilies(registry, 'kind', requests('s3'), Object.entries(s3.counters));
  const registers = [registry];
  new Gauge({ name: 'bucketline_process_watches', help: 'Paths watched in ZooKeeper.', registers }).set(watches);
  new Counter({ name: 'bucketline_process_session_expiries_total', help: 'ZooKeeper sessions lost.', registers }).inc(
    sessionExpiries,
  );
  registry.registerMetric(latencyOf(runtime));
}

function latencyOf(runtime: Runtime): Histogram {
  const histogram =
    latencies.get(runtime) ??
    new Histogram({
      name: 'bucketline_process_request_duration_seconds',
      help: 'How long HTTP requests took.',
      labelNames: ['route', 'outcome'],
      buckets: LATENCY_STEPS,
      registers: [],
    });
  latencies.set(runtime, histogram);
  return histogram;
}
