import { counted } from '../../core/counted.ts';
import { type GroupBacklog, groupOf, type Ledger } from '../../ledger/ledger.ts';
import type { Cause, LimitName, Subject } from '../diagnosis.ts';
import type { Conditions } from '../trial.ts';
import type { GroupHead, QueueState } from './read.ts';
import { mendedBy } from './remedies.ts';

// The causes that come of flow control.

export interface HeldHead extends GroupHead {
  limit: Exclude<LimitName, 'maxConcurrency' | 'rateLimit'> | 'paused';
}

/** What a backlog waits for, if that is a limit of its group. */
export function limitOn(
  backlog: GroupBacklog,
  { backlogs, throttles }: Ledger,
  { settings, pausedKeys, now }: Conditions,
): HeldHead['limit'] | undefined {
  const group = groupOf(backlog);
  if (backlog.lease || backlog.state !== 'ready') return undefined;
  if (group === undefined) return backlog.heldUntil > now ? 'RateLimited' : undefined;
  if (pausedKeys?.has(group)) return 'paused';
  if (backlog.retryAt > now) return undefined;
  const throttle = throttles.find((each) => each.group === group);
  if (throttle && throttle.heldUntil > now) return 'RateLimited';
  const { groupConcurrency, groupRateLimit } = settings;
  if (groupConcurrency && backlogs.filter(({ lease, of }) => lease && of === group).length >= groupConcurrency)
    return 'groupConcurrency';
  if (backlog.heldUntil <= now) return undefined;
  return groupRateLimit ? 'groupRateLimit' : 'RateLimited';
}

export function queueLimitCauses({ name, now, settings, conditions }: QueueState): Cause[] {
  const limits = Object.entries(conditions.opensAt).filter(([, at]) => at > now) as [LimitName, number][];
  return limits.map(([limit, at]) => ({
    kind: 'limit',
    limit,
    sentence: `Messages wait for ${wordsFor(limit, settings, 'the queue')}.`,
    nextAttemptAt: at < Infinity ? new Date(at) : undefined,
    ...(limit === 'RateLimited' && mendedBy(name, { call: 'resume' })),
  }));
}

export function groupLimitCauses(
  { settings, partitions, now }: QueueState,
  heads: HeldHead[],
  unlisted: number,
  most: number,
  subjectOf: (head: GroupHead) => Subject,
): Cause[] {
  const named = heads.slice(0, most).map((head): Cause => {
    const limit = head.limit as LimitName;
    const waiting = counted(head.backlog.count, 'message waits', 'messages wait');
    const { group, nextAttemptAt } = subjectOf(head);
    return {
      kind: 'limit',
      limit,
      sentence: `${waiting} for ${wordsFor(limit, settings, 'the group')}.`,
      group,
      nextAttemptAt,
    };
  });
  const more = heads.length - named.length + unlisted;
  if (more === 0) return named;
  const groups =
    named.length > 0 ? counted(more, 'more group is', 'more groups are') : counted(more, 'group is', 'groups are');
  // Only a worker finds out whether a parked group whose time has come may start.
  const isDue = partitions.some(({ ledger: { parked } }) => parked.held > 0 && parked.nextRetryAt <= now);
  const sentence = `${groups} held back${isDue ? ', or still to be taken up after a hold' : ''}.`;
  return [...named, { kind: 'limit', sentence }];
}

export function pausedGroupCauses({ name, pausedGroups }: QueueState, most: number): Cause[] {
  const named = pausedGroups.slice(0, most).map(
    (group): Cause => ({
      kind: 'paused-group',
      sentence: 'A group is paused.',
      group,
      ...mendedBy(name, { call: 'resume', group }),
    }),
  );
  const more = pausedGroups.length - named.length;
  if (more === 0) return named;
  return [...named, { kind: 'paused-group', sentence: `${counted(more, 'more group is', 'more groups are')} paused.` }];
}

function wordsFor(limit: LimitName, settings: QueueState['settings'], scope: string): string {
  if (limit === 'RateLimited') return `the end of a hold on ${scope}, which a RateLimited or a 429 asked for`;
  const value = settings[limit];
  const allows =
    typeof value === 'object' ? `${counted(value.count, 'start')} in ${value.perMs} ms` : `${value} at once`;
  return `${limit}, which allows ${scope} ${allows}`;
}
