import { isUtf8 } from 'node:buffer';
import { type Received, type ReceiveOptions, Receivers } from '../consumer/receivers.ts';
import { type BucketlineError, hasCode } from '../core/errors.ts';
import { describeFailure } from '../core/handler-errors.ts';
import { DAY_MS } from '../core/limits.ts';
import type { SqsFields } from '../core/sqs-types.ts';
import type { Receipt } from '../ledger/ledger.ts';
import { heldReceipts } from '../ledger/receipts.ts';
import type { QueueParts, QueueRegistry } from '../library/queue-registry.ts';
import { arrivalOf } from '../storage/messages/message-id.ts';
import { viewOf } from '../storage/messages/message-view.ts';
import type { MessageHeader, StoredMessage } from '../storage/messages/segment.ts';
import { attributesOf, isFifo, MAX_MESSAGE_BYTES, redriveOf } from './attributes.ts';
import { messageIdOf } from './message.ts';
import { type Handle, handlesOf, Receipts } from './receipts.ts';
import { enqueue } from './send.ts';

/** Escaped once as JSON and again by Lambda, this much still fits in a function's response. */
const ANSWER_BYTES = 1.25 * MAX_MESSAGE_BYTES;
/**
 * A receive that keeps finding messages which it may not give goes on for this long in all, or this long after its wait.
 * It takes no more at a time than it was asked for, since a crash would count as a receive of each.
 */
const SEARCH = { leastMs: 10_000, overtimeMs: 2000 };

/** A message that has been received and read. The counts include its time in the queue that dead-lettered it. */
export interface Delivered {
  handle: Handle;
  header: MessageHeader;
  body: string;
  sentAt: number;
  receives: number;
  firstReceivedAt: number;
}

export interface Move {
  message: Delivered;
  target: string;
  sqs: SqsFields;
}

interface Options extends ReceiveOptions {
  reserve?(bytes: number): Promise<void>;
  /** The messages are about to be moved, so it does not matter how often they have been received. */
  isMove?: boolean;
}

/** Receives messages under SQS's rules: it drops those that have expired, and dead-letters those received too often. */
export class Inbox {
  readonly receipts = new Receipts();
  readonly #receivers: Receivers;

  constructor(lingerMs: number) {
    this.#receivers = new Receivers(lingerMs, (received) => this.receipts.handBackAll(received));
  }

  /** Like any consumer, it runs the queue's schedules while it is there. */
  async receive(queues: QueueRegistry, parts: QueueParts, options: Options): Promise<Delivered[]> {
    if (!parts.queue.record.scheduled) return this.#receive(queues, parts, options);
    const ended = new AbortController();
    try {
      await parts.scheduler.runUntil(ended.signal);
      return await this.#receive(queues, parts, options);
    } finally {
      ended.abort();
    }
  }

  async #receive(queues: QueueRegistry, parts: QueueParts, options: Options): Promise<Delivered[]> {
    const until = performance.now() + options.waitMs;
    const endsAt = Math.max(performance.now() + SEARCH.leastMs, until + SEARCH.overtimeMs);
    let received = options.owner === undefined ? undefined : await this.#again(parts, options);
    for (; ; received = undefined) {
      const waitMs = Math.max(0, until - performance.now());
      received ??= await this.#receivers.receive(parts, { ...options, waitMs });
      if (!received) return [];
      try {
        const delivered = await this.#sort(queues, parts, received, options);
        if (delivered.length > 0) options.signal?.throwIfAborted();
        const isOver = options.signal?.aborted || performance.now() >= endsAt;
        if (delivered.length > 0 || isOver) return delivered;
      } catch (error) {
        // If this fails too, the messages come again when they are visible.
        await this.receipts.handBackAll(received).catch(() => {});
        throw error;
      }
    }
  }

  /** What an earlier try of the same receive still hides, hidden anew. */
  async #again({ queue, partitions }: QueueParts, { owner, visibilityMs }: Options): Promise<Received | undefined> {
    const deadline = queue.deadline();
    for (const partition of partitions) {
      const { ledger } = await partition.ledger.read({ ...deadline, fresh: true });
      const now = await queue.now(deadline);
      const own = ledger.backlogs
        .filter(({ lease }) => lease && lease.owner === owner && lease.deadline > now)
        .sort((a, b) => a.first - b.first);
      // Tries that overlapped may each have a lease, and together more messages than were asked for.
      const oneTry = own[0]?.lease?.token;
      const parts = own.flatMap((backlog) => {
        const receipts = heldReceipts(backlog).filter(({ token, visibleAt }) => token === oneTry && visibleAt > now);
        const { group, of, priority, attempts: attempt } = backlog;
        const offsets = receipts.map(({ offset }) => offset);
        return offsets.length > 0 ? { group, of, priority, attempt, receipts, offsets } : [];
      });
      if (parts.length === 0) continue;
      const handles = handlesOf({ partition, parts }).flat();
      const hiding = handles.map((handle) => this.receipts.hideAgain(handle, visibilityMs));
      if ((await Promise.allSettled(hiding)).every(({ status }) => status === 'fulfilled')) return { partition, parts };
    }
    return undefined;
  }

  /** Reads the messages of a receive, gives those that are for the caller, and settles the others. */
  async #sort(queues: QueueRegistry, parts: QueueParts, received: Received, options: Options): Promise<Delivered[]> {
    const { queue } = parts;
    const { receipts } = this;
    const attributes = attributesOf(queue.record);
    const expiredBefore = queue.clock.earliest() - 1000 * Number(attributes.MessageRetentionPeriod ?? Infinity);
    // SQS lets a queue be its own dead-letter queue. Its messages are then where they should be, and keep their order.
    const redrive = options.isMove ? undefined : redriveOf(attributes);
    const mostReceives = redrive && redrive.queue !== queue.name ? redrive.maxReceiveCount : Infinity;
    const stored = await Promise.all(received.parts.map((part) => received.partition.read(part, queue.deadline())));

    const taken: (Omit<Delivered, 'body'> & { message: StoredMessage; own: number })[][] = [];
    const settling: (() => Promise<unknown>)[] = [];
    let bytes = 0;
    for (const [index, handles] of handlesOf(received).entries()) {
      taken.push([]);
      for (const [place, handle] of handles.entries()) {
        const message = stored[index]?.[place] as StoredMessage;
        const receipt = received.parts[index]?.receipts?.[place] as Receipt;
        const { header } = message;
        const source = header.sqs?.source;
        const sentAt = source?.sentAt ?? header.at;
        handle.arrives = header.fanIn !== undefined;
        if (hasExpired(header, expiredBefore)) {
          settling.push(() => receipts.finish(parts, handle, { failed: true, result: 'It expired.' }));
          continue;
        }
        const size = Math.min(header.size, MAX_MESSAGE_BYTES) + attributeBytesOf(header);
        if (bytes > 0 && bytes + size > ANSWER_BYTES) {
          settling.push(() => receipts.handBack(handle));
          break;
        }
        bytes += size;
        const receives = receipt.receives + (source?.receives ?? 0);
        const firstReceivedAt = source?.firstReceivedAt ?? receipt.firstAt;
        taken[index]?.push({ handle, header, message, sentAt, receives, firstReceivedAt, own: receipt.receives });
      }
    }
    // A body is held as bytes, as text and in the answer.
    await options.reserve?.(4 * bytes);

    const bodies = await Promise.all(
      taken.map((group) => Promise.all(group.map(({ handle, message }) => textOf(handle, message)))),
    );
    const delivered: Delivered[] = [];
    const overdue: Delivered[] = [];
    for (const [index, group] of taken.entries()) {
      for (const [place, { own, message, ...facts }] of group.entries()) {
        const body = bodies[index]?.[place];
        if (typeof body === 'string') {
          (own > mostReceives ? overdue : delivered).push({ ...facts, body });
          continue;
        }
        // Only the head of a group can fail, so a later message waits until it is the head.
        const { handle, header } = facts;
        const isHead = handle.offset === received.parts[index]?.offsets[0];
        const error = body?.error ?? '';
        settling.push(() => (isHead ? receipts.exhaust(parts, handle, header.id, error) : receipts.handBack(handle)));
        break;
      }
    }
    await Promise.all(settling.map((step) => step()));
    if (!redrive || overdue.length === 0 || (await this.#deadLetter(queues, parts, redrive.queue, overdue))) {
      return delivered;
    }
    return [...overdue, ...delivered].sort((a, b) => a.handle.offset - b.handle.offset);
  }

  /** Gives false if the dead-letter queue is gone or refuses them, and the messages stay where they are. */
  async #deadLetter(queues: QueueRegistry, parts: QueueParts, target: string, all: Delivered[]): Promise<boolean> {
    const { name, record } = parts.queue;
    const moves = all.map((message) => {
      const { header, receives, firstReceivedAt } = message;
      const messageId = messageIdOf(header);
      const sentAt = isFifo(record) ? undefined : message.sentAt;
      const source = { queue: name, messageId, receives: receives - 1, firstReceivedAt, sentAt };
      return { message, target, sqs: { source, deduplicationId: isFifo(record) ? messageId : undefined } };
    });
    try {
      await this.move(queues, parts, moves);
      return true;
    } catch (error) {
      if (parts.queue.deleted || !isRefusal(error)) throw error;
      return false;
    }
  }

  /**
   * Sends received messages to other queues, and then deletes them. If it dies in between, the next try finds each by its
   * key, which stands for its place here.
   */
  async move(queues: QueueRegistry, parts: QueueParts, moves: Move[]): Promise<void> {
    const { name, record } = parts.queue;
    const sending = moves.map(({ message: { handle, header, body }, target, sqs }) => {
      const { contentType, attributes, traceparent, tracestate, group = isFifo(record) ? name : undefined } = header;
      const idempotencyKey = `moved ${record.id} ${handle.priority} ${handle.offset} ${header.id}`;
      const options = {
        contentType,
        attributes,
        group,
        traceparent,
        tracestate,
        idempotencyKey,
        dedupeWindowMs: DAY_MS,
      };
      return enqueue(queues, target, body, options, { ...header.sqs, ...sqs });
    });
    await Promise.all(sending);
    const ending = { failed: true, result: 'It was moved to another queue.' } as const;
    await Promise.all(moves.map(({ message }) => this.receipts.finish(parts, message.handle, ending)));
  }
}

/** Whether a move to another queue failed in a way that another try would not mend. */
export function isRefusal(error: unknown): error is BucketlineError {
  return hasCode(error, 'NOT_FOUND', 'INVALID_INPUT', 'TOO_LARGE');
}

/** bucketline's own delays may be longer than the retention period, so that starts when a message is due. */
function hasExpired(header: MessageHeader, before: number): boolean {
  // One that an operator has replayed or redriven is wanted, however old it is.
  if (header.again || header.lost) return false;
  const { due } = arrivalOf(header);
  return (header.sqs?.source?.sentAt ?? Math.max(header.at, due)) < before;
}

function attributeBytesOf({ attributes, sqs }: MessageHeader): number {
  return attributes || sqs?.overflow ? Buffer.byteLength(JSON.stringify([attributes, sqs?.overflow])) : 0;
}

/** The body, or why no SQS client can be given it. */
async function textOf({ partition, priority }: Handle, message: StoredMessage): Promise<string | { error: string }> {
  const unfit = {
    error: 'The body is not UTF-8 text of at most 1 MiB, so it cannot be received over the SQS protocol.',
  };
  if (message.header.size > MAX_MESSAGE_BYTES) return unfit;
  try {
    const bytes = await viewOf(partition.queue, priority, message).bytes();
    return isUtf8(bytes) ? bytes.toString() : unfit;
  } catch (error) {
    if (!hasCode(error, 'CORRUPT_PAYLOAD')) throw error;
    return describeFailure(error);
  }
}
