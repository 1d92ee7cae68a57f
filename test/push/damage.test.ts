import { randomUUID } from 'node:crypto';
import { buffer } from 'node:stream/consumers';
import { expect, onTestFinished, test } from 'vitest';
import { Sender } from '../../lib/push/sender.ts';
import { damageObjects } from '../harness/damage.ts';
import { testLine } from '../harness/line.ts';
import { listen } from './target.ts';

test.each([
  ['small', 100, 'before it is signed', 0],
  ['large', 3_000_000, 'before it is signed', 0],
  ['large', 3_000_000, 'between its signing and its sending', 1],
])('no whole request is sent for a %s body of %i bytes that is damaged %s', async (_, size, _when, goodReads) => {
  const name = `damaged-${randomUUID()}`;
  const line = await testLine();
  await (await line.createQueue(name, { inlineBytes: 0 })).enqueue('body'.padEnd(size, 'a'));
  const whole = [];
  // It accepts at once, so only the sender's own check can keep the message from being finished.
  const { url } = await listen((request, response) => {
    response.end();
    buffer(request).then(
      (body) => whole.push(body.length),
      () => {},
    );
  });
  const sender = new Sender([Buffer.alloc(32)]);
  onTestFinished(() => sender.close());

  if (goodReads === 0) await damageObjects(name, 'bodyaaa');
  const queue = (await testLine({ root: line.root })).queue(name);
  await queue.drain((message) => {
    let reads = 0;
    const stream = async () => {
      if (goodReads > 0 && reads++ === goodReads) await damageObjects(name, 'bodyaaa');
      return message.stream();
    };
    return sender.send(name, { url, timeoutMs: 30_000, concurrency: 1, headers: {} }, { ...message, stream });
  });
  expect(await queue.blocked()).toMatchObject([{ error: expect.stringContaining('CORRUPT_PAYLOAD') }]);
  expect(whole).toEqual([]);
});
