import { hasCode } from '../../errors.ts';
import type { Op } from '../../zookeeper/index.ts';
import { recordEvent } from '../history.ts';
import type { Claimed, LogView } from '../ledger/claims.ts';
import { beginChange, type Change } from '../ledger/ledger.ts';
import { claim } from '../ledger/search.ts';
import { type Expiry, expire, type Outcome, settle, type Verdict } from '../ledger/settle.ts';
import type { LedgerSnapshot } from '../ledger/store.ts';
import type { Partition } from '../partition.ts';
import type { Crew } from './crew.ts';
import type { Lane } from './lane.ts';
import type { Scene } from './outlook.ts';
import { presencePath, proveAbsent, whileAlive } from './presence.ts';

const NOTHING: Claimed = { claims: [], loads: [], more: false };

export interface Advance extends Claimed {
  /** What was written, if anything had to be. */
  written: LedgerSnapshot | undefined;
  /** For the first of the outcomes. */
  verdicts: Verdict[];
  /** The names of the lags that failed. */
  failed: string[];
  /** It ended leases that were not reported, among which may be the consumer's own. */
  expired: boolean;
}

/**
 * Lets the ledger's rules settle a consumer's outcomes, end the leases of others and fill its room, and stores all of
 * that in one write. Gives nothing if another wrote first.
 */
export async function advance(
  lane: Lane,
  crew: Crew,
  scene: Scene,
  outcomes: Outcome[],
  room: number,
): Promise<Advance | undefined> {
  const { partition } = lane;
  const { settings, version, record } = partition.queue;
  const { before, present, ends, now } = scene;
  const moment = { now, random: Math.random, afterOutage: crew.afterOutage };
  const view: LogView = { ends, groupAt: (priority, offset) => partition.log(priority).reader.groupAt(offset) };
  const change = beginChange(before.ledger);
  const verdicts = settle(change, outcomes, settings, moment);
  const expiries = expire(change, (owner) => owner !== crew.id && present?.has(owner) === false, settings, moment);
  const claimed = room > 0 && !record.paused ? claim(change, crew.demand(room), view, settings, now) : NOTHING;
  if (!change.changed) return { ...claimed, verdicts, written: undefined, failed: [], expired: false };

  let written: LedgerSnapshot | undefined;
  crew.reserve(lane, claimed.claims);
  try {
    const writing = write(partition, crew, before, change, expiries, version);
    // Where others claim too, most of what lies ahead will be theirs, so only a lone worker fetches it.
    const last = crew.id !== undefined && scene.alone ? claimed.claims.at(-1)?.parts.at(-1) : undefined;
    if (last) partition.log(last.priority).reader.prefetch(last.offsets[0] ?? 0, ends[last.priority] ?? 0);
    written = await writing;
  } finally {
    if (!written) crew.cancel(lane, claimed.claims);
  }
  if (!written) return undefined;
  recordExpiries(partition, expiries);
  return { ...claimed, verdicts, written, failed: [...change.failures.keys()], expired: expiries.length > 0 };
}

/** A claim checks its own presence, and a takeover proves the absence that it rests on. */
async function write(
  { queue, ledger }: Partition,
  crew: Crew,
  before: LedgerSnapshot,
  change: Change,
  expiries: Expiry[],
  settingsVersion: number,
): Promise<LedgerSnapshot | undefined> {
  const presence: Op[] = crew.id === undefined ? [] : [{ op: 'check', path: presencePath(queue, crew.id) }];
  const gone = new Set(expiries.flatMap(({ cause, owner }) => (cause === 'takeover' ? owner : [])));
  const guards = [...presence, ...[...gone].flatMap((owner) => proveAbsent(queue, owner))];
  try {
    const result = await ledger.write(before, change, guards, whileAlive(crew.session), settingsVersion);
    if ('ledger' in result) return result;
    if (presence.includes(result.op)) crew.evict();
    return undefined;
  } catch (error) {
    if (hasCode(error, 'OUTCOME_UNKNOWN')) crew.evict();
    throw error;
  }
}

function recordExpiries({ queue, index }: Partition, expiries: Expiry[]): void {
  for (const kind of new Set(expiries.map(({ cause }) => cause))) {
    const count = expiries.filter(({ cause }) => cause === kind).length;
    const how = kind === 'takeover' ? 'taken from a worker that is gone' : 'ran out';
    void recordEvent(queue, kind, `${count} ${count === 1 ? 'lease' : 'leases'} in partition ${index} ${how}`);
  }
}
