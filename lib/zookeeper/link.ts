import { sleep } from '../core/deadline.ts';
import { Connection, type Greeting } from './connection.ts';
import { closeSession } from './farewell.ts';
import type { Change, Request } from './packets.ts';
import { LiveSession } from './session.ts';
import type { Server, Settings } from './settings.ts';

/** A connection, and the session that it carries. */
export interface Channel {
  connection: Connection;
  session: LiveSession;
}

export interface LinkEvents {
  /** Whether any call is waiting for a channel. */
  wanted(): boolean;
  connected(): void;
  disconnected(): void;
  sessionLost(): void;
  changed(path: string, change: Change): void;
}

/** A write that changes nothing. What follows it on a connection sees everything that was committed before. */
export const CATCH_UP: Request = { type: 'multi', ops: [{ op: 'check', path: '/' }] };

const MAX_BACKOFF_MS = 500;

/** Keeps a session connected, going round the servers, and makes a new one when a call needs it. */
export class Link {
  /** Why the latest connection failed, unless a server has answered since. */
  trouble: string | undefined;
  readonly #settings: Settings;
  readonly #events: LinkEvents;
  readonly #servers: Server[];
  readonly #closing = new AbortController();
  readonly #farewells = new Set<Promise<void>>();
  #session: LiveSession | undefined;
  #channel: Channel | undefined;
  #dialling: Connection | undefined;
  #connecting = false;
  /** Connections in a row that the server accepted and then answered nothing on. */
  #fruitless = 0;
  #turn = 0;
  #zxid = 0n;

  constructor(settings: Settings, events: LinkEvents) {
    this.#settings = settings;
    this.#events = events;
    this.#servers = settings.servers
      .map((server) => ({ server, rank: Math.random() }))
      .sort((a, b) => a.rank - b.rank)
      .map(({ server }) => server);
  }

  /** The channel, if it can be trusted at this instant. */
  live(): Channel | undefined {
    return this.#session?.alive() ? this.#channel : undefined;
  }

  connect(): void {
    if (this.#connecting) return;
    this.#connecting = true;
    void this.#goRound();
  }

  async close(): Promise<void> {
    this.#closing.abort();
    const session = this.#session;
    const connection = this.#channel?.connection;
    if (connection) connection.events = undefined;
    this.#session = this.#channel = undefined;
    this.#dialling?.destroy('the client was closed');
    if (session) this.#farewell(session, connection);
    session?.end('the client was closed');
    await Promise.all(this.#farewells);
  }

  #needed(): boolean {
    return !this.#closing.signal.aborted && !this.#channel && (this.#session !== undefined || this.#events.wanted());
  }

  async #goRound(): Promise<void> {
    let failures = 0;
    let failedAfresh = 0;
    // This also lets the code that lost the connection finish before the next one is made.
    await (this.#fruitless > 1 ? this.#backOff(this.#fruitless - 2) : undefined);
    while (this.#needed()) {
      const resuming = this.#session;
      const round = Math.floor(failures / this.#servers.length);
      const failed = await this.#dial(resuming, round, !resuming && failedAfresh >= this.#servers.length);
      if (!failed) continue;
      if (!resuming) failedAfresh++;
      if (++failures % this.#servers.length === 0) await this.#backOff(round);
    }
    this.#connecting = false;
  }

  #backOff(round: number): Promise<void> {
    return sleep(Math.min(MAX_BACKOFF_MS, 10 * 2 ** round) * (0.5 + Math.random() / 2), this.#closing.signal);
  }

  /**
   * Tries the next server, and says whether it failed. Servers that are behind what this client has seen hang up, and
   * after a wipe or a restore they all are. So once all have turned a new session away, `anyHistory` drops that demand,
   * and a write takes its place: only a server that is level with its leader can answer the reads behind it.
   */
  async #dial(resuming: LiveSession | undefined, round: number, anyHistory: boolean): Promise<boolean> {
    const server = this.#servers[this.#turn++ % this.#servers.length] as Server;
    // Short at first, to get past a dead server while the session lasts; then longer, to let a slow one answer.
    const firstTimeoutMs = Math.max(250, (resuming?.timeoutMs ?? this.#settings.sessionTimeoutMs) / 8);
    const timeoutMs = Math.min(5_000, firstTimeoutMs * (round + 1));
    const zxid = anyHistory ? 0n : this.#zxid;
    let connection: Connection;
    try {
      connection = new Connection(this.#settings, { server, ticket: resuming?.ticket, zxid, timeoutMs });
    } catch (error) {
      // Node refuses a malformed certificate or key before it connects.
      this.#note(server, String(error));
      return true;
    }
    this.#dialling = connection;
    const greeting = await connection.greeting;
    this.#dialling = undefined;

    if (this.#closing.signal.aborted || this.#session !== resuming) {
      connection.destroy('it is no longer needed');
      return false;
    }
    if (greeting.outcome === 'expired' && resuming) {
      this.#lose(resuming, 'the server expired it');
      return false;
    }
    if (greeting.outcome !== 'accepted' || !connection.open) {
      this.#note(server, greeting.outcome === 'failed' ? greeting.cause : 'it turned the session away');
      return true;
    }
    if (zxid < this.#zxid) void this.#catchUp(connection);
    this.#adopt(connection, greeting);
    return false;
  }

  async #catchUp(connection: Connection): Promise<void> {
    const seen = this.#zxid;
    await connection.request(CATCH_UP);
    if (connection.zxid === 0n || connection.zxid >= seen) return;
    this.#settings.logger.warn(
      { server: connection.server.address },
      'ZooKeeper has less history than before: it was wiped or restored from a backup',
    );
  }

  #adopt(connection: Connection, { ticket, sent }: Greeting & { outcome: 'accepted' }): void {
    const session: LiveSession = this.#session ?? new LiveSession(ticket, sent, () => this.#lapse(session));
    session.confirm(sent);
    connection.events = {
      answered: () => {
        this.#fruitless = 0;
        this.trouble = undefined;
      },
      confirmed: (moment) => session.confirm(moment),
      changed: this.#events.changed,
      closed: (cause) => {
        this.#channel = undefined;
        this.#zxid = connection.zxid || this.#zxid;
        this.#note(connection.server, cause);
        this.connect();
        this.#events.disconnected();
      },
    };
    this.#session = session;
    this.#channel = { connection, session };
    this.#fruitless++;
    this.#settings.logger.debug({ server: connection.server.address, session: session.id }, 'Connected to ZooKeeper');
    this.#events.connected();
  }

  /** The server may still hold the session. Its connection may be dead, so the farewell takes a new one. */
  #lapse(session: LiveSession): void {
    this.#lose(session, 'there was no contact with the server for a whole session timeout');
    this.#farewell(session);
  }

  #lose(session: LiveSession, why: string): void {
    const connection = this.#channel?.connection ?? this.#dialling;
    this.#session = this.#channel = undefined;
    this.#settings.logger.warn({ session: session.id, why }, 'The ZooKeeper session has ended');
    session.end(why);
    connection?.destroy('it was out of contact for a whole session timeout');
    this.#events.sessionLost();
  }

  #farewell(session: LiveSession, connection?: Connection): void {
    const farewell = closeSession(this.#settings, session.ticket, connection).then(() => {
      this.#farewells.delete(farewell);
    });
    this.#farewells.add(farewell);
  }

  #note(server: Server, cause: string): void {
    this.trouble = `${server.address}: ${cause}`;
    this.#settings.logger.debug({ server: server.address, cause }, 'No connection to ZooKeeper');
  }
}
