import { setTimeout as sleep } from 'node:timers/promises';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import type { Message } from '../../lib/index.ts';
import { fill, numbered, settled, testQueue } from './fixture.ts';

const GROUPS = [...'abcdefgh'];
const ROUNDS = 40;

test.each([
  ['strict', 1],
  ['group', 3],
] as const)(
  'a %s queue keeps its order through cuts, expiries, failures, restarts, pauses and sweeps',
  { timeout: 600_000 },
  async (ordering, partitions) => {
    const settings = { ordering, partitions, retryDelayMs: 0, maxAttempts: 1000, bucketEntries: 10, retainMs: 0 };
    const { line, queue, distant, ephemerals } = await testQueue(settings);
    const dice = fc.sample(fc.noBias(fc.nat(59)), { seed: 4, numRuns: 20_000 });
    const roll = (sides: number) => (dice.pop() as number) % sides;
    const starts: { body: string; token: number }[] = [];
    const completed: string[] = [];
    const handler = async (messages: Message[]) => {
      for (const { id, text, fencingToken } of messages) {
        starts.push({ body: await text(), token: fencingToken });
        if (roll(10) === 0)
          return { failed: messages.slice(messages.findIndex((one) => one.id === id)).map(({ id }) => id) };
      }
      await sleep(roll(20));
    };
    const sites = await Promise.all(numbered(3).map(() => distant()));
    const hire = (site: (typeof sites)[number]) => {
      const worker = site.queue.consumeBatch(handler, { concurrency: 2, maxMessages: 1 + roll(4) });
      return worker.on('completed', ({ id }) => completed.push(id));
    };
    const workers = sites.map(hire);

    for (const round of numbered(ROUNDS)) {
      await fill(
        queue,
        GROUPS.map((group) => group + round),
      );
      const index = roll(3);
      const site = sites[index] as (typeof sites)[number];
      const faults = [
        () => site.zk.cut(),
        () => site.zk.expireSessions(),
        () => void site.zk.loseReply(),
        () => workers.splice(index, 1, hire(site))[0]?.stop({ timeoutMs: 0 }),
        () => queue.pause().then(() => queue.resume()),
        () => line.sweep(),
      ];
      await faults[roll(faults.length)]?.();
    }
    await settled(queue);
    await Promise.all(workers.map((worker) => worker.stop()));

    expect(new Set(completed).size).toBe(completed.length);
    for (const group of GROUPS) {
      // A worker that is about to learn of its loss may still start a message, but under a token that is outdated.
      const own = starts.filter(({ body }) => body[0] === group).sort((a, b) => a.token - b.token);
      expect([...new Set(own.map(({ body }) => body))]).toEqual(numbered(ROUNDS, group));
    }
    expect(await queue.stats()).toMatchObject({ dead: 0, blockedGroups: 0 });
    expect(await ephemerals()).toEqual([]);
  },
);
