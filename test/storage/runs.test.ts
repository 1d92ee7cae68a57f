import fc from 'fast-check';
import { expect, test } from 'vitest';
import { Cache } from '../../lib/storage/cache.ts';
import { byKey, hashOf, newRunId, RunWriter } from '../../lib/storage/tables/run.ts';
import { RunReader } from '../../lib/storage/tables/run-reader.ts';
import { journalName, mergeRows, parseJournalName, runsToMerge } from '../../lib/storage/tables/table-rules.ts';

const keyOf = (number) => String(number).padStart(7, '0');

/** A run in memory, with the ranges that have been asked of it. */
function stored(rows, damage = (bytes) => bytes) {
  const writer = new RunWriter(newRunId(1), rows.length);
  const pieces = [];
  for (const [index, row] of rows.entries()) {
    writer.add(row);
    // As a merge does, and mostly in the middle of a block.
    if (index % 7 === 0) pieces.push(writer.take());
  }
  const run = writer.end();
  const bytes = damage(Buffer.concat([...pieces, writer.take()]));
  const requests = [];
  const source = async (start, end) => {
    requests.push(end - start);
    return bytes?.subarray(start, end);
  };
  return { run, requests, reader: new RunReader(run, 'key', new Cache(), source) };
}

async function all(chunks) {
  const rows = [];
  for await (const chunk of chunks) rows.push(...chunk);
  return rows;
}

const plain = (rows) => rows.map(({ key, value, time, owns }) => [key, value?.toString('latin1'), time, owns].join());
const get = (reader, keys) => reader.get(keys.toSorted(), keys.toSorted().map(hashOf));
const evenRows = (count, size) =>
  Array.from({ length: count }, (_, index) => ({ key: keyOf(2 * index), value: Buffer.alloc(size, index) }));

const rows = fc
  .uniqueArray(fc.tuple(fc.nat(400), fc.constantFrom(undefined, 0, 10, 3000, 9000), fc.boolean()), {
    selector: ([key]) => key,
    size: 'max',
    maxLength: 200,
  })
  .map((all) =>
    all
      .map(([key, size, more]) => ({
        key: keyOf(key),
        value: size === undefined ? undefined : Buffer.alloc(size, key),
        time: more ? key : undefined,
        owns: more ? `object-${key}` : undefined,
      }))
      .sort(byKey),
  );

test('a run gives back any range of its rows, and any of its keys', async () => {
  const property = fc.asyncProperty(rows, fc.nat(400), fc.nat(400), fc.nat(50), async (rows, a, b, skip) => {
    const { reader } = stored(rows);
    const [from, to] = [keyOf(Math.min(a, b)), keyOf(Math.max(a, b))];
    expect(plain(await all(reader.scan({ from, to, skip })))).toEqual(
      plain(rows.slice(skip).filter(({ key }) => key >= from && key < to)),
    );
    const keys = Array.from({ length: 40 }, (_, index) => keyOf(a + index));
    expect(plain([...(await get(reader, keys)).values()])).toEqual(plain(rows.filter(({ key }) => keys.includes(key))));
  });
  await fc.assert(property, { seed: 1, numRuns: 100 });
});

test('a damaged run gives its rows or an error, and stand-ins fill exactly the places that are lost', async () => {
  const rows = evenRows(300, 500);
  const property = fc.asyncProperty(fc.nat(), fc.boolean(), async (place, cut) => {
    const damage = (bytes) => {
      const at = place % bytes.length;
      return cut ? bytes.subarray(0, at) : bytes.fill(bytes[at] ^ 1, at, at + 1);
    };
    const { reader } = stored(rows, damage);
    const onLost = (first, end) => [rows.slice(first, end)];
    expect(plain(await all(reader.scan({ onLost })))).toEqual(plain(rows));
    const found = await get(
      reader,
      rows.map(({ key }) => key),
    ).catch(({ code }) => code);
    expect(found).toBe('CORRUPT_PAYLOAD');
  });
  await fc.assert(property, { seed: 2, numRuns: 40 });
});

test('in a run of several levels, an absent key costs one request, and a scan that is resumed reads each byte once', async () => {
  const rows = evenRows(60_000, 100);
  const { run, reader, requests } = stored(rows);
  expect(await get(reader, [keyOf(7)])).toEqual(new Map());
  expect(requests).toEqual([4096]);
  await get(
    reader,
    rows.map((_, index) => keyOf(2 * index + 1)),
  );
  expect(requests.length).toBeLessThan(30);

  const fresh = stored(rows);
  for (let skip = 0; skip < rows.length; ) {
    for await (const chunk of fresh.reader.scan({ skip })) {
      expect(chunk[0].key).toBe(rows[skip].key);
      skip += chunk.length;
      break;
    }
  }
  expect(fresh.requests.reduce((a, b) => a + b)).toBe(run.rootEnd);
  expect(fresh.requests.length).toBeLessThan(run.rootEnd / 40_000);
});

test.each(['map', 'queue'])('merged rows of a %s come in order, whatever the blocks of the runs', async (shape) => {
  const run = fc.tuple(fc.array(fc.nat(8), { maxLength: 20 }), fc.integer({ min: 1, max: 5 }));
  const property = fc.asyncProperty(fc.array(run, { maxLength: 5 }), async (specs) => {
    const runs = specs.map(([keys], age) =>
      (shape === 'map' ? [...new Set(keys)] : keys)
        .sort()
        .map((key, index) => ({ key: keyOf(key), value: Buffer.from(`${age}.${index}`) })),
    );
    const sources = runs.map(async function* (rows, index) {
      for (let at = 0; at < rows.length; at += specs[index][1]) yield rows.slice(at, at + specs[index][1]);
    });
    const expected = shape === 'map' ? [...new Map(runs.flat().map((row) => [row.key, row])).values()] : runs.flat();
    expect(plain(await all(mergeRows(sources, shape)))).toEqual(plain(expected.sort(byKey)));
  });
  await fc.assert(property, { seed: 3, numRuns: 300 });
});

test('merging keeps the runs few, and rewrites a byte only a few times', () => {
  let runs = [];
  let [written, most] = [0, 0];
  for (let count = 0; count < 5000; count++) {
    runs.push({ bytes: 150_000 });
    for (let merged = runsToMerge(runs, 4, 0); merged.length > 0; merged = runsToMerge(runs, 4, 0)) {
      const bytes = merged.reduce((sum, run) => sum + run.bytes, 0);
      runs = runs.toSpliced(runs.indexOf(merged[0]), merged.length, { bytes });
      written += bytes;
    }
    most = Math.max(most, runs.length);
  }
  expect(most).toBeLessThan(25);
  expect(written / (5000 * 150_000)).toBeLessThan(8);
});

test('the name of a journal entry says all about its run', () => {
  const { run } = stored([{ key: 'a', value: undefined, time: Date.UTC(2100) }]);
  const name = `${journalName({ ...run, count: -3 }, true)}0000000012`;
  expect(parseJournalName(name, 100)).toEqual({ ...run, count: -3, name, inline: true, from: 112, to: 112 });
});
