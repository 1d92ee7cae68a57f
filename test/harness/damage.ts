import { GetObjectCommand, ListObjectsV2Command, PutObjectCommand, S3Client } from '@aws-sdk/client-s3';
import { onTestFinished } from 'vitest';

/** Changes the last byte of the queue's S3 objects that hold `text`. The queue's name must be its own in the S3 bucket. */
export async function damageObjects(queue: string, text: string) {
  const s3 = new S3Client({ forcePathStyle: true, requestChecksumCalculation: 'WHEN_REQUIRED' });
  onTestFinished(() => s3.destroy());
  const Bucket = process.env.BUCKETLINE_S3_BUCKET;
  const { Contents = [] } = await s3.send(new ListObjectsV2Command({ Bucket, Prefix: `${queue}/` }));
  let damaged = 0;
  for (const { Key } of Contents) {
    const Body = Buffer.from(await (await s3.send(new GetObjectCommand({ Bucket, Key }))).Body.transformToByteArray());
    if (!Body.includes(text)) continue;
    Body[Body.length - 1] ^= 1;
    await s3.send(new PutObjectCommand({ Bucket, Key, Body }));
    damaged++;
  }
  if (damaged === 0) throw new Error(`No object of ${queue} holds ${text}.`);
}
