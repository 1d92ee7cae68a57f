import type * as z from 'zod';
import type { Line } from '../library/line.ts';
import type { Runtime } from '../library/runtime.ts';
import type { Stores } from '../storage/stores.ts';
import type { Access, Caller } from './access.ts';
import type { Reply } from './reply.ts';
import type { RequestHeaders } from './request.ts';

/** A request that has passed its route's checks. */
export interface Call<Params = unknown, Query = unknown, Body = unknown> {
  params: Params;
  query: Query;
  body: Body;
  headers: RequestHeaders;
  caller: Caller;
  runtime: Runtime;
  /** The connection, which is made on first use. */
  line(): Promise<Line>;
  /** Its stores, for the API's own records and probes. */
  stores(): Promise<Stores>;
  /** Aborted when the caller hangs up or the local server closes. Lambda tells a function of neither. */
  hangUp(): AbortSignal | undefined;
  /** How long work may go on and still leave time to answer. */
  timeLeftMs(): number;
}

/** Routing, access, validation and openapi.json all come from this one declaration. */
export interface Route<Params = unknown, Query = unknown, Body = unknown, Result = unknown> {
  /** The operation's id in openapi.json. */
  name: string;
  summary: string;
  method: 'GET' | 'POST' | 'PUT' | 'PATCH' | 'DELETE';
  /** With parameters in braces. A token must also be good for the queue that `{queue}` names. */
  path: string;
  scope: Access;
  params?: z.ZodType<Params>;
  query?: z.ZodType<Query>;
  /** The headers that the route reads, and what each means. */
  headers?: Record<string, string>;
  /** A schema for JSON, or `bytes`. */
  body?: z.ZodType<Body>;
  /** The status of a success. To answer with any but the first, return a `Reply`. */
  status: number | [number, ...number[]];
  /** A schema for JSON, or the media type of the text that `handle` returns. */
  response?: z.ZodType<Result> | string;
  handle(call: Call<Params, Query, Body>): Promise<NoInfer<Result> | Reply>;
}

/** Infers the types that `handle` takes and returns from the schemas beside it. */
export function route<Params, Query, Body, Result>(declaration: Route<Params, Query, Body, Result>): Route {
  return declaration;
}
