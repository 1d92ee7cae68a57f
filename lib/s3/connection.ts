import type { Agent } from 'node:http';
import { setTimeout as delay } from 'node:timers/promises';
import { S3Client, type S3ClientConfig } from '@aws-sdk/client-s3';
import { onAbort } from '../core/abort.ts';
import { backOffMs } from '../core/back-off.ts';
import { DEFAULT_TIMEOUT_MS, type Deadline, sleep } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { MAX_TIMER_MS } from '../core/limits.ts';
import { Interrupted, isConnectionFailure, isTransient, s3Error } from './failures.ts';
import { Hedging } from './hedging.ts';

export type RequestKind = 'put' | 'get' | 'copy' | 'list' | 'delete' | 'head' | 'hedge';

export interface RequestAttempt {
  /** This is aborted when the attempt is given up. */
  signal: AbortSignal;
  /** Counts one request, and gives the SDK's options for it. */
  request(kind: RequestKind): { abortSignal: AbortSignal };
  /** Says that bytes are arriving, so that a long reply is not taken for a silent one. */
  progress(): void;
  /** It is a second try, beside one that is still on its way. */
  isHedge?: boolean;
}

type Work<T> = (attempt: RequestAttempt) => Promise<T>;
type AbortableWork<T> = (attempt: RequestAttempt, controller: AbortController) => Promise<T>;

export interface S3Deadline extends Deadline {
  /** The call does not wait for the check of the S3 bucket's identity, because it is part of it. */
  unchecked?: boolean;
}

interface CallOptions extends S3Deadline {
  /** How long the first attempt may be silent. It doubles each time that it runs out. */
  silenceMs?: number;
  /** A transfer may take any time, so its deadline starts at its first failure and only limits the retries. */
  openEnded?: boolean;
  /** The work is one request, which may be sent again if it is slow. The loser may still reach S3 later. */
  hedge?: { kind: 'get' | 'put'; bytes: number };
}

// This is short enough that a dead kept-alive connection leaves time for a new one within the default deadline.
const SILENCE_MS = 4000;
const SLOWEST_BYTES_PER_MS = 100;
/** The share of a call's time for which a hedge may take the link from the first try. */
const HEDGE_SHARE = 0.1;
/** The name of a directory bucket, or of an access point for one. */
const DIRECTORY_BUCKET = /--xa?-s3$/;

/** The SDK does not tell how far a request's body has got, so the time to send it counts as silence. */
export function silenceWhileSending(bytes: number): number {
  return SILENCE_MS + bytes / SLOWEST_BYTES_PER_MS;
}

/** One S3 bucket, and the rules for time and retries that hold whatever the client's own settings are. */
export class S3Requests {
  readonly bucket: string;
  readonly client: S3Client;
  readonly counters: Record<RequestKind, number> = { put: 0, get: 0, copy: 0, list: 0, delete: 0, head: 0, hedge: 0 };
  /** Throws if this is not the right S3 bucket, and gives whether it could tell. */
  identity: (() => Promise<boolean>) | undefined;
  readonly #hedging = { get: new Hedging(), put: new Hedging() };
  readonly #ownsClient: boolean;
  readonly #timeoutMs: number;
  readonly #afterStalls: (endsAt: number) => number;
  /** Each ends an attempt that is under way. */
  readonly #interrupts = new Set<() => void>();
  #identified = false;
  #closed = false;

  /** @internal */
  constructor(
    bucket: string,
    client?: S3Client,
    timeoutMs = DEFAULT_TIMEOUT_MS,
    afterStalls = (endsAt: number) => endsAt,
  ) {
    if (DIRECTORY_BUCKET.test(bucket)) {
      throw new BucketlineError(
        'INVALID_INPUT',
        `${quote(bucket)} is an S3 directory bucket, which cannot list its keys in order. Use a general purpose bucket.`,
      );
    }
    this.#afterStalls = afterStalls;
    this.#timeoutMs = timeoutMs;
    this.bucket = bucket;
    this.client = client ?? createClient();
    this.#ownsClient = !client;
  }

  /** Repeats `work` until it succeeds, fails for good or runs out of time. It must be safe to repeat. */
  async call<T>(options: CallOptions, work: Work<T>): Promise<T> {
    const { signal } = options;
    let deadline = options.openEnded ? Infinity : (options.endsAt ?? performance.now() + this.#timeoutMs);
    let silenceMs = options.silenceMs ?? SILENCE_MS;
    let failure: unknown;
    for (let failures = 0; ; failures++) {
      signal?.throwIfAborted();
      if (this.#closed) {
        throw new BucketlineError('UNAVAILABLE', `The connection to the S3 bucket ${quote(this.bucket)} is closed.`);
      }
      deadline = this.#afterStalls(deadline);
      if (performance.now() >= deadline) throw s3Error(this.bucket, failure ?? new Interrupted('no time was left'));
      try {
        const raced = options.hedge ? this.#hedged(work, options.hedge) : work;
        const checked = this.#identified || options.unchecked || !this.identity ? raced : this.#identifiedFirst(raced);
        return await this.#attempt(checked, options.openEnded ? Infinity : deadline, silenceMs, signal);
      } catch (error) {
        signal?.throwIfAborted();
        if (!isTransient(error)) throw s3Error(this.bucket, error);
        if (isConnectionFailure(error)) this.#closeIdleConnections();
        else this.#holdHedges();
        // An attempt that the deadline cut short says less about the cause than the one before it.
        if (failure === undefined || performance.now() < deadline - 5) failure = error;
        if (error instanceof Interrupted) silenceMs *= 2;
      }
      if (options.openEnded && failures === 0) deadline = performance.now() + this.#timeoutMs;
      await sleep(Math.max(0, Math.min(backOffMs(failures, 20, 1000), deadline - performance.now())), signal);
    }
  }

  async identify(): Promise<void> {
    try {
      this.#identified = (await this.identity?.()) ?? true;
    } catch (error) {
      this.#identified = false;
      throw error;
    }
  }

  #identifiedFirst<T>(work: AbortableWork<T>): AbortableWork<T> {
    return async (attempt, controller) => {
      await this.identify();
      attempt.signal.throwIfAborted();
      return work(attempt, controller);
    };
  }

  /**
   * Gives the first answer, and aborts the other tries. Only the first try's failure is the attempt's. A PUT that its hedge
   * has passed gets time to end, since LocalStack empties an object when a PUT over it is aborted.
   */
  #hedged<T>(work: Work<T>, { kind, bytes }: NonNullable<CallOptions['hedge']>): AbortableWork<T> {
    return (attempt, controller) => {
      const { signal } = attempt;
      let isHedged = false;
      let first: Promise<T>;
      let stop: (answered: boolean) => void;
      const progress = (): void => {
        stop(true);
        attempt.progress();
      };
      const race = new Promise<T>((resolve, reject) => {
        stop = this.#hedging[kind].watch(bytes, () => {
          if (signal.aborted) return;
          isHedged = true;
          this.#hedge(work, { ...attempt, progress }, bytes).then(resolve, (error) => {
            if (!isConnectionFailure(error)) this.#holdHedges();
          });
        });
        first = work({ signal, progress, request: attempt.request });
        first.then(resolve, reject);
      });
      const end = (answered: boolean): void => {
        stop(answered);
        if (!isHedged) return;
        const abort = (): void => controller.abort();
        if (kind === 'get') abort();
        else Promise.race([first, delay(SILENCE_MS, undefined, { ref: false })]).then(abort, abort);
      };
      race.then(
        () => end(true),
        () => end(false),
      );
      return race;
    };
  }

  /** If it is the link that is slow, a large hedge makes the first try slower still. So one that is not quick is given up. */
  async #hedge<T>(work: Work<T>, attempt: RequestAttempt, bytes: number): Promise<T> {
    const controller = new AbortController();
    const { signal } = controller;
    const abort = (): void => controller.abort();
    const limitMs = HEDGE_SHARE * this.#timeoutMs;
    const timer = bytes / SLOWEST_BYTES_PER_MS > limitMs ? setTimeout(abort, limitMs) : undefined;
    using _ = onAbort(attempt.signal, abort);
    const request: RequestAttempt['request'] = () => ({ ...attempt.request('hedge'), abortSignal: signal });
    return await work({ ...attempt, signal, request, isHedge: true }).finally(() => clearTimeout(timer));
  }

  #holdHedges(): void {
    for (const hedging of Object.values(this.#hedging)) hedging.hold();
  }

  /** Ends on time even when the SDK is waiting for something that it cannot abort, such as credentials. */
  async #attempt<T>(work: AbortableWork<T>, endsAt: number, silenceMs: number, callerSignal?: AbortSignal): Promise<T> {
    const controller = new AbortController();
    const { signal } = controller;
    let giveUp: (reason: unknown) => void;
    const interrupt = (): void => {
      controller.abort(new Interrupted('it gave no answer'));
      giveUp(signal.reason);
    };
    let timer: NodeJS.Timeout | undefined;
    const progress = (): void => {
      clearTimeout(timer);
      if (signal.aborted) return;
      timer = setTimeout(interrupt, Math.max(0, Math.min(silenceMs, endsAt - performance.now(), MAX_TIMER_MS)));
    };
    const request: RequestAttempt['request'] = (kind) => {
      this.counters[kind]++;
      return { abortSignal: signal };
    };
    using _ = onAbort(callerSignal, interrupt);
    this.#interrupts.add(interrupt);
    progress();
    try {
      // `unlessAborted` would add a listener to every request, which is slow enough to show in a profile.
      return await new Promise<T>((resolve, reject) => {
        giveUp = reject;
        work({ signal, request, progress }, controller).then(resolve, reject);
      });
    } finally {
      clearTimeout(timer);
      this.#interrupts.delete(interrupt);
    }
  }

  /** What killed one kept-alive connection, such as a freeze or a NAT's timeout, has usually killed the others too. */
  #closeIdleConnections(): void {
    const handler = this.client.config.requestHandler as { httpHandlerConfigs?(): Record<string, Agent | undefined> };
    const { httpAgent, httpsAgent } = handler.httpHandlerConfigs?.() ?? {};
    const idle = [httpAgent, httpsAgent].flatMap((agent) => Object.values(agent?.freeSockets ?? {}).flat());
    for (const socket of idle) socket?.destroy();
  }

  close(): void {
    this.#closed = true;
    for (const interrupt of this.#interrupts) interrupt();
    if (this.#ownsClient) this.client.destroy();
  }
}

/** Takes what `config` leaves out from the environment. */
export function createClient(config: S3ClientConfig = {}): S3Client {
  // The warning is about later releases of the SDK, which package.json rules out.
  process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED ??= 'true';
  const agent = { keepAlive: true, maxSockets: 256 };
  return new S3Client({
    forcePathStyle: Boolean(process.env.AWS_ENDPOINT_URL_S3 || process.env.AWS_ENDPOINT_URL),
    maxAttempts: 1,
    requestHandler: { httpAgent: agent, httpsAgent: agent },
    // With this header, each large put would open a connection and wait a round trip.
    expectContinueHeader: false,
    // The signature covers what is sent, and bucketline's own checksums what is read.
    requestChecksumCalculation: 'WHEN_REQUIRED',
    responseChecksumValidation: 'WHEN_REQUIRED',
    ...config,
  });
}
