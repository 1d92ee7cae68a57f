import type { Deadline } from '../../core/deadline.ts';
import { BucketlineError } from '../../core/errors.ts';
import type { Arrival } from '../../core/fan-in-types.ts';
import { quote } from '../../core/input.ts';
import { encodeRecord } from '../../core/record.ts';
import type { Stores } from '../../storage/stores.ts';
import type { Op, ZooKeeper } from '../../zookeeper/index.ts';
import { retryOnConflict } from '../../zookeeper/records.ts';
import { hashOf } from '../homes.ts';
import { admit, type Slot, type Tally, type Verdict } from './rules.ts';
import { type FoundFanIn, readAllSlots, readSlots, requireFanIn } from './store.ts';

/**
 * Stores some arrivals in one transaction. Members tend to finish together, and most would lose a compare-and-set on a
 * shared count. So each arrival adds one to the version of the body, whatever that is, and the reply says where it
 * came.
 */
export function countArrivals(
  { zookeeper, markers }: Stores,
  name: string,
  arrivals: Arrival[],
  deadline: Deadline,
): Promise<Tally & { verdicts: Verdict[] }> {
  return retryOnConflict(`arrive at fan-in ${quote(name)}`, deadline, async () => {
    const fanIn = await requireFanIn(zookeeper, name, deadline);
    const { home, body, state } = fanIn;
    const pathOf = ({ member }: { member: string }): string => `${body}/${hashOf(member)}`;
    const slots = await countedSlots(zookeeper, fanIn, [...new Set(arrivals.map(pathOf))], deadline);
    const { verdicts, filled } = admit(fanIn, slots, arrivals, (await zookeeper.clock(deadline)).earliest());
    if (filled.length === 0) return { ...fanIn, verdicts };

    const writes = filled.flatMap((slot): Op[] => {
      const write = { path: pathOf(slot), data: encodeRecord(slot) };
      const failure: Op[] = slot.arrival?.failed ? [{ op: 'set', path: home }] : [];
      return [
        state.digest ? { op: 'set', version: 0, ...write } : { op: 'create', ...write },
        ...failure,
        { op: 'set', path: body },
      ];
    });
    const commit = await markers.commit(
      [{ op: 'check', path: `${home}/state`, version: fanIn.version }, ...writes],
      deadline,
    );
    if (commit.outcome === 'refused') return undefined;
    const arrived = commit.results?.at(-1)?.stat?.version ?? (await recount(zookeeper, fanIn, filled, deadline));

    const tooMany = filled.slice(Math.max(0, filled.length - (arrived - state.parties)));
    // The message leaves them out in any case. This only frees their room.
    const remove = tooMany.map((slot): Op => ({ op: 'delete', path: pathOf(slot) }));
    if (remove.length > 0) await zookeeper.commit(remove, deadline).catch(() => {});
    const isLate = (index: number): boolean => tooMany.some(({ member }) => member === arrivals[index]?.member);
    return { state, arrived, verdicts: verdicts.map((verdict, index) => (isLate(index) ? 'late' : verdict)) };
  });
}

/** The slots at `paths`, without those of arrivals too many, which may not have been taken away yet. */
async function countedSlots(
  zookeeper: ZooKeeper,
  fanIn: FoundFanIn,
  paths: string[],
  deadline: Deadline,
): Promise<Slot[]> {
  const { digest, parties } = fanIn.state;
  const slots = await readSlots(zookeeper, paths, deadline);
  if (digest || slots.length === 0) return slots;
  const arrived = (await zookeeper.stat(fanIn.body, deadline))?.version ?? 0;
  return arrived > parties ? (await readAllSlots(zookeeper, fanIn, deadline)).slice(0, parties) : slots;
}

/** Stands in for a lost reply. If too many have arrived since, it gives the place of the last of `filled`. */
async function recount(zookeeper: ZooKeeper, fanIn: FoundFanIn, filled: Slot[], deadline: Deadline): Promise<number> {
  try {
    const arrived = (await zookeeper.stat(fanIn.body, deadline))?.version ?? 0;
    if (arrived <= fanIn.state.parties) return arrived;
    const slots = await readAllSlots(zookeeper, fanIn, deadline);
    return slots.findIndex(({ member }) => member === filled.at(-1)?.member) + 1;
  } catch (cause) {
    const message = `The arrival at fan-in ${quote(fanIn.state.name)} is stored, but its count is not known.`;
    throw new BucketlineError('OUTCOME_UNKNOWN', message, { cause });
  }
}
