import { BlockList } from 'node:net';
import { expect, onTestFinished, test, vi } from 'vitest';
import { Sender } from '../../lib/push/sender.ts';
import { testMessage } from '../../lib/testing.ts';
import { testTarget } from './target.ts';

// Loopback stands in for the refused addresses, so that even a broken check would reach only this test's own server.
function refuseLoopback() {
  const check = vi.spyOn(BlockList.prototype, 'check').mockImplementation((address) => address === '127.0.0.1');
  onTestFinished(() => check.mockRestore());
}

test.each(['127.0.0.1', 'localhost'])('no connection is made to %s when its address is refused', async (host) => {
  refuseLoopback();
  const target = await testTarget();
  const connected = vi.fn();
  target.server.on('connection', connected);
  const sender = new Sender([Buffer.alloc(32)]);
  onTestFinished(() => sender.close());
  const settings = { url: `http://${host}:${target.port}/`, timeoutMs: 10_000, concurrency: 1, headers: {} };
  await expect(sender.send('orders', settings, testMessage('a'))).rejects.toThrow('link-local address 127.0.0.1');
  expect(connected).not.toHaveBeenCalled();
});
