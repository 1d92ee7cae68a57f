import { decodeRecord } from '../core/record.ts';
import { encodeLedger } from '../ledger/codec.ts';
import { backlogName, beginChange, emptyLedger, type Failure, type GroupBacklog, tagOf } from '../ledger/ledger.ts';
import { park } from '../ledger/parking.ts';
import type { Partition } from '../ledger/partition.ts';
import { replace } from '../zookeeper/records.ts';
import { decodeOldLedger, isOld, OLD_PATHS } from './format-1.ts';

/** Rewrites a partition's ledger, moves its failures to their table, and parks its waiting groups. */
export async function upgradeLedger(partition: Partition): Promise<void> {
  const { queue, ledger, paths } = partition;
  while (!(await rewrite(partition)));
  await queue.stores.zookeeper.remove(OLD_PATHS.failures(paths), queue.deadline());
  for (let parkedSome = true; parkedSome; ) {
    parkedSome = await ledger.change(queue.deadline(), (change) => {
      park(change, queue.settings, queue.clock.earliest(), true);
      return change.changed;
    });
  }
}

/** Gives whether the ledger is in format 2. */
async function rewrite({ queue, ledger: { failures }, paths }: Partition): Promise<boolean> {
  const { zookeeper } = queue.stores;
  const node = await zookeeper.get(paths.ledger, queue.deadline());
  if (!node) return queue.missing(paths.ledger, queue.deadline());
  if (!isOld(node.data)) return true;

  const change = beginChange(decodeOldLedger(node.data, paths.ledger));
  const readFailure = async (backlog: GroupBacklog): Promise<void> => {
    const path = `${OLD_PATHS.failures(paths)}/${backlogName(backlog)}`;
    const stored = await zookeeper.get(path, queue.deadline());
    const failure = stored ? decodeRecord<Failure>(stored.data, `The znode ${path}`) : { error: '' };
    const { ctime, mtime } = (stored ?? node).stat;
    backlog.failed = { since: ctime, tag: tagOf(failure.id) };
    change.failures.set(backlogName(backlog), { ...failure, at: mtime });
  };
  await Promise.all(change.ledger.backlogs.filter(({ failed }) => failed).map(readFailure));

  const { rows, count } = failures.rowsFor(emptyLedger(), change);
  const staged = count > 0 ? await failures.table.stage(rows, count, 0, queue.deadline()) : undefined;
  const ops = [...replace(paths.ledger, node.stat.version, encodeLedger(change.ledger)), ...(staged?.() ?? [])];
  return (await queue.commit(ops, queue.deadline())).outcome === 'committed';
}
