import { crc32 } from 'node:zlib';
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { decodeRecord, encodeRecord } from '../../lib/core/record.ts';
import { withDefaults } from '../../lib/core/settings.ts';
import { entryFor, readEntry } from '../../lib/storage/entry.ts';
import { decodeSegment, encodeSegment, isIntact } from '../../lib/storage/segment.ts';

const RUNS = { seed: 20, numRuns: 300 };
const NAMED = /^(CORRUPT_PAYLOAD|UNSUPPORTED_FORMAT)$/;
const settings = withDefaults({ ordering: 'group', inlineBytes: 4096 });

const segments = fc
  .array(fc.tuple(fc.uint8Array({ maxLength: 60 }), fc.string({ unit: 'grapheme', minLength: 1 })), {
    minLength: 1,
    maxLength: 5,
  })
  .map((all) => {
    const messages = all.map(([bytes, group], index) => ({
      header: { id: `s-${index}`, at: 1, contentType: 'a/b', size: bytes.length, checksum: crc32(bytes), group },
      body: Buffer.from(bytes),
    }));
    return encodeSegment('s', messages);
  });

/** Cuts bytes short or changes one, often near the front where the lengths and the format are. */
const damages = fc.tuple(fc.oneof(fc.nat(12), fc.nat(5000)), fc.nat(255)).map(([place, mask]) => (bytes) => {
  const at = place % bytes.length;
  return mask < 64 ? bytes.subarray(0, at) : Buffer.from(bytes).fill(bytes[at] ^ (mask - 63), at, at + 1);
});

test('a segment decodes to what was encoded, and only under its own id', () => {
  fc.assert(
    fc.property(segments, ({ bytes, messages }) => {
      expect(decodeSegment('s', bytes)).toEqual(messages);
      expect(() => decodeSegment('other', bytes)).toThrow(/replaced/);
    }),
    RUNS,
  );
});

test('a damaged segment gives a named error, or marks just the messages that changed', () => {
  fc.assert(
    fc.property(segments, damages, ({ bytes, messages }, damage) => {
      let decoded;
      try {
        decoded = decodeSegment('s', damage(bytes));
      } catch (error) {
        return void expect(error.code).toMatch(NAMED);
      }
      expect(decoded.map(({ header }) => header)).toEqual(messages.map(({ header }) => header));
      expect(decoded.map(isIntact)).toEqual(decoded.map(({ body }, index) => body.equals(messages[index].body)));
    }),
    RUNS,
  );
});

test('a damaged entry or index gives a named error', () => {
  const entries = segments.map((segment) => entryFor(segment, [], 1, settings));
  fc.assert(
    fc.property(fc.oneof(entries, fc.array(entries, { maxLength: 3 })), damages, (record, damage) => {
      expect(() => decodeRecord(damage(encodeRecord(record)), 'It')).toThrow(
        expect.objectContaining({ code: expect.stringMatching(NAMED) }),
      );
    }),
    RUNS,
  );
});

test('an entry whose segment is damaged still gives each of its messages, under its id', async () => {
  await fc.assert(
    fc.asyncProperty(segments, damages, async (segment, damage) => {
      const entry = { ...entryFor(segment, [0], 1, settings), inline: damage(segment.bytes).toString('base64') };
      const ids = (await readEntry(entry, undefined, '', {})).map(({ header }) => header.id);
      expect(ids).toEqual(segment.messages.slice(1).map(({ header }) => header.id));
    }),
    RUNS,
  );
});

test('a small segment that has been read holds no memory but its own', async () => {
  const [segment] = fc.sample(segments, { seed: 1, numRuns: 1 });
  const [{ body }] = await readEntry(entryFor(segment, [], 1, settings), undefined, 'key', {});
  expect(body.buffer.byteLength).toBe(segment.bytes.length);
});
