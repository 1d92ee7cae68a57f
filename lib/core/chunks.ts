/** Splits items into lists of at most `size`, in order. */
export function* chunks<T>(items: readonly T[], size: number): Generator<T[]> {
  for (let start = 0; start < items.length; start += size) yield items.slice(start, start + size);
}

/**
 * Like `Promise.all` over a `map`, with at most `limit` calls under way. After a failure it starts no more, and it throws
 * only once those under way have ended.
 */
export async function mapAtMost<T, R>(limit: number, items: readonly T[], work: (item: T) => Promise<R>): Promise<R[]> {
  const results: R[] = [];
  const errors: unknown[] = [];
  let next = 0;
  const takeTurns = async (): Promise<void> => {
    try {
      for (let index = next++; index < items.length; index = next++) results[index] = await work(items[index] as T);
    } catch (error) {
      errors.push(error);
      next = items.length;
    }
  };
  await Promise.all(items.slice(0, limit).map(takeTurns));
  if (errors.length > 0) throw errors[0];
  return results;
}

/** Like `flat`, which is too slow for what is done for every message. */
export function flatten<T>(lists: T[][]): T[] {
  const all: T[] = [];
  for (const list of lists) for (const item of list) all.push(item);
  return all;
}
