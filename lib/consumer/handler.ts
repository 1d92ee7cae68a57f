import { AsyncLocalStorage } from 'node:async_hooks';
import * as z from 'zod';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { BatchHandler, Handler, Message } from '../core/types.ts';

export type HandlerResult = { error: unknown } | { value: unknown };

/** A user's handler of either kind, as a worker calls it. */
export interface HandlerAdapter {
  maxMessages: number;
  call(messages: Message[]): unknown;
  /** It never stops its worker or closes its connection, so nothing has to follow it through what it awaits. */
  isOwn?: boolean;
  /** Turns what the call gave or threw into one result for each message. It never throws. */
  resultsOf(ending: HandlerResult, messages: Message[]): HandlerResult[];
}

export interface HandlerCall {
  worker: object;
  /** The handler has not ended, nor has the grace that an aborted one gets. */
  running: boolean;
}

/**
 * Follows each handler through what it awaits. Node pays for each such storage on every promise of the process, so all
 * workers share one, and it is on only while a handler is running.
 */
const handlers = { calls: new AsyncLocalStorage<HandlerCall>(), running: 0 };

/** Calls a handler, and `onEnd` once it has ended. It is not async, because that would add three promises a message. */
export function runHandler(
  call: HandlerCall,
  handler: HandlerAdapter,
  messages: Message[],
  onEnd: (results: HandlerResult[]) => void,
): void {
  const ended = (ending: HandlerResult): void => {
    if (!handler.isOwn && --handlers.running === 0) handlers.calls.disable();
    onEnd(handler.resultsOf(ending, messages));
  };
  const threw = (error: unknown): void => ended({ error });
  if (!handler.isOwn) handlers.running++;
  try {
    const running = Promise.resolve(
      handler.isOwn ? handler.call(messages) : handlers.calls.run(call, handler.call, messages),
    );
    void running.then((value) => ended({ value }), threw);
  } catch (error) {
    queueMicrotask(() => threw(error));
  }
}

/** The worker whose running handler has led to this call, if one has. */
export function callingWorker(): object | undefined {
  const call = handlers.calls.getStore();
  return call?.running ? call.worker : undefined;
}

const batchResultSchema = z.strictObject({ failed: z.array(z.string()) }).optional();

const OWN = Symbol('own handler');

/** Marks a handler of bucketline's own, which then does not slow the other promises of its process. */
export function ownHandler(handler: Handler): Handler {
  return Object.assign(handler, { [OWN]: true });
}

/** One of our own handlers throws this if its worker stopped before it could begin. The message is handed back. */
export const NOT_BEGUN = new Error('The handler did not begin.');

export function singleHandler(handler: Handler): HandlerAdapter {
  requireFunction(handler);
  return {
    maxMessages: 1,
    call: (messages) => handler(messages[0] as Message),
    resultsOf: (ending) => [ending],
    isOwn: OWN in handler,
  };
}

/** One of our own batch handlers throws this to fail some messages, each with its own error, and finish the rest. */
export class PartialFailure extends Error {
  readonly byId = new Map<string, Error>();
}

export function batchHandler(handler: BatchHandler, maxMessages: number): HandlerAdapter {
  requireFunction(handler);
  return {
    maxMessages,
    call: (messages) => handler([...messages]),
    resultsOf(ending, messages) {
      try {
        const failed =
          'value' in ending ? listedFailures(ending.value, messages) : thrownFailures(ending.error, messages);
        return messages.map(({ id }) => (failed.has(id) ? { error: failed.get(id) } : { value: undefined }));
      } catch (error) {
        return messages.map(() => ({ error }));
      }
    },
  };
}

function thrownFailures(error: unknown, messages: Message[]): Map<string, unknown> {
  return error instanceof PartialFailure ? error.byId : new Map(messages.map(({ id }) => [id, error]));
}

/** Anything unclear fails the batch, because to take it for success could lose a message. */
function listedFailures(result: unknown, messages: Message[]): Map<string, unknown> {
  const parsed = batchResultSchema.safeParse(result);
  if (!parsed.success) {
    throw new BucketlineError('INVALID_INPUT', 'A batch handler must return nothing, or { failed: [id, …] }.');
  }
  const failed = parsed.data?.failed ?? [];
  const ids = new Set(messages.map(({ id }) => id));
  const unknown = failed.find((id) => !ids.has(id));
  const error = failed.length > 0 && new Error('The handler listed it as failed.');
  if (unknown === undefined) return new Map(failed.map((id) => [id, error]));
  throw new BucketlineError(
    'INVALID_INPUT',
    `The handler listed ${quote(unknown)} as failed, which is not in its batch.`,
  );
}

export function requireFunction(handler: unknown): void {
  if (typeof handler !== 'function') throw new BucketlineError('INVALID_INPUT', 'A handler must be a function.');
}
