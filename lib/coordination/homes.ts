import { createHash, randomBytes, randomInt } from 'node:crypto';
import { posix } from 'node:path';
import type { Deadline } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { decodeRecord, encodeRecord } from '../core/record.ts';
import type { Op, ReadOptions, ZooKeeper } from '../zookeeper/index.ts';
import { createRecord, replace } from '../zookeeper/records.ts';
import { LIMITS } from './limits.ts';

/*
 * Each name has a home, /<kind>/<shard>/<hash of the name>. That of a barrier, lock or fan-in holds its `state` and its
 * body, a node named by a random id with everything else below it. A name can be removed and used again, and a version
 * check cannot tell, so each change of the state also checks that its body is still there.
 */

export type Kind = 'barriers' | 'locks' | 'sequences' | 'fan-ins';

export interface Named {
  name: string;
  id: string;
}

/** A state as it was read. */
export interface Found<State extends Named> {
  home: string;
  body: string;
  state: State;
  version: number;
  changedAt: number;
}

/** How many homes are worked on at a time. */
const WINDOW = 32;

export function hashOf(text: string): string {
  return createHash('sha256').update(text).digest().toString('base64url', 0, 16);
}

export function randomId(): string {
  return randomBytes(9).toString('base64url');
}

export function homeOf(kind: Kind, name: string): string {
  const hash = hashOf(name);
  const shard = Buffer.from(hash, 'base64url').readUInt8() % LIMITS.shards;
  return `/${kind}/${String(shard).padStart(2, '0')}/${hash}`;
}

export async function find<State extends Named>(
  zookeeper: ZooKeeper,
  home: string,
  options: ReadOptions,
): Promise<Found<State> | undefined> {
  const node = await zookeeper.get(`${home}/state`, options);
  if (!node) return undefined;
  const state = decodeRecord<State>(node.data, `The znode ${home}/state`);
  return { home, body: `${home}/${state.id}`, state, version: node.stat.version, changedAt: node.stat.mtime };
}

/** Makes the shard of a new home, or refuses the name if that is full. */
export async function prepareShard(
  zookeeper: ZooKeeper,
  home: string,
  name: string,
  deadline: Deadline,
): Promise<void> {
  const shard = posix.dirname(home);
  const stat = await zookeeper.stat(shard, deadline);
  if (!stat) return zookeeper.ensure(shard, deadline);
  if (stat.numChildren < LIMITS.children) return;
  throw new BucketlineError(
    'OVERLOADED',
    `There are too many ${home.split('/')[1]} to add ${quote(name)}. Use fewer names, or another root.`,
  );
}

export function createHome(home: string, state: Named, body?: Buffer): Op[] {
  return [
    { op: 'create', path: home },
    createRecord(`${home}/state`, state),
    { op: 'create', path: `${home}/${state.id}`, data: body },
  ];
}

export function changeState<State extends Named>(found: Found<State>, changes: Partial<State>): Op[] {
  const data = encodeRecord({ ...found.state, ...changes });
  return [{ op: 'check', path: found.body }, ...replace(`${found.home}/state`, found.version, data)];
}

/** Refused unless the body is empty and the state is as it was read. */
export function deleteHome({ home, body, version }: Found<Named>): Op[] {
  return [
    { op: 'delete', path: body },
    { op: 'delete', path: `${home}/state`, version },
    { op: 'delete', path: home },
  ];
}

/** Callers tend to time out all at once, so the count is the version of the home, which needs no compare-and-set. */
export function countTimeout(home: string): Op {
  return { op: 'set', path: home };
}

export async function readTimeouts(zookeeper: ZooKeeper, home: string, deadline: Deadline): Promise<number> {
  return ((await zookeeper.stat(home, deadline))?.version ?? 0) >>> 0;
}

export async function childPaths(zookeeper: ZooKeeper, parent: string, options: ReadOptions): Promise<string[]> {
  return ((await zookeeper.children(parent, options)) ?? []).map((child) => `${parent}/${child}`);
}

async function shardsOf(zookeeper: ZooKeeper, kind: Kind, deadline: Deadline): Promise<string[]> {
  return (await childPaths(zookeeper, `/${kind}`, { ...deadline, fresh: true })).filter((path) => /\/\d+$/.test(path));
}

export function* windows(paths: string[]): Generator<string[]> {
  for (let start = 0; start < paths.length; start += WINDOW) yield paths.slice(start, start + WINDOW);
}

/** What `read` makes of each home that comes after that of the name `after`, in the order of their paths. */
export async function* listHomes<T>(
  zookeeper: ZooKeeper,
  { kind, after, deadline }: { kind: Kind; after: string | undefined; deadline(): Deadline },
  read: (home: string, deadline: Deadline) => Promise<T | undefined>,
): AsyncGenerator<T> {
  const last = after === undefined ? '' : homeOf(kind, after);
  for (const shard of await shardsOf(zookeeper, kind, deadline())) {
    if (shard < posix.dirname(last)) continue;
    // A fan-in's alarm lies beside its home, and has an "@" in its name.
    const homes = (await childPaths(zookeeper, shard, deadline())).filter((path) => path > last && !path.includes('@'));
    for (const window of windows(homes)) {
      for (const item of await Promise.all(window.map((home) => read(home, deadline())))) if (item) yield item;
    }
  }
}

/** Shows `visit` all that the shards hold. It starts anywhere, so that passes which run out of time still cover all. */
export async function visitShards(
  zookeeper: ZooKeeper,
  kind: Kind,
  deadline: () => Deadline,
  visit: (path: string) => Promise<void>,
): Promise<void> {
  const shards = await shardsOf(zookeeper, kind, deadline());
  const start = randomInt(shards.length || 1);
  for (const shard of [...shards.slice(start), ...shards.slice(0, start)]) {
    for (const window of windows(await childPaths(zookeeper, shard, deadline()))) await Promise.all(window.map(visit));
  }
}
