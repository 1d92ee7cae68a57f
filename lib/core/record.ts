import { crc32 } from 'node:zlib';
import { BucketlineError } from './errors.ts';

/** The version of everything that is written. What format 1 stored otherwise is read only by lib/upgrade. */
export const FORMAT = 2;

/** Shared, since even an empty Buffer takes about a hundred bytes. */
export const NO_BYTES: Buffer = Buffer.alloc(0);

const PREFIX_BYTES = 5;

/** Puts the format version and a checksum in front of some bytes. */
export function frame(content: Uint8Array): Buffer {
  const bytes = Buffer.allocUnsafe(PREFIX_BYTES + content.length);
  bytes[0] = FORMAT;
  bytes.writeUInt32BE(crc32(content), 1);
  bytes.set(content, PREFIX_BYTES);
  return bytes;
}

/** The content of a frame. Only bytes that `frame` wrote get past this, so decoders can trust what it returns. */
export function unframe(bytes: Buffer, what: string): Buffer {
  const format = bytes[0] ?? 0;
  if (format > FORMAT) {
    throw new BucketlineError(
      'UNSUPPORTED_FORMAT',
      `${what} is stored in format ${format}, and this release reads format ${FORMAT}. Upgrade bucketline.`,
    );
  }
  const content = bytes.subarray(PREFIX_BYTES);
  if (format === 0 || bytes.length <= PREFIX_BYTES || bytes.readUInt32BE(1) !== crc32(content)) {
    throw new BucketlineError('CORRUPT_PAYLOAD', `${what} is damaged: its checksum does not match.`);
  }
  return content;
}

/** A record is JSON in a frame. */
export function encodeRecord(value: unknown): Buffer {
  return frame(Buffer.from(JSON.stringify(value)));
}

export function decodeRecord<T>(bytes: Buffer, what: string): T {
  return JSON.parse(unframe(bytes, what).toString()) as T;
}
