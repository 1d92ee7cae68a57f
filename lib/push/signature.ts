import { createHmac } from 'node:crypto';
import * as z from 'zod';
import { BucketlineError } from '../core/errors.ts';

const MIN_KEY_BYTES = 16;

/** The keys in `BUCKETLINE_SIGNING_SECRET`. There may be several, so that one can be replaced without a gap. */
export function signingKeys(env: NodeJS.ProcessEnv): Buffer[] {
  const secrets = (env.BUCKETLINE_SIGNING_SECRET ?? '').split(/[\s,]+/).filter(Boolean);
  if (secrets.length === 0) throw unusable('is not set');
  return secrets.map((secret) => {
    const encoded = secret.replace(/^whsec_/, '').replace(/=+$/, '');
    const padded = encoded.padEnd(Math.ceil(encoded.length / 4) * 4, '=');
    if (!z.base64().safeParse(padded).success) throw unusable('is not base64');
    const key = Buffer.from(padded, 'base64');
    if (key.length < MIN_KEY_BYTES) throw unusable(`has fewer than ${MIN_KEY_BYTES} bytes`);
    return key;
  });
}

/** The headers of Standard Webhooks. Its own package would decode the body as text, and so sign other bytes. */
export async function sign(
  keys: Buffer[],
  id: string,
  now: number,
  body: AsyncIterable<Uint8Array> | Iterable<Uint8Array>,
): Promise<Record<string, string>> {
  const timestamp = String(Math.floor(now / 1000));
  const hmacs = keys.map((key) => createHmac('sha256', key).update(`${id}.${timestamp}.`));
  for await (const chunk of body) for (const hmac of hmacs) hmac.update(chunk);
  return {
    'webhook-id': id,
    'webhook-timestamp': timestamp,
    'webhook-signature': hmacs.map((hmac) => `v1,${hmac.digest('base64')}`).join(' '),
  };
}

function unusable(fault: string): BucketlineError {
  return new BucketlineError(
    'INVALID_INPUT',
    `BUCKETLINE_SIGNING_SECRET ${fault}, so messages for targets are kept and not sent. Make one with: echo "whsec_$(openssl rand -base64 32)"`,
  );
}
