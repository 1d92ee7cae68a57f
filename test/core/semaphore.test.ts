import { setImmediate as turn } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { Semaphore } from '../../lib/core/semaphore.ts';

/** Callers that hold their weights until they are ended. Those with a capital letter have another owner. */
function callers(capacity, reserve = 0) {
  const semaphore = new Semaphore(capacity, { first: reserve });
  const ends = new Map();
  const call = (name, weight, patience = undefined) =>
    semaphore
      .run(name < 'a' ? 'other' : 'one', () => new Promise((resolve, reject) => ends.set(name, { resolve, reject })), {
        weight,
        patience,
      })
      .catch((error) => error);
  const started = () => turn().then(() => [...ends.keys()].join(''));
  return { call, ends, started };
}

test('callers start in order as their weights fit, and one that is too heavy starts alone', async () => {
  const { call, ends, started } = callers(10);
  for (const [name, weight] of Object.entries({ a: 6, b: 4, c: 99, d: 1 })) call(name, weight);
  expect(await started()).toBe('ab');
  ends.get('a').resolve();
  expect(await started()).toBe('ab');
  ends.get('b').reject(new Error('It failed.'));
  expect(await started()).toBe('abc');
  ends.get('c').resolve();
  expect(await started()).toBe('abcd');
});

test('a caller that gives up makes way for those behind it, and frees nothing that it did not hold', async () => {
  const { call, started } = callers(10);
  const controller = new AbortController();
  const [, gaveUp] = [call('a', 6), call('b', 6, controller.signal), call('c', 4), call('d', 1)];
  expect(await started()).toBe('a');
  controller.abort('no longer wanted');
  expect(await gaveUp).toBe('no longer wanted');
  expect(await started()).toBe('ac');
});

test('owners take turns, however many callers one has waiting', async () => {
  const { call, ends, started } = callers(1);
  for (const name of 'abcdAB') call(name, 1);
  for (const name of 'abAcB') {
    await turn();
    ends.get(name).resolve();
  }
  expect(await started()).toBe('abAcBd');
});

test('an owner whose work is stuck leaves the reserve to another, for one caller at a time', async () => {
  const { call, ends, started } = callers(8, 4);
  for (const [name, weight] of Object.entries({ a: 4, b: 4, c: 1, A: 3, B: 1 })) call(name, weight);
  expect(await started()).toBe('abA');
  ends.get('A').resolve();
  expect(await started()).toBe('abAB');
});

test('light callers do not keep the heavy one of another owner out', async () => {
  const { call, ends, started } = callers(4);
  for (const [name, weight] of Object.entries({ a: 2, b: 2, c: 1, A: 4 })) call(name, weight);
  ends.get('a').resolve();
  expect(await started()).toBe('ab');
  ends.get('b').resolve();
  expect(await started()).toBe('abc');
  call('d', 1);
  expect(await started()).toBe('abc');
  ends.get('c').resolve();
  expect(await started()).toBe('abcA');
});

test('a caller with no patience left goes ahead if there is room at once, and otherwise gives up', async () => {
  const { call, started } = callers(1);
  call('a', 1, AbortSignal.abort('stopped'));
  expect(await call('b', 1, AbortSignal.abort('stopped'))).toBe('stopped');
  expect(await started()).toBe('a');
});
