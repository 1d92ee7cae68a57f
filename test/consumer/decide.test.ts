import { describe, expect, test } from 'vitest';
import {
  decide,
  INITIAL_STATE,
  lowestStartable,
  mayClaim,
  type Stored,
  sliceMs,
  type Woke,
} from '../../lib/consumer/decide.ts';
import { TIMING } from '../../lib/consumer/timing.ts';

const NOW = 10_000;

function woke(changes: Partial<Woke> = {}, state = INITIAL_STATE, now = NOW) {
  return decide(
    state,
    { type: 'woke', accepting: true, listed: false, hasWork: true, reviewDue: false, ...changes },
    now,
  );
}

/** By default: a worker with two free slots that found nothing. */
function stored(changes: Partial<Stored> = {}, state = INITIAL_STATE) {
  const search = { room: 2, claims: 0, claimedIsolated: false, more: false, loading: false, suspendedMs: 0 };
  const write = { wrote: false, outcomesLeft: false, dueInMs: Infinity };
  const standing = { accepting: true, listed: false, watching: 'logs', waits: true } as const;
  return decide(state, { type: 'stored', ...search, ...write, ...standing, ...changes }, NOW);
}

describe('looking', () => {
  test('it looks when it has a slot to fill or an outcome to store', () => {
    expect(woke().look).toBe(true);
  });

  test('with every slot busy it reads nothing, unless one of its leases may have been ended', () => {
    expect([woke({ hasWork: false }).look, woke({ hasWork: false, reviewDue: true }).look]).toEqual([false, true]);
  });

  test('it looks again at once while outcomes are left, or a search that got somewhere has more to see', () => {
    expect(stored({ outcomesLeft: true }).wakeInMs).toBe(0);
    expect(stored({ more: true, wrote: true })).toMatchObject({ wakeInMs: 0, state: { idle: false } });
    expect(stored({ more: true, wrote: false }).wakeInMs).toBe(Infinity);
  });
});

describe('waiting', () => {
  test('a worker that finds nothing joins the idle list once, and a drain that does not wait never does', () => {
    expect(stored()).toMatchObject({ idleList: 'join', state: { idle: true }, wakeInMs: Infinity });
    expect([stored({ listed: true }).idleList, stored({ waits: false }).idleList]).toEqual([undefined, undefined]);
  });

  test('it is not idle while groups are being fetched', () => {
    expect(stored({ loading: true })).toMatchObject({ idleList: undefined, state: { idle: false } });
  });

  test('only a watcher wakes for what is due', () => {
    expect(stored({ dueInMs: 500, watching: 'all' }).wakeInMs).toBe(501);
    expect(stored({ dueInMs: 500, watching: 'none' }).wakeInMs).toBe(Infinity);
  });

  test('a busy worker keeps its place in the list for a moment, and then leaves it', () => {
    const busy = { hasWork: false, listed: true };
    const first = woke(busy);
    expect(first).toMatchObject({ idleList: undefined, wakeInMs: TIMING.busyMs });
    expect(woke(busy, first.state, NOW + TIMING.busyMs).idleList).toBe('leave');
    expect(woke({ ...busy, accepting: false }).idleList).toBe('leave');
  });
});

describe('giving way', () => {
  test('it leaves the list when there is work that it cannot take', () => {
    expect(stored({ listed: true, claims: 2, more: true, wrote: true }).idleList).toBe('leave');
  });

  test('after taking an isolated suspect it goes to the end of the list', () => {
    expect(stored({ listed: true, claims: 1, claimedIsolated: true, wrote: true }).idleList).toBe('join');
  });

  test('a suspended queue is not an empty one, and is looked at again when the suspension runs out', () => {
    expect(stored({ suspendedMs: 900 })).toMatchObject({ wakeInMs: 901, state: { idle: false } });
  });

  test('a lower priority waits for the due messages of a higher one, but not for those due since it began to', () => {
    const timers = [3, 7].map((priority) => ({ log: { priority }, nextDue: priority * 100 }));
    expect([200, 300, 700].map((since) => lowestStartable(timers, since))).toEqual([0, 3, 7]);
  });
});

describe('backing off', () => {
  test('after a store has failed it claims nothing for a while, and wakes when that is over', () => {
    const { state, wakeInMs } = decide(INITIAL_STATE, { type: 'failed' }, NOW);
    expect(wakeInMs).toBe(TIMING.backOffMs);
    const wakings = [400, TIMING.backOffMs].map((ms) => woke({ hasWork: false }, state, NOW + ms));
    expect(wakings.map((decision) => mayClaim(decision.state, true))).toEqual([false, true]);
    expect(wakings[0].wakeInMs).toBe(TIMING.backOffMs - 400);
  });

  test('a turn that offered no slot is followed by another at once, if the back-off ran out meanwhile', () => {
    const { state } = decide(INITIAL_STATE, { type: 'failed' }, NOW - TIMING.backOffMs);
    expect([woke({ hasWork: false }, state).wakeInMs, stored({ room: 0 }, state).wakeInMs]).toEqual([0, 0]);
  });

  test('the pause after a lost race doubles up to a bound, and a write that wins ends it', () => {
    let state = INITIAL_STATE;
    const lose = (tookMs: number) => {
      const decision = decide(state, { type: 'conflict', tookMs, random: 1 }, NOW);
      state = decision.state;
      return decision.pauseMs;
    };
    expect([2, 2, 2, 2, 2, 100].map(lose)).toEqual([0, 8, 16, 32, 32, TIMING.maxConflictPauseMs]);
    expect(stored({ wrote: true }, state).state.conflicts).toBe(0);
  });
});

describe('the time that a worker keeps to one partition', () => {
  test('is short where it works alone, whatever it found before', () => {
    expect(sliceMs(0, [20, 0], 1)).toBe(TIMING.sliceMs);
  });

  test('does not grow with the crowd unless every partition had one, and it has been in several', () => {
    for (const everywhere of [[20], [20, 20, 0], [1, 20]])
      expect(sliceMs(20, everywhere, 1)).toBe(TIMING.sharedSliceMs);
  });

  test('is spread out in a crowd, within bounds', () => {
    const times = [0, 0.25, 0.5, 1].map((random) => sliceMs(100, [16, 100], random));
    expect(times).toEqual([TIMING.sharedSliceMs, 20_000, 40_000, TIMING.crowdedSliceMs]);
  });
});
