import type { LookupAddress, LookupAllOptions } from 'node:dns';
import { lookup } from 'node:dns/promises';
import http, { type ClientRequest, type IncomingMessage } from 'node:http';
import https from 'node:https';
import { isIP, type LookupFunction } from 'node:net';
import { isLinkLocal, type Target } from '../core/endpoints.ts';
import { describeFailure, RetryAfter } from '../core/handler-errors.ts';
import { LIMITS } from '../core/limits.ts';
import type { Message } from '../core/types.ts';
import { type Chunks, headersOf, retryAfterMs, sign } from './headers.ts';

type Resolver = (host: string, options: LookupAllOptions) => Promise<LookupAddress[]>;

const REPLY_BYTES = 64 * 1024;
const REPLY_MS = 1000;
// This is shorter than servers keep an idle connection, so that no request meets one that is just being closed.
const IDLE_CONNECTION_MS = 1500;

/** POSTs messages to targets, over connections that it keeps until it is closed. */
export class Sender {
  readonly #keys: Buffer[];
  readonly #agents: { http: http.Agent; https: https.Agent };

  constructor(keys: Buffer[]) {
    const options = { keepAlive: true, timeout: IDLE_CONNECTION_MS, lookup: checkedLookup(lookup) };
    this.#keys = keys;
    this.#agents = { http: new http.Agent(options), https: new https.Agent(options) };
  }

  /** Resolves on a 2xx. What it throws holds neither the URL nor the reply's body: both may hold secrets. */
  async send(queue: string, target: Target, message: Message): Promise<void> {
    // The signature goes before the body, so a large one is read twice rather than held.
    const small = message.size <= LIMITS.sharedBodyBytes ? [await message.bytes()] : undefined;
    const signature = await sign(this.#keys, message.id, Date.now(), small ?? (await message.stream()));
    const headers = { 'user-agent': 'bucketline', ...target.headers, ...headersOf(queue, message), ...signature };
    const reply = await this.#post(target, headers, small ?? (await message.stream()), message.signal);
    if (accepted(reply)) return;

    const status = reply.statusCode ?? 0;
    const hint = status >= 300 && status < 400 ? ' Redirects are not followed: set the target to the final URL.' : '';
    const text = `The target answered ${`${status} ${http.STATUS_CODES[status] ?? ''}`.trim()}.${hint}`;
    const delayMs = retryAfterMs(reply.headers, Date.now());
    throw delayMs === undefined ? new Error(text) : new RetryAfter(delayMs, text);
  }

  close(): void {
    this.#agents.http.destroy();
    this.#agents.https.destroy();
  }

  async #post(
    target: Target,
    headers: Record<string, string>,
    body: Chunks,
    signal: AbortSignal,
  ): Promise<IncomingMessage> {
    let timer: NodeJS.Timeout | undefined;
    try {
      const url = new URL(target.url);
      checkHost(url);
      const [client, agent] = url.protocol === 'https:' ? [https, this.#agents.https] : [http, this.#agents.http];
      const request = client.request(url, { method: 'POST', headers, agent, signal });
      return await new Promise((resolve, reject) => {
        timer = setTimeout(() => {
          reject(new Error(`it took more than ${target.timeoutMs} ms`));
          request.destroy();
        }, target.timeoutMs);
        exchange(request, body).then(resolve, reject);
      });
    } catch (error) {
      signal.throwIfAborted();
      throw new Error(`Could not deliver to the target: ${describeFailure(error).error}.`);
    } finally {
      clearTimeout(timer);
    }
  }
}

/** A socket looks up no address that is written out in the URL, so those are checked here. */
export function checkHost(url: URL): void {
  const host = url.hostname.replace(/^\[|\]$/g, '');
  if (isIP(host)) checkAddress(host);
}

/** Checks the very addresses that the socket will use, so a name cannot change between the check and the request. */
export function checkedLookup(resolve: Resolver): LookupFunction {
  return (host, options, done) => {
    resolve(host, { ...options, all: true })
      .then((found) => {
        for (const { address } of found) checkAddress(address);
        return found;
      })
      .then(
        (found) => (options.all ? done(null, found) : done(null, found[0]?.address ?? '', found[0]?.family)),
        (error) => done(error, ''),
      );
  };
}

function checkAddress(address: string): void {
  if (isLinkLocal(address)) throw new Error(`its host has the link-local address ${address}, which is refused`);
}

function accepted({ statusCode = 0 }: IncomingMessage): boolean {
  return statusCode >= 200 && statusCode < 300;
}

async function exchange(request: ClientRequest, body: Chunks): Promise<IncomingMessage> {
  const sending = write(request, body);
  sending.catch((error) => request.destroy(error));
  const reply = await new Promise<IncomingMessage>((resolve, reject) => {
    request.on('error', reject).once('response', resolve);
    request.once('close', () => reject(new Error('it closed the connection without an answer')));
  });
  reply.on('error', () => {});
  // A target may accept first and read afterwards, and must still get every byte.
  if (accepted(reply)) await sending;
  if (request.writableEnded) await discard(reply);
  else request.destroy();
  return reply;
}

/** Sends the body. It returns early if the connection closes, and throws if the body cannot be read. */
async function write(request: ClientRequest, body: Chunks): Promise<void> {
  let next = (): void => {};
  request.once('close', () => next());
  for await (const chunk of body) {
    if (request.destroyed) return;
    // `pipeline` would wait for a "drain" that Node stops sending once the reply is complete.
    await new Promise<void>((resolve) => {
      next = resolve;
      request.write(chunk, () => resolve());
    });
  }
  request.end();
}

/** Reading a reply to its end frees the connection for the next request. A long or slow one is not worth it. */
async function discard(reply: IncomingMessage): Promise<void> {
  const timer = setTimeout(() => reply.destroy(), REPLY_MS);
  let bytes = 0;
  try {
    for await (const chunk of reply) {
      bytes += chunk.length;
      if (bytes > REPLY_BYTES) break;
    }
  } catch {
    // Only the status decides the outcome, so a reply that breaks off is no failure.
  } finally {
    clearTimeout(timer);
  }
}
