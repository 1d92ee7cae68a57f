import { crc32 } from 'node:zlib';
import { BucketlineError } from '../../core/errors.ts';
import { LIMITS } from '../../core/limits.ts';
import type { FanInRef, TraceContext } from '../../core/message-types.ts';
import { decodeRecord, encodeRecord, NO_BYTES } from '../../core/record.ts';
import type { SqsFields } from '../../core/sqs-types.ts';
import type { Run } from '../tables/run.ts';

export interface MessageHeader extends TraceContext {
  id: string;
  /** When it was enqueued, in ZooKeeper's time. */
  at: number;
  contentType: string;
  size: number;
  /** The CRC-32 of the body. One that went straight to S3 has its `etag` in its place. */
  checksum?: number;
  etag?: string;
  /** The id of the object that holds a large body. */
  object?: string;
  group?: string;
  attributes?: Record<string, string>;
  fanIn?: FanInRef;
  sqs?: SqsFields;
  /** A schedule made it, for the occurrence that its attributes name. Anyone can set those, but not this. */
  scheduled?: true;
  /** The id of the fan-in whose message it is. */
  fires?: string;
  /** The hash of its idempotency key, and what the key holds. Only a recovery reads it. */
  key?: { name: string; content: string; since?: number };
  /** The stamp of the upload that had to be stored before this message's, and might not be yet. Only a recovery reads it. */
  after?: number;
  /** When a delayed message joins the log. */
  due?: number;
  /** The attempts that a retry had used when the first release moved it to the timers. */
  attempts?: number;
  /** It has had an earlier place in the log: it is a redrive, the copy that a replay made, or such a retry. */
  again?: true;
  replayed?: true;
  /** Its latest arrival, if a redrive or a new due time has given it another than its id says. */
  moved?: { at: number; due: number };
  /** Where a message was when it could not be read as it fell due: its run, and its place in that. */
  origin?: { table: string; run: Run; index: number };
  /** It stands in for a message whose segment could not be read. */
  lost?: true;
}

export class StoredMessage {
  readonly header: MessageHeader;
  /** Empty when the body has an object of its own. */
  readonly body: Buffer;
  /** What `isIntact` found, once it has looked. */
  intact?: boolean;

  constructor(header: MessageHeader, body: Buffer) {
    this.header = header;
    this.body = body;
  }
}

/** Messages that are stored together. */
export interface Segment {
  id: string;
  messages: StoredMessage[];
  bytes: Buffer;
  /** For each block, how many messages and bytes it has. */
  blocks: [messages: number, bytes: number][];
}

const LENGTH_BYTES = 4;
/** A segment is read and cached a block at a time, so that one message does not cost all of it. */
const BLOCK_BYTES = 32 * 1024;
/** About what a header takes. */
const USUAL_HEADER_BYTES = 150;
/** More than the fields of a header come to, apart from those that hold users' text. */
const HEADER_BYTES = 560;

/** Each block is the length of its header, the header as a record, and then its bodies end to end. */
export function encodeSegment(id: string, messages: StoredMessage[]): Segment {
  const parts: Buffer[] = [];
  const blocks: Segment['blocks'] = [];
  for (let first = 0; first < messages.length; ) {
    const headers: MessageHeader[] = [];
    const bodies: Buffer[] = [];
    let bodyBytes = 0;
    while (first + headers.length < messages.length && bodyBytes + headers.length * USUAL_HEADER_BYTES < BLOCK_BYTES) {
      const { header, body } = messages[first + headers.length] as StoredMessage;
      headers.push(header);
      bodies.push(body);
      bodyBytes += body.length;
    }
    const header = encodeRecord({ id, first: first || undefined, messages: headers });
    parts.push(lengthOf(header), header, ...bodies);
    blocks.push([headers.length, LENGTH_BYTES + header.length + bodyBytes]);
    first += headers.length;
  }
  return { id, messages, blocks, bytes: Buffer.concat(parts) };
}

/**
 * Decodes the block whose first message has the place `first` in its segment. Bodies are checked one by one, by
 * `isIntact`, so that damage to one does not cost the others.
 */
export function decodeSegmentBlock(id: string, first: number, bytes: Buffer): StoredMessage[] {
  const what = `Segment ${id}`;
  let start = LENGTH_BYTES + (bytes.length < LENGTH_BYTES ? 0 : bytes.readUInt32BE(0));
  const header = decodeRecord<{ id: string; first?: number; messages: MessageHeader[] }>(
    bytes.subarray(LENGTH_BYTES, start),
    what,
  );
  if (header.id !== id || (header.first ?? 0) !== first) {
    throw new BucketlineError('CORRUPT_PAYLOAD', `${what} was replaced by another.`);
  }
  return header.messages.map((header) => {
    const body = header.object === undefined ? bytes.subarray(start, start + header.size) : NO_BYTES;
    if (header.object === undefined) start += header.size;
    return new StoredMessage(header, body);
  });
}

/** All the messages of a segment, from its bytes alone. */
export function decodeSegment(id: string, bytes: Buffer): StoredMessage[] {
  const messages: StoredMessage[] = [];
  for (let start = 0; start < bytes.length; ) {
    const block = decodeSegmentBlock(id, messages.length, bytes.subarray(start));
    start += block.reduce((sum, { body }) => sum + body.length, LENGTH_BYTES + bytes.readUInt32BE(start));
    messages.push(...block);
  }
  return messages;
}

/** A message as the value of a table's row, with any further fields beside those of its header. */
export function encodeMessage({ header, body }: StoredMessage, more?: object): Buffer {
  const json = Buffer.from(JSON.stringify(more ? [header, more] : [header]));
  return Buffer.concat([lengthOf(json), json, body]);
}

export function decodeMessage<More = undefined>(bytes: Buffer): [message: StoredMessage, more: More] {
  const start = LENGTH_BYTES + bytes.readUInt32BE(0);
  const [header, more] = JSON.parse(bytes.toString('utf8', LENGTH_BYTES, start));
  return [new StoredMessage(header, bytes.subarray(start)), more];
}

function lengthOf(bytes: Buffer): Buffer {
  const length = Buffer.allocUnsafe(LENGTH_BYTES);
  length.writeUInt32BE(bytes.length);
  return length;
}

/** A large body is checked as it is read. */
export function isIntact(message: StoredMessage): boolean {
  const { header, body } = message;
  if (header.lost) return false;
  message.intact ??= header.object !== undefined || (body.length === header.size && crc32(body) === header.checksum);
  return message.intact;
}

export function corruption({ id, lost, object }: MessageHeader): BucketlineError {
  const what = lost ? 'segment' : object && 'body';
  const cause = what ? `its ${what} is missing from S3 or damaged` : 'its body does not match its checksum';
  return new BucketlineError('CORRUPT_PAYLOAD', `Message ${id} cannot be read: ${cause}.`);
}

export function messageId(stem: string, index: number): string {
  return `${stem}-${index}`;
}

export function lostMessage(id: string, at: number): StoredMessage {
  return new StoredMessage({ id, at, contentType: 'application/octet-stream', size: 0, lost: true }, NO_BYTES);
}

/** A message as it may go into another segment. A body that was cut short must not shift those behind it. */
export function portable(message: StoredMessage, changes: Partial<MessageHeader>): StoredMessage {
  const { header, body } = message;
  const size = header.object === undefined ? body.length : header.size;
  return new StoredMessage({ ...header, ...changes, size }, body);
}

/** A message that is to join the log again with nothing held against it. */
export function afresh(message: StoredMessage, changes: Partial<MessageHeader> = {}): StoredMessage {
  return portable(message, { attempts: undefined, again: true, ...changes });
}

/** The ids of the large bodies among some messages. */
export function objectsOf(messages: StoredMessage[]): string[] {
  return messages.map(({ header }) => header.object).filter((object) => object !== undefined);
}

/** At least what a message adds to a segment. */
export function encodedBytes(
  header: Pick<MessageHeader, 'contentType' | 'group' | 'attributes' | 'fanIn' | 'sqs' | keyof TraceContext>,
  bodyBytes: number,
): number {
  const { contentType, group, attributes, fanIn, sqs, traceparent, tracestate } = header;
  const trace = traceparent ? JSON.stringify({ traceparent, tracestate }).length : 0;
  const text =
    group || attributes || fanIn || sqs ? Buffer.byteLength(JSON.stringify([group, attributes, fanIn, sqs])) : 0;
  return HEADER_BYTES + 2 * contentType.length + text + trace + bodyBytes;
}

/** How many of the first messages fit in one segment. */
export function countThatFit(messages: StoredMessage[]): number {
  let bytes = 0;
  const over = messages.findIndex(({ header, body }, index) => {
    bytes += encodedBytes(header, body.length);
    return index === LIMITS.segmentMessages || (index > 0 && bytes > LIMITS.segmentBytes);
  });
  return over === -1 ? messages.length : over;
}
