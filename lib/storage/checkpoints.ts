import { hash } from 'node:crypto';
import { coalesceByKey } from '../core/coalescer.ts';
import { type Deadline, within } from '../core/deadline.ts';
import { BucketlineError, messageOf } from '../core/errors.ts';
import type { Logger } from '../core/logger.ts';
import { encodeRecord } from '../core/record.ts';
import type { S3Store } from '../s3/index.ts';
import type { Op, ZooKeeper } from '../zookeeper/index.ts';
import { readRecord, retryOnConflict } from '../zookeeper/records.ts';
import { padded, queuePaths, TOKENS } from './layout.ts';
import { type Pairing, type PairingRecord, termOf } from './pairing.ts';
import { recordOf, type SavedNode, snapshot } from './snapshot.ts';

/** A tree of znodes that has checkpoints of its own: a queue, or the tokens. */
export interface CheckpointSubject {
  name: string;
  root: string;
}

export const TOKEN_SUBJECT: CheckpointSubject = { name: 'tokens', root: TOKENS };

export function subjectOf({ id, firstId = id }: { id: string; firstId?: string }): CheckpointSubject {
  return { name: firstId, root: queuePaths(id).record };
}

/** All that ZooKeeper alone knew of a subject at one moment. */
export interface Checkpoint {
  /** A time shortly before the znodes were read. */
  at: number;
  /** A time by which they had been. */
  readBy: number;
  /** The terms of the ZooKeeper that wrote it. */
  terms: number[];
  nodes: SavedNode[];
}

/** What a checkpoint's key says. Of two, the one with the higher epoch and then the higher number is the later. */
export interface CheckpointName {
  subject: string;
  epoch: number;
  number: number;
  term: number;
}

/** ZooKeeper's note of a subject's checkpoints. A number is taken before its PUT, so S3 has none higher that is ZooKeeper's own. */
export interface Pointer {
  number: number;
  term: number;
  /** The latest that is known to be in S3. */
  stored?: { number: number; term: number; digest: string; at: number };
}

function checkpointKey(prefix: string, { subject, epoch, number, term }: CheckpointName): string {
  return `${prefix}${subject}/${padded(epoch, 4)}.${padded(number, 12)}.${term}`;
}

export function parseCheckpointKey(prefix: string, key: string): CheckpointName {
  const [subject = '', name = ''] = key.slice(prefix.length).split('/');
  const [epoch = 0, number = 0, term = 0] = name.split('.').map(Number);
  return { subject, epoch, number, term };
}

/** Whether ZooKeeper never wrote a checkpoint. Its pointer must have been read after the checkpoint was listed. */
export function isForeign(
  { epoch, number, term }: CheckpointName,
  ownEpoch: number,
  pointer: Pointer | undefined,
): boolean {
  if (epoch !== ownEpoch) return epoch > ownEpoch;
  return !pointer || number > pointer.number || (number === pointer.number && term !== pointer.term);
}

/** A subject's state, which S3 has. */
interface Saved {
  pairing: PairingRecord;
  nodes: SavedNode[];
  /** This call wrote the checkpoint, because S3 did not have the state yet. */
  isNew: boolean;
}

/** Writes checkpoints. */
export class Checkpoints {
  readonly #zookeeper: ZooKeeper;
  readonly #s3: S3Store;
  readonly #pairing: Pairing;
  readonly #logger: Logger;
  readonly #timeoutMs: number;
  readonly #shared = coalesceByKey();
  /** The roots of the open queues that S3 may not know of. */
  readonly #unknown = new Set<string>();

  constructor(stores: { zookeeper: ZooKeeper; s3: S3Store; pairing: Pairing; logger: Logger; timeoutMs: number }) {
    this.#zookeeper = stores.zookeeper;
    this.#s3 = stores.s3;
    this.#pairing = stores.pairing;
    this.#logger = stores.logger;
    this.#timeoutMs = stores.timeoutMs;
  }

  pointerPath({ name }: Pick<CheckpointSubject, 'name'>): string {
    return `${this.#pairing.path}/${name}`;
  }

  /**
   * Stores a subject's present state, unless S3 has it already. It gives nothing for a ZooKeeper that is behind, or if that
   * would take a PUT and `mayWrite` is false. Only a recovery gives its own `pairing`.
   */
  async save(
    subject: CheckpointSubject,
    deadline: Deadline,
    {
      mayWrite = true,
      pairing: given,
    }: { mayWrite?: boolean; pairing?: Awaited<ReturnType<Pairing['establish']>> } = {},
  ): Promise<Saved | undefined> {
    const zookeeper = this.#zookeeper;
    const path = this.pointerPath(subject);
    const saved = await retryOnConflict(
      'store a checkpoint',
      deadline,
      async (): Promise<Saved | false | undefined> => {
        // The pointer is read before the snapshot, so that a higher number always has a later state.
        const [{ value: pairing, version }, pointer, clock] = await Promise.all([
          given ?? this.#pairing.establish(deadline),
          readRecord<Pointer>(zookeeper, path, deadline),
          zookeeper.clock(deadline),
        ]);
        if (pairing.conflict === 'behind') return false;
        const at = clock.earliest();
        const nodes = await snapshot(zookeeper, subject.root, deadline);
        const readBy = clock.latest();
        if (nodes.length === 0) return false;
        const { number: last = 0, stored } = pointer?.value ?? {};
        const term = termOf(pairing);
        const digest = digestOf(nodes, term);
        if (stored?.number === last && stored.digest === digest) return { pairing, nodes, isNew: false };
        if (!mayWrite) return false;
        // A restored ZooKeeper that numbered its checkpoints past those in S3 would no longer be found to be behind.
        const isFirstOfTerm = !given && pairing.terms.length > 1 && pointer?.value.term !== term;
        if (isFirstOfTerm && (await this.#hasForeign(subject, pairing, deadline))) return false;

        const taken: Pointer = { number: last + 1, term, stored };
        const data = encodeRecord(taken);
        const take: Op = pointer ? { op: 'set', path, version: pointer.version, data } : { op: 'create', path, data };
        const guards: Op[] = [
          { op: 'check', path: this.#pairing.path, version },
          { op: 'check', path: subject.root },
        ];
        const commit = await zookeeper.commit([take, ...guards], deadline);
        if (given && commit.outcome === 'refused' && commit.op === guards[0])
          throw new BucketlineError('CONFLICT', `Another process changed ${this.#pairing.path}. Run it again.`);
        if (commit.outcome !== 'committed') return undefined;
        const name = { subject: subject.name, epoch: pairing.epoch, number: taken.number, term };
        const checkpoint: Checkpoint = { at, readBy, terms: pairing.terms, nodes };
        await this.#s3.put(
          checkpointKey(this.#pairing.keysOf(pairing).checkpoints, name),
          encodeRecord(checkpoint),
          deadline,
        );
        // This is refused if another writer has taken the next number, and is then that one's to do.
        const done = encodeRecord({ ...taken, stored: { number: taken.number, term, digest, at: clock.latest() } });
        await zookeeper.commit([{ op: 'set', path, version: pointer ? pointer.version + 1 : 0, data: done }], deadline);
        return { pairing, nodes, isNew: true };
      },
    );
    return saved || undefined;
  }

  /**
   * Saves what an operator has just done, before the call answers. It never throws and does not wait long, since the call has
   * had its effect and may be needed most while S3 is away. The next sweep then saves it.
   */
  async afterCall(subject: CheckpointSubject): Promise<void> {
    await this.#shared(subject.root, this.#timeoutMs / 2, (deadline) => this.save(subject, deadline)).catch(
      (error: unknown) => {
        this.#logger.warn({ error: messageOf(error) }, 'A checkpoint was left to the sweep');
      },
    );
  }

  /**
   * Gives the pairing once S3 has a checkpoint of the present term, or nothing for a ZooKeeper that is behind. Whatever else
   * is stored for a recovery comes after this and names its term, so that a copy is noticed and its work can be left out.
   */
  async announceTerm(subject: CheckpointSubject, deadline: Deadline): Promise<PairingRecord | undefined> {
    const { value: pairing } = await this.#pairing.establish(deadline);
    if (pairing.conflict === 'behind') return undefined;
    // A copy is never in its first term.
    if (pairing.terms.length === 1) return pairing;
    const pointer = (await readRecord<Pointer>(this.#zookeeper, this.pointerPath(subject), deadline))?.value;
    if (pointer?.stored?.term === termOf(pairing)) return pairing;
    if (subject === TOKEN_SUBJECT) await this.#zookeeper.ensure(TOKENS, deadline);
    return (await this.save(subject, deadline))?.pairing;
  }

  /** Tries to have S3 know of a queue that is being opened. Its maker may have died, or been an earlier release. */
  async ensure(subject: CheckpointSubject): Promise<void> {
    if (await this.#isStored(subject, within(this.#timeoutMs))) return;
    await this.afterCall(subject);
    this.#unknown.add(subject.root);
  }

  /** Comes before each upload, since a recovery would not look for the messages of a queue that has no checkpoint. */
  async require(subject: CheckpointSubject, deadline: Deadline): Promise<void> {
    if (!this.#unknown.has(subject.root)) return;
    if (!(await this.#isStored(subject, deadline))) await this.save(subject, deadline);
    this.#unknown.delete(subject.root);
  }

  async #isStored(subject: CheckpointSubject, deadline: Deadline): Promise<boolean> {
    return (
      (await readRecord<Pointer>(this.#zookeeper, this.pointerPath(subject), deadline))?.value.stored !== undefined
    );
  }

  async #hasForeign(subject: CheckpointSubject, pairing: PairingRecord, deadline: Deadline): Promise<boolean> {
    const prefix = this.#pairing.keysOf(pairing).checkpoints;
    const listed = await this.#s3.listAll(`${prefix}${subject.name}/`, deadline);
    const pointer = await readRecord<Pointer>(this.#zookeeper, this.pointerPath(subject), { ...deadline, fresh: true });
    return listed.some(({ key }) => isForeign(parseCheckpointKey(prefix, key), pairing.epoch, pointer?.value));
  }
}

/** Trash that is emptied at once is left out, or that would call for another checkpoint. */
function digestOf(nodes: SavedNode[], term: number): string {
  const state = nodes.filter(
    (node) => !node.path.startsWith('/trash/') || recordOf<{ notBefore?: number }>(node).notBefore,
  );
  return hash('sha256', JSON.stringify([term, state]), 'base64url').slice(0, 22);
}
