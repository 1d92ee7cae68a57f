import { expect, test } from 'vitest';
import { withDefaults } from '../../lib/core/settings.ts';
import { claim } from '../../lib/ledger/claim.ts';
import { decodeLedger, encodeLedger } from '../../lib/ledger/codec.ts';
import { beginChange, countUnfinished, emptyLedger } from '../../lib/ledger/ledger.ts';
import { PARKING } from '../../lib/ledger/parking.ts';
import { deleteReceived, receiptOf, setVisibleAt, unreceive } from '../../lib/ledger/receipts.ts';
import { dropFinished, expire, settle } from '../../lib/ledger/settle.ts';
import { groupKey, newId } from '../../lib/storage/layout.ts';
import { MAX_TRANSACTION_BYTES } from '../../lib/zookeeper/index.ts';
import { seeded } from '../faults/random.ts';

const POLICY = withDefaults({ ordering: 'group', maxAttempts: 2 });

/** A ledger over a log of groups, which is stored and read again after each change. */
function ledgerOver(groups: string[]) {
  const state = { ledger: emptyLedger(), now: Date.UTC(2100) };
  const change = (edit) => {
    const changing = beginChange(state.ledger);
    const result = edit(changing);
    dropFinished(changing);
    state.ledger = decodeLedger(encodeLedger(changing.ledger), 'It');
    return result;
  };
  const take = (demand, deadline) =>
    change((changing) => {
      expire(changing, () => false, POLICY, { now: state.now, random: Math.random });
      const view = { ends: [groups.length], groupAt: (_, offset) => groups[offset] };
      const terms = () => ({ owner: newId(), deadline, pulled: true });
      return claim(changing, { batches: 1, ...demand, terms }, view, POLICY, state.now).claims;
    });
  return { state, change, take };
}

test.each([1, 2, 3])('receives and workers agree with a plain model of SQS, with seed %d', (seed) => {
  const random = seeded(seed, 'receipts');
  const [groups, messages] = [[], []];
  const { state, change, take } = ledgerOver(groups);
  const unfinished = (group) =>
    messages.filter((message) => !message.done && message.group === (group ?? message.group));
  const isHidden = ({ visibleAt }) => visibleAt > state.now;

  /** Claims, and checks that it got the first messages of groups that were free, and all that there was room for. */
  function takeChecked(receives, deadline) {
    const size = random.between(1, 6);
    // Only a receive gets the visible messages before a hidden one.
    const free = unfinished().filter(
      ({ group, offset }) =>
        !unfinished(group).some((other) => isHidden(other) && (!receives || other.offset <= offset)),
    );
    const [{ parts = [], ...lease } = {}] = take({ size, receives }, deadline);
    // A worker's batch may end early at a deleted message.
    const taken = parts.flatMap(({ offsets }) => offsets).slice(0, receives ? undefined : 1);
    expect(taken).toHaveLength(Math.min(receives ? size : 1, free.length));
    for (const { group, offsets } of parts) {
      const first = free.filter((message) => message.group === group).slice(0, offsets.length);
      expect(offsets).toEqual(first.map(({ offset }) => offset));
    }
    return { parts, ...lease };
  }
  function onHidden(rule) {
    const message = random.pick(unfinished().filter(isHidden));
    if (!message) return;
    change((changing) => {
      const backlog = changing.ledger.backlogs.find(({ group }) => group === message.group);
      rule(message, changing, backlog, receiptOf(backlog, message.offset));
    });
  }

  const send = () => {
    const group = random.pick([...'abc']);
    messages.push({ group, offset: groups.push(group) - 1, receives: 0, visibleAt: 0 });
  };
  const receive = () => {
    const visibleAt = state.now + random.between(1, 30);
    const { parts, token } = takeChecked(true, visibleAt);
    for (const { offset, receives } of parts.flatMap(({ receipts }) => receipts)) {
      expect(receives).toBe(++messages[offset].receives);
      Object.assign(messages[offset], { visibleAt, token });
    }
  };
  const work = () => {
    const { parts, owner, token } = takeChecked(false, state.now + 1);
    for (const { group, offsets } of parts) {
      const outcome = { group, priority: 0, owner, token, finished: offsets.length, next: offsets.at(-1) + 1 };
      change((changing) => settle(changing, [outcome], POLICY, { now: state.now, random: Math.random }));
      for (const offset of offsets) messages[offset].done = true;
    }
  };
  const remove = () =>
    onHidden((message, ...found) => {
      message.done = true;
      deleteReceived(...found, state.now);
    });
  const hide = () =>
    onHidden((message, ...found) => {
      message.visibleAt = state.now + random.between(0, 20);
      setVisibleAt(...found, message.visibleAt);
    });
  const handBack = () =>
    onHidden(({ group, token, offset }, changing, backlog) => {
      if (token !== backlog.lease.token) return;
      for (const later of unfinished(group).filter((other) => other.token === token && other.offset >= offset))
        Object.assign(later, { visibleAt: 0, token: 0, receives: later.receives - 1 });
      unreceive(changing, backlog, offset);
    });

  for (let step = 0; step < 1500; step++) {
    state.now += random.between(0, 3);
    random.pick([send, send, send, send, receive, receive, receive, remove, remove, remove, hide, handBack, work])();
    const { waiting, inFlight } = countUnfinished(state.ledger, [groups.length]);
    expect([waiting + inFlight, state.ledger.finished]).toEqual([
      unfinished().length,
      messages.length - unfinished().length,
    ]);
  }
});

test('a ledger with all the receives that it can hold leaves room in its transaction', () => {
  const groups = Array.from({ length: 4000 }, (_, index) => Array(10).fill(groupKey(String(index)))).flat();
  const { state, take } = ledgerOver(groups);
  while (take({ batches: 100, size: 10, receives: true }, state.now + 1).length > 0);
  expect(state.ledger.backlogs.filter(({ lease }) => lease)).toHaveLength(3000);
  expect(encodeLedger(state.ledger).length).toBeLessThan(MAX_TRANSACTION_BYTES / 2);
});

test('a failed head that is deleted earns the parked retries a start back, as one that a worker finishes does', () => {
  const { state, change, take } = ledgerOver(['a']);
  take({ size: 1, receives: true }, state.now + 1);
  state.now += 2;
  take({ size: 1, receives: true }, state.now + 1000);
  const creditAt = state.now;
  change((changing) => {
    const [backlog] = changing.ledger.backlogs;
    changing.ledger.parked = { ...changing.ledger.parked, groups: 1, creditAt };
    deleteReceived(changing, backlog, receiptOf(backlog, 0), state.now);
  });
  expect(state.ledger.parked.creditAt).toBe(creditAt - PARKING.retryEveryMs);
});

test('a receive that never reached its consumer is not the first', () => {
  const { state, change, take } = ledgerOver(['a']);
  take({ size: 1, receives: true }, state.now + 1000);
  change((changing) => unreceive(changing, changing.ledger.backlogs[0], 0));
  state.now += 5;
  const [{ parts }] = take({ size: 1, receives: true }, state.now + 1000);
  expect(parts[0].receipts).toMatchObject([{ receives: 1, firstAt: state.now }]);
});
