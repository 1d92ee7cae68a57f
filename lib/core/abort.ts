import { addAbortListener, setMaxListeners } from 'node:events';

/** Calls `listener` when the signal is aborted, or soon if it already is, until the result is disposed of. */
export function onAbort(signal: AbortSignal | undefined, listener: () => void): Disposable | undefined {
  if (!signal) return undefined;
  // Any number of calls may share a signal. Node 20 warns at the eleventh listener, and later versions do not.
  setMaxListeners(0, signal);
  return addAbortListener(signal, listener);
}

/** Settles as `work` does, or throws the signal's reason if that is aborted first. */
export async function unlessAborted<T>(signal: AbortSignal | undefined, work: Promise<T>): Promise<T> {
  let abort = (): void => {};
  const aborted = new Promise<never>((_, reject) => (abort = () => reject(signal?.reason)));
  using _ = onAbort(signal, abort);
  if (signal?.aborted) abort();
  return await Promise.race([aborted, work]);
}
