/** Items that are fetched as they are needed. Loop over it with `for await`, or `await` it for an array of them all. */
export interface Listing<T> extends AsyncIterable<T>, PromiseLike<T[]> {}

export function listing<T>(items: () => AsyncIterable<T>): Listing<T> {
  const collect = async (): Promise<T[]> => {
    const all: T[] = [];
    for await (const item of items()) all.push(item);
    return all;
  };
  return {
    [Symbol.asyncIterator]: () => items()[Symbol.asyncIterator](),
    // biome-ignore lint/suspicious/noThenProperty: being awaitable is the point
    then: (resolve, reject) => collect().then(resolve, reject),
  };
}
