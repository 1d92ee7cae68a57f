import type { Target } from '../core/endpoints.ts';
import type { QueueInfo } from '../core/types.ts';
import type { Line } from '../library/line.ts';
import { SHARED_SLOTS } from './slots.ts';

/** A queue that has a target and is not paused, with all that its worker depends on. */
export interface Feed {
  queue: string;
  /** A queue made again under its old name is another queue. */
  createdAt: Date;
  target: Target;
  concurrency: number;
  /** Its deliveries may wait for a slot. */
  mayWait: boolean;
}

export async function listFeeds(line: Line): Promise<Feed[]> {
  return feedsOf(await line.listQueues());
}

/**
 * A `handlerTimeoutMs` runs from the claim, so a message that waited for a slot could spend an attempt unsent. Queues
 * that have one never wait. What bounds them is an equal share of the slots, past which they claim nothing.
 */
export function feedsOf(queues: QueueInfo[]): Feed[] {
  const active = queues.filter(({ settings, paused }) => settings.target && !paused);
  // A strict queue has one delivery at a time, which never waits in any case.
  const sharing = active.filter(({ settings }) => settings.handlerTimeoutMs && settings.ordering !== 'strict');
  const share = Math.max(1, Math.floor(SHARED_SLOTS / Math.max(1, sharing.length)));
  return active.map(({ name, createdAt, settings }) => {
    const target = settings.target as Target;
    const mayWait = !settings.handlerTimeoutMs;
    const concurrency = mayWait ? target.concurrency : Math.min(target.concurrency, share);
    return { queue: name, createdAt, target, concurrency, mayWait };
  });
}
