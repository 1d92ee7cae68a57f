import { Bell, REREAD_MS } from '../../bell.ts';
import { hasCode } from '../../errors.ts';
import { sleep } from '../../wait.ts';
import { firstUnfinished, nextChange } from '../ledger/ledger.ts';
import type { Outcome, Verdict } from '../ledger/settle.ts';
import type { Partition } from '../partition.ts';
import type { StoredQueue } from '../stored-queue.ts';
import { type Advance, advance } from './advance.ts';
import { Chores } from './chores.ts';
import type { Crew } from './crew.ts';
import { IdleLine } from './idle-line.ts';
import { loadGroups } from './load-groups.ts';
import { Outlook, type Scene } from './outlook.ts';
import { Watched } from './watched.ts';

/** The second watcher, and anybody who sees only the ledger change, lets the consumer that is at work go first. */
const COURTESY_MS = 20;
/** A consumer that is busy for less than this keeps its place in the idle line. */
const BUSY_MS = 50;
/** After an operator's nudge. */
const STAND_BACK_MS = 150;
const AFTER_ERROR_MS = 1000;
const QUICK_TRY_MS = 3;
const MAX_PAUSE_MS = 400;

/** One consumer's dealings with one partition: a loop that looks, advances the ledger, and waits for a reason to go on. */
export class Lane {
  readonly partition: Partition;
  readonly #crew: Crew;
  readonly #bell = new Bell();
  readonly #outlook: Outlook;
  readonly #line: IdleLine;
  readonly #chores: Chores;
  readonly #settings: Watched<void>;
  readonly #reports: { outcome: Outcome; told(verdict: Verdict): void }[] = [];
  #settingsVersion: number;
  #busySince: number | undefined;
  #restUntil = 0;
  #losses = 0;
  #loading = false;
  /** How often an operator or a chore has acted since the ledger was read. It is then read even with no room to claim. */
  #reviewsDue = 0;
  #foundNothing = false;
  #closing = false;
  /** Its loop has ended, so no write is left to carry an outcome. */
  #over = false;

  constructor(partition: Partition, crew: Crew) {
    const { queue } = partition;
    const soon = (): void => this.#bell.ringIn(COURTESY_MS);
    const review = (): void => {
      this.#reviewsDue++;
      this.ring();
    };
    this.partition = partition;
    this.#crew = crew;
    this.#outlook = new Outlook(partition, () => (this.#line.deputy ? soon() : this.ring()), soon);
    this.#line = new IdleLine(partition, crew.session, () => this.ring());
    this.#chores = new Chores(partition, crew, review);
    this.#settings = new Watched(queue.context.zookeeper, (options) => queue.reload(options), review);
    this.#settingsVersion = queue.version;
  }

  /** It found nothing to do or met an error, and has heard of nothing since. */
  get quiet(): boolean {
    return this.#foundNothing && !this.#bell.rung && !this.#loading && !this.#chores.busy;
  }

  ring(): void {
    this.#bell.ring();
  }

  /** If it stands in the idle line, has it think about leaving. */
  slotsFilled(): void {
    if (this.#line.joined) this.ring();
  }

  /** Has the next write carry an outcome. If the crew ends first, the verdict is a refusal. */
  report(outcome: Outcome): Promise<Verdict> {
    if (this.#over) return Promise.resolve('refused');
    this.ring();
    return new Promise((told) => this.#reports.push({ outcome, told }));
  }

  /** Claims nothing for a while, because a store is in trouble. */
  rest(error: unknown): void {
    this.#restUntil = performance.now() + AFTER_ERROR_MS;
    this.#crew.trouble(error);
  }

  /** Makes `run` return once its outcomes are written and its chores done. */
  close(): void {
    this.#closing = true;
    this.ring();
  }

  async run(): Promise<void> {
    const crew = this.#crew;
    while (crew.alive()) {
      this.#foundNothing = false;
      try {
        await this.#turn();
      } catch (error) {
        this.rest(error);
        this.#losses = 0;
        this.#outlook.close();
        this.#room();
        if (this.#closing && !hasCode(error, 'UNAVAILABLE')) break;
      }
      // Another partition that tried for the same slot would only add to the races.
      if (this.#losses === 0) crew.slots.offer();
      crew.turned();
      if (this.#closing && this.#reports.length === 0 && !this.#chores.busy) break;
      this.#bell.ringIn(this.#line.attention === 'none' ? 3 * REREAD_MS : REREAD_MS);
      await this.#bell.wait();
    }
    this.#over = true;
    for (const { told } of this.#reports.splice(0)) told('refused');
    for (const part of [this.#bell, this.#outlook, this.#settings]) part.close();
    crew.slots.served(this);
    await this.#line.leave();
  }

  async #turn(): Promise<void> {
    const { queue } = this.partition;
    const crew = this.#crew;
    const wait = queue.wait(this.#reports.length > 0 ? crew.session.signal : crew.signal);
    if (!this.#closing) await this.#settings.get(true, wait);
    const nudged = this.#settingsVersion !== queue.version;
    this.#settingsVersion = queue.version;
    if (nudged && this.#losses > 0) await sleep(STAND_BACK_MS, crew.signal);
    if (this.#reports.length === 0 && this.#room() === 0) {
      this.#losses = 0;
      await this.#busy();
      if (this.#reviewsDue === 0) return;
    }

    const reviews = this.#reviewsDue;
    if (reviews > 0) this.#outlook.close();
    await this.#line.findPlace(wait);
    const began = performance.now();
    const scene = await this.#outlook.look(this.#line.attention, crew.id, this.#reports.length > 0, wait);
    // Only now, since a look that fails must not leave a lost lease unnoticed.
    this.#reviewsDue -= reviews;
    if (scene.shared || reviews > 0) crew.review(this, scene.before.ledger);
    const room = this.#room();
    const outcomes = this.#reports.map(({ outcome }) => outcome);
    const result = await advance(this, crew, scene, outcomes, room);
    if (!result) return this.#lostRace(performance.now() - began);

    this.#losses = 0;
    if (room > 0) crew.slots.served(this, !scene.alone && result.claims.length > 0);
    // Or a slot that another partition gives up would stay empty until this one next has news.
    if (room > 0 && room === result.claims.length) crew.slots.enqueue(this);
    if (result.written) this.#outlook.wrote(result.written);
    if (result.written && result.expired) crew.review(this, result.written.ledger);
    for (const verdict of result.verdicts) this.#reports.shift()?.told(verdict);
    if (this.#reports.length > 0) this.ring();
    crew.start(this, result.claims);
    this.#plan(scene, result);
    const full = room === result.claims.length;
    // It can run only one suspect, so the others must come to the notice of those behind it.
    if ((full && result.more) || result.claims.some(({ suspect }) => suspect)) await this.#line.leave();
    if (!full) await this.#idle(result);
  }

  /** Frees what the turn has shown to be finished, starts what is due, and sets the bell for what will be. */
  #plan({ before, timers, ends, now }: Scene, { written, failed, loads }: Advance): void {
    const { ledger } = written ?? before;
    ends.forEach((_, priority) => {
      this.partition.log(priority).reader.freeBefore(firstUnfinished(ledger, priority));
    });
    const late = this.#line.deputy ? 10 * COURTESY_MS : 0;
    const next = Math.min(
      nextChange(ledger, now),
      this.#chores.retire(ledger, failed, now),
      this.#crew.wants() ? this.#chores.moveTimers(timers, now - late) + late : Infinity,
    );
    if (this.#line.attention !== 'none') this.#bell.ringIn(next - now + 1);
    if (loads.length === 0 || this.#loading) return;
    this.#loading = true;
    void loadGroups(this.partition, this.#crew, loads, ends)
      .catch((error: unknown) => this.rest(error))
      .then(() => {
        this.#loading = false;
        this.ring();
      });
  }

  /** The pause grows with the time that a try takes, or a loaded ledger would spend itself on tries that fail. */
  async #lostRace(tookMs: number): Promise<void> {
    this.#outlook.wrote(undefined);
    this.ring();
    if (++this.#losses === 1 && tookMs < QUICK_TRY_MS) return;
    await sleep(Math.random() * Math.min(tookMs * 2 ** Math.min(this.#losses, 4), MAX_PAUSE_MS), this.#crew.signal);
  }

  #room(): number {
    const crew = this.#crew;
    const resting = this.#restUntil - performance.now();
    if (resting > 0) this.#bell.ringIn(resting);
    else if (crew.wants()) return crew.slots.available(this);
    crew.slots.served(this);
    this.#foundNothing = true;
    return 0;
  }

  /** With no room, it soon passes the watch to a consumer that has some. */
  async #busy(): Promise<void> {
    this.#busySince ??= performance.now();
    const left = this.#crew.wants() ? this.#busySince + BUSY_MS - performance.now() : 0;
    if (left <= 0) await this.#line.leave();
    else if (this.#line.joined) this.#bell.ringIn(left);
  }

  /** It has room left over. */
  async #idle({ loads, more, written }: Advance): Promise<void> {
    this.#busySince = undefined;
    if (more && written) return this.ring();
    if (loads.length > 0) return;
    this.#foundNothing = true;
    // Its own write used up the watch on the ledger, which another look sets again.
    if (written && this.#line.attention === 'all') this.#bell.ringIn(COURTESY_MS);
    if (this.#line.joined || !this.#crew.waits || !this.#crew.wants()) return;
    await this.#line.join(this.partition.queue.wait(this.#crew.signal));
    this.ring();
  }
}

/** A lane for each partition, starting at a random one, so that consumers spread over them. */
export function shuffledLanes({ partitions }: StoredQueue, crew: Crew): Lane[] {
  const start = Math.floor(Math.random() * partitions.length);
  return [...partitions.slice(start), ...partitions.slice(0, start)].map((partition) => new Lane(partition, crew));
}
