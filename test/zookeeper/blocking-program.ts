import { once } from 'node:events';
import { writeSync } from 'node:fs';
import { connect } from '../../lib/index.ts';

// The program that keepalive.test.ts bundles and runs. It reports what happens to it as lines of JSON.

const { role, blockMs, queues = ['q'], concurrency, ownIdentityCheck, ...options } = JSON.parse(process.argv[2]);
const tell = (type: string, more = {}) => writeSync(1, `${JSON.stringify({ type, ...more })}\n`);

function compute(ms = blockMs) {
  tell('blocked');
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
}

async function main() {
  if (ownIdentityCheck) options.zookeeperTls.checkServerIdentity = () => undefined;
  const line = await connect(options);

  if (role === 'lock') {
    const held = await line.lock('l').acquire();
    compute();
    tell('done', { aborted: held.signal.aborted });
    await held.release();
  } else if (role === 'barrier') {
    const round = await line.barrier('b', { parties: 2 }).enter();
    compute();
    tell('done', { aborted: round.signal.aborted });
    await round.leave();
  } else {
    const handle = async (message) => {
      const body = await message.text();
      tell('start', { body, attempt: message.attempt });
      if (body === 'once') compute();
      for (let turn = 0; body === 'in pieces' && turn < 8; turn++) {
        compute(blockMs / 5);
        await new Promise(setImmediate);
      }
      if (body === 'with a call in flight') {
        const stats = line.queue(queues[0]).stats();
        compute();
        await stats;
      }
      if (body === 'warm') await line.queue('out').enqueue('x');
      if (body.startsWith('with an enqueue')) {
        const sent = line.queue('out').enqueue('x'.repeat(50_000));
        for (let turn = Number(body.at(-1)); turn > 0; turn--) await new Promise(setImmediate);
        compute();
        await sent;
      }
      tell('done', { aborted: message.signal.aborted });
    };
    for (const queue of queues) {
      const worker = line.queue(queue).consume(handle, { concurrency });
      for (const type of ['completed', 'lost', 'failed'] as const) worker.on(type, () => tell(type));
      worker.on('error', (error) => tell('error', { message: error.message }));
    }
    await once(process.stdin.resume(), 'end');
  }
  await line.close();
}

void main();
