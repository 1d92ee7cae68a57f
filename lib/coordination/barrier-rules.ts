import { hashOf } from './named-nodes.ts';

/** Names up to this size can be read straight from a listing. Longer ones would make the listing too large. */
const SPELT_OUT_BYTES = 48;

/** A member that waits. `node` is the name of its ephemeral znode, which no other call of `enter` ever has. */
export interface Waiter {
  member: string;
  node: string;
  arrivedAt: number;
  order: bigint;
}

/** The members that were let into a round, in the order of their arrival. */
export type Roster = [member: string, callId: string][];

export interface MemberStates {
  done: string[];
  /** The members that are not done, including the lost. */
  awaited: string[];
  /** The members that are neither done nor present. */
  lost: string[];
  /** The node of each member, in the order of the roster. */
  nodes: { node: string; present: boolean }[];
}

export function nodeOf(member: string, callId: string): string {
  const bytes = Buffer.from(member);
  return `${bytes.length <= SPELT_OUT_BYTES ? bytes.toString('base64url') : `~${hashOf(member)}`}.${callId}`;
}

/** Gives the part of a node's name that all calls for the same member share. */
export function keyOf(node: string): string {
  return node.slice(0, node.indexOf('.'));
}

export function callIdOf(node: string): string {
  return node.slice(node.indexOf('.') + 1);
}

/** Gives a node's member, if its name is short enough to be spelt out in the node's. */
export function memberIn(node: string): string | undefined {
  return node.startsWith('~') ? undefined : Buffer.from(keyOf(node), 'base64url').toString();
}

/** Gives the first waiter to come under each name, oldest first. */
export function firstOfEachName(waiters: Waiter[]): Waiter[] {
  const first = new Map<string, Waiter>();
  for (const waiter of [...waiters].sort((a, b) => (a.order < b.order ? -1 : 1))) {
    if (!first.has(waiter.member)) first.set(waiter.member, waiter);
  }
  return [...first.values()];
}

/** `present` must have been read before `done`: a member is done before it goes, so one in neither list is lost. */
export function memberStates(roster: Roster, present: string[], done: string[]): MemberStates {
  const [isPresent, isDone] = [new Set(present), new Set(done)];
  const members = roster.map(([member, callId]) => ({ member, node: nodeOf(member, callId) }));
  const awaited = members.filter(({ node }) => !isDone.has(node));
  return {
    done: members.filter(({ node }) => isDone.has(node)).map(({ member }) => member),
    awaited: awaited.map(({ member }) => member),
    lost: awaited.filter(({ node }) => !isPresent.has(node)).map(({ member }) => member),
    nodes: members.map(({ node }) => ({ node, present: isPresent.has(node) })),
  };
}

/** Gives the node that a member is to watch: the next one present, wrapping round, which may be its own. */
export function neighbourOf(node: string, nodes: MemberStates['nodes']): string {
  const after = nodes.findIndex((one) => one.node === node) + 1;
  return [...nodes.slice(after), ...nodes.slice(0, after)].find(({ present }) => present)?.node ?? node;
}

export function without(names: string[], others: string[]): string[] {
  const excluded = new Set(others);
  return names.filter((name) => !excluded.has(name));
}
