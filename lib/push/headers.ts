import type { IncomingHttpHeaders } from 'node:http';
import { DAY_MS } from '../core/limits.ts';
import type { Message } from '../core/types.ts';

/** What a target is told about a message. Users' text is percent-encoded, since a header can hold only ASCII. */
export function describe(queue: string, message: Message): Record<string, string> {
  // One header for all, because the names of headers lose their case and proxies drop the unusual ones.
  const attributes = Object.entries(message.attributes)
    .map((pair) => pair.map(encodeURIComponent).join('='))
    .join('&');
  return {
    'content-type': message.contentType,
    'content-length': String(message.size),
    'bucketline-queue': queue,
    'bucketline-attempt': String(message.attempt),
    'bucketline-fencing-token': String(message.fencingToken),
    'bucketline-enqueued-at': message.enqueuedAt.toISOString(),
    ...(message.group !== undefined && { 'bucketline-group': encodeURIComponent(message.group) }),
    ...(attributes && { 'bucketline-attributes': attributes }),
  };
}

/**
 * The pause that a reply asks for, up to a day. "At once" counts as no request, or a failing target could use up a
 * day's attempts in a second.
 */
export function retryAfterMs(headers: IncomingHttpHeaders, now: number): number | undefined {
  const value = headers['retry-after']?.trim() ?? '';
  // A date is on the target's clock, which its Date header shows.
  const ms = /^\d+(\.\d+)?$/.test(value) ? Number(value) * 1000 : httpDate(value) - (httpDate(headers.date) || now);
  return ms > 0 ? Math.min(ms, DAY_MS) : undefined;
}

/** All three forms of an HTTP date begin with the weekday. One names no zone, and means GMT. */
function httpDate(text = ''): number {
  if (!/^(mon|tue|wed|thu|fri|sat|sun)/i.test(text)) return Number.NaN;
  return Date.parse(/:\d\d \d{4}$/.test(text) ? `${text} GMT` : text);
}
