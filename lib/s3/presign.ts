import { GetObjectCommand, PutObjectCommand } from '@aws-sdk/client-s3';
import type { Connection } from './connection.ts';

export interface PresignedUpload {
  url: string;
  /** The PUT must carry these, which the signature covers. */
  headers: Record<string, string>;
}

// The presigner is loaded on use, to keep it out of a function's cold start.
const presigner = (): Promise<typeof import('@aws-sdk/s3-request-presigner')> =>
  import('@aws-sdk/s3-request-presigner');

export async function presignUpload(
  s3: Connection,
  key: string,
  size: number,
  expiresInMs: number,
): Promise<PresignedUpload> {
  const { getSignedUrl } = await presigner();
  const headers = { 'content-length': String(size), 'if-none-match': '*' };
  const command = new PutObjectCommand({ Bucket: s3.bucket, Key: key, ContentLength: size, IfNoneMatch: '*' });
  // A client with the SDK's defaults would sign the checksum of the body that it sees, which is empty.
  command.middlewareStack.add(
    (next) => (args) => {
      const signed = (args.request as { headers: Record<string, string> }).headers;
      for (const name of Object.keys(signed)) if (name.includes('checksum')) delete signed[name];
      return next(args);
    },
    { step: 'build', priority: 'low' },
  );
  const options = { expiresIn: Math.ceil(expiresInMs / 1000), signableHeaders: new Set(Object.keys(headers)) };
  return { url: await s3.call({}, () => getSignedUrl(s3.client, command, options)), headers };
}

export async function presignDownload(
  s3: Connection,
  key: string,
  expiresInMs: number,
  contentType?: string,
): Promise<string> {
  const { getSignedUrl } = await presigner();
  const command = new GetObjectCommand({ Bucket: s3.bucket, Key: key, ResponseContentType: contentType });
  return s3.call({}, () => getSignedUrl(s3.client, command, { expiresIn: Math.ceil(expiresInMs / 1000) }));
}
