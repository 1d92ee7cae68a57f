import { posix } from 'node:path';
import type { Deadline } from '../../core/deadline.ts';
import { decodeRecord, encodeRecord } from '../../core/record.ts';
import type { Op, ReadOptions, ZooKeeper } from '../../zookeeper/index.ts';
import { createRecord, readRecord } from '../../zookeeper/records.ts';
import { childPaths, type NamedNode, type NamedState } from '../named-nodes.ts';
import { type Attendance, attendance, memberIn, type Roster, type Waiter } from './rules.ts';

export interface BarrierState extends NamedState {
  /** The round that is gathering, and the number and digest of its parties. Earlier rounds may still be open. */
  round: number;
  parties: number;
  digest: string;
  rounds: number;
  brokenRounds: number;
  members: number;
  waitedMs: number;
  expiries: number;
}

export type FoundBarrier = NamedNode<BarrierState>;

/** A round's node is written once when it stops gathering and once when it ends, so its version tells its phase. */
export const GATHERING = 0;
export const OPEN = 1;

/** `last` is the seat of the member that was told that it is the last. */
export type Ending = { phase: 'finished'; last?: string } | { phase: 'broken'; lost: string[] } | { phase: 'reset' };

/** A round is `cancelled` if it is reset before it opens. */
export type RoundRecord = { phase: 'gathering' | 'open' | 'cancelled' } | Ending;

export interface RoundRef {
  dir: string;
  path: string;
  number: number;
}

/** What an ephemeral node holds: its member's name until the round opens, and then the seat that it is to watch. */
export type Presence = { member: string } | { neighbour: string };

/** The digest is in the path, so a caller that counts on other parties finds no round there. */
export function gatheringRound({ dir, instance, state }: Omit<FoundBarrier, 'version' | 'changedAt'>): RoundRef {
  return { dir, path: `${instance}/${state.round}-${state.digest}`, number: state.round };
}

export function createRound({ path }: RoundRef): Op[] {
  return [createRecord(path, { phase: 'gathering' }), { op: 'create', path: `${path}/present` }];
}

/** Refused if anyone is waiting there. */
export function deleteGatheringRound({ path }: RoundRef): Op[] {
  return [
    { op: 'delete', path: `${path}/present` },
    { op: 'delete', path, version: GATHERING },
  ];
}

export function setPhase({ path }: RoundRef, version: number, record: RoundRecord): Op {
  return { op: 'set', path, version, data: encodeRecord(record) };
}

export function presencePath({ path }: RoundRef, seat: string): string {
  return `${path}/present/${seat}`;
}

/** Oldest first. */
export async function listRounds(
  zookeeper: ZooKeeper,
  { dir, instance }: FoundBarrier,
  deadline: Deadline,
): Promise<RoundRef[]> {
  return (await childPaths(zookeeper, instance, deadline))
    .map((path) => ({ dir, path, number: Number.parseInt(posix.basename(path), 10) }))
    .sort((a, b) => a.number - b.number);
}

export async function readRound(
  zookeeper: ZooKeeper,
  { path }: RoundRef,
  options: ReadOptions,
): Promise<(RoundRecord & { since: number }) | undefined> {
  const node = await zookeeper.get(path, options);
  return node && { ...decodeRecord<RoundRecord>(node.data, `The znode ${path}`), since: node.stat.mtime };
}

export async function readSeats(zookeeper: ZooKeeper, { path }: RoundRef, options: ReadOptions): Promise<string[]> {
  return (await zookeeper.children(`${path}/present`, options)) ?? [];
}

export async function readWaiters(
  zookeeper: ZooKeeper,
  round: RoundRef,
  seats: string[],
  deadline: Deadline,
): Promise<Waiter[]> {
  const waiters = seats.map(async (seat): Promise<Waiter[]> => {
    const node = await zookeeper.get(presencePath(round, seat), deadline);
    const presence = node && decodeRecord<Presence>(node.data, 'A barrier member');
    if (!presence || !('member' in presence)) return [];
    return [{ member: presence.member, seat, arrivedAt: node.stat.ctime, order: node.stat.czxid }];
  });
  return (await Promise.all(waiters)).flat();
}

/** The names that wait at a round, sorted. Every member that times out asks, so it reads as few nodes as it can. */
export async function readArrived(zookeeper: ZooKeeper, round: RoundRef, deadline: Deadline): Promise<string[]> {
  const seats = await readSeats(zookeeper, round, deadline);
  const hashed = seats.filter((seat) => memberIn(seat) === undefined);
  const long = (await readWaiters(zookeeper, round, hashed, deadline)).map(({ member }) => member);
  return [...new Set([...seats.flatMap((seat) => memberIn(seat) ?? []), ...long])].sort();
}

export async function readRoster(zookeeper: ZooKeeper, { path }: RoundRef, deadline: Deadline): Promise<Roster> {
  return (await readRecord<Roster>(zookeeper, `${path}/roster`, deadline))?.value ?? [];
}

export async function readAttendance(zookeeper: ZooKeeper, round: RoundRef, deadline: Deadline): Promise<Attendance> {
  const present = await readSeats(zookeeper, round, deadline);
  const [done = [], roster] = await Promise.all([
    zookeeper.children(`${round.path}/done`, deadline),
    readRoster(zookeeper, round, deadline),
  ]);
  return attendance(roster, present, done);
}

export async function removePresence(
  zookeeper: ZooKeeper,
  round: RoundRef,
  seat: string,
  deadline: Deadline,
): Promise<void> {
  const remove: Op = { op: 'delete', path: presencePath(round, seat) };
  while ((await zookeeper.commit([remove], deadline)).outcome === 'unknown');
}
