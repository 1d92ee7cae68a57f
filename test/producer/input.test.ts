import { Readable } from 'node:stream';
import { expect, test } from 'vitest';
import { connect } from '../../lib/index.ts';
import { draftOf } from '../../lib/producer/draft.ts';
import { testLine, testRoot } from '../harness/line.ts';
import { DAY, drained, numbers, plain, proxiedQueue, znodes } from '../harness/queue.ts';

const ODD = ['/', '..', 'a/../b', ' ', '\0', '\r\n', '\ufeff', '\uffff', '😀', 'constructor', 'toJSON', '%2F', '"\\'];

test('a group, key or attribute may be any text', async () => {
  const { queue } = await plain({ ordering: 'group', partitions: 2 });
  const batch = ODD.map((text) => ({
    body: text,
    group: text,
    idempotencyKey: text,
    attributes: { [text]: text, none: '' },
  }));
  await queue.enqueueBatch(batch);
  expect((await queue.enqueueBatch(batch)).map(({ duplicate }) => duplicate)).toEqual(ODD.map(() => true));
  const seen = await drained(queue, async ({ group, attributes, text }) =>
    JSON.stringify([await text(), group, attributes]),
  );
  expect(seen.sort()).toEqual(
    batch.map(({ body, group, attributes }) => JSON.stringify([body, group, attributes])).sort(),
  );
});

test('queues with odd names keep to themselves, and one can be deleted without the others', async () => {
  const line = await testLine();
  const names = ['0', 'A', 'a', 'a.', 'a..b', 'constructor', 'wake', 'x'.repeat(80), 'zookeeper'];
  await Promise.all(names.map(async (name) => (await line.createQueue(name)).enqueue(name)));
  await line.deleteQueue('a');
  const left = names.filter((name) => name !== 'a');
  expect((await Promise.all(left.map((name) => drained(line.queue(name))))).flat()).toEqual(left);
});

test('what the rules refuse gets INVALID_INPUT and the rule, and stores nothing', async () => {
  const { line, queue } = await plain();
  const refusal = (rule) => ({ code: 'INVALID_INPUT', message: expect.stringMatching(rule) });
  for (const name of ['', '.', '../q', 'a/b', 'é', 'q\n', 'x'.repeat(81)]) {
    await expect(line.createQueue(name)).rejects.toMatchObject(refusal(/1 to 80 ASCII/));
  }
  for (const [options, rule] of [
    [{ group: '' }, /1 to 256 bytes/],
    [{ group: 'é'.repeat(129) }, /1 to 256 bytes/],
    [{ idempotencyKey: 'k'.repeat(513) }, /1 to 512 bytes/],
    [{ idempotencyKey: '\ud800' }, /Unicode/],
    [{ attributes: { '': 'a' } }, /1 to 128 bytes/],
    [{ attributes: { a: 1 } }, /string/],
    [{ attributes: { a: 'v'.repeat(4096) } }, /at most 4096 bytes/],
    [{ attributes: Object.fromEntries(numbers(33).map((name) => [name, ''])) }, /at most 32/],
    [{ attributes: JSON.parse('{"__proto__":"a"}') }, /__proto__/],
    [{ contentType: 'a\r\nb' }, /printable ASCII/],
    [{ priority: 10 }, /9/],
    [{ delayMs: -1 }, /delayMs/],
    [{ deliverAt: new Date(Number.NaN) }, /deliverAt/],
    [{ deliverAt: new Date(Date.now() + 367 * DAY) }, /366 days/],
    [{ delayMs: 1, deliverAt: new Date() }, /not both/],
    [{ delay: 1 }, /delay/],
  ]) {
    await expect(queue.enqueue('a', options)).rejects.toMatchObject(refusal(rule));
    await expect(queue.enqueueBatch([{ body: 'a' }, { body: 'b', ...options }])).rejects.toMatchObject(
      refusal(/index 1/),
    );
  }
  for (const [body, rule] of [
    [undefined, /not undefined/],
    ['\ud800', /surrogate/],
    [Readable.from(['\ud83d', '\ude00']), /surrogate/],
    [Readable.from([{}]), /bytes or strings/],
    [{ a: new Map() }, /Map/],
    [{ a: [new Error('lost')] }, /Error/],
    [{ a: new Blob(['lost']) }, /Blob/],
    [[Number.NaN], /NaN/],
    [1n, /BigInt/],
  ]) {
    await expect(queue.enqueue(body)).rejects.toMatchObject(refusal(rule));
  }
  await expect((await line.createQueue('g', { ordering: 'group' })).enqueue('a')).rejects.toMatchObject(
    refusal(/needs a "group"/),
  );
  await expect(connect({ root: `/${'é'.repeat(100)}` })).rejects.toMatchObject(refusal(/at most 200 bytes/));
  expect(await queue.stats()).toMatchObject({ waiting: 0, delayed: 0 });
});

test('a long batch with the longest keys, attributes and root stays far from the frame limit', async () => {
  const { zk, queue, direct, other } = await proxiedQueue({ ordering: 'group' }, { root: testRoot().padEnd(200, 'r') });
  // A control character takes six bytes in JSON.
  const heavy = { attributes: { ['\x01'.repeat(128)]: '\x01'.repeat(4096 - 128) }, contentType: '"'.repeat(255) };
  const batch = numbers(2200).map((body) => {
    return { body, group: '\x01'.repeat(256), idempotencyKey: body.padEnd(512, '\x01'), ...(body < 200 && heavy) };
  });
  await queue.enqueueBatch(batch);
  expect(zk.counts.largestFrame).toBeLessThan(800_000);
  expect(Math.max(...(await znodes(other)).map(({ dataLength }) => dataLength))).toBeLessThan(16 * 1024);
  expect(await drained(direct)).toEqual(numbers(2200));
});

test.each([
  [{ file: Buffer.from('hi') }, 'Uint8Array at "file"'],
  [{ a: [{ b: 1 }, { c: Object.assign(new Float32Array(1), { toJSON: () => 'x' }) }] }, 'Float32Array at "a[1].c"'],
  [{ a: { b: {} }, list: [1, undefined] }, 'undefined at "list[1]"'],
  [new Array(2), 'undefined at "[0]"'],
  [[{ toJSON() {} }], 'undefined at "[0]"'],
  [{ when: new Date(Number.NaN) }, 'an invalid Date at "when"'],
  [new Date(Number.NaN), 'an invalid Date'],
  [{ n: Object(Infinity) }, 'Infinity at "n"'],
  [{ list: Object.assign(new Array(1), { total: 1 }) }, 'undefined at "list[0]"'],
  [{ list: Object.assign([1], { total: 1 }) }, 'an array with named properties at "list"'],
  [{ set: new Set([1]) }, 'Set at "set"'],
  [{ run() {} }, 'Function at "run"'],
])('a value that JSON would spoil is refused, with its place: %#', (body, text) => {
  expect(() => draftOf(body, {})).toThrow(
    expect.objectContaining({ code: 'INVALID_INPUT', message: expect.stringContaining(text) }),
  );
});

test('a Date, an undefined property and a class with toJSON are stored as JSON has them', () => {
  class Tags extends Set {
    toJSON() {
      return [...this];
    }
  }
  const body = { when: new Date(0), none: undefined, tags: new Tags(['a']), list: [null] };
  expect(String(draftOf(body, {}).source)).toBe(JSON.stringify(body));
});
