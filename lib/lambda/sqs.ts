import { isUtf8 } from 'node:buffer';
import { createHash } from 'node:crypto';
import type { Callback, Context, SQSEvent, SQSRecord } from 'aws-lambda';
import { PartialFailure } from '../consumer/handler.ts';
import { hasCode } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { Settings } from '../core/settings.ts';
import type { Message } from '../core/types.ts';

/** Any handler that Lambda would run for SQS. */
export type SqsHandler = (event: SQSEvent, context: Context, callback: Callback) => unknown;

interface SqsCall {
  queue: string;
  ordering: Settings['ordering'];
  handler: SqsHandler;
  context: Context;
}

/** This is Lambda's largest event, so no handler written for SQS has seen a larger body. */
const MAX_BODY_BYTES = 6 * 1024 * 1024;

/** Gives a batch to a handler as an SQS event, and reads its answer by Lambda's rules. */
export async function runAsSqs(call: SqsCall, messages: Message[]): Promise<void> {
  const Records: SQSRecord[] = [];
  const failure = new PartialFailure();
  const heldGroups = new Set<string | undefined>();
  const bodies = await Promise.all(messages.map(textOf));
  for (const [index, message] of messages.entries()) {
    const body = bodies[index];
    const group = { strict: call.queue, group: message.group, none: message.id }[call.ordering];
    if (body === undefined || heldGroups.has(group)) {
      // Only the first failure of a group is stored, so the messages behind it need no error of their own.
      failure.byId.set(message.id, new Error('The body is not UTF-8 text of at most 6 MiB, so no SQS event holds it.'));
      heldGroups.add(group);
    } else Records.push(toRecord(call.queue, message, body, call.context));
  }
  if (Records.length === 0) throw failure;
  // The ids are read first, since a handler may change the event.
  const ids = Records.map(({ messageId }) => messageId);
  const answer = await invoke(call.handler, { Records }, call.context).catch((error) => {
    // When every record fails, Powertools keeps their errors in a field of its own, where they would not be stored.
    throw Array.isArray(error?.recordErrors) ? new AggregateError(error.recordErrors, error.message) : error;
  });
  for (const id of failuresOf(answer, ids))
    failure.byId.set(id, new Error('The handler listed it in "batchItemFailures".'));
  if (failure.byId.size > 0) throw failure;
}

/** Gives nothing for a body that no event can hold. The worker knows which of those are damaged, and exhausts them. */
async function textOf(message: Message): Promise<string | undefined> {
  if (message.size > MAX_BODY_BYTES) return undefined;
  const bytes = await message.bytes().catch((error) => {
    if (!hasCode(error, 'CORRUPT_PAYLOAD')) throw error;
  });
  return bytes && isUtf8(bytes) ? bytes.toString() : undefined;
}

function toRecord(queue: string, message: Message, body: string, context: Context): SQSRecord {
  const [, partition = 'aws', , region = 'local', account = '000000000000'] =
    context.invokedFunctionArn?.split(':') ?? [];
  const attributes = Object.entries(message.attributes).map(([name, stringValue]) => [
    name,
    { dataType: 'String', stringValue, stringListValues: [], binaryListValues: [] },
  ]);
  return {
    messageId: message.id,
    receiptHandle: String(message.fencingToken),
    body,
    md5OfBody: createHash('md5').update(body).digest('hex'),
    attributes: {
      ApproximateReceiveCount: String(message.attempt),
      SentTimestamp: String(message.enqueuedAt.getTime()),
      ApproximateFirstReceiveTimestamp: String(Date.now()),
      SenderId: 'bucketline',
      MessageGroupId: message.group ?? queue,
      MessageDeduplicationId: message.id,
    },
    messageAttributes: Object.fromEntries(attributes),
    eventSource: 'aws:sqs',
    eventSourceARN: `arn:${partition}:sqs:${region}:${account}:${queue.replace(/(\.fifo)?$/, '.fifo')}`,
    awsRegion: region,
  };
}

/** A handler answers by its promise or, if it has none and takes a callback, by that. */
function invoke(handler: SqsHandler, event: SQSEvent, context: Context): Promise<unknown> {
  return new Promise((resolve, reject) => {
    const result = handler(event, context, (error, answer) => (error ? reject(error) : resolve(answer)));
    const promised = result as Partial<PromiseLike<unknown>> | null | undefined;
    if (typeof promised?.then === 'function') promised.then(resolve, reject);
    else if (handler.length < 3) resolve(result);
  });
}

/** An answer without failures is a success, whatever else it holds. One that names an unknown message fails them all. */
export function failuresOf(answer: unknown, ids: string[]): string[] {
  const failures = (answer as { batchItemFailures?: unknown } | null | undefined)?.batchItemFailures ?? [];
  if (!Array.isArray(failures)) throw new Error('The handler\'s "batchItemFailures" is not an array.');
  return failures.map((failure) => {
    const id: unknown = failure?.itemIdentifier;
    if (typeof id === 'string' && ids.includes(id)) return id;
    throw new Error(`The handler's "batchItemFailures" names ${quote(String(id))}, which is no message of the batch.`);
  });
}
