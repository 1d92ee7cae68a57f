import { once } from 'node:events';
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { frameSplitter } from '../../lib/zookeeper/protocol.ts';
import {
  CLOSE_SESSION,
  committed,
  offsetVersions,
  type ProxiedRequest,
  parseRequest,
  resumptionOf,
  shiftTimes,
  withError,
} from './zookeeper-frames.ts';

export type { ProxiedOp, ProxiedRequest } from './zookeeper-frames.ts';

/**
 * What becomes of a request. Replies come in order, so to drop either is to cut the connection there. `reply` sees the
 * reply's frame before the client does, and may hold it, drop it, or answer with an error code in its place.
 */
export type Verdict = 'pass' | 'drop' | 'drop-reply' | { reply(frame: Buffer): Soon<ReplyVerdict | undefined> };
type ReplyVerdict = 'pass' | 'drop' | 'drop-half' | { error: number };
type Soon<T> = T | Promise<T>;
// biome-ignore lint/suspicious/noConfusingVoidType: a hook that only looks need not return anything
type Hook = (request: ProxiedRequest) => Soon<Verdict | void>;
type Match = (request: ProxiedRequest) => boolean;

interface LossOptions {
  times?: number;
  /** Refuses connections after the last loss, until `up()`. */
  thenDown?: boolean;
}

export type ZooKeeperProxy = Awaited<ReturnType<typeof zookeeperProxy>>;

function dial(address: string): Socket {
  const { hostname, port } = new URL(`tcp://${address}`);
  return connect({ host: hostname, port: Number(port), noDelay: true });
}

export function sharedServer(): string {
  const address = process.env.BUCKETLINE_ZOOKEEPER;
  if (!address) throw new Error('BUCKETLINE_ZOOKEEPER is not set, so there is no server to talk to.');
  return address;
}

/** Runs one of ZooKeeper's four-letter commands, such as `mntr` or `wchs`. */
export function fourLetterWord(word: string, address = sharedServer()): Promise<string> {
  const socket = dial(address);
  socket.write(word);
  return text(socket);
}

/** Resumes a session and closes it. Resolves once the server has let it go. */
async function closeSession(upstream: string, handshake: Buffer): Promise<void> {
  // The session's own client may take it back in between, and then the server hangs up.
  for (let closed = false; !closed; ) {
    const socket = dial(upstream);
    let greeted = false;
    const onFrame = (frame: Buffer) => {
      closed = greeted ? frame.readInt32BE(16) === 0 : !resumptionOf(frame);
      if (greeted || closed) socket.destroy();
      else socket.write(CLOSE_SESSION);
      greeted = true;
    };
    socket.on('data', frameSplitter(onFrame)).write(handshake);
    await once(socket, 'close');
  }
}

/** A proxy on loopback that understands ZooKeeper's frames, and makes each fault one line of a test. */
export async function zookeeperProxy(upstream = sharedServer()) {
  const counts = {
    connections: 0,
    refused: 0,
    requests: 0,
    transactions: 0,
    reads: 0,
    notifications: 0,
    largestFrame: 0,
  };
  const cuts = new Set<() => void>();
  const hooks = new Set<Hook>();
  const sessions = new Map<string, Buffer>();
  const aged = new Map<string, number>();
  const versionOffset = (path: string) => aged.get(path) ?? 0;
  let refusing = false;
  let delayMs = 0;
  let shiftMs = 0;
  let latestZxid = 0n;
  const steps: { after: bigint; ms: number }[] = [];
  const shiftOf = (zxid: bigint) => steps.reduce((sum, { after, ms }) => (zxid > after ? sum + ms : sum), shiftMs);
  let silence: { over: Promise<void>; end(): void } | undefined;
  let expiring: Promise<unknown> | undefined;

  /** One direction of one connection: its steps run in order, each after the delay and any silence. */
  function direction(lagMs: () => number) {
    let last = Promise.resolve();
    return (step: () => Soon<void>) => {
      const due = performance.now() + lagMs();
      last = last.then(async () => {
        if (due > performance.now()) await sleep(due - performance.now());
        while (silence) await silence.over;
        await step();
      });
    };
  }

  async function judge(request: ProxiedRequest): Promise<Verdict> {
    for (const hook of hooks) {
      const verdict = await hook(request);
      if (verdict && verdict !== 'pass') return verdict;
    }
    return 'pass';
  }

  function serve(client: Socket) {
    if (refusing) {
      counts.refused++;
      return void client.resetAndDestroy();
    }
    counts.connections++;
    const server = dial(upstream);
    const sent = new Map<number, { request: ProxiedRequest; verdict: Verdict }>();
    const [outward, inward] = [direction(() => 0), direction(() => delayMs)];
    let handshakeSent = false;
    let greeted = false;
    const cut = () => {
      cuts.delete(cut);
      client.destroy();
      server.destroy();
    };
    cuts.add(cut);

    async function forwardRequest(frame: Buffer) {
      if (!handshakeSent) {
        handshakeSent = true;
        await expiring;
        // Delivered late, an abandoned handshake would take the session from the client's next connection.
        return client.destroyed ? cut() : void server.write(frame);
      }
      if (server.destroyed) return;
      const request = parseRequest(frame, versionOffset);
      const routine = request.type === 'heartbeat' || request.type === 'auth';
      if (!routine) counts.requests++;
      if (request.type === 'multi') counts.transactions++;
      if (request.watch !== undefined) counts.reads++;
      counts.largestFrame = Math.max(counts.largestFrame, request.bytes);
      const verdict = routine ? 'pass' : await judge(request);
      if (verdict === 'drop') return cut();
      if (!routine) sent.set(request.xid, { request, verdict });
      server.write(frame);
    }

    async function forwardReply(frame: Buffer) {
      if (!greeted) {
        greeted = true;
        const session = resumptionOf(frame);
        if (session) sessions.set(session.id, session.handshake);
        return void client.write(frame);
      }
      if (!cuts.has(cut)) return;
      const xid = frame.readInt32BE(4);
      if (xid === -1) counts.notifications++;
      counts.largestFrame = Math.max(counts.largestFrame, frame.length - 4);
      const { request, verdict = 'pass' } = sent.get(xid) ?? {};
      sent.delete(xid);
      if (request && frame.readBigInt64BE(8) > latestZxid) latestZxid = frame.readBigInt64BE(8);
      if (request) shiftTimes(frame, request.type, shiftOf);
      if (request && aged.size > 0) {
        offsetVersions(frame, request, versionOffset);
        for (const { op, path } of request.ops) if (op === 'delete' && committed(frame)) aged.delete(path);
      }
      const fate = typeof verdict === 'object' ? await verdict.reply(frame) : verdict;
      if (fate === 'drop-half') await new Promise((done) => client.write(frame.subarray(0, frame.length / 2), done));
      if (fate === 'drop' || fate === 'drop-half' || fate === 'drop-reply') return cut();
      client.write(typeof fate === 'object' ? withError(frame, fate.error) : frame);
    }

    const onRequest = frameSplitter((frame) => outward(() => forwardRequest(frame)));
    const onReply = frameSplitter((frame) => inward(() => forwardReply(frame)));
    client.on('data', onRequest).on('close', () => outward(() => void server.end()));
    server.on('data', onReply).on('close', () => inward(() => void client.end(cut)));
    for (const socket of [client, server]) socket.on('error', () => {});
  }

  const listener = createServer({ noDelay: true }, serve).listen(0, '127.0.0.1');
  await once(listener, 'listening');

  /** Hands each matching transaction to `lose`, which calls `lost` if it does lose it, until there were enough. */
  function losing(match: Match, options: LossOptions, lose: (lost: () => boolean) => Verdict) {
    let left = options.times ?? 1;
    return new Promise<ProxiedRequest>((resolve) => {
      const remove = proxy.onRequest((request) => {
        // A transaction of nothing but checks is the first half of a fresh read.
        if (request.ops.every(({ op }) => op === 'check') || !match(request)) return 'pass';
        return lose(() => {
          if (left === 0) return false;
          if (--left > 0) return true;
          remove();
          if (options.thenDown) proxy.down();
          resolve(request);
          return true;
        });
      });
    });
  }

  const proxy = {
    address: `127.0.0.1:${(listener.address() as AddressInfo).port}`,
    /** What has passed so far. `requests` leaves out heartbeats and passwords; `largestFrame` is of either direction. */
    counts,

    /** Drops every connection. Clients may connect again at once. */
    cut() {
      for (const cut of cuts) cut();
    },
    /** Drops every connection, and refuses new ones until `up()`. */
    down() {
      refusing = true;
      proxy.cut();
    },
    /** Connections stay open and new ones are accepted, but nothing passes until `up()`, which delivers it late. */
    silence() {
      let end = () => {};
      const over = new Promise<void>((resolve) => {
        end = resolve;
      });
      silence ??= { over, end };
    },
    up() {
      refusing = false;
      silence?.end();
      silence = undefined;
    },
    /** Adds `ms` to every round trip, by holding what the server sends. */
    delay(ms: number) {
      delayMs = ms;
    },
    /** From now on, every `ctime` and `mtime` in a reply is `ms` later than the server said. Calls do not add up. */
    shiftTime(ms: number) {
      shiftMs = Math.round(ms);
    },
    /** Steps the server's clock as an operator would: what was written before keeps its times. Calls add up. */
    stepClock(ms: number) {
      steps.push({ after: latestZxid, ms: Math.round(ms) });
    },
    /** Makes the node at an absolute path seem to have been written `writes` more times, until it is deleted. */
    age(path: string, writes: number) {
      aged.set(path, writes);
    },

    /** Shows `hook` each request but heartbeats. While it waits, so does all that follows. Returns its removal. */
    onRequest(hook: Hook): () => void {
      hooks.add(hook);
      return () => void hooks.delete(hook);
    },
    /** Lets the next matching write be applied, then cuts before its reply. One that the server refuses passes. */
    loseReply(match: Match = () => true, options: LossOptions = {}) {
      return losing(match, options, (lost) => ({ reply: (frame) => (committed(frame) && lost() ? 'drop' : 'pass') }));
    },
    /** Cuts in place of delivering the next matching write. */
    loseRequest(match: Match = () => true, options: LossOptions = {}) {
      return losing(match, options, (lost) => (lost() ? 'drop' : 'pass'));
    },

    /** Closes on the server every session that was made or resumed through the proxy, as an expiry would. */
    async expireSessions() {
      const handshakes = [...sessions.values()];
      sessions.clear();
      // Handshakes wait meanwhile, so that no client takes its session back.
      const closed = Promise.all(handshakes.map((handshake) => closeSession(upstream, handshake)));
      expiring = closed.catch(() => {});
      await closed;
    },

    async close() {
      proxy.down();
      silence?.end();
      silence = undefined;
      await new Promise((resolve) => listener.close(resolve));
    },
  };
  return proxy;
}
