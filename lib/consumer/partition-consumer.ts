import type { Deadline } from '../core/deadline.ts';
import { sleep } from '../core/deadline.ts';
import { hasCode } from '../core/errors.ts';
import { Notifier, REREAD_MS } from '../core/notifier.ts';
import { sum } from '../core/sum.ts';
import type { Claimed } from '../ledger/claim.ts';
import { claim } from '../ledger/claim.ts';
import type { Claim, Demand } from '../ledger/claim-builder.ts';
import { confirmGroupStarts } from '../ledger/group-limits.ts';
import type { Change, Ledger } from '../ledger/ledger.ts';
import { beginChange, groupOf, nextChange } from '../ledger/ledger.ts';
import { park } from '../ledger/parking.ts';
import type { Partition } from '../ledger/partition.ts';
import { hasQueueLimits, holdQueue, leasedIn, type UsageSnapshot } from '../ledger/queue-limits.ts';
import { START_WITHIN_MS, type StartReport } from '../ledger/rates.ts';
import type { Expiry, LostLease, Moment, Outcome, Verdict } from '../ledger/settle.ts';
import { expire, returnLostLeases, settle } from '../ledger/settle.ts';
import type { LedgerSnapshot } from '../ledger/store.ts';
import type { Op } from '../zookeeper/index.ts';
import { BackgroundTasks } from './background-tasks.ts';
import type { DeadWorkers } from './dead-workers.ts';
import type { ConsumerEvent, Decision } from './decide.ts';
import { decide, INITIAL_STATE, lowestStartable, mayClaim } from './decide.ts';
import type { Endings } from './endings.ts';
import type { IdleList } from './idle-list.ts';
import type { PartitionSnapshot } from './partition-watcher.ts';
import { PartitionWatcher } from './partition-watcher.ts';
import { writeAsConsumer } from './presence.ts';
import type { Admitted, QueueLimiter } from './queue-limiter.ts';
import type { ConsumerSession } from './session.ts';
import type { Slots } from './slots.ts';
import { TIMING } from './timing.ts';

/** What the engine works for: a worker during one session, or the requests for leases of one process. */
export interface Receiver {
  /** Whether it takes new messages. Once it does not and nothing is running, the engine stops. */
  accepting(): boolean;
  /** What it wants for so many free slots, and the terms of the leases. */
  demand(slots: number, partition: number): Demand;
  /** Is called while the claim is being written. The task runs only if the write succeeds, and must free its slot. */
  taskFor(claim: Claim, source: PartitionConsumer): Task;
  /** Is shown each ledger in which someone else may have ended its leases. */
  review?(source: PartitionConsumer, ledger: Ledger): void;
  /** A turn is over. Each partition has been searched to its end since that time, on the clock of `performance.now()`. */
  onSearched?(since: number): void;
  /** No task is running. `searched` says that no partition has anything more to claim. */
  onIdle(searched: boolean): void;
  onError(error: unknown): void;
}

export interface Task {
  /** Does what it can without side effects while the claim is still being written. */
  prepare?(): void;
  /** Hears that the claim was not stored, and that its slot is free again. */
  cancel?(): void;
  /** Hears that the claim is stored, if a rate limit keeps `run` from following at once. */
  postpone?(): void;
  run(onEnd: () => void): void;
}

export interface ConsumerOptions {
  session: ConsumerSession;
  slots: Slots;
  receiver: Receiver;
  /** Whether it stays when there is no work, and so joins the idle lists. */
  waits: boolean;
}

/** When a claim's messages started. Those that a request is about to answer with start once the report is stored. */
type StartTime = number | 'never' | 'once-stored';

/** What the loops of one consumer share. */
export interface SharedParts {
  endings: Endings;
  deadWorkers: DeadWorkers;
  limiter: QueueLimiter;
  afterTurn(claimed: boolean): void;
  /** Leaves the idle list of every partition, and has each loop join again when it next finds no work. */
  leaveIdleLists(): Promise<void>;
}

/** Until exhausted messages are retired, every write carries them and the cache keeps them. So claims wait at these bounds. */
const EXHAUSTED_AT_ONCE = { messages: 500, bytes: 4 * 1024 * 1024 };
const NOTHING_CLAIMED: Claimed = { claims: [], loads: [], more: false, limited: false, paced: false };

/** The loop of one consumer in one partition. Each turn stores its outcomes and its next claims in one write. */
export class PartitionConsumer {
  readonly partition: Partition;
  /** Its tasks, counting those whose claims are being written. */
  tasks = 0;
  /** After a turn that found nothing to do: the time until which there will be nothing, unless the queue is written. */
  quietUntil: number | undefined;
  /** When its last turn began, if that left nothing to claim. */
  searchedAt = -Infinity;

  readonly #options: ConsumerOptions;
  readonly #shared: SharedParts;
  readonly #notifier = new Notifier();
  readonly #watcher: PartitionWatcher;
  readonly #background: BackgroundTasks;
  readonly #reports: { outcome: Outcome; onVerdict(verdict: Verdict): void }[] = [];
  /** The starts that the rate limits have yet to hear of. */
  readonly #starts: (Omit<StartReport, 'at'> & { at: StartTime })[] = [];
  /** Its last search was cut short by the queue's limits. */
  #limited = false;
  /** The longest hold of the whole queue that an outcome has asked for, until it is stored. */
  #queueHoldMs = 0;
  #state = INITIAL_STATE;
  /** Since when the lower priorities have waited for due messages of a higher one to be moved. */
  #held: { since: number; logsVersion: number | undefined } | undefined;
  /** Isolated suspects wait until then, so that the other suspects of every partition start first. */
  #isolatedFrom = 0;
  #turnStartedAt = 0;
  /** When it last applied the ledger's rules, in ZooKeeper's time. */
  #appliedAt = 0;
  /** What `searchedAt` becomes if this turn leaves nothing to claim. */
  #searchingSince = 0;
  #phase: 'running' | 'closing' | 'over' = 'running';

  constructor(partition: Partition, options: ConsumerOptions, shared: SharedParts) {
    this.partition = partition;
    this.#options = options;
    this.#shared = shared;
    this.#watcher = new PartitionWatcher(partition, options.session, this.#notifier);
    this.#background = new BackgroundTasks(partition, shared.endings, options.session, {
      moved: () => this.#watcher.invalidate(),
      loaded: () => this.wake(),
      moveFailed: (error) => options.receiver.onError(error),
      loadFailed: (error) => this.backOff(error),
    });
  }

  /** It found nothing to claim or met an error, and has heard of nothing since. */
  get idle(): boolean {
    return this.#state.idle && !this.#notifier.pending && !this.#background.busy;
  }

  get idleList(): IdleList {
    return this.#watcher.idleList;
  }

  wake(): void {
    this.#notifier.notify();
  }

  /** Has the next write carry an outcome. If the session ends first, the outcome is refused. */
  report(outcome: Outcome, onVerdict: (verdict: Verdict) => void): void {
    if (this.#phase === 'over') queueMicrotask(() => onVerdict('refused'));
    else this.#reports.push({ outcome, onVerdict });
    if (outcome.hold?.scope === 'queue') this.#queueHoldMs = Math.max(this.#queueHoldMs, outcome.hold.delayMs);
    this.wake();
  }

  /** Tells the rate limits when a claim started, if they have counted it. */
  reportStart({ reservation, parts }: Claim, at: StartTime): void {
    if (!reservation) return;
    const { rateLimit, groupRateLimit } = reservation;
    const perMs = Math.min(rateLimit?.perMs ?? Infinity, groupRateLimit?.perMs ?? Infinity);
    this.#starts.push({ ...reservation, at, messages: parts.map((part) => [groupOf(part), part.offsets.length]) });
    this.#notifier.notifyIn(Math.min(TIMING.startReportMs, perMs / 4));
  }

  /** Hears that the queue's limits will have room, and wakes for it if it has the turn or needs a place in the line. */
  offerRoom(inMs: number, waiting: number[]): void {
    const place = waiting.indexOf(this.partition.index);
    if (this.idleList.watching === 'none' || !(place === 0 || (place === -1 && this.#limited))) return;
    const delayMs = inMs + (this.idleList.second ? TIMING.standbyDelayMs : 0);
    if (delayMs > 0) this.#notifier.notifyIn(delayMs);
    else {
      // A search that found no room, or is about to say so, no longer shows that there is nothing to claim.
      this.searchedAt = -Infinity;
      this.#searchingSince = -Infinity;
      this.wake();
    }
  }

  /** Claims nothing for a while, because a store has failed. */
  backOff(error: unknown): void {
    void this.#handle({ type: 'failed' });
    this.#options.receiver.onError(error);
  }

  /** Makes `run` return once the outcomes are written and the background moves are done. */
  close(): void {
    if (this.#phase !== 'running') return;
    this.#phase = 'closing';
    this.#background.close();
    this.wake();
  }

  async run(): Promise<void> {
    const { session, slots } = this.#options;
    while (session.alive()) {
      if (this.#state.idle) this.#state = { ...this.#state, idle: false };
      this.#turnStartedAt = performance.now();
      this.#searchingSince = this.#turnStartedAt;
      let claimed = false;
      try {
        claimed = await this.#turn();
      } catch (error) {
        this.backOff(error);
        this.#watcher.forget();
        slots.served(this);
        if (this.#phase === 'closing' && !hasCode(error, 'UNAVAILABLE')) break;
      }
      this.#noteSlowTurn();
      const searched = this.#state.idle && !this.#background.busy && !this.#watcher.invalidated;
      this.searchedAt = searched ? this.#searchingSince : -Infinity;
      // While this partition is losing races, a second one that tried for the same slot would only lose more.
      if (this.#state.conflicts === 0) slots.offer();
      this.#shared.afterTurn(claimed);
      if (this.#phase === 'closing' && this.#unwritten === 0 && !this.#background.moving) break;
      this.#notifier.notifyIn(this.#watcher.watching === 'none' ? TIMING.standbyRereadMs : REREAD_MS);
      await this.#notifier.wait();
    }
    this.#phase = 'over';
    this.#background.close();
    for (const { onVerdict } of this.#reports.splice(0)) onVerdict('refused');
    this.#notifier.close();
    slots.served(this);
    await this.#watcher.close();
  }

  get #unwritten(): number {
    return this.#reports.length + this.#starts.length;
  }

  /** Gives whether it claimed anything. */
  async #turn(): Promise<boolean> {
    const { session, slots, receiver, waits } = this.#options;
    const { queue, lostLeases } = this.partition;
    const watcher = this.#watcher;
    // An outcome is still worth storing after the consumer has stopped waiting for its handlers.
    const deadline = queue.deadline(this.#unwritten > 0 ? session.zookeeper.signal : session.signal);

    if (this.#phase === 'running') await watcher.refreshSettings(deadline);
    const { look } = await this.#handle({
      type: 'woke',
      hasWork: this.#unwritten + lostLeases.size > 0 || this.#room() > 0,
      reviewDue: watcher.invalidated,
      accepting: receiver.accepting(),
      listed: this.idleList.joined,
    });
    if (!look) {
      const reader = watcher.watching !== 'none' && receiver.accepting() ? this.#background.readingAhead : undefined;
      reader?.prefetchTo(await watcher.endOf(reader.log, deadline));
      return false;
    }

    const { losing } = this.partition.ledger;
    if (losing) {
      await Promise.race([losing, sleep(TIMING.giveWayMs)]);
      watcher.forget();
    }
    const reported = this.#reports.length;
    if (this.#queueHoldMs > 0) await this.#holdQueue(deadline);
    const { version, settings } = queue;
    const snapshot = await watcher.look(reported > 0, deadline);
    if (snapshot.changedByOthers) receiver.review?.(this, snapshot.before.ledger);
    const suspectsHeld =
      snapshot.gone.length > 0 ? await this.#shared.deadWorkers.suspectsHeld(snapshot, deadline) : undefined;
    using usage = hasQueueLimits(settings) ? await this.#shared.limiter.acquire() : undefined;
    // A claim must follow the limits that its write will check, and a hold that one of its outcomes asks for.
    if (queue.version !== version || this.#queueHoldMs > 0) {
      this.wake();
      return false;
    }
    if (suspectsHeld?.size) this.#isolatedFrom = performance.now() + TIMING.isolatedWaitMs;
    const isolatedWaitMs = this.#isolatedFrom - performance.now();
    this.#noteSlowTurn();
    const room = this.#room();
    const lost = [...lostLeases];
    const suspendedMs = Math.max(
      queue.suspendedUntil('consumers') - snapshot.now,
      this.#foldingMs(snapshot.before.ledger, deadline),
    );
    const heldUntil = queue.record.heldUntil ?? 0;
    const started = this.#starts.length;
    const { change, verdicts, expiries, claimed, admitted } = this.#applyRules(
      snapshot,
      usage,
      this.#reports.slice(0, snapshot.unguarded ? reported : undefined).map(({ outcome }) => outcome),
      lost,
      suspectsHeld,
      suspendedMs > 0 || room === 0 || heldUntil > snapshot.now ? undefined : this.#demand(room, isolatedWaitMs > 0),
    );

    const { claims, loads, more, limited, paced } = claimed;
    const standsIn = claims.length > 0 && this.#standsIn(snapshot);
    const tasks = this.#reserve(claims);
    if (!admitted?.ops.length) usage?.[Symbol.dispose]();
    const won = !change.changed || (await this.#store(snapshot, change, expiries, claims, tasks, admitted?.ops));
    usage?.[Symbol.dispose]();
    if (!won) {
      await this.#handle({ type: 'conflict', tookMs: performance.now() - snapshot.readAt, random: Math.random() });
      return false;
    }

    // If this consumer's handler did not yield either, nobody would be watching, so it makes way for the next.
    if (standsIn) await this.#shared.leaveIdleLists();
    for (const lease of lost) lostLeases.delete(lease);
    if (started > 0) this.#starts.splice(0, started);
    this.#limited = limited;
    if (admitted && (admitted.usage !== usage?.usage || admitted.yieldMs > 0))
      this.#shared.limiter.offer(admitted.usage);
    if (room > 0) slots.served(this, claims.length > 0 ? snapshot.others : 0);
    // This partition may have more work, so queue it for the next free slot.
    if (room > 0 && room === claims.length) slots.enqueue(this);
    if (expiries.length > 0) receiver.review?.(this, change.ledger);
    const settled = this.#reports.splice(0, verdicts.length);
    // Listeners and handlers are the user's code, which must not run in the middle of a turn.
    void Promise.resolve().then(() => {
      for (const [index, { onVerdict }] of settled.entries()) onVerdict(verdicts[index] as Verdict);
      for (const [index, task] of tasks.entries()) this.#run(task, claims[index]?.reservation?.notBefore);
    });

    const timerDelayMs = this.idleList.second ? TIMING.standbyMoveDelayMs : 0;
    const movesTimers = receiver.accepting() && suspendedMs <= 0;
    const isFirst = timerDelayMs === 0 && watcher.watching !== 'none';
    this.#background.prefetchTimers(snapshot, waits && movesTimers && isFirst);
    const dueAt = this.#background.start(snapshot, change, loads, movesTimers ? timerDelayMs : Infinity);
    const nextAt = Math.min(
      dueAt,
      nextChange(change.ledger, snapshot.now),
      heldUntil > snapshot.now ? heldUntil : (admitted?.roomAt ?? Infinity),
    );
    // A worker's death would give the partition something to do with no write at all.
    const mayChange =
      change.ledger.backlogs.some(({ lease }) => lease && !lease.pulled) ||
      suspendedMs > 0 ||
      paced ||
      !movesTimers ||
      !!admitted?.yieldMs;
    this.quietUntil =
      room === 0 || change.changed || loads.length > 0 || more || mayChange || this.#background.busy
        ? undefined
        : nextAt;
    await this.#handle({
      type: 'stored',
      room,
      claims: claims.length,
      claimedIsolated: claims.some(({ suspects }) => suspects && suspects.limit < Infinity),
      more,
      loading: loads.length > 0,
      suspendedMs: Math.max(suspendedMs, isolatedWaitMs, admitted?.yieldMs ?? 0, paced ? TIMING.paceMs : 0),
      wrote: change.changed,
      outcomesLeft: this.#unwritten > 0,
      dueInMs: nextAt - snapshot.now,
      watching: watcher.watching,
      accepting: receiver.accepting(),
      listed: this.idleList.joined,
      waits,
    });
    return claims.length > 0;
  }

  #run(task: Task, notBefore: number | undefined): void {
    const waitMs = notBefore === undefined ? 0 : notBefore - this.partition.queue.clock.earliest();
    if (waitMs > 0) task.postpone?.();
    if (waitMs > 0) setTimeout(() => task.run(this.#taskEnded), Math.min(waitMs, START_WITHIN_MS));
    else task.run(this.#taskEnded);
  }

  /** The hold is stored before the outcome that asked for it, so that no consumer takes the message up again first. */
  async #holdQueue(deadline: Deadline): Promise<void> {
    const forMs = this.#queueHoldMs;
    await holdQueue(this.partition.queue, forMs, deadline);
    if (this.#queueHoldMs === forMs) this.#queueHoldMs = 0;
  }

  /** Asks `decide` what follows from an event, and does it. */
  async #handle(event: ConsumerEvent): Promise<Decision> {
    const { signal } = this.#options.session;
    const { idleList } = this;
    const decision = decide(this.#state, event, performance.now());
    this.#state = decision.state;
    if (decision.wakeInMs === 0) this.wake();
    else this.#notifier.notifyIn(decision.wakeInMs);
    if (decision.pauseMs) await sleep(decision.pauseMs, signal);
    if (decision.idleList) await idleList.leave();
    if (decision.idleList === 'join') await idleList.join(this.partition.queue.deadline(signal));
    return decision;
  }

  /** Whether it is the second watcher, and the first may have let work lie because its handler does not yield. */
  #standsIn({ others }: PartitionSnapshot): boolean {
    const othersMayBeBusy = others > 0 || this.partition.queue.settings.partitions > 1;
    return this.idleList.second && this.tasks === 0 && othersMayBeBusy;
  }

  /** How long to hold claims back because failures are being written faster than they can be moved to S3. */
  #foldingMs({ backlogs }: Ledger, deadline: Deadline): number {
    const table = this.partition.ledger.crowded;
    table?.folding.start();
    // The table learns from a snapshot that it has room again. If this read fails, so does the turn's next one.
    table?.snapshot(deadline).catch(() => {});
    const exhausted = backlogs.filter(({ state }) => state === 'exhausted');
    const isFull =
      exhausted.length >= EXHAUSTED_AT_ONCE.messages ||
      sum(exhausted, (backlog) => this.partition.cachedHead(backlog)?.body.length ?? 0) >= EXHAUSTED_AT_ONCE.bytes;
    return table || isFull ? TIMING.foldingMs : 0;
  }

  #noteSlowTurn(): void {
    if (performance.now() - this.#turnStartedAt > TIMING.outageMs) this.#options.session.noteStall();
  }

  /** How many slots this partition may fill now. */
  #room(): number {
    const { slots, receiver } = this.#options;
    if (mayClaim(this.#state, receiver.accepting())) return slots.available(this);
    slots.served(this);
    return 0;
  }

  #demand(room: number, withoutIsolated: boolean): Demand {
    const demand = this.#options.receiver.demand(room, this.partition.index);
    return withoutIsolated ? { ...demand, suspects: { count: Infinity, limit: Infinity } } : demand;
  }

  /** Settles this consumer's outcomes, ends the leases of those that are gone, and meets the demand. */
  #applyRules(
    { before, gone, ends, timers, logsVersion, now }: PartitionSnapshot,
    usage: UsageSnapshot | undefined,
    outcomes: Outcome[],
    lost: LostLease[],
    suspectsHeld: Moment['suspectsHeld'],
    demand: Demand | undefined,
  ): { claimed: Claimed; change: Change; verdicts: Verdict[]; expiries: Expiry[]; admitted: Admitted | undefined } {
    const { settings, record, clock } = this.partition.queue;
    const moment = { now, random: Math.random, outageAt: now - this.#options.session.sinceOutageMs, suspectsHeld };
    // The wait begins again for messages that were sent with no delay, and had to go through the timers.
    const since = this.#held && this.#held.logsVersion === logsVersion ? this.#held.since : now;
    const lowest = lowestStartable(timers, since);
    this.#held = lowest > 0 ? { since, logsVersion } : undefined;
    // Time spent idle does not move the horizon. A request for leases cannot wait, and so has none.
    const isWorker = this.#options.session.workerId !== undefined;
    const elapsedMs = isWorker ? Math.min(now - this.#appliedAt, 4 * TIMING.paceMs) : Infinity;
    const view = this.partition.view(before.ledger, ends, lowest, elapsedMs);
    this.#appliedAt = now;
    const change = beginChange(before.ledger);
    const verdicts = settle(change, outcomes, settings, moment);
    returnLostLeases(change, lost);
    const expiries = expire(change, (owner) => gone.includes(owner), settings, moment);
    const reports = this.#starts.map(({ at, ...report }) => {
      return { ...report, at: at === 'never' ? undefined : at === 'once-stored' ? clock.latest() : at };
    });
    confirmGroupStarts(change, reports);
    const search = (messages?: number): Claimed | undefined => {
      if (!demand || record.paused) return undefined;
      // A write has room for only so many failures. If claims did not wait for the rest, their leases would fill the ledger.
      if (verdicts.length < outcomes.length) return { ...NOTHING_CLAIMED, more: true };
      return claim(change, usage ? { ...demand, messages } : demand, view, settings, now);
    };
    const turn = {
      partition: this.partition.index,
      change,
      reports,
      leasedBefore: usage ? leasedIn(before.ledger) : 0,
      now,
    };
    const admitted = usage && this.#shared.limiter.admit(usage, turn, search);
    const claimed = (admitted ? admitted.claimed : search()) ?? NOTHING_CLAIMED;
    if (change.changed) park(change, settings, now);
    return { claimed, change, verdicts, expiries, admitted };
  }

  /** Takes the slots before the write, so that no other partition claims for them meanwhile. */
  #reserve(claims: Claim[]): Task[] {
    this.tasks += claims.length;
    return claims.map((claim) => {
      this.#options.slots.take(claim);
      return this.#options.receiver.taskFor(claim, this);
    });
  }

  /** Writes the change, and gives whether it won. If it did not, the claims' slots are free again. */
  async #store(
    snapshot: PartitionSnapshot,
    change: Change,
    expiries: Expiry[],
    claims: Claim[],
    tasks: Task[],
    usageOps: Op[] = [],
  ): Promise<boolean> {
    const { session, slots } = this.#options;
    let written: LedgerSnapshot | undefined;
    // Claims come highest priority first.
    const lowest = claims.at(-1)?.parts.at(-1)?.priority;
    const checks = lowest === undefined ? usageOps : snapshot.guardsAbove(lowest).concat(usageOps);
    this.#background.locate(snapshot, claims);
    const writing = writeAsConsumer(this.partition, session, snapshot.before, change, expiries, checks);
    let hasPrefetched = false;
    // By then the write is on its way, and there is nothing else to do until it is answered.
    const preparing = setImmediate(() => {
      hasPrefetched = this.#background.wasAlone;
      if (hasPrefetched) this.#background.prefetch(snapshot, claims);
      for (const task of tasks) task.prepare?.();
    });
    try {
      written = await writing;
    } finally {
      clearImmediate(preparing);
      if (!written) this.tasks -= claims.length;
      if (!written) for (const claim of claims) slots.give(claim);
      if (!written) for (const task of tasks) task.cancel?.();
    }
    this.#watcher.wrote(written);
    if (written && !hasPrefetched) this.#background.prefetch(snapshot, claims);
    return written !== undefined;
  }

  readonly #taskEnded = (): void => {
    if (--this.tasks === 0) this.#shared.afterTurn(false);
  };
}
