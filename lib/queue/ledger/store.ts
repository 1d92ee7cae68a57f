import { BucketlineError } from '../../errors.ts';
import { quote } from '../../input.ts';
import type { Refused } from '../../receipts.ts';
import { decodeRecord, encodeRecord } from '../../record.ts';
import type { Wait } from '../../wait.ts';
import { replace, untilWon, versionAfterReplace } from '../../znodes.ts';
import type { CommitOptions, Op, ReadOptions } from '../../zookeeper/index.ts';
import type { Partition } from '../partition.ts';
import { decodeLedger, encodeLedger } from './codec.ts';
import { beginChange, type Change, type Failure, type Lag, type Ledger, lagName } from './ledger.ts';

/** After this many lost races, a change asks the workers to stand back for a moment. */
const LOSSES_BEFORE_NUDGE = 12;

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
  readonly #partition: Partition;
  readonly #what: string;
  #changing: Promise<unknown> = Promise.resolve();

  constructor(partition: Partition) {
    this.#partition = partition;
    this.#what = `The ledger of queue ${quote(partition.queue.name)}`;
  }

  async read(options: ReadOptions): Promise<LedgerSnapshot & { writtenAt: number }> {
    const { queue, paths } = this.#partition;
    const node = await queue.context.zookeeper.get(paths.ledger, options);
    if (!node) return queue.missing(paths.ledger, options);
    const ledger = decodeLedger(node.data, this.#what);
    return { ledger, version: node.stat.version, writtenAt: node.stat.mtime };
  }

  /** The last error of a lag's head. */
  async failure(lag: Lag, wait: Wait): Promise<StoredFailure | undefined> {
    const path = this.#failurePath(lagName(lag));
    const node = lag.failed ? await this.#partition.queue.context.zookeeper.get(path, wait) : undefined;
    return (
      node && { ...decodeRecord<Failure>(node.data, `The znode ${path}`), since: node.stat.ctime, at: node.stat.mtime }
    );
  }

  /** The ledger's write comes first, so a lost race is refused there. */
  ops(before: LedgerSnapshot, { ledger, failures }: Change): Op[] {
    const [had, has] = [failedHeads(before.ledger), failedHeads(ledger)];
    // A failure's znode is as old as its message's trouble, so the next head does not inherit it.
    const kept = (name: string): boolean => (failures.has(name) ? had.get(name) === has.get(name) : has.has(name));
    const ops = replace(this.#partition.paths.ledger, before.version, encodeLedger(ledger));
    for (const name of had.keys()) if (!kept(name)) ops.push({ op: 'delete', path: this.#failurePath(name) });
    for (const [name, failure] of failures) {
      ops.push({ op: kept(name) ? 'set' : 'create', path: this.#failurePath(name), data: encodeRecord(failure) });
    }
    return ops;
  }

  /** It is refused if the ledger, the settings or what `guards` check has changed. */
  async write(
    before: LedgerSnapshot,
    change: Change,
    guards: Op[],
    options: CommitOptions,
    settingsVersion?: number,
  ): Promise<LedgerSnapshot | Refused> {
    const commit = await this.#partition.queue.commit(
      [...this.ops(before, change), ...guards],
      options,
      settingsVersion,
    );
    if (commit.outcome === 'refused') return commit;
    return { ledger: change.ledger, version: versionAfterReplace(before.version) };
  }

  /** Reads, edits and writes until it wins. `edit` may add ops that commit with the ledger: a `CONFLICT` if they cannot. */
  change<T>(wait: Wait, edit: (change: Change, ops: Op[]) => T | Promise<T>): Promise<T> {
    const { queue } = this.#partition;
    let losses = 0;
    const attempt = async (): Promise<{ result: T } | undefined> => {
      const before = await this.read(wait);
      const change = beginChange(before.ledger);
      const ops: Op[] = [];
      const result = await edit(change, ops);
      const written = change.changed ? await this.write(before, change, ops, wait) : before;
      if ('ledger' in written) return { result };
      if (ops.includes(written.op)) {
        throw new BucketlineError('CONFLICT', `Another process changed queue ${quote(queue.name)} first. Try again.`);
      }
      // A caller far from ZooKeeper would never beat a busy worker that is close to it.
      if (++losses % LOSSES_BEFORE_NUDGE === 0) await queue.nudge(wait);
      return undefined;
    };
    // Changes from one process would only race each other.
    const done = this.#changing.then(() => untilWon(`change queue ${quote(queue.name)}`, wait, attempt));
    this.#changing = done.catch(() => {});
    return done.then(({ result }) => result);
  }

  #failurePath(name: string): string {
    return `${this.#partition.paths.failures}/${name}`;
  }
}

/** By the name of its lag, the offset of each head that has a failure stored. */
function failedHeads({ lags }: Ledger): Map<string, number> {
  return new Map(lags.filter((lag) => lag.failed).map((lag) => [lagName(lag), lag.first]));
}
