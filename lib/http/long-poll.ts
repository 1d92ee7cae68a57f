import { invalidToken } from './access.ts';
import { HTTP_LIMITS } from './limits.ts';
import type { Call } from './route.ts';
import { findToken } from './tokens.ts';

/**
 * Runs a wait on a caller's behalf. It is cut short to end before the gateway gives up. It is aborted when the caller
 * hangs up, which gives `undefined`, and when their token is revoked, which throws.
 */
export async function longPoll<T>(
  call: Call,
  waitMs: number,
  poll: (wait: { waitMs: number; signal: AbortSignal }) => Promise<T>,
): Promise<T | undefined> {
  const controller = new AbortController();
  const hangUp = call.hangUp();
  if (hangUp?.aborted) return undefined;
  hangUp?.addEventListener('abort', () => controller.abort(hangUp.reason), { once: true });

  const { token } = call.caller;
  const stores = await call.stores();
  let refusal: unknown;
  const check = async (): Promise<void> => {
    try {
      if (token && !(await findToken(stores, token, { watch }))) throw invalidToken();
    } catch (error) {
      refusal = error;
      controller.abort(error);
    }
  };
  const watch = stores.zookeeper.watch(check);
  try {
    if (waitMs > 0) void check();
    const result = await poll({
      waitMs: Math.min(waitMs, HTTP_LIMITS.waitMs, call.timeLeftMs()),
      signal: controller.signal,
    });
    if (refusal) throw refusal;
    return result;
  } catch (error) {
    if (hangUp?.aborted) return undefined;
    throw refusal ?? error;
  } finally {
    watch.close();
  }
}
