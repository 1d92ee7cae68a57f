import { isDeepStrictEqual } from 'node:util';
import type { Deadline } from '../../core/deadline.ts';
import { BucketlineError } from '../../core/errors.ts';
import type { FanInSummary } from '../../core/fan-in-types.ts';
import { quote } from '../../core/input.ts';
import type { MessageOptions } from '../../core/options.ts';
import { decodeRecord } from '../../core/record.ts';
import type { Settings } from '../../core/settings.ts';
import type { Body, Enqueued } from '../../core/types.ts';
import type { Stores } from '../../storage/stores.ts';
import type { Refused } from '../../zookeeper/commit-markers.ts';
import type { Op, ReadOptions, ZooKeeper } from '../../zookeeper/index.ts';
import { createRecord, retryOnConflict } from '../../zookeeper/records.ts';
import {
  changeState,
  childPaths,
  createHome,
  deleteHome,
  type Found,
  find,
  hashOf,
  homeOf,
  prepareShard,
  randomId,
} from '../homes.ts';
import { KEEP_MS } from '../limits.ts';
import {
  type Definition,
  dueInMs,
  type FanInState,
  failuresIn,
  messageFrom,
  type Slot,
  summaryOf,
  type Tally,
} from './rules.ts';

/** What fan-ins need of the queues that they report to. */
export interface FanInQueues {
  settingsOf(queue: string): Promise<Settings>;
  /** Enqueues a message in one transaction with other ops, so that either all happen or none does. */
  enqueueWith(
    queue: string,
    body: Body,
    options: MessageOptions,
    ops: Op[],
    deadline: Deadline,
  ): Promise<Enqueued | Refused>;
}

export type FoundFanIn = Found<FanInState> & Tally;

const OPTION_OF: Record<keyof Definition, string> = {
  parties: 'parties',
  digest: 'parties',
  queue: 'queue',
  group: 'group',
  fanIn: 'fanIn',
  timeoutMs: 'timeoutMs',
};

/**
 * An alarm is an empty node beside the home. Its name tells the sweeper, from a listing alone, when to look: on every
 * pass until the fan-in has fired, and then not until it is to be removed.
 */
function alarmPath(home: string, { fired }: Pick<FanInState, 'fired'>): string {
  return `${home}@${fired ? fired.at + KEEP_MS.fanIn : 0}`;
}

export function parseAlarm(path: string): { home: string; at: number } | undefined {
  const [home = '', at] = path.split('@');
  return at === undefined ? undefined : { home, at: Number(at) };
}

export async function findFanIn(
  zookeeper: ZooKeeper,
  home: string,
  options: ReadOptions,
): Promise<FoundFanIn | undefined> {
  const found = await find<FanInState>(zookeeper, home, options);
  const body = found && (await zookeeper.stat(found.body, { ...options, fresh: false }));
  return body && { ...found, arrived: body.version };
}

export async function requireFanIn(zookeeper: ZooKeeper, name: string, deadline: Deadline): Promise<FoundFanIn> {
  const fanIn = await findFanIn(zookeeper, homeOf('fan-ins', name), { ...deadline, fresh: true });
  if (fanIn) return fanIn;
  throw new BucketlineError(
    'NOT_FOUND',
    `Fan-in ${quote(name)} does not exist. Create it with createFanIn() before its members start.`,
  );
}

export async function readSummary(
  zookeeper: ZooKeeper,
  home: string,
  deadline: Deadline,
): Promise<FanInSummary | undefined> {
  const [failures, fanIn] = await Promise.all([zookeeper.stat(home, deadline), findFanIn(zookeeper, home, deadline)]);
  return fanIn && summaryOf(fanIn.state, fanIn.arrived, failures?.version ?? 0);
}

/** Those of `paths` that exist, in the order in which they were made. */
export async function readSlots(zookeeper: ZooKeeper, paths: string[], deadline: Deadline): Promise<Slot[]> {
  const nodes = await Promise.all(paths.map((path) => zookeeper.get(path, deadline)));
  return nodes
    .flatMap((node) => (node ? { slot: decodeRecord<Slot>(node.data, 'An arrival'), made: node.stat.czxid } : []))
    .sort((a, b) => Number(a.made - b.made) || a.slot.order - b.slot.order)
    .map(({ slot }) => slot);
}

export async function readAllSlots(zookeeper: ZooKeeper, { body }: FoundFanIn, deadline: Deadline): Promise<Slot[]> {
  return readSlots(zookeeper, await childPaths(zookeeper, body, deadline), deadline);
}

export function createFanIn(
  { zookeeper, markers }: Stores,
  { name, definition, members }: { name: string; definition: Definition; members: string[] },
  deadline: Deadline,
): Promise<Tally & { created: boolean }> {
  const home = homeOf('fan-ins', name);
  return retryOnConflict(`create fan-in ${quote(name)}`, deadline, async () => {
    const stored = await findFanIn(zookeeper, home, { ...deadline, fresh: true });
    if (stored) {
      const keys = Object.keys(OPTION_OF) as (keyof Definition)[];
      const other = keys.find((key) => !isDeepStrictEqual(stored.state[key], definition[key]));
      if (!other) return { ...stored, created: false };
      throw new BucketlineError(
        'CONFLICT',
        `Fan-in ${quote(name)} exists, and its "${OPTION_OF[other]}" differs. Give the same options, or another name.`,
      );
    }
    await prepareShard(zookeeper, home, name, deadline);
    const createdAt = (await zookeeper.clock(deadline)).latest();
    const state: FanInState = { name, id: randomId(), ...definition, createdAt };
    const slots = members.map((member, order) =>
      createRecord(`${home}/${state.id}/${hashOf(member)}`, { member, order }),
    );
    const alarm: Op = { op: 'create', path: alarmPath(home, state) };
    const commit = await markers.commit([...createHome(home, state), alarm, ...slots], deadline);
    return commit.outcome === 'committed' ? { state, arrived: 0, created: true } : undefined;
  });
}

/** Enqueues the message if one is owed, in the transaction that stores the outcome. Says whether this call did. */
export function fire(
  { zookeeper }: Stores,
  queues: FanInQueues,
  home: string,
  now: number,
  deadline: Deadline,
): Promise<boolean> {
  return retryOnConflict('complete a fan-in', deadline, async () => {
    const fanIn = await findFanIn(zookeeper, home, deadline);
    if (!fanIn || dueInMs(fanIn, now) > 0) return false;
    const { parties, queue, group, fanIn: parent } = fanIn.state;
    const message = messageFrom(fanIn.state, await readAllSlots(zookeeper, fanIn, deadline));
    const { outcome, arrivals } = message;
    const fired = { at: now, outcome, arrived: arrivals.length, failed: failuresIn(arrivals) };
    const ops: Op[] = [
      ...changeState(fanIn, { fired }),
      // A timeout must not leave out an arrival that has been counted since it looked.
      { op: 'check', path: fanIn.body, version: fanIn.arrived < parties ? fanIn.arrived : undefined },
      { op: 'delete', path: alarmPath(home, fanIn.state) },
      { op: 'create', path: alarmPath(home, { fired }) },
    ];
    return 'id' in (await queues.enqueueWith(queue, message, { group, fanIn: parent }, ops, deadline)) || undefined;
  });
}

/** Removes it whole, in one transaction, unless it has changed since it was read. */
export async function removal(zookeeper: ZooKeeper, fanIn: FoundFanIn, deadline: Deadline): Promise<Op[]> {
  const paths = [alarmPath(fanIn.home, fanIn.state), ...(await childPaths(zookeeper, fanIn.body, deadline))];
  return [...paths.map((path): Op => ({ op: 'delete', path })), ...deleteHome(fanIn)];
}
