import { crc32 } from 'node:zlib';

export type Random = ReturnType<typeof seeded>;

/** The same seed and name give the same choices (mulberry32). */
export function seeded(seed: number, name = '') {
  let state = crc32(`${seed} ${name}`);
  const next = () => {
    state = (state + 0x6d2b79f5) | 0;
    let x = Math.imul(state ^ (state >>> 15), state | 1);
    x ^= x + Math.imul(x ^ (x >>> 7), x | 61);
    return ((x ^ (x >>> 14)) >>> 0) / 2 ** 32;
  };
  /** Both ends are included. */
  const between = (least: number, most: number) => least + Math.floor(next() * (most - least + 1));
  return {
    between,
    chance: (probability: number) => next() < probability,
    pick: <T>(items: readonly T[]) => items[between(0, items.length - 1)] as T,
    shuffled: <T>(items: readonly T[]) =>
      items
        .map((item) => ({ item, rank: next() }))
        .sort((a, b) => a.rank - b.rank)
        .map(({ item }) => item),
  };
}

/** Gives the items in random order, again and again, so that each comes up as often as the others. */
export function* shuffledForever<T>(random: Random, items: readonly T[]): Generator<T, never> {
  for (;;) yield* random.shuffled(items);
}
