import type { Deadline } from '../../core/deadline.ts';
import type { ZooKeeper } from '../../zookeeper/index.ts';
import { KEEP_MS } from '../limits.ts';
import { deleteNamed, readNamed } from '../named-nodes.ts';
import {
  type BarrierState,
  deleteGatheringRound,
  gatheringRound,
  listRounds,
  type RoundRef,
  readAttendance,
  readRound,
  readSeats,
} from './rounds.ts';
import { endRound } from './transitions.ts';

/** How many rounds a member that lost its session while leaving may miss, and still learn how its own ended. */
const ROUNDS_KEPT = 3;

/** Removes the rounds that lie well before one that has just ended, so that a busy barrier needs no sweeper. */
export async function trimRounds(zookeeper: ZooKeeper, ended: RoundRef, deadline: Deadline): Promise<void> {
  const barrier = ended.number > ROUNDS_KEPT && (await readNamed<BarrierState>(zookeeper, ended.dir, deadline));
  if (!barrier) return;
  for (const round of await listRounds(zookeeper, barrier, deadline)) {
    if (round.number <= ended.number - ROUNDS_KEPT) await clearRound(zookeeper, round, Infinity, deadline);
  }
}

/** Removes a barrier's old rounds, and the barrier itself once it has long been idle. Says whether it went. */
export async function sweepBarrier(
  zookeeper: ZooKeeper,
  dir: string,
  now: number,
  deadline: Deadline,
): Promise<boolean> {
  const barrier = await readNamed<BarrierState>(zookeeper, dir, deadline);
  if (!barrier) return false;
  for (const round of await listRounds(zookeeper, barrier, deadline)) {
    if (round.number < barrier.state.round) await clearRound(zookeeper, round, now - KEEP_MS.round, deadline);
  }
  if (barrier.changedAt > now - KEEP_MS.barrier) return false;
  const commit = await zookeeper.commit(
    [...deleteGatheringRound(gatheringRound(barrier)), ...deleteNamed(barrier)],
    deadline,
  );
  return commit.outcome === 'committed';
}

/**
 * Of a round that no member is present in: ends it if none was left to do so, or removes it if it ended by `before`.
 */
async function clearRound(zookeeper: ZooKeeper, round: RoundRef, before: number, deadline: Deadline): Promise<void> {
  const record = await readRound(zookeeper, round, deadline);
  if (!record || record.phase === 'gathering' || (await readSeats(zookeeper, round, deadline)).length > 0) return;
  if (record.phase !== 'open') return record.since <= before ? zookeeper.remove(round.path, deadline) : undefined;

  const { lost } = await readAttendance(zookeeper, round, deadline);
  if (lost.length > 0) {
    await endRound(zookeeper, round, { phase: 'broken', lost }, deadline);
  } else if (((await zookeeper.stat(`${round.path}/done`, deadline))?.mtime ?? 0) <= before) {
    // All are done. Until now, one of them could have come back on a new session to be the last.
    await endRound(zookeeper, round, { phase: 'finished' }, deadline);
  }
}
