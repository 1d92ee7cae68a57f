import { Readable } from 'node:stream';
import * as z from 'zod';
import { BucketlineError } from './core/errors.ts';
import { parseInput } from './core/input.ts';
import { messageOptionsSchema } from './core/options.ts';
import type { Body, Message } from './core/types.ts';
import { draftOf } from './producer/draft.ts';
import { newId } from './storage/layout.ts';

const overridesSchema = messageOptionsSchema
  .pick({ group: true, priority: true, attributes: true, contentType: true })
  .extend({
    id: z.string(),
    size: z.int().min(0),
    enqueuedAt: z.date(),
    attempt: z.int().min(1),
    fencingToken: z.int().min(0),
    signal: z.instanceof(AbortSignal),
  })
  .partial();

export type MessageOverrides = z.input<typeof overridesSchema>;

/** A message for a handler's unit test. Its body is encoded by the same code as an enqueued one, and it needs no server. */
export function testMessage(body: Body, overrides: MessageOverrides = {}): Message {
  const given = parseInput(overridesSchema, overrides, 'message override');
  const { source, contentType } = draftOf(body, {});
  if (!Buffer.isBuffer(source)) {
    throw new BucketlineError(
      'INVALID_INPUT',
      'A test message takes bytes, a string or a JSON value. Read the stream first.',
    );
  }
  const stored = Buffer.from(source);
  return {
    id: given.id ?? newId(),
    group: given.group,
    priority: given.priority ?? 0,
    attributes: given.attributes ?? {},
    contentType: given.contentType ?? contentType,
    size: given.size ?? stored.length,
    enqueuedAt: given.enqueuedAt ?? new Date(),
    attempt: given.attempt ?? 1,
    fencingToken: given.fencingToken ?? 1,
    signal: given.signal ?? new AbortController().signal,
    bytes: async () => Buffer.from(stored),
    text: async () => stored.toString(),
    json: async () => JSON.parse(new TextDecoder().decode(stored)),
    stream: async () => Readable.from([Buffer.from(stored)], { objectMode: false }),
  };
}
