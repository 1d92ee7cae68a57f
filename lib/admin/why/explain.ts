import { counted } from '../../core/counted.ts';
import { MISMATCH } from '../../storage/pairing.ts';
import type { Cause, CauseKind, Diagnosis, Subject } from '../diagnosis.ts';
import { dateOf, earliest } from '../wording.ts';
import { type Assessment, NAMED } from './assess.ts';
import { groupLimitCauses, pausedGroupCauses, queueLimitCauses } from './limits.ts';
import { fullQuotas } from './quotas.ts';
import type { GroupHead, HeadDetails, QueueState } from './read.ts';
import { mendedBy } from './remedies.ts';

const EVENTS_SHOWN = 10;
/** A worker with room takes a message well within this time. */
const TAKE_WITHIN_MS = 5000;
/** An empty queue counts as failing once so many messages in a row have become dead letters. */
const FAILING_LETTERS = 3;

const IN_SHORT: Record<CauseKind, string> = {
  mismatch: 'the stores do not belong together',
  paused: 'it is paused',
  's3-unavailable': 'S3 cannot be used',
  'no-worker': 'it has no worker',
  'stuck-worker': 'its workers take nothing',
  'hung-handler': 'a handler may be hung',
  'ledger-full': 'a ledger is full',
  quota: 'a quota is used up',
  limit: 'messages wait for a limit',
  'paused-group': 'a group is paused',
  'blocked-group': 'a group is blocked',
  failing: 'no attempt succeeds',
  'failing-target': 'its target is failing',
  retrying: 'a retry is to come',
  delayed: 'its messages are not due yet',
};

/** Decides whether a queue is moving, and words what holds it up. */
export function explain(
  queueState: QueueState,
  assessment: Assessment,
  details: HeadDetails,
  hungAfterMs: number,
): Diagnosis {
  const { name, now, paused, workers, history } = queueState;
  const { readySince, running, waiting, inFlight, failingSince } = assessment;
  // A worker that has only just come, or a queue that has only just been resumed, gets time to start.
  const chances = [readySince, history[0]?.at.getTime(), earliest(workers.map(({ since }) => since.getTime()))];
  const isPast = (time = 0): boolean => now - time >= Math.min(hungAfterMs, TAKE_WITHIN_MS);
  const isNeglected = chances.every((time) => isPast(time));
  const isTaking = readySince !== undefined && workers.length > 0 && !isNeglected;
  const isEmpty = waiting + inFlight === 0 && readySince === undefined;
  const isBusy = running.length > 0 || isTaking;
  // A few failures in a row happen in a healthy queue too, and a long job that began before them is still at work.
  const isFailing =
    (isBusy || (isEmpty && (details.deadErrors?.length ?? 0) >= FAILING_LETTERS)) &&
    failingSince !== undefined &&
    queueState.partitions.every(({ ledger }) => isPast(ledger.progress.finishedAt)) &&
    running.every(({ backlog }) => backlog.failed || (backlog.lease?.since ?? 0) >= failingSince);
  const waitsFor = assessment.held.filter(({ limit }) => limit !== 'paused');
  const limits = [
    ...(assessment.limited ? queueLimitCauses(queueState) : []),
    ...groupLimitCauses(queueState, waitsFor, assessment.unlisted.held, NAMED, (head) =>
      subjectOf(head, queueState, details),
    ),
  ];
  // A queue that runs at the rate that it was given is moving, even between two starts.
  const isPaced = limits.some(({ limit }) => limit === 'rateLimit' || limit === 'groupRateLimit');
  const moving = !paused && details.s3Error === undefined && (isBusy || isEmpty || isPaced) && !isFailing;

  const { hung, failed } = headCauses(queueState, assessment, details);
  const causes = [
    ...stoppages(queueState, details),
    ...absences(queueState, assessment, isNeglected),
    ...hung,
    ...fullLedgers(queueState, assessment),
    ...fullQuotas(queueState),
    ...(isFailing ? [everyAttemptFails(failingSince, details)] : []),
    ...limits,
    ...pausedGroupCauses(queueState, NAMED),
    ...failed,
    ...delays(queueState, assessment),
  ];
  return {
    queue: name,
    at: new Date(now),
    moving,
    summary: summaryOf(moving, isEmpty, causes),
    causes,
    running: running.slice(0, NAMED).map((head) => subjectOf(head, queueState, details)),
    history: history.slice(0, EVENTS_SHOWN),
  };
}

function summaryOf(moving: boolean, isEmpty: boolean, causes: Cause[]): string {
  const reasons = new Intl.ListFormat('en').format(
    new Set(causes.map(({ kind, limit }) => (limit ? `messages wait for ${limit}` : IN_SHORT[kind]))),
  );
  if (!moving) return reasons ? `Not moving: ${reasons}.` : 'Not moving.';
  const state = isEmpty ? 'Nothing is waiting' : 'Moving';
  if (causes.every(({ kind }) => kind === 'delayed')) return reasons ? `${state}: ${reasons}.` : `${state}.`;
  return `${state}, but ${reasons}.`;
}

function stoppages({ name, paused, history, mismatch }: QueueState, { s3Error }: HeadDetails): Cause[] {
  const causes: Cause[] = mismatch ? [{ kind: 'mismatch', ...MISMATCH[mismatch] }] : [];
  if (paused) {
    const since = history.find(({ kind, detail }) => kind === 'pause' && !detail)?.at;
    causes.push({ kind: 'paused', sentence: 'The queue is paused.', since, ...mendedBy(name, { call: 'resume' }) });
  }
  if (s3Error !== undefined) {
    const sentence = 'S3 cannot be used from here. Without it, bodies can be neither stored nor read.';
    causes.push({ kind: 's3-unavailable', sentence, lastError: s3Error, command: 'bucketline doctor' });
  }
  return causes;
}

function absences(
  { name, settings, paused, suspended, workers }: QueueState,
  assessment: Assessment,
  isNeglected: boolean,
): Cause[] {
  const { readySince, running, hung, failing } = assessment;
  const isAtWork = running.length + hung.length > 0 || failing.some(({ backlog }) => backlog.lease);
  if (readySince === undefined || isAtWork || paused) return [];
  const since = new Date(readySince);
  // No command can stand in for the user's own: any other would finish the messages unhandled.
  const command = settings.target
    ? 'bucketline serve --port 0'
    : `bucketline work ${name} -- "\${HANDLER:?set it to your program}"`;
  if (workers.length === 0) {
    const advice = settings.target ? 'Check the drain function, or deliver from here.' : 'Start your consumer.';
    return [
      { kind: 'no-worker', sentence: `Messages are ready and no worker is connected. ${advice}`, since, command },
    ];
  }
  if (!isNeglected) return [];
  if (suspended) return [{ kind: 'paused', sentence: 'The workers wait until a purge or a retry has ended.', since }];
  const [{ id, host, pid }] = workers as [QueueState['workers'][number]];
  const sentence =
    `Messages are ready and ${counted(workers.length, 'worker is', 'workers are')} connected, but none is taken. ` +
    'A worker that is frozen or cut off stays listed until its session ends. Restart it, or add another.';
  return [{ kind: 'stuck-worker', sentence, since, holder: { id, host, pid }, command }];
}

function fullLedgers({ partitions }: QueueState, { full }: Assessment): Cause[] {
  if (full.length === 0) return [];
  const ledgers = counted(full.length, 'partition has', 'partitions have');
  return [
    {
      kind: 'ledger-full',
      sentence: `${ledgers} as many running groups as a ledger holds, so no other group can start there.`,
      since: dateOf(earliest(full.map((index) => partitions[index]?.waitingSince))),
    },
  ];
}

function everyAttemptFails(since: number, { heads, deadErrors }: HeadDetails): Cause {
  const stored = [...heads.values()].map(({ failure }) => failure?.error);
  return {
    kind: 'failing',
    sentence: 'Messages are handed out, but none is finished: each attempt fails, is handed back or loses its worker.',
    since: new Date(since),
    lastError: [...stored, deadErrors?.at(-1)].find(Boolean),
  };
}

function delays({ partitions }: QueueState, { waiting, inFlight, delayed, readySince }: Assessment): Cause[] {
  if (delayed === 0 || waiting + inFlight > 0 || readySince !== undefined) return [];

  return [
    {
      kind: 'delayed',
      sentence: `${counted(delayed, 'message is', 'messages are')} delayed.`,
      nextAttemptAt: dateOf(earliest(partitions.flatMap(({ timers }) => timers.map(({ nextDue }) => nextDue)))),
    },
  ];
}

// The causes that are about one message: the head of its group.

type Wording = Pick<Cause, 'sentence' | 'command' | 'alternative' | 'remedies'>;

export function subjectOf({ backlog }: GroupHead, { workers }: QueueState, details: HeadDetails): Subject {
  const { lease, state, retryAt, heldUntil } = backlog;
  const { failure, message } = details.heads.get(backlog) ?? {};
  const nextAt = lease ? lease.deadline : state === 'ready' && Math.max(retryAt, heldUntil);
  const worker = workers.find(({ id }) => id === lease?.owner);
  return {
    since: dateOf(lease?.since ?? (state === 'ready' ? failure?.since : failure?.at)),
    messageId: message?.id ?? failure?.id,
    group: message?.group,
    attempts: (message?.attempts ?? 0) + backlog.attempts,
    lastError: failure?.error,
    nextAttemptAt: dateOf(nextAt || undefined),
    // The owner of a pulled lease is part of its secret.
    holder: lease && (worker ? { id: worker.id, host: worker.host, pid: worker.pid } : { id: 'lease' }),
  };
}

export function headCauses(
  queueState: QueueState,
  assessment: Assessment,
  details: HeadDetails,
): Record<'hung' | 'failed', Cause[]> {
  const { name, settings } = queueState;
  const retryAll = mendedBy(name, { call: 'retry' });
  const retryOrSkip = (id: string | undefined): typeof retryAll =>
    id ? mendedBy(name, { call: 'retry', id }, { call: 'skip', id }) : retryAll;
  const list = (
    kind: CauseKind,
    heads: GroupHead[],
    one: (id: string | undefined, head: GroupHead) => Wording,
    rest: (count: number) => Wording,
    unlisted = 0,
  ): Cause[] => {
    const named = heads.slice(0, NAMED).map((head): Cause => {
      const subject = subjectOf(head, queueState, details);
      const failingSince = kind === 'failing-target' && dateOf(details.heads.get(head.backlog)?.failure?.since);
      return { kind, ...one(subject.messageId, head), ...subject, since: failingSince || subject.since };
    });
    const more = heads.length + unlisted - named.length;
    return more > 0 ? [...named, { kind, ...rest(more) }] : named;
  };

  const hung = list(
    'hung-handler',
    assessment.hung,
    (id, head) => ({
      sentence: `A handler has held a message for a long time${behind(head, queueState)}. If it is hung, release the message.`,
      ...(id && mendedBy(name, { call: 'release', id })),
    }),
    (count) => ({ sentence: `${counted(count, 'more message has', 'more messages have')} been held for a long time.` }),
  );
  const blocked = list(
    'blocked-group',
    assessment.blocked,
    (id, head) => ({
      sentence: `A message has used up its attempts and is blocked${behind(head, queueState)}.`,
      ...retryOrSkip(id),
    }),
    (count) => ({ sentence: `${counted(count, 'more message is', 'more messages are')} blocked.`, ...retryAll }),
    assessment.unlisted.blocked,
  );
  const failing = list(
    settings.target ? 'failing-target' : 'retrying',
    assessment.failing,
    (id, head) => ({
      sentence: settings.target
        ? `A delivery to the target failed${behind(head, queueState)}. Once the target is back, retry it without waiting.`
        : `A message failed and will be tried again${behind(head, queueState)}.`,
      ...(head.backlog.lease ? retryAll : retryOrSkip(id)),
    }),
    (count) => ({
      sentence: `${counted(count, 'more message has', 'more messages have')} failed and will be tried again.`,
      ...retryAll,
    }),
    assessment.unlisted.failing,
  );
  return { hung, failed: [...blocked, ...failing] };
}

/** Words how many messages wait behind a head. In a `group` queue, some of the unread ones may do so too. */
function behind({ backlog, partition }: GroupHead, { settings: { ordering }, partitions }: QueueState): string {
  const { ends, ledger } = partitions[partition] as QueueState['partitions'][number];
  const unread = (ends[backlog.priority] ?? 0) - (ledger.frontiers[backlog.priority] ?? 0);
  const count = backlog.count - (backlog.lease?.count ?? 1) + (ordering === 'strict' ? unread : 0);
  const least = ordering === 'group' && unread > 0 ? 'at least ' : '';
  return count > 0 ? `, with ${least}${counted(count, 'message')} waiting behind it` : '';
}
