import {
  type GroupBacklog,
  isChargedAtDeadline,
  type Lease,
  type Ledger,
  type Policy,
  type Receipt,
} from './ledger.ts';
import { type Reservation, START_WITHIN_MS } from './rates.ts';

// What a consumer asks for, and the claims that it gets.

/** What a consumer has room for. */
export interface Demand {
  /** Handler calls, and messages for each. */
  batches: number;
  size: number;
  /** How many messages in all the queue's limits have room for. */
  messages?: number;
  /** The suspects that it is running already. */
  suspects?: Suspects;
  /** Groups that it must not get, because a handler that it has aborted is still running them. */
  busyGroups?: string[];
  /** A worker's session timeout, by which a lease is longer if its deadline would be charged. */
  sessionMs?: number;
  /** Each claim is a receive: its messages get receipts, and it has as many as it can of one group. */
  receives?: boolean;
  terms(): Pick<Lease, 'owner' | 'deadline' | 'pulled'>;
}

/** So many suspects. While they run, their consumer starts an isolated one only if that makes no more than `limit`. */
export interface Suspects {
  count: number;
  limit: number;
}

export function together(a: Suspects | undefined, b: Suspects): Suspects {
  return a ? { count: a.count + b.count, limit: Math.min(a.limit, b.limit) } : b;
}

/** Some messages of one group and priority, in order. */
export interface Part {
  group: string;
  priority: number;
  offsets: number[];
  /** The number of this attempt at the first message. */
  attempt: number;
  /** In a receive, one for each offset. */
  receipts?: Receipt[];
  /** The last offset of the lease that a receive took over. */
  takenOverTo?: number;
  /** As in its backlog. */
  of?: string;
}

/** The messages for one call of a handler. */
export interface Claim {
  owner: string;
  token: number;
  deadline: number;
  suspects: Suspects | undefined;
  parts: Part[];
  /** Under a rate limit. Its consumer has to report what became of it. */
  reservation: Reservation | undefined;
}

interface Batch {
  claim: Claim;
  terms: ReturnType<Demand['terms']>;
  room: number;
}

/** Packs the messages that a search finds into as many claims as a consumer has room for, and writes their leases. */
export class ClaimBuilder {
  readonly claims: Claim[] = [];
  /** When the messages have to start by, if a rate limit counts them. */
  readonly startBy: number;
  /** How many messages it has leased. */
  leased = 0;
  readonly #ledger: Ledger;
  readonly #demand: Demand;
  readonly #policy: Policy;
  readonly #now: number;
  /** Leases made here that reach the end of their backlog, and so can take the group's next message too. */
  readonly #growing = new Map<GroupBacklog, { batch: Batch; part: Part }>();
  #filling: Batch | undefined;
  #suspects: Suspects | undefined;

  constructor(ledger: Ledger, demand: Demand, policy: Policy, now: number) {
    this.#ledger = ledger;
    this.#demand = demand;
    this.#policy = policy;
    this.#suspects = demand.suspects;
    this.startBy = now + START_WITHIN_MS;
    this.#now = now;
  }

  /** How many messages the batch being filled, or else the next one, can take. */
  get room(): number {
    return Math.min(this.#messagesLeft, this.#slotRoom);
  }

  get isLimited(): boolean {
    return this.#messagesLeft === 0 && this.#slotRoom > 0;
  }

  get #messagesLeft(): number {
    return (this.#demand.messages ?? Infinity) - this.leased;
  }

  get #slotRoom(): number {
    return this.#filling?.room || (this.claims.length < this.#demand.batches ? this.#demand.size : 0);
  }

  /** Counts a backlog's suspects as if they were leased already. */
  expect({ suspects: count }: GroupBacklog): void {
    this.#suspects = together(this.#suspects, { count, limit: Infinity });
  }

  /** How many of a backlog's first messages may be leased. */
  roomFor(backlog: GroupBacklog): number {
    if (backlog.diedAmong === 0) return this.room;
    const { count, limit } = together(this.#suspects, { count: 0, limit: limitOf(backlog) });
    return Math.max(0, Math.min(this.room, backlog.suspects, limit - count));
  }

  /** `offsets` are the backlog's first messages, and no more than `roomFor` allows. */
  lease(backlog: GroupBacklog, offsets: number[]): void {
    const batch = this.#filling?.room ? this.#filling : this.#open();
    const last = offsets.at(-1) ?? backlog.first;
    const takenOverTo = backlog.lease?.last;
    backlog.attempts++;
    backlog.retryAt = 0;
    backlog.heldUntil = 0;
    const { owner, deadline, pulled } = batch.terms;
    const extraMs = deadline > 0 && isChargedAtDeadline(backlog, this.#policy) ? this.#demand.sessionMs : 0;
    backlog.lease = {
      owner,
      token: batch.claim.token,
      count: offsets.length,
      last,
      since: this.#now,
      deadline: deadline + (extraMs ?? 0),
      pulled,
    };
    const part = {
      group: backlog.group,
      priority: backlog.priority,
      offsets,
      attempt: backlog.attempts,
      of: backlog.of,
      takenOverTo,
    };
    batch.claim.parts.push(part);
    batch.room -= offsets.length;
    this.leased += offsets.length;
    if (backlog.suspects > 0) {
      const suspects = { count: offsets.length, limit: limitOf(backlog) };
      batch.claim.suspects = together(batch.claim.suspects, suspects);
      if (backlog.diedAmong > 0) this.#suspects = together(this.#suspects, suspects);
    }
    const growable = last === backlog.last && !backlog.gap && backlog.suspects === 0;
    if (growable && batch.room > 0) this.#growing.set(backlog, { batch, part });
  }

  /** Adds the group's next message to a lease that was just made. Gives whether it could. */
  grow(backlog: GroupBacklog, offset: number): boolean {
    const growing = this.#growing.get(backlog);
    if (!growing?.batch.room || !backlog.lease) return false;
    growing.part.offsets.push(offset);
    growing.batch.room--;
    this.leased++;
    backlog.lease.count++;
    backlog.lease.last = offset;
    return true;
  }

  #open(): Batch {
    const terms = this.#demand.terms();
    const { owner, deadline } = terms;
    const { rateLimit, groupRateLimit } = this.#policy;
    const reservation = rateLimit || groupRateLimit ? { by: this.startBy, rateLimit, groupRateLimit } : undefined;
    const claim = { owner, deadline, token: ++this.#ledger.token, suspects: undefined, parts: [], reservation };
    this.claims.push(claim);
    this.#filling = { claim, terms, room: this.#demand.size };
    return this.#filling;
  }
}

function limitOf({ diedAmong }: GroupBacklog): number {
  return diedAmong === 0 ? Infinity : Math.ceil(diedAmong / 2);
}
