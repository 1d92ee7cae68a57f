import { BatchError } from '../core/enqueue-errors.ts';
import { hasCode, messageOf } from '../core/errors.ts';
import type { MessageOptions } from '../core/options.ts';
import type { BatchOutcome } from '../core/types.ts';
import type { Queue } from '../library/queue.ts';
import { EXIT, Failure, statusOf } from './exit.ts';
import { type InputLine, linesOf } from './lines.ts';
import { count } from './output.ts';

export interface Sent {
  enqueued: number;
  duplicates: number;
}

/** Sends one batch at a time, so that nothing is sent after a failure and its report can say where to go on. */
export async function sendLines(
  queue: Queue,
  chunks: AsyncIterable<Buffer>,
  options: MessageOptions,
  { signal, onProgress }: { signal: AbortSignal; onProgress(sent: Sent): void },
): Promise<Sent> {
  const sent: Sent = { enqueued: 0, duplicates: 0 };
  let firstUnstored = 1;
  let storedBeyond = 0;
  const record = (batch: InputLine[], results: BatchOutcome[]): void => {
    const gap = results.findIndex((result) => 'error' in result);
    for (const [index, result] of results.entries()) {
      if ('error' in result) continue;
      sent[result.duplicate ? 'duplicates' : 'enqueued']++;
      if (gap >= 0 && index > gap) storedBeyond++;
    }
    firstUnstored = batch[gap]?.number ?? (batch.at(-1)?.number ?? 0) + 1;
    onProgress(sent);
  };

  let batch: InputLine[] = [];
  try {
    for await (batch of linesOf(chunks)) {
      signal.throwIfAborted();
      const messages = batch.map(({ number, body }) => ({
        ...options,
        body,
        idempotencyKey: options.idempotencyKey && `${options.idempotencyKey}:${number}`,
      }));
      record(batch, await queue.enqueueBatch(messages));
    }
    return sent;
  } catch (error) {
    if (error instanceof BatchError) record(batch, error.results);
    const isUnknown = hasCode(error, 'OUTCOME_UNKNOWN');
    const isInterrupt = signal.aborted && !(error instanceof BatchError);
    const stored = sent.enqueued + sent.duplicates;
    const rest = isUnknown
      ? `Lines ${firstUnstored} to ${batch.at(-1)?.number} may or may not be stored.`
      : `The first not stored is line ${firstUnstored}${storedBeyond ? `, and ${storedBeyond} of those stored come after it` : ''}.`;
    const cause = isInterrupt ? 'Interrupted.' : messageOf(error instanceof BatchError ? error.cause : error);
    throw new Failure(
      isInterrupt ? EXIT.interrupted : statusOf(error),
      `${cause.replace(/\.?$/, '.')} Stored ${count(stored, 'line')}.${stored > 0 || isUnknown ? ` ${rest}` : ''}`,
    );
  }
}
