import type { Readable } from 'node:stream';
import { GetObjectCommand, HeadObjectCommand, PutObjectCommand } from '@aws-sdk/client-s3';
import type { Deadline } from '../core/deadline.ts';
import { messageOf } from '../core/errors.ts';
import { type Attempt, type Connection, type Patience, silenceWhileSending } from './connection.ts';
import { Interrupted, isNamed } from './failures.ts';

export interface ObjectFacts {
  size: number;
  etag: string;
}

export async function putObject(s3: Connection, key: string, bytes: Uint8Array, patience: Patience): Promise<void> {
  await s3.call({ ...patience, silenceMs: silenceWhileSending(bytes.length) }, ({ request }) =>
    s3.client.send(new PutObjectCommand({ Bucket: s3.bucket, Key: key, Body: bytes }), request('put')),
  );
}

export function getObject(s3: Connection, key: string, deadline: Deadline): Promise<Buffer | undefined> {
  return s3.call(deadline, (attempt) => read(s3, key, attempt));
}

export function headObject(s3: Connection, key: string, deadline: Deadline): Promise<ObjectFacts | undefined> {
  return s3.call(deadline, async (attempt) => {
    try {
      const command = new HeadObjectCommand({ Bucket: s3.bucket, Key: key });
      const { ContentLength = 0, ETag = '' } = await s3.client.send(command, attempt.request('head'));
      return { size: ContentLength, etag: ETag };
    } catch (error) {
      if (!isNamed(error, 'NotFound')) throw error;
      // A reply to HEAD has no body, so only a GET can tell a missing key from a missing S3 bucket.
      if (await read(s3, key, attempt, 'bytes=0-0')) throw new Interrupted('the object had just appeared');
      return undefined;
    }
  });
}

async function read(s3: Connection, key: string, attempt: Attempt, Range?: string): Promise<Buffer | undefined> {
  try {
    const command = new GetObjectCommand({ Bucket: s3.bucket, Key: key, Range });
    const reply = await s3.client.send(command, attempt.request('get'));
    const chunks: Buffer[] = [];
    for await (const chunk of chunksOf(reply.Body as Readable, reply.ContentLength)) {
      chunks.push(chunk);
      attempt.progress();
    }
    return Buffer.concat(chunks);
  } catch (error) {
    if (isNamed(error, 'NoSuchKey')) return undefined;
    if (isNamed(error, 'InvalidRange')) return Buffer.alloc(0);
    throw error;
  }
}

/** A reply's body. However it comes to end early, that is an `Interrupted`. */
export async function* chunksOf(body: Readable, length = 0): AsyncGenerator<Buffer, void> {
  let received = 0;
  try {
    for await (const chunk of body) {
      received += chunk.length;
      yield chunk;
    }
  } catch (error) {
    throw new Interrupted(`its reply broke off (${messageOf(error)})`, { cause: error });
  }
  if (received < length) throw new Interrupted(`its reply broke off after ${received} of ${length} bytes`);
}
