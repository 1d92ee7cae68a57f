import { HTTP_LIMITS } from '../core/http-limits.ts';
import { BodyReader, type WireBody } from './body-reader.ts';
import { type Answer, type Endpoint, pathStep } from './transport.ts';
import type { Abortable, AckOptions, FailOptions, LeasedMessage, LeaseOptions } from './types.ts';

type WireMessage = Omit<LeasedMessage, 'enqueuedAt' | 'leaseExpiresAt'> &
  WireBody &
  Record<'enqueuedAt' | 'leaseExpiresAt', string>;

/** @internal */
export interface Leased {
  message: LeasedMessage;
  reader: BodyReader;
}

/** The calls that take and end a queue's leases. */
export class Leases {
  readonly #endpoint: Endpoint;

  /** @internal */
  constructor(endpoint: Endpoint) {
    this.#endpoint = endpoint;
  }

  async lease(options: LeaseOptions = {}): Promise<LeasedMessage[]> {
    return (await this.take(options)).map(({ message }) => message);
  }

  /** @internal Like `lease`, with each message's reader, from which a consumer learns why a read failed. */
  async take({ signal, ...body }: LeaseOptions): Promise<Leased[]> {
    const { transport, path } = this.#endpoint;
    const waitMs = Math.min(Math.max(Number(body.waitMs) || 0, 0), HTTP_LIMITS.waitMs);
    const call = { method: 'POST', path: `${path}/leases`, body, waitMs, harmless: true, signal };
    const { value } = await transport.call<{ messages: WireMessage[] }>(call);
    return value.messages.map((wire) => {
      const { bodyBase64: _, bodyUrl: __, ...fields } = wire;
      const reader = new BodyReader(transport, wire, this.#pathOf(wire.lease));
      const { bytes, text, json, stream } = reader;
      const dates = { enqueuedAt: new Date(wire.enqueuedAt), leaseExpiresAt: new Date(wire.leaseExpiresAt) };
      return { message: { ...fields, ...dates, bytes, text, json, stream }, reader };
    });
  }

  async ack(lease: string, options: AckOptions = {}): Promise<void> {
    await this.#post(lease, 'ack', options);
  }

  async fail(lease: string, options: FailOptions = {}): Promise<void> {
    await this.#post(lease, 'fail', options);
  }

  /** Gives the message back at no cost in attempts, as when its body cannot be read because S3 is down. */
  async release(lease: string, options: Abortable = {}): Promise<void> {
    await this.#post(lease, 'release', options);
  }

  /** Resolves to the lease's new end. */
  async extend(lease: string, options: { leaseMs?: number } & Abortable = {}): Promise<Date> {
    const { headers } = await this.#post(lease, 'extend', options);
    return new Date(headers.get('bucketline-lease-expires-at') ?? '');
  }

  #post(lease: string, verb: string, { signal, ...body }: Abortable): Promise<Answer<void>> {
    const path = `${this.#pathOf(lease)}/${verb}`;
    return this.#endpoint.transport.call({ method: 'POST', path, body, harmless: verb === 'extend', signal });
  }

  #pathOf(lease: string): string {
    return `${this.#endpoint.path}/leases/${pathStep(lease, 'a lease')}`;
  }
}
