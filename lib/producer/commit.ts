import { hash } from 'node:crypto';
import type { Deadline } from '../core/deadline.ts';
import { KeyConflictError } from '../core/enqueue-errors.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import type { BatchOutcome } from '../core/types.ts';
import { type KeyRecord, Keys, keyName } from '../storage/idempotency-keys.ts';
import { newId } from '../storage/layout.ts';
import type { Log } from '../storage/log.ts';
import { LogWriter } from '../storage/log-writer.ts';
import type { Objects } from '../storage/objects.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import { encodeSegment, messageId, objectsOf, type StoredMessage } from '../storage/segment.ts';
import { publish, type SegmentWriter, TimerWriter } from '../storage/segment-writer.ts';
import { catchUpInTurn } from '../storage/timer-moves.ts';
import type { Refused } from '../zookeeper/commit-markers.ts';
import type { Clock, Op } from '../zookeeper/index.ts';
import { retryOnConflict } from '../zookeeper/records.ts';
import type { Content } from './body.ts';
import type { Draft } from './draft.ts';

export interface Outgoing {
  draft: Draft;
  content: Content;
  chain?: object;
}

/** Turns messages whose bodies are ready into stored ones. */
export class SegmentCommitter {
  readonly #queue: QueueMetadata;
  readonly #objects: Objects;
  #lastStamp = 0;

  constructor(queue: QueueMetadata, objects: Objects) {
    this.#queue = queue;
    this.#objects = objects;
  }

  /**
   * Stores some messages as one segment, with their idempotency keys and the caller's `ops`, in one transaction.
   * Gives each message's outcome, or the refusal of one of those ops.
   */
  async commit(
    log: Log,
    delayed: boolean,
    outgoing: Outgoing[],
    ops: Op[],
    deadline: Deadline,
  ): Promise<BatchOutcome[] | Refused> {
    const id = newId();
    const at = await this.#stamp(deadline);
    const messages = outgoing.map((message, index) =>
      storedMessage(message, messageId(id, index), at, delayed, this.#queue.clock),
    );
    const candidates = outgoing.map((message, index) => candidate(message, messageId(id, index)));
    const segment = encodeSegment(id, messages);
    const writer: SegmentWriter = delayed ? new TimerWriter(log, segment) : new LogWriter(log, segment, at);
    if (delayed) await catchUpInTurn(log, deadline);
    const names = candidates.map(({ key }) => key?.name).filter((name) => name !== undefined);
    const keys = new Keys(this.#queue, names);
    const adopted = new Set<string>();

    try {
      return await retryOnConflict('store a segment', deadline, async () => {
        let decided = dedupe(candidates, keys);
        if (names.length > 0 && decided.masked.length < messages.length) {
          // Both must have ended before a failure gives up the objects, or the upload could land with no owner.
          const steps = await Promise.allSettled([writer.upload(deadline), keys.prepare(deadline)]);
          for (const step of steps) if (step.status === 'rejected') throw step.reason;
          decided = dedupe(candidates, keys);
        }
        const { outcomes, masked, records } = decided;
        if (masked.length === messages.length) return outcomes;
        const objects = objectsOf(messages.filter((_, index) => !masked.includes(index)));
        const adoptions = objects.map((object) => this.#objects.adopt(object));
        const result = await publish(writer, [...ops, ...keys.ops(records), ...adoptions], deadline, masked);
        if (result === 'committed') {
          for (const object of [...objects, ...writer.objects]) adopted.add(object);
          return outcomes;
        }
        if (ops.includes(result.op)) return result;
        if (adoptions.includes(result.op)) throw expiredUpload();
        await keys.read(deadline);
        return undefined;
      });
    } finally {
      // A caller's own upload is left for it to try again with.
      const own = objectsOf(messages.filter((_, index) => !('upload' in (outgoing[index] as Outgoing).draft.source)));
      const unused = [...own, ...writer.objects].filter((object) => !adopted.has(object));
      if (unused.length > 0) void this.#objects.abandon(unused);
    }
  }

  /** The time to give a segment's messages. It is never behind ZooKeeper's, so that no delay ends early. */
  async #stamp(deadline: Deadline): Promise<number> {
    const now = (await this.#queue.stores.zookeeper.clock(deadline)).latest();
    // The clock's upper bound can drop a little as it narrows, and the stamps must not follow it back.
    if (now > this.#lastStamp || this.#lastStamp - now >= 1000) this.#lastStamp = now;
    return this.#lastStamp;
  }
}

function storedMessage(
  { draft, content }: Outgoing,
  id: string,
  at: number,
  delayed: boolean,
  clock: Clock,
): StoredMessage {
  const { contentType, group, attributes, fanIn, deliverAt, delayMs = 0 } = draft;
  const { body, size, checksum, etag, object } = content;
  const due = delayed ? (deliverAt ? clock.timeOf(deliverAt) : at + Math.ceil(delayMs)) : undefined;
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

export interface Candidate {
  id: string;
  key?: { text: string; name: string; content: string };
  /** Messages that one call sent for one group share this. If one is not stored, neither are those behind it. */
  chain?: object;
}

export interface Deduped {
  outcomes: BatchOutcome[];
  /** The places of the messages that are not to be stored. */
  masked: number[];
  /** The keys that the others take. */
  records: Map<string, KeyRecord>;
}

/** Decides which messages of a segment count, given the keys that earlier messages hold. */
export function dedupe(candidates: Candidate[], keys: Pick<Keys, 'taken' | 'refusal'>): Deduped {
  const records = new Map<string, KeyRecord>();
  const broken = new Map<object | undefined, BucketlineError>();
  const outcomes = candidates.map(({ id, key, chain }): BatchOutcome => {
    const first = key && (keys.taken.get(key.name) ?? records.get(key.name));
    if (first && first.content === key.content) return { id: first.id, duplicate: true };
    const cause = broken.get(chain);
    if (cause) return { error: behind(cause) };
    const error = first ? new KeyConflictError(key.text, first.id) : key && keys.refusal(key.name);
    if (error) {
      if (chain) broken.set(chain, error);
      return { error };
    }
    if (key) records.set(key.name, { id, content: key.content });
    return { id, duplicate: false };
  });
  const masked = outcomes
    .map((outcome, index) => ('error' in outcome || outcome.duplicate ? index : -1))
    .filter((index) => index >= 0);
  return { outcomes, masked, records };
}

/** For a message that was held back so as to leave no gap. Unlike the one before it, it is surely not stored. */
export function behind(cause: BucketlineError): BucketlineError {
  const code = cause.code === 'OUTCOME_UNKNOWN' ? 'UNAVAILABLE' : cause.code;
  return new BucketlineError(
    code,
    `Not stored, because an earlier message of its group failed: ${quote(cause.message)}`,
    {
      cause,
    },
  );
}

/** What must be the same for a message to be a repeat. Its delay may differ, since a retry comes later. */
function contentHash({ group, priority, attributes = {} }: Draft, bodyDigest: string | undefined): string {
  const sorted = Object.entries(attributes).sort(([a], [b]) => (a < b ? -1 : 1));
  return hash('sha256', JSON.stringify([bodyDigest, group, priority, sorted]), 'base64url').slice(0, 22);
}
