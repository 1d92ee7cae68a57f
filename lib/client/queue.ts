import { HTTP_LIMITS } from '../core/http-limits.ts';
import { enqueueBatch } from './batch.ts';
import { fromBase64 } from './bodies.ts';
import { consume } from './consumer.ts';
import { type Endpoint, enqueue } from './producer.ts';
import { type Answer, pathStep, type Transport } from './transport.ts';
import type {
  Abortable,
  AckOptions,
  BatchMessage,
  Body,
  ConsumeOptions,
  Consumer,
  Enqueued,
  FailOptions,
  Handler,
  LeasedMessage,
  LeaseOptions,
  MessageOptions,
} from './types.ts';

interface WireMessage
  extends Omit<LeasedMessage, 'enqueuedAt' | 'leaseExpiresAt' | 'bytes' | 'text' | 'json' | 'stream'> {
  enqueuedAt: string;
  leaseExpiresAt: string;
  bodyBase64?: string;
  bodyUrl?: string;
}

/** A queue, reached over HTTP. */
export class Queue {
  readonly name: string;
  readonly #endpoint: Endpoint;

  constructor(transport: Transport, name: string) {
    this.name = name;
    this.#endpoint = { transport, path: `/queues/${pathStep(name, "a queue's name")}` };
  }

  /** Stores the message once, however often it has to be sent. A large body goes straight to S3. */
  enqueue(body: Body, { signal, ...options }: MessageOptions & Abortable = {}): Promise<Enqueued> {
    return enqueue(this.#endpoint, { ...options, body }, { signal });
  }

  /** One result for each message, in order. If it fails part-way it throws a `BatchError`. */
  enqueueBatch(messages: BatchMessage[], options: Abortable = {}): Promise<Enqueued[]> {
    return enqueueBatch(this.#endpoint, messages, options);
  }

  /** Runs a handler for each message until it is stopped. Return to finish a message, and throw to retry it. */
  consume(handler: Handler, options: ConsumeOptions = {}): Consumer {
    return consume(this, handler, options);
  }

  async lease({ signal, ...body }: LeaseOptions = {}): Promise<LeasedMessage[]> {
    const { transport, path } = this.#endpoint;
    const waitMs = Math.min(Math.max(Number(body.waitMs) || 0, 0), HTTP_LIMITS.waitMs);
    const call = { method: 'POST', path: `${path}/leases`, body, waitMs, harmless: true, signal };
    const { value } = await transport.call<{ messages: WireMessage[] }>(call);
    return value.messages.map((message) => leasedOf(transport, message));
  }

  async ack(lease: string, options: AckOptions = {}): Promise<void> {
    await this.#onLease(lease, 'ack', options);
  }

  async fail(lease: string, options: FailOptions = {}): Promise<void> {
    await this.#onLease(lease, 'fail', options);
  }

  /** Resolves to the lease's new end. */
  async extend(lease: string, options: { leaseMs?: number } & Abortable = {}): Promise<Date> {
    const { headers } = await this.#onLease(lease, 'extend', options);
    return new Date(headers.get('bucketline-lease-expires-at') ?? '');
  }

  #onLease(lease: string, verb: string, { signal, ...body }: Abortable): Promise<Answer<void>> {
    const path = `${this.#endpoint.path}/leases/${pathStep(lease, 'a lease')}/${verb}`;
    return this.#endpoint.transport.call({ method: 'POST', path, body, harmless: verb === 'extend', signal });
  }
}

function leasedOf(transport: Transport, { bodyBase64 = '', bodyUrl, ...fields }: WireMessage): LeasedMessage {
  const open = async (): Promise<Response> =>
    bodyUrl ? transport.transfer(bodyUrl, {}) : new Response(fromBase64(bodyBase64));
  const bytes = async (): Promise<Uint8Array> => new Uint8Array(await (await open()).arrayBuffer());
  return {
    ...fields,
    enqueuedAt: new Date(fields.enqueuedAt),
    leaseExpiresAt: new Date(fields.leaseExpiresAt),
    bytes,
    text: async () => new TextDecoder('utf-8', { fatal: false, ignoreBOM: true }).decode(await bytes()),
    json: async () => JSON.parse(new TextDecoder().decode(await bytes())),
    stream: async () => (await open()).body ?? new Blob([]).stream(),
  };
}
