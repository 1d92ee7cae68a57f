import type { Deadline } from '../core/deadline.ts';
import { PartitionLogs } from '../storage/log/partition-logs.ts';
import { isIntact, type StoredMessage } from '../storage/messages/segment.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { Table } from '../storage/tables/table.ts';
import type { LogView } from './claim.ts';
import type { Part } from './claim-builder.ts';
import { Copies } from './copies.ts';
import { horizonOf } from './lag.ts';
import type { GroupBacklog, Ledger } from './ledger.ts';
import { PulledLeases } from './pulled-leases.ts';
import type { LostLease } from './settle.ts';
import { LedgerStore } from './store.ts';

type Places = Omit<Part, 'attempt'>;

/** A partition's logs, with the ledger that says what has become of their messages. */
export class Partition extends PartitionLogs {
  readonly ledger: LedgerStore = new LedgerStore(this.queue, this.index, this.paths.ledger);
  readonly copies: Copies = new Copies(this, this.ledger);
  readonly pulled: PulledLeases = new PulledLeases(this.queue, this.ledger);
  /** The leases that this connection's workers lost with their session. Its next consumer here hands them back. */
  readonly lostLeases = new Set<LostLease>();

  async tables(deadline: Deadline): Promise<Table[]> {
    const owners = [
      this.ledger.failures,
      this.ledger.parked,
      this.ledger.cancelled,
      this.ledger.notes,
      this.copies,
      ...(await this.logs(deadline)).flatMap(({ timers }) => [timers, timers.marks]),
    ];
    return owners.map(({ table }) => table);
  }

  /** What this connection has in memory, for the ledger's rules to search. */
  view(ledger: Ledger, ends: number[], lowest: number, elapsedMs: number): LogView {
    return {
      ends,
      lowest,
      horizon: (priority) => horizonOf(ledger, this.reader(priority), elapsedMs),
      paused: this.queue.pausedKeys,
      parked: this.ledger.parked.view(ledger.parked),
      cancelled: this.ledger.cancelled.has,
      groupAt: (priority, offset) => this.reader(priority).groupAt(offset),
      lastOfOthers: (priority, offset, group) => this.reader(priority).lastOfOthers(offset, group),
      copied: (backlog, wanted) => this.copies.known(backlog, wanted),
    };
  }

  /** Those of some offsets of a log that are cancelled. The ledger must have been read first. */
  async cancelledAmong(priority: number, offsets: number[], deadline: Deadline): Promise<Set<number>> {
    const hasAny = offsets.length > 0 && this.ledger.last?.cancelled.count !== 0;
    return hasAny ? this.ledger.cancelled.among(priority, offsets, deadline) : new Set();
  }

  /** Some unfinished messages of one group, if they are all in memory. */
  cached(places: Places): StoredMessage[] | undefined {
    const { priority, offsets } = places;
    return this.#copied(places) > 0 ? this.copies.cached(places, offsets) : this.reader(priority).cached(offsets);
  }

  /** Some unfinished messages of one group, from the log or its copies. One that cannot be read has a stand-in. */
  async read(places: Places, deadline: Deadline): Promise<StoredMessage[]> {
    const { priority, offsets } = places;
    const copied = this.#copied(places);
    const of =
      copied > 0
        ? (places.of ?? this.ledger.last?.backlogs.find(({ group }) => group === places.group)?.of)
        : undefined;
    const [copies, originals] = await Promise.all([
      this.copies.read({ ...places, of }, offsets.slice(0, copied), deadline),
      this.reader(priority).readToDeliver(offsets.slice(copied), deadline),
    ]);
    if (originals.every(isIntact)) return copies.concat(originals);
    // They may have been copied, and their bucket deleted, since the ledger was read.
    await this.ledger.read(deadline);
    return this.#copied(places) > copied ? this.read(places, deadline) : copies.concat(originals);
  }

  /** The head of a backlog that has been handed out. */
  async head({ group, of, priority, first }: GroupBacklog, deadline: Deadline): Promise<StoredMessage> {
    return (await this.read({ group, of, priority, offsets: [first] }, deadline))[0] as StoredMessage;
  }

  cachedHead({ group, priority, first }: GroupBacklog): StoredMessage | undefined {
    return this.cached({ group, priority, offsets: [first] })?.[0];
  }

  /** How many of some offsets lie in the part of the log that has been copied. */
  #copied({ priority, offsets }: Places): number {
    const copiedTo = this.ledger.last?.copiedTo[priority] ?? 0;
    const first = offsets.findIndex((offset) => offset >= copiedTo);
    return first === -1 ? offsets.length : first;
  }
}

export function partitionsOf(queue: QueueMetadata): Partition[] {
  return Array.from({ length: queue.settings.partitions }, (_, index) => new Partition(queue, index));
}
