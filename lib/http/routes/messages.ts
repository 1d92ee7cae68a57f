import * as z from 'zod';
import { BatchError } from '../../core/enqueue-errors.ts';
import { messageOptionsSchema, uploadOptionsSchema } from '../../core/options.ts';
import { wakeIfIdle } from '../../lambda/wake.ts';
import { assertSeesFanIns } from '../fan-in-access.ts';
import { base64, boundedArray, bytes, instant, numeric, queueParams } from '../fields.ts';
import { HTTP_LIMITS } from '../limits.ts';
import { type Route, route } from '../route.ts';

export const enqueuedSchema = z.object({
  id: z.string(),
  duplicate: z.boolean().describe('The idempotency key was known, and `id` is that of the first message.'),
});

const KEY_HEADER = { 'Idempotency-Key': 'A repeat under the same key stores nothing, and gets the first id.' };

const options = messageOptionsSchema.extend({ deliverAt: instant.optional() });
const { group, priority, delayMs, deliverAt, attributes, contentType, fanIn } = options.shape;

const messageQuery = z.strictObject({
  group,
  priority: numeric(priority.unwrap()).optional(),
  delayMs: numeric(delayMs.unwrap()).optional(),
  deliverAt,
  attribute: attributes.describe('One parameter for each attribute: `attribute.<name>=<value>`.'),
  contentType: contentType.describe('Stored in place of the Content-Type header.'),
  fanIn,
});

const batchMessage = options
  .extend({
    body: z
      .string({ error: 'must be a string. To send JSON, send its text' })
      .refine((text) => !/\p{Cs}/u.test(text), 'holds half a surrogate pair. Send such data as "bodyBase64"')
      .optional(),
    bodyBase64: base64.optional(),
  })
  .refine(
    ({ body, bodyBase64 }) => (body === undefined) !== (bodyBase64 === undefined),
    'needs one of "body" and "bodyBase64"',
  );

export const messageRoutes: Route[] = [
  route({
    name: 'enqueue',
    summary: 'Enqueue the request body as one message',
    method: 'POST',
    path: '/queues/{queue}/messages',
    scope: 'enqueue',
    params: queueParams,
    query: messageQuery,
    headers: KEY_HEADER,
    body: bytes,
    status: 202,
    response: enqueuedSchema,
    async handle({ params, query, headers, body, caller, runtime, line, stores }) {
      if (query.fanIn) await assertSeesFanIns(await stores(), caller, [query]);
      const queue = (await line()).queue(params.queue);
      const enqueued = await queue.enqueue(body, {
        // Named one by one, because a spread here is slow enough to show in a profile.
        group: query.group,
        priority: query.priority,
        delayMs: query.delayMs,
        deliverAt: query.deliverAt,
        fanIn: query.fanIn,
        attributes: query.attribute,
        contentType: query.contentType ?? (headers['content-type'] || undefined),
        idempotencyKey: headers['idempotency-key'],
      });
      await wakeIfIdle(runtime, queue);
      return enqueued;
    },
  }),

  route({
    name: 'enqueueBatch',
    summary: 'Enqueue many messages, in order',
    method: 'POST',
    path: '/queues/{queue}/batches',
    scope: 'enqueue',
    params: queueParams,
    headers: { 'Idempotency-Key': 'Gives each message without a key of its own the key `<this>:<index>`.' },
    body: z.strictObject({ messages: boundedArray(batchMessage, 0, HTTP_LIMITS.batchMessages) }),
    status: 202,
    response: z.object({ results: z.array(enqueuedSchema) }),
    async handle({ params, headers, body: { messages }, caller, runtime, line, stores }) {
      await assertSeesFanIns(await stores(), caller, messages);
      const queue = (await line()).queue(params.queue);
      const key = headers['idempotency-key'];
      const batch = messages.map(({ body, bodyBase64, ...given }, index) => ({
        idempotencyKey: key && `${key}:${index}`,
        ...given,
        body: bodyBase64 ?? (body as string),
      }));
      const results = await queue.enqueueBatch(batch).catch(async (error: unknown) => {
        if (error instanceof BatchError) await wakeIfIdle(runtime, queue);
        throw error;
      });
      await wakeIfIdle(runtime, queue);
      return { results };
    },
  }),

  route({
    name: 'createUpload',
    summary: 'Get an address in S3 for a body that is too large for a request',
    method: 'POST',
    path: '/queues/{queue}/uploads',
    scope: 'enqueue',
    params: queueParams,
    body: uploadOptionsSchema,
    status: 201,
    response: z.object({
      upload: z.string().describe('Names the upload in the request that enqueues it.'),
      url: z.string().describe('PUT the body here, with `headers` and without the token.'),
      headers: z.record(z.string(), z.string()),
      expiresAt: z.date(),
    }),
    handle: async ({ params, body, line }) => (await line()).queue(params.queue).createUpload(body),
  }),

  route({
    name: 'enqueueUpload',
    summary: 'Enqueue an uploaded body',
    method: 'POST',
    path: '/queues/{queue}/uploads/{upload}',
    scope: 'enqueue',
    params: queueParams.extend({ upload: z.string() }),
    headers: KEY_HEADER,
    body: options,
    status: 202,
    response: enqueuedSchema,
    async handle({ params, headers, body, caller, runtime, line, stores }) {
      await assertSeesFanIns(await stores(), caller, [body]);
      const queue = (await line()).queue(params.queue);
      const enqueued = await queue.enqueueUpload(params.upload, {
        idempotencyKey: headers['idempotency-key'],
        ...body,
      });
      await wakeIfIdle(runtime, queue);
      return enqueued;
    },
  }),
];
