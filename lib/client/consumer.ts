import { BucketlineError, hasCode, messageOf } from '../core/errors.ts';
import { PermanentError, RetryAfter } from '../core/handler-errors.ts';
import { HTTP_LIMITS } from '../core/http-limits.ts';
import { LIMITS } from '../core/limits.ts';
import { invalid, refuseUnknown } from './errors.ts';
import { backoff, pause } from './transport.ts';
import type { ConsumeOptions, Consumer, FailOptions, Handler, LeasedMessage, Leases, Message } from './types.ts';

type Report = (error: unknown, message?: Message) => void;

export function consume(queue: Leases, handler: Handler, options: ConsumeOptions): Consumer {
  const { concurrency = 1, leaseMs = 30_000, onError, signal, ...unknown } = options;
  refuseUnknown(unknown);
  if (typeof handler !== 'function') throw invalid('The handler must be a function.');
  if (!Number.isInteger(concurrency) || concurrency < 1 || concurrency > LIMITS.concurrency) {
    throw invalid(`"concurrency" must be a whole number from 1 to ${LIMITS.concurrency}.`);
  }
  // In a task of its own, so that a listener that throws cannot leave a lease unsettled.
  const report: Report = (error, message) => queueMicrotask(() => onError?.(error, message));
  const stopping = new AbortController();
  const stop = (): void => stopping.abort();
  const running = new Set<Promise<void>>();
  let onRoom = (): void => {};

  const start = (leased: LeasedMessage): void => {
    const task = run(queue, leased, handler, leaseMs, report).then(() => {
      running.delete(task);
      onRoom();
    });
    running.add(task);
  };

  const loop = async (): Promise<void> => {
    for (let failures = 0; !stopping.signal.aborted; ) {
      const maxMessages = Math.min(concurrency - running.size, LIMITS.leaseMessages);
      if (maxMessages === 0) {
        await new Promise<void>((resolve) => {
          onRoom = resolve;
        });
        continue;
      }
      try {
        const leased = await queue.lease({ maxMessages, leaseMs, waitMs: HTTP_LIMITS.waitMs, signal: stopping.signal });
        leased.forEach(start);
        failures = 0;
      } catch (error) {
        if (stopping.signal.aborted) return;
        if (hasCode(error, 'UNAUTHORIZED', 'NOT_FOUND', 'INVALID_INPUT')) throw error;
        report(error);
        await pause(backoff(failures++), stopping.signal);
      }
    }
  };

  if (signal?.aborted) stop();
  signal?.addEventListener('abort', stop);
  const done = loop().finally(() => {
    signal?.removeEventListener('abort', stop);
    return Promise.all(running);
  });
  return {
    done,
    stop() {
      stop();
      return done;
    },
  };
}

/** Sees one message through. It never rejects: a lease that cannot be settled runs out, and its message comes again. */
async function run(
  queue: Leases,
  leased: LeasedMessage,
  handler: Handler,
  leaseMs: number,
  report: Report,
): Promise<void> {
  const { lease, leaseExpiresAt: _, fanIn, ...view } = leased;
  const lost = new AbortController();
  const finished = new AbortController();
  const message: Message = { ...view, signal: lost.signal };
  void keep(queue, lease, leaseMs, finished.signal, (cause) => {
    lost.abort(
      new BucketlineError('LEASE_LOST', `The lease on message ${view.id} was lost. It will come again.`, { cause }),
    );
  });
  let result: unknown;
  let failure: FailOptions | undefined;
  try {
    result = await handler(message);
  } catch (error) {
    failure = failureOf(error);
    if (!lost.signal.aborted) report(error, message);
  }
  finished.abort();
  try {
    lost.signal.throwIfAborted();
    await (failure ? queue.fail(lease, failure) : finish(queue, lease, fanIn && result));
  } catch (error) {
    report(error, message);
  }
}

/** A result that cannot be sent would be no better after a retry, so it exhausts its message. */
async function finish(queue: Leases, lease: string, result: unknown): Promise<void> {
  try {
    await queue.ack(lease, { result });
  } catch (error) {
    if (hasCode(error, 'INVALID_INPUT', 'TOO_LARGE')) {
      await queue.fail(lease, failureOf(new PermanentError(`Its result cannot be sent. ${error.message}`)));
    }
    throw error;
  }
}

/**
 * Extends a lease until `finished`. It counts as lost when the server says so, and also when it runs out unheard of,
 * by a timer that starts as each extension is sent: the two clocks need not agree.
 */
async function keep(
  queue: Leases,
  lease: string,
  leaseMs: number,
  finished: AbortSignal,
  onLost: (cause?: unknown) => void,
): Promise<void> {
  const over = new AbortController();
  const lose = (cause?: unknown): void => {
    if (!over.signal.aborted) onLost(cause);
    over.abort();
  };
  finished.addEventListener('abort', () => over.abort());
  let expiry = setTimeout(lose, leaseMs);
  for (;;) {
    await pause(leaseMs / 3, over.signal);
    if (over.signal.aborted) return clearTimeout(expiry);
    const later = setTimeout(lose, leaseMs);
    try {
      await queue.extend(lease, { leaseMs, signal: over.signal });
      clearTimeout(expiry);
      expiry = later;
    } catch (error) {
      clearTimeout(later);
      if (hasCode(error, 'LEASE_LOST', 'NOT_FOUND', 'UNAUTHORIZED')) lose(error);
    }
  }
}

function failureOf(error: unknown): FailOptions {
  return {
    error: messageOf(error).slice(0, LIMITS.errorChars),
    permanent: error instanceof PermanentError,
    retryAfterMs: error instanceof RetryAfter ? error.delayMs : undefined,
  };
}
