import { expect, onTestFinished, test } from 'vitest';
import { fourLetterWord } from '../harness/zookeeper-proxy.ts';
import { temporaryDirectory } from '../zookeeper/fixtures.ts';
import { startEnsemble } from './ensemble.ts';

test('a leader whose links are cut stops serving, the others elect a new one, and it joins them after the repair', {
  timeout: 180_000,
}, async () => {
  const ensemble = await startEnsemble(await temporaryDirectory());
  onTestFinished(() => ensemble.stop());
  const [leader, ...followers] = await ensemble.whole();
  const modeOf = async (id) => /Mode: (\w+)/.exec(await fourLetterWord('srvr', ensemble.addresses[id - 1]))?.[1];
  const modes = async () => [await modeOf(leader), (await Promise.all(followers.map(modeOf))).sort()];

  await ensemble.cutLinks(followers.map((follower) => [leader, follower]));
  await expect.poll(modes, { timeout: 60_000 }).toEqual([undefined, ['follower', 'leader']]);

  expect(await ensemble.cutLinks([])).toBe(true);
  expect(await ensemble.whole()).toHaveLength(3);
});
