import fc from 'fast-check';
import { expect, test, vi } from 'vitest';
import { proveAbsent } from '../../lib/consumer/presence.ts';
import { LIMITS } from '../../lib/core/limits.ts';
import { decodeLedger, encodeLedger } from '../../lib/ledger/codec.ts';
import { beginChange, emptyLedger, type GroupBacklog, type Ledger, newBacklog } from '../../lib/ledger/ledger.ts';
import { PARKING, park } from '../../lib/ledger/parking.ts';
import { FAILURE_CHARS_PER_CHANGE, FAILURES_PER_CHANGE, recordFailure } from '../../lib/ledger/settle.ts';
import { groupKey, newId } from '../../lib/storage/layout.ts';
import { MAX_TRANSACTION_BYTES, type Op } from '../../lib/zookeeper/index.ts';
import { testQueue } from '../consumer/fixture.ts';

const MAX = Number.MAX_SAFE_INTEGER;
const LONGEST_ROOT = 200;

/** A backlog with every field in use, `backlog` messages behind a frontier at `MAX`. */
function busyBacklog(index: number, backlog: number): GroupBacklog {
  const [first, last, time] = [MAX - backlog, MAX - 1, Date.UTC(2100)];
  return {
    ...newBacklog(groupKey(String(index)), index % 10, first),
    last,
    count: Math.ceil(backlog / 2000),
    attempts: 1_000_000,
    excused: 1_000_000,
    suspects: LIMITS.batchMessages,
    diedAmong: LIMITS.batchMessages * LIMITS.concurrency,
    retryAt: time,
    failed: { since: time, tag: 2 ** 32 - 1 },
    gap: { from: first + Math.floor(backlog / 2), to: last },
    lease: { owner: newId(), token: MAX - backlog, count: 1000, last, since: time, deadline: time, pulled: true },
  };
}

function ledgerOf(backlogs: GroupBacklog[]): Ledger {
  const progress = { failedAttempts: MAX, finishedAt: MAX, setbacks: MAX, firstSetbackAt: MAX, lastSetbackAt: MAX };
  const logs = new Array(10).fill({ messages: MAX, first: MAX, last: MAX });
  const parked = {
    version: MAX,
    groups: MAX,
    blocked: MAX,
    retrying: MAX,
    nextRetryAt: MAX,
    creditAt: MAX,
    held: MAX,
    empty: MAX,
    logs,
  };
  const offsets = new Array(10).fill(MAX);
  return {
    token: MAX,
    finished: MAX,
    progress,
    frontiers: offsets,
    copiedTo: offsets,
    staleCopies: MAX,
    cancelled: { count: MAX, ahead: new Array(10).fill(MAX) },
    parked,
    throttles: [
      {
        group: groupKey('g'),
        starts: [
          [1, MAX],
          [MAX, 1],
        ],
        heldUntil: MAX,
        expiresAt: MAX,
      },
    ],
    throttledUntil: MAX,
    backlogs,
  };
}

test('a ledger comes back as it was, up to the largest safe numbers', () => {
  const backlog = fc
    .tuple(fc.nat(), fc.integer({ min: 3, max: MAX }), fc.constantFrom('ready', 'exhausted', 'blocked'))
    .map(([index, backlog, state]) => ({
      ...busyBacklog(index, backlog),
      state,
      heldUntil: backlog,
      of: groupKey(state),
    }));
  const property = fc.property(fc.array(backlog), (backlogs) => {
    expect(decodeLedger(encodeLedger(ledgerOf(backlogs)), 'It')).toEqual(ledgerOf(backlogs));
  });
  fc.assert(property, { seed: 3 });
});

test('a ledger that is cut short or has any byte altered is refused, never misread', () => {
  const bytes = encodeLedger(ledgerOf([busyBacklog(1, 1000), newBacklog('', 0, MAX - 1)]));
  for (let at = 0; at < bytes.length; at++) {
    const altered = Buffer.from(bytes);
    altered.writeUInt8(bytes.readUInt8(at) ^ 0x10, at);
    expect(() => decodeLedger(bytes.subarray(0, at), 'It')).toThrow('It is damaged');
    expect(() => decodeLedger(altered, 'It')).toThrow(at === 0 ? 'Upgrade bucketline' : 'It is damaged');
  }
});

test('the largest ledger fits one transaction with its failures, takeovers and parkings, and so does its purge', async () => {
  const { stored, zookeeper } = await testQueue({ ordering: 'group', partitions: 11 });
  const store = stored.partitions[10]?.ledger;
  const bytesOf = (ops: Op[] = []) => {
    return ops.reduce((sum, op) => sum + zookeeper.bytesOf(op) + LONGEST_ROOT - zookeeper.root.length, 0);
  };
  // Thirty-four billion unfinished messages in each of the ten logs.
  const backlogs = Array.from({ length: LIMITS.backlogs }, (_, index) => {
    const backlog = busyBacklog(index, 2 ** 35 - 1);
    const { group, priority, first, last, count } = backlog;
    return index < LIMITS.activeGroups ? backlog : { ...newBacklog(group, priority, first), last, count };
  });
  const before = { ledger: ledgerOf(backlogs), version: 2 ** 30 };
  const bytesFor = async (change) => {
    const commit = vi.spyOn(stored.queue, 'commit').mockResolvedValue({ outcome: 'refused' });
    await store.write(before, change, [], {});
    return bytesOf(commit.mock.lastCall[0]);
  };
  const change = beginChange(before.ledger);
  const takeovers = change.ledger.backlogs.slice(0, FAILURES_PER_CHANGE).flatMap((backlog) => {
    backlog.first++;
    // Only the failure that fills the change's room may go past it.
    const chars = backlog === change.ledger.backlogs[0] ? 10_000 : FAILURE_CHARS_PER_CHANGE / FAILURES_PER_CHANGE / 3;
    recordFailure(
      change,
      backlog,
      { error: '語'.repeat(chars), stack: '語'.repeat(chars), id: `${newId()}-999` },
      Date.UTC(2100),
    );
    return proveAbsent(stored, newId());
  });

  for (const backlog of change.ledger.backlogs.slice(0, LIMITS.activeGroups))
    Object.assign(backlog, {
      lease: backlog.priority < 4 ? undefined : backlog.lease,
      suspects: backlog.priority < 4 ? 0 : 1,
    });
  park(change, { ordering: 'group' }, 0);
  expect(change.moved.size).toBe(2 * PARKING.backlogsPerChange);
  const largest = (await bytesFor(change)) + bytesOf(takeovers);
  expect(largest).toBeGreaterThan(MAX_TRANSACTION_BYTES / 2);
  expect(largest).toBeLessThan(MAX_TRANSACTION_BYTES - 10_000);
  expect(await bytesFor(beginChange(emptyLedger()))).toBeLessThan(MAX_TRANSACTION_BYTES - 10_000);
});
