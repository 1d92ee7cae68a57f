import { deepStrictEqual, equal, ok } from 'node:assert/strict';
import fc from 'fast-check';
import { QueueLimiter } from '../../lib/consumer/queue-limiter.ts';
import { claim } from '../../lib/ledger/claim.ts';
import type { Claim } from '../../lib/ledger/claim-builder.ts';
import { decodeLedger, encodeLedger } from '../../lib/ledger/codec.ts';
import { confirmGroupStarts, THROTTLES } from '../../lib/ledger/group-limits.ts';
import {
  beginChange,
  countUnfinished,
  emptyLedger,
  type GroupBacklog,
  groupOf,
  nextChange,
  type Throttle,
} from '../../lib/ledger/ledger.ts';
import { PARKING, park, recall, topPriority, wakeTime } from '../../lib/ledger/parking.ts';
import { leasedIn, NO_USAGE, roomAt } from '../../lib/ledger/queue-limits.ts';
import { expire, settle } from '../../lib/ledger/settle.ts';
import { mostWithin } from '../consumer/limits-fixture.ts';
import { override } from '../harness/queue.ts';
import { type Job, Model } from './model.ts';
import { demandOf, policyOf } from './play.ts';

// Plays the limits on two partitions. The model knows every start, and when it really happened.

const PER_MS = 1000;
/** How much longer than `perMs` a start may count: its margin, and the rounding of its time. */
const SLACK_MS = 40;
const GROUPS = ['a', 'b', 'c', 'd'];

const KINDS = ['append', 'append', 'claim', 'claim', 'claim', 'start', 'start', 'settle', 'settle', 'tick'] as const;
const dice = fc.nat(11);
const steps = fc.array(
  fc.tuple(fc.constantFrom(...KINDS, ...KINDS, 'die', 'pause', 'resume', 'forget'), dice, dice, dice),
  {
    maxLength: 120,
    size: 'max',
  },
);
const some = <T>(value: fc.Arbitrary<T>) => fc.option(value, { nil: undefined, freq: 2 });
const rate = (max: number) => some(fc.record({ count: fc.integer({ min: 1, max }), perMs: fc.constant(PER_MS) }));
const limits = fc.record({
  maxConcurrency: some(fc.integer({ min: 1, max: 5 })),
  rateLimit: rate(8),
  groupConcurrency: some(fc.integer({ min: 1, max: 3 })),
  groupRateLimit: rate(3),
});

/** A claim, until it is settled or its worker dies. */
interface Run {
  partition: Partition;
  claim: Claim;
  jobs: Job[][];
  /** When it started. Until then it may count against a rate as if it were to start at its last moment. */
  at?: number;
}

interface Partition {
  index: number;
  model: Model;
  change: ReturnType<typeof beginChange>;
  table: Map<string, GroupBacklog[]>;
  throttles: Map<string, Throttle>;
}

function play(settings, script) {
  const { maxConcurrency = Infinity, groupConcurrency = Infinity, rateLimit, groupRateLimit } = settings;
  const partitions = [0, 1].map((index): Partition => {
    return {
      index,
      model: new Model(settings),
      change: beginChange(emptyLedger()),
      table: new Map(),
      throttles: new Map(),
    };
  });
  const limiter = new QueueLimiter({ settings, stores: {}, paths: {} }, [], {});
  const names = new Map<Job, string>();
  const [paused, loaded, heldUntil] = [new Set<string>(), new Set<string>(), new Map<string, number>()];
  const [running, counted]: Run[][] = [[], []];
  let [now, usage] = [1, NO_USAGE];

  const leased = (name?: string) =>
    partitions.flatMap(({ model }) => model.leases().flat()).filter((job) => !name || names.get(job) === name).length;
  const jobsOf = (run: Run, name?: string) => run.jobs.flat().filter((job) => !name || names.get(job) === name);
  const mayCount = (name?: string) =>
    counted
      .filter((run) => (run.at ?? run.claim.reservation?.by) + PER_MS + SLACK_MS > now)
      .flatMap((run) => jobsOf(run, name)).length;
  const isFree = (name: string) =>
    leased() < maxConcurrency &&
    mayCount() < (rateLimit?.count ?? Infinity) &&
    (name === '' ||
      (!paused.has(name) &&
        (heldUntil.get(name) ?? 0) <= now &&
        leased(name) < groupConcurrency &&
        mayCount(name) < (groupRateLimit?.count ?? Infinity)));

  function viewOf({ model, table, throttles }: Partition) {
    const known = (key: string, value) => (loaded.has(key) ? value : undefined);
    const retries = [...table].map(([group, all]) => [group, wakeTime(all)]).filter(([, at]) => at < Infinity);
    for (const [group] of retries) loaded.add(group);
    return {
      ends: model.logs.map((log) => log.length),
      paused,
      groupAt: (priority, offset) => known(`${priority}.${offset}`, names.get(model.logs[priority][offset])),
      parked: {
        backlogsOf: (group) => known(group, table.get(group) ?? []),
        throttleOf: (group) => known(group, throttles.get(group) ?? null),
        retries: (priority) => ({
          groups: retries.filter(([group]) => topPriority(table.get(group)) === priority).sort((a, b) => a[1] - b[1]),
          until: Infinity,
        }),
      },
    };
  }

  function store(partition: Partition, evenIfDue = false) {
    const { change, table, throttles, model } = partition;
    park(change, settings, now, evenIfDue);
    for (const [group, { after }] of change.moved) after.length > 0 ? table.set(group, after) : table.delete(group);
    for (const [group, throttle] of change.shed) throttles.set(group, throttle);
    const stored = decodeLedger(encodeLedger(change.ledger), 'The ledger');
    deepStrictEqual(stored, change.ledger);
    const inFlight = model.leases().flat().length;
    const ends = model.logs.map((log) => log.length);
    deepStrictEqual(countUnfinished(stored, ends), { waiting: model.open.length - inFlight, inFlight });
    partition.change = beginChange(stored);
  }

  /** One turn of a consumer's loop. It gives what it claimed, and whether another turn could find more. */
  function turn(partition: Partition, { reports = [], batches = 0, size = 1, owner = 'w0', reusing = false }) {
    const { change, model, index } = partition;
    confirmGroupStarts(change, reports);
    const search = (messages) =>
      batches > 0
        ? claim(change, { ...demandOf(batches, size, owner), messages }, viewOf(partition), settings, now)
        : undefined;
    const admitted = limiter.admit(
      { usage, version: 0 },
      { partition: index, change, reports, leasedBefore: leasedIn(change.ledger) + Number(reusing), now },
      search,
    );
    usage = admitted.usage;
    const { claims = [], loads = [], more } = admitted.claimed ?? {};
    const runnable = model.runnable(now);
    for (const claim of claims) {
      const jobs = claim.parts.map(({ priority, offsets, attempt }) => {
        const head = model.logs[priority][offsets[0]];
        const name = names.get(head);
        ok(runnable.includes(head) && !head.lease, 'it is the turn of the first message');
        ok(!paused.has(name) && (heldUntil.get(name) ?? 0) <= now, 'its group is neither paused nor held');
        equal(attempt, ++head.attempts);
        const own = model.run(head, offsets.length);
        deepStrictEqual(
          offsets,
          own.map(({ offset }) => offset),
        );
        for (const job of own) job.lease = claim;
        ok(leased() <= maxConcurrency && (name === '' || leased(name) <= groupConcurrency), 'there is room for it');
        return own;
      });
      running.push({ partition, claim, jobs });
      counted.push(running.at(-1));
    }
    for (const load of loads) {
      const keys =
        load.what === 'parked'
          ? load.groups
          : [`${load.priority}.${load.offset}`, names.get(model.logs[load.priority][load.offset])];
      for (const key of keys) loaded.add(key);
    }
    const again = loads.length > 0 || (more && change.changed);
    store(partition);
    return { claimed: claims.length, again, yields: admitted.yieldMs > 0 };
  }

  function take(partition: Partition, batches: number, size: number, owner: string, reusing = false) {
    for (let rounds = 0; batches > 0; rounds++) {
      ok(rounds < 200, 'the search comes to an end');
      const { claimed, again, yields } = turn(partition, { batches, size, owner, reusing });
      batches -= claimed;
      if (yields || batches === 0) return;
      if (again) continue;
      const left = partition.model.runnable(now).filter((job) => !job.diedAmong && isFree(names.get(job)));
      // A parked group that was told a time is not asked again before it, though its real starts may have come sooner.
      const isTold = (job) =>
        [...partition.table.values()]
          .flat()
          .some(({ group, heldUntil }) => heldUntil > now && [job.group, names.get(job)].includes(group));
      return deepStrictEqual(
        left.filter((job) => !isTold(job)),
        [],
        'nothing waits that the limits have room for',
      );
    }
  }

  function start(run: Run | undefined) {
    if (!run || run.at !== undefined) return;
    const { reservation, parts } = run.claim;
    now = Math.max(now, reservation?.notBefore ?? 0);
    const isLate = reservation && now >= reservation.by;
    if (isLate) counted.splice(counted.indexOf(run), 1);
    else run.at = now;
    const messages = parts.map((part) => [groupOf(part), part.offsets.length]);
    turn(run.partition, { reports: reservation ? [{ ...reservation, at: run.at, messages }] : [] });
    if (isLate) finish(run, 'hand back');
  }

  function finish(run: Run, how: string, holdMs = 0) {
    const { change, model } = run.partition;
    running.splice(running.indexOf(run), 1);
    for (const [place, part] of run.claim.parts.entries()) {
      const jobs = run.jobs[place];
      const name = names.get(jobs[0]);
      const finished = how === 'finish' ? jobs.length : 0;
      const failure = how === 'fail' ? { error: 'no', permanent: false } : undefined;
      const hold = how === 'hold' ? { delayMs: holdMs, scope: 'group' } : undefined;
      const next = part.offsets[finished] ?? part.offsets.at(-1) + 1;
      const outcome = { ...run.claim, ...part, finished, next, failure, hold, of: name };
      deepStrictEqual(settle(change, [outcome], settings, { now, random: () => 0 }), ['stored']);
      model.settle(jobs, finished, failure, now + settings.retryDelayMs);
      if (hold && !jobs[1]?.suspect && !model.run(jobs[0], 2)[1]?.suspect)
        Object.assign(jobs[0], { suspect: false, diedAmong: 0 });
      if (hold && name === '') jobs[0].retryAt = now + holdMs;
      else if (hold) heldUntil.set(name, Math.max(heldUntil.get(name) ?? 0, now + holdMs));
    }
    turn(run.partition, {});
  }

  function die(owner: string) {
    for (const partition of partitions) {
      expire(partition.change, (other) => other === owner, settings, { now, random: () => 0 });
      partition.model.expire(owner, now);
      turn(partition, {});
    }
    // Its handlers may have started at their last moment, and nobody will ever know.
    for (const run of running.filter(({ claim }) => claim.owner === owner)) {
      run.at ??= run.claim.reservation?.by;
      running.splice(running.indexOf(run), 1);
    }
  }

  function resume(name: string) {
    paused.delete(name);
    for (const partition of partitions) {
      for (const backlogs of partition.table.values()) recall(partition.change, backlogs);
      for (const backlog of partition.change.ledger.backlogs) backlog.heldUntil = Math.min(backlog.heldUntil, now);
      store(partition, true);
    }
  }

  for (const [kind, a, b, c] of script) {
    for (let i = 0; kind === 'append' && i <= c % 4; i++) {
      const name = settings.ordering === 'none' && b === 11 ? '' : GROUPS[(b + i * (a % 2)) % 4];
      const [{ model }, priority] = [partitions[(GROUPS.indexOf(name) + 2) % 2], a < 9 ? 0 : 1];
      model.append(priority, name);
      names.set(model.logs[priority].at(-1), name);
    }
    if (kind === 'claim') take(partitions[a % 2], (a % 3) + 1, b < 8 ? 1 : 3, `w${c % 2}`, c < 4);
    const run = running[a % running.length];
    if (kind === 'start' || kind === 'settle') start(run);
    if (kind === 'settle' && running.includes(run)) finish(run, b < 8 ? 'finish' : b < 10 ? 'fail' : 'hold', 300 * c);
    if (kind === 'tick') now += a * b * 13;
    if (kind === 'die') die(`w${a % 2}`);
    if (kind === 'pause') paused.add(GROUPS[a % 4]);
    if (kind === 'resume') resume(GROUPS[a % 4]);
    if (kind === 'forget') loaded.clear();
  }

  // A consumer that sleeps until the times that the rules give finishes everything.
  resume('');
  for (const name of GROUPS) resume(name);
  for (let rounds = 0; partitions.some(({ model }) => model.open.length > 0); rounds++) {
    ok(rounds < 2000 && now < Infinity, 'the rules say when there is more to do');
    const before = usage;
    for (const partition of partitions) take(partition, 3, 1, 'w0');
    if (running.length === 0 && usage === before) {
      const opensAt = roomAt(usage, settings, now);
      now = Math.min(
        opensAt > now ? opensAt : Infinity,
        ...partitions.map(({ change }) => nextChange(change.ledger, now)),
      );
    }
    for (const run of [...running]) {
      start(run);
      if (running.includes(run)) finish(run, 'finish');
    }
  }

  const startsOf = (name?: string) => counted.flatMap((run) => jobsOf(run, name).map(() => run.at));
  if (rateLimit) ok(mostWithin(startsOf(), PER_MS) <= rateLimit.count, 'no span has too many starts');
  for (const name of groupRateLimit ? GROUPS : [])
    ok(mostWithin(startsOf(name), PER_MS) <= groupRateLimit.count, 'no span has too many starts of a group');
}

export function compareLimitsWithModel(ordering: 'group' | 'none', parameters: fc.Parameters) {
  override(PARKING, {});
  override(THROTTLES, {});
  const property = fc.property(limits, steps, fc.boolean(), (given, script, spilling) => {
    Object.assign(PARKING, { keptGroups: spilling ? 0 : 16, keptHolds: { withinMs: 300, backlogs: 3 } });
    Object.assign(THROTTLES, { kept: spilling ? 0 : 256, keptRetries: spilling ? 1 : 16 });
    const groupConcurrency = ordering === 'none' ? given.groupConcurrency : undefined;
    play({ ...policyOf(ordering), maxAttempts: 1000, ...given, groupConcurrency }, script);
  });
  fc.assert(property, parameters);
}
