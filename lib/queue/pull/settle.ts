import { timingSafeEqual } from 'node:crypto';
import { BucketlineError, messageOf } from '../../errors.ts';
import type { Wait } from '../../wait.ts';
import { extend } from '../ledger/intervene.ts';
import { type Change, type Lag, type Lease, type Ledger, lagName } from '../ledger/ledger.ts';
import { type Outcome, settle } from '../ledger/settle.ts';
import type { MessageHeader } from '../log/segment.ts';
import type { FailOptions } from '../options.ts';
import type { Partition } from '../partition.ts';
import { defer, deferrable, retireExhausted } from '../retire.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { LeasedMessage } from '../types.ts';

type Held = Lag & { lease: Lease };

export function leaseName(partition: Partition, owner: string): string {
  return `${partition.index}-${owner}`;
}

export async function ackLease(queue: StoredQueue, name: unknown, result: unknown): Promise<void> {
  const lease = new PulledLease(queue, name);
  const { fanIn } = await lease.header();
  // Before the acknowledgement, so that a crash between the two repeats an arrival and never loses one.
  if (fanIn) await queue.context.arrive(fanIn, { failed: false, result }, queue.wait());
  await lease.change((change, lag, now) => {
    settle(change, [{ ...outcomeOf(lag), finished: 1, next: lag.first + 1 }], queue.settings, {
      now,
      random: Math.random,
    });
  });
}

export async function failLease(queue: StoredQueue, name: unknown, options: FailOptions): Promise<void> {
  const lease = new PulledLease(queue, name);
  const { id, attempts: earlierAttempts } = await lease.header();
  const failure = { ...options, error: options.error ?? 'Its consumer failed it.', id, earlierAttempts };
  const { ledger, failed, now } = await lease.change((change, lag, now) => {
    settle(change, [{ ...outcomeOf(lag), failure }], queue.settings, { now, random: Math.random });
    return { ledger: change.ledger, failed: lagName(lag), now };
  });
  const own = (lag: Lag): boolean => lagName(lag) === failed;
  try {
    await retireExhausted(
      lease.partition,
      ledger.lags.filter((lag) => own(lag) && lag.state === 'exhausted'),
    );
    await defer(lease.partition, deferrable(lease.partition, ledger, now).filter(own));
  } catch (error) {
    // The failure is stored, and the next consumer or sweep does the rest.
    queue.context.logger.warn({ queue: queue.name, messageId: id, error: messageOf(error) }, 'A move was put off');
  }
}

export async function extendLease(queue: StoredQueue, name: unknown, leaseMs: number): Promise<Date> {
  const lease = new PulledLease(queue, name);
  await lease.held();
  return lease.change((change, lag) => {
    const deadline = queue.clock.latest() + leaseMs;
    extend(change, lag, deadline);
    return new Date(deadline);
  });
}

/** Gives their full time back to leases that a slow answer has half used up, and leaves out any that it has lost. */
export async function renewAged(
  queue: StoredQueue,
  messages: LeasedMessage[],
  leaseMs: number,
): Promise<LeasedMessage[]> {
  const isAged = ({ leaseExpiresAt }: LeasedMessage): boolean =>
    Number(leaseExpiresAt) - queue.clock.earliest() < leaseMs / 2;
  if (!messages.some(isAged)) return messages;
  const names = new Set(messages.map(({ lease }) => lease));
  const renew = async (partition: Partition): Promise<[name: string, deadline: number][]> => {
    if (![...names].some((name) => name.startsWith(leaseName(partition, '')))) return [];
    return partition.ledger.change(queue.wait(), (change) => {
      const deadline = queue.clock.latest() + leaseMs;
      return change.ledger.lags.flatMap((lag): [string, number][] => {
        const name = lag.lease && leaseName(partition, lag.lease.owner);
        if (!name || !names.has(name)) return [];
        extend(change, lag, deadline);
        return [[name, deadline]];
      });
    });
  };
  const deadlines = new Map((await Promise.all(queue.partitions.map(renew))).flat());
  return messages.flatMap((message) => {
    const deadline = deadlines.get(message.lease);
    return deadline === undefined ? [] : { ...message, leaseExpiresAt: new Date(deadline) };
  });
}

/** A lease by its name. Everything about it is in the ledger, so any process can settle it. */
class PulledLease {
  readonly partition: Partition;
  readonly #owner: Buffer;
  readonly #wait: Wait;

  constructor(queue: StoredQueue, name: unknown) {
    const [, index, owner] = /^(\d{1,2})-([0-9a-f]{24})$/.exec(typeof name === 'string' ? name : '') ?? [];
    const partition = queue.partitions[Number(index)];
    if (!partition || !owner) throw lost();
    this.partition = partition;
    this.#owner = Buffer.from(owner);
    this.#wait = queue.wait();
  }

  /** Reads fresh, since the lease may have been given through another server a moment ago. */
  async held(): Promise<Held> {
    const { queue, ledger } = this.partition;
    return this.#find((await ledger.read({ ...this.#wait, fresh: true })).ledger, await queue.now(this.#wait));
  }

  async header(): Promise<MessageHeader> {
    const lag = await this.held();
    return (await this.partition.log(lag.priority).reader.readOne(lag.first, this.#wait)).header;
  }

  async change<T>(edit: (change: Change, lag: Held, now: number) => T): Promise<T> {
    const { queue, ledger } = this.partition;
    return ledger.change(this.#wait, async (change) => {
      const now = await queue.now(this.#wait);
      return edit(change, this.#find(change.ledger, now), now);
    });
  }

  #find({ lags }: Ledger, now: number): Held {
    const lag = lags.find((lag): lag is Held => {
      return lag.lease?.pulled === true && timingSafeEqual(Buffer.from(lag.lease.owner), this.#owner);
    });
    if (!lag || lag.lease.deadline <= now) throw lost();
    return lag;
  }
}

function outcomeOf({ group, priority, first, lease }: Held): Outcome {
  return { group, priority, owner: lease.owner, token: lease.token, finished: 0, next: first };
}

function lost(): BucketlineError {
  return new BucketlineError('LEASE_LOST', 'The lease has run out, was settled already, or was never given.');
}
