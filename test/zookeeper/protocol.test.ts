import fc from 'fast-check';
import { expect, test, vi } from 'vitest';
import { encodeRequest, readReply, sizeOf } from '../../lib/zookeeper/protocol.ts';

const ACL = { scheme: 'digest', id: 'zoë:hash' };

test('a transaction fills exactly the bytes that were counted for it', () => {
  const path = fc.string({ unit: 'grapheme' });
  const data = fc.option(
    fc.uint8Array().map((bytes) => Buffer.from(bytes)),
    { nil: undefined },
  );
  const op = fc.oneof(
    fc.record({ op: fc.constant('create'), path, data, ephemeral: fc.boolean() }),
    fc.record({ op: fc.constant('set'), path, data, version: fc.nat() }),
    fc.record({ op: fc.constantFrom('delete', 'check'), path }),
  );
  const property = fc.property(fc.array(op), (ops) => {
    // A byte that was not written differs between the two.
    const [zeros, ones] = [0, 1].map((filler) => {
      using _ = vi.spyOn(Buffer, 'allocUnsafe').mockImplementation((size) => Buffer.alloc(size + 1, filler));
      return encodeRequest(1, { type: 'multi', ops }, ACL);
    });
    expect(zeros).toEqual(ones);
    const empty = encodeRequest(1, { type: 'multi', ops: [] }, ACL);
    expect(zeros.length).toBe(ops.reduce((sum, op) => sum + sizeOf(op, ACL), empty.length));
  });
  fc.assert(property, { seed: 1 });
});

test('a reply that is cut short anywhere is refused', () => {
  const stat = '00'.repeat(68);
  const replies = {
    get: `000000026869${stat}`,
    stat,
    children: '0000000200000001610000000162',
    multi: `000000050000000000${stat}000000010000000000000000022f61ffffffff01ffffffff`,
  };
  for (const [type, hex] of Object.entries(replies)) {
    const bytes = Buffer.from(hex, 'hex');
    expect(readReply(type, bytes, 0).code).toBe(0);
    for (const length of bytes.keys()) expect(() => readReply(type, bytes.subarray(0, length), 0)).toThrow('cut short');
  }
});

test('a znode that another program made without data reads as empty', () => {
  const reply = readReply('get', Buffer.from(`ffffffff${'00'.repeat(68)}`, 'hex'), 0);
  expect(reply.znode?.data).toHaveLength(0);
});
