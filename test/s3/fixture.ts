import { randomUUID } from 'node:crypto';
import { onTestFinished, vi } from 'vitest';
import { S3Store } from '../../lib/s3/index.ts';
import { s3Proxy } from '../harness/s3-proxy.ts';

export const bucket = process.env.BUCKETLINE_S3_BUCKET as string;
export const onMinio = process.env.BUCKETLINE_TEST_S3 === 'minio';
export const CLIENTS = ['its own client', "a user's client"] as const;

/** Payloads behind a proxy, and a folder that no other test uses. */
export async function setUp(client: (typeof CLIENTS)[number] = 'its own client', name = bucket) {
  const proxy = await s3Proxy();
  vi.stubEnv('AWS_ENDPOINT_URL_S3', proxy.endpoint);
  const payloads = new S3Store({ bucket: name, client: client === 'its own client' ? undefined : proxy.client() });
  onTestFinished(async () => {
    vi.unstubAllEnvs();
    payloads.close();
    await proxy.close();
  });
  const operations = () => proxy.requests.map(({ operation }) => operation);
  return { proxy, payloads, operations, folder: `payloads-${randomUUID()}/` };
}

export async function* inChunks(bytes: Buffer, size = 100_003) {
  for (let start = 0; start < bytes.length; start += size) yield bytes.subarray(start, start + size);
}

export async function collect<T>(items: AsyncIterable<T>) {
  const all: T[] = [];
  for await (const item of items) all.push(item);
  return all;
}
