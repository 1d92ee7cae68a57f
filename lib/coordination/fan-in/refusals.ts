import type { Deadline } from '../../core/deadline.ts';
import type { RefusedArrival } from '../../core/fan-in-types.ts';
import { decodeRecord } from '../../core/record.ts';
import type { ZooKeeper } from '../../zookeeper/index.ts';
import { createRecord } from '../../zookeeper/records.ts';
import { childPaths, hashOf } from '../homes.ts';
import { KEEP_MS, LIMITS } from '../limits.ts';

// A message that has ended has no caller to throw to, so an arrival that cannot be counted is kept here to be seen.
const REFUSED = '/fan-ins/refused';

type Refusal = Omit<RefusedArrival, 'refusedAt'>;

/** Keeps the first refusal of each member, while there is room. */
export async function keepRefusal(zookeeper: ZooKeeper, refusal: Refusal, deadline: Deadline): Promise<void> {
  const stat = await zookeeper.stat(REFUSED, deadline);
  if (!stat) await zookeeper.ensure(REFUSED, deadline);
  else if (stat.numChildren >= LIMITS.refusedArrivals) return;
  const create = createRecord(`${REFUSED}/${hashOf(JSON.stringify([refusal.name, refusal.member]))}`, refusal);
  while ((await zookeeper.commit([create], deadline)).outcome === 'unknown');
}

export async function* listRefusals(zookeeper: ZooKeeper, deadline: () => Deadline): AsyncGenerator<RefusedArrival> {
  const paths = await childPaths(zookeeper, REFUSED, { ...deadline(), fresh: true });
  while (paths.length > 0) {
    for (const node of await Promise.all(paths.splice(0, 100).map((path) => zookeeper.get(path, deadline())))) {
      if (node)
        yield { ...decodeRecord<Refusal>(node.data, 'A refused arrival'), refusedAt: new Date(node.stat.ctime) };
    }
  }
}

export async function expireRefusals(zookeeper: ZooKeeper, now: number, deadline: Deadline): Promise<void> {
  const expire = async (path: string): Promise<void> => {
    const stat = await zookeeper.stat(path, deadline);
    if (stat && stat.ctime <= now - KEEP_MS.refusedArrival) await zookeeper.commit([{ op: 'delete', path }], deadline);
  };
  await Promise.all((await childPaths(zookeeper, REFUSED, deadline)).map(expire));
}
