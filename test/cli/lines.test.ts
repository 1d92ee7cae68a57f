import { Readable } from 'node:stream';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { linesOf } from '../../lib/cli/shell/input.ts';

async function split(chunks: Iterable<Buffer>) {
  const all = [];
  for await (const lines of linesOf(Readable.from(chunks))) all.push(...lines);
  return all;
}

test('a BOM, CRLF, blank lines and a missing last newline change no message, wherever the chunks end', async () => {
  const input = Buffer.from('\ufeffone\r\n\r\n \t\n  twö \r\n\ufeffa\rb\nlast');
  const property = fc.asyncProperty(fc.array(fc.nat(input.length)), async (cuts) => {
    const ends = [...cuts.sort((a, b) => a - b), input.length];
    const lines = await split(ends.map((end, index) => input.subarray(ends[index - 1] ?? 0, end)));
    expect(lines.map(({ number, body }) => [number, body.toString()])).toEqual([
      [1, 'one'],
      [4, '  twö '],
      [5, '\ufeffa\rb'],
      [6, 'last'],
    ]);
  });
  await fc.assert(property, { seed: 1 });
});

test('bytes that are not UTF-8 stay as they are', async () => {
  const body = Buffer.from([0x63, 0xe9, 0x00, 0xff]);
  expect(await split([body])).toEqual([{ number: 1, body }]);
});

test('a CR that no LF follows is part of the last line', async () => {
  expect((await split([Buffer.from('one\ntwo\r')])).map(({ body }) => body.toString())).toEqual(['one', 'two\r']);
});

const littleEndian = (text: string) => Buffer.from(text, 'utf16le');
test.each([
  ['UTF-16LE', littleEndian('\ufeffone\ntwo\n'), /UTF-16/],
  ['UTF-16BE', littleEndian('\ufeffone\ntwo\n').swap16(), /UTF-16/],
  ['UTF-16LE with no mark', littleEndian('one\ntwo\n'), /UTF-16/],
  ['CR line endings', Buffer.from('one\rtwo\r'), /CR alone/],
])('%s is refused by name', async (_, input, cause) => {
  await expect(split([input])).rejects.toThrow(cause);
});

test('a line without end is refused before it fills the memory', async () => {
  const mebibyte = Buffer.alloc(2 ** 20, 'x');
  function* endless() {
    yield Buffer.from('first\n');
    for (;;) yield mebibyte;
  }
  await expect(split(endless())).rejects.toThrow('Line 2 is longer than 64 MiB');
});
