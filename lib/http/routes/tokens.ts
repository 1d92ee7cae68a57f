import * as z from 'zod';
import { nextCursor, pageQuery, takePage } from '../pages.ts';
import { type Route, route } from '../route.ts';
import { createToken, listTokens, revokeToken, SCOPES, tokenOptionsSchema } from '../tokens.ts';

const tokenSchema = z.object({
  id: z.string(),
  scopes: z.array(z.enum(SCOPES)),
  queues: z.array(z.string()).optional().describe('Without it, every queue.'),
  createdAt: z.date(),
});

export const tokenRoutes: Route[] = [
  route({
    name: 'createToken',
    summary: 'Make a token. This answer is the only place where it is ever shown',
    method: 'POST',
    path: '/tokens',
    scope: 'admin',
    body: tokenOptionsSchema,
    status: 201,
    response: tokenSchema.extend({ token: z.string() }),
    handle: async ({ body, stores }) => createToken(await stores(), body),
  }),

  route({
    name: 'listTokens',
    summary: 'List tokens',
    method: 'GET',
    path: '/tokens',
    scope: 'admin',
    query: pageQuery,
    status: 200,
    response: z.object({ tokens: z.array(tokenSchema), next: nextCursor }),
    async handle({ query: { after, limit }, stores }) {
      const tokens = await listTokens(await stores(), { after, limit: limit + 1 });
      const { items, next } = await takePage(tokens, limit, ({ id }) => id);
      return { tokens: items, next };
    },
  }),

  route({
    name: 'revokeToken',
    summary: 'Revoke a token, at once and on every instance',
    method: 'DELETE',
    path: '/tokens/{id}',
    scope: 'admin',
    params: z.object({ id: z.string() }),
    status: 204,
    handle: async ({ params, stores }) => revokeToken(await stores(), params.id),
  }),
];
