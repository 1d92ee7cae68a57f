import { frontierOf, type GroupBacklog, isSolo, type Ledger, STRICT_GROUP, soloGroup } from '../ledger/ledger.ts';
import type { Entry } from '../storage/entry.ts';
import { groupKey } from '../storage/layout.ts';
import type { LogReader } from '../storage/log-reader.ts';
import type { StoredMessage } from '../storage/segment.ts';

export interface Located {
  offset: number;
  message: StoredMessage;
  entry: Entry | undefined;
}

/** A log's messages from one offset up to another, a segment at a time. It reads only the `wanted` entries. */
export async function* scan(
  reader: LogReader,
  from: number,
  to: number,
  wanted = (_entry: Entry) => true,
): AsyncIterable<Located[]> {
  const { queue } = reader.log;
  for (let offset = from; offset < to; ) {
    const span = await reader.index.find(offset, queue.deadline());
    const start = offset;
    offset = Math.min(span.end, to, start + 1000);
    if (span.entry && !wanted(span.entry)) continue;
    if (to - from > 100) reader.prefetch(start, to);
    const offsets = Array.from({ length: offset - start }, (_, index) => start + index);
    const messages = await reader.read(offsets, queue.deadline());
    yield messages.map((message, index) => ({ offset: start + index, message, entry: span.entry }));
  }
}

/** Tells of a log's messages which are unfinished. */
export class LogProgress {
  readonly frontier: number;
  readonly #reader: LogReader;
  readonly #backlogs: Map<string, GroupBacklog>;

  constructor(reader: LogReader, ledger: Ledger) {
    const { log } = reader;
    this.frontier = frontierOf(ledger, log.priority);
    this.#reader = reader;
    this.#backlogs = new Map(
      ledger.backlogs.filter((backlog) => backlog.priority === log.priority).map((backlog) => [backlog.group, backlog]),
    );
  }

  /** The backlog that a message belongs to or will join. */
  backlogOf({ offset, message }: Located): GroupBacklog | undefined {
    const reader = this.#reader;
    const { queue, priority } = reader.log;
    const { group } = message.header;
    const solo = this.#backlogs.get(soloGroup(priority, offset));
    if (solo || queue.settings.ordering === 'none') return solo;
    const key = queue.settings.ordering === 'strict' ? STRICT_GROUP : group ? groupKey(group) : reader.groupAt(offset);
    const backlog = typeof key === 'string' ? this.#backlogs.get(key) : undefined;
    const purged = backlog?.gap && offset >= backlog.gap.from && offset < backlog.gap.to;
    return backlog && offset >= backlog.first && !purged ? backlog : undefined;
  }

  /** The ranges of offsets that hold every unfinished message, in order. With a group's key, only that group's. */
  ranges(end: number, key?: string): [from: number, to: number][] {
    const backlogs = [...this.#backlogs.values()].filter(
      (backlog) => key === undefined || backlog.group === key || isSolo(backlog),
    );
    const all = backlogs.map(({ first, last }): [number, number] => [first, last + 1]).sort(([a], [b]) => a - b);
    const merged: [number, number][] = [];
    for (const [from, to] of [...all, [this.frontier, end] as [number, number]]) {
      const previous = merged.at(-1);
      if (previous && from <= previous[1]) previous[1] = Math.max(previous[1], to);
      else merged.push([from, to]);
    }
    return merged;
  }
}
