import { Checker } from './index.ts';

// These are short ways to write a history by hand. Unless told otherwise a message is of group g in the queue "group",
// and token 1 is process w1's.

const rules = (ordering, onExhausted, more = {}) => ({ ordering, onExhausted, maxAttempts: 3, ...more });

export const BEGIN = {
  e: 'begin',
  sessionTimeoutMs: 3000,
  queues: {
    strict: rules('strict', 'block'),
    group: rules('group', 'dead-letter', { longestLeaseMs: 20_000 }),
    none: rules('none', 'dead-letter'),
    replayed: rules('group', 'dead-letter', { replayed: true, handlerTimeoutMs: 600 }),
    purged: rules('group', 'dead-letter', { replayed: true, purged: true, mostLeased: 1 }),
    purgedNone: rules('none', 'dead-letter', { purged: true, mostLeased: 2 }),
    jobs: rules('group', 'block', { maxAttempts: 1 }),
  },
};

/** "p/1" is that message, and "p/1 as x" is a copy of it with the id x. */
export function reference(name) {
  const [m, id = `id of ${m}`] = name.split(' as ');
  return { m, id };
}

export function send(names, { by = 'p', queue = 'group', batch = false, t = undefined, ...options } = {}) {
  const messages = names.map((m) => ({ m, group: 'g', priority: 0, sum: 7, ...options }));
  return { e: 'send', by, queue, batch, t, messages };
}

export function answer(names, { by = 'p', code = '', id = '' } = {}) {
  return { e: 'sent', by, messages: names.map((m) => (code ? { m, code } : { m, id: id || `id of ${m}` })) };
}

export function start(token, names, more = {}) {
  return { e: 'start', by: `w${token}`, run: token, token, messages: names.map(reference), ...more };
}

/** `names` are those that succeeded. */
export function end(token, names, more = {}) {
  const messages = names.map((name) => ({ ...reference(name), sum: 7 }));
  return { e: 'end', by: `w${token}`, run: token, aborted: false, messages, ...more };
}

export const acked = (token, names) => ({ e: 'acked', by: `w${token}`, token, messages: names.map(reference) });
export const accept = (names, options = {}) => [send(names, options), answer(names, options)];
export const handled = (token, names) => [start(token, names), end(token, names)];
export const finish = (token, names) => [handled(token, names), acked(token, names)];

/** Gives the two lines of an operator's call. `about` may have the message's `name`. */
export function operate(action, { name = '', call = action, queue = 'group', ...about } = {}, result = {}) {
  return [
    { e: 'operating', call, action, queue, ...(name && reference(name)), ...about },
    { e: 'operated', call, ...result },
  ];
}

/** Moves the time on. */
export const wait = (ms) => ({ e: 'worked', waitMs: ms });

/** The events are a millisecond apart, except across a `wait`. One with a time of its own keeps it. */
export function timed(history) {
  let now = -1;
  return [BEGIN, ...history.flat(Infinity)].map((event) => {
    now += event.waitMs ?? 1;
    return { by: 'someone', ...event, t: event.t ?? now };
  });
}

export function judge(history) {
  const checker = new Checker();
  for (const event of timed(history)) checker.see(event);
  return checker.violations;
}
