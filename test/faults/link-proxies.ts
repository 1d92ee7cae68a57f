import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { parentPort, workerData } from 'node:worker_threads';

// This thread holds the TCP proxies through which the ZooKeeper servers reach each other, all on loopback. Every write
// crosses them four times, so they do not share an event loop with the busy proxies of the clients.

/** One server's way to one port of another. */
export interface Link {
  from: number;
  to: number;
  port: number;
  upstreamPort: number;
  /** The first text is replaced with the second, of the same length, in the first bytes of each connection. */
  rewrite?: [string, string];
}

/** The links between these pairs of servers are to be cut, and all others whole. */
export type Cuts = [number, number][];

const DIAL = { tries: 20, pauseMs: 50 };

/** What a cut link has held back. Nothing passes it, not even the news that a connection was closed. */
const held = new Map<Link, (() => void)[]>();

/** A follower tries again if its new leader is not listening yet, but not once a proxy has accepted its connection. */
async function dial(port: number): Promise<Socket | undefined> {
  for (let tries = 0; tries < DIAL.tries; tries++) {
    const socket = connect({ host: '127.0.0.1', port, noDelay: true }).on('error', () => {});
    if (await once(socket, 'connect').catch(() => undefined)) return socket;
    await sleep(DIAL.pauseMs);
  }
  return undefined;
}

function forward(link: Link, from: Socket, to: Socket, rewrite?: Link['rewrite']): void {
  const pass = (step: () => void) => held.get(link)?.push(step) ?? step();
  from.on('data', (chunk: Buffer) => {
    const first = from.bytesRead === chunk.length;
    const bytes = first && rewrite ? Buffer.from(chunk.toString('latin1').replace(...rewrite), 'latin1') : chunk;
    pass(() => to.write(bytes));
  });
  from.on('close', () => pass(() => to.destroySoon())).resume();
}

async function serve(link: Link, caller: Socket): Promise<void> {
  caller.on('error', () => {});
  const upstream = await dial(link.upstreamPort);
  if (!upstream || caller.destroyed) {
    for (const socket of [caller, upstream]) socket?.destroy();
    return;
  }
  forward(link, caller, upstream, link.rewrite);
  forward(link, upstream, caller);
}

const links: Link[] = workerData;

// The answer says whether the cuts before these held anything back.
parentPort?.on('message', (cuts: Cuts) => {
  const steps = [...held.values()].flat();
  held.clear();
  for (const step of steps) step();
  for (const link of links) {
    if (cuts.some((pair) => pair.includes(link.from) && pair.includes(link.to))) held.set(link, []);
  }
  parentPort?.postMessage(steps.length > 0);
});

const listening = links.map((link) => {
  const listener = createServer({ noDelay: true, pauseOnConnect: true }, (caller) => void serve(link, caller));
  return once(listener.listen(link.port, '127.0.0.1'), 'listening');
});
void Promise.all(listening).then(() => parentPort?.postMessage('listening'));
