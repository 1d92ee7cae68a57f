import { type Child, h, type View } from './dom.ts';
import { capital, number, plural } from './format.ts';
import type { App, Barrier, Lock } from './model.ts';
import { actionButton, type Column, empty, loaded, moment, pill, type Tone, table, theirs, titleRow } from './parts.ts';

export function barriersView(app: App): Child {
  const none = empty('No barrier is in use', 'Try: bucketline barrier nightly --parties 3 -- ./job.sh');
  return [
    titleRow('Barriers', 'Who has arrived, and who is missing.'),
    loaded(app.read<{ barriers: Barrier[]; next?: string }>('/barriers', 'barriers'), ({ barriers, next }) => [
      barriers.length === 0 && h('div.card', {}, none),
      barriers
        .toSorted((a, b) => Math.sign(b.waiting + b.inside) - Math.sign(a.waiting + a.inside) || byName(a, b))
        .map((barrier) => barrierCard(app, barrier)),
      next !== undefined &&
        h('p.muted', {}, `Only ${number(barriers.length)} are shown. GET /barriers pages through all.`),
    ]),
  ];
}

export function barrierCard(app: App, { name, parties = 0, waiting, inside, rounds, totals }: Barrier): View {
  const facts = [
    plural(totals.rounds, 'round'),
    `${number(totals.brokenRounds)} broken`,
    plural(totals.timeouts, 'timeout'),
  ];
  const reset = {
    label: 'Reset',
    path: `/barriers/${encodeURIComponent(name)}/reset`,
    done: 'The barrier is reset.',
    question: 'Break the round for every member, waiting or inside?',
  };
  return h(
    'section.card',
    { key: name },
    h(
      'div.head',
      {},
      h('h2', {}, theirs(name), h('span.muted', {}, facts.join(' · '))),
      waiting + inside > 0 && actionButton(app, reset),
    ),
    rounds.toReversed().map((round) => roundView(round, parties)),
  );
}

export function roundView(round: Barrier['rounds'][number], parties: number): View {
  const { state, members, awaited, lost } = round;
  const tones = { gathering: 'warn', open: 'info', finished: 'good', broken: 'bad', reset: 'idle' } as const;
  const isGathering = state === 'gathering';
  const all = isGathering ? parties : members.length;
  const count = state === 'open' ? members.length - awaited.length : members.length - lost.length;
  const progress = `${number(count)} of ${number(all)} ${isGathering ? 'arrived' : 'done'}`;
  return h(
    'div.round',
    { key: String(round.number) },
    h('p', {}, h('strong', {}, `Round ${round.number}`), pill(tones[state], capital(state)), moment(round.since)),
    (isGathering || state === 'open') &&
      h('p', {}, h('progress', { max: String(all), value: String(count), 'aria-label': progress }), progress),
    membersView(isGathering ? 'Missing' : 'Still working', isGathering ? 'warn' : 'info', awaited),
    membersView('Lost', 'bad', lost),
    isGathering && membersView('Arrived', 'idle', members),
  );
}

export function membersView(label: string, tone: Tone, names: string[]): Child {
  const shown = names.slice(0, 40).map((name) => h(`span.member.${tone}`, {}, theirs(name)));
  const rest = names.length > shown.length && h('span.muted', {}, `and ${number(names.length - shown.length)} more`);
  return names.length > 0 && h('p.members', {}, h('span.muted', {}, label), shown, rest);
}

export function locksView(app: App): Child {
  const reset = ({ name, holder }: Lock): Child =>
    holder &&
    actionButton(app, {
      label: 'Reset',
      path: `/locks/${encodeURIComponent(name)}/reset`,
      done: 'The lock is taken from its holder.',
      question: 'Take the lock from its holder, which may still be at work?',
    });
  const columns: Column<Lock>[] = [
    ['Lock', ({ name }) => h('strong', {}, theirs(name)), 'wide'],
    ['Holder', ({ holder }) => (holder ? theirs(`${holder.host} (${holder.pid})`) : pill('idle', 'Free'))],
    ['Since', ({ holder }) => holder && moment(holder.since)],
    ['Waiters', ({ waiters }) => number(waiters.length), 'figure'],
    ['Acquired', ({ totals }) => number(totals.acquisitions), 'figure'],
    ['Timeouts', ({ totals }) => number(totals.timeouts), 'figure'],
    ['', reset, 'actions'],
  ];
  const none = empty('No lock is in use', 'Try: bucketline lock deploy -- ./deploy.sh');
  return [
    titleRow('Locks', 'Who holds each, and how many wait.'),
    loaded(app.read<{ locks: Lock[]; next?: string }>('/locks', 'locks'), ({ locks, next }) => [
      h('div.card', {}, locks.length > 0 ? table(columns, locks.toSorted(byName), ({ name }) => name) : none),
      next !== undefined && h('p.muted', {}, `Only ${number(locks.length)} are shown. GET /locks pages through all.`),
    ]),
  ];
}

export function byName(a: { name: string }, b: { name: string }): number {
  return a.name.localeCompare(b.name);
}
