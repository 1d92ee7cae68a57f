import type { Deadline } from '../../core/deadline.ts';
import type { ZooKeeper } from '../../zookeeper/index.ts';
import { readRecord } from '../../zookeeper/records.ts';
import { readCounter, readNamed } from '../named-nodes.ts';
import type { BarrierStatus, RoundStatus } from '../types.ts';
import {
  type BarrierState,
  listRounds,
  type RoundRef,
  readAttendance,
  readRoster,
  readRound,
  readSeats,
  readWaiters,
} from './rounds.ts';
import { firstOfEachName, without } from './rules.ts';

export async function barrierStatus(
  zookeeper: ZooKeeper,
  dir: string,
  deadline: Deadline,
): Promise<BarrierStatus | undefined> {
  const barrier = await readNamed<BarrierState>(zookeeper, dir, { ...deadline, fresh: true });
  if (!barrier) return undefined;
  const [refs, names, timeouts] = await Promise.all([
    listRounds(zookeeper, barrier, deadline),
    readRecord<string[]>(zookeeper, barrier.instance, deadline),
    readCounter(zookeeper, dir, deadline),
  ]);
  const all = (
    await Promise.all(refs.map((round) => roundStatus(zookeeper, round, names?.value ?? [], deadline)))
  ).flat();
  const live = ({ state }: RoundStatus): boolean => state === 'gathering' || state === 'open';
  const latestEnded = all.filter((round) => !live(round)).at(-1);
  const { name, parties, rounds, brokenRounds, members, waitedMs, expiries } = barrier.state;
  return {
    name,
    parties,
    waiting: all.find(({ state }) => state === 'gathering')?.members.length ?? 0,
    inside: all.reduce(
      (sum, { state, awaited, lost }) => sum + (state === 'open' ? awaited.length - lost.length : 0),
      0,
    ),
    rounds: all.filter((round) => live(round) || round === latestEnded),
    totals: { rounds, brokenRounds, members, waitedMs, timeouts, expiries },
  };
}

async function roundStatus(
  zookeeper: ZooKeeper,
  round: RoundRef,
  names: string[],
  deadline: Deadline,
): Promise<RoundStatus[]> {
  const record = await readRound(zookeeper, round, deadline);
  if (!record) return [];
  const { number } = round;
  if (record.phase === 'gathering') {
    const waiters = firstOfEachName(
      await readWaiters(zookeeper, round, await readSeats(zookeeper, round, deadline), deadline),
    );
    if (!waiters[0]) return [];
    const members = waiters.map(({ member }) => member);
    const since = new Date(waiters[0].arrivedAt);
    return [{ number, state: 'gathering', since, members, awaited: without(names, members), lost: [] }];
  }
  const members = (await readRoster(zookeeper, round, deadline)).map(([member]) => member);
  const { awaited, lost } =
    record.phase === 'open'
      ? await readAttendance(zookeeper, round, deadline)
      : { awaited: [], lost: record.phase === 'broken' ? record.lost : [] };
  const state = record.phase === 'cancelled' ? 'reset' : record.phase;
  return [{ number, state, since: new Date(record.since), members, awaited, lost }];
}
