import { join } from 'node:path';
import { startEmbeddedS3 } from '../../../infra/local/s3.ts';
import { portFor } from '../../../infra/local/server-process.ts';
import { startZooKeeper } from '../../../infra/local/zookeeper.ts';
import { useDevSettings } from './connection.ts';
import { readSettings, secretsOf, writeSettings } from './dev-folder.ts';

/** Runs ZooKeeper and S3 on the folder's data for the length of `work`, and points this process at them. */
export async function withLocalStores(folder: string, work: () => Promise<void>): Promise<void> {
  const earlier = readSettings(folder);
  const starts = [
    samePort(earlier.BUCKETLINE_ZOOKEEPER).then((port) =>
      startZooKeeper({ directory: join(folder, 'zookeeper'), port }),
    ),
    samePort(earlier.AWS_ENDPOINT_URL_S3).then((port) =>
      startEmbeddedS3({ directory: join(folder, 's3'), bucket: 'bucketline', port }),
    ),
  ] as const;
  try {
    const [zookeeper, s3] = await Promise.all(starts);
    const settings = { BUCKETLINE_ZOOKEEPER: zookeeper.address, ...s3.env, ...secretsOf(folder) };
    writeSettings(folder, settings);
    useDevSettings(settings);
    await work();
  } finally {
    await Promise.allSettled(starts.map(async (start) => (await start).stop()));
  }
}

/** Gives the port of the last start if it is free, so that workers which were left running carry on. */
async function samePort(address: string | undefined): Promise<number | undefined> {
  return address ? portFor('A store', Number(address.split(':').at(-1))).catch(() => undefined) : undefined;
}
