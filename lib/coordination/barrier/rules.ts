import { hashOf } from '../named-nodes.ts';

/** Names up to this size can be read straight from a listing. Longer ones would make the listing too large. */
const SPELT_OUT_BYTES = 48;

/** A member that waits. Its seat is the name of its ephemeral node, which no other call of `enter` ever has. */
export interface Waiter {
  member: string;
  seat: string;
  arrivedAt: number;
  order: bigint;
}

/** Who was let into a round, in the order of their arrival: each one's name and ticket. */
export type Roster = [member: string, ticket: string][];

export interface Attendance {
  done: string[];
  /** Not done, the lost among them. */
  awaited: string[];
  /** Neither done nor present. */
  lost: string[];
  /** Every seat of the roster, in order, and which of them are present. */
  ring: { seat: string; present: boolean }[];
}

export function seatOf(member: string, ticket: string): string {
  const bytes = Buffer.from(member);
  return `${bytes.length <= SPELT_OUT_BYTES ? bytes.toString('base64url') : `~${hashOf(member)}`}.${ticket}`;
}

/** The part of a seat that all callers under one name share. */
export function keyOf(seat: string): string {
  return seat.slice(0, seat.indexOf('.'));
}

export function ticketOf(seat: string): string {
  return seat.slice(seat.indexOf('.') + 1);
}

/** The member in a seat, if its name is short enough to be spelt out there. */
export function memberIn(seat: string): string | undefined {
  return seat.startsWith('~') ? undefined : Buffer.from(keyOf(seat), 'base64url').toString();
}

/** The first to come under each name, oldest first. */
export function firstOfEachName(waiters: Waiter[]): Waiter[] {
  const first = new Map<string, Waiter>();
  for (const waiter of [...waiters].sort((a, b) => (a.order < b.order ? -1 : 1))) {
    if (!first.has(waiter.member)) first.set(waiter.member, waiter);
  }
  return [...first.values()];
}

/** `present` must have been read before `done`: a member is done before it goes, so one in neither list is lost. */
export function attendance(roster: Roster, present: string[], done: string[]): Attendance {
  const [isPresent, isDone] = [new Set(present), new Set(done)];
  const members = roster.map(([member, ticket]) => ({ member, seat: seatOf(member, ticket) }));
  const awaited = members.filter(({ seat }) => !isDone.has(seat));
  return {
    done: members.filter(({ seat }) => isDone.has(seat)).map(({ member }) => member),
    awaited: awaited.map(({ member }) => member),
    lost: awaited.filter(({ seat }) => !isPresent.has(seat)).map(({ member }) => member),
    ring: members.map(({ seat }) => ({ seat, present: isPresent.has(seat) })),
  };
}

/** Whom a member is to watch: the next in the ring who is present, which may be itself. */
export function neighbourOf(seat: string, ring: Attendance['ring']): string {
  const after = ring.findIndex((one) => one.seat === seat) + 1;
  return [...ring.slice(after), ...ring.slice(0, after)].find(({ present }) => present)?.seat ?? seat;
}

export function without(names: string[], others: string[]): string[] {
  const excluded = new Set(others);
  return names.filter((name) => !excluded.has(name));
}
