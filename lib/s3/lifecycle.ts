import { GetBucketLifecycleConfigurationCommand, type LifecycleRule } from '@aws-sdk/client-s3';
import type { Deadline } from '../core/deadline.ts';
import type { Connection } from './connection.ts';
import { isNamed } from './failures.ts';

export interface ExpiryRule {
  id: string;
  prefix: string;
}

// An object in these classes cannot be read until it is restored. The others are only cheaper.
const ARCHIVES = new Set<string | undefined>(['GLACIER', 'DEEP_ARCHIVE']);

export function readLifecycle(s3: Connection, deadline: Deadline): Promise<LifecycleRule[]> {
  return s3.call(deadline, async ({ request }) => {
    try {
      const command = new GetBucketLifecycleConfigurationCommand({ Bucket: s3.bucket });
      return (await s3.client.send(command, request('get'))).Rules ?? [];
    } catch (error) {
      if (isNamed(error, 'NoSuchLifecycleConfiguration', 'NotImplemented')) return [];
      throw error;
    }
  });
}

/** The rules that would take a payload away. One that asks for a tag cannot, since payloads have none. */
export function expiring(rules: LifecycleRule[]): ExpiryRule[] {
  return rules
    .filter(({ Status, Filter }) => Status === 'Enabled' && !Filter?.Tag?.Key && !Filter?.And?.Tags?.length)
    .filter(
      ({ Expiration, Transitions = [] }) =>
        Expiration?.Days !== undefined ||
        Expiration?.Date !== undefined ||
        Transitions.some(({ StorageClass }) => ARCHIVES.has(StorageClass)),
    )
    .map(({ ID = '', Filter, Prefix }) => ({ id: ID, prefix: Filter?.And?.Prefix ?? Filter?.Prefix ?? Prefix ?? '' }));
}
