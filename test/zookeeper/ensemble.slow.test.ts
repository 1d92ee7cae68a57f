import { once } from 'node:events';
import { type AddressInfo, connect, createServer } from 'node:net';
import { expect, onTestFinished, test } from 'vitest';
import { portFor } from '../../infra/local/server-process.ts';
import { startZooKeeper } from '../../infra/local/zookeeper.ts';
import { within } from '../../lib/core/deadline.ts';
import { fourLetterWord } from '../harness/zookeeper-proxy.ts';
import { block, client, ephemeral, set, temporaryDirectory, until } from './fixtures.ts';

/** Passes bytes on, and holds them while `lagging` says so. */
async function relay(port: number, lagging: () => Promise<void> | undefined) {
  const listener = createServer((near) => {
    const far = connect(port, '127.0.0.1');
    for (const [from, to] of [
      [near, far],
      [far, near],
    ] as const) {
      let last = Promise.resolve();
      from.on('data', (chunk) => {
        last = last.then(lagging).then(() => void to.write(chunk));
      });
    }
    near.on('error', () => {}).on('close', () => far.destroy());
    far.on('error', () => {}).on('close', () => near.destroy());
  }).listen(0, '127.0.0.1');
  await once(listener, 'listening');
  onTestFinished(() => void listener.close());
  return (listener.address() as AddressInfo).port;
}

const peerPort = () => portFor('A peer', undefined);

/** Two voters are started first, so the third member follows. It hears from its leader through a relay. */
async function ensemble(lagging: () => Promise<void> | undefined = () => undefined) {
  const members = [];
  for (const id of [1, 2, 3]) members.push({ id, quorum: await peerPort(), election: await peerPort() });
  const start = async (myid: number, peers: { id: number; quorum: number; election: number }[]) => {
    const lines = peers.map(({ id, quorum, election }) => [`server.${id}`, `127.0.0.1:${quorum}:${election}`]);
    const config = { myid: String(myid), ...Object.fromEntries(lines) };
    const server = await startZooKeeper({ directory: await temporaryDirectory(), tickMs: 1_000, config });
    onTestFinished(() => server.stop());
    return server;
  };
  const voters = await Promise.all([start(1, members), start(2, members)]);
  await client({ servers: voters[0].address }).session(within(40_000));
  const relayed = members.map(async (m) => (m.id === 3 ? m : { ...m, quorum: await relay(m.quorum, lagging) }));
  return [...voters, await start(3, await Promise.all(relayed))] as const;
}

test('a fresh read from a follower that lags sees what a plain read misses', async () => {
  let lag: Promise<void> | undefined;
  const [voter, , follower] = await ensemble(() => lag);
  const writer = client({ servers: voter.address });
  const reader = client({ servers: follower.address, root: writer.root });
  await writer.ensure('/');
  await reader.commit([set('/', 'old')], within(40_000));

  let release = () => {};
  lag = new Promise((resolve) => {
    release = resolve;
  });
  await writer.commit([set('/', 'new')]);
  const [plain, fresh] = [reader.get('/'), reader.get('/', { fresh: true })];
  expect(String((await plain)?.data)).toBe('old');
  release();
  expect(String((await fresh)?.data)).toBe('new');
}, 120_000);

test('on a follower that is cut off from its leader, a session is given up before its nodes go', async () => {
  let lag: Promise<void> | undefined;
  const [voter, , follower] = await ensemble(() => lag);
  const observer = client({ servers: voter.address });
  const zk = client({ servers: follower.address, root: observer.root, sessionTimeoutMs: 4_000 });
  await observer.ensure('/');
  const session = await zk.session(within(40_000));
  await zk.commit([ephemeral('/presence')], { session });
  await until(async () => expect(await observer.stat('/presence')).toBeDefined());

  lag = new Promise(() => {});
  await until(async () => {
    // The follower answers reads by itself, and they must not count as contact.
    await zk.get('/', within(10)).catch(() => {});
    expect(await observer.stat('/presence')).toBeUndefined();
  });
  expect(session.signal.aborted).toBe(true);
}, 120_000);

test('through the loss of the leader a session lives on, and no committed write is lost or read out of order', async () => {
  const servers = await ensemble();
  const zk = client({ servers: servers.map(({ address }) => address).join(), sessionTimeoutMs: 20_000 });
  await zk.ensure('/');
  const session = await zk.session();
  await zk.commit([ephemeral('/presence')]);
  await until(async () => expect(await fourLetterWord('srvr', servers[2].address)).toContain('follower'));
  const modes = await Promise.all(servers.map(({ address }) => fourLetterWord('srvr', address)));
  const leader = servers[modes.findIndex((mode) => mode.includes('Mode: leader'))];

  let stopped = false;
  let floor = 0;
  for (let step = 0, after = 0; after < 50; step++) {
    if (step === 20) void leader?.stop().then(() => (stopped = true));
    if (stopped) after++;
    const { outcome } = await zk.commit([set('/')], within(40_000));
    const version = (await zk.stat('/', within(40_000)))?.version as number;
    expect(version).toBeGreaterThanOrEqual(floor + (outcome === 'committed' ? 1 : 0));
    floor = version;
  }
  expect((await zk.stat('/presence'))?.owner).toBe(session.id);
  expect(session.alive()).toBe(true);
}, 120_000);

test('a session outlives the loss of the leader while the event loop is blocked', async () => {
  const servers = await ensemble();
  const zk = client({ servers: servers.map(({ address }) => address).join(), sessionTimeoutMs: 15_000 });
  await zk.ensure('/');
  const session = await zk.session();
  await zk.commit([ephemeral('/presence')]);
  await until(async () => expect(await fourLetterWord('srvr', servers[2].address)).toContain('follower'));
  const modes = await Promise.all(servers.map(({ address }) => fourLetterWord('srvr', address)));

  const stopped = servers[modes.findIndex((mode) => mode.includes('Mode: leader'))]?.stop();
  await new Promise(setImmediate);
  block(40_000);
  expect(await zk.commit([set('/presence')], { session })).toMatchObject({ outcome: 'committed' });
  await stopped;
}, 180_000);
