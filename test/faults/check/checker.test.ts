import { appendFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, test } from 'vitest';
import { temporaryDirectory } from '../../zookeeper/fixtures.ts';
import { historyReader, recorder } from '../history.ts';
import { explain } from './explain.ts';
import {
  accept,
  acked,
  answer,
  BEGIN,
  end,
  finish,
  handled,
  judge,
  operate,
  reference,
  send,
  start,
  timed,
  wait,
} from './histories.ts';
import { Checker } from './index.ts';

const DRAINED = { e: 'finish', left: 0 };
const [a, b, c] = ['p/1', 'p/2', 'p/3'];
const dead = (m, attempts = 3) => ({ e: 'dead', ...reference(m), letter: `letter of ${m}`, attempts });
const expiry = ['fault', 'repaired'].map((e) => ({ e, kind: 'expire-session', process: 'w1' }));

// Each row is a history, and the one kind of violation in it, if it has any.
function judging(rows) {
  test.each(rows)('%s', (_, kind, history) => {
    expect([...new Set(judge(history).map((violation) => violation.kind))]).toEqual(kind ? [kind] : []);
  });
}

describe('what is sent', () => {
  judging([
    ['messages that are finished in order pass', '', [accept([a, b]), finish(1, [a]), finish(2, [b]), DRAINED]],
    ['an accepted message that never comes is lost', 'lost', [accept([a]), DRAINED]],
    [
      'a message whose last handler failed is lost',
      'lost',
      [accept([a]), handled(1, [a]), start(2, [a]), end(2, []), DRAINED],
    ],
    ['a message whose worker died is lost', 'lost', [accept([a]), start(1, [a]), DRAINED]],
    [
      'a message whose handler was aborted is lost',
      'lost',
      [accept([a]), start(1, [a]), end(1, [a], { aborted: true }), DRAINED],
    ],
    [
      'a message whose acknowledgement was refused is lost',
      'lost',
      [accept([a]), handled(1, [a]), { ...acked(1, [a]), e: 'refused' }, DRAINED],
    ],
    ['a dead letter that never comes back is lost', 'lost', [accept([a]), dead(a), DRAINED]],
    [
      'a message that is acknowledged though it failed is lost',
      'lost',
      [accept([a]), start(1, [a]), end(1, []), acked(1, [a])],
    ],
    [
      'a worker may die before it hears that its acknowledgement is stored',
      '',
      [accept([a]), handled(1, [a]), DRAINED],
    ],
    ['a message that was never sent must not come', 'phantom', [start(1, [a])]],
    ['a refused message must not come', 'phantom', [send([a]), answer([a], { code: 'UNAVAILABLE' }), start(1, [a])]],
    [
      'a message that came must not be refused',
      'phantom',
      [send([a]), finish(1, [a]), answer([a], { code: 'UNAVAILABLE' })],
    ],
    [
      'a message of unknown outcome may come or not',
      '',
      [send([a, b]), answer([a, b], { code: 'OUTCOME_UNKNOWN' }), finish(1, [b]), DRAINED],
    ],
    [
      'a message of unknown outcome that came must be finished',
      'lost',
      [send([a]), answer([a], { code: 'OUTCOME_UNKNOWN' }), start(1, [a]), DRAINED],
    ],
    [
      'a refused message may be sent again',
      '',
      [send([a]), answer([a], { code: 'UNAVAILABLE' }), accept([a]), finish(1, [a]), DRAINED],
    ],
    ['a key that is sent again may give the first id', '', [accept([a]), finish(1, [a]), accept([a]), DRAINED]],
    ['a key must not give a second id', 'duplicate', [accept([a]), send([a]), answer([a], { id: 'other' })]],
    [
      'a key must not give a second id once its message is finished',
      'duplicate',
      [accept([a]), finish(1, [a]), send([a]), answer([a], { id: 'other' })],
    ],
    ['an acknowledged message must not come again', 'duplicate', [accept([a]), finish(1, [a]), start(2, [a])]],
    [
      'a body must not change',
      'altered',
      [accept([a]), start(1, [a]), { ...end(1, []), messages: [{ m: a, sum: 0 }] }],
    ],
    ['a delayed message must not come early', 'early', [accept([a], { delayMs: 1000 }), start(1, [a])]],
    ['a dead letter must have used its attempts', 'dead letter', [accept([a]), dead(a, 2)]],
    [
      'a permanent failure needs no more attempts',
      '',
      [accept([a]), start(1, [a]), end(1, [], { permanent: true }), dead(a, 1)],
    ],
    [
      'a queue that blocks has no dead letters',
      'dead letter',
      [accept([a], { queue: 'strict' }), start(1, [a]), end(1, [], { permanent: true }), dead(a)],
    ],
    ['an acknowledged message is no dead letter', 'dead letter', [accept([a]), finish(1, [a]), dead(a)]],
  ]);
});

describe('order', () => {
  const other = { by: 'q' };
  judging([
    [
      'a message must not pass one that was accepted before it was sent',
      'order',
      [accept([a]), accept([b], other), finish(1, [b]), finish(2, [a])],
    ],
    [
      'calls on one connection must keep their order',
      'order',
      [send([a]), send([b]), answer([b]), answer([a]), finish(1, [b]), finish(2, [a])],
    ],
    [
      'calls that overlap on two connections may come either way',
      '',
      [send([a]), send([b], other), answer([a]), answer([b], other), finish(1, [b]), finish(2, [a])],
    ],
    ['a batch must be in order', 'order', [accept([a, b]), start(1, [b, a])]],
    ['a batch must leave no gap', 'order', [accept([a, b, c]), start(1, [a, c]), end(1, []), start(2, [a, b])]],
    [
      'a retry must keep its place',
      'order',
      [accept([a, b]), start(1, [a]), end(1, []), finish(2, [b]), finish(3, [a])],
    ],
    [
      'a delayed message that has come to the front must stay there',
      'order',
      [accept([a], { delayMs: 1 }), accept([b]), start(1, [a]), end(1, []), finish(2, [b]), finish(3, [a])],
    ],
    [
      'the rest of a failed batch comes again',
      '',
      [accept([a, b, c]), start(1, [a, b, c]), end(1, [a]), acked(1, [a]), finish(2, [b]), finish(3, [c]), DRAINED],
    ],
    [
      'the rest of a failed batch must not be skipped',
      'order',
      [accept([a, b, c]), start(1, [a, b]), end(1, []), finish(2, [a]), finish(3, [c]), finish(4, [b])],
    ],
    ['groups are free of each other', '', [accept([a]), accept([b], { group: 'h' }), finish(1, [b]), finish(2, [a])]],
    [
      'a strict queue is one group',
      'order',
      [accept([a], { queue: 'strict' }), accept([b], { queue: 'strict', group: 'h' }), finish(1, [b]), finish(2, [a])],
    ],
    ['a queue with no order has none', '', [accept([a, b], { queue: 'none' }), finish(1, [b]), finish(2, [a])]],
    [
      'a higher priority may pass a lower one',
      '',
      [accept([a]), accept([b], { priority: 9 }), finish(1, [b]), finish(2, [a])],
    ],
    ['a delayed message may be passed', '', [accept([a], { delayMs: 1 }), accept([b]), finish(1, [b]), finish(2, [a])]],
    [
      'a redriven message comes later',
      '',
      [accept([a, b]), start(1, [a]), end(1, []), finish(2, [b]), dead(a), finish(3, [a]), DRAINED],
    ],
    [
      'a dead letter excuses one passing and no more',
      'order',
      [accept([a, b, c]), finish(1, [b]), dead(a), start(2, [a]), end(2, []), dead(a), finish(3, [c]), finish(4, [a])],
    ],
    [
      'a frozen worker may begin on an old claim',
      '',
      [accept([a, b]), finish(2, [a]), finish(3, [b]), start(1, [a]), end(1, [a], { aborted: true }), DRAINED],
    ],
  ]);
});

describe('due order', () => {
  const [other, soon] = [{ by: 'q' }, { delayMs: 500 }];
  const bFirst = [finish(1, [b]), finish(2, [a])];
  judging([
    [
      'a message must not pass one that was due before it was sent',
      'due order',
      [accept([a], soon), wait(3000), accept([b], other), bFirst],
    ],
    ['it may pass one that was due only just before', '', [accept([a], soon), wait(600), accept([b], other), bFirst]],
    [
      'a slow call may have counted its delay from later',
      '',
      [send([a], soon), wait(2000), answer([a]), wait(2000), accept([b], other), bFirst],
    ],
    [
      "a step of ZooKeeper's clock may have put the due time off",
      '',
      [accept([a], soon), { e: 'fault', stepMs: -300 }, wait(1000), accept([b], other), bFirst],
    ],
    [
      'a time in the past must not put a message ahead of one that was due before it was sent',
      'due order',
      [accept([a], soon), wait(3000), accept([b], { dueAt: 2000 }), bFirst],
    ],
    [
      'a time in the past is no claim on an earlier place',
      '',
      [wait(3000), accept([b]), accept([a], { dueAt: 0 }), bFirst],
    ],
    [
      'a delayed message must not pass one that was due before it',
      'due order',
      [accept([b], { dueAt: 2000 }), accept([a], { dueAt: 1000 }), wait(3000), bFirst],
    ],
    [
      'it may pass one that was due before it and sent after that',
      '',
      [accept([b], { dueAt: 2000 }), wait(2500), accept([a], { dueAt: 1000 }), bFirst],
    ],
    [
      'a delayed message must not pass one that was accepted before it was due',
      'due order',
      [accept([b], { delayMs: 1000 }), accept([a]), wait(3000), bFirst],
    ],
    ['a batch must be in due order', 'due order', [accept([a], soon), wait(3000), accept([b]), start(1, [b, a])]],
    ['a message must not come before its time', 'early', [accept([a], { dueAt: 1000 }), start(1, [a])]],
  ]);
});

describe('priorities', () => {
  const high = { priority: 9 };
  const lowFirst = [finish(1, [b]), finish(2, [a])];
  const together = (batch) => ({
    ...send([], { batch }),
    messages: [send([b]), send([a], high)].flatMap((one) => one.messages),
  });
  judging([
    [
      'a lower one must not pass a higher one that was accepted before it was sent',
      'priority',
      [accept([a], high), accept([b], { by: 'q' }), lowFirst],
    ],
    [
      'it may pass one whose call on another connection had not returned',
      '',
      [send([a], high), accept([b], { by: 'q' }), answer([a]), lowFirst],
    ],
    [
      'it must not pass an earlier call on its connection',
      'priority',
      [send([a], high), accept([b]), lowFirst, answer([a])],
    ],
    [
      'it may pass such a call if that fails',
      '',
      [send([a], high), accept([b]), lowFirst, answer([a], { code: 'OUTCOME_UNKNOWN' })],
    ],
    ['it must not pass one that is later in its batch', 'priority', [together(true), answer([b, a]), lowFirst]],
    ['it may pass one that is a later call', '', [together(false), answer([b, a]), lowFirst]],
    [
      'it must not pass one that came while its group was busy',
      'priority',
      [accept([c, b]), start(1, [c]), accept([a], high), end(1, [c]), finish(2, [b]), finish(3, [a])],
    ],
    [
      'it may have been claimed before the higher one came',
      '',
      [accept([c, b]), handled(1, [c]), accept([a], high), finish(2, [b]), finish(3, [a])],
    ],
    ['it may pass a higher one of another group', '', [accept([a], { ...high, group: 'h' }), accept([b]), lowFirst]],
    ['it may pass a higher one that is delayed', '', [accept([a], { ...high, delayMs: 1 }), accept([b]), lowFirst]],
    [
      'it may pass a higher one that is a dead letter',
      '',
      [accept([a], high), accept([b]), finish(1, [b]), dead(a), finish(2, [a])],
    ],
  ]);
});

describe('purges', () => {
  const queue = 'purged';
  const [purging, purged] = operate('purge', { queue }, { count: 2 });
  const both = [finish(1, [a]), finish(2, [b])];
  const unordered = [accept([a, b, c], { queue: 'purgedNone' }), operate('purge', { queue: 'purgedNone' })];
  judging([
    ['a purged message is not lost', '', [accept([a], { queue }), purging, purged, DRAINED]],
    ['nor is one that was sent during the purge', '', [purging, accept([a], { queue }), purged, DRAINED]],
    ['one that was sent after the purge is', 'lost', [purging, purged, accept([a], { queue }), DRAINED]],
    ['one message of a group may have been running', '', [accept([a, b], { queue }), purging, purged, finish(1, [a])]],
    ['two cannot have been', 'purge', [accept([a, b], { queue }), purging, purged, both]],
    [
      'one may have started before the purge took effect',
      '',
      [accept([a, b], { queue }), purging, finish(1, [a]), purged, finish(2, [b])],
    ],
    [
      'a purge that failed may have left them all',
      '',
      [accept([a, b], { queue }), operate('purge', { queue }, { code: 'UNAVAILABLE' }), both],
    ],
    [
      'a dead letter stays',
      '',
      [
        accept([a, b], { queue }),
        start(1, [a]),
        end(1, [], { permanent: true }),
        dead(a),
        purging,
        purged,
        finish(2, [b]),
        finish(3, [a]),
      ],
    ],
    [
      'a delayed message cannot have been running',
      'purge',
      [accept([a], { queue, delayMs: 500 }), purging, purged, wait(500), finish(1, [a])],
    ],
    ['a queue with no order may keep as many as were leased', '', [unordered, both]],
    ['it must not keep more', 'purge', [unordered, both, finish(3, [c])]],
  ]);
});

describe('replays', () => {
  const [x, y] = [`${a} as x`, `${b} as y`];
  const done = (queue) => [accept([a, b], { queue }), finish(1, [a]), finish(2, [b])];
  const replay = (result, queue = 'replayed') => operate('replay', { queue, group: 'g' }, result);
  const twice = [finish(3, [x]), finish(4, [y])];
  const exhausted = [accept([a], { queue: 'replayed' }), start(1, [a]), end(1, [], { permanent: true }), dead(a)];
  const discard = operate('discard', { queue: 'replayed', name: a });
  judging([
    ['as many copies come as were counted', '', [done('replayed'), replay({ count: 2 }), twice, DRAINED]],
    ['fewer must not come', 'replay', [done('replayed'), replay({ count: 2 }), finish(3, [x]), DRAINED]],
    ['more must not come', 'replay', [done('replayed'), replay({ count: 1 }), twice]],
    [
      'a replay that failed may have made some',
      '',
      [done('replayed'), replay({ code: 'UNAVAILABLE' }), finish(3, [x]), DRAINED],
    ],
    [
      'a purge may have taken some',
      '',
      [done('purged'), replay({ count: 2 }, 'purged'), operate('purge', { queue: 'purged' }), DRAINED],
    ],
    ['a copy must not come without a replay', 'duplicate', [done('replayed'), start(3, [x])]],
    [
      'one replay must not copy a message twice',
      'replay',
      [done('replayed'), replay({ count: 2 }), finish(3, [x]), finish(4, [`${a} as z`])],
    ],
    ['a copy must be finished', 'lost', [done('replayed'), replay({ count: 1 }), start(3, [x]), DRAINED]],
    [
      'a copy must have the same body',
      'altered',
      [done('replayed'), replay({ count: 1 }), start(3, [x]), end(3, [], { messages: [{ ...reference(x), sum: 0 }] })],
    ],
    [
      'a copy must have a body',
      'altered',
      [done('replayed'), replay({ count: 1 }), { ...dead(x), error: 'CORRUPT_PAYLOAD: It is gone.' }],
    ],
    [
      'a purged message must not be replayed',
      'replay',
      [
        accept([a], { queue: 'purged' }),
        operate('purge', { queue: 'purged' }),
        replay({ count: 1 }, 'purged'),
        start(1, [x]),
      ],
    ],
    ['a discarded message must not be replayed', 'replay', [exhausted, discard, replay({ count: 1 }), start(2, [x])]],
    ['it may have been replayed before that', '', [exhausted, replay({ count: 1 }), discard, start(2, [x])]],
  ]);
});

describe('skips, discards, releases and pauses', () => {
  const queue = 'strict';
  const failing = [accept([a, b], { queue }), start(1, [a]), end(1, [])];
  const skip = (result = {}) => operate('skip', { queue, name: a }, result);
  const [skipping, refusal] = skip({ code: 'CONFLICT' });
  const redrive = operate('redrive', { queue, name: a });
  const exhausted = [accept([a]), dead(a)];
  const pause = operate('pause');
  const [resuming, resumed] = operate('resume');
  const run = start(1, [a], { queue: 'group' });
  judging([
    [
      'a skipped message is passed, and comes back by a redrive',
      '',
      [failing, skip(), finish(2, [b]), dead(a, 1), redrive, finish(3, [a]), DRAINED],
    ],
    [
      'a redrive of all may bring it back unlisted',
      '',
      [failing, skip(), finish(2, [b]), operate('redrive', { queue }), finish(3, [a]), DRAINED],
    ],
    ['a skipped message must not be finished with no redrive', 'skip', [failing, skip(), finish(2, [a])]],
    ['a finished message must not be skipped', 'skip', [failing, finish(2, [a]), skip()]],
    ['a refused skip must not make a dead letter', 'skip', [failing, skipping, refusal, dead(a, 1)]],
    ['it must not have made one before it was refused', 'skip', [failing, skipping, dead(a, 1), refusal]],
    ['a skip of unknown outcome may have', '', [failing, skip({ code: 'OUTCOME_UNKNOWN' }), dead(a, 1)]],
    [
      'a refused skip must not cost a message its place',
      'order',
      [failing, skipping, refusal, finish(2, [b]), finish(3, [a])],
    ],
    [
      'a dead letter may be recorded after another operator has redriven it',
      '',
      [failing, skip(), redrive, finish(2, [a]), dead(a, 1), finish(3, [b]), DRAINED],
    ],
    ['a discarded message is not lost', '', [exhausted, operate('discard', { name: a }), DRAINED]],
    [
      'one whose discard was refused is',
      'lost',
      [exhausted, operate('discard', { name: a }, { code: 'NOT_FOUND' }), DRAINED],
    ],
    ['a discarded message must not run', 'discard', [exhausted, operate('discard', { name: a }), finish(1, [a])]],
    [
      'a worker learns of a release only later',
      '',
      [accept([a]), start(1, [a]), operate('release', { name: a }), start(2, [a]), end(1, [a])],
    ],
    ['a paused queue must hand nothing out', 'pause', [pause, accept([a]), run]],
    ['a message may have been claimed before the pause', '', [accept([a]), pause, run]],
    ['a resume may take effect before it is answered', '', [pause, accept([a]), resuming, run]],
    ['a resume that overlaps a pause may be the later', '', [resuming, pause, resumed, accept([a]), run]],
  ]);
});

describe('workers', () => {
  const queue = 'jobs';
  const consuming = (by, concurrency, more = {}) => ({ e: 'consuming', by, queue, worker: 0, concurrency, ...more });
  const run = (by, token, m) => start(token, [m], { by, queue, worker: 0 });
  const stop = (by, token, more = {}) => end(token, [], { by, aborted: true, ...more });
  const jobs = [accept([a], { queue }), accept([b], { queue, group: 'h' })];
  const fault = (kind) => ['fault', 'repaired'].map((e) => ({ e, kind }));
  const kill = (process) => [fault('kill-process'), { e: 'gone', process }];
  const probes = (count, ...all) => Array(count).fill([wait(1000), all.map((by) => ({ e: 'probed', by }))]);
  const takenOver = [
    consuming('v', 2),
    consuming('w', 2),
    jobs,
    run('v', 1, a),
    run('v', 2, b),
    kill('v'),
    run('w', 3, a),
  ];
  const blocked = { e: 'blocked', queue, ...reference(a) };
  const lostBlocking = (token) => [run('w', token, a), wait(4500), stop('w', token, { blockedMs: 4500 })];

  describe('an aborted handler', () => {
    const overrunning = (slots) => [consuming('w', slots), jobs, run('w', 1, a), wait(2000)];
    judging([
      ['keeps its slot', 'slot', [overrunning(1), run('w', 2, b)]],
      ['leaves the other slots free', '', [overrunning(2), run('w', 2, b)]],
      ['keeps its group within its worker', 'slot', [overrunning(2), run('w', 2, a)]],
      ['does not keep it from another worker', '', [overrunning(2), consuming('v', 1), run('v', 2, a)]],
      ['keeps neither once it has ended', '', [overrunning(1), stop('w', 1), run('w', 2, a)]],
      ['keeps neither for ever', '', [overrunning(1), wait(30_000), run('w', 2, a)]],
    ]);
  });

  describe('a free slot', () => {
    judging([
      ['must not stand beside a new message', 'idle slot', [consuming('w', 1), jobs, probes(12, 'w')]],
      ['must not stand beside one whose worker died', 'idle slot', [takenOver, probes(12, 'w')]],
      [
        'must not stand beside one that an outage aborted',
        'idle slot',
        [
          consuming('w', 2),
          jobs,
          run('w', 1, a),
          run('w', 2, b),
          fault('outage'),
          stop('w', 1),
          stop('w', 2),
          run('w', 3, a),
          probes(12, 'w'),
        ],
      ],
      ['may for a short time', '', [takenOver, probes(8, 'w')]],
      ['may for as long as its process is starved', '', [takenOver, wait(60_000), probes(3, 'w')]],
      ['may while a starved process could be holding the message', '', [takenOver, consuming('u', 1), probes(12, 'w')]],
      [
        'may while its worker reports that a store fails',
        '',
        [takenOver, probes(6, 'w'), { e: 'store-failed', by: 'w' }, probes(6, 'w')],
      ],
      ['may during a fault', '', [takenOver, { e: 'fault', kind: 'outage' }, probes(12, 'w')]],
      ['may beside a message that may have killed two workers', '', [takenOver, kill('u'), probes(12, 'w')]],
      [
        'may beside a message whose group is running',
        '',
        [consuming('w', 2), accept([a, b], { queue }), run('w', 1, a), probes(12, 'w')],
      ],
      [
        'may beside a message that has failed',
        '',
        [
          consuming('w', 2),
          accept([a, b], { queue }),
          run('w', 1, a),
          stop('w', 1, { aborted: false }),
          probes(12, 'w'),
        ],
      ],
      [
        'may beside a message that is not due',
        '',
        [consuming('w', 1), accept([a], { queue, delayMs: 10_000 }), probes(12, 'w')],
      ],
      ['may in a paused queue', '', [consuming('w', 1), operate('pause', { queue }), jobs, probes(12, 'w')]],
      [
        'may while a pulled lease could be holding the message',
        '',
        [consuming('w', 1, { queue: 'group' }), accept([a]), probes(12, 'w')],
      ],
      ['is not there when all are in use', '', [consuming('w', 1), jobs, run('w', 1, a), probes(12, 'w')]],
    ]);
  });

  describe('attempts', () => {
    const running = [consuming('w', 1), jobs, run('w', 1, a)];
    judging([
      ["a worker's first death must cost none", 'attempts', [running, kill('w'), blocked]],
      ['a second death may', '', [running, kill('w'), kill('v'), blocked]],
      [
        'outages must cost none',
        'attempts',
        [running, fault('outage'), stop('w', 1), run('w', 2, a), fault('outage'), stop('w', 2), blocked],
      ],
      ['a stall may have ended sessions unseen', '', [running, { e: 'stall', ms: 4000 }, blocked]],
      ['so may a fault just before the message was sent', '', [fault('cut-connections'), running, kill('w'), blocked]],
      ['a failure costs one', '', [running, stop('w', 1, { aborted: false }), blocked]],
    ]);
  });

  describe('a handler that blocks its event loop', () => {
    const ready = [consuming('w', 1), jobs];
    judging([
      ['must keep its lease', 'blocked loop', [ready, lostBlocking(1), lostBlocking(2)]],
      [
        'may lose it once to a starved machine',
        '',
        [ready, lostBlocking(1), run('w', 2, a), end(2, [a], { by: 'w', blockedMs: 4500 })],
      ],
      ['may lose it to a fault', '', [ready, lostBlocking(1), fault('cut-connections'), lostBlocking(2)]],
    ]);
  });
});

describe('owners', () => {
  const overlap = [accept([a]), start(1, [a]), start(2, [a])];
  judging([
    [
      'a worker that has been told may run on beside the next',
      '',
      [overlap, end(1, [a], { aborted: true }), end(2, [a]), acked(2, [a]), DRAINED],
    ],
    ['a worker that has lost its lease must be told', 'owner', [overlap, end(1, [a])]],
    [
      'a worker that begins on an old claim must be told',
      'owner',
      [accept([a]), finish(2, [a]), start(1, [a]), end(1, [a])],
    ],
    ['a worker may have looked at its signal before it froze', '', [overlap, end(1, [a], { t: 0 })]],
    ['a session that was closed from outside excuses that', '', [expiry, overlap, end(1, [a])]],
    ['but for no longer than a session lasts', 'owner', [expiry, overlap, end(1, [a], { t: 60_000 })]],
    ['an acknowledgement under a lost lease must be refused', 'owner', [expiry, overlap, end(1, [a]), acked(1, [a])]],
    [
      'two priorities of a group must not have two owners',
      'owner',
      [expiry, accept([a]), accept([b], { priority: 9 }), start(1, [a]), start(2, [b]), end(1, [a]), acked(1, [a])],
    ],
    ['a token must not be given twice', 'owner', [accept([a]), handled(1, [a]), start(1, [a], { by: 'another' })]],
    ['tokens must not fall', 'owner', [accept([a, b]), finish(5, [a]), finish(4, [b])]],
    [
      'a message must not be acknowledged twice',
      'owner',
      [accept([a]), handled(1, [a]), finish(2, [a]), acked(1, [a])],
    ],
    ['a pulled lease must last its time', 'owner', [accept([a]), start(1, [a], { until: 5000 }), start(2, [a])]],
    [
      'a pulled lease may run out',
      '',
      [accept([a]), start(1, [a], { until: 50 }), start(2, [a], { t: 100 }), end(1, [a], { t: 101 })],
    ],
  ]);
});

describe('progress', () => {
  const spawned = { e: 'spawned', process: 'w', roles: ['worker'] };
  const worked = { e: 'worked', by: 'w', role: 'worker' };
  const [faultsEnded, unsticking] = [{ e: 'faults-ended' }, { e: 'unsticking', queue: 'group', group: 'stuck' }];
  judging([
    ['a process must work again after the faults', 'progress', [spawned, worked, faultsEnded, DRAINED]],
    ['a process that does passes', '', [spawned, faultsEnded, worked, DRAINED]],
    ['the queues must count nothing at the end', 'progress', [{ e: 'finish', left: 1 }]],
    ['a stuck group may wait', '', [accept([a], { group: 'stuck' }), faultsEnded, unsticking]],
    ['a stuck group must not hold up another', 'progress', [accept([a]), faultsEnded, unsticking]],
    ['a process must not end of itself', 'crash', [{ e: 'gone', process: 'w', crash: 'it ended with 1.' }]],
    ['a fault must not give an error of another kind', 'crash', [{ e: 'unexpected', error: 'TypeError' }]],
  ]);
});

describe('locks and sequences', () => {
  const ask = (call) => ({ e: 'locking', lock: 'l', call, by: call });
  const got = (call, token) => ({ e: 'locked', lock: 'l', call, token, by: call });
  const free = (call, aborted = false) => ({ e: 'unlocking', lock: 'l', call, aborted, by: call });
  const count = (call) => ({ e: 'counting', sequence: 's', call });
  const counted = (call, number) => ({ e: 'counted', sequence: 's', call, number });
  const many = Array.from({ length: 3000 }, (_, i) => [count(`${i}`), counted(`${i}`, i + 1)]);
  judging([
    ['holders may take turns', '', [ask('x'), ask('y'), got('x', 1), free('x'), got('y', 2), free('y')]],
    ['a lock must not have two holders', 'lock', [ask('x'), ask('y'), got('x', 1), got('y', 2), free('x')]],
    ['a holder that has been told may run on', '', [ask('x'), ask('y'), got('y', 2), got('x', 1), free('x', true)]],
    ['the tokens of a lock must rise', 'lock', [ask('x'), got('x', 2), free('x'), ask('y'), got('y', 1)]],
    ['calls that overlap may be numbered either way', '', [count('x'), count('y'), counted('x', 2), counted('y', 1)]],
    ['a later call must get a greater number', 'sequence', [count('x'), counted('x', 2), count('y'), counted('y', 1)]],
    ['a number must not repeat, however long a call takes', 'sequence', [count('x'), many, counted('x', 1)]],
  ]);
});

describe('barriers', () => {
  const come = (...calls) => calls.map((call) => ({ e: 'entering', call }));
  const step = (e, ...calls) => calls.map((call) => ({ e, call, round: 'r', parties: 2 }));
  const left = (call, last) => ({ e: 'left', call, round: 'r', last });
  const inside = [come('x', 'y'), step('entered', 'x', 'y')];
  const done = [inside, step('leaving', 'x', 'y')];
  judging([
    ['a whole round passes', '', [done, left('x', false), left('y', true)]],
    ['a round must not open early', 'barrier', [come('x'), step('entered', 'x'), come('y'), step('entered', 'y')]],
    ['a round must not take a caller too many', 'barrier', [come('z'), inside, step('entered', 'z')]],
    ['nobody may be out before all are done', 'barrier', [inside, step('leaving', 'x'), left('x', false)]],
    ['two must not be last', 'barrier', [done, left('x', true), left('y', true)]],
    ['one must be last', 'barrier', [done, left('x', false), left('y', false)]],
    ['a round must end the same way for all', 'barrier', [done, left('x', true), step('broken', 'y')]],
  ]);
});

describe('fan-ins', () => {
  const made = ['creating', 'created'].map((e) => ({ e, fanIn: 'f', parties: ['x', 'y'], timeoutMs: 1000 }));
  const arrive = (member, call, more = {}) =>
    ['arriving', 'arrived'].map((e) => ({ e, fanIn: 'f', member, call, ...more }));
  const fired = (outcome, calls, more = {}) => {
    const arrivals = calls.map((call) => ({ member: call[0], call }));
    return { e: 'fired', fanIn: 'f', id: 'one', outcome, arrivals, t: 2000, ...more };
  };
  const full = [made, arrive('x', 'x1'), arrive('x', 'x2', { duplicate: true }), arrive('y', 'y1')];
  const failedX = {
    ...fired('failed', []),
    arrivals: [
      { member: 'x', failed: true },
      { member: 'y', call: 'y1' },
    ],
  };
  const failure = (permanent) => ({ e: 'member-failed', fanIn: 'f', member: 'x', permanent });
  const skip = (result) => operate('skip', { member: { fanIn: 'f', name: 'x' } }, result);
  const [skipping, refusal] = skip({ code: 'NOT_FOUND' });
  const success = [
    { e: 'arriving', fanIn: 'f', member: 'x', call: 'x1' },
    { e: 'member-acked', fanIn: 'f', member: 'x' },
  ];
  const y = arrive('y', 'y1');
  const complete = fired('complete', ['x1', 'y1']);
  judging([
    ['its one message may come twice', '', [full, complete, complete, DRAINED]],
    [
      'it may time out, and a late arrival is left out',
      '',
      [made, arrive('x', 'x1', { late: true }), fired('timeout', []), DRAINED],
    ],
    ['it must fire', 'fan-in', [full, DRAINED]],
    ['it must not fire twice', 'fan-in', [full, complete, { ...complete, id: 'two' }]],
    ['it must not fire unmade', 'fan-in', [complete]],
    ['it must not be complete with a member missing', 'fan-in', [made, arrive('x', 'x1'), fired('complete', ['x1'])]],
    ['it must not time out early', 'fan-in', [made, fired('timeout', [], { t: 500 })]],
    ['it must keep an arrival that counted', 'fan-in', [made, fired('timeout', []), arrive('x', 'x1')]],
    ["it must keep a member's first arrival", 'fan-in', [full, fired('complete', ['x2', 'y1'])]],
    ['it must not make an arrival up', 'fan-in', [made, fired('timeout', ['x1'])]],
    ['an exhausted member arrives as failed', '', [made, failure(true), y, failedX]],
    ['a skipped member arrives as failed', '', [made, failure(false), skip({}), y, failedX]],
    ['a member that only waits for a retry must not', 'fan-in', [made, failure(false), y, failedX]],
    ['a member whose skip is refused must not', 'fan-in', [made, failure(false), skipping, y, failedX, refusal]],
    [
      'it must not be complete with a member that failed',
      'fan-in',
      [made, failure(true), y, { ...failedX, outcome: 'complete' }],
    ],
    ['a success before it fires must replace a failure', 'fan-in', [made, failure(true), success, y, failedX]],
    ['a success may be too late for that', '', [made, failure(true), y, success, failedX]],
  ]);
});

test('a violation is shown with the lines that name its messages and the faults, and no others', () => {
  const fault = { e: 'fault', by: 'driver', kind: 'kill-leader' };
  const history = [accept([a, b]), accept([c], { group: 'h' }), fault, finish(1, [c]), finish(2, [b]), start(3, [a])];
  const text = explain(judge(history)[0], timed(history));
  expect(text).toMatch(/^order: p\/2 was handed out under token 2, ahead of p\/1 under token 3/);
  expect(text).toMatch(/kill-leader[\s\S]*w2 +start[\s\S]*w2 +acked[\s\S]*w3 +start/);
  expect(text).not.toContain(c);
});

test('a line torn by a kill costs no other line, and one that is still being written is waited for', async () => {
  const file = join(await temporaryDirectory(), 'history');
  const [record, readNew] = [recorder(file, 'w'), historyReader(file)];
  appendFileSync(file, '\n{"t":1,"by":"killed","e":"sta');
  record({ e: 'faults-ended' });
  appendFileSync(file, '\n{"e":"fini');
  expect([...readNew()]).toMatchObject([{ e: 'faults-ended', by: 'w' }]);
  appendFileSync(file, 'sh"}\n');
  expect([...readNew()]).toEqual([{ e: 'finish' }]);
  record[Symbol.dispose]();
});

test('a long history is checked while holding only what is unfinished, and its first message is still known', () => {
  const checker = new Checker();
  const see = (events) => {
    for (const event of events.flat(Infinity)) checker.see({ t: 0, ...event });
  };
  const batch = (n) => Array.from({ length: 100 }, (_, i) => `p/${100 * n + i}`);
  const [batches, backlog] = [2000, 200];
  let most = 0;
  see([BEGIN]);
  for (let n = 0; n < batches + backlog; n++) {
    if (n < batches) see([accept(batch(n))]);
    if (n >= backlog) see([finish(n, batch(n - backlog))]);
    most = Math.max(most, checker.messages.open.size);
  }
  see([DRAINED]);
  expect([checker.counts.acknowledged, most, checker.violations]).toEqual([100 * batches, 100 * backlog, []]);
  see([start(9999, ['p/0'])]);
  expect(checker.violations).toMatchObject([{ kind: 'duplicate' }]);
});
