import { vi } from 'vitest';
import { directoryOf, type Kind } from '../../lib/coordination/named-nodes.ts';
import type { Line } from '../../lib/index.ts';
import { sweepCoordination } from '../../lib/maintenance/coordination.ts';
import { NOTHING_SWEPT } from '../../lib/maintenance/sweep.ts';
import { testLine } from '../harness/line.ts';
import type { ProxiedRequest, zookeeperProxy } from '../harness/zookeeper-proxy.ts';

export const YEAR_MS = 365 * 86_400_000;

/** Another connection to the same root. */
export const peer = (line: Line) => testLine({ root: line.root });

export const eventually = <T>(check: () => T | Promise<T>) => vi.waitFor(check, { timeout: 30_000, interval: 5 });

/** What a call throws. It is caught at once, so the test may look at it later. */
export const failure = (call: Promise<unknown>) =>
  call.then(
    (value) => ({ unexpected: value }),
    (error) => error,
  );

export const range = (length: number) => Array.from({ length }, (_, index) => index);

/** Matches a transaction that does `op` to a path with `part` in it. */
export const writes = (op: string, part: string) => (request: ProxiedRequest) =>
  request.ops.some((one) => one.op === op && one.path.includes(part));

/** A sweep as it would go `aheadMs` from now. */
export async function sweepAhead(line: Line, aheadMs: number) {
  const result = { ...NOTHING_SWEPT };
  await sweepCoordination(line.stores, line.queues, result, Date.now() + aheadMs);
  return result;
}

export const zookeeperOf = (line: Line) => line.stores.zookeeper;

/** Every znode of a name, including its directory. */
export async function znodesOf(line: Line, kind: Kind, name: string) {
  const below = async (path: string): Promise<string[]> => {
    const children = await zookeeperOf(line).children(path, { fresh: true });
    return children ? [path, ...(await Promise.all(children.map((child) => below(`${path}/${child}`)))).flat()] : [];
  };
  return below(directoryOf(kind, name));
}

/** Fills the shard of a name with empty nodes. */
export async function fillShard(line: Line, kind: Kind, name: string, count: number) {
  const shard = directoryOf(kind, name).replace(/\/[^/]+$/, '');
  await zookeeperOf(line).ensure(shard);
  await zookeeperOf(line).commit(range(count).map((index) => ({ op: 'create', path: `${shard}/filler-${index}` })));
}

/** Makes about one write in `oneIn` lose its request or its reply, the same ones for the same seed. */
export function unreliable(proxy: Awaited<ReturnType<typeof zookeeperProxy>>, seed: number, oneIn: number) {
  const faults = { count: 0 };
  let state = seed;
  proxy.onRequest(({ type }) => {
    state = (state * 48_271) % 2_147_483_647;
    if (type !== 'multi' || state % oneIn !== 0) return 'pass';
    return ++faults.count % 2 ? 'drop-reply' : 'drop';
  });
  return faults;
}
