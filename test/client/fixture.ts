import { createClient } from 'bucketline/client';
import { onTestFinished, vi } from 'vitest';
import { until } from '../harness/line.ts';
import { ADMIN } from '../http/fixture.ts';

export const remoteOf = (url, options = {}) => createClient({ url, token: ADMIN, ...options }).queue('q');

export function consuming(remote, handler, options) {
  const consumer = remote.consume(handler, options);
  onTestFinished(() => consumer.stop());
  return consumer;
}

export const emptied = (queue) =>
  until(async () => {
    const { waiting, inFlight } = await queue.stats();
    return waiting + inFlight === 0;
  });

/** A client whose requests get canned answers, the last one for ever, on a clock that the test moves. */
export function scripted(...answers) {
  vi.useFakeTimers();
  onTestFinished(() => vi.useRealTimers());
  const sent = [];
  const fetch = async (url, { headers }) => {
    sent.push({ at: Date.now(), verb: url.split('/').at(-1), key: headers['idempotency-key'] });
    return answers[Math.min(sent.length, answers.length) - 1]();
  };
  const settled = async (call) => (await Promise.all([call.catch((error) => error), vi.runAllTimersAsync()]))[0];
  return { sent, settled, remote: remoteOf('https://api.test', { fetch }) };
}

export const refusal = (status, code, seconds) => () =>
  Response.json({ code, detail: code }, { status, headers: { 'retry-after': seconds } });
