import { afterEach, expect, onTestFinished, test, vi } from 'vitest';
import { testQueue } from '../http/fixture.ts';
import { consuming, emptied, refusal, remoteOf, scripted } from './fixture.ts';

afterEach(() => vi.restoreAllMocks());

test('handlers may await stop(), and their messages are finished', async () => {
  const { url, queue } = await testQueue({ ordering: 'none' });
  await queue.enqueueBatch([{ body: 'a' }, { body: 'b' }]);
  let started = 0;
  const handler = async () => {
    started++;
    await consumer.stop();
  };
  const consumer = remoteOf(url).consume(handler, { concurrency: 2, leaseMs: 600_000 });
  await consumer.done;
  expect(started).toBeGreaterThan(0);
  expect(await queue.stats()).toMatchObject({ waiting: 2 - started, inFlight: 0 });
}, 20_000);

test('a handler may await stop() in a runtime that cannot tell who calls it', async () => {
  vi.spyOn(process, 'getBuiltinModule').mockReturnValue(undefined);
  const leased = () => Response.json({ messages: [{ id: 'a', lease: 'l', bodyBase64: '' }] });
  const { remote, sent, settled } = scripted(leased, () => new Response(null, { status: 204 }));
  const consumer = remote.consume(() => consumer.stop());
  await settled(consumer.done);
  expect(sent.at(-1).verb).toBe('ack');
});

test('a message whose outcome the API cannot store is released', async () => {
  const leased = () => Response.json({ messages: [{ id: 'a', lease: 'l', bodyBase64: '' }] });
  const { remote, sent, settled } = scripted(leased, refusal(503, 'UNAVAILABLE', '1'));
  const consumer = remote.consume(() => consumer.stop(), { leaseMs: 600_000, onError() {} });
  await settled(consumer.done);
  expect([...new Set(sent.map(({ verb }) => verb))]).toEqual(['leases', 'ack', 'release']);
});

test('any number of calls and consumers share a signal without a warning', async () => {
  const { url } = await testQueue();
  const warnings = [];
  const note = ({ name }) => warnings.push(name);
  process.on('warning', note);
  onTestFinished(() => void process.off('warning', note));
  const caller = new AbortController();
  const { signal } = caller;
  const remotes = Array.from({ length: 12 }, () => remoteOf(url));
  const consumers = remotes.map((remote) => consuming(remote, () => {}, { signal }));
  await Promise.all(remotes.map((remote) => remote.enqueue('', { signal })));
  caller.abort();
  await Promise.all(consumers.map(({ done }) => done));
  expect(warnings).not.toContain('MaxListenersExceededWarning');
});

test('a failure is stored with its cause and stack, and is printed if nobody listens', async () => {
  const printed = vi.spyOn(console, 'error').mockImplementation(() => {});
  const { url, queue } = await testQueue({ maxAttempts: 1, onExhausted: 'dead-letter' });
  const { id } = await queue.enqueue('secret body');
  consuming(remoteOf(url), function ship() {
    throw new Error('fetch failed', { cause: new Error('ECONNREFUSED') });
  });
  await emptied(queue);
  expect(await queue.deadLetters()).toMatchObject([
    { error: 'fetch failed: ECONNREFUSED', stack: expect.stringContaining('ship') },
  ]);
  expect(printed.mock.calls).toEqual([[expect.stringMatching(new RegExp(`${id}.*ECONNREFUSED`))]]);
});
