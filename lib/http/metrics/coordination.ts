import type { Registry } from 'prom-client';
import type { BarrierStatus, LockStatus } from '../../coordination/types.ts';
import type { Line } from '../../library/line.ts';
import { takePage } from '../pipeline/fields.ts';
import { addFamilies, type Family } from './families.ts';

/** Users may make any number of barriers and locks, and each costs reads in ZooKeeper and series in Prometheus. */
const MAX_NAMES = 500;

const BARRIERS: Family<BarrierStatus>[] = [
  ['barrier_parties', 'Members that a round needs.', ({ parties }) => parties ?? 0],
  ['barrier_members_waiting', 'Members that wait for a round to open.', ({ waiting }) => waiting],
  ['barrier_members_inside', 'Members of open rounds that have not left.', ({ inside }) => inside],
  ['barrier_members_total', 'Members let in.', ({ totals }) => totals.members],
  ['barrier_wait_seconds_total', 'How long the members let in had waited.', ({ totals }) => totals.waitedMs / 1000],
  ['barrier_rounds_total', 'Rounds that opened.', ({ totals }) => totals.rounds],
  ['barrier_broken_rounds_total', 'Rounds that broke.', ({ totals }) => totals.brokenRounds],
  ['barrier_timeouts_total', 'Waits that timed out.', ({ totals }) => totals.timeouts],
];

const LOCKS: Family<LockStatus>[] = [
  ['lock_waiters', 'Callers in line behind the holder.', ({ waiters }) => waiters.length],
  ['lock_acquisitions_total', 'Holders so far.', ({ totals }) => totals.acquisitions],
  ['lock_wait_seconds_total', 'How long the holders had waited.', ({ totals }) => totals.waitedMs / 1000],
  ['lock_timeouts_total', 'Waits that timed out.', ({ totals }) => totals.timeouts],
  ['lock_expiries_total', 'Holders that went without releasing.', ({ totals }) => totals.expiries],
];

export async function addCoordinationMetrics(registry: Registry, line: Line): Promise<void> {
  const add = async <T extends { name: string }>(
    kind: string,
    families: Family<T>[],
    listing: AsyncIterable<T>,
  ): Promise<[string, boolean]> => {
    const { items, next } = await takePage('items', listing, MAX_NAMES, ({ name }) => name);
    const named = items.map((item): [string, T] => [item.name, item]);
    addFamilies(registry, kind, families, named);
    return [kind, next !== undefined];
  };
  const cut = await Promise.all([add('barrier', BARRIERS, line.listBarriers()), add('lock', LOCKS, line.listLocks())]);
  addFamilies(registry, 'kind', [['names_omitted', `1 if only ${MAX_NAMES} of a kind are shown.`, Number]], cut);
}
