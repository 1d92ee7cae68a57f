import { BucketlineError } from '../core/errors.ts';
import { quote } from '../core/input.ts';
import { refuseProto } from './json.ts';
import { HTTP_LIMITS } from './limits.ts';
import { HttpError, tooLarge } from './problems.ts';

type Values<T> = Record<string, T | undefined> | null;

/** What is read of an event from a REST API, an HTTP API (payload 1.0 or 2.0) or a function URL. */
export interface GatewayEvent {
  version?: string;
  httpMethod?: string;
  path?: string;
  rawPath?: string;
  rawQueryString?: string;
  queryStringParameters?: Values<string>;
  multiValueQueryStringParameters?: Values<string[]>;
  headers?: Values<string>;
  body?: string | null;
  isBase64Encoded?: boolean;
  requestContext?: { stage?: string; domainName?: string; http?: { method: string } };
}

/** With names in lower case. */
export type RequestHeaders = Record<string, string | undefined>;

export function methodOf(event: GatewayEvent): string {
  return event.requestContext?.http?.method ?? event.httpMethod ?? '';
}

/** The path, percent-encoded. Only an HTTP API puts its stage in front, and only it decodes the path on the way. */
export function pathOf({ version, rawPath, path, requestContext = {} }: GatewayEvent): string {
  const { stage, domainName } = requestContext;
  const full = rawPath ?? path ?? '/';
  if (!version) return full;
  const own = stage && full.startsWith(`/${stage}/`) ? full.slice(stage.length + 1) : full;
  return domainName && !domainName.includes('.lambda-url.') ? own.replaceAll('%', '%25') : own;
}

export function headersOf(event: GatewayEvent): RequestHeaders {
  const headers: RequestHeaders = Object.create(null);
  for (const name in event.headers) headers[name.toLowerCase()] = event.headers[name];
  return headers;
}

/** The query, in which `a.b=c` is `{ a: { b: 'c' } }`. Only the first dot divides, so `b` may be any text. */
export function queryOf(event: GatewayEvent): Record<string, unknown> {
  const query: Record<string, string | Record<string, string>> = Object.create(null);
  for (const [name, value] of pairsOf(event)) {
    const dot = name.indexOf('.');
    const outer = dot < 0 ? name : name.slice(0, dot);
    if (dot >= 0) query[outer] ??= Object.create(null);
    const [holder, key] = dot < 0 ? [query, name] : [query[outer], name.slice(dot + 1)];
    if (typeof holder !== 'object' || key in holder) {
      throw new BucketlineError('INVALID_INPUT', `The query parameter ${quote(name)} is given more than once.`);
    }
    holder[key] = refuseProto(key, value);
  }
  return query;
}

function pairsOf(event: GatewayEvent): [string, string][] {
  if (event.rawQueryString === undefined) {
    return Object.entries(event.multiValueQueryStringParameters ?? event.queryStringParameters ?? {}).flatMap(
      ([name, values]) => [values ?? ''].flat().map((value): [string, string] => [name, value]),
    );
  }
  // URLSearchParams would turn a bad escape into U+FFFD, and so make one group or key of many.
  const pairs = event.rawQueryString.replaceAll('+', ' ').split('&').filter(Boolean);
  return pairs.map((pair) => {
    const [name = '', ...value] = pair.split('=');
    return [percentDecode(name, 'query'), percentDecode(value.join('='), 'query')];
  });
}

export function percentDecode(text: string, where: 'path' | 'query'): string {
  try {
    return decodeURIComponent(text);
  } catch {
    throw new BucketlineError(
      'INVALID_INPUT',
      `${quote(text)} in the ${where} has bad percent-encoding. Encode text as UTF-8, and a percent sign as %25.`,
    );
  }
}

/** The bytes that the caller sent. */
export function bodyOf(event: GatewayEvent, headers: RequestHeaders): Buffer {
  const encoding = headers['content-encoding'];
  if (encoding && encoding.toLowerCase() !== 'identity') {
    const advice = 'Leave it out, and name a compressed format in Content-Type.';
    throw new HttpError(415, 'INVALID_INPUT', `Content-Encoding ${quote(encoding)} is not supported. ${advice}`);
  }
  const text = event.body ?? '';
  const body = Buffer.from(text, event.isBase64Encoded ? 'base64' : 'utf8');
  // The gateway decodes what it takes for text, and puts U+FFFD, which is longer, where that fails.
  if (!event.isBase64Encoded && body.length > Number(headers['content-length']) && text.includes('\uFFFD')) {
    throw new BucketlineError(
      'INVALID_INPUT',
      'The body is not UTF-8, and API Gateway altered it because its Content-Type is a text type. ' +
        'Send it as application/octet-stream, with its real type in the query parameter "contentType".',
    );
  }
  if (body.length > HTTP_LIMITS.bodyBytes) throw tooLarge();
  return body;
}
