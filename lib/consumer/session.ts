import { setMaxListeners } from 'node:events';
import { BucketlineError } from '../core/errors.ts';
import type { QueueMetadata } from '../storage/queue-metadata.ts';
import type { Session } from '../zookeeper/index.ts';

export function leaseLost(): BucketlineError {
  return new BucketlineError('LEASE_LOST', 'The lease is lost, and another consumer may have the message now.');
}

/** A consumer's right to write a queue's ledgers. It lasts no longer than one ZooKeeper session. */
export class ConsumerSession {
  readonly zookeeper: Session;
  /** The id of a worker's presence znode. A request for leases has none, so its leases end at a deadline. */
  readonly workerId: string | undefined;
  /** Aborted when the consumer will no longer wait for a handler, a read or a background task. */
  readonly signal: AbortSignal;
  readonly #queue: QueueMetadata;
  readonly #controller = new AbortController();
  #stalledAt = -Infinity;
  #ended = false;

  constructor(queue: QueueMetadata, zookeeper: Session, workerId?: string) {
    this.zookeeper = zookeeper;
    this.workerId = workerId;
    this.signal = this.#controller.signal;
    this.#queue = queue;
    setMaxListeners(0, this.signal);
  }

  /** Says that ZooKeeper has just been slow to answer, which the connection itself may not have noticed. */
  noteStall(): void {
    this.#stalledAt = performance.now();
  }

  /** How long ago ZooKeeper was last out of reach. */
  get sinceOutageMs(): number {
    return performance.now() - Math.max(this.#stalledAt, this.zookeeper.unreachableAt);
  }

  /** Looks at the clock, so after a freeze it notices at once that the session is over. */
  alive(): boolean {
    if (!this.#ended && (this.#queue.deleted || !this.zookeeper.alive())) this.end();
    return !this.#ended;
  }

  /** Stops waiting for anything but the ledger, so that what is held can still be handed back. */
  abort(reason: BucketlineError): void {
    this.#controller.abort(reason);
  }

  /** Ends the session, because the presence is gone or it can no longer be known what the consumer holds. */
  end(): void {
    this.#ended = true;
    this.abort(leaseLost());
  }
}
