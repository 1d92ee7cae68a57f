import middy from '@middy/core';
import httpRouter from '@middy/http-router';
import type { Context } from 'aws-lambda';
import * as z from 'zod';
import { BucketlineError, messageOf } from '../core/errors.ts';
import { parseInput, quote } from '../core/input.ts';
import type { Runtime } from '../library/runtime.ts';
import { ANONYMOUS, assertScope, assertSees, authenticator, type Caller } from './access.ts';
import { bytes } from './fields.ts';
import { parseJson } from './json.ts';
import { HttpError, problem, statusOf } from './problems.ts';
import { json, Reply } from './reply.ts';
import { bodyOf, type GatewayEvent, headersOf, methodOf, pathOf, percentDecode, queryOf } from './request.ts';
import type { Call, Route } from './route.ts';

/** Lambda gives the first of these, and the local server the second. */
interface HttpContext {
  getRemainingTimeInMillis?(): number;
  hangUp?(): AbortSignal;
}

export type HttpHandler = (event: GatewayEvent, context?: HttpContext) => Promise<Reply>;

const GATEWAY_TIMEOUT_MS = 29_000;
const TIME_TO_ANSWER_MS = 3000;
const NOTHING = z.strictObject({});

/** A Lambda handler that serves some routes. It throws at once if the admin token is missing or weak. */
export function httpHandler(runtime: Runtime, routes: Route[]): HttpHandler {
  const authenticate = authenticator(runtime);
  const find = router(routes);

  const respond = async (event: GatewayEvent, context: HttpContext): Promise<Reply> => {
    let caller = ANONYMOUS;
    let found: Match | undefined;
    try {
      found = find(methodOf(event), pathOf(event));
      const headers = headersOf(event);
      if (found.route.scope !== 'public') caller = await authenticate(headers.authorization);
      const { params, query, body } = admit(found, caller, event, headers);
      const call: Call = {
        params,
        query,
        body,
        headers,
        caller,
        runtime,
        line: async () => (await runtime.connection()).line,
        stores: async () => (await runtime.connection()).stores,
        hangUp: () => context.hangUp?.(),
        timeLeftMs: () => timeLeftMs(context),
      };
      return replyOf(found.route, await found.route.handle(call));
    } catch (error) {
      if (statusOf(error) >= 500) {
        // The route's name, since a path may hold a lease.
        const fields = { route: found?.route.name, queue: found?.params.queue, error: messageOf(error) };
        const stack = error instanceof Error && !(error instanceof BucketlineError) ? error.stack : undefined;
        runtime.logger.error({ ...fields, stack }, 'A request failed');
      }
      return problem(error, caller !== ANONYMOUS);
    }
  };

  const timeoutEarlyResponse = (): Reply =>
    problem(new HttpError(503, 'OUTCOME_UNKNOWN', 'The function ran out of time, and may have done some of the work.'));
  const handler = middy<GatewayEvent, Reply>({ timeoutEarlyInMillis: 250, timeoutEarlyResponse }).handler(respond);
  return (event, context) => handler(event, context as Context);
}

function timeLeftMs(context: HttpContext): number {
  const remainingMs = Math.min(context.getRemainingTimeInMillis?.() ?? Infinity, GATEWAY_TIMEOUT_MS);
  return Math.max(0, remainingMs - TIME_TO_ANSWER_MS);
}

interface Match {
  route: Route;
  /** Still percent-encoded. */
  params: Record<string, string>;
}

function router(routes: Route[]): (method: string, path: string) => Match {
  type Lookup = { httpMethod: string; path: string; pathParameters?: Record<string, string> };
  const paths = [...new Set(routes.map(({ path }) => path))];
  // It is asked only for the path, so that a wrong method can be told from a wrong path.
  const lookUp = httpRouter({
    routes: paths.map((path) => {
      const candidates = routes.filter((route) => route.path === path);
      return { method: 'GET', path, handler: () => candidates };
    }),
    notFoundResponse: () => [],
  } as never) as unknown as (lookup: Lookup) => Route[];

  return (method, path) => {
    const lookup: Lookup = { httpMethod: 'GET', path };
    const candidates = lookUp(lookup);
    const route = candidates.find((candidate) => candidate.method === (method === 'HEAD' ? 'GET' : method));
    if (route) return { route, params: lookup.pathParameters ?? {} };
    if (candidates.length === 0) {
      throw new BucketlineError('NOT_FOUND', `There is no route ${quote(path)}. GET /openapi.json lists them all.`);
    }
    const allow = candidates.map((candidate) => candidate.method).join(', ');
    throw new HttpError(405, 'INVALID_INPUT', `This route takes ${allow}, not ${quote(method)}.`, { allow });
  };
}

/** Checks the caller's rights, and only then what they sent. */
function admit(
  { route, params: encoded }: Match,
  caller: Caller,
  event: GatewayEvent,
  headers: Call['headers'],
): Pick<Call, 'params' | 'query' | 'body'> {
  assertScope(caller, route.scope);
  const given = Object.fromEntries(Object.entries(encoded).map(([name, text]) => [name, percentDecode(text, 'path')]));
  const params = route.params && parseInput(route.params, given, 'path parameter');
  const open = route.scope === 'public';
  if (!open && given.queue !== undefined) assertSees(caller, given.queue);
  // Monitors and webhook senders add parameters of their own.
  const query = open && !route.query ? {} : parseInput(route.query ?? NOTHING, queryOf(event), 'query');
  const raw = bodyOf(event, headers);
  // A route that takes no body still reads it: a purge that was told `{ "group": "a" }` must not purge all.
  const body = route.body === bytes ? raw : parseInput(route.body ?? NOTHING, parseJson(raw), 'request');
  return { params, query, body };
}

function replyOf({ status, response }: Route, result: unknown): Reply {
  if (result instanceof Reply) return result;
  const success = typeof status === 'number' ? status : status[0];
  if (typeof response === 'string') return new Reply(success, String(result), { 'content-type': response });
  return response ? json(success, result) : new Reply(success);
}
