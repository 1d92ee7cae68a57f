import { AsyncLocalStorage } from 'node:async_hooks';
import * as z from 'zod';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { BatchHandler, Handler, Message } from '../core/types.ts';

export type HandlerResult = { error: unknown } | { value: unknown };

/** A user's handler of either kind, as a worker calls it. */
export interface HandlerAdapter {
  maxMessages: number;
  /** One result for each message. It never throws. */
  handle(messages: Message[]): Promise<HandlerResult[]>;
}

export interface HandlerCall {
  worker: object;
  /** The handler has not ended, nor has the grace that an aborted one gets. */
  running: boolean;
}

/** Follows each handler through what it awaits. All workers share it, since Node pays for each one on every promise. */
export const handlerCalls = new AsyncLocalStorage<HandlerCall>();

const batchResultSchema = z.strictObject({ failed: z.array(z.string()) }).optional();

export function singleHandler(handler: Handler): HandlerAdapter {
  requireFunction(handler);
  return {
    maxMessages: 1,
    async handle([message]) {
      try {
        return [{ value: await handler(message as Message) }];
      } catch (error) {
        return [{ error }];
      }
    },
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
    async handle(messages) {
      try {
        const failed = failedIds(await handler([...messages]), messages);
        const error = new Error('The handler listed it as failed.');
        return messages.map(({ id }) => (failed.has(id) ? { error } : { value: undefined }));
      } catch (error) {
        if (!(error instanceof PartialFailure)) return messages.map(() => ({ error }));
        return messages.map(({ id }) => (error.byId.has(id) ? { error: error.byId.get(id) } : { value: undefined }));
      }
    },
  };
}

/** Anything unclear fails the batch, because to take it for success could lose a message. */
function failedIds(result: unknown, messages: Message[]): Set<string> {
  const parsed = batchResultSchema.safeParse(result);
  if (!parsed.success) {
    throw new BucketlineError('INVALID_INPUT', 'A batch handler must return nothing, or { failed: [id, …] }.');
  }
  const failed = new Set(parsed.data?.failed);
  const ids = new Set(messages.map(({ id }) => id));
  const unknown = [...failed].find((id) => !ids.has(id));
  if (unknown === undefined) return failed;
  throw new BucketlineError(
    'INVALID_INPUT',
    `The handler listed ${quote(unknown)} as failed, which is not in its batch.`,
  );
}

export function requireFunction(handler: unknown): void {
  if (typeof handler !== 'function') throw new BucketlineError('INVALID_INPUT', 'A handler must be a function.');
}
