import { BucketlineError } from '../../core/errors.ts';
import { quote } from '../../core/input.ts';
import { decodeRecord, encodeRecord } from '../../core/record.ts';
import type { Op, Session, ZooKeeper } from '../../zookeeper/index.ts';
import { BarrierBrokenError, BarrierTimeoutError } from '../errors.ts';
import { countTimeout, randomId } from '../homes.ts';
import { LIMITS } from '../limits.ts';
import { Lookout } from '../lookout.ts';
import { type Parties, without } from '../parties.ts';
import { type Bound, boundTo, type Patience, type Scope, TIMED_OUT } from '../scope.ts';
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
import { seatOf, ticketOf } from './rules.ts';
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
  readonly #scope: Scope;
  readonly #zookeeper: ZooKeeper;
  readonly #entrant: Entrant;
  #place: Place | undefined;

  constructor(scope: Scope, entrant: Entrant) {
    this.#scope = scope;
    this.#zookeeper = scope.stores.zookeeper;
    this.#entrant = entrant;
  }

  async run(patience: Patience): Promise<Seated> {
    const { over, gone } = patience;
    const result = await this.#scope
      .acrossSessions(gone, (bound) => this.#wait(patience, bound))
      .catch((error: unknown) => {
        const place = this.#place;
        if (place) this.#scope.detach(removePresence(this.#zookeeper, place.round, place.seat, boundTo(place.session)));
        throw error;
      });
    if (!Array.isArray(result)) return result;
    if (over.reason !== TIMED_OUT) throw over.reason;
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
  async #wait({ over, gone }: Patience, bound: Bound): Promise<Seated | string[]> {
    const [scope, zookeeper] = [this.#scope, this.#zookeeper];
    const lookout = new Lookout(zookeeper, [over, bound.signal]);
    // A caller whose time is up still takes a round that it fills. One that has no use for a seat must not open one.
    const wanted = (): boolean => !gone.aborted && (!over.aborted || over.reason === TIMED_OUT);
    try {
      while (this.#place || wanted()) {
        this.#place ??= await this.#nextPlace(bound);
        const place = this.#place;
        const { round } = place;
        const expired = place.session !== bound.session;
        if (!place.arrived && !expired && wanted() && !(await this.#arrive(place, bound, gone))) continue;
        const record = await readRound(zookeeper, round, { ...bound, fresh: expired, watch: lookout.watch });

        if (record?.phase !== 'gathering') {
          const seated = await this.#seatIn(place, record, bound);
          if (seated) return seated;
          this.#place = undefined;
        } else if (expired || !place.arrived) {
          if (await this.#withdraw(place, bound, false)) this.#place = undefined;
        } else if (place.mustCount && wanted()) {
          await scope.share(`open ${round.path}`, (deadline) => openIfFull(zookeeper, round, deadline));
          place.mustCount = false;
        } else if (over.aborted) {
          const timedOut = over.reason === TIMED_OUT;
          const arrived = timedOut
            ? await scope.share(`arrived ${round.path}`, (deadline) => readArrived(zookeeper, round, deadline))
            : [];
          if (await this.#withdraw(place, bound, timedOut)) return [...arrived];
        } else {
          await lookout.sleep();
        }
      }
      return [];
    } finally {
      lookout.close();
    }
  }

  async #nextPlace({ session }: Bound): Promise<Place> {
    const { name, parties, member } = this.#entrant;
    const key = `gathering ${parties.digest} ${name}`;
    const round = await this.#scope.share(key, (deadline) => findGathering(this.#zookeeper, name, parties, deadline));
    return { round, seat: seatOf(member, randomId()), session, arrived: false, mustCount: false };
  }

  /** Makes the member's node if the round is still gathering. Says whether ZooKeeper answered. */
  async #arrive(place: Place, bound: Bound, gone: AbortSignal): Promise<boolean> {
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
      { ...bound, signal: gone },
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
  async #withdraw({ round, seat }: Place, bound: Bound, timedOut: boolean): Promise<boolean> {
    const gathering: Op = { op: 'check', path: round.path, version: GATHERING };
    const ops: Op[] = [gathering, { op: 'delete', path: presencePath(round, seat) }];
    if (timedOut) ops.push(countTimeout(round.home));
    for (;;) {
      const commit = await this.#zookeeper.commit(ops, bound);
      if (commit.outcome !== 'unknown') return commit.outcome === 'committed' || commit.op !== gathering;
    }
  }

  /** What a round that has stopped gathering means for this member: a seat, an error, or a try at the next round. */
  async #seatIn(place: Place, record: RoundRecord | undefined, bound: Bound): Promise<Seated | undefined> {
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
