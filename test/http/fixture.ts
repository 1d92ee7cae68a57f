import { randomBytes } from 'node:crypto';
import { buffer } from 'node:stream/consumers';
import { Ajv2020 } from 'ajv/dist/2020.js';
import addFormats from 'ajv-formats';
import { expect, onTestFinished } from 'vitest';
import { silent } from '../../lib/core/logger.ts';
import { apiRoutes } from '../../lib/http/api.ts';
import { openApiDocument } from '../../lib/http/openapi.ts';
import { listen } from '../../lib/http/server.ts';
import { objectKey } from '../../lib/storage/layout.ts';
import { testLine } from '../harness/line.ts';
import { listen as listenPlainly } from '../push/target.ts';

export const ADMIN = randomBytes(24).toString('hex');
export const ALL_BYTES = Buffer.from(Array.from({ length: 256 }, (_, byte) => byte));

const openApi = JSON.parse(JSON.stringify(openApiDocument(apiRoutes())));
const ajv = addFormats(new Ajv2020({ strict: false }));

/** Fails unless openapi.json describes the response. */
function assertConforms(method, path, { status, headers, body }) {
  const pathname = path.split('?')[0];
  const template = Object.keys(openApi.paths).find((each) =>
    new RegExp(`^${each.replace(/\{\w+\}/g, '[^/]+')}/?$`).test(pathname),
  );
  const described =
    status >= 400
      ? openApi.components.responses.problem
      : openApi.paths[template][method.toLowerCase()].responses[status];
  expect(described, `${method} ${template} does not declare ${status}`).toBeDefined();
  if (!described.content) return expect(body).toBeUndefined();
  const validate = ajv.compile(described.content[headers.get('content-type')].schema);
  validate(body);
  expect(validate.errors, `${method} ${path} gave ${status}`).toBeNull();
  if (status === 429 || status === 503) expect(headers.get('retry-after')).toMatch(/^\d+$/);
}

export function testRuntime(line, env = {}) {
  const logged = [];
  const log = (fields, message) => logged.push({ ...fields, message });
  const logger = { ...silent, warn: log, error: log };
  return { connection: async () => line, env: { BUCKETLINE_ADMIN_TOKEN: ADMIN, ...env }, logger, logged };
}

/** The local server on a root of its own. `call` sends the admin token unless it is given another, or `null`. */
export async function testApi({ line: given = undefined, env = {} } = {}) {
  const line = given ?? (await testLine());
  const runtime = testRuntime(line, env);
  const server = await listen(runtime, { port: 0, host: '127.0.0.1' });
  onTestFinished(() => server.close());

  const call = async (request, { token = ADMIN, json = undefined, headers = {}, ...init } = {}) => {
    const [method, path] = request.split(' ');
    const response = await fetch(server.url + path, {
      method,
      headers: { ...(token && { authorization: `Bearer ${token}` }), ...headers },
      body: json === undefined ? undefined : JSON.stringify(json),
      ...init,
    });
    const text = await response.text();
    const body = /json/.test(response.headers.get('content-type') ?? '') ? JSON.parse(text) : text || undefined;
    const answer = { status: response.status, headers: response.headers, body };
    assertConforms(method, path, answer);
    return answer;
  };
  const token = async (scopes, queues = undefined) =>
    (await call('POST /tokens', { json: { scopes, queues } })).body.token;
  return { url: server.url, server, line, runtime, call, token };
}

/** A server with a queue called "q". */
export async function testQueue(settings = {}, options = {}) {
  const api = await testApi(options);
  return { ...api, queue: await api.line.createQueue('q', settings) };
}

/** Drains a queue, and returns what was in it. */
export async function received(queue) {
  const messages = [];
  await queue.drainBatch(
    async (batch) => {
      for (const message of batch) {
        const { id, group, priority, attributes, contentType } = message;
        const body = await message.bytes();
        messages.push({ id, group, priority, attributes, contentType, body, text: body.toString() });
      }
    },
    { maxMessages: 1000 },
  );
  return messages;
}

/** The S3 keys of the large bodies in the queue "q". */
export async function largeKeys(line) {
  const { queue } = await line.queues.current('q');
  const keys = [];
  for await (const { objects } of line.stores.s3.list(objectKey(queue, '')))
    keys.push(...objects.map(({ key }) => key));
  return keys;
}

export async function testServer(listener) {
  return new URL((await listenPlainly(listener)).url).origin;
}

/** Passes requests on to the API, and cuts the connection in place of each answer that `cuts` picks. */
export function cuttingProxy(url, cuts) {
  return testServer(async (request, response) => {
    const { host, connection, 'content-length': length, 'transfer-encoding': chunked, ...headers } = request.headers;
    const answer = await fetch(url + request.url, { method: request.method, headers, body: await buffer(request) });
    const body = await answer.text();
    if (cuts(request)) response.destroy();
    else response.writeHead(answer.status, { 'content-type': 'application/json' }).end(body);
  });
}
