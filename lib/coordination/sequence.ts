import * as z from 'zod';
import { Coalescer } from '../core/coalescer.ts';
import type { Deadline } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { parseInput, quote } from '../core/input.ts';
import { encodeRecord } from '../core/record.ts';
import type { Stores } from '../storage/stores.ts';
import type { Op, ZooKeeper } from '../zookeeper/index.ts';
import { createRecord, readRecord, retryOnConflict } from '../zookeeper/records.ts';
import { directoryOf, prepareShard } from './named-nodes.ts';

/** Versions are 32 bits wide, so a counter is replaced after this many numbers. */
export const NUMBERS_PER_COUNTER = 10_000;
const CALLS_PER_WRITE = 1000;

export interface Sequence {
  readonly name: string;
  /**
   * A number above all that any process got from this sequence before the call. The first is 1. With `above`, it and
   * all later ones are above that too.
   */
  next(options?: { above?: number }): Promise<number>;
}

/** Leaves a quadrillion numbers before the end of the safe integers, so that no one call can use a sequence up. */
const nextOptionsSchema = z.lazy(() => z.strictObject({ above: z.int().min(0).max(8e15).default(0) }));

/**
 * The sequences of one connection, whose concurrent calls share a write.
 * @internal
 */
export class Sequences {
  readonly #timeoutMs: number;
  readonly #draws: Coalescer<number, number>;

  constructor({ zookeeper, timeoutMs }: Stores) {
    this.#timeoutMs = timeoutMs;
    this.#draws = new Coalescer((name, floors, deadline) => draw(zookeeper, name, floors, deadline), CALLS_PER_WRITE);
  }

  named(name: string): Sequence {
    return {
      name,
      next: async (options = {}) => {
        const { above } = parseInput(nextOptionsSchema, options, 'sequence option');
        return this.#draws.add(name, above, this.#timeoutMs);
      },
    };
  }
}

/**
 * A number is the sequence's base plus the version of its counter, which each call raises by one. No write depends on
 * the count, so processes that come together do not make each other retry.
 */
function draw(zookeeper: ZooKeeper, name: string, floors: number[], deadline: Deadline): Promise<number[]> {
  const dir = directoryOf('sequences', name);
  const above = Math.max(...floors);
  return retryOnConflict(`advance sequence ${quote(name)}`, deadline, async () => {
    const base = (await readRecord<{ base: number }>(zookeeper, dir, deadline))?.value.base;
    if (base === undefined) {
      await prepareShard(zookeeper, dir, name, deadline);
      await zookeeper.commit([createRecord(dir, { name, base: above }), ...createCounter(dir, above)], deadline);
      return undefined;
    }
    const counter = `${dir}/${base}`;
    const count = (await zookeeper.stat(counter, deadline))?.version;
    if (count === undefined) return undefined;
    if (!Number.isSafeInteger(base + 2 ** 31)) {
      throw new BucketlineError('OVERLOADED', `Sequence ${quote(name)} has no safe integer left. Use another name.`);
    }
    if (count < NUMBERS_PER_COUNTER && base + count >= above) {
      const ops: Op[] = [
        { op: 'check', path: `${counter}-open` },
        ...floors.map((): Op => ({ op: 'set', path: counter })),
      ];
      const commit = await zookeeper.commit(ops, deadline);
      if (commit.outcome === 'committed')
        return commit.results.flatMap(({ stat }) => (stat ? base + stat.version : []));
      // The numbers of a lost reply are passed over. A refusal means that the counter was closed, perhaps by a caller
      // that died.
      if (commit.outcome === 'unknown') return undefined;
    }
    await replaceCounter(zookeeper, { name, dir, base, above }, deadline);
    return undefined;
  });
}

function createCounter(dir: string, base: number): Op[] {
  return [
    { op: 'create', path: `${dir}/${base}` },
    { op: 'create', path: `${dir}/${base}-open` },
  ];
}

/** Closes the counter first, so that its count cannot change. Bases only rise, so no path is used twice. */
async function replaceCounter(
  zookeeper: ZooKeeper,
  { name, dir, base, above }: { name: string; dir: string; base: number; above: number },
  deadline: Deadline,
): Promise<void> {
  const counter = `${dir}/${base}`;
  if ((await zookeeper.commit([{ op: 'delete', path: `${counter}-open` }], deadline)).outcome === 'unknown') return;
  const version = (await zookeeper.stat(counter, deadline))?.version;
  if (version === undefined) return;
  const next = Math.max(base + Math.max(version, 1), above);
  const record: Op = { op: 'set', path: dir, data: encodeRecord({ name, base: next }) };
  await zookeeper.commit([{ op: 'delete', path: counter, version }, record, ...createCounter(dir, next)], deadline);
}
