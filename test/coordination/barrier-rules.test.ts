import fc from 'fast-check';
import { expect, test } from 'vitest';
import {
  callIdOf,
  keyOf,
  memberIn,
  memberStates,
  neighbourOf,
  nodeOf,
  type Roster,
} from '../../lib/coordination/barrier-rules.ts';

const SEEDED = { seed: 4, numRuns: 200 };

test('any name makes a short node that is safe in a path and tells it from other names', () => {
  const name = fc.string({ unit: 'binary', minLength: 1, maxLength: 64, size: 'max' });
  const property = fc.property(name, name, (one, other) => {
    const node = nodeOf(one, 'callId');
    expect(node).toMatch(/^[\w~-]{2,64}\.callId$/);
    expect(callIdOf(node)).toBe('callId');
    expect(memberIn(node)).toBe(Buffer.byteLength(one) <= 48 ? one : undefined);
    expect(keyOf(node) === keyOf(nodeOf(other, 'x'))).toBe(one === other);
  });
  fc.assert(property, SEEDED);
});

test('whoever has gone, each member that is left is watched by exactly one, and only the unfinished are lost', () => {
  const members = fc.array(fc.record({ present: fc.boolean(), done: fc.boolean() }), { minLength: 1 });
  const property = fc.property(members, (all) => {
    const roster: Roster = all.map((_, index) => [`m${index}`, 't']);
    const nodes = (key: 'present' | 'done') => all.flatMap((one, index) => (one[key] ? nodeOf(`m${index}`, 't') : []));
    const { nodes: inOrder, lost } = memberStates(roster, [...nodes('present'), nodeOf('m0', 'twin')], nodes('done'));
    expect(lost).toEqual(all.flatMap(({ present, done }, index) => (present || done ? [] : `m${index}`)));
    const watched = nodes('present').map((node) => neighbourOf(node, inOrder));
    expect(watched.sort()).toEqual(nodes('present').sort());
  });
  fc.assert(property, SEEDED);
});
