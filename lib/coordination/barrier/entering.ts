import { BucketlineError } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import { decodeRecord, encodeRecord } from '../../core/record.ts';
import type { Op, Session, ZooKeeper } from '../../zookeeper/index.ts';
import { BarrierBrokenError, BarrierTimeoutError } from '../errors.ts';
import { LIMITS } from '../limits.ts';
import { increment, randomId } from '../named-nodes.ts';
import type { Parties } from '../options.ts';
import {
  type Cancellation,
  type SessionDeadline,
  sessionDeadline,
  TIMED_OUT,
  type Waits,
  WatchWaiter,
} from '../waits.ts';
import {
  GATHERING,
  type Presence,
  presencePath,
  type RoundRecord,
  type RoundRef,
  readArrived,
  readRoster,
  readRound,
  removePresence,
} from './rounds.ts';
import { seatOf, ticketOf, without } from './rules.ts';
import { findGathering, openIfFull, review } from './transitions.ts';

export interface Entrant {
  name: string;
  parties: Parties;
  member: string;
}

/** A member that has been let in, and the seat of the one that it is to watch. */
export interface Seated {
  round: RoundRef;
  seat: string;
  session: Session;
  neighbour: string;
}

/** One try at one round, on one session. */
interface Place extends Omit<Seated, 'neighbour'> {
  /** Its node is known to have been made. */
  arrived: boolean;
  /** Its arrival may have been the one that filled the round. */
  mustCount: boolean;
}

/** One member's wait for a round to open. The arrival that fills the round opens it, and the others wake nobody. */
export class Entering {
  readonly #waits: Waits;
  readonly #zookeeper: ZooKeeper;
  readonly #entrant: Entrant;
  #place: Place | undefined;

  constructor(waits: Waits, entrant: Entrant) {
    this.#waits = waits;
    this.#zookeeper = waits.stores.zookeeper;
    this.#entrant = entrant;
  }

  async run(cancellation: Cancellation): Promise<Seated> {
    const { cancelled, callerGone } = cancellation;
    const result = await this.#waits
      .acrossSessions(callerGone, (bound) => this.#wait(cancellation, bound))
      .catch((error: unknown) => {
        const place = this.#place;
        if (place)
          this.#waits.detach(removePresence(this.#zookeeper, place.round, place.seat, sessionDeadline(place.session)));
        throw error;
      });
    if (!Array.isArray(result)) return result;
    if (cancelled.reason !== TIMED_OUT) throw cancelled.reason;
    const { name, parties } = this.#entrant;
    throw new BarrierTimeoutError(
      name,
      'enter',
      parties.count,
      result,
      parties.names && without(parties.names, result),
    );
  }

  /** Gives the member's seat or, if it was withdrawn, the names that had arrived. */
  async #wait({ cancelled, callerGone }: Cancellation, bound: SessionDeadline): Promise<Seated | string[]> {
    const [waits, zookeeper] = [this.#waits, this.#zookeeper];
    const waiter = new WatchWaiter(zookeeper, [cancelled, bound.signal]);
    // A caller whose time is up still takes a round that it fills. One that has no use for a seat must not open one.
    const wanted = (): boolean => !callerGone.aborted && (!cancelled.aborted || cancelled.reason === TIMED_OUT);
    try {
      while (this.#place || wanted()) {
        this.#place ??= await this.#nextPlace(bound);
        const place = this.#place;
        const { round } = place;
        const expired = place.session !== bound.session;
        if (!place.arrived && !expired && wanted() && !(await this.#arrive(place, bound, callerGone))) continue;
        const record = await readRound(zookeeper, round, { ...bound, fresh: expired, watch: waiter.watch });

        if (record?.phase !== 'gathering') {
          const seated = await this.#seatIn(place, record, bound);
          if (seated) return seated;
          this.#place = undefined;
        } else if (expired || !place.arrived) {
          if (await this.#withdraw(place, bound, false)) this.#place = undefined;
        } else if (place.mustCount && wanted()) {
          await waits.share(`open ${round.path}`, (deadline) => openIfFull(zookeeper, round, deadline));
          place.mustCount = false;
        } else if (cancelled.aborted) {
          const timedOut = cancelled.reason === TIMED_OUT;
          const arrived = timedOut
            ? await waits.share(`arrived ${round.path}`, (deadline) => readArrived(zookeeper, round, deadline))
            : [];
          if (await this.#withdraw(place, bound, timedOut)) return [...arrived];
        } else {
          await waiter.sleep();
        }
      }
      return [];
    } finally {
      waiter[Symbol.dispose]();
    }
  }

  async #nextPlace({ session }: SessionDeadline): Promise<Place> {
    const { name, parties, member } = this.#entrant;
    const key = `gathering ${parties.digest} ${name}`;
    const round = await this.#waits.share(key, (deadline) => findGathering(this.#zookeeper, name, parties, deadline));
    return { round, seat: seatOf(member, randomId()), session, arrived: false, mustCount: false };
  }

  /** Makes the member's node if the round is still gathering. Says whether ZooKeeper answered. */
  async #arrive(place: Place, bound: SessionDeadline, callerGone: AbortSignal): Promise<boolean> {
    const { name, parties, member } = this.#entrant;
    const { round, seat } = place;
    const presence: Presence = { member };
    const commit = await this.#zookeeper.commit(
      [
        { op: 'check', path: round.path, version: GATHERING },
        { op: 'create', path: presencePath(round, seat), data: encodeRecord(presence), ephemeral: true },
        // Written only for its reply, which counts the members as they were at this very arrival.
        { op: 'set', path: `${round.path}/present` },
      ],
      // An arrival that is still waiting for a connection is not sent once its caller has gone.
      { ...bound, signal: callerGone },
    );
    if (commit.outcome === 'unknown') return false;
    const count = commit.outcome === 'committed' ? commit.results[2]?.stat?.numChildren : undefined;
    place.arrived = commit.outcome === 'committed' || commit.reason === 'node-exists';
    place.mustCount = count === undefined || count >= parties.count;
    if ((count ?? 0) > LIMITS.children && (await this.#withdraw(place, bound, false))) {
      throw new BucketlineError(
        'OVERLOADED',
        `Barrier ${quote(name)} has ${LIMITS.children} callers. Try again later.`,
      );
    }
    return true;
  }

  /** Says whether the member is out. If not, the round has stopped gathering, and may have let it in. */
  async #withdraw({ round, seat }: Place, bound: SessionDeadline, timedOut: boolean): Promise<boolean> {
    const gathering: Op = { op: 'check', path: round.path, version: GATHERING };
    const ops: Op[] = [gathering, { op: 'delete', path: presencePath(round, seat) }];
    if (timedOut) ops.push(increment(round.dir));
    for (;;) {
      const commit = await this.#zookeeper.commit(ops, bound);
      if (commit.outcome !== 'unknown') return commit.outcome === 'committed' || commit.op !== gathering;
    }
  }

  /** What a round that has stopped gathering means for this member: a seat, an error, or a try at the next round. */
  async #seatIn(place: Place, record: RoundRecord | undefined, bound: SessionDeadline): Promise<Seated | undefined> {
    const zookeeper = this.#zookeeper;
    const { round, seat, session } = place;
    const broken = (lost: string[]): Error => new BarrierBrokenError(this.#entrant.name, round.number, lost);
    const node = await zookeeper.get(presencePath(round, seat), bound);
    const presence = node && decodeRecord<Presence>(node.data, 'A barrier member');
    const neighbour = presence && 'neighbour' in presence ? presence.neighbour : undefined;
    if (neighbour && session === bound.session && record?.phase === 'open') return { round, seat, session, neighbour };

    if (node) await removePresence(zookeeper, round, seat, bound);
    if (record?.phase === 'cancelled' && (node || place.arrived)) throw broken([]);
    const wasIn =
      neighbour !== undefined ||
      (session !== bound.session &&
        (await readRoster(zookeeper, round, bound)).some(([, id]) => id === ticketOf(seat)));
    if (!wasIn) return undefined;
    if (record?.phase === 'broken') throw broken(record.lost);
    throw broken(record?.phase === 'open' ? (await review(zookeeper, round, seat, bound)).lost : []);
  }
}
