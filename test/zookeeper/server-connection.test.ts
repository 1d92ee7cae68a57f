import fc from 'fast-check';
import { expect, test } from 'vitest';
import { parseConfig, type ServerAddress } from '../../lib/zookeeper/config.ts';
import { frameSplitter } from '../../lib/zookeeper/protocol.ts';
import { ServerConnection } from '../../lib/zookeeper/server-connection.ts';
import { create, proxiedClient } from './fixtures.ts';

test('frames come out whole, wherever the stream is cut', () => {
  const sizes = fc.array(fc.integer({ min: 1, max: 40 }), { minLength: 1 });
  const property = fc.property(fc.array(fc.uint8Array()), sizes, (contents, chunkSizes) => {
    const frames = contents.map((content) => Buffer.from([0, 0, 0, content.length, ...content]));
    const stream = Buffer.concat(frames);
    const seen: Buffer[] = [];
    const split = frameSplitter((frame) => seen.push(frame));
    for (let at = 0, turn = 0; at < stream.length; turn++) {
      const size = chunkSizes[turn % chunkSizes.length] as number;
      split(stream.subarray(at, at + size));
      at += size;
    }
    expect(seen).toEqual(frames);
  });
  fc.assert(property, { seed: 1 });
});

test('the answer of a web server is refused, not waited on', () => {
  expect(() => frameSplitter(() => {})(Buffer.from('HTTP/1.1 400 Bad ZooKeeperRequest'))).toThrow(
    'not the ZooKeeper protocol',
  );
});

test('request numbers wrap round at 2^31', async () => {
  const { proxy } = await proxiedClient();
  const config = parseConfig({ servers: proxy.address, root: '/unused' });
  const server = config.servers[0] as ServerAddress;
  const connection = new ServerConnection(config, { server, credentials: undefined, zxid: 0n, timeoutMs: 10_000 });
  const handshake = await connection.handshake;
  if (handshake.outcome === 'accepted') handshake.credentials.nextXid = 2 ** 31 - 1;

  const xids: number[] = [];
  proxy.onRequest(({ xid }) => void xids.push(xid));
  const read = () => connection.request({ type: 'stat', path: '/', watch: false });
  expect(await Promise.all([read(), read(), connection.request({ type: 'close' })])).toMatchObject(
    Array(3).fill({ code: 0 }),
  );
  expect(xids).toEqual([2 ** 31 - 1, 1, 2]);
  connection.destroy('the test is over');
});

test('a session never uses a request number again on its next connection', async () => {
  const { zk, proxy } = await proxiedClient();
  const xids: number[] = [];
  proxy.onRequest(({ xid }) => void xids.push(xid));
  void proxy.loseReply();
  await zk.commit([create('/a')]);
  await Promise.all(Array.from({ length: 10 }, () => zk.get('/a')));
  expect(proxy.counts.connections).toBe(2);
  expect(new Set(xids).size).toBe(xids.length);
});
