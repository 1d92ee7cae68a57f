import * as z from 'zod';
import { onAbort } from '../../core/abort.ts';
import { HTTP_LIMITS } from '../../core/http-limits.ts';
import * as options from '../../core/options.ts';
import type { LeasedMessage } from '../../core/types.ts';
import type { Stores } from '../../storage/stores.ts';
import { invalidToken } from '../pipeline/access.ts';
import { Reply } from '../pipeline/reply.ts';
import { type Route, type RouteRequest, route } from '../pipeline/route.ts';
import { findToken } from '../pipeline/tokens.ts';
import { messageSchema, viewOf } from './listings.ts';

const leasedSchema = messageSchema.extend({
  lease: z.string().describe('A secret, for ack, fail and extend.'),
  leaseExpiresAt: z.date(),
  attempt: z.int(),
  fencingToken: z.int(),
  fanIn: options.messageOptionsSchema.shape.fanIn.describe('Where the message arrives, with the `result` of its ack.'),
  bodyUrl: z.string().optional().describe('In place of `bodyBase64` for a large body. GET it without the token.'),
});

async function leasedViewOf(message: LeasedMessage): Promise<z.output<typeof leasedSchema>> {
  const { lease, leaseExpiresAt, attempt, fencingToken, fanIn, bodyUrl } = message;
  const body = bodyUrl ? { bodyUrl } : { bodyBase64: (await message.bytes()).toString('base64') };
  return { lease, leaseExpiresAt, attempt, fencingToken, fanIn, ...viewOf(message), ...body };
}

/**
 * Runs `poll` with a wait that ends before the gateway gives up. The poll is aborted if the caller hangs up, and then
 * gives no messages. It is also aborted if the caller's token is revoked, and then throws.
 */
async function longPoll(
  call: RouteRequest & { stores: Stores },
  waitMs: number,
  poll: (wait: { waitMs: number; signal: AbortSignal }) => Promise<LeasedMessage[]>,
): Promise<LeasedMessage[]> {
  const { stores, caller } = call;
  const controller = new AbortController();
  const { signal } = controller;
  const hangUp = call.hangUp();
  if (hangUp?.aborted) return [];
  using _ = onAbort(hangUp, () => controller.abort(hangUp?.reason));

  const checkToken = async (): Promise<void> => {
    try {
      if (caller.token && !(await findToken(stores, caller.token, { watch }))) throw invalidToken();
    } catch (error) {
      controller.abort(error);
    }
  };
  const watch = stores.zookeeper.watch(checkToken);
  try {
    if (waitMs > 0) void checkToken();
    const messages = await poll({ waitMs: Math.min(waitMs, HTTP_LIMITS.waitMs, call.timeLeftMs()), signal });
    if (!hangUp?.aborted) signal.throwIfAborted();
    return messages;
  } catch (error) {
    if (hangUp?.aborted) return [];
    throw signal.reason ?? error;
  } finally {
    watch.close();
  }
}

export const leaseRoutes: Route[] = [
  route('POST /queues/{queue}/leases', {
    name: 'lease',
    summary: `Take messages, waiting up to ${HTTP_LIMITS.waitMs / 1000} s for the first`,
    scope: 'consume',
    body: options.leaseOptionsSchema.unwrap().omit({ signal: true }),
    response: z.object({ messages: z.array(leasedSchema) }),
    wakesDrain: false,
    async handle(call) {
      const leased = await longPoll(call, call.body.waitMs, (wait) => call.queue.lease({ ...call.body, ...wait }));
      return { messages: await Promise.all(leased.map(leasedViewOf)) };
    },
  }),

  route('POST /queues/{queue}/leases/{lease}/ack', {
    name: 'ack',
    summary: 'Finish a leased message. If it has a fan-in, it arrives there with `result`',
    scope: 'consume',
    body: options.ackOptionsSchema,
    handle: ({ queue, params, body }) => queue.ack(params.lease, body),
  }),

  route('POST /queues/{queue}/leases/{lease}/fail', {
    name: 'fail',
    summary: 'Give a leased message back, to be retried',
    scope: 'consume',
    body: options.failOptionsSchema,
    handle: ({ queue, params, body }) => queue.fail(params.lease, body),
  }),

  route('POST /queues/{queue}/leases/{lease}/extend', {
    name: 'extend',
    summary: 'Keep a lease for `leaseMs` from now. The header `Bucketline-Lease-Expires-At` has its new end',
    scope: 'consume',
    body: options.extendOptionsSchema,
    wakesDrain: false,
    async handle({ queue, params, body }) {
      const expiresAt = await queue.extend(params.lease, body);
      return new Reply(204, '', { 'bucketline-lease-expires-at': expiresAt.toISOString() });
    },
  }),
];
