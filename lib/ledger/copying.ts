import type { TurnSignals } from '../core/semaphore.ts';
import { sum } from '../core/sum.ts';
import { whileLocked } from '../storage/exclusive-job.ts';
import type { Located } from '../storage/log/log-reader.ts';
import { isIntact } from '../storage/messages/segment.ts';
import { type Row, sizeOf } from '../storage/tables/run.ts';
import { copyRows } from './copies.ts';
import { COPYING, hasScatteredBacklogs } from './lag.ts';
import type { Ledger } from './ledger.ts';
import { backlogKeysOf, groupKeyOf, LogProgress } from './log-progress.ts';
import type { Partition } from './partition.ts';

/** Roughly what a row holds beside its bytes. */
const ROW_BYTES = 300;

/**
 * Copies the unfinished messages of a log that come before an offset, and gives whether it did. It stops at a message that
 * cannot be read, which may yet be restored in the log, and does nothing while another process is copying.
 */
export async function copyBefore(
  partition: Partition,
  priority: number,
  to: number,
  { signal, patience = signal }: TurnSignals = {},
): Promise<boolean> {
  const { queue } = partition;
  const copied = await whileLocked(queue, `${partition.index}.copy`, signal, async () => {
    const step = (): Promise<number | undefined> => copySome(partition, priority, to, signal);
    for (;;) {
      const copiedTo = await queue.stores.turns.copies.run(queue.name, step, { patience });
      if (copiedTo === undefined || copiedTo >= to) return copiedTo !== undefined;
    }
  });
  return copied === true;
}

/** Makes one run of copies. It gives the offset up to which the log is then copied, or nothing if it came no further. */
async function copySome(
  partition: Partition,
  priority: number,
  to: number,
  signal?: AbortSignal,
): Promise<number | undefined> {
  const { queue, copies } = partition;
  const { ledger } = await partition.ledger.read(queue.deadline(signal));
  const copiedTo = ledger.copiedTo[priority] ?? 0;
  if (copiedTo >= to) return copiedTo;
  const spans = [
    ...ledger.backlogs.filter((backlog) => backlog.priority === priority),
    ledger.parked.logs[priority] ?? [],
  ]
    .flat()
    .filter(({ last }) => last >= copiedTo);
  const from = Math.max(
    copiedTo,
    spans.reduce((lowest, { first }) => Math.min(lowest, first), to),
  );
  const end = Math.min(
    to,
    spans.reduce((highest, { last }) => Math.max(highest, last + 1), 0),
  );
  const { rows, stoppedAt = to } = await unfinishedRows(partition, priority, from, end, signal);
  if (stoppedAt <= copiedTo) return undefined;

  const deadline = queue.deadline(signal);
  const staged = rows.length > 0 ? await copies.table.stage(rows, 0, 0, deadline) : undefined;
  const stored = await partition.ledger.change(queue.deadline(signal), (change, ops) => {
    const { ledger } = change;
    if (ledger.copiedTo[priority] !== copiedTo) return false;
    ledger.copiedTo = ledger.copiedTo.with(priority, stoppedAt);
    // Some of the messages may have been finished while they were being copied.
    if (staged) ledger.staleCopies++;
    ops.push(...(staged?.() ?? []));
    change.changed = true;
    return true;
  });
  if (!stored) await staged?.object?.abandon();
  else if (staged) copies.table.appended();
  return stored ? stoppedAt : undefined;
}

async function unfinishedRows(
  partition: Partition,
  priority: number,
  from: number,
  to: number,
  signal?: AbortSignal,
): Promise<{ rows: Row[]; stoppedAt?: number }> {
  const { queue, ledger } = partition;
  const reader = partition.reader(priority);
  const rows: Row[] = [];
  let pending: Located[] = [];
  let [bytes, pendingBytes] = [0, 0];
  for await (const segment of reader.scan(from, to)) {
    signal?.throwIfAborted();
    pending.push(...segment);
    pendingBytes += segment[0]?.entry?.bytes ?? 0;
    const next = (segment.at(-1) as Located).offset + 1;
    if (next < to && pending.length < COPYING.messagesPerLookUp && pendingBytes < COPYING.runBytes / 4) continue;

    const groups = new Set(pending.flatMap((located) => backlogKeysOf(reader, located)));
    const progress = new LogProgress(reader, await ledger.readWith([...groups], queue.deadline(signal)));
    for (const located of pending) {
      const { offset, message } = located;
      const backlog = progress.backlogOf(located);
      // A message whose group is lost may belong to any backlog that reaches over it.
      const mayWait =
        message.header.lost &&
        reader.groupAt(offset) === null &&
        hasScatteredBacklogs(ledger.last as Ledger, queue.settings);
      if (backlog ? !isIntact(message) : mayWait || groupKeyOf(reader, located) === undefined)
        return { rows, stoppedAt: offset };
      if (!backlog) continue;
      const own = copyRows({ group: backlog.group, priority, offset, message });
      rows.push(...own);
      bytes += sum(own, (row) => sizeOf(row) + ROW_BYTES);
    }
    [pending, pendingBytes] = [[], 0];
    if (next < to && (bytes >= COPYING.runBytes || next - from >= COPYING.messagesPerRun))
      return { rows, stoppedAt: next };
  }
  return { rows };
}
