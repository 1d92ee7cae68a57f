import type { Deadline } from '../core/deadline.ts';
import { BucketlineError, hasCode } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { decodeRecord, encodeRecord } from '../core/record.ts';
import type { PartitionPaths } from '../storage/layout.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { Refused } from '../zookeeper/commit-markers.ts';
import type { CommitOptions, Op, ReadOptions } from '../zookeeper/index.ts';
import { replace, versionAfterReplace } from '../zookeeper/records.ts';
import { decodeLedger, encodeLedger } from './codec.ts';
import { backlogName, beginChange, type Change, type Failure, type GroupBacklog, type Ledger } from './ledger.ts';

export interface LedgerSnapshot {
  ledger: Ledger;
  version: number;
}

export interface StoredFailure extends Failure {
  /** When the message first failed, and last. */
  since: number;
  at: number;
}

/** Reads a partition's ledger, and writes it by compare-and-set together with the failures beside it. */
export class LedgerStore {
  readonly #queue: QueueMetadata;
  readonly #paths: PartitionPaths;
  readonly #what: string;
  #changing: Promise<unknown> = Promise.resolve();

  constructor(queue: QueueMetadata, paths: PartitionPaths) {
    this.#queue = queue;
    this.#paths = paths;
    this.#what = `The ledger of queue ${quote(queue.name)}`;
  }

  async read(options: ReadOptions): Promise<LedgerSnapshot & { writtenAt: number }> {
    const [queue, paths] = [this.#queue, this.#paths];
    const node = await queue.stores.zookeeper.get(paths.ledger, options);
    if (!node) return queue.missing(paths.ledger, options);
    const ledger = decodeLedger(node.data, this.#what);
    return { ledger, version: node.stat.version, writtenAt: node.stat.mtime };
  }

  /** The last error of a backlog's head. */
  async failure(backlog: GroupBacklog, deadline: Deadline): Promise<StoredFailure | undefined> {
    const path = this.#failurePath(backlogName(backlog));
    const node = backlog.failed ? await this.#queue.stores.zookeeper.get(path, deadline) : undefined;
    return (
      node && { ...decodeRecord<Failure>(node.data, `The znode ${path}`), since: node.stat.ctime, at: node.stat.mtime }
    );
  }

  /** The ledger's write comes first, so a lost race is refused there. */
  ops(before: LedgerSnapshot, { ledger, failures }: Change): Op[] {
    const [had, has] = [failedHeads(before.ledger), failedHeads(ledger)];
    // A failure's znode is as old as its message's trouble, so the next head does not inherit it.
    const kept = (name: string): boolean => (failures.has(name) ? had.get(name) === has.get(name) : has.has(name));
    const ops = replace(this.#paths.ledger, before.version, encodeLedger(ledger));
    for (const name of had.keys()) if (!kept(name)) ops.push({ op: 'delete', path: this.#failurePath(name) });
    for (const [name, failure] of failures) {
      ops.push({ op: kept(name) ? 'set' : 'create', path: this.#failurePath(name), data: encodeRecord(failure) });
    }
    return ops;
  }

  /** Stores a change, unless the ledger, the settings or what `guards` check has changed since. */
  async write(
    before: LedgerSnapshot,
    change: Change,
    guards: Op[],
    options: CommitOptions,
  ): Promise<LedgerSnapshot | Refused> {
    const commit = await this.#queue.commit([...this.ops(before, change), ...guards], options);
    if (commit.outcome === 'refused') return commit;
    return { ledger: change.ledger, version: versionAfterReplace(before.version) };
  }

  /** Reads, edits and writes until it wins. `edit` may add ops that commit with the ledger: a `CONFLICT` if they cannot. */
  change<T>(deadline: Deadline, edit: (change: Change, ops: Op[]) => T | Promise<T>): Promise<T> {
    const queue = this.#queue;
    const attempt = async (): Promise<{ result: T } | undefined> => {
      const before = await this.read(deadline);
      const change = beginChange(before.ledger);
      const ops: Op[] = [];
      const result = await edit(change, ops);
      const written = change.changed ? await this.write(before, change, ops, deadline) : before;
      if ('ledger' in written) return { result };
      if (!ops.includes(written.op)) return undefined;
      throw new BucketlineError('CONFLICT', `Another process changed queue ${quote(queue.name)} first. Try again.`);
    };
    // Changes from one process would only race each other.
    const done = this.#changing.then(() =>
      queue.retryAgainstConsumers(`change queue ${quote(queue.name)}`, deadline, attempt),
    );
    this.#changing = done.catch(() => {});
    return done.then(({ result }) => result);
  }

  /** Like `change`, but gives nothing where that throws a `CONFLICT`. */
  tryChange<T>(deadline: Deadline, edit: (change: Change, ops: Op[]) => T | Promise<T>): Promise<T | undefined> {
    return this.change(deadline, edit).catch((error: unknown) => {
      if (!hasCode(error, 'CONFLICT')) throw error;
      return undefined;
    });
  }

  #failurePath(name: string): string {
    return `${this.#paths.failures}/${name}`;
  }
}

/** By the name of its backlog, the offset of each head that has a failure stored. */
function failedHeads({ backlogs }: Ledger): Map<string, number> {
  return new Map(backlogs.filter((backlog) => backlog.failed).map((backlog) => [backlogName(backlog), backlog.first]));
}
