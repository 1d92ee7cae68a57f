import { messageOf } from '../core/errors.ts';
import { refuseLoss } from '../core/json.ts';
import { invalid } from './errors.ts';
import type { Body } from './types.ts';

interface Encoded {
  /** A `Blob`, because it can be sent again. */
  blob: Blob;
  contentType: string;
}

const BINARY = 'application/octet-stream';

export async function encodeBody(body: Body): Promise<Encoded> {
  if (typeof body === 'string') {
    if (/\p{Cs}/u.test(body)) throw invalid('The body holds half a surrogate pair, which UTF-8 cannot. Send bytes.');
    return { blob: new Blob([body]), contentType: 'text/plain; charset=utf-8' };
  }
  if (body instanceof Blob) return { blob: body, contentType: body.type || BINARY };
  if (body instanceof ArrayBuffer || ArrayBuffer.isView(body)) {
    return { blob: new Blob([body as ArrayBuffer]), contentType: BINARY };
  }
  if (typeof body === 'object' && body !== null && Symbol.asyncIterator in body) {
    const chunks: Blob[] = [];
    for await (const chunk of body as AsyncIterable<ArrayBuffer>) chunks.push(new Blob([chunk]));
    return { blob: new Blob(chunks), contentType: BINARY };
  }
  return {
    blob: new Blob([toJson(body, 'A body is bytes, a string, a stream or a JSON value, and this is none')]),
    contentType: 'application/json',
  };
}

/** `refusal` begins the error for a value that JSON cannot hold. */
export function toJson(value: unknown, refusal: string): string {
  try {
    const text: string | undefined = JSON.stringify(value, refuseLoss);
    if (text === undefined) throw new Error(`it is ${typeof value}`);
    return text;
  } catch (error) {
    throw invalid(`${refusal}: ${messageOf(error)}.`);
  }
}

/** How many bytes may be the arguments of one call. */
const CHUNK = 8192;

export async function toBase64(blob: Blob): Promise<string> {
  const bytes = new Uint8Array(await blob.arrayBuffer());
  let binary = '';
  for (let at = 0; at < bytes.length; at += CHUNK) binary += String.fromCharCode(...bytes.subarray(at, at + CHUNK));
  return btoa(binary);
}

export function fromBase64(base64: string): Uint8Array<ArrayBuffer> {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return bytes;
}
