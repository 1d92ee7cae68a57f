import { sum } from '../core/sum.ts';
import { newId } from '../storage/layout.ts';
import type { Part } from './claim-builder.ts';
import { backlogName, type Change, type GroupBacklog, holds, isReceived, type Ledger, type Receipt } from './ledger.ts';
import { finishFirst, noteFinished } from './settle.ts';

// A receive is a pulled lease whose messages are settled one by one and in any order, as SQS has it. Each has a receipt.
// The lease lasts until every one of them is deleted or visible again, and so keeps the rest of their group locked until
// then. Only its first messages may be received again meanwhile, once they are visible, and that receive takes it over.

/** With this many receipts, a receive takes one message at a time, which keeps the ledger within a transaction. */
const RECEIPTS_FOR_BATCHES = 6000;

/** What the rules below need of a claim. */
interface Receive {
  token: number;
  deadline: number;
  parts: Part[];
}

export function hasRoomForBatches({ backlogs }: Ledger): boolean {
  return sum(backlogs, ({ receipts }) => receipts?.length ?? 0) < RECEIPTS_FOR_BATCHES;
}

/** Gives each message of some new claims a receipt, or counts one more receive on the one that it has. */
export function issueReceipts(change: Change, claims: Receive[], now: number): void {
  if (claims.length === 0) return;
  const backlogs = new Map(change.ledger.backlogs.map((backlog) => [backlogName(backlog), backlog]));
  for (const { parts, token, deadline } of claims) {
    for (const part of parts) {
      const backlog = backlogs.get(backlogName(part)) as GroupBacklog;
      const earlier = backlog.receipts ?? [];
      part.receipts = part.offsets.map((offset, place) => {
        const last = earlier.find((receipt) => receipt.offset === offset && receipt.receives > 0);
        const { receives = 0, firstAt = now } = last ?? {};
        // Workers may have had the head too.
        const count = Math.max(receives + 1, place === 0 ? part.attempt : 0);
        return { offset, receives: count, firstAt, token, visibleAt: deadline, deleted: false };
      });
      const others = earlier.filter(({ offset }) => !part.offsets.includes(offset));
      backlog.receipts = [...part.receipts, ...others].sort((a, b) => a.offset - b.offset);
      if (part.takenOverTo !== undefined) fitLease(change, backlog, part.takenOverTo);
    }
  }
}

/** The receipt of a message that is not finished. */
export function receiptOf(backlog: GroupBacklog, offset: number): Receipt | undefined {
  return holds(backlog, offset) ? backlog.receipts?.find((receipt) => receipt.offset === offset) : undefined;
}

/** The receipts that a backlog's lease covers. It has none if a worker holds it. */
export function heldReceipts(backlog: GroupBacklog): Receipt[] {
  const { lease, receipts = [] } = backlog;
  return lease && isReceived(backlog) ? receipts.filter(({ offset, deleted }) => offset <= lease.last && !deleted) : [];
}

/** The offsets of a lease's first messages that are visible again, if one behind them is still hidden. */
export function visibleAgain(backlog: GroupBacklog, now: number): number[] {
  const held = heldReceipts(backlog);
  const firstHidden = held.findIndex(({ visibleAt }) => visibleAt > now);
  return held.slice(0, Math.max(0, firstHidden)).map(({ offset }) => offset);
}

/** Finishes a message. One that is not the head is skipped when its turn comes. `dropFinished` must follow. */
export function deleteReceived(change: Change, backlog: GroupBacklog, { offset }: Receipt, now: number): void {
  const isHead = backlog.receipts?.find(({ deleted }) => !deleted)?.offset === offset;
  amend(backlog, offset, { deleted: true });
  if (isHead) finishFirst(change, backlog, offset + 1, 1, now);
  else {
    noteFinished(change, 1, now);
    backlog.count = Math.max(0, backlog.count - 1);
  }
  fitLease(change, backlog);
  const [head] = heldReceipts(backlog);
  if (isHead && head) [backlog.first, backlog.attempts] = [head.offset, head.receives];
}

export function setVisibleAt(change: Change, backlog: GroupBacklog, { offset }: Receipt, visibleAt: number): void {
  amend(backlog, offset, { visibleAt });
  fitLease(change, backlog);
}

/** Takes back a lease's last receive from an offset on, because those messages never reached the consumer. */
export function unreceive(change: Change, backlog: GroupBacklog, from: number): void {
  const held = heldReceipts(backlog);
  for (const { offset, receives, token } of held) {
    if (offset < from || token !== backlog.lease?.token) continue;
    amend(backlog, offset, { receives: receives - 1, token: 0, visibleAt: 0 });
    if (offset === held[0]?.offset) backlog.attempts = Math.max(0, backlog.attempts - 1);
  }
  fitLease(change, backlog);
}

function amend(backlog: GroupBacklog, offset: number, changes: Partial<Receipt>): void {
  backlog.receipts = backlog.receipts?.map((old) => (old.offset === offset ? { ...old, ...changes } : old));
}

/** Makes the lease cover what is still held up to an offset, for as long as any of that is hidden. */
function fitLease(change: Change, backlog: GroupBacklog, upTo = backlog.lease?.last ?? -1): void {
  const { lease, receipts = [] } = backlog;
  const left = receipts.filter(({ offset, deleted }) => offset <= upTo && !deleted);
  const held = left.slice(0, left.findLastIndex(({ token }) => token > 0) + 1);
  const last = held.at(-1)?.offset;
  const deadline = Math.max(...held.map(({ visibleAt }) => visibleAt));
  // Once nothing is left of the receive that took it over, it goes back to an earlier one, whose owner is forgotten.
  const token = Math.max(...held.map((receipt) => receipt.token));
  const owner = token === lease?.token ? lease.owner : newId();
  backlog.lease =
    lease && last !== undefined ? { ...lease, owner, token, count: held.length, last, deadline } : undefined;
  change.changed = true;
}
