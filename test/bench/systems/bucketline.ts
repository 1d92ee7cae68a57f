import { randomUUID } from 'node:crypto';
import { openConnection } from '../../../dist/lib/library/connect.js';

export async function bucketline(options) {
  const { line, stores } = await openConnection(options);
  const open = (name) => {
    const queue = line.queue(name);
    return {
      name,
      enqueue: (body) => queue.enqueue(body),
      enqueueBatch: (bodies) => queue.enqueueBatch(bodies.map((body) => ({ body }))),
      consume({ concurrency, batch }, onBody) {
        if (!batch) return queue.consume(async (message) => onBody(await message.text()), { concurrency });
        const handler = async (messages) => {
          for (const message of messages) onBody(await message.text());
        };
        return queue.consumeBatch(handler, { concurrency, maxMessages: batch });
      },
      remove: () => line.deleteQueue(name),
    };
  };
  return {
    ...stores,
    line,
    open,
    queue: async (settings) => open((await line.createQueue(randomUUID(), settings)).name),
    close: () => line.close(),
  };
}
