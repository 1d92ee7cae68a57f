import { isUtf8 } from 'node:buffer';
import { once } from 'node:events';
import { createServer, type IncomingMessage, type ServerResponse, STATUS_CODES } from 'node:http';
import type { AddressInfo } from 'node:net';
import type { Duplex } from 'node:stream';
import { HTTP_LIMITS } from '../core/http-limits.ts';
import type { Runtime } from '../library/runtime.ts';
import { apiHandler } from './api.ts';
import { HttpError, problem, type Reply, tooLarge } from './pipeline/reply.ts';
import type { GatewayEvent } from './pipeline/request.ts';

export interface Server {
  url: string;
  /** Ends long polls, lets other requests finish, and then closes every connection. */
  close(): Promise<void>;
}

/** Longer than load balancers keep an idle connection, so that none sends on one that is being closed. */
const KEEP_ALIVE_MS = 65_000;
const REQUEST_TIMEOUT_MS = 30_000;
/** How long running requests get to finish when the server closes. */
const CLOSE_TIMEOUT_MS = 10_000;
/** How long a refused caller may go on sending. Many read no answer until they have finished. */
const LINGER_MS = 2000;
const TEXT_TYPE = /^text\/|json|xml|javascript/i;

/** Stands in for API Gateway and Lambda: it turns requests into events for the same handler, under the same limits. */
export async function listen(runtime: Runtime, address: { port: number; host?: string }): Promise<Server> {
  const handler = apiHandler(runtime);
  const hangUps = new Set<AbortController>();
  let closing = false;

  const hangUpOf = (response: ServerResponse): AbortSignal => {
    const controller = new AbortController();
    const end = (): void => {
      hangUps.delete(controller);
      controller.abort(new HttpError(408, 'TIMEOUT', 'The caller hung up, or the server is closing.'));
    };
    hangUps.add(controller);
    if (closing || response.closed) end();
    else response.once('close', end);
    return controller.signal;
  };

  const serve = (request: IncomingMessage, response: ServerResponse): void => {
    readBody(request, async (body) => {
      if (!body || !fitsInEvent(body, request)) return refuse(request, response);
      const reply = await handler(eventOf(request, body), { hangUp: () => hangUpOf(response) });
      if (closing) response.setHeader('connection', 'close');
      send(response, reply);
    });
  };

  const options = {
    maxHeaderSize: HTTP_LIMITS.headerBytes,
    keepAliveTimeout: KEEP_ALIVE_MS,
    requestTimeout: REQUEST_TIMEOUT_MS,
    connectionsCheckingInterval: 5000,
  };
  const server = createServer(options, serve)
    .on('clientError', refuseUnreadable)
    .on('checkContinue', (request, response) => {
      if (!declaresTooMuch(request)) response.writeContinue();
      serve(request, response);
    });
  await once(server.listen(address.port, address.host ?? '127.0.0.1'), 'listening');

  const { address: host, family, port } = server.address() as AddressInfo;
  return {
    url: `http://${family === 'IPv6' ? `[${host}]` : host}:${port}`,
    async close() {
      closing = true;
      for (const hangUp of hangUps) hangUp.abort(new HttpError(503, 'OUTCOME_UNKNOWN', 'The server is closing.'));
      const impatience = setTimeout(() => server.closeAllConnections(), CLOSE_TIMEOUT_MS);
      await new Promise((resolve) => server.close(resolve));
      clearTimeout(impatience);
    },
  };
}

function declaresTooMuch(request: IncomingMessage): boolean {
  return Number(request.headers['content-length']) > HTTP_LIMITS.bodyBytes;
}

/** Calls back with no body as soon as it is known to be too large, and not at all if the caller hangs up. */
function readBody(request: IncomingMessage, done: (body?: Buffer) => void): void {
  if (declaresTooMuch(request)) {
    done();
    return;
  }
  const chunks: Buffer[] = [];
  let size = 0;
  const finish = (): void => done(chunks.length === 1 ? chunks[0] : Buffer.concat(chunks, size));
  request.on('end', finish).on('data', function collect(chunk: Buffer) {
    chunks.push(chunk);
    size += chunk.length;
    if (size <= HTTP_LIMITS.bodyBytes) return;
    request.off('data', collect).off('end', finish);
    done();
  });
}

/** The gateway passes text as a JSON string, in which a byte can take six. */
function fitsInEvent(body: Buffer, request: IncomingMessage): boolean {
  const room = HTTP_LIMITS.eventBytes - 2 * HTTP_LIMITS.headerBytes;
  if (body.length * 6 <= room || !TEXT_TYPE.test(request.headers['content-type'] ?? '')) return true;
  return Buffer.byteLength(JSON.stringify(body.toString())) <= room;
}

function eventOf(request: IncomingMessage, body: Buffer): GatewayEvent {
  const url = request.url ?? '/';
  const mark = url.indexOf('?');
  const headers = request.headers as Record<string, string>;
  // Node reads headers as Latin-1 and the gateway as UTF-8. Only this one holds users' own text.
  const key = headers['idempotency-key'];
  const keyBytes = key && /[^ -~]/.test(key) ? Buffer.from(key, 'latin1') : undefined;
  if (keyBytes && isUtf8(keyBytes)) headers['idempotency-key'] = keyBytes.toString();
  return {
    version: '2.0',
    rawPath: mark < 0 ? url : url.slice(0, mark),
    rawQueryString: mark < 0 ? '' : url.slice(mark + 1),
    headers,
    body: body.toString('base64'),
    isBase64Encoded: true,
    requestContext: { http: { method: request.method ?? '' } },
  };
}

function send(response: ServerResponse, { statusCode, headers, body }: Reply): void {
  if (statusCode !== 204) headers['content-length'] = String(Buffer.byteLength(body));
  response.writeHead(statusCode, headers).end(body);
}

/** Answers at once, and throws away what still comes: closing now would reset the connection and lose the answer. */
function refuse(request: IncomingMessage, response: ServerResponse): void {
  const { statusCode, headers, body } = problem(tooLarge());
  response.writeHead(statusCode, { ...headers, 'content-length': Buffer.byteLength(body), connection: 'close' });
  response.write(body);
  const linger = setTimeout(() => response.end(), request.complete ? 0 : LINGER_MS);
  response.once('close', () => clearTimeout(linger));
  request.once('end', () => response.end()).resume();
}

/** Node's own answers to what it cannot parse have no body. */
function refuseUnreadable(error: NodeJS.ErrnoException, socket: Duplex): void {
  if (!socket.writable || error.code === 'ECONNRESET') {
    if (!socket.writableEnded) socket.destroy();
    return;
  }
  const { statusCode, headers, body } = problem(unreadable(error));
  const lines = Object.entries({ ...headers, 'content-length': Buffer.byteLength(body), connection: 'close' });
  const head = lines.map(([name, value]) => `${name}: ${value}\r\n`).join('');
  socket.end(`HTTP/1.1 ${statusCode} ${STATUS_CODES[statusCode]}\r\n${head}\r\n${body}`);
  setTimeout(() => socket.destroy(), LINGER_MS).unref();
}

function unreadable({ code, message }: NodeJS.ErrnoException): HttpError {
  if (code === 'ERR_HTTP_REQUEST_TIMEOUT') {
    return new HttpError(408, 'TIMEOUT', `The request did not arrive within ${REQUEST_TIMEOUT_MS / 1000} s.`);
  }
  if (code === 'HPE_INVALID_URL') {
    return new HttpError(
      400,
      'INVALID_INPUT',
      'The URL holds a character that needs percent-encoding, as %C3%A9 for é.',
    );
  }
  if (code !== 'HPE_HEADER_OVERFLOW') {
    return new HttpError(400, 'INVALID_INPUT', `The request is not HTTP: ${message}.`);
  }
  const advice = 'POST /queues/{queue}/batches takes long attributes in its body.';
  return new HttpError(431, 'TOO_LARGE', `The URL and headers are over ${HTTP_LIMITS.headerBytes} bytes. ${advice}`);
}
