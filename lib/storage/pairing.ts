import { type Deadline, within } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { DAY_MS, MINUTE_MS } from '../core/limits.ts';
import { decodeRecord, encodeRecord } from '../core/record.ts';
import type { S3Store } from '../s3/index.ts';
import type { ReadOptions, ZooKeeper } from '../zookeeper/index.ts';
import { createRecord, readRecord, retryOnConflict, type Versioned } from '../zookeeper/records.ts';
import { DATA, deploymentKeys, markersPrefix, newId, PAIRINGS, QUEUES, queuePaths, queuePrefix } from './layout.ts';

/**
 * A ZooKeeper that has just started may be a copy, so it deletes nothing until the real one has had time to notice. That is
 * a queue's `retainMs`, within these bounds.
 */
export const HOLD_MS = { least: 15 * MINUTE_MS, most: DAY_MS };
export const STARTS_KEPT = 100;
/** A root with anything in one of these is in use. */
const IN_USE = [DATA, QUEUES, '/locks', '/sequences', '/tokens'];

/** What ZooKeeper knows of the S3 bucket that it belongs with. */
export interface PairingRecord {
  /** The deployment's id, which names its marker in S3. */
  id: string;
  /** Counts the recoveries. */
  epoch: number;
  /** The starts of ZooKeeper's servers that it has seen. It is empty until the marker is stored. */
  starts: string[];
  /** When each new start was seen. The last names the present term, which every checkpoint carries. */
  terms: number[];
  /** The start of the present term, for as long as that holds up any deletion. */
  restartedAt?: number;
  /** S3 has checkpoints of another ZooKeeper. This one is `behind` if the other's term began first. */
  conflict?: 'behind' | 'copied';
  /** Whether a recovery that is under way began from S3's checkpoints, or from ZooKeeper's own state. */
  recovering?: 'checkpoints' | 'own';
  /** The root was in use before it was paired, and S3 does not have its fan-ins and sequences yet. */
  unsaved?: true;
}

export const MISMATCHES = ['empty', 'recovering', 'wrong-s3', 'behind', 'copied'] as const;
export type MismatchKind = (typeof MISMATCHES)[number];

const RECOVER = 'bucketline recover';
const KEEP = 'bucketline recover --keep';

/** What each way of not belonging together means, and the commands that settle it. */
export const MISMATCH: Record<MismatchKind, { sentence: string; command: string; alternative?: string }> = {
  empty: {
    sentence:
      'ZooKeeper has nothing under this root, but S3 holds a deployment of it. Rebuild ZooKeeper, or start anew.',
    command: RECOVER,
    alternative: KEEP,
  },
  recovering: {
    sentence: 'ZooKeeper is being rebuilt from S3. If that was cut short, run it again.',
    command: RECOVER,
  },
  'wrong-s3': {
    sentence:
      "The S3 bucket lacks this deployment's marker, so nothing is read, written or deleted there. Correct the S3 " +
      'endpoint and bucket, or, if the objects were moved here, accept it.',
    command: KEEP,
  },
  behind: {
    sentence:
      'S3 has checkpoints that this ZooKeeper never wrote, so it was restored from a backup or is a copy. It writes no ' +
      'checkpoint, and nothing is deleted. Stop it if it is a copy, rebuild it if it was restored, or else keep it.',
    command: RECOVER,
    alternative: KEEP,
  },
  copied: {
    sentence:
      'Another ZooKeeper, such as a copy of this one, has used the S3 bucket. Messages go on, but nothing is deleted. ' +
      'Stop the other, and then keep this one.',
    command: KEEP,
  },
};

export class MismatchError extends BucketlineError {
  readonly kind: MismatchKind;

  constructor(kind: MismatchKind) {
    const { sentence, command, alternative } = MISMATCH[kind];
    super('UNAVAILABLE', `${sentence} See "${command}"${alternative ? ` and "${alternative}"` : ''}.`);
    this.kind = kind;
  }
}

export function termOf({ terms }: PairingRecord): number {
  return terms.at(-1) as number;
}

/** The time before which nothing may be deleted of a queue with this `retainMs`. A conflict holds it up for longer. */
export function heldUntil({ restartedAt }: PairingRecord, retainMs = Infinity): number {
  return restartedAt === undefined ? 0 : restartedAt + Math.min(Math.max(retainMs, HOLD_MS.least), HOLD_MS.most);
}

export function mayDelete(record: PairingRecord, now: number, retainMs?: number): boolean {
  return !record.conflict && heldUntil(record, retainMs) <= now;
}

/** Ties a root to an S3 bucket: ZooKeeper has a random id, and S3 a marker of that name. */
export class Pairing {
  /** Its children are the pointers to the latest checkpoints. */
  readonly path: string;
  readonly #zookeeper: ZooKeeper;
  readonly #s3: S3Store;
  readonly #timeoutMs: number;
  #ready: { generation: number; record: PairingRecord } | undefined;
  #hasOldObjects = false;
  #checking: Promise<boolean> | undefined;

  constructor(zookeeper: ZooKeeper, s3: S3Store, timeoutMs: number) {
    this.path = `${PAIRINGS}/${encodeURIComponent(s3.bucket)}`;
    this.#zookeeper = zookeeper;
    this.#s3 = s3;
    this.#timeoutMs = timeoutMs;
    s3.identifyBy(() => this.#checkMarker());
  }

  read(options: ReadOptions): Promise<Versioned<PairingRecord> | undefined> {
    return readRecord<PairingRecord>(this.#zookeeper, this.path, options);
  }

  keysOf({ id }: Pick<PairingRecord, 'id'>): ReturnType<typeof deploymentKeys> {
    return deploymentKeys(this.#zookeeper.root, id);
  }

  /** Like `establish`, but asks only once in each session. */
  async ready(deadline: Deadline): Promise<PairingRecord> {
    await this.#zookeeper.session(deadline);
    const { generation } = this.#zookeeper;
    if (this.#ready?.generation !== generation) {
      this.#ready = { generation, record: (await this.establish(deadline)).value };
    }
    return this.#ready.record;
  }

  /** Pairs the stores on their first use, and begins a term if ZooKeeper has restarted. It refuses one that needs recovery. */
  establish(deadline: Deadline): Promise<Versioned<PairingRecord>> {
    return retryOnConflict('pair the stores', deadline, async () => {
      const [found, start] = await Promise.all([this.read(deadline), this.start(deadline)]);
      if (!found) return void (await this.#propose(deadline));
      const { value: record } = found;
      if (record.recovering) throw new MismatchError('recovering');
      if (record.starts.includes(start)) return found;
      if (record.starts.length === 0) await this.mark(record, deadline);
      const changes = record.starts.length === 0 ? { starts: [start] } : await this.newTerm(record, deadline);
      return void (await this.replace(found, changes, deadline));
    });
  }

  /** The changes that begin a term. */
  async newTerm({ starts, terms }: PairingRecord, deadline: Deadline): Promise<Partial<PairingRecord>> {
    const now = Math.max((await this.#zookeeper.clock(deadline)).latest(), ...terms.map((term) => term + 1));
    return {
      starts: [...starts, await this.start(deadline)].slice(-STARTS_KEPT),
      terms: [...terms, now].slice(-STARTS_KEPT),
      restartedAt: now,
    };
  }

  /** Tries once to change the record, and gives whether that is known to have worked. */
  async replace(
    { value, version }: Versioned<PairingRecord>,
    changes: Partial<PairingRecord>,
    deadline: Deadline,
  ): Promise<boolean> {
    const data = encodeRecord({ ...value, ...changes });
    const { outcome } = await this.#zookeeper.commit([{ op: 'set', path: this.path, version, data }], deadline);
    return outcome === 'committed';
  }

  /** Stores a record where there is none. */
  async create(id: string, changes: Partial<PairingRecord>, deadline: Deadline): Promise<void> {
    await this.#zookeeper.ensure(PAIRINGS, deadline);
    const now = (await this.#zookeeper.clock(deadline)).latest();
    const record: PairingRecord = { id, epoch: 0, starts: [], terms: [now], ...changes };
    await this.#zookeeper.commit([createRecord(this.path, record)], deadline);
  }

  /**
   * What tells this run of ZooKeeper from a copy of its data. A server numbers its sessions from its own id and the time at
   * which it started or last found a leader, and a copy of the znodes that was made through a client has other zxids.
   */
  async start(deadline: Deadline): Promise<string> {
    const zookeeper = this.#zookeeper;
    const [session, stat] = await Promise.all([zookeeper.session(deadline), zookeeper.stat(this.path, deadline)]);
    return `${session.id.slice(0, 10)}@${stat?.czxid}`;
  }

  mark({ id }: PairingRecord, deadline: Deadline): Promise<void> {
    return this.#s3.put(markersPrefix(this.#zookeeper.root) + id, new Uint8Array(), { ...deadline, unchecked: true });
  }

  /** The deployments that S3 holds of a root with this path. */
  async deployments(deadline: Deadline): Promise<{ id: string; since: Date }[]> {
    const prefix = markersPrefix(this.#zookeeper.root);
    const markers = await this.#s3.listAll(prefix, { ...deadline, unchecked: true });
    return markers.map(({ key, modifiedAt }) => ({ id: key.slice(prefix.length), since: new Date(modifiedAt) }));
  }

  /** A root that an earlier release wrote has no record. If a deployment has checkpoints of its queues, it is an old backup. */
  async laterDeployment(deadline: Deadline): Promise<string | undefined> {
    const queues = new Set(await this.#zookeeper.children(DATA, deadline));
    for (const { id } of queues.size > 0 ? await this.deployments(deadline) : []) {
      const saved = await this.#s3.listAll(this.keysOf({ id }).checkpoints, { ...deadline, unchecked: true });
      if (saved.some(({ key }) => queues.has(key.split('/').at(-2) as string))) return id;
    }
    return undefined;
  }

  /** Whether anything has been stored under the root. */
  async isInUse(deadline: Deadline): Promise<boolean> {
    const names = (await this.#zookeeper.children('/', deadline)) ?? [];
    const folders = IN_USE.filter((path) => names.includes(path.slice(1)));
    // A call that was under way when ZooKeeper was wiped may have made an empty one.
    const stats = await Promise.all(folders.map((path) => this.#zookeeper.stat(path, deadline)));
    return stats.some((stat) => stat?.numChildren);
  }

  /** What ZooKeeper has noted or lacks. It changes nothing, and asks S3 only about a root that is not in use. */
  async noted(deadline: Deadline): Promise<MismatchKind | undefined> {
    const record = (await this.read(deadline))?.value;
    if (record) return record.recovering ? 'recovering' : record.conflict;
    if ((await this.isInUse(deadline)) || (await this.deployments(deadline)).length === 0) return undefined;
    // Another process may have paired the stores since the record was looked for.
    return (await this.read({ ...deadline, fresh: true })) ? this.noted(deadline) : 'empty';
  }

  /** For a call that has found nothing, which may be no answer. Only S3 can tell a new root from one that was lost. */
  async requireComplete(signal?: AbortSignal): Promise<void> {
    const mismatch = await this.noted(within(this.#timeoutMs, signal));
    if (mismatch && mismatch !== 'copied') throw new MismatchError(mismatch);
  }

  /** Whether this may be the deployment's S3 bucket. Until there is a marker, only the queues' own objects can tell. */
  async isRightS3(record: PairingRecord | undefined, deadline: Deadline): Promise<boolean> {
    if (!record) {
      this.#hasOldObjects ||= await hasOldObjects(this.#zookeeper, this.#s3, deadline);
      return this.#hasOldObjects;
    }
    const key = markersPrefix(this.#zookeeper.root) + record.id;
    return record.starts.length === 0 || (await this.#s3.get(key, { ...deadline, unchecked: true })) !== undefined;
  }

  async requireRightS3(record: PairingRecord | undefined, deadline: Deadline): Promise<void> {
    if (!(await this.isRightS3(record, deadline))) throw new MismatchError('wrong-s3');
  }

  /** Gives whether there was a marker to look for. Callers share it, so it has a deadline of its own. */
  #checkMarker(): Promise<boolean> {
    const check = async (deadline: Deadline): Promise<boolean> => {
      const record = this.#ready?.record ?? (await this.read(deadline))?.value;
      await this.requireRightS3(record, deadline);
      return Boolean(record?.starts.length);
    };
    this.#checking ??= check(within(this.#timeoutMs)).finally(() => {
      this.#checking = undefined;
    });
    return this.#checking;
  }

  async #propose(deadline: Deadline): Promise<void> {
    const [inUse, deployments] = await Promise.all([this.isInUse(deadline), this.deployments(deadline)]);
    // Another process may have paired the stores since the record was looked for.
    if (deployments.length > 0 && (await this.read({ ...deadline, fresh: true }))) return;
    if (!inUse && deployments.length > 0) throw new MismatchError('empty');
    await this.requireRightS3(undefined, deadline);
    const later = await this.laterDeployment(deadline);
    if (later) return this.create(later, { conflict: 'behind' }, deadline);
    return this.create(newId(), inUse ? { unsaved: true } : {}, deadline);
  }
}

/** Whether S3 has any object of the queues that an earlier release made, or else they name none. */
async function hasOldObjects(zookeeper: ZooKeeper, s3: S3Store, deadline: Deadline): Promise<boolean> {
  type Queue = { id: string; name: string; s3Bucket: string; deletedAt?: number };
  const namesObject = async (path: string): Promise<boolean> => {
    const node = await zookeeper.get(path, deadline);
    if (node?.data.length && !path.endsWith('/ledger')) {
      const { segment, inline, folded } = decodeRecord<Record<string, unknown>>(node.data, `The znode ${path}`);
      if (folded || (segment && !inline)) return true;
    }
    for (const name of (node?.stat.numChildren && (await zookeeper.children(path, deadline))) || [])
      if (await namesObject(`${path}/${name}`)) return true;
    return false;
  };
  let isMissing = false;
  for (const id of (await zookeeper.children(DATA, deadline)) ?? []) {
    const paths = queuePaths(id);
    const queue = (await readRecord<Queue>(zookeeper, paths.record, deadline))?.value;
    if (queue?.s3Bucket !== s3.bucket || queue.deletedAt !== undefined) continue;
    for await (const { objects } of s3.list(queuePrefix(queue), { ...deadline, unchecked: true }))
      if (objects.length > 0) return true;
    isMissing ||= (await namesObject(paths.partitions)) || (await namesObject(paths.dead));
  }
  return !isMissing;
}
