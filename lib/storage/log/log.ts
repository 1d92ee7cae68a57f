import { dirname } from 'node:path/posix';
import type { Deadline } from '../../core/deadline.ts';
import { encodeRecord } from '../../core/record.ts';
import type { Op, ReadOptions, Stat, ZooKeeper } from '../../zookeeper/index.ts';
import { createRecord, readRecord, replace, retryOnConflict, type Versioned } from '../../zookeeper/records.ts';
import {
  type Bucket,
  counterPaths,
  firstBucket,
  type Head,
  hourIsOver,
  newFolders,
  successorOf,
  WEIGHTS,
} from '../bucket.ts';
import { clearIdleNote } from '../idle-note.ts';
import { partitionPaths } from '../layout.ts';
import type { QueueMetadata } from '../queue-metadata.ts';
import type { Entry } from './entry.ts';
import { Timers } from './timers.ts';

/** A producer that has been quiet for longer looks before it uploads to a bucket that may be sealed. */
export const OPEN_BUCKET = { trustMs: 1000 };

/** About one entry in so many says how many messages came before it. */
export const COUNTED_EVERY = 32;

/** The end of a log: its open bucket, and how much that holds. */
export interface Tail {
  bucket: string;
  entries: number;
  /** The offset that the next message will get. */
  end: number;
  /** When the last entry was appended. */
  appendedAt: number;
}

/** What a producer last saw of the open bucket. */
interface Writable {
  bucket: string;
  entries: number;
  /** It is known only to one that has made all the entries itself, without a pause. */
  messages?: number;
  seenAt: number;
  isCounted?: true;
}

/** The messages of one partition and priority, in order, with the timers of those that are not due yet. */
export class Log {
  readonly queue: QueueMetadata;
  readonly partition: number;
  readonly priority: number;
  readonly path: string;
  readonly prefix: string;

  readonly timers: Timers;
  /** What the last call of `tail` gave. */
  lastTail: Tail | undefined;

  readonly #zookeeper: ZooKeeper;
  readonly #onSeal: (head: Head) => void;
  #head: Head | undefined;
  #writable: Writable | undefined;
  #counted: { bucket: string; counted: Entry['counted'] } | undefined;

  constructor(queue: QueueMetadata, partition: number, priority: number, onSeal: (head: Head) => void) {
    this.queue = queue;
    this.partition = partition;
    this.priority = priority;
    this.path = `${partitionPaths(queue.paths, partition).logs}/${priority}`;
    this.prefix = `${queue.prefix}${partition}/${priority}/`;
    this.timers = new Timers(queue, partition, priority);
    this.#zookeeper = queue.stores.zookeeper;
    this.#onSeal = onSeal;
  }

  async head({ endsAt, signal }: Deadline): Promise<Versioned<Head>> {
    const path = `${this.path}/head`;
    const head = await readRecord<Head>(this.#zookeeper, path, { endsAt, signal });
    if (!head) return this.queue.missing(path, { endsAt, signal });
    this.#head = head.value;
    return head;
  }

  changeHead({ value, version }: Versioned<Head>, changes: Partial<Head>): Op[] {
    return replace(`${this.path}/head`, version, encodeRecord({ ...value, ...changes }));
  }

  bucket(name: string, deadline: Deadline): Promise<Versioned<Bucket> | undefined> {
    return readRecord<Bucket>(this.#zookeeper, `${this.path}/${name}`, deadline);
  }

  changeBucket(name: string, { value, version }: Versioned<Bucket>, changes: Partial<Bucket>): Op {
    return { op: 'set', path: `${this.path}/${name}`, version, data: encodeRecord({ ...value, ...changes }) };
  }

  /** The offset of the oldest message that is kept. */
  async firstRetained(deadline: Deadline): Promise<number> {
    for (;;) {
      const bucket = await this.bucket((await this.head(deadline)).value.first, deadline);
      if (bucket) return bucket.value.offset;
    }
  }

  /** A watch fires on the next append or seal. */
  async tail(options: ReadOptions): Promise<Tail> {
    for (let head = this.#head, tried = ''; ; head = undefined) {
      head ??= (await this.head(options)).value;
      const counters = await this.#counters(head.open, options);
      if (counters) {
        const [{ version: entries, mtime: appendedAt }] = counters;
        this.lastTail = { bucket: head.open, entries, end: head.offset + messagesIn(counters), appendedAt };
        return this.lastTail;
      }
      if (head.open === tried) return this.queue.missing(`${this.path}/${tried}/open`, options);
      tried = head.open;
    }
  }

  /** Gives an op that is refused if anything has been appended since the tail was read. */
  endsAt({ bucket, entries }: Tail): Op {
    return { op: 'check', path: `${this.path}/${bucket}/open`, version: entries };
  }

  /** Makes the log on its first use. */
  async ensure(deadline: Deadline): Promise<void> {
    if (this.#head) return;
    await retryOnConflict('start a log', deadline, async () => {
      if (await this.#zookeeper.stat(this.path, deadline)) return this.head(deadline);
      const name = firstBucket(await this.queue.now(deadline));
      const pointers = { open: name, first: name, cleaned: name, unfinished: name, unfolded: name };
      const head: Head = { ...pointers, offset: 0, buckets: 1, unfoldedEntries: 0 };
      // The parent's version lets a transaction check that no log has been added.
      const ops: Op[] = [
        { op: 'set', path: dirname(this.path) },
        { op: 'create', path: this.path },
        createRecord(`${this.path}/head`, head),
      ];
      const commit = await this.#zookeeper.commit(
        [...ops, clearIdleNote(this.queue.paths), ...this.#opening(name, 0), ...this.timers.creation()],
        deadline,
      );
      if (commit.outcome === 'refused') await this.queue.reload(deadline);
      return undefined;
    });
  }

  /** The bucket to append to. One that is full, or whose hour is over, is sealed first. */
  async writableBucket(deadline: Deadline): Promise<string> {
    const recent = this.#recent();
    if (recent && this.#hasRoom(recent, this.queue.clock.earliest())) return this.#use(recent, deadline);
    await this.ensure(deadline);
    return retryOnConflict('open a bucket', deadline, async () => {
      const now = await this.queue.now(deadline);
      const known = this.#recent() ?? { ...(await this.tail(deadline)), seenAt: performance.now() };
      this.#writable = known;
      if (this.#hasRoom(known, now)) return this.#use(known, deadline);
      await this.seal(known.bucket, deadline);
      return undefined;
    });
  }

  #recent(): Writable | undefined {
    return this.#writable && performance.now() - this.#writable.seenAt <= OPEN_BUCKET.trustMs
      ? this.#writable
      : undefined;
  }

  #hasRoom({ bucket, entries }: Writable, now: number): boolean {
    return entries < this.queue.settings.bucketEntries && !hourIsOver(bucket, now);
  }

  /** Gives the bucket for the next entry, and gets its count ready if that entry should have one. */
  #use(known: Writable, deadline: Deadline): string {
    const { bucket, entries, messages } = known;
    if (entries === 0 || entries % COUNTED_EVERY > 0 || known.isCounted) return bucket;
    known.isCounted = true;
    if (messages === undefined) this.#count(bucket, deadline);
    else this.#counted = { bucket, counted: [entries, messages] };
    return bucket;
  }

  /** Has the next writer use a bucket that is open now, and not one that this connection saw a moment ago. */
  async findOpenBucket(deadline: Deadline): Promise<void> {
    this.#writable = { ...(await this.tail({ ...deadline, fresh: true })), seenAt: performance.now() };
  }

  /** Gives the ops that add an entry, which are refused if the bucket is sealed. Pass the first result to `appended`. */
  append(bucket: string, entry: Entry): Op[] {
    const open = `${this.path}/${bucket}/open`;
    const ops: Op[] = [{ op: 'set', path: open }];
    for (const weight of WEIGHTS) {
      const digit = Math.floor((entry.count - 1) / weight) % 10;
      for (let i = 0; i < digit; i++) ops.push({ op: 'set', path: `${open}/${weight}` });
    }
    if (this.#counted?.bucket === bucket) entry.counted = this.#counted.counted;
    ops.push({ op: 'create', path: `${this.path}/${bucket}/e-`, data: encodeRecord(entry), sequential: true });
    return ops;
  }

  /** Notes how full the bucket is after an append. Without the append's result, the next writer reads that again. */
  appended(bucket: string, { count, counted }: Entry, open: Stat | undefined): void {
    if (open && counted) this.#counted = undefined;
    const known = this.#writable;
    const follows = known?.bucket === bucket && open?.version === known.entries + 1;
    const before = open?.version === 1 ? 0 : follows ? known.messages : undefined;
    const messages = before === undefined ? undefined : before + count;
    this.#writable = open && { bucket, entries: open.version, messages, seenAt: performance.now() };
  }

  /** Tries once to close a bucket and open the next. It fails, harmlessly, if an append or another seal comes first. */
  async seal(name: string, deadline: Deadline): Promise<void> {
    this.#writable = undefined;
    const now = await this.queue.now(deadline);
    const [head, counters] = await Promise.all([this.head(deadline), this.#counters(name, deadline)]);
    if (head.value.open !== name || !counters) return;

    const { offset, buckets } = head.value;
    const sealed = { entries: counters[0].version, messages: messagesIn(counters), next: successorOf(name, now) };
    const unfoldedEntries = head.value.unfoldedEntries + sealed.entries;
    const changes = { open: sealed.next, offset: offset + sealed.messages, buckets: buckets + 1, unfoldedEntries };
    const closing = counterPaths(`${this.path}/${name}`).map(
      (path, i): Op => ({ op: 'delete', path, version: counters[i]?.version }),
    );
    const commit = await this.#zookeeper.commit(
      [
        ...closing.reverse(),
        this.changeBucket(name, { value: { offset }, version: 0 }, { sealed }),
        ...this.#opening(sealed.next, changes.offset, name),
        ...this.changeHead(head, changes),
      ],
      deadline,
    );
    if (commit.outcome !== 'committed') return;
    this.#head = { ...head.value, ...changes };
    this.#writable = { bucket: sealed.next, entries: 0, seenAt: performance.now() };
    this.#onSeal(this.#head);
  }

  /** Counts an open bucket for the next entry, while its segment is on its way. Nothing waits for it or needs it. */
  #count(bucket: string, deadline: Deadline): void {
    const reads = [
      this.#counters(bucket, deadline),
      this.#zookeeper.stat(`${this.path}/${bucket}/open`, deadline),
    ] as const;
    Promise.all(reads).then(
      ([counters, after]) => {
        // The sum is exact only if no append came between the reads.
        if (counters && counters[0].version === after?.version)
          this.#counted = { bucket, counted: [after.version, messagesIn(counters)] };
      },
      () => {},
    );
  }

  #opening(name: string, offset: number, previous?: string): Op[] {
    return [
      ...newFolders(name, previous).map((folder) => createRecord(`${this.path}/${folder}`, { offset })),
      ...counterPaths(`${this.path}/${name}`).map((path): Op => ({ op: 'create', path })),
    ];
  }

  /** Reads the four znodes that count an open bucket's messages. Gives nothing if the bucket is sealed. */
  async #counters(bucket: string, { watch, ...deadline }: ReadOptions): Promise<[Stat, ...Stat[]] | undefined> {
    const stats = await Promise.all(
      counterPaths(`${this.path}/${bucket}`).map((path, i) =>
        this.#zookeeper.stat(path, i === 0 ? { ...deadline, watch } : deadline),
      ),
    );
    return stats.includes(undefined) ? undefined : (stats as [Stat, ...Stat[]]);
  }
}

/** Adds up a bucket's counters. During an append the sum may be short, but never counts a message that is not there. */
function messagesIn([open, ...digits]: [Stat, ...Stat[]]): number {
  return digits.reduce((sum, { version }, index) => sum + version * (WEIGHTS[index] ?? 0), open.version);
}
