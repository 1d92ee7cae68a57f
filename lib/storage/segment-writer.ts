import type { Deadline } from '../core/deadline.ts';
import type { Refused } from '../zookeeper/commit-markers.ts';
import type { Op, Stat } from '../zookeeper/index.ts';
import { retryOnConflict } from '../zookeeper/records.ts';
import { entryFor, isInline, unmasked } from './entry.ts';
import { objectKey } from './layout.ts';
import type { Log } from './log.ts';
import { QUICK_WRITE_MS } from './objects.ts';
import type { QueueMetadata } from './queue-metadata.ts';
import type { Segment } from './segment.ts';
import { type Summary, withTimer } from './timers.ts';

/** A segment on its way into a log or its timers: first S3, then ZooKeeper. */
export interface SegmentWriter {
  readonly queue: QueueMetadata;
  /** Puts the segment where its entry will look for it, unless it is there already. */
  upload(deadline: Deadline): Promise<void>;
  /** The ops that store the uploaded segment's messages, apart from the masked ones. */
  ops(masked: number[], deadline: Deadline): Promise<Op[]>;
  /** Is called after each transaction, with the result of the first of `ops` if it committed and the reply came. */
  tried(first: Stat | undefined): void;
  /** The S3 objects that the caller must give up if the segment is never committed. */
  readonly objects: string[];
}

/**
 * Commits a writer together with the caller's ops, once. It tries again after a sealed bucket, a rival writer or
 * changed settings, and gives back only the refusal of one of the caller's ops.
 */
export async function publish(
  writer: SegmentWriter,
  ops: Op[] | (() => Promise<Op[]>),
  deadline: Deadline,
  masked: number[] = [],
): Promise<Refused | 'committed'> {
  const { queue } = writer;
  return retryOnConflict('store a segment', deadline, async () => {
    const { version } = queue;
    await writer.upload(deadline);
    const own = await writer.ops(masked, deadline);
    const theirs = typeof ops === 'function' ? await ops() : ops;
    const commit = await queue.commit([...theirs, ...own], deadline, version);
    if (commit.outcome === 'refused' && commit.index < theirs.length) return commit;
    writer.tried(commit.outcome === 'committed' ? commit.results?.[theirs.length]?.stat : undefined);
    return commit.outcome === 'committed' ? 'committed' : undefined;
  });
}

/** Appends a segment to the open bucket at once. `LogWriter` is for messages that must not pass overdue ones. */
export class BucketWriter implements SegmentWriter {
  readonly queue: QueueMetadata;
  /** A segment that no entry names goes when its bucket does. */
  readonly objects: string[] = [];
  readonly #log: Log;
  readonly #segment: Segment;
  #bucket = '';
  #uploadedTo = '';

  constructor(log: Log, segment: Segment) {
    this.queue = log.queue;
    this.#log = log;
    this.#segment = segment;
  }

  async upload(deadline: Deadline): Promise<void> {
    const { id, bytes } = this.#segment;
    this.#bucket = await this.#log.writableBucket(deadline);
    // A bucket is deleted by prefix, so a segment that missed the seal has to be written again under the next one.
    if (this.#bucket === this.#uploadedTo || isInline(this.#segment, this.queue.settings)) return;
    await this.queue.stores.s3.put(`${this.#log.prefix}${this.#bucket}/${id}`, bytes, deadline);
    this.#uploadedTo = this.#bucket;
  }

  async ops(masked: number[]): Promise<Op[]> {
    const entry = entryFor(this.#segment, masked, this.queue.clock.latest(), this.queue.settings);
    return this.#log.append(this.#bucket, entry);
  }

  tried(open: Stat | undefined): void {
    this.#log.appended(this.#bucket, open);
  }
}

/** Stores a segment of delayed messages as a timer. `due` is the time of those whose header gives none. */
export class TimerWriter implements SegmentWriter {
  readonly queue: QueueMetadata;
  readonly objects: string[] = [];
  readonly #log: Log;
  readonly #segment: Segment;
  readonly #due: number;
  #summary: Summary | undefined;

  constructor(log: Log, segment: Segment, due = 0) {
    this.queue = log.queue;
    this.#log = log;
    this.#segment = segment;
    this.#due = due;
  }

  async upload(deadline: Deadline): Promise<void> {
    const { queue } = this;
    const { id, bytes } = this.#segment;
    await this.#log.ensure(deadline);
    if (this.objects.length > 0 || isInline(this.#segment, queue.settings)) return;
    this.#log.timers.requireRoom((await this.#log.timers.summary(deadline)).value);
    await this.#log.timers.objects.announce([id], QUICK_WRITE_MS, deadline);
    await queue.stores.s3.put(objectKey(queue, id), bytes, deadline).catch((error: unknown) => {
      void this.#log.timers.objects.abandonWrite(id);
      throw error;
    });
    this.objects.push(id);
  }

  async ops(masked: number[], deadline: Deadline): Promise<Op[]> {
    const { queue } = this;
    const { timers } = this.#log;
    const entry = entryFor(this.#segment, masked, queue.clock.latest(), queue.settings);
    // Once uploaded it stays in S3, even if `inlineBytes` has grown since, or its object would have no owner.
    if (this.objects.length > 0) entry.inline = undefined;
    const due = Math.min(...unmasked(this.#segment.messages, masked).map(({ header }) => header.due ?? this.#due));

    const summary = await timers.summary(deadline);
    timers.requireRoom(summary.value);
    this.#summary = withTimer(summary.value, due, entry, this.#segment.messages.at(-1)?.header.failure?.error);
    const at = { due, arrival: summary.value.arrivals, index: 0 };
    return [
      ...timers.changeSummary(summary, this.#summary),
      ...(await timers.place([{ at, timer: { entry, waiting: entry.count } }], deadline)),
      ...this.objects.map((id) => timers.objects.adopt(id)),
    ];
  }

  tried(summary: Stat | undefined): void {
    if (summary && this.#summary) this.#log.timers.lastSummary = { value: this.#summary, version: summary.version };
  }
}
