import type { Wait } from '../../wait.ts';
import type { Op } from '../../zookeeper/index.ts';
import { entryFor, isInline, unmasked } from '../log/entry.ts';
import type { Log } from '../log/log.ts';
import type { Placement } from '../log/placement.ts';
import type { Segment } from '../log/segment.ts';
import { QUICK_WRITE_MS } from '../objects.ts';
import type { StoredQueue } from '../stored-queue.ts';

/** A segment of delayed messages, each with its `due` time, on its way to a timer. */
export class TimerPlacement implements Placement {
  readonly queue: StoredQueue;
  readonly objects: string[] = [];
  readonly #log: Log;
  readonly #segment: Segment;

  constructor(log: Log, segment: Segment) {
    this.queue = log.queue;
    this.#log = log;
    this.#segment = segment;
  }

  async upload(wait: Wait): Promise<void> {
    const { queue } = this;
    const { id, bytes } = this.#segment;
    await this.#log.ensure(wait);
    if (this.objects.length > 0 || isInline(this.#segment, queue.settings)) return;
    this.#log.timers.requireRoom((await this.#log.timers.summary(wait)).value);
    await queue.objects.announce([id], QUICK_WRITE_MS, wait);
    await queue.context.payloads.put(queue.objects.key(id), bytes, wait).catch((error: unknown) => {
      void queue.objects.abandonWrite(id);
      throw error;
    });
    this.objects.push(id);
  }

  async ops(masked: number[], wait: Wait): Promise<Op[]> {
    const { queue } = this;
    const { timers } = this.#log;
    const entry = entryFor(this.#segment, masked, queue.clock.latest(), queue.settings);
    // Once uploaded it stays in S3, even if `inlineBytes` has grown since, or its object would have no owner.
    if (this.objects.length > 0) entry.inline = undefined;
    const due = Math.min(...unmasked(this.#segment.messages, masked).map(({ header }) => header.due ?? 0));

    const summary = await timers.summary(wait);
    timers.requireRoom(summary.value);
    const { arrivals, messages, nextDue } = summary.value;
    return [
      ...timers.changeSummary(summary, {
        timers: summary.value.timers + 1,
        messages: messages + entry.count,
        arrivals: arrivals + 1,
        nextDue: Math.min(nextDue ?? due, due),
      }),
      ...(await timers.place(
        [{ at: { due, arrival: arrivals, index: 0 }, timer: { entry, waiting: entry.count } }],
        wait,
      )),
      ...this.objects.map((id) => queue.objects.adopt(id)),
    ];
  }

  tried(): void {}
}
