import { expect, test } from 'vitest';
import { collect, setUp } from './fixture.ts';

test('a folder of several full pages is listed in order and deleted whole', async () => {
  const { payloads, folder } = await setUp();
  const keys = Array.from({ length: 2003 }, (_, n) => `${folder}${n % 7}/${n}`);
  const pending = keys.values();
  await Promise.all(
    Array.from({ length: 8 }, async () => {
      for (const key of pending) await payloads.put(key, Buffer.from('x'));
    }),
  );
  const pages = await collect(payloads.list(folder));
  expect(pages.map(({ objects }) => objects.length)).toEqual([1000, 1000, 3]);
  expect(pages.flatMap(({ objects }) => objects.map(({ key }) => key))).toEqual(keys.toSorted());
  expect(await payloads.deletePrefix(folder)).toBe(keys.length);
  expect(await collect(payloads.list(folder))).toEqual([{ objects: [] }]);
}, 180_000);
