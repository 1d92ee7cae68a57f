export { type Counters, ZooKeeper } from './client.ts';
export type { ZooKeeperOptions } from './config.ts';
export { MAX_TRANSACTION_BYTES } from './transaction.ts';
export type * from './types.ts';
