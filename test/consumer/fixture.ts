import type { Message, Queue, SettingsInput } from '../../lib/index.ts';
import { QueueMetadata } from '../../lib/storage/queue-metadata.ts';
import { proxied, testLine, until } from '../harness/line.ts';

export const HOUR_MS = 3_600_000;

/** A queue called "jobs" on a root of its own, with a way to look at what it stores. */
export async function testQueue(settings: SettingsInput = {}) {
  const line = await testLine();
  const queue = await line.createQueue('jobs', settings);

  const metadata = await QueueMetadata.open(line.stores, 'jobs', {});
  const stored = { paths: metadata.paths, prefix: metadata.prefix, ...line.queues.partsOf(metadata) };
  const { zookeeper, s3: payloads } = line.stores;
  const children = async (path: string) => (await zookeeper.children(path)) ?? [];

  async function tree(path = stored.paths.record): Promise<{ path: string; bytes: number; ephemeral: boolean }[]> {
    const [stat, names] = await Promise.all([zookeeper.stat(path), children(path)]);
    const below = await Promise.all(names.map((name) => tree(`${path}/${name}`)));
    return stat ? [{ path, bytes: stat.dataLength, ephemeral: stat.owner !== undefined }, ...below.flat()] : [];
  }

  return {
    line,
    queue,
    stored,
    zookeeper,
    payloads,
    tree,
    ephemerals: async () => (await tree()).filter(({ ephemeral }) => ephemeral),
    /** Waits until so many consumers stand in the idle line of a partition. */
    idle: (count: number, partition = 0) => {
      return until(async () => (await children(stored.partitions[partition]?.paths.idle ?? '')).length === count);
    },
    /** The S3 key of the segment that holds a message of the first partition. */
    async segmentKey(offset: number) {
      const log = stored.partitions[0]?.log(0);
      const span = await stored.partitions[0]?.reader(0).index.find(offset, {});
      return `${log?.prefix}${span?.bucket}/${span?.entry?.segment}`;
    },
    /** The same queue on another connection, with nothing cached. */
    elsewhere: async (options = {}) => (await testLine({ root: line.root, ...options })).queue('jobs'),
    /** The same, behind proxies for both stores. */
    async distant(options = {}) {
      const far = await proxied(line.root, options);
      return { ...far, queue: far.line.queue('jobs') };
    },
  };
}

export function numbered(count: number, prefix = '') {
  return Array.from({ length: count }, (_, index) => `${prefix}${index}`);
}

/** Each body's first letter is its group. */
export async function fill(queue: Queue, bodies: string[], options = {}) {
  const results = await queue.enqueueBatch(bodies.map((body) => ({ body, group: body[0], ...options })));
  return results.map(({ id }) => id);
}

export function texts(messages: Pick<Message, 'text'>[]) {
  return Promise.all(messages.map((message) => message.text()));
}

/** Drains a queue, and gives the bodies as they came. */
export async function drained(queue: Queue, maxMessages = 1) {
  const bodies: string[] = [];
  await queue.drainBatch(async (messages) => void bodies.push(...(await texts(messages))), { maxMessages });
  return bodies;
}

export function settled(queue: Queue, expected: Record<string, unknown> = { waiting: 0, inFlight: 0 }) {
  return until(async () => {
    const stats: Record<string, unknown> = { ...(await queue.stats()) };
    return Object.entries(expected).every(([name, value]) => stats[name] === value);
  });
}

export function gate() {
  let open = () => {};
  const opened = new Promise<void>((resolve) => {
    open = resolve;
  });
  return { open, opened };
}

export function aborted({ signal }: Message) {
  return new Promise<void>((resolve) =>
    signal.aborted ? resolve() : signal.addEventListener('abort', () => resolve()),
  );
}
