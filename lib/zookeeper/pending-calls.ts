import { onAbort } from '../core/abort.ts';
import { DEFAULT_TIMEOUT_MS, type Deadline } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import type { ZooKeeperConfig } from './config.ts';
import { Connector, type ConnectorEvents, type SessionConnection } from './connector.ts';
import type { CommitOptions } from './types.ts';

interface PendingCall extends CommitOptions {
  endsAt: number;
  send(current: SessionConnection): void;
  giveUp(): void;
}

/** Deadlines that lie close together are served by one check. */
const MIN_CHECK_MS = 2;
const MAX_CHECK_MS = 500;
/** A check that is this late shows that the process was blocked or frozen. */
const STALL_MS = 300;

/** The same wait with its deadline fixed, for a call that has several steps. */
export function pinned({ endsAt, signal }: Deadline = {}): Deadline & { endsAt: number } {
  return { endsAt: endsAt ?? performance.now() + DEFAULT_TIMEOUT_MS, signal };
}

/**
 * Holds calls until there is a connection, sends them in order, and ends each one on time. However many there are, they
 * share one timer, and one listener for each distinct signal.
 */
export class PendingCalls {
  closed = false;
  readonly #connector: Connector;
  readonly #servers: string;
  readonly #all = new Set<PendingCall>();
  readonly #unsent = new Set<PendingCall>();
  readonly #bySignal = new Map<AbortSignal, { calls: Set<PendingCall>; listener: Disposable | undefined }>();
  /** This timer is what keeps the process alive. The sockets and their own timers do not. */
  #timer: NodeJS.Timeout | undefined;
  #exitsOnIdle = false;
  #checkAt = Infinity;
  #awakeAt = performance.now();
  /** Deadlines that fall between these times are put off to the later one. */
  #grace = { from: 0, until: 0 };

  constructor(config: ZooKeeperConfig, events: Pick<ConnectorEvents, 'disconnected' | 'sessionLost' | 'changed'>) {
    this.#servers = config.servers.map(({ address }) => address).join(',');
    this.#connector = new Connector(config, {
      ...events,
      wanted: () => this.#unsent.size > 0,
      connected: () => this.#sendUnsent(),
      sessionLost: () => {
        for (const call of this.#unsent) if (call.session) call.giveUp();
        events.sessionLost();
      },
    });
  }

  /**
   * Calls `send` at most once, and at once if there is a connection. If the wait ends first it throws, and `send` is
   * never called. If the wait ends while `send` is at work, the result is `undefined`.
   */
  attempt<T>(options: CommitOptions, send: (current: SessionConnection) => Promise<T>): Promise<T | undefined> {
    return new Promise((resolve, reject) => {
      const { endsAt, signal } = pinned(options);
      let sent = false;
      const call: PendingCall = {
        endsAt,
        signal,
        session: options.session,
        send: (current) => {
          if (call.session && call.session !== current.session) return call.giveUp();
          sent = true;
          send(current).then(
            (value) => this.#remove(call) && resolve(value),
            (error) => this.#remove(call) && reject(error),
          );
        },
        giveUp: () => this.#remove(call) && (sent ? resolve(undefined) : reject(this.#failure(call, true))),
      };
      const current = this.#connector.live();
      if (this.#isOver(call) || call.session?.alive() === false) throw this.#failure(call, false);
      this.#add(call);
      if (current) return call.send(current);
      this.#unsent.add(call);
      this.#connector.connect();
    });
  }

  allowExitOnIdle(): void {
    this.#exitsOnIdle = true;
    this.#keepProcessAlive();
  }

  afterStalls(endsAt: number): number {
    this.#now();
    return this.#endOf({ endsAt });
  }

  close(): Promise<void> {
    this.closed = true;
    clearTimeout(this.#timer);
    for (const call of this.#all) call.giveUp();
    return this.#connector.close();
  }

  #sendUnsent(): void {
    for (const call of this.#unsent) {
      const current = this.#connector.live();
      if (!current) return;
      this.#unsent.delete(call);
      if (this.#isOver(call)) call.giveUp();
      else call.send(current);
    }
  }

  #add(call: PendingCall): void {
    const { endsAt, signal } = call;
    this.#all.add(call);
    this.#keepProcessAlive();
    const checkAt = Math.min(endsAt, this.#awakeAt + MAX_CHECK_MS);
    if (checkAt < this.#checkAt) this.#scheduleCheck(checkAt);
    if (!signal || this.#bySignal.get(signal)?.calls.add(call)) return;
    const calls = new Set([call]);
    const listener = onAbort(signal, () => {
      for (const each of calls) each.giveUp();
      this.#bySignal.delete(signal);
    });
    this.#bySignal.set(signal, { calls, listener });
  }

  /** Says whether the call was still pending. */
  #remove(call: PendingCall): boolean {
    const shared = call.signal && this.#bySignal.get(call.signal);
    // A session's own signal keeps its listener, since a worker's next write would only add it again.
    if (shared?.calls.delete(call) && shared.calls.size === 0 && call.signal !== call.session?.signal) {
      this.#bySignal.delete(call.signal as AbortSignal);
      shared.listener?.[Symbol.dispose]();
    }
    this.#unsent.delete(call);
    const wasPending = this.#all.delete(call);
    this.#keepProcessAlive();
    return wasPending;
  }

  #keepProcessAlive(): void {
    if (this.#exitsOnIdle && this.#all.size === 0) this.#timer?.unref();
    else this.#timer?.ref();
  }

  #scheduleCheck(endsAt: number): void {
    clearTimeout(this.#timer);
    this.#checkAt = endsAt;
    const delayMs = Math.max(MIN_CHECK_MS, endsAt - performance.now());
    // The check runs after the sockets are read, so that a reply that has already arrived still counts.
    this.#timer = setTimeout(() => setImmediate(() => this.#check()), delayMs);
    this.#keepProcessAlive();
  }

  #check(): void {
    const now = this.#now();
    let next = now + MAX_CHECK_MS;
    for (const call of this.#all) {
      if (this.#endOf(call) <= now) call.giveUp();
      else next = Math.min(next, this.#endOf(call));
    }
    if (!this.closed) this.#scheduleCheck(next);
  }

  /** Gives the time, and notices a stall. ZooKeeper is not to blame for one, so calls get its length back, up to a limit. */
  #now(): number {
    const now = performance.now();
    if (now - Math.max(this.#awakeAt, this.#checkAt) > STALL_MS) {
      const unusedMs = Math.max(0, this.#grace.until - this.#awakeAt);
      const until = now + Math.min(unusedMs + now - this.#awakeAt, DEFAULT_TIMEOUT_MS);
      this.#grace = { from: unusedMs > 0 ? this.#grace.from : this.#awakeAt, until };
    }
    this.#awakeAt = now;
    return now;
  }

  #endOf({ endsAt }: { endsAt: number }): number {
    return endsAt > this.#grace.from ? Math.max(endsAt, this.#grace.until) : endsAt;
  }

  #isOver(call: PendingCall): boolean {
    return this.closed || call.signal?.aborted || this.#now() >= this.#endOf(call);
  }

  #failure({ signal, session }: PendingCall, waitedToConnect: boolean): unknown {
    if (signal?.aborted) return signal.reason;
    if (this.closed) {
      return new BucketlineError('UNAVAILABLE', `The connection to ZooKeeper at ${this.#servers} has been closed.`);
    }
    if (session?.signal.aborted) return session.signal.reason;
    const current = this.#connector.live();
    if (session && current && session !== current.session) {
      return new BucketlineError('LEASE_LOST', `ZooKeeper session ${session.id} belongs to another connection.`);
    }
    if (current || !(waitedToConnect || this.#connector.lastFailure)) {
      const advice =
        "The server may be slow, or the call's other steps may have taken the time. Try again, or raise timeoutMs.";
      return new BucketlineError('UNAVAILABLE', `A call ran out of time at ZooKeeper ${this.#servers}. ${advice}`);
    }
    const cause = this.#connector.lastFailure ? ` (${this.#connector.lastFailure})` : '';
    return new BucketlineError(
      'UNAVAILABLE',
      `ZooKeeper at ${this.#servers} did not answer in time${cause}. Check that it is running and can be reached.`,
    );
  }
}
