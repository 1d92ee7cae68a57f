/**
 * Lets callers with the same key share a call, so that a burst of requests costs a store few reads. Unlike a cache it
 * never answers with the past: a caller joins only a call that has not begun, which starts when the running one ends.
 */
export function sharedCalls<T>(call: (key: string) => Promise<T>): (key: string) => Promise<T> {
  const calls = new Map<string, { running: Promise<T>; next?: Promise<T> }>();
  const start = (key: string): Promise<T> => {
    const shared: { running: Promise<T>; next?: Promise<T> } = { running: call(key) };
    calls.set(key, shared);
    const leave = (): void => void (shared.next ?? calls.delete(key));
    shared.running.then(leave, leave);
    return shared.running;
  };
  return (key) => {
    const shared = calls.get(key);
    if (!shared) return start(key);
    // A failure is shared too: waiting out a second deadline would only delay the same answer.
    shared.next ??= shared.running.then(
      () => start(key),
      (error: unknown) => {
        calls.delete(key);
        throw error;
      },
    );
    return shared.next;
  };
}
