import { requireFanIn } from '../coordination/fan-in-store.ts';
import { within } from '../core/deadline.ts';
import { quote } from '../core/input.ts';
import type { FanInRef } from '../core/message-types.ts';
import type { Stores } from '../storage/stores.ts';
import { type Caller, forbidden, sees } from './access.ts';

/** A fan-in belongs to the queue that it reports to, whose name the refusal does not give away. */
export async function assertSeesFanIn(stores: Stores, caller: Caller, name: string): Promise<void> {
  if (!caller.queues) return;
  const { zookeeper, timeoutMs } = stores;
  const { state } = await requireFanIn(zookeeper, name, within(timeoutMs));
  if (sees(caller, state.queue)) return;
  throw forbidden(`The fan-in ${quote(name)} reports to a queue that the token is not good for.`);
}

/** A message arrives at its fan-in when it finishes, so enqueueing one takes the right to arrive there. */
export async function assertSeesFanIns(
  stores: Stores,
  caller: Caller,
  messages: { fanIn?: FanInRef }[],
): Promise<void> {
  for (const name of new Set(messages.map(({ fanIn }) => fanIn?.name))) {
    if (name !== undefined) await assertSeesFanIn(stores, caller, name);
  }
}
