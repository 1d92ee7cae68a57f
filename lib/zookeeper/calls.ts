import { DEFAULT_TIMEOUT_MS, type Deadline } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { Deadlines, type Waiting } from './deadlines.ts';
import { type Channel, Link, type LinkEvents } from './link.ts';
import type { Settings } from './settings.ts';
import type { CommitOptions, Session } from './types.ts';

interface Call extends Waiting {
  session: Session | undefined;
  start(channel: Channel): void;
}

/** The same wait with its deadline fixed, for a call that has several steps. */
export function pinned({ endsAt, signal }: Deadline = {}): Deadline & { endsAt: number } {
  return { endsAt: endsAt ?? performance.now() + DEFAULT_TIMEOUT_MS, signal };
}

/** Holds calls until there is a connection, starts them in order, and ends each one on time. */
export class Calls {
  readonly #link: Link;
  readonly #servers: string;
  readonly #deadlines = new Deadlines();
  readonly #held = new Set<Call>();
  #closed = false;

  constructor(settings: Settings, events: Pick<LinkEvents, 'disconnected' | 'sessionLost' | 'changed'>) {
    this.#servers = settings.servers.map(({ address }) => address).join(',');
    this.#link = new Link(settings, {
      ...events,
      wanted: () => this.#held.size > 0,
      connected: () => this.#release(),
      sessionLost: () => {
        for (const call of this.#held) if (call.session) call.giveUp();
        events.sessionLost();
      },
    });
  }

  /**
   * Calls `send` at most once, and at once if there is a connection. If the wait ends first it throws, and `send` is
   * never called. If the wait ends while `send` is at work, the result is `undefined`.
   */
  attempt<T>(options: CommitOptions, send: (channel: Channel) => Promise<T>): Promise<T | undefined> {
    return new Promise((resolve, reject) => {
      const { endsAt, signal } = pinned(options);
      const { session } = options;
      const channel = this.#link.live();
      if (this.#over(endsAt, signal) || (session && !session.alive())) throw this.#failure(signal, session);

      let started = false;
      const call: Call = {
        endsAt,
        signal,
        session,
        start: (live) => {
          started = true;
          this.#settle(call, send(live), resolve, reject);
        },
        giveUp: () => {
          this.#held.delete(call);
          this.#deadlines.delete(call);
          if (started) resolve(undefined);
          else reject(this.#failure(signal, session));
        },
      };
      this.#deadlines.add(call);
      if (channel) {
        this.#start(call, channel);
      } else {
        this.#held.add(call);
        this.#link.connect();
      }
    });
  }

  /** Waits for work that others share, for no longer than this caller may. */
  join<T>(deadline: Deadline, work: () => Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const { endsAt, signal } = pinned(deadline);
      if (this.#over(endsAt, signal)) throw this.#failure(signal);
      const waiting = { endsAt, signal, giveUp: () => reject(this.#failure(signal)) };
      this.#deadlines.add(waiting);
      this.#settle(waiting, work(), resolve, reject);
    });
  }

  assertOpen(): void {
    if (this.#closed) throw this.#failure();
  }

  close(): Promise<void> {
    this.#closed = true;
    this.#deadlines.close();
    return this.#link.close();
  }

  #release(): void {
    for (const call of this.#held) {
      const channel = this.#link.live();
      if (!channel) return;
      this.#held.delete(call);
      if (this.#over(call.endsAt, call.signal)) call.giveUp();
      else this.#start(call, channel);
    }
  }

  #start(call: Call, channel: Channel): void {
    if (call.session && call.session !== channel.session) call.giveUp();
    else call.start(channel);
  }

  #settle<T>(waiting: Waiting, work: Promise<T>, resolve: (value: T) => void, reject: (error: unknown) => void): void {
    work.then(
      (value) => {
        this.#deadlines.delete(waiting);
        resolve(value);
      },
      (error) => {
        this.#deadlines.delete(waiting);
        reject(error);
      },
    );
  }

  #over(endsAt: number, signal: AbortSignal | undefined): boolean {
    return this.#closed || signal?.aborted || endsAt <= performance.now();
  }

  #failure(signal?: AbortSignal, session?: Session): unknown {
    if (signal?.aborted) return signal.reason;
    if (this.#closed) {
      return new BucketlineError('UNAVAILABLE', `The connection to ZooKeeper at ${this.#servers} has been closed.`);
    }
    if (session?.signal.aborted) return session.signal.reason;
    const channel = this.#link.live();
    if (session && channel && session !== channel.session) {
      return new BucketlineError('LEASE_LOST', `ZooKeeper session ${session.id} belongs to another connection.`);
    }
    const cause = this.#link.trouble ? ` (${this.#link.trouble})` : '';
    return new BucketlineError(
      'UNAVAILABLE',
      `ZooKeeper at ${this.#servers} did not answer in time${cause}. Check that it is running and can be reached.`,
    );
  }
}
