import type { Deadline } from '../../core/deadline.ts';
import type { Settings } from '../../core/settings.ts';
import type { Refused } from '../../zookeeper/commit-markers.ts';
import type { Op, Stat } from '../../zookeeper/index.ts';
import { retryOnConflict } from '../../zookeeper/records.ts';
import type { Segment, StoredMessage } from '../messages/segment.ts';
import type { QueueMetadata } from '../queue-metadata.ts';
import { StagedObject } from '../staged-object.ts';
import { newArrivalId } from '../tables/run.ts';
import type { Staged } from '../tables/table.ts';
import { trashOps } from '../trash.ts';
import { type Entry, entryFor, isInline, unmasked } from './entry.ts';
import type { Log } from './log.ts';
import { timerRow } from './timers.ts';

/** A segment on its way into a log or its timers: first S3, then ZooKeeper. */
export interface SegmentWriter {
  readonly queue: QueueMetadata;
  /** What the last call of `upload` or `ops` has put in S3. */
  readonly object: StagedObject | undefined;
  /** Puts the segment where its entry will look for it, unless it is there already. */
  upload(deadline: Deadline): Promise<void>;
  /** The ops that store the uploaded segment's messages, apart from the masked ones. */
  ops(masked: number[], deadline: Deadline): Promise<Op[]>;
  /** Is called after each transaction, with the result of the first of `ops` if it committed and the reply came. */
  tried(first: Stat | undefined): void;
}

/**
 * Commits a writer together with the caller's ops, once. It tries again after a sealed bucket, a rival writer or
 * changed settings, and gives back only the refusal of one of the caller's ops.
 */
export async function publish(
  writer: SegmentWriter,
  ops: Op[] | (() => Op[]),
  deadline: Deadline,
  masked: number[] = [],
): Promise<Refused | 'committed'> {
  const { queue } = writer;
  return retryOnConflict('store a segment', deadline, async () => {
    const { version } = queue;
    await writer.upload(deadline);
    const own = await writer.ops(masked, deadline);
    const theirs = typeof ops === 'function' ? ops() : ops;
    const commit = await queue.commit([...theirs, ...own], deadline, version);
    if (commit.outcome === 'refused' && commit.index < theirs.length) return commit;
    writer.tried(commit.outcome === 'committed' ? commit.results?.[theirs.length]?.stat : undefined);
    if (commit.outcome === 'refused') return undefined;
    await writer.object?.committed();
    return 'committed';
  });
}

/** What has gone to S3 once is never kept in ZooKeeper instead, since a recovery of later uploads may need to find it. */
function settingsFor({ settings }: QueueMetadata, wentToS3: boolean): Settings {
  return wentToS3 ? { ...settings, inlineBytes: 0 } : settings;
}

/** Appends a segment to the open bucket at once. `LogWriter` is for messages that must not pass overdue ones. */
export class BucketWriter implements SegmentWriter {
  readonly queue: QueueMetadata;
  object: StagedObject | undefined;
  /** The key of its last PUT, which may have reached S3 even if it failed. */
  lastKey: string | undefined;

  readonly #log: Log;
  readonly #segment: Segment;
  #bucket = '';
  #entry: Entry | undefined;

  constructor(log: Log, segment: Segment) {
    this.queue = log.queue;
    this.#log = log;
    this.#segment = segment;
  }

  async upload(deadline: Deadline): Promise<void> {
    const { id, bytes } = this.#segment;
    this.#bucket = await this.#log.writableBucket(deadline);
    // A bucket is deleted by prefix, so a segment that missed the seal has to be written again under the next one.
    const key = `${this.#log.prefix}${this.#bucket}/${id}`;
    if (key === this.object?.key || isInline(this.#segment, this.#settings)) return;
    this.lastKey = key;
    this.object = await new StagedObject(this.queue, key, bytes).put(deadline);
    this.queue.stores.cache.wrote(this.#log.path, id, bytes);
  }

  async ops(masked: number[]): Promise<Op[]> {
    this.#entry = entryFor(this.#segment, masked, this.queue.clock.latest(), this.#settings);
    return this.#log.append(this.#bucket, this.#entry);
  }

  tried(open: Stat | undefined): void {
    this.#log.appended(this.#bucket, this.#entry as Entry, open);
  }

  get #settings(): Settings {
    return settingsFor(this.queue, this.lastKey !== undefined);
  }
}

interface TimerOptions {
  /** The time of the messages whose header gives none. */
  due?: number;
  /** The key of an earlier upload of the same messages. */
  replaces?: string;
  /** They are not new, so a recovery must not take their run for an enqueue. */
  recovered?: true;
}

/** Stores messages in a log's timers, as one run. */
export class TimerWriter implements SegmentWriter {
  readonly queue: QueueMetadata;
  readonly #log: Log;
  readonly #messages: StoredMessage[];
  readonly #options: TimerOptions;
  /** The keys of earlier uploads. They go to the trash, or a recovery would find the messages a second time. */
  readonly #replaced: string[];
  #staged: { masked: string; ops: Staged; nextDue: number } | undefined;

  constructor(log: Log, messages: StoredMessage[], options: TimerOptions = {}) {
    this.queue = log.queue;
    this.#log = log;
    this.#messages = messages;
    this.#options = options;
    this.#replaced = options.replaces ? [options.replaces] : [];
  }

  get object(): StagedObject | undefined {
    return this.#staged?.ops.object;
  }

  async upload(deadline: Deadline): Promise<void> {
    if (!this.#staged) await this.ops([], deadline);
  }

  /** A run has no masks, so it is written again without the messages that have turned out to be duplicates. */
  async ops(masked: number[], deadline: Deadline): Promise<Op[]> {
    if (this.#staged?.masked !== masked.join()) {
      const rows = unmasked(this.#messages, masked).map((message) =>
        timerRow(message, message.header.due ?? this.#options.due ?? 0),
      );
      await this.#log.ensure(deadline);
      const { at = 0, again } = this.#messages[0]?.header ?? {};
      const id = again || this.#options.recovered ? undefined : newArrivalId(at);
      const { table } = this.#log.timers;
      const { inlineBytes } = settingsFor(this.queue, this.object !== undefined || this.#replaced.length > 0);
      const ops = await table.stage(rows, rows.length, inlineBytes, deadline, id).catch((error: unknown) => {
        // A PUT that has failed may still have reached S3.
        if (id) this.#replaced.push(table.keyOf(id));
        throw error;
      });
      if (this.object) this.#replaced.push(this.object.key);
      this.#staged = { masked: masked.join(), ops, nextDue: Math.min(...rows.map(({ time }) => time as number)) };
    }
    return [...this.#staged.ops(), ...trashOps(this.queue.paths, { keys: this.#replaced })];
  }

  tried(journal: Stat | undefined): void {
    if (!journal || !this.#staged) return;
    this.#log.timers.arrived(this.#staged.nextDue, journal.version);
    this.#log.timers.table.appended(journal);
  }
}
