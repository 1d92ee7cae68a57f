import { BucketlineError } from '../../errors.ts';
import type { Refused } from '../../receipts.ts';
import type { Wait } from '../../wait.ts';
import { untilWon } from '../../znodes.ts';
import type { Op } from '../../zookeeper/index.ts';
import { newId } from '../layout.ts';
import type { Log } from '../log/log.ts';
import { LogPlacement, type Placement, publish } from '../log/placement.ts';
import { encodeSegment, messageId, type StoredMessage } from '../log/segment.ts';
import { objectsOf } from '../objects.ts';
import type { StoredQueue } from '../stored-queue.ts';
import { TimerPlacement } from '../timers/placement.ts';
import type { BatchOutcome } from '../types.ts';
import type { Content } from './content.ts';
import { type Candidate, dedupe } from './dedupe.ts';
import type { Draft } from './draft.ts';
import { contentHash, Keys, keyName } from './keys.ts';

export interface Outgoing {
  draft: Draft;
  content: Content;
  chain?: object;
}

const lastStamps = new WeakMap<StoredQueue, number>();

/**
 * Stores some messages as one segment, with their idempotency keys and the caller's `ops`, in one transaction.
 * Gives each message's outcome, or the refusal of one of those ops.
 */
export async function commitSegment(
  log: Log,
  delayed: boolean,
  outgoing: Outgoing[],
  ops: Op[],
  wait: Wait,
): Promise<BatchOutcome[] | Refused> {
  const { queue } = log;
  const id = newId();
  const at = await stamp(queue, wait);
  const messages = outgoing.map((message, index) => storedMessage(message, messageId(id, index), at, delayed));
  const candidates = outgoing.map((message, index) => candidate(message, messageId(id, index)));
  const segment = encodeSegment(id, messages);
  const placement: Placement = delayed ? new TimerPlacement(log, segment) : new LogPlacement(log, segment);
  const names = candidates.map(({ key }) => key?.name).filter((name) => name !== undefined);
  const keys = new Keys(queue, names);
  const adopted = new Set<string>();

  try {
    return await untilWon('store a segment', wait, async () => {
      let decided = dedupe(candidates, keys);
      if (names.length > 0 && decided.masked.length < messages.length) {
        // Both must have ended before a failure gives up the objects, or the upload could land with no owner.
        const steps = await Promise.allSettled([placement.upload(wait), keys.prepare(wait)]);
        for (const step of steps) if (step.status === 'rejected') throw step.reason;
        decided = dedupe(candidates, keys);
      }
      const { outcomes, masked, records } = decided;
      if (masked.length === messages.length) return outcomes;
      const objects = objectsOf(messages.filter((_, index) => !masked.includes(index)));
      const adoptions = objects.map((object) => queue.objects.adopt(object));
      const result = await publish(placement, [...ops, ...keys.ops(records), ...adoptions], wait, masked);
      if (result === 'committed') {
        for (const object of [...objects, ...placement.objects]) adopted.add(object);
        return outcomes;
      }
      if (ops.includes(result.op)) return result;
      if (adoptions.includes(result.op)) throw expiredUpload();
      await keys.read(wait);
      return undefined;
    });
  } finally {
    // A caller's own upload is left for it to try again with.
    const own = objectsOf(messages.filter((_, index) => !('upload' in (outgoing[index] as Outgoing).draft.source)));
    const unused = [...own, ...placement.objects].filter((object) => !adopted.has(object));
    if (unused.length > 0) void queue.objects.abandon(unused);
  }
}

/** Never behind ZooKeeper's time, so nothing is due early. It does not step back as the clock's bounds narrow. */
async function stamp(queue: StoredQueue, wait: Wait): Promise<number> {
  const now = (await queue.context.zookeeper.clock(wait)).latest();
  const last = lastStamps.get(queue) ?? 0;
  const at = last > now && last - now < 1000 ? last : now;
  lastStamps.set(queue, at);
  return at;
}

function storedMessage({ draft, content }: Outgoing, id: string, at: number, delayed: boolean): StoredMessage {
  const { contentType, group, attributes, fanIn, deliverAt, delayMs = 0 } = draft;
  const { body, size, checksum, etag, object } = content;
  const due = delayed ? (deliverAt?.getTime() ?? at + Math.ceil(delayMs)) : undefined;
  return { header: { id, at, contentType, size, checksum, etag, object, group, attributes, fanIn, due }, body };
}

function candidate({ draft, content, chain }: Outgoing, id: string): Candidate {
  const text = draft.idempotencyKey;
  if (text === undefined) return { id, chain };
  return { id, chain, key: { text, name: keyName(text), content: contentHash(draft, content.digest) } };
}

function expiredUpload(): BucketlineError {
  return new BucketlineError('NOT_FOUND', 'The upload has expired or was already enqueued. Upload the body again.');
}
