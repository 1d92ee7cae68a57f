import * as z from 'zod';
import {
  ackOptionsSchema,
  extendOptionsSchema,
  failOptionsSchema,
  leaseOptionsSchema,
  messageOptionsSchema,
} from '../../core/options.ts';
import type { LeasedMessage } from '../../core/types.ts';
import { wakeIfIdle } from '../../lambda/wake.ts';
import { queueParams } from '../fields.ts';
import { HTTP_LIMITS } from '../limits.ts';
import { longPoll } from '../long-poll.ts';
import { Reply } from '../reply.ts';
import { type Route, route } from '../route.ts';
import { messageSchema, viewOf } from '../views.ts';

const leaseParams = queueParams.extend({ lease: z.string() });

const leasedSchema = messageSchema.extend({
  lease: z.string().describe('A secret, for ack, fail and extend.'),
  leaseExpiresAt: z.date(),
  attempt: z.int(),
  fencingToken: z.int(),
  fanIn: messageOptionsSchema.shape.fanIn.describe('Where the message arrives, with the `result` of its ack.'),
  bodyUrl: z.string().optional().describe('In place of `bodyBase64` for a large body. GET it without the token.'),
});

async function leasedViewOf(message: LeasedMessage): Promise<z.output<typeof leasedSchema>> {
  const { lease, leaseExpiresAt, attempt, fencingToken, fanIn, bodyUrl } = message;
  const body = bodyUrl ? { bodyUrl } : { bodyBase64: (await message.bytes()).toString('base64') };
  return { lease, leaseExpiresAt, attempt, fencingToken, fanIn, ...viewOf(message), ...body };
}

export const leaseRoutes: Route[] = [
  route({
    name: 'lease',
    summary: `Take messages, waiting up to ${HTTP_LIMITS.waitMs / 1000} s for the first`,
    method: 'POST',
    path: '/queues/{queue}/leases',
    scope: 'consume',
    params: queueParams,
    body: leaseOptionsSchema.unwrap().omit({ signal: true }),
    status: 200,
    response: z.object({ messages: z.array(leasedSchema) }),
    async handle(call) {
      const queue = (await call.line()).queue(call.params.queue);
      const leased = await longPoll(call, call.body.waitMs, (wait) => queue.lease({ ...call.body, ...wait }));
      return { messages: await Promise.all((leased ?? []).map(leasedViewOf)) };
    },
  }),

  route({
    name: 'ack',
    summary: 'Finish a leased message. If it has a fan-in, it arrives there with `result`',
    method: 'POST',
    path: '/queues/{queue}/leases/{lease}/ack',
    scope: 'consume',
    params: leaseParams,
    body: ackOptionsSchema,
    status: 204,
    handle: async ({ params, body, line }) => (await line()).queue(params.queue).ack(params.lease, body),
  }),

  route({
    name: 'fail',
    summary: 'Give a leased message back, to be retried',
    method: 'POST',
    path: '/queues/{queue}/leases/{lease}/fail',
    scope: 'consume',
    params: leaseParams,
    body: failOptionsSchema,
    status: 204,
    async handle({ params, body, runtime, line }) {
      await (await line()).queue(params.queue).fail(params.lease, body);
      await wakeIfIdle(runtime, params.queue);
    },
  }),

  route({
    name: 'extend',
    summary: 'Keep a lease for `leaseMs` from now. The header `Bucketline-Lease-Expires-At` has its new end',
    method: 'POST',
    path: '/queues/{queue}/leases/{lease}/extend',
    scope: 'consume',
    params: leaseParams,
    body: extendOptionsSchema,
    status: 204,
    async handle({ params, body, line }) {
      const expiresAt = await (await line()).queue(params.queue).extend(params.lease, body);
      return new Reply(204, '', { 'bucketline-lease-expires-at': expiresAt.toISOString() });
    },
  }),
];
