import { posix } from 'node:path';
import type { Deadline } from '../core/deadline.ts';
import { decodeRecord, encodeRecord } from '../core/record.ts';
import type { Op, ReadOptions, ZooKeeper } from '../zookeeper/index.ts';
import { createRecord, readRecord, retryOnConflict } from '../zookeeper/records.ts';
import * as rules from './barrier-rules.ts';
import { changeState, commitUntilAnswered, type NamedNode, type NamedState, readNamed } from './named-nodes.ts';
import type { RoundStatus } from './types.ts';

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

export type BarrierNode = NamedNode<BarrierState>;

/** A round's node is written once when it stops gathering and once when it ends, so its version tells its phase. */
export const GATHERING = 0;
export const OPEN = 1;

/** `last` is the node of the member that was told that it is the last. */
type Ending = { phase: 'finished'; last?: string } | { phase: 'broken'; lost: string[] } | { phase: 'reset' };

/** A round is `cancelled` if it is reset before it opens. */
export type RoundRecord = { phase: 'gathering' | 'open' | 'cancelled' } | Ending;

/** A member's ephemeral node holds its name until the round opens, and then the node that it is to watch. */
export type Presence = { member?: string; neighbour?: string };

/** The digest is in the path, so a caller that counts on other parties finds no round there. */
export function gatheringPath(dir: string, { id, round, digest }: BarrierState): string {
  return `${dir}/${id}/${round}-${digest}`;
}

export function createRound(path: string): Op[] {
  return [createRecord(path, { phase: 'gathering' }), { op: 'create', path: `${path}/present` }];
}

/** The znodes of one round of a barrier. */
export class RoundStore {
  readonly dir: string;
  readonly path: string;
  readonly number: number;
  readonly #zookeeper: ZooKeeper;

  constructor(zookeeper: ZooKeeper, dir: string, path: string) {
    this.#zookeeper = zookeeper;
    this.dir = dir;
    this.path = path;
    this.number = Number.parseInt(posix.basename(path), 10);
  }

  presencePath(node: string): string {
    return `${this.path}/present/${node}`;
  }

  async read(options: ReadOptions): Promise<(RoundRecord & { since: number }) | undefined> {
    const znode = await this.#zookeeper.get(this.path, options);
    return znode && { ...decodeRecord<RoundRecord>(znode.data, `The znode ${this.path}`), since: znode.stat.mtime };
  }

  async presentNodes(deadline: Deadline): Promise<string[]> {
    return (await this.#zookeeper.children(`${this.path}/present`, deadline)) ?? [];
  }

  /** Gives the names that wait here, sorted. Every member that times out asks, so it reads as few nodes as it can. */
  async arrived(deadline: Deadline): Promise<string[]> {
    const nodes = await this.presentNodes(deadline);
    const hashed = nodes.filter((node) => rules.memberIn(node) === undefined);
    const long = (await this.#waiters(hashed, deadline)).map(({ member }) => member);
    return [...new Set([...nodes.flatMap((node) => rules.memberIn(node) ?? []), ...long])].sort();
  }

  async roster(deadline: Deadline): Promise<rules.Roster> {
    return (await readRecord<rules.Roster>(this.#zookeeper, `${this.path}/roster`, deadline))?.value ?? [];
  }

  async removePresence(node: string, deadline: Deadline): Promise<void> {
    await commitUntilAnswered(this.#zookeeper, [{ op: 'delete', path: this.presencePath(node) }], deadline);
  }

  /** Opens the round if all its parties are there. It writes to each one's node, so it fails if one has gone. */
  openIfFull(deadline: Deadline): Promise<boolean> {
    return this.#stopGathering('open a barrier', deadline, async (barrier, nodes) => {
      const { state } = barrier;
      if (new Set(nodes.map(rules.keyOf)).size < state.parties) return false;
      const chosen = (await this.#waiters(nodes, deadline)).slice(0, state.parties);
      if (chosen.length < state.parties) return undefined;

      const now = (await this.#zookeeper.clock(deadline)).earliest();
      const waitedMs = chosen.reduce((sum, { arrivedAt }) => sum + Math.max(0, now - arrivedAt), state.waitedMs);
      const roster: rules.Roster = chosen.map(({ member, node }) => [member, rules.callIdOf(node)]);
      return [
        this.#setPhase(GATHERING, { phase: 'open' }),
        ...gatherNext(barrier, { rounds: state.rounds + 1, members: state.members + chosen.length, waitedMs }),
        createRecord(`${this.path}/roster`, roster),
        { op: 'create', path: `${this.path}/done` },
        ...chosen.map(({ node }, index): Op => {
          const presence: Presence = { neighbour: chosen[(index + 1) % chosen.length]?.node };
          return { op: 'set', path: this.presencePath(node), data: encodeRecord(presence) };
        }),
      ];
    });
  }

  /** Cancels the round if it is gathering and has a member, and says whether it stands cancelled. */
  async cancel(deadline: Deadline): Promise<boolean> {
    await this.#stopGathering('reset a barrier', deadline, async (barrier, nodes) => {
      return nodes.length > 0 && [this.#setPhase(GATHERING, { phase: 'cancelled' }), ...gatherNext(barrier, {})];
    });
    return (await this.read(deadline))?.phase === 'cancelled';
  }

  /**
   * Reads the states of the members, and ends the round if one is lost or all are done. The caller, whose node is
   * `node`, is then the last. No member can come back or stop being done, so what was read is still true when it is
   * written.
   */
  async checkMembers(node: string, deadline: Deadline): Promise<rules.MemberStates> {
    const states = await this.#memberStates(deadline);
    if (states.lost.length > 0) await this.end({ phase: 'broken', lost: states.lost }, deadline);
    else if (states.awaited.length === 0) await this.end({ phase: 'finished', last: node }, deadline);
    return states;
  }

  /** Ends the round if it is open, and says whether it was. */
  end(ending: Ending, deadline: Deadline): Promise<boolean> {
    let wasOpen = false;
    return retryOnConflict('end a round', deadline, async () => {
      const [barrier, record] = await Promise.all([this.#readBarrier(deadline), this.read(deadline)]);
      if (!barrier || record?.phase !== 'open') return wasOpen;
      wasOpen = true;
      const ops = [this.#setPhase(OPEN, ending)];
      if (ending.phase !== 'finished') {
        const expiries = barrier.state.expiries + (ending.phase === 'broken' ? ending.lost.length : 0);
        ops.push(...changeState(barrier, { brokenRounds: barrier.state.brokenRounds + 1, expiries }));
      }
      return (await this.#zookeeper.commit(ops, deadline)).outcome === 'committed' || undefined;
    });
  }

  /** If no member is present, this ends the round if it is still open, or removes it if it had ended by `before`. */
  async cleanUp(before: number, deadline: Deadline): Promise<void> {
    const record = await this.read(deadline);
    if (!record || record.phase === 'gathering' || (await this.presentNodes(deadline)).length > 0) return;
    if (record.phase !== 'open')
      return record.since <= before ? this.#zookeeper.remove(this.path, deadline) : undefined;

    const { lost } = await this.#memberStates(deadline);
    if (lost.length > 0) {
      await this.end({ phase: 'broken', lost }, deadline);
    } else if (((await this.#zookeeper.stat(`${this.path}/done`, deadline))?.mtime ?? 0) <= before) {
      // All are done, and they have had long enough for one to come back on a new session and be the last.
      await this.end({ phase: 'finished' }, deadline);
    }
  }

  /** `names` lists the parties, if they are names. A gathering round with no member has no status. */
  async status(names: string[], deadline: Deadline): Promise<RoundStatus | undefined> {
    const { number } = this;
    const record = await this.read(deadline);
    if (!record) return undefined;
    if (record.phase === 'gathering') {
      const waiters = await this.#waiters(await this.presentNodes(deadline), deadline);
      if (!waiters[0]) return undefined;
      const members = waiters.map(({ member }) => member);
      const since = new Date(waiters[0].arrivedAt);
      return { number, state: 'gathering', since, members, awaited: rules.without(names, members), lost: [] };
    }
    const members = (await this.roster(deadline)).map(([member]) => member);
    const ended = { awaited: [], lost: record.phase === 'broken' ? record.lost : [] };
    const { awaited, lost } = record.phase === 'open' ? await this.#memberStates(deadline) : ended;
    const state = record.phase === 'cancelled' ? 'reset' : record.phase;
    return { number, state, since: new Date(record.since), members, awaited, lost };
  }

  /** If this round is gathering, commits the ops from `plan`, which may give false to stop or nothing to retry. */
  #stopGathering(
    what: string,
    deadline: Deadline,
    plan: (barrier: BarrierNode, present: string[]) => Promise<Op[] | false | undefined>,
  ): Promise<boolean> {
    return retryOnConflict(what, deadline, async () => {
      const barrier = await this.#readBarrier(deadline);
      if (!barrier || gatheringPath(this.dir, barrier.state) !== this.path) return false;
      const ops = await plan(barrier, await this.presentNodes(deadline));
      return ops && ((await this.#zookeeper.commit(ops, deadline)).outcome === 'committed' || undefined);
    });
  }

  /** Reads the waiters among `nodes`, and gives the first under each name, oldest first. */
  async #waiters(nodes: string[], deadline: Deadline): Promise<rules.Waiter[]> {
    const waiters = nodes.map(async (node) => {
      const znode = await this.#zookeeper.get(this.presencePath(node), deadline);
      const member = znode && decodeRecord<Presence>(znode.data, 'A barrier member').member;
      return znode && member ? { member, node, arrivedAt: znode.stat.ctime, order: znode.stat.czxid } : [];
    });
    return rules.firstOfEachName((await Promise.all(waiters)).flat());
  }

  async #memberStates(deadline: Deadline): Promise<rules.MemberStates> {
    const present = await this.presentNodes(deadline);
    const [done, roster] = await Promise.all([
      this.#zookeeper.children(`${this.path}/done`, deadline),
      this.roster(deadline),
    ]);
    return rules.memberStates(roster, present, done ?? []);
  }

  #readBarrier(deadline: Deadline): Promise<BarrierNode | undefined> {
    return readNamed(this.#zookeeper, this.dir, deadline);
  }

  #setPhase(version: number, record: RoundRecord): Op {
    return { op: 'set', path: this.path, version, data: encodeRecord(record) };
  }
}

function gatherNext(barrier: BarrierNode, totals: Partial<BarrierState>): Op[] {
  const state = { ...barrier.state, ...totals, round: barrier.state.round + 1 };
  return [...changeState(barrier, state), ...createRound(gatheringPath(barrier.dir, state))];
}
