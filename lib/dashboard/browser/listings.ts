import { repair } from './causes.ts';
import { type Child, h } from './dom.ts';
import { byteSize, capital, number, textOfBase64 } from './format.ts';
import type { App, Message, QueueEvent, Worker } from './model.ts';
import { actionButton, type Column, empty, loaded, moment, pill, table, theirs } from './parts.ts';

// The tabs of a queue.

export function messagesTab(app: App, queue: string, cursor?: string): Child {
  const tones = { waiting: 'idle', 'in-flight': 'good', retrying: 'warn', blocked: 'bad' } as const;
  const release = ({ state, id }: Message): Child => state === 'in-flight' && repairs(app, queue, id, 'release');
  return messageList(
    app,
    [queue, 'messages', cursor],
    empty('The queue is empty', 'Nothing is waiting or in flight.'),
    [
      ['State', ({ state = 'waiting' }) => pill(tones[state], capital(state.replace('-', ' ')))],
      ['Enqueued', ({ enqueuedAt }) => moment(enqueuedAt)],
      ['', release, 'actions'],
    ],
  );
}

export function blockedTab(app: App, queue: string, cursor?: string): Child {
  const none = empty('No group is blocked', 'A message that uses up its attempts shows here.');
  const columns = failureColumns(({ id }) => repairs(app, queue, id, 'retry', 'skip'));
  return messageList(app, [queue, 'blocked', cursor], none, columns, 'retry');
}

export function deadTab(app: App, queue: string, cursor?: string): Child {
  const none = empty('No dead letters', 'Messages that are skipped or given up wait here.');
  const columns = failureColumns(({ id }) => repairs(app, queue, id, 'redrive', 'discard'));
  return messageList(app, [queue, 'dead-letters', cursor], none, columns, 'redrive');
}

export function workersTab(app: App, queue: string): Child {
  const columns: Column<Worker>[] = [
    ['Host', ({ host }) => theirs(host), 'wide'],
    ['Process', ({ pid }) => String(pid)],
    ['Id', ({ id }) => h('code', {}, id)],
    ['Connected', ({ since }) => moment(since)],
  ];
  return loaded(app.read<{ workers: Worker[] }>(`/queues/${queue}/workers`, 'workers'), ({ workers }) =>
    workers.length > 0
      ? table(columns, workers, ({ id }) => id)
      : empty('No worker is connected', 'Consumers that pull over HTTP hold no session, and are not listed.'),
  );
}

export function historyTab(app: App, queue: string): Child {
  const columns: Column<QueueEvent>[] = [
    ['When', ({ at }) => moment(at)],
    ['Event', ({ kind }) => pill(kind === 'takeover' || kind === 'timeout' ? 'warn' : 'idle', capital(kind))],
    ['Detail', ({ detail }) => theirs(detail || undefined), 'wide'],
  ];
  return loaded(app.read<{ events: QueueEvent[] }>(`/queues/${queue}/history`), ({ events }) =>
    events.length > 0
      ? table(columns, events, ({ at, kind }) => at + kind)
      : empty('Nothing has happened yet', "Takeovers, timeouts and operators' actions show here."),
  );
}

export function failureColumns(buttons: (message: Message) => Child): Column<Message>[] {
  return [
    ['Last error', ({ error }) => h('span.error', {}, theirs(error)), 'wide'],
    ['Failed', ({ failedAt }) => failedAt && moment(failedAt)],
    ['', buttons, 'actions'],
  ];
}

export function repairs(app: App, queue: string, id: string | undefined, ...verbs: string[]): Child {
  return verbs.map((verb) => repair(verb, queue, id)).map((action) => action && actionButton(app, action));
}

export function messageList(
  app: App,
  [queue, list, cursor]: [queue: string, list: string, cursor?: string],
  none: Child,
  own: Column<Message>[],
  verbForAll?: string,
): Child {
  const path = `/queues/${queue}/${list}`;
  const query = new URLSearchParams({ limit: '20', ...(cursor && { after: cursor }) });
  const columns: Column<Message>[] = [
    ['Message', messageView, 'wide'],
    ['Group', ({ group }) => theirs(group)],
    ['Attempts', ({ attempts }) => number(attempts), 'figure'],
    ...own,
  ];
  return loaded(app.read<{ messages: Message[]; next?: string }>(`${path}?${query}`), ({ messages, next }) => {
    if (messages.length === 0 && !cursor) return none;
    const tools = [
      cursor && h('a.button', { href: `#${path}` }, 'First page'),
      next && h('a.button', { href: `#${path}/${next}` }, 'Next page'),
      app.isAdmin && verbForAll && repairs(app, queue, undefined, verbForAll),
    ];
    return [table(columns, messages, ({ id }) => id), tools.some(Boolean) && h('div.foot', {}, tools)];
  });
}

export function messageView({
  id,
  bodyBase64,
  previewBase64,
  damaged,
  size,
  contentType,
  priority,
  attributes,
}: Message): Child {
  const base64 = bodyBase64 ?? previewBase64;
  const text = base64 === undefined ? undefined : textOfBase64(base64, bodyBase64 === undefined);
  const instead = damaged
    ? 'The body cannot be read'
    : `${byteSize(size)}${base64 === undefined ? '' : ' of binary data'}`;
  const facts: [string, string][] = [
    ['Id', id],
    ['Type', contentType],
    ['Size', byteSize(size) + (previewBase64 === undefined ? '' : ', of which the start is shown')],
    ['Priority', String(priority)],
    ...Object.entries(attributes),
  ];
  return h(
    'details',
    {},
    h('summary', {}, text ? theirs(text.slice(0, 200)) : h('span.muted', {}, text === '' ? 'Empty' : instead)),
    text && h('pre', { tabindex: '0' }, text),
    h(
      'dl.facts',
      {},
      facts.map(([name, value]) => h('div', {}, h('dt', {}, theirs(name)), h('dd', {}, theirs(value)))),
    ),
  );
}
