import { Tracked } from './measure.ts';
import { rowOf } from './report.ts';
import { bucketline } from './systems/bucketline.ts';
import { bullmq } from './systems/bullmq.ts';
import { pgBoss } from './systems/pg-boss.ts';
import { recipe } from './systems/recipe.js';

/** What a case is given: the contenders, the size of the run, and somewhere to report. */
export class Bench {
  root = '/bench';
  rows = [];
  #tiny;
  #queues = [];

  constructor(servers, { tiny, rounds, sizes }) {
    this.servers = servers;
    this.rounds = tiny ? 1 : rounds;
    this.sizes = tiny ? ['tiny'] : sizes;
    this.#tiny = tiny;
  }

  async connect() {
    this.systems = {
      bucketline: await bucketline({ root: this.root }),
      BullMQ: bullmq(this.servers.redisPort),
      'pg-boss': await pgBoss(this.servers.postgresPort),
      recipe: await recipe(this.servers.zookeeper.address),
    };
  }

  size(full, tiny) {
    return this.#tiny ? tiny : full;
  }

  /** A new queue in each of the systems named. The settings are bucketline's. */
  async queues(names, settings = {}) {
    const queues = {};
    for (const name of names) {
      queues[name] = new Tracked(await this.systems[name].queue(settings));
      this.#queues.push(queues[name].queue);
    }
    return queues;
  }

  async removeQueues() {
    for (const queue of this.#queues.splice(0)) await queue.remove();
  }

  /** Gives a function that tells bucketline's requests since now, for each of so many messages. */
  meter() {
    const { s3: payloads, zookeeper } = this.systems.bucketline;
    const read = () => [payloads.counters.put, payloads.counters.get, zookeeper.counters.writes];
    const before = read();
    return (messages) => read().map((count, index) => (count - before[index]) / messages);
  }

  /** A target is a ratio of bucketline's figure to another's: at least that for a rate, at most that for a time. */
  report(title, unit, results, targets = [], requests = undefined) {
    const ratios = targets.map(([name, target]) => {
      const ratio = results.bucketline.median / results[name].median;
      return { name, ratio, target, met: unit.endsWith('a second') ? ratio >= target : ratio <= target };
    });
    this.#add({ title, unit, results, ratios, requests });
  }

  bound(title, unit, value, limit) {
    const results = { bucketline: { median: value, low: value, high: value } };
    this.#add({ title, unit, results, ratios: [], limit: limit && { value: limit, met: value < limit } });
  }

  #add(row) {
    this.rows.push(row);
    console.error(rowOf(row));
  }
}
