import { deepStrictEqual, equal, ok } from 'node:assert/strict';
import fc from 'fast-check';
import { cancel, purgeCancelled } from '../../lib/ledger/cancel.ts';
import { claim, type Load } from '../../lib/ledger/claim.ts';
import type { Claim, Part } from '../../lib/ledger/claim-builder.ts';
import { decodeBacklogs, decodeLedger, encodeBacklogs, encodeLedger } from '../../lib/ledger/codec.ts';
import { block, purge, removeHead, retryNow } from '../../lib/ledger/intervene.ts';
import {
  beginChange,
  countUnfinished,
  emptyLedger,
  firstUnfinished,
  type GroupBacklog,
  type Policy,
} from '../../lib/ledger/ledger.ts';
import { PARKING, park, recall, topPriority, wakeTime } from '../../lib/ledger/parking.ts';
import { endUncharged, expire, settle } from '../../lib/ledger/settle.ts';
import { override } from '../harness/queue.ts';
import { type Job, Model } from './model.ts';

const RETRY_MS = 10;
export const policyOf = (ordering: Policy['ordering']): Policy => {
  return { ordering, maxAttempts: 3, retryDelayMs: RETRY_MS, maxRetryDelayMs: RETRY_MS };
};
export const demandOf = (batches: number, size = 1, owner = 'w', deadline = 0) => {
  return { batches, size, terms: () => ({ owner, deadline, pulled: false }) };
};

const KINDS = ['append', 'append', 'append', 'claim', 'claim', 'claim', 'settle', 'settle', 'settle'] as const;
const RARE = ['die', 'die', 'die', 'tick', 'retry', 'retire', 'release', 'purge', 'forget', 'copy', 'tick'] as const;
const CANCELS = ['cancel', 'cancel', 'cancel', 'cancel'] as const;
const dice = fc.nat(11);
const steps = fc.array(fc.tuple(fc.constantFrom(...KINDS, ...KINDS, ...RARE, ...CANCELS), dice, dice, dice), {
  maxLength: 150,
  size: 'max',
});
type Step = [kind: (typeof KINDS | typeof RARE | typeof CANCELS)[number], a: number, b: number, c: number];

/**
 * Plays the same steps on the rules and on the model, and compares them after each. With `spilling`, every waiting group is
 * parked, and the log is copied now and then.
 */
function play(policy: Policy, script: Step[], spilling: boolean) {
  const model = new Model(policy);
  const loaded = new Set<string>();
  /** Leases stay here when they are lost, so that late reports are tried too. */
  const given: { claim: Claim; part: Part; jobs: Job[] }[] = [];
  let change = beginChange(emptyLedger());
  let [now, token] = [1, 0];
  const ends = () => model.logs.map((log) => log.length);
  const moment = () => ({ now, random: () => 0.5 });
  const groupAt = (priority: number, offset: number) => {
    ok(offset >= change.ledger.copiedTo[priority], 'the log is not read where it has been copied');
    return loaded.has(`${priority}.${offset}`) ? model.logs[priority]?.[offset]?.group : undefined;
  };
  const table = new Map<string, GroupBacklog[]>();
  const copies: Job[] = [];
  const cancelledJobs = new Set<Job>();
  const cancelled = (priority: number, offset: number) => cancelledJobs.has(model.logs[priority][offset]);
  const parked = {
    backlogsOf: (group: string) => (loaded.has(group) ? (table.get(group) ?? []) : undefined),
    retries(priority: number) {
      const groups = [...table]
        .filter(([, backlogs]) => topPriority(backlogs) === priority)
        .map(([group, backlogs]) => [group, wakeTime(backlogs)])
        .filter(([, at]) => at < Infinity);
      for (const [group] of groups) loaded.add(group);
      return loaded.has(`retries of ${priority}`)
        ? { groups: groups.sort((a, b) => a[1] - b[1]), until: Infinity }
        : undefined;
    },
  };
  /** Gives two copies at a time, as a window that ends would. */
  const copied = ({ group, priority, first }: GroupBacklog) => {
    const offsets = copies
      .filter((job) => job.group === group && job.priority === priority && job.offset >= first)
      .map(({ offset }) => offset);
    const window = {
      offsets: offsets.slice(0, 2),
      to: offsets.length > 2 ? offsets[1] + 1 : change.ledger.copiedTo[priority],
    };
    return loaded.has(`copies of ${group}`) ? window : undefined;
  };
  function load(wanted: Load) {
    if (wanted.what === 'retries') loaded.add(`retries of ${wanted.priority}`);
    if (wanted.what === 'copies') loaded.add(`copies of ${wanted.backlog.group}`);
    if (wanted.what === 'parked') for (const group of wanted.groups) loaded.add(group);
    if (wanted.what === 'groups')
      loaded.add(`${wanted.priority}.${wanted.offset}`).add(model.logs[wanted.priority][wanted.offset].group);
  }
  function store() {
    if (spilling) park(change, policy, now, now % 2 === 0);
    for (const [group, { before, after }] of change.moved) {
      deepStrictEqual(before, table.get(group) ?? []);
      if (after.length > 0) table.set(group, decodeBacklogs(encodeBacklogs(after)));
      else table.delete(group);
    }
    const stored = decodeLedger(encodeLedger(change.ledger), 'The ledger');
    deepStrictEqual(stored, change.ledger);
    equal(stored.parked.groups, table.size);
    ok([...table.values()].every((backlogs) => stored.parked.nextRetryAt <= wakeTime(backlogs)));
    ok(model.open.every(({ priority, offset }) => firstUnfinished(stored, priority) <= offset));
    change = beginChange(stored);
  }

  function take(batches: number, size: number, owner: string, deadline: number) {
    for (let left = batches; left > 0; ) {
      const expected = model.runnable(now);
      const demand = demandOf(left, size, owner, deadline);
      const { claims, loads, more } = claim(
        change,
        demand,
        { ends: ends(), groupAt, copied, parked, cancelled },
        policy,
        now,
      );
      ok(claims.length <= left);
      const heads = claims.flatMap((claim) => claim.parts.map((part) => check(claim, part, expected, size)));
      // Among groups of one priority no order is promised.
      const rank = (job: Job) => (policy.ordering === 'group' ? job.priority : job);
      const isolating = expected.some(({ diedAmong }) => diedAmong > 0);
      if (size === 1 && loads.length === 0 && !isolating && !spilling && !(more && cancelledJobs.size > 0))
        deepStrictEqual(heads.map(rank), expected.slice(0, left).map(rank));
      const isolated = given
        .slice(given.length - heads.length)
        .flatMap(({ jobs }) => jobs.filter((job) => job.diedAmong));
      ok(
        isolated.every(({ diedAmong }) => isolated.length <= Math.ceil(diedAmong / 2)),
        'half as many as last died',
      );
      for (const claim of claims) {
        ok(claim.token > token);
        token = claim.token;
      }
      left -= claims.length;
      for (const wanted of loads) load(wanted);
      if (more && change.changed && ((spilling && claims.length === 0) || cancelledJobs.size > 0)) {
        store();
        continue;
      }
      // Only isolated suspects may be left waiting beside a free slot, and only for other suspects.
      const hasSuspects = [...heads, ...model.open.filter((job) => !job.diedAmong)].some((job) => job.suspect);
      const waiting = model.runnable(now).filter(({ diedAmong }) => diedAmong === 0 || !hasSuspects);
      if (loads.length === 0 && left > 0) return deepStrictEqual(waiting, []);
    }
  }

  function check(claim: Claim, part: Part, runnable: Job[], size: number) {
    const head = model.logs[part.priority]?.[part.offsets[0] as number] as Job;
    ok(runnable.includes(head) && !head.lease, 'it is the turn of the first message');
    const jobs = model.run(head, part.offsets.length);
    deepStrictEqual(
      part.offsets,
      jobs.map(({ offset }) => offset),
    );
    equal(part.attempt, ++head.attempts);
    ok(!head.suspect || claim.suspects);
    ok(claim.parts.flatMap(({ offsets }) => offsets).length <= size);
    for (const job of jobs) job.lease = claim;
    given.push({ claim, part, jobs });
    return head;
  }

  function report(which: number, count: number, how: number) {
    const [lease] = given.splice(which % (given.length || 1), 1);
    if (!lease) return;
    const { claim, part, jobs } = lease;
    const finished = how < 5 ? jobs.length : count % jobs.length;
    const failure = how < 7 ? undefined : { error: 'no', permanent: how === 11 };
    const next = part.offsets[finished] ?? (part.offsets.at(-1) as number) + 1;
    const [verdict] = settle(change, [{ ...claim, ...part, finished, next, failure }], policy, moment());
    if (jobs[0]?.lease !== claim) return equal(verdict, 'refused');
    model.settle(jobs, finished, failure, now + RETRY_MS);
    equal(verdict, jobs[finished]?.exhausted ? 'exhausted' : 'stored');
  }

  function end(dead?: string) {
    expire(change, (owner) => owner === dead, policy, moment());
    model.expire(dead, now);
  }

  const backlogOf = (job: Job) =>
    change.ledger.backlogs.find((backlog) => backlog.group === job.group && backlog.priority === job.priority);
  for (const [kind, a, b, c] of script) {
    if (kind === 'append')
      for (let i = 0; i <= c % 3; i++) model.append(a < 8 ? 0 : (a % 2) + 1, `g${(b + i * c) % 3}`);
    if (kind === 'claim') take((a % 3) + 1, b < 6 ? 1 : b - 4, `w${c % 2}`, c < 8 ? 0 : now + 5);
    if (kind === 'settle') report(a, b, c);
    if (kind === 'die') end(`w${a % 2}`);
    if (kind === 'forget') loaded.clear();
    if (['purge', 'retry', 'retire', 'cancel'].includes(kind))
      for (const backlogs of table.values()) recall(change, backlogs);
    if (kind === 'copy' && spilling && policy.ordering !== 'strict') {
      const { copiedTo, frontiers } = change.ledger;
      const to = frontiers.map((frontier, priority) => Math.max(copiedTo[priority], frontier - (a % 3)));
      copies.push(
        ...model.open.filter(({ priority, offset }) => copiedTo[priority] <= offset && offset < to[priority]),
      );
      change.ledger.copiedTo = to;
    }
    if (kind === 'purge') {
      const passed = purgeCancelled(change, ends(), cancelled);
      equal(purge(change, ends()).count - passed, model.purge());
    }
    const waiting = kind === 'cancel' ? model.open.filter(({ lease }) => !lease) : [];
    for (const job of waiting.splice((a + 12 * b) % waiting.length, (c % 3) + 1)) {
      model.cancel(job, change.ledger.frontiers[job.priority]);
      cancelledJobs.add(job);
      cancel(change, job.priority, job.offset, backlogOf(job));
    }
    if (kind === 'tick') {
      now += a;
      end();
    }
    if (kind === 'retry') {
      for (const backlog of change.ledger.backlogs) retryNow(change, backlog, now);
      model.retry();
    }
    for (const job of kind === 'retire' ? model.open.filter(({ exhausted }) => exhausted) : []) {
      job.gone = a % 2 === 0;
      (job.gone ? removeHead : block)(change, backlogOf(job) as never);
    }
    for (const jobs of kind === 'release' ? model.leases().slice(0, 1) : []) {
      endUncharged(change, backlogOf(jobs[0] as Job) as never);
      for (const job of jobs) job.lease = undefined;
    }

    store();
    const stored = change.ledger;
    const inFlight = model.leases().flat().length;
    deepStrictEqual(countUnfinished(stored, ends()), { waiting: model.open.length - inFlight, inFlight });
    equal(stored.finished, model.finished);
  }
}

export function compareWithModel(ordering: Policy['ordering'], parameters: { seed: number; numRuns: number }) {
  override(PARKING, { keptGroups: 0 });
  fc.assert(
    fc.property(steps, fc.boolean(), (script, spilling) => void play(policyOf(ordering), script, spilling)),
    parameters,
  );
}
