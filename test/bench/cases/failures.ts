import assert from 'node:assert/strict';
import { setTimeout as sleep } from 'node:timers/promises';
import { alternate, quantile } from '../measure.ts';
import { atEachSize, fill, textOf } from '../scale.ts';

export const blockedGroups = atEachSize((trial) => amongFailures(trial, 'blocked', 'permanent'));
export const retryingGroups = atEachSize((trial) => amongFailures(trial, 'retrying', 'always'));

/**
 * The retries keep the default backoff, so they go on failing while the healthy groups are measured. A sample takes about
 * ten seconds, so that it shows a new worker's rate and not its first reading of the tables.
 */
async function amongFailures(trial, state, failure) {
  const count = trial.size(100_000, 50);
  trial.title = `${count.toLocaleString('en')} groups ${state} in one partition`;
  const failing = await trial.line.createQueue('failing', { ordering: 'group' });
  const healthy = await trial.line.createQueue('healthy', { ordering: 'group' });
  await fill(failing, count, (number) => ({ body: textOf(number), group: `bad-${number}` }));
  const workers = [await trial.work(failing, { fail: count, failure, options: { concurrency: 100 } })];
  trial.report("the worker's CPU to fail each", 'µs', (1000 * workers[0].cpuMs) / count);

  for (const [concurrency, finish] of trial.tiny
    ? [[10, 50]]
    : [
        [1, 10_000],
        [100, 250_000],
      ]) {
    const bytes = [];
    const rateOf = async (queue) => {
      await fill(queue, finish, (number) => ({ body: textOf(number), group: `good-${number % 1000}` }));
      const cost = await trial.costOf(() => trial.work(queue, { finish, failure, options: { concurrency } }));
      if (queue === failing) bytes.push(cost.bytes / finish);
      workers.push(cost.result);
      return cost.result.rate;
    };
    const samplers = { bucketline: () => rateOf(failing), 'no failures': () => rateOf(healthy) };
    trial.compare(
      `healthy groups at concurrency ${concurrency}`,
      'a second',
      await alternate(trial.tiny ? 1 : 5, samplers),
      0.8,
    );
    trial.report('sent to ZooKeeper for each of those', 'bytes', quantile(bytes, 0.5), 4000);
  }
  const { waiting, blockedGroups } = await failing.stats();
  assert.equal(waiting, count);
  if (state === 'blocked') assert.equal(blockedGroups, count);
  trial.reportMemory(...workers);
  await trial.reportZnodes();
}

export const deadLetters = atEachSize(async (trial) => {
  const [count, page] = [trial.size(1_000_000, 300), trial.tiny ? 100 : 1000];
  trial.title = `${count.toLocaleString('en')} dead letters`;
  const queue = await trial.line.createQueue('dead', { ordering: 'none', maxAttempts: 1 });
  await fill(queue, count, (number) => ({ body: textOf(number) }));
  const options = { maxMessages: 1000 };
  const { result: failer, ms } = await trial.costOf(() =>
    trial.work(queue, { fail: count, failure: 'always', options }),
  );
  // A worker that stops leaves its last exhausted messages to the next.
  while ((await queue.stats()).dead < count) await queue.drain(assert.fail, { idleMs: 200 });
  trial.report('made', 'a second', (1000 * count) / ms);
  await trial.reportZnodes();

  const lister = await trial.connect();
  let [listed, after] = [0, undefined];
  const listing = await trial.costOf(async () => {
    while (listed < count) {
      const before = listed;
      for await (const letter of lister.line.queue(queue.name).deadLetters({ after })) {
        assert.equal(await letter.text(), textOf(listed++));
        after = letter.cursor;
        if (listed % page === 0) break;
      }
      assert.ok(listed > before, 'A dead letter is missing.');
    }
  });
  trial.report(`a page of ${page.toLocaleString('en')}, in order`, 'ms', (listing.ms * page) / count);
  trial.report('read from S3 for a page', 'KB', (lister.bytesRead * page) / count / 1000);

  const redrive = await trial.costOf(() => queue.redrive());
  assert.equal(redrive.result, count);
  trial.report('redriven in order', 'a second', (1000 * count) / redrive.ms);
  trial.reportMemory(failer, await trial.work(queue, { finish: count, options }));
  assert.equal((await queue.stats()).dead, 0);
});

export const retention = atEachSize(async (trial) => {
  const [count, retainMs] = [trial.size(200_000, 300), trial.tiny ? 1000 : 10_000];
  trial.title = `One of 100 groups blocked, over ${count.toLocaleString('en')} messages`;
  const queue = await trial.line.createQueue('retention', { ordering: 'group', retainMs, bucketEntries: 10 });
  const groupOf = (number) => (number % 100 === 0 ? 'bad' : `good-${number % 100}`);
  await fill(queue, count, (number) => ({ body: textOf(number, 1024), group: groupOf(number) }));
  const settings = { finish: 0.99 * count, fail: 1, failure: 'permanent', options: { concurrency: 100 } };
  const worker = await trial.work(queue, settings);

  const dueAt = performance.now() + retainMs;
  // Copies of finished messages count too, so it looks at all that the queue has in S3.
  const storedPerBlockedByte = async () => {
    let bytes = 0;
    const { prefix } = (await trial.connection.queues.current(queue.name)).queue;
    for await (const { objects } of trial.connection.stores.s3.list(prefix, {})) {
      for (const { size } of objects) bytes += size;
    }
    return bytes / (1024 * (count / 100));
  };
  while ((await storedPerBlockedByte()) > 2) {
    assert.ok(performance.now() < dueAt + 120_000, 'The finished messages were not deleted.');
    await sleep(250);
    await trial.line.sweep();
  }
  trial.report(
    'the others deleted after `retainMs`, with a sweep every 250 ms',
    'ms',
    Math.max(0, performance.now() - dueAt),
    15_000,
  );
  trial.report("left in S3 for each of the blocked group's bytes", 'bytes', await storedPerBlockedByte());
  await queue.retry();
  trial.reportMemory(worker, await trial.work(queue, { finish: count / 100 }));
});
