import * as z from 'zod';
import { replayOptionsSchema } from '../../core/options.ts';
import { inLambda } from '../../lambda/runtime.ts';
import { wakeIfIdle } from '../../lambda/wake.ts';
import type { Queue } from '../../library/queue.ts';
import { instant, messageParams, queueParams } from '../fields.ts';
import { HttpError } from '../problems.ts';
import { type Route, route } from '../route.ts';

const counted = z.object({ count: z.int().describe('How many messages it applied to.') });

/** An admin's POST on a queue or on one of its messages. Most of them give a sleeping drain something to do. */
function action(
  name: string,
  path: string,
  summary: string,
  act: (queue: Queue, id: string) => Promise<unknown>,
  response?: typeof counted,
): Route {
  return route<{ queue: string; id?: string }, unknown, unknown, unknown>({
    name,
    summary,
    method: 'POST',
    path: `/queues/{queue}/${path}`,
    scope: 'admin',
    params: path.includes('{id}') ? messageParams : queueParams,
    status: response ? 200 : 204,
    response,
    async handle({ params, runtime, line }) {
      const queue = (await line()).queue(params.queue);
      const count = await act(queue, params.id as string);
      await wakeIfIdle(runtime, queue);
      return { count };
    },
  });
}

export const operatorRoutes: Route[] = [
  action('pause', 'pause', 'Stop handing out messages', (queue) => queue.pause()),
  action('resume', 'resume', 'Hand out messages again', (queue) => queue.resume()),
  action('purge', 'purge', 'Remove the waiting, blocked and delayed messages', (queue) => queue.purge(), counted),
  action('release', 'messages/{id}/release', 'Take a lease from a hung worker', (queue, id) => queue.release(id)),
  action('retryAll', 'blocked/retry', 'Retry every blocked message', (queue) => queue.retry(), counted),
  action('retry', 'blocked/{id}/retry', 'Retry a blocked message', (queue, id) => queue.retry(id), counted),
  action('skip', 'blocked/{id}/skip', 'Move a blocked message to the dead letters', (queue, id) => queue.skip(id)),
  action('redriveAll', 'dead-letters/redrive', 'Enqueue every dead letter again', (queue) => queue.redrive(), counted),
  action(
    'redrive',
    'dead-letters/{id}/redrive',
    'Enqueue a dead letter again',
    (queue, id) => queue.redrive(id),
    counted,
  ),
  action('discard', 'dead-letters/{id}/discard', 'Delete a dead letter', (queue, id) => queue.discard(id)),

  route({
    name: 'replay',
    summary: 'Enqueue retained, finished messages again',
    method: 'POST',
    path: '/queues/{queue}/replay',
    scope: 'admin',
    params: queueParams,
    body: replayOptionsSchema
      .unwrap()
      .pick({ group: true })
      .extend({ since: instant.optional(), until: instant.optional() }),
    status: 200,
    response: counted,
    async handle({ params, body, runtime, line, hangUp, timeLeftMs }) {
      const queue = (await line()).queue(params.queue);
      // Left running, it would be frozen with the function and go on during later requests, beside its own repeat.
      const signal = inLambda(runtime) ? AbortSignal.timeout(timeLeftMs()) : hangUp();
      let count = 0;
      const onProgress = (soFar: number): void => {
        count = soFar;
      };
      try {
        return { count: await queue.replay({ ...body, signal, onProgress }) };
      } catch (error) {
        if (!signal?.aborted) throw error;
        const advice = 'Replay a shorter span, or use "bucketline replay".';
        throw new HttpError(
          503,
          'OUTCOME_UNKNOWN',
          `The replay was stopped after ${count} or more messages. ${advice}`,
        );
      } finally {
        await wakeIfIdle(runtime, queue);
      }
    },
  }),

  route({
    name: 'sweep',
    summary: 'Run one pass of housekeeping',
    method: 'POST',
    path: '/sweep',
    scope: 'admin',
    status: 200,
    response: z.object({
      foldedBuckets: z.int(),
      deletedBuckets: z.int(),
      deletedObjects: z.int(),
      expiredKeys: z.int(),
      firedFanIns: z.int(),
      removedFanIns: z.int(),
      removedBarriers: z.int(),
      removedLocks: z.int(),
    }),
    handle: async ({ line, hangUp, timeLeftMs }) =>
      (await line()).sweep({ deadline: Date.now() + timeLeftMs(), signal: hangUp() }),
  }),
];
