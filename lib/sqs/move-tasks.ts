import { randomUUID } from 'node:crypto';
import * as z from 'zod';
import { isAllBlocked } from '../admin/stats.ts';
import { sleep } from '../core/deadline.ts';
import { messageOf } from '../core/errors.ts';
import type { Connection } from '../library/connect.ts';
import type { QueueRecord } from '../storage/queue-metadata.ts';
import {
  type Action,
  action,
  BATCH_ENTRIES,
  type Call,
  integer,
  requireArn,
  requireWithin,
  text,
  unlessEmpty,
} from './action.ts';
import { isFifo, jsonMapOf } from './attributes.ts';
import { invalid, noSuchQueue, SqsError } from './errors.ts';
import { type Inbox, isRefusal, type Move } from './inbox.ts';
import { countMessages, recordOf, sourcesOf } from './queues.ts';
import { editRecord, listRecords, readSqsRecord } from './records.ts';

const FOLDER = 'moves';
const TASKS_KEPT = 10;
const MAX_RATE = 500;
/** A process that has not reported for this long has died, and another takes its task over. */
const HOLD_MS = 30_000;
/** A task that can receive nothing looks this often whether it is done or cancelled. */
const WAIT_MS = 1000;

interface Task {
  id: string;
  status: 'RUNNING' | 'COMPLETED' | 'CANCELLING' | 'CANCELLED' | 'FAILED';
  sourceArn: string;
  /** Without one, each message goes back to the queue that it came from. */
  destinationArn?: string;
  rate?: number;
  startedAt: number;
  toMove: number;
  moved: number;
  failure?: string;
  /** A process is at work on it until then. */
  heldUntil: number;
}

/** The tasks of one dead-letter queue, newest first. Only the first can be active. */
interface Tasks {
  queue: string;
  tasks: Task[];
}

const nameOf = ({ id }: QueueRecord): string => `${FOLDER}/${id}`;
const isActive = (task: Task | undefined): task is Task => task?.status === 'RUNNING' || task?.status === 'CANCELLING';

/** `start` sets the work going, and returns when the request may be answered. */
export function moveActions(start: (connection: Connection, name: string) => Promise<void>): Record<string, Action> {
  const startShape = { SourceArn: z.string(), DestinationArn: text, MaxNumberOfMessagesPerSecond: integer };
  const StartMessageMoveTask = action('admin', startShape, async (call, input) => {
    const { SourceArn: sourceArn, DestinationArn, MaxNumberOfMessagesPerSecond: rate } = input;
    const destinationArn = DestinationArn || undefined;
    requireWithin('MaxNumberOfMessagesPerSecond', rate, 1, MAX_RATE);
    const source = await queueAt(call, 'SourceArn', sourceArn);
    if ((await sourcesOf(call.stores, source.name)).length === 0) {
      throw invalid('Source queue must be configured as a Dead Letter Queue.');
    }
    const destination = destinationArn && (await queueAt(call, 'DestinationArn', destinationArn));
    if (destination && (isFifo(destination) !== isFifo(source) || destination.id === source.id)) {
      throw invalid('The destination must be another queue of the same type as the source.');
    }
    const parts = await call.queues.current(source.name);
    const counts = await countMessages(parts);
    // A message that someone has looked at comes back ahead of its group, and must not take another's place in the count.
    const toMove = (counts.ApproximateNumberOfMessages ?? 0) + (counts.ApproximateNumberOfMessagesNotVisible ?? 0);
    const facts = { sourceArn, destinationArn, rate, toMove, startedAt: Date.now() };
    const task: Task = { id: randomUUID(), status: 'RUNNING', moved: 0, heldUntil: 0, ...facts };
    await editRecord<Tasks>(call.stores, nameOf(source), ({ tasks } = { queue: source.name, tasks: [] }) => {
      if (isActive(tasks[0])) {
        throw invalid(
          'There is already a task running. Only one active task is allowed for a source queue arn at a given time.',
        );
      }
      return { queue: source.name, tasks: [task, ...tasks].slice(0, TASKS_KEPT) };
    });
    await start(call, nameOf(source));
    return { TaskHandle: handleOf(task) };
  });

  return {
    StartMessageMoveTask: { ...StartMessageMoveTask, wakesDrain: true },

    ListMessageMoveTasks: action('read', { SourceArn: z.string(), MaxResults: integer }, async (call, input) => {
      requireWithin('MaxResults', input.MaxResults, 1, TASKS_KEPT);
      const source = await queueAt(call, 'SourceArn', input.SourceArn);
      const { tasks = [] } = (await readSqsRecord<Tasks>(call.stores, nameOf(source))) ?? {};
      const results = tasks.slice(0, input.MaxResults ?? 1).map((task) => ({
        TaskHandle: task.status === 'RUNNING' ? handleOf(task) : undefined,
        Status: task.status,
        SourceArn: task.sourceArn,
        DestinationArn: task.destinationArn,
        MaxNumberOfMessagesPerSecond: task.rate,
        ApproximateNumberOfMessagesMoved: task.moved,
        ApproximateNumberOfMessagesToMove: task.toMove,
        FailureReason: task.failure,
        StartedTimestamp: task.startedAt,
      }));
      return { Results: unlessEmpty(results) };
    }),

    CancelMessageMoveTask: action('admin', { TaskHandle: z.string() }, async (call, { TaskHandle }) => {
      const { taskId, sourceArn } = jsonMapOf(Buffer.from(TaskHandle, 'base64').toString()) ?? {};
      if (typeof taskId !== 'string' || typeof sourceArn !== 'string') {
        throw invalid('Value for parameter TaskHandle is invalid.');
      }
      const name = nameOf(await queueAt(call, 'SourceArn', sourceArn));
      const task = await editActive(call, name, (active, now) =>
        active.id === taskId ? { status: active.heldUntil > now ? 'CANCELLING' : 'CANCELLED' } : undefined,
      );
      if (!task) throw new SqsError('ResourceNotFoundException', 'Task does not exist.');
      return { ApproximateNumberOfMessagesMoved: task.moved };
    }),
  };
}

function handleOf({ id: taskId, sourceArn }: Task): string {
  return Buffer.from(JSON.stringify({ taskId, sourceArn })).toString('base64');
}

async function queueAt(call: Call, parameter: string, arn: string): Promise<QueueRecord> {
  const name = requireArn(parameter, arn);
  const record = call.sees(name) ? await recordOf(call.stores, name) : undefined;
  if (record) return record;
  const message = `The resource that you specified for the ${parameter} parameter doesn't exist.`;
  throw new SqsError('ResourceNotFoundException', message);
}

/** Changes a queue's active task and gives it, or gives nothing if there is none or `edit` declines. */
async function editActive(
  { stores }: Connection,
  name: string,
  edit: (task: Task, now: number) => Partial<Task> | undefined,
): Promise<Task | undefined> {
  const clock = await stores.zookeeper.clock({});
  let edited: Task | undefined;
  await editRecord<Tasks>(stores, name, (before) => {
    const [task, ...older] = before?.tasks ?? [];
    const changes = isActive(task) ? edit(task, clock.earliest()) : undefined;
    edited = task && changes && { ...task, ...changes };
    return before && edited ? { ...before, tasks: [edited, ...older] } : before;
  });
  return edited;
}

/** Carries on the tasks that no process is at work on, and forgets those of deleted queues. It never throws. */
export async function resumeMoves(connection: Connection, inbox: Inbox, signal: AbortSignal): Promise<void> {
  const { stores } = connection;
  const resume = async (name: string): Promise<void> => {
    const found = await readSqsRecord<Tasks>(stores, name);
    const source = found && (await recordOf(stores, found.queue));
    if (!source || nameOf(source) !== name) await editRecord(stores, name, () => undefined);
    else if (isActive(found.tasks[0])) await runMove(connection, inbox, name, signal);
  };
  try {
    await Promise.all((await listRecords(stores, FOLDER)).map(resume));
  } catch (error) {
    if (!signal.aborted) stores.logger.warn({ error: messageOf(error) }, 'Move tasks could not be read');
  }
}

/** Works on a task until it ends or the signal is aborted, unless another process does. It never throws. */
export async function runMove(connection: Connection, inbox: Inbox, name: string, signal: AbortSignal): Promise<void> {
  const report = (id: string | undefined, changes: Partial<Task>): Promise<Task | undefined> =>
    editActive(connection, name, (task, now) => {
      if (id === undefined ? task.heldUntil > now : task.id !== id) return undefined;
      return { heldUntil: now + HOLD_MS, ...changes, ...(task.status === 'CANCELLING' && { status: 'CANCELLED' }) };
    });
  try {
    let task = await report(undefined, {});
    while (isActive(task) && !signal.aborted) {
      const [startedAt, { id, rate, moved }] = [performance.now(), task];
      task = await report(id, await moveSome(connection, inbox, task));
      if (!rate || !isActive(task)) continue;
      await sleep(startedAt + (1000 * (task.moved - moved)) / rate - performance.now(), signal);
      task = await report(id, {});
    }
    if (isActive(task)) await report(task.id, { heldUntil: 0 });
  } catch (error) {
    if (!signal.aborted) connection.stores.logger.warn({ error: messageOf(error) }, 'A move task was put off');
  }
}

/** Moves one batch. It stops at the number that there were at first, since messages that fail again come back. */
async function moveSome({ queues }: Connection, inbox: Inbox, task: Task): Promise<Partial<Task>> {
  const maxMessages = Math.min(BATCH_ENTRIES, task.rate ?? Infinity, task.toMove - task.moved);
  if (maxMessages <= 0) return { status: 'COMPLETED' };
  const parts = await queues.current(requireArn('SourceArn', task.sourceArn));
  const options = { maxMessages, visibilityMs: HOLD_MS, waitMs: WAIT_MS, isMove: true };
  const messages = await inbox.receive(queues, parts, options);
  if (messages.length === 0) {
    if (!(await countMessages(parts)).ApproximateNumberOfMessages) return { status: 'COMPLETED' };
    // It waits for a locked group, a pause or a limit, but a blocked message needs an operator's decision.
    if (!(await isAllBlocked(parts.queue, parts.partitions, parts.queue.deadline()))) return {};
    const advice = `Retry or skip what "bucketline why ${parts.queue.name}" names, and start another task.`;
    return { status: 'FAILED', failure: `The messages that are waiting are blocked, or behind one that is. ${advice}` };
  }
  const fail = async (moved: number, failure: string): Promise<Partial<Task>> => {
    await Promise.all(messages.slice(moved).map(({ handle }) => inbox.receipts.handBack(handle)));
    return { status: 'FAILED', failure, moved: task.moved + moved };
  };
  const destination = task.destinationArn && requireArn('DestinationArn', task.destinationArn);
  const moves: Move[] = [];
  for (const message of messages) {
    const target = destination ?? message.header.sqs?.source?.queue;
    if (!target) break;
    moves.push({ message, target, sqs: { source: undefined } });
  }
  try {
    await inbox.move(queues, parts, moves);
  } catch (error) {
    if (!isRefusal(error)) throw error;
    return fail(0, error.code === 'NOT_FOUND' ? noSuchQueue().code : error.message);
  }
  if (moves.length < messages.length) return fail(moves.length, 'CouldNotDetermineMessageSource');
  const moved = task.moved + moves.length;
  return moved >= task.toMove ? { moved, status: 'COMPLETED' } : { moved };
}
