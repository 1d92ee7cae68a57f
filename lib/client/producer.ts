import { requireBodySize } from '../core/enqueue-errors.ts';
import { HTTP_LIMITS } from '../core/http-limits.ts';
import { encodeBody, toBase64 } from './bodies.ts';
import { checkOptions } from './options.ts';
import type { Call, Transport } from './transport.ts';
import type { Abortable, BatchMessage, Enqueued, MessageOptions } from './types.ts';

/** Where one queue's requests go. */
export interface Endpoint {
  transport: Transport;
  path: string;
}

/** A message that is checked, and ready to be sent as often as it takes. */
export interface Prepared {
  blob: Blob;
  options: MessageOptions & { idempotencyKey: string; contentType: string };
  /** The key is the client's, so a duplicate can only be its own retry. */
  ownKey: boolean;
}

type Sending = Pick<Call, 'signal' | 'onFailure'>;

/** The gateway escapes a JSON body once more, so a request is kept well under the limit. */
export const REQUEST_BYTES = HTTP_LIMITS.bodyBytes * 0.9;
/** Leaves room for the path and the headers. */
const QUERY_BYTES = HTTP_LIMITS.headerBytes / 2;

export async function enqueue(endpoint: Endpoint, message: BatchMessage, { signal }: Abortable): Promise<Enqueued> {
  const prepared = await prepare(message);
  const { blob, options } = prepared;
  const query = queryOf(options);
  // What a URL or a header cannot carry goes in JSON instead.
  const fits = query.length <= QUERY_BYTES && /^[!-~]+$/.test(options.idempotencyKey);
  if (!fits || blob.size > HTTP_LIMITS.bodyBytes) return (await send(endpoint, [prepared], { signal }))[0] as Enqueued;
  const { value } = await endpoint.transport.call<Enqueued>({
    method: 'POST',
    path: `${endpoint.path}/messages?${query}`,
    headers: { 'idempotency-key': options.idempotencyKey },
    body: blob,
    signal,
  });
  return resultOf(prepared, value);
}

export async function prepare({ body, ...given }: BatchMessage): Promise<Prepared> {
  const checked = checkOptions(given);
  const { blob, contentType } = await encodeBody(body);
  requireBodySize(blob.size);
  const options = {
    ...checked,
    idempotencyKey: checked.idempotencyKey ?? crypto.randomUUID(),
    contentType: checked.contentType ?? contentType,
  };
  return { blob, options, ownKey: checked.idempotencyKey === undefined };
}

/** The content type goes here too: under a text type in the header, API Gateway would decode the body. */
function queryOf({ idempotencyKey: _, attributes, fanIn, ...plain }: MessageOptions): string {
  const under = (prefix: string, fields: object | undefined): [string, string][] =>
    Object.entries(fields ?? {}).flatMap(([name, value]) => (value === undefined ? [] : [[prefix + name, `${value}`]]));
  const pairs = [...under('', plain), ...under('attribute.', attributes), ...under('fanIn.', fanIn)];
  // A REST API does not read a plus as a space.
  return new URLSearchParams(pairs).toString().replaceAll('+', '%20');
}

/** What a message adds to a batch request, at most. */
export function weightOf({ blob, options }: Prepared): number {
  return Math.ceil(blob.size / 3) * 4 + 3 * JSON.stringify(options).length + 32;
}

/** One request's messages. One that is too large for a request comes alone, and goes through S3. */
export async function send(endpoint: Endpoint, request: Prepared[], sending: Sending): Promise<Enqueued[]> {
  const [first] = request;
  if (first && weightOf(first) > REQUEST_BYTES) return [resultOf(first, await upload(endpoint, first, sending))];
  const messages = await Promise.all(
    request.map(async ({ blob, options }) => ({ ...options, bodyBase64: await toBase64(blob) })),
  );
  const call = { method: 'POST', path: `${endpoint.path}/batches`, body: { messages }, ...sending };
  const { value } = await endpoint.transport.call<{ results: Enqueued[] }>(call);
  return request.map((message, index) => resultOf(message, value.results[index] as Enqueued));
}

async function upload(
  { transport, path }: Endpoint,
  { blob, options }: Prepared,
  { signal, onFailure }: Sending,
): Promise<Enqueued> {
  const { value: grant } = await transport.call<{ upload: string; url: string; headers: Record<string, string> }>({
    method: 'POST',
    path: `${path}/uploads`,
    body: { size: blob.size },
    harmless: true,
    signal,
  });
  // fetch sets the length itself, and some runtimes let no one else.
  const { 'content-length': _, ...headers } = grant.headers;
  const response = await transport.transfer(grant.url, { method: 'PUT', headers, body: blob, signal });
  await response.body?.cancel();
  const call = { method: 'POST', path: `${path}/uploads/${encodeURIComponent(grant.upload)}`, body: options };
  return (await transport.call<Enqueued>({ ...call, signal, onFailure })).value;
}

export function resultOf({ ownKey }: Prepared, { id, duplicate }: Enqueued): Enqueued {
  return { id, duplicate: duplicate && !ownKey };
}
