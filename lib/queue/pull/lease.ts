import type * as z from 'zod';
import type { Session } from '../../zookeeper/index.ts';
import { newId } from '../layout.ts';
import type { Claim, Demand, Part } from '../ledger/claims.ts';
import type { Outcome } from '../ledger/settle.ts';
import { corruption, isIntact, type StoredMessage } from '../log/segment.ts';
import { readToDeliver, viewOf } from '../message.ts';
import type { leaseOptionsSchema } from '../options.ts';
import type { StoredQueue } from '../stored-queue.ts';
import type { LeasedMessage } from '../types.ts';
import type { Crew } from '../worker/crew.ts';
import { type Lane, shuffledLanes } from '../worker/lane.ts';
import { Slots } from '../worker/slots.ts';
import { leaseName, renewAged } from './settle.ts';

/** As base64 in JSON, this much still fits the response of a Lambda function. */
const BODY_BYTES = 3 * 1024 * 1024;
const URL_GRACE_MS = 60_000;
/** Once it holds a message it looks for more for this long at most, or for a tenth of the lease. */
const GATHER_MS = 1000;

type Options = z.output<typeof leaseOptionsSchema>;

/** Leases messages to a consumer that has no session, waiting for some as a worker would. */
export async function lease(queue: StoredQueue, options: Options): Promise<LeasedMessage[]> {
  const until = performance.now() + options.waitMs;
  for (;;) {
    const session = await queue.context.zookeeper.session(queue.wait(options.signal));
    const messages = await renewAged(queue, await new Poll(queue, session, options, until).run(), options.leaseMs);
    if (messages.length > 0 || options.signal?.aborted || performance.now() >= until) return messages;
  }
}

/** One request for leases. It has the same lanes as a worker, but gives its claims away. */
class Poll implements Crew {
  readonly id = undefined;
  readonly afterOutage = false;
  readonly session: Session;
  readonly slots: Slots;
  readonly signal: AbortSignal;
  readonly waits: boolean;
  readonly #queue: StoredQueue;
  readonly #options: Options;
  readonly #until: number;
  readonly #lanes: Lane[];
  readonly #messages: LeasedMessage[] = [];
  readonly #handBacks: (() => Promise<unknown>)[] = [];
  /** Its claims that were not damaged, and when it made the first of them. */
  #held = 0;
  #heldSince = 0;
  #pending = 0;
  #bodyBytes = 0;
  #error: unknown;
  #over = false;
  #evicted = false;

  constructor(queue: StoredQueue, session: Session, options: Options, until: number) {
    this.session = session;
    this.signal = session.signal;
    this.slots = new Slots(options.maxMessages);
    this.waits = options.waitMs > 0;
    this.#queue = queue;
    this.#options = options;
    this.#until = until;
    this.#lanes = shuffledLanes(queue, this);
  }

  async run(): Promise<LeasedMessage[]> {
    const ring = (): void => this.#ring();
    const signals = [this.session.signal, this.#options.signal];
    const timer = setTimeout(ring, Math.max(0, this.#until - performance.now()) + 2);
    for (const signal of signals) signal?.addEventListener('abort', ring);
    await Promise.all(this.#lanes.map((lane) => lane.run()));
    for (const signal of signals) signal?.removeEventListener('abort', ring);
    clearTimeout(timer);
    if (this.#queue.deleted) await this.#queue.reload(this.#queue.wait());
    if (this.#error && this.#messages.length === 0) throw this.#error;
    return this.#messages.sort((a, b) => b.priority - a.priority || a.fencingToken - b.fencingToken);
  }

  alive(): boolean {
    return !this.#evicted && !this.#queue.deleted && this.session.alive();
  }

  evict(): void {
    this.#evicted = true;
    this.#ring();
  }

  /** It stops in time even if it keeps losing races to busy workers, and so never comes to rest. */
  wants(): boolean {
    const { signal, leaseMs } = this.#options;
    const claimUntil =
      this.#held > 0
        ? this.#heldSince + Math.min(GATHER_MS, leaseMs / 10)
        : this.#until + this.#queue.context.timeoutMs;
    return !this.#over && !signal?.aborted && this.#bodyBytes < BODY_BYTES && performance.now() < claimUntil;
  }

  /** The owner is a new secret for each lease, which is what makes its name impossible to forge. */
  demand(batches: number): Demand {
    const deadline = this.#queue.clock.latest() + this.#options.leaseMs;
    return { batches, size: 1, suspects: batches, terms: () => ({ owner: newId(), deadline, pulled: true }) };
  }

  reserve(_lane: Lane, claims: Claim[]): void {
    this.slots.take(claims.length);
    this.#pending += claims.length;
  }

  cancel(_lane: Lane, claims: Claim[]): void {
    this.slots.give(claims.length);
    this.#pending -= claims.length;
  }

  start(lane: Lane, claims: Claim[]): void {
    for (const claim of claims) {
      if (this.#held++ === 0) this.#heldSince = performance.now();
      void this.#hand(lane, claim, claim.parts[0] as Part).then(() => {
        this.#pending--;
        this.turned();
      });
    }
  }

  review(): void {}

  turned(): void {
    if (this.#over || this.#pending > 0) return;
    const looked = this.slots.full || this.#lanes.every((lane) => lane.quiet);
    const answerable = this.#messages.length > 0 || this.#error !== undefined || performance.now() >= this.#until;
    if (this.wants() && !(looked && answerable)) return;
    this.#over = true;
    // Nobody is there to take them, and they need not wait out their leases.
    if (this.#options.signal?.aborted) {
      this.#messages.length = 0;
      for (const handBack of this.#handBacks) void handBack();
    }
    for (const lane of this.#lanes) lane.close();
  }

  trouble(error: unknown): void {
    if (this.session.alive()) this.#error = error;
  }

  #ring(): void {
    for (const lane of this.#lanes) lane.ring();
  }

  async #hand(
    lane: Lane,
    { owner, token, deadline }: Claim,
    { group, priority, offsets, attempt }: Part,
  ): Promise<void> {
    const queue = this.#queue;
    const next = offsets[0] ?? 0;
    const unfinished: Outcome = { group, priority, owner, token, finished: 0, next };
    const handBack = (): Promise<unknown> => lane.report(unfinished);
    try {
      const [stored] = (await readToDeliver(lane.partition.log(priority), offsets, queue.wait())) as [StoredMessage];
      const { header } = stored;
      if (!isIntact(stored)) {
        const { code, message } = corruption(header);
        await lane.report({ ...unfinished, failure: { id: header.id, error: `${code}: ${message}`, permanent: true } });
        this.slots.give(1);
        this.#held--;
        return this.#ring();
      }
      this.#bodyBytes += stored.body.length;
      if (this.#bodyBytes > BODY_BYTES) return void (await handBack());
      const large = queue.objects.bodyOf(header);
      const url = { expiresInMs: this.#options.leaseMs + URL_GRACE_MS, contentType: header.contentType };
      this.#messages.push({
        ...viewOf(queue, priority, stored),
        lease: leaseName(lane.partition, owner),
        leaseExpiresAt: new Date(deadline),
        attempt: (header.attempts ?? 0) + attempt,
        fencingToken: token,
        fanIn: header.fanIn,
        bodyUrl: large && (await queue.context.payloads.presignDownload(large.key, url)),
      });
      this.#handBacks.push(handBack);
    } catch (error) {
      lane.rest(error);
      await handBack();
    }
  }
}
