import { STATUS_CODES } from 'node:http';
import * as z from 'zod';
import { ERROR_CODES } from '../core/errors.ts';
import type { Access } from './pipeline/access.ts';
import { bytes } from './pipeline/fields.ts';
import { paramsSchemaOf, type Route, statusesOf } from './pipeline/route.ts';

type JsonSchema = z.core.JSONSchema.JSONSchema;

const failure = z.object({ code: z.enum(ERROR_CODES), detail: z.string() });

const problem = failure
  .extend({
    type: z.string(),
    title: z.string(),
    status: z.int(),
    id: z.string().optional().describe('The message that holds an idempotency key.'),
    results: z
      .array(z.union([z.object({ id: z.string(), duplicate: z.boolean() }), z.object({ error: failure })]))
      .optional()
      .describe('What became of each message of a batch.'),
  })
  .loose();

/** The OpenAPI 3.1 description of some routes, made from the schemas that validate their requests. */
export function openApiDocument(routes: Route[]): Record<string, unknown> {
  const paths: Record<string, Record<string, object>> = {};
  for (const route of routes) {
    paths[route.path] = { ...paths[route.path], [route.method.toLowerCase()]: operation(route) };
  }
  return {
    openapi: '3.1.0',
    info: { title: 'bucketline', version: '1', description: 'An ordered, durable queue on ZooKeeper and S3.' },
    // The address is relative to this document, so that it holds under a stage's prefix too.
    servers: [{ url: '.' }],
    paths,
    components: {
      securitySchemes: { token: { type: 'http', scheme: 'bearer' } },
      responses: {
        problem: {
          description: 'An RFC 9457 problem document.',
          headers: {
            'Retry-After': { description: 'Seconds to wait, with 429 and 503.', schema: { type: 'integer' } },
          },
          content: { 'application/problem+json': { schema: jsonSchema(problem, 'output') } },
        },
      },
    },
  };
}

function operation(route: Route): object {
  const headers = Object.entries(route.headers ?? {});
  const successes = statusesOf(route).map((status) => [status, success(status, route.response)]);
  return {
    operationId: route.name,
    summary: route.summary,
    security: security(route.scope),
    parameters: [
      ...parameters('path', paramsSchemaOf(route)),
      ...parameters('query', route.query),
      ...headers.map(([name, description]) => ({ name, in: 'header', description, schema: { type: 'string' } })),
    ],
    requestBody: route.body && requestBody(route.body),
    responses: { ...Object.fromEntries(successes), default: { $ref: '#/components/responses/problem' } },
  };
}

function security(access: Access): object[] {
  return access === 'public' ? [] : [access].flat().map((scope) => ({ token: [scope] }));
}

function parameters(place: 'path' | 'query', schema: z.ZodType | undefined): object[] {
  const { properties = {}, required = [] } = schema ? jsonSchema(schema, 'input') : {};
  return Object.entries(properties as Record<string, JsonSchema>).flatMap(([name, field]): object[] => {
    const parameter = { name, in: place, required: required.includes(name), description: field.description };
    if (field.type !== 'object') return [{ ...parameter, schema: field }];
    // In a query an object's fields are written `name.field`.
    if (!field.properties) {
      const spread = { ...field, propertyNames: { pattern: `^${name}\\.` } };
      return [{ ...parameter, style: 'form', explode: true, schema: spread }];
    }
    return Object.entries(field.properties).map(([part, schema]) => ({
      ...parameter,
      name: `${name}.${part}`,
      schema,
    }));
  });
}

function requestBody(body: z.ZodType): object {
  if (body === bytes) return { description: 'Any bytes, which are kept as they are.', content: { '*/*': {} } };
  const content = { 'application/json': { schema: jsonSchema(body, 'input') } };
  return { required: !body.safeParse({}).success, content };
}

function success(status: number, response: Route['response']): object {
  const description = STATUS_CODES[status];
  if (!response) return { description };
  if (typeof response === 'string') return { description, content: { [response]: { schema: { type: 'string' } } } };
  return { description, content: { 'application/json': { schema: jsonSchema(response, 'output') } } };
}

function jsonSchema(schema: z.ZodType, io: 'input' | 'output'): JsonSchema {
  const { $schema: _, ...converted } = z.toJSONSchema(schema, {
    io,
    unrepresentable: 'any',
    override: ({ zodSchema, jsonSchema }) => {
      if (zodSchema._zod.def.type === 'date') Object.assign(jsonSchema, { type: 'string', format: 'date-time' });
    },
  });
  return converted;
}
