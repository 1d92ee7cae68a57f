import { S3Client } from '@aws-sdk/client-s3';
import { DEFAULT_TIMEOUT_MS, type Deadline, sleep } from '../core/deadline.ts';
import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { explain, Interrupted, mayPass } from './failures.ts';

export type RequestKind = 'put' | 'get' | 'copy' | 'list' | 'delete' | 'head';

export interface Attempt {
  /** Aborted when the attempt is given up. */
  signal: AbortSignal;
  /** The SDK's options for one request, which is counted. */
  request(kind: RequestKind): { abortSignal: AbortSignal };
  /** Says that bytes are arriving, so that a long reply is not taken for a silent one. */
  progress(): void;
}

export interface Patience extends Deadline {
  /** How long the first attempt may be silent. It doubles each time that it runs out. */
  silenceMs?: number;
  /** For a transfer, whose length nobody knows: there is no deadline but for retries, counted from the first failure. */
  openEnded?: boolean;
}

// Short enough that a dead kept-alive connection leaves time for a new one within the default deadline.
const SILENCE_MS = 4000;
const SLOWEST_BYTES_PER_MS = 100;
const LONGEST_TIMER_MS = 2 ** 31 - 1;

/** The SDK does not tell how far a request's body has got, so the time to send it counts as silence. */
export function silenceWhileSending(bytes: number): number {
  return SILENCE_MS + bytes / SLOWEST_BYTES_PER_MS;
}

/** One S3 bucket, and the rules for time and retries that hold whatever the client's own settings are. */
export class Connection {
  readonly bucket: string;
  readonly client: S3Client;
  readonly counters: Record<RequestKind, number> = { put: 0, get: 0, copy: 0, list: 0, delete: 0, head: 0 };
  readonly #ownsClient: boolean;
  readonly #timeoutMs: number;
  #closed = false;

  constructor(bucket: string, client?: S3Client, timeoutMs = DEFAULT_TIMEOUT_MS) {
    this.#timeoutMs = timeoutMs;
    this.bucket = bucket;
    this.client = client ?? createClient();
    this.#ownsClient = !client;
  }

  /** Repeats `work` until it succeeds, fails for good or runs out of time. It must be safe to repeat. */
  async call<T>(patience: Patience, work: (attempt: Attempt) => Promise<T>): Promise<T> {
    const { signal } = patience;
    let deadline = patience.openEnded ? Infinity : (patience.endsAt ?? performance.now() + this.#timeoutMs);
    let silenceMs = patience.silenceMs ?? SILENCE_MS;
    let failure: unknown;
    for (let failures = 0; ; failures++) {
      signal?.throwIfAborted();
      if (this.#closed) {
        throw new BucketlineError('UNAVAILABLE', `The connection to the S3 bucket ${quote(this.bucket)} is closed.`);
      }
      if (performance.now() >= deadline) throw explain(this.bucket, failure ?? new Interrupted('no time was left'));
      try {
        return await this.#attempt(work, patience.openEnded ? Infinity : deadline, silenceMs, signal);
      } catch (error) {
        signal?.throwIfAborted();
        if (!mayPass(error)) throw explain(this.bucket, error);
        // An attempt that the deadline cut short says less about the cause than the one before it.
        if (failure === undefined || performance.now() < deadline - 5) failure = error;
        if (error instanceof Interrupted) silenceMs *= 2;
      }
      if (patience.openEnded && failures === 0) deadline = performance.now() + this.#timeoutMs;
      const backOffMs = Math.min(20 * 2 ** failures, 1000) * (0.5 + Math.random() / 2);
      await sleep(Math.max(0, Math.min(backOffMs, deadline - performance.now())), signal);
    }
  }

  /** Ends on time even when the SDK is waiting for something that it cannot abort, such as credentials. */
  async #attempt<T>(
    work: (attempt: Attempt) => Promise<T>,
    deadline: number,
    silenceMs: number,
    signal: AbortSignal | undefined,
  ): Promise<T> {
    const controller = new AbortController();
    let timer: NodeJS.Timeout | undefined;
    let ended = false;
    let interrupt = (): void => {};
    const progress = (): void => {
      clearTimeout(timer);
      if (ended) return;
      timer = setTimeout(interrupt, Math.max(0, Math.min(silenceMs, deadline - performance.now(), LONGEST_TIMER_MS)));
    };
    const request = (kind: RequestKind): { abortSignal: AbortSignal } => {
      this.counters[kind]++;
      return { abortSignal: controller.signal };
    };
    try {
      return await new Promise<T>((resolve, reject) => {
        interrupt = () => {
          reject(new Interrupted('it gave no answer'));
          controller.abort();
        };
        signal?.addEventListener('abort', interrupt);
        progress();
        work({ signal: controller.signal, request, progress }).then(resolve, reject);
      });
    } finally {
      ended = true;
      clearTimeout(timer);
      signal?.removeEventListener('abort', interrupt);
    }
  }

  close(): void {
    this.#closed = true;
    if (this.#ownsClient) this.client.destroy();
  }
}

function createClient(): S3Client {
  // The warning is about later releases of the SDK, which package.json rules out.
  process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED ??= 'true';
  const agent = { keepAlive: true, maxSockets: 256 };
  return new S3Client({
    forcePathStyle: Boolean(process.env.AWS_ENDPOINT_URL_S3 || process.env.AWS_ENDPOINT_URL),
    maxAttempts: 1,
    requestHandler: { httpAgent: agent, httpsAgent: agent },
    // With it, each large put would open a connection and wait a round trip.
    expectContinueHeader: false,
    // The signature covers what is sent, and bucketline's own checksums what is read.
    requestChecksumCalculation: 'WHEN_REQUIRED',
    responseChecksumValidation: 'WHEN_REQUIRED',
  });
}
