import { messageOf } from '../errors.ts';
import { encodeRecord } from '../record.ts';
import type { Wait } from '../wait.ts';
import { readRecord, replace, untilWon } from '../znodes.ts';
import type { StoredQueue } from './stored-queue.ts';

const EVENTS_KEPT = 50;

export interface QueueEvent {
  at: Date;
  kind:
    | 'takeover'
    | 'timeout'
    | 'update'
    | 'pause'
    | 'resume'
    | 'purge'
    | 'release'
    | 'retry'
    | 'skip'
    | 'redrive'
    | 'discard'
    | 'replay';
  detail: string;
}

/** They are stored oldest first. */
type StoredEvent = Omit<QueueEvent, 'at'> & { at: number };

/** Newest first. */
export async function readHistory({ context, paths }: StoredQueue, wait: Wait): Promise<QueueEvent[]> {
  const events = (await readRecord<StoredEvent[]>(context.zookeeper, paths.history, wait))?.value ?? [];
  return events.map((event) => ({ ...event, at: new Date(event.at) })).reverse();
}

/** Never throws: what is recorded has already happened, and its caller must not be told otherwise. */
export async function recordEvent(queue: StoredQueue, kind: QueueEvent['kind'], detail = ''): Promise<void> {
  const { zookeeper, logger } = queue.context;
  const path = queue.paths.history;
  const wait = queue.wait();
  logger.info({ queue: queue.name, kind, detail }, 'Queue event');
  await untilWon('record an event', wait, async () => {
    const history = await readRecord<StoredEvent[]>(zookeeper, path, wait);
    if (!history) return false;
    const events = [...history.value, { at: queue.clock.earliest(), kind, detail }].slice(-EVENTS_KEPT);
    const commit = await zookeeper.commit(replace(path, history.version, encodeRecord(events)), wait);
    return commit.outcome === 'refused' ? undefined : true;
  }).catch((error: unknown) =>
    logger.warn({ queue: queue.name, error: messageOf(error) }, 'An event was not recorded'),
  );
}
