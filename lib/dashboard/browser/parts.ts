import { type Child, h, type View } from './dom.ts';
import { relative } from './format.ts';
import type { Action, App, Resource } from './model.ts';

export type Tone = 'good' | 'warn' | 'bad' | 'info' | 'idle';

/** A heading, what goes in its cells, and a class for both. */
export type Column<T> = [heading: string, cell: (row: T) => Child, kind?: 'figure' | 'wide' | 'actions'];

export function pill(tone: Tone, label: string): View {
  return h(`span.pill.${tone}`, {}, label);
}

export function titleRow(title: Child, about: Child, ...tools: Child[]): View {
  return h('div.title', {}, h('div', {}, h('h1', {}, title), h('p.muted', {}, about)), h('div.tools', {}, tools));
}

export function figures(all: [label: string, value: string, tone?: Tone | false][]): View {
  const tiles = all.map(([label, value, tone]) =>
    h('div', {}, h('dt', {}, label), h(tone ? `dd.${tone}` : 'dd', {}, value)),
  );
  return h('dl.figures.card', {}, tiles);
}

/** Only the admin gets one. While it works it keeps the focus, which a disabled button would lose. */
export function actionButton(app: App, action: Action): Child {
  const { path, label, isPrimary } = action;
  const props = { type: 'button', 'aria-busy': app.busy === path && 'true', onclick: () => app.act(action) };
  return app.isAdmin && h(isPrimary ? 'button.primary' : 'button', props, label);
}

export function table<T>(columns: Column<T>[], rows: T[], keyOf: (row: T) => string): View {
  const headings = columns.map(([heading, , kind]) =>
    h('th', { scope: 'col', class: kind, 'aria-label': !heading && 'Actions' }, heading),
  );
  const cellsOf = (row: T): View[] =>
    columns.map(([heading, cell, kind]) => h('td', { class: kind, 'data-label': heading }, cell(row)));
  const body = rows.map((row) => h('tr', { key: keyOf(row) }, cellsOf(row)));
  return h('table', {}, h('thead', {}, h('tr', {}, headings)), h('tbody', {}, body));
}

export function empty(title: string, advice: string): View {
  return h('div.empty', {}, h('strong', {}, title), h('p.muted', {}, advice));
}

/** After a failure it goes on showing the last answer, under the error. */
export function loaded<T>({ data, error }: Resource<T>, view: (data: T) => Child): Child {
  const problem =
    error && h('p.problem', { role: 'alert' }, data ? `${error} What follows may be out of date.` : error);
  return [problem, data ? view(data) : !error && h('div.loading', { role: 'progressbar', 'aria-label': 'Loading' })];
}

export function moment(time: string, now = Date.now()): View {
  return h('time', { datetime: time, title: time }, relative(time, now));
}

/** Text of the user's, set apart so that its direction marks cannot reorder what is round it. */
export function theirs(text: string | undefined): View {
  return text === undefined ? h('span.muted', {}, '–') : h('bdi', {}, text);
}
