import { headCauses, subjectOf } from './head-causes.ts';
import { fullQuotas } from './quotas.ts';
import type { Reading } from './reading.ts';
import type { Sightings } from './sightings.ts';
import { NAMED, type Situation } from './situation.ts';
import type { Cause, CauseKind, Diagnosis } from './types.ts';
import { counted, dateOf, earliest } from './words.ts';

const EVENTS_SHOWN = 10;

const IN_SHORT: Record<CauseKind, string> = {
  paused: 'it is paused',
  's3-unavailable': 'S3 cannot be used',
  'no-worker': 'it has no worker',
  'stuck-worker': 'its workers take nothing',
  'hung-handler': 'a handler may be hung',
  'ledger-full': 'a ledger is full',
  quota: 'a quota is used up',
  'blocked-group': 'a group is blocked',
  'failing-target': 'its target is failing',
  retrying: 'a retry is to come',
  delayed: 'its messages are not due yet',
};

/** Everything that `why` decides. */
export function explain(reading: Reading, situation: Situation, sightings: Sightings, hungAfterMs: number): Diagnosis {
  const { name, now, paused, workers, history } = reading;
  const { readySince, running, waiting, inFlight } = situation;
  // A worker that has only just come, or a queue that has only just been resumed, gets time to start.
  const chances = [readySince, history[0]?.at.getTime(), earliest(workers.map(({ since }) => since.getTime()))];
  const isNeglected = now - Math.max(...chances.map((time) => time ?? 0)) >= hungAfterMs;
  const { hung, failed } = headCauses(reading, situation, sightings);
  const causes = [
    ...stoppages(reading, sightings),
    ...absences(reading, situation, isNeglected),
    ...hung,
    ...fullLedgers(reading, situation),
    ...fullQuotas(reading),
    ...failed,
    ...delays(reading, situation),
  ];
  const isTaking = readySince !== undefined && workers.length > 0 && !isNeglected;
  const isEmpty = waiting + inFlight === 0 && readySince === undefined;
  const moving = !paused && sightings.s3Error === undefined && (running.length > 0 || isTaking || isEmpty);
  return {
    queue: name,
    at: new Date(now),
    moving,
    summary: summaryOf(moving, isEmpty, causes),
    causes,
    running: running.slice(0, NAMED).map((head) => subjectOf(head, reading, sightings)),
    history: history.slice(0, EVENTS_SHOWN),
  };
}

function summaryOf(moving: boolean, isEmpty: boolean, causes: Cause[]): string {
  const reasons = new Intl.ListFormat('en').format(new Set(causes.map(({ kind }) => IN_SHORT[kind])));
  if (!moving) return reasons ? `Not moving: ${reasons}.` : 'Not moving.';
  const state = isEmpty ? 'Nothing is waiting' : 'Moving';
  if (causes.every(({ kind }) => kind === 'delayed')) return reasons ? `${state}: ${reasons}.` : `${state}.`;
  return `${state}, but ${reasons}.`;
}

function stoppages({ name, paused, history }: Reading, { s3Error }: Sightings): Cause[] {
  const causes: Cause[] = [];
  if (paused) {
    const since = history.find(({ kind }) => kind === 'pause')?.at;
    causes.push({ kind: 'paused', sentence: 'The queue is paused.', since, command: `bucketline resume ${name}` });
  }
  if (s3Error !== undefined) {
    const sentence = 'S3 cannot be used from here. Without it, bodies can be neither stored nor read.';
    causes.push({ kind: 's3-unavailable', sentence, lastError: s3Error, command: 'bucketline doctor' });
  }
  return causes;
}

function absences({ name, settings, paused, workers }: Reading, situation: Situation, isNeglected: boolean): Cause[] {
  const { readySince, running, hung, failing } = situation;
  const isAtWork = running.length + hung.length > 0 || failing.some(({ lag }) => lag.lease);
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
  const [{ id, host, pid }] = workers as [Reading['workers'][number]];
  const sentence =
    `Messages are ready and ${counted(workers.length, 'worker is', 'workers are')} connected, but none is taken. ` +
    'A worker that is frozen or cut off stays listed until its session ends. Restart it, or add another.';
  return [{ kind: 'stuck-worker', sentence, since, holder: { id, host, pid }, command }];
}

function fullLedgers({ name, partitions }: Reading, { full }: Situation): Cause[] {
  if (full.length === 0) return [];
  const ledgers = counted(full.length, 'partition has', 'partitions have');
  return [
    {
      kind: 'ledger-full',
      sentence: `${ledgers} as many unfinished groups as a ledger holds, so no other group can start there.`,
      since: dateOf(earliest(full.map((index) => partitions[index]?.waitingSince))),
      command: `bucketline retry ${name}`,
    },
  ];
}

function delays({ partitions, settings }: Reading, { waiting, inFlight, delayed, readySince }: Situation): Cause[] {
  if (delayed === 0 || waiting + inFlight > 0 || readySince !== undefined) return [];
  const what = settings.ordering === 'none' ? 'delayed, or put aside for a later retry' : 'delayed';
  return [
    {
      kind: 'delayed',
      sentence: `${counted(delayed, 'message is', 'messages are')} ${what}.`,
      nextAttemptAt: dateOf(earliest(partitions.flatMap(({ timers }) => timers.map(({ nextDue }) => nextDue)))),
    },
  ];
}
