import type { Deadline } from '../../core/deadline.ts';
import { BucketlineError } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import { encodeRecord } from '../../core/record.ts';
import type { Op, ZooKeeper } from '../../zookeeper/index.ts';
import { createRecord, retryOnConflict } from '../../zookeeper/records.ts';
import { LIMITS } from '../limits.ts';
import { changeState, createNamed, directoryOf, prepareShard, randomId, readNamed } from '../named-nodes.ts';
import type { Parties } from '../options.ts';
import {
  type BarrierState,
  createRound,
  deleteGatheringRound,
  type Ending,
  type FoundBarrier,
  GATHERING,
  gatheringRound,
  listRounds,
  OPEN,
  type Presence,
  presencePath,
  type RoundRef,
  readAttendance,
  readRound,
  readSeats,
  readWaiters,
  setPhase,
} from './rounds.ts';
import { type Attendance, firstOfEachName, keyOf, type Roster, ticketOf } from './rules.ts';

export const NO_TOTALS = { rounds: 0, brokenRounds: 0, members: 0, waitedMs: 0, expiries: 0 } as const;

/** The round that a caller is to join. It makes the barrier, or gives an idle one the caller's parties, if need be. */
export function findGathering(
  zookeeper: ZooKeeper,
  name: string,
  parties: Parties,
  deadline: Deadline,
): Promise<RoundRef> {
  const dir = directoryOf('barriers', name);
  const wanted = { parties: parties.count, digest: parties.digest };
  return retryOnConflict(`enter barrier ${quote(name)}`, deadline, async () => {
    const barrier = await readNamed<BarrierState>(zookeeper, dir, { ...deadline, fresh: true });
    if (barrier?.state.digest === parties.digest) {
      const rounds = (await zookeeper.stat(barrier.instance, deadline))?.numChildren ?? 0;
      if (rounds < LIMITS.rounds) return gatheringRound(barrier);
      throw new BucketlineError('OVERLOADED', `Barrier ${quote(name)} has ${rounds} rounds. Let some end first.`);
    }
    const names = encodeRecord(parties.names ?? []);
    if (!barrier) {
      await prepareShard(zookeeper, dir, name, deadline);
      const state: BarrierState = { name, id: randomId(), round: 1, ...wanted, ...NO_TOTALS };
      const first = gatheringRound({ dir, instance: `${dir}/${state.id}`, state });
      await zookeeper.commit([...createNamed(dir, state, names), ...createRound(first)], deadline);
    } else if (await isInUse(zookeeper, barrier, deadline)) {
      // The members that were seen may be those of a caller that has just set these very parties.
      if ((await readNamed<BarrierState>(zookeeper, dir, deadline))?.state.digest !== barrier.state.digest)
        return undefined;
      const theirs = barrier.state.parties === parties.count ? 'other names' : `${barrier.state.parties} parties`;
      throw new BucketlineError(
        'CONFLICT',
        `Barrier ${quote(name)} is in use with ${theirs}, and this caller gave ${parties.count}. ` +
          'Give every member the same parties.',
      );
    } else {
      const next = gatheringRound({ ...barrier, state: { ...barrier.state, ...wanted } });
      const swap = [...deleteGatheringRound(gatheringRound(barrier)), ...createRound(next)];
      await zookeeper.commit(
        [...changeState(barrier, wanted), { op: 'set', path: barrier.instance, data: names }, ...swap],
        deadline,
      );
    }
    return undefined;
  });
}

/**
 * Opens a round if all its parties are there. The transaction writes to each one's node, which proves that they are.
 */
export async function openIfFull(zookeeper: ZooKeeper, round: RoundRef, deadline: Deadline): Promise<void> {
  await retryOnConflict('open a barrier', deadline, async () => {
    const barrier = await readNamed<BarrierState>(zookeeper, round.dir, deadline);
    if (!barrier || gatheringRound(barrier).path !== round.path) return false;
    const { state } = barrier;
    const seats = await readSeats(zookeeper, round, deadline);
    if (new Set(seats.map(keyOf)).size < state.parties) return false;
    const chosen = firstOfEachName(await readWaiters(zookeeper, round, seats, deadline)).slice(0, state.parties);
    if (chosen.length < state.parties) return undefined;

    const now = (await zookeeper.clock(deadline)).earliest();
    const waitedMs = chosen.reduce((sum, { arrivedAt }) => sum + Math.max(0, now - arrivedAt), state.waitedMs);
    const roster: Roster = chosen.map(({ member, seat }) => [member, ticketOf(seat)]);
    const seating = chosen.map(({ seat }, index): Op => {
      const presence: Presence = { neighbour: chosen[(index + 1) % chosen.length]?.seat ?? seat };
      return { op: 'set', path: presencePath(round, seat), data: encodeRecord(presence) };
    });
    const ops: Op[] = [
      setPhase(round, GATHERING, { phase: 'open' }),
      ...gatherNext(barrier, { rounds: state.rounds + 1, members: state.members + chosen.length, waitedMs }),
      createRecord(`${round.path}/roster`, roster),
      { op: 'create', path: `${round.path}/done` },
      ...seating,
    ];
    return (await zookeeper.commit(ops, deadline)).outcome === 'committed' || undefined;
  });
}

/**
 * Looks at who is in an open round, and ends it if one is lost or all are done. The caller, in `seat`, is then the
 * last. Nobody can come back or be undone, so what it has read cannot turn false before it is written.
 */
export async function review(
  zookeeper: ZooKeeper,
  round: RoundRef,
  seat: string,
  deadline: Deadline,
): Promise<Attendance> {
  const seen = await readAttendance(zookeeper, round, deadline);
  if (seen.lost.length > 0) await endRound(zookeeper, round, { phase: 'broken', lost: seen.lost }, deadline);
  else if (seen.awaited.length === 0) await endRound(zookeeper, round, { phase: 'finished', last: seat }, deadline);
  return seen;
}

/** Ends a round if it is open, and says whether it was. */
export async function endRound(
  zookeeper: ZooKeeper,
  round: RoundRef,
  ending: Ending,
  deadline: Deadline,
): Promise<boolean> {
  let wasOpen = false;
  return retryOnConflict('end a round', deadline, async () => {
    const [barrier, record] = await Promise.all([
      readNamed<BarrierState>(zookeeper, round.dir, deadline),
      readRound(zookeeper, round, deadline),
    ]);
    if (!barrier || record?.phase !== 'open') return wasOpen;
    wasOpen = true;
    const { brokenRounds, expiries } = barrier.state;
    const lost = ending.phase === 'broken' ? ending.lost.length : 0;
    const totals =
      ending.phase === 'finished'
        ? []
        : changeState(barrier, { brokenRounds: brokenRounds + 1, expiries: expiries + lost });
    const commit = await zookeeper.commit([setPhase(round, OPEN, ending), ...totals], deadline);
    return commit.outcome === 'committed' || undefined;
  });
}

/** Ends every round that has a member, and says how many there were. */
export async function resetRounds(zookeeper: ZooKeeper, dir: string, deadline: Deadline): Promise<number> {
  const before = await readNamed<BarrierState>(zookeeper, dir, { ...deadline, fresh: true });
  if (!before) return 0;
  const gathering = gatheringRound(before);
  await retryOnConflict('reset a barrier', deadline, async () => {
    const barrier = await readNamed<BarrierState>(zookeeper, dir, deadline);
    if (!barrier || gatheringRound(barrier).path !== gathering.path) return false;
    if ((await readSeats(zookeeper, gathering, deadline)).length === 0) return false;
    const ops = [setPhase(gathering, GATHERING, { phase: 'cancelled' }), ...gatherNext(barrier, {})];
    return (await zookeeper.commit(ops, deadline)).outcome === 'committed' || undefined;
  });
  let ended = (await readRound(zookeeper, gathering, deadline))?.phase === 'cancelled' ? 1 : 0;
  for (const round of await listRounds(zookeeper, before, deadline)) {
    if (round.number <= gathering.number && (await endRound(zookeeper, round, { phase: 'reset' }, deadline))) ended++;
  }
  return ended;
}

function gatherNext(barrier: FoundBarrier, totals: Partial<BarrierState>): Op[] {
  const state = { ...barrier.state, ...totals, round: barrier.state.round + 1 };
  return [...changeState(barrier, state), ...createRound(gatheringRound({ ...barrier, state }))];
}

async function isInUse(zookeeper: ZooKeeper, barrier: FoundBarrier, deadline: Deadline): Promise<boolean> {
  for (const round of await listRounds(zookeeper, barrier, deadline)) {
    const phase = (await readRound(zookeeper, round, deadline))?.phase;
    if ((phase === 'gathering' || phase === 'open') && (await readSeats(zookeeper, round, deadline)).length > 0)
      return true;
  }
  return false;
}
