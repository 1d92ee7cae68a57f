import * as z from 'zod';
import { dashboardPage, HTML } from '../../dashboard/page.ts';
import { type Route, route } from '../route.ts';

function pageRoute(name: string, path: string): Route {
  return route({
    name,
    summary: 'Open the dashboard, which asks for a token',
    method: 'GET',
    path,
    scope: 'public',
    status: 200,
    response: HTML,
    handle: async () => dashboardPage(path.replace(/\/$/, '')),
  });
}

export const dashboardRoutes: Route[] = [
  pageRoute('getHome', '/'),
  pageRoute('getDashboard', '/dashboard'),

  route({
    name: 'whoami',
    summary: 'Learn what the token is good for',
    method: 'GET',
    path: '/whoami',
    scope: 'read',
    status: 200,
    response: z.object({
      admin: z.boolean(),
      queues: z.array(z.string()).optional().describe('Without it, every queue.'),
    }),
    handle: async ({ caller: { admin, queues } }) => ({ admin, queues: queues?.slice() }),
  }),
];
