import { expect, test } from 'vitest';
import { parseConfig } from '../../lib/zookeeper/config.ts';
import { ZooKeeper } from '../../lib/zookeeper/index.ts';
import { sharedServer } from '../harness/zookeeper-proxy.ts';
import { client } from './fixtures.ts';

test('addresses may have spaces, IPv6 literals and no port, and a root a trailing slash', () => {
  const config = parseConfig({ servers: '\ufeff zk-1.internal:2281, [::1]:2182 ,zk_3,\r\n', root: ' /a/b/\n' });
  expect(config).toMatchObject({
    root: '/a/b',
    servers: [
      { host: 'zk-1.internal', port: 2281 },
      { host: '::1', port: 2182 },
      { host: 'zk_3', port: 2181 },
    ],
  });
});

test('a list with spaces in it connects', async () => {
  expect((await client({ servers: ` ${sharedServer()}, ${sharedServer()} ` }).session()).alive()).toBe(true);
});

test.each([
  ...['', ' , ', 'zk:0', 'zk:70000', 'zk:port', '::1', '[zk]:2181', 'zk:2181/chroot', 'zk://zk', 'me:hunter2@zk'].map(
    (servers) => ({ servers }),
  ),
  ...['', '/', 'relative', '/a//b', '/a/../b', '/a\0', '/😀', '/zookeeper/x'].map((root) => ({ root })),
  ...['', 'hunter2', ':hunter2', 'hunter2:'].map((auth) => ({ auth })),
  ...[0, 1.5, Number.NaN, 2 ** 31].map((sessionTimeoutMs) => ({ sessionTimeoutMs })),
])('%j is invalid input, and no password is shown', (bad) => {
  expect(() => new ZooKeeper({ servers: '127.0.0.1', root: '/a', ...bad })).toThrow(
    expect.objectContaining({ code: 'INVALID_INPUT', message: expect.not.stringContaining('hunter2') }),
  );
});
