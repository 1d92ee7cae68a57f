import { createHmac, randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { createServer, type IncomingHttpHeaders, type RequestListener, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { buffer } from 'node:stream/consumers';
import { onTestFinished, vi } from 'vitest';

export interface Delivery {
  path: string;
  headers: Record<string, string>;
  body: Buffer;
}

export const newSecret = () => `whsec_${randomBytes(32).toString('base64')}`;

/** A server that is closed when the test ends. */
export async function listen(listener: RequestListener, address = '127.0.0.1') {
  const server = createServer(listener);
  await once(server.listen(0, address), 'listening');
  const { port } = server.address() as AddressInfo;
  const down = async () => {
    const closed = new Promise((resolve) => server.close(resolve));
    server.closeAllConnections();
    await closed;
  };
  onTestFinished(down);
  return {
    server,
    port,
    url: `http://127.0.0.1:${port}/`,
    down,
    up: () => once(server.listen(port, address), 'listening'),
  };
}

/** Keeps what it is sent, and answers 200 unless `answer` does otherwise. The answer waits for `answer` to return. */
export async function testTarget(answer?: (delivery: Delivery, response: ServerResponse) => unknown, address?: string) {
  const received: Delivery[] = [];
  const server = await listen(async (request, response) => {
    const body = await buffer(request).catch(() => undefined);
    if (!body) return;
    const delivery = { path: request.url as string, headers: request.headers as Record<string, string>, body };
    received.push(delivery);
    await answer?.(delivery, response);
    response.end();
  }, address);
  return {
    ...server,
    received,
    texts: () => received.map(({ body }) => body.toString()),
    got: (count: number, timeout = 40_000) =>
      vi.waitUntil(() => received.length >= count, { timeout, interval: 5 }).then(() => received),
  };
}

/** The signature as the specification defines it, for bodies that are not text. */
export function signatureOf(secret: string, headers: IncomingHttpHeaders, body: Buffer) {
  const content = Buffer.concat([Buffer.from(`${headers['webhook-id']}.${headers['webhook-timestamp']}.`), body]);
  return `v1,${createHmac('sha256', Buffer.from(secret.replace('whsec_', ''), 'base64'))
    .update(content)
    .digest('base64')}`;
}

export function gate() {
  let open = () => {};
  const opened = new Promise<void>((resolve) => {
    open = resolve;
  });
  return { open, opened };
}
