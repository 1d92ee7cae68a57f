import { timingSafeEqual } from 'node:crypto';
import type { Deadline } from '../core/deadline.ts';
import { BucketlineError, messageOf } from '../core/errors.ts';
import type { FailOptions } from '../core/options.ts';
import type { LeasedMessage } from '../core/types.ts';
import { extend } from '../ledger/intervene.ts';
import { backlogName, type Change, type GroupBacklog, type Lease, type Ledger } from '../ledger/ledger.ts';
import type { Partition } from '../ledger/partition.ts';
import { type Outcome, settle } from '../ledger/settle.ts';
import type { MessageHeader } from '../storage/segment.ts';
import type { Op } from '../zookeeper/index.ts';
import type { ConsumedQueue } from './consumer.ts';

type Held = GroupBacklog & { lease: Lease };

export function leaseName(partition: Partition, owner: string): string {
  return `${partition.index}-${owner}`;
}

export async function ackLease(
  { queue, partitions, endings }: ConsumedQueue,
  name: unknown,
  result: unknown,
): Promise<void> {
  const lease = new PulledLease(partitions, name);
  const ending = await endings.prepare(await lease.header(), { failed: false, result });
  await lease.change((change, backlog, now, ops) => {
    ops.push(...ending.ops);
    settle(change, [{ ...outcomeOf(backlog), finished: 1, next: backlog.first + 1 }], queue.settings, {
      now,
      random: Math.random,
    });
  });
  await ending.committed();
}

export async function failLease(
  { queue, partitions, endings }: ConsumedQueue,
  name: unknown,
  options: FailOptions,
): Promise<void> {
  const lease = new PulledLease(partitions, name);
  const { id, attempts: earlierAttempts } = await lease.header();
  const failure = { ...options, error: options.error ?? 'Its consumer failed it.', id, earlierAttempts };
  const { ledger, failed, now } = await lease.change((change, backlog, now) => {
    settle(change, [{ ...outcomeOf(backlog), failure }], queue.settings, { now, random: Math.random });
    return { ledger: change.ledger, failed: backlogName(backlog), now };
  });
  const own = (backlog: GroupBacklog): boolean => backlogName(backlog) === failed;
  try {
    await endings.retire(
      lease.partition,
      ledger.backlogs.filter((backlog) => own(backlog) && backlog.state === 'exhausted'),
    );
    await endings.defer(lease.partition, endings.deferrable(ledger, now).filter(own));
  } catch (error) {
    // The failure is stored, and the next consumer or sweep does the rest.
    queue.stores.logger.warn({ queue: queue.name, messageId: id, error: messageOf(error) }, 'A move was put off');
  }
}

export async function extendLease({ queue, partitions }: ConsumedQueue, name: unknown, leaseMs: number): Promise<Date> {
  const lease = new PulledLease(partitions, name);
  await lease.held();
  return lease.change((change, backlog) => {
    const deadline = queue.clock.latest() + leaseMs;
    extend(change, backlog, deadline);
    return new Date(deadline);
  });
}

/** Gives their full time back to leases that a slow answer has half used up, and leaves out any that it has lost. */
export async function renewAged(
  { queue, partitions }: ConsumedQueue,
  messages: LeasedMessage[],
  leaseMs: number,
): Promise<LeasedMessage[]> {
  const isAged = ({ leaseExpiresAt }: LeasedMessage): boolean =>
    Number(leaseExpiresAt) - queue.clock.earliest() < leaseMs / 2;
  if (!messages.some(isAged)) return messages;
  const names = new Set(messages.map(({ lease }) => lease));
  const renew = async (partition: Partition): Promise<[name: string, deadline: number][]> => {
    if (![...names].some((name) => name.startsWith(leaseName(partition, '')))) return [];
    return partition.ledger.change(queue.deadline(), (change) => {
      const deadline = queue.clock.latest() + leaseMs;
      return change.ledger.backlogs.flatMap((backlog): [string, number][] => {
        const name = backlog.lease && leaseName(partition, backlog.lease.owner);
        if (!name || !names.has(name)) return [];
        extend(change, backlog, deadline);
        return [[name, deadline]];
      });
    });
  };
  const deadlines = new Map((await Promise.all(partitions.map(renew))).flat());
  return messages.flatMap((message) => {
    const deadline = deadlines.get(message.lease);
    return deadline === undefined ? [] : { ...message, leaseExpiresAt: new Date(deadline) };
  });
}

/** A lease by its name. Everything about it is in the ledger, so any process can settle it. */
class PulledLease {
  readonly partition: Partition;
  readonly #owner: Buffer;
  readonly #deadline: Deadline;

  constructor(partitions: Partition[], name: unknown) {
    const [, index, owner] = /^(\d{1,2})-([0-9a-f]{24})$/.exec(typeof name === 'string' ? name : '') ?? [];
    const partition = partitions[Number(index)];
    if (!partition || !owner) throw lost();
    this.partition = partition;
    this.#owner = Buffer.from(owner);
    this.#deadline = partition.queue.deadline();
  }

  /** Reads fresh, since the lease may have been given through another server a moment ago. */
  async held(): Promise<Held> {
    const { queue, ledger } = this.partition;
    return this.#find((await ledger.read({ ...this.#deadline, fresh: true })).ledger, await queue.now(this.#deadline));
  }

  async header(): Promise<MessageHeader> {
    const backlog = await this.held();
    return (await this.partition.reader(backlog.priority).readOneToDeliver(backlog.first, this.#deadline)).header;
  }

  async change<T>(edit: (change: Change, backlog: Held, now: number, ops: Op[]) => T): Promise<T> {
    const { queue, ledger } = this.partition;
    return ledger.change(this.#deadline, async (change, ops) => {
      const now = await queue.now(this.#deadline);
      return edit(change, this.#find(change.ledger, now), now, ops);
    });
  }

  #find({ backlogs }: Ledger, now: number): Held {
    const backlog = backlogs.find((backlog): backlog is Held => {
      return backlog.lease?.pulled === true && timingSafeEqual(Buffer.from(backlog.lease.owner), this.#owner);
    });
    if (!backlog || backlog.lease.deadline <= now) throw lost();
    return backlog;
  }
}

function outcomeOf({ group, priority, first, lease }: Held): Outcome {
  return { group, priority, owner: lease.owner, token: lease.token, finished: 0, next: first };
}

function lost(): BucketlineError {
  return new BucketlineError('LEASE_LOST', 'The lease has run out, was settled already, or was never given.');
}
