import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import { until } from '../harness/line.ts';
import { fill, gate, settled, testQueue } from './fixture.ts';

setFlagsFromString('--expose-gc');
const collectGarbage = runInNewContext('gc');

/** Has an idle worker read everything again `times` times, and gives how much its watches and the heap grew. */
export async function growthOverRereads(times: number) {
  const { queue, stored, distant, idle } = await testQueue();
  const far = await distant();
  const { counters } = far.line.stores.zookeeper;
  let read = gate();
  far.zk.onRequest(({ type, path }) => void (type === 'get' && path?.endsWith('/ledger') && read.open()));
  far.queue.consume(() => {});
  await fill(queue, ['a']);
  await settled(queue);
  await idle(1);

  const measureAfter = async (count: number) => {
    for (let left = count; left > 0; left--) {
      read = gate();
      await stored.queue.notifyWorkers({});
      await read.opened;
    }
    // The settings, the list of logs, one log's tail and timers, and the ledger.
    await until(() => counters.watches >= 5);
    collectGarbage();
    return { watches: counters.watches, heapBytes: process.memoryUsage().heapUsed };
  };
  const [before, after] = [await measureAfter(Math.ceil(times / 10)), await measureAfter(times)];
  return { watches: after.watches - before.watches, heapBytes: after.heapBytes - before.heapBytes };
}
