import { expect, test } from 'vitest';
import type { Line } from '../../lib/index.ts';
import { proxied, testLine } from '../harness/line.ts';
import { eventually, range, sweepAhead, unreliable, YEAR_MS } from './fixture.ts';

const SEEDS = [1, 2, 3];
const LONG = { timeout: 300_000 };

/**
 * Runs `step` over and over on four connections that lose writes and sessions, beside a sweeper, until it has had
 * enough.
 */
async function underFaults(
  seed: number,
  enough: () => boolean,
  step: (line: Line, caller: number, signal: AbortSignal) => Promise<void>,
) {
  const line = await testLine();
  const others = await Promise.all(range(4).map(() => proxied(line.root)));
  const stop = new AbortController();
  let [requests, expiries] = [0, 0];
  for (const [index, { zk: proxy }] of others.entries()) {
    unreliable(proxy, seed * 10 + index, 15);
    proxy.onRequest(() => {
      if (++requests % (293 + seed) === 0 && !stop.signal.aborted) void proxy.expireSessions().then(() => expiries++);
    });
  }
  const repeat = async (work: () => Promise<unknown>) => {
    while (!enough()) await work();
    stop.abort('enough');
  };
  const callers = [...others, ...others].map(({ line: faulty }, caller) =>
    repeat(() =>
      step(faulty, caller, stop.signal).catch((error) => {
        if (error !== 'enough' && error.code !== 'TIMEOUT' && error.code !== 'BARRIER_BROKEN') throw error;
      }),
    ),
  );
  await Promise.all([...callers, repeat(() => sweepAhead(line, seed === 1 ? YEAR_MS : 0))]);
  expect(expiries).toBeGreaterThan(10);
  return line;
}

test.each(SEEDS)(
  'expiries and withdrawals never let a round finish short or leave a member stranded (seed %i)',
  LONG,
  async (seed) => {
    const rounds = new Map<number, { entered: number; done: number; last: number }>();
    const finished = () => [...rounds.values()].filter(({ last }) => last > 0).length;
    const line = await underFaults(
      seed,
      () => finished() >= 150,
      async (faulty, caller, signal) => {
        const timeoutMs = caller < 2 ? 5 : undefined;
        const round = await faulty.barrier('b', { parties: 3 }).enter({ member: `m${caller % 7}`, timeoutMs, signal });
        const tally = rounds.get(round.number) ?? { entered: 0, done: 0, last: 0 };
        rounds.set(round.number, tally);
        expect(++tally.entered).toBeLessThanOrEqual(3);
        await faulty.sequence('work').next();
        tally.done++;
        const { last } = await round.leave();
        expect(tally.done).toBe(3);
        if (last) expect(++tally.last).toBe(1);
      },
    );
    await eventually(async () => expect(await line.barrier('b').status()).toMatchObject({ waiting: 0, inside: 0 }));
  },
);

test.each(SEEDS)(
  'expiries and withdrawals never repeat a token or leave the lock held (seed %i)',
  LONG,
  async (seed) => {
    const tokens = new Set<number>();
    const line = await underFaults(
      seed,
      () => tokens.size >= 400,
      async (faulty, caller, signal) => {
        const highest = Math.max(0, ...tokens);
        const held = await faulty.lock('l').acquire({ timeoutMs: caller < 2 ? 5 : undefined, signal });
        expect(held.fencingToken).toBeGreaterThan(highest);
        expect(tokens).not.toContain(held.fencingToken);
        tokens.add(held.fencingToken);
        await held.release();
      },
    );
    await eventually(async () =>
      expect(await line.lock('l').status()).toMatchObject({ holder: undefined, waiters: [] }),
    );
  },
);
