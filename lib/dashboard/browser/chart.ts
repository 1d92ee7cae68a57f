import type { Period, Timeline } from '../../admin/diagnosis.ts';
import { type Child, h, type View } from './dom.ts';
import { number, plural } from './format.ts';
import { empty } from './parts.ts';

type Series = [key: Exclude<keyof Period, 'name'>, label: string];

/** From the bottom of a bar to its top. */
export function series(): Series[] {
  return [
    ['finished', 'Finished'],
    ['lagging', 'In flight or held back'],
    ['unread', 'Not reached'],
  ];
}

export function chartView({ periods, position }: Timeline, buckets: number): Child {
  const legend = series().map(([key, label]) => {
    const total = periods.reduce((sum, period) => sum + period[key], 0);
    return h('li', {}, h(`i.${key}`, {}), label, h('strong', {}, number(total)));
  });
  const heading = h('h2', {}, 'Backlog', h('span.muted', {}, `${plural(buckets, 'dated bucket')}, in UTC`));
  const tallest = Math.max(0, ...periods.map(({ finished, lagging, unread }) => finished + lagging + unread));
  if (tallest === 0) return [h('div.head', {}, heading), empty('No messages are kept', 'Buckets appear as they fill.')];

  const top = scaleTop(tallest);
  const ticks = [top, top / 2, 0].map((tick) => h('span', {}, tick.toLocaleString('en-US', { notation: 'compact' })));
  const labelEvery = Math.ceil(periods.length / 6);
  const drainAt = position === undefined ? periods.length - 1 : periods.findIndex(({ name }) => name === position);
  const columns = periods.map((period, index) =>
    h(
      'div.column',
      { key: period.name, role: 'img', 'aria-label': describe(period), title: describe(period) },
      series().map(([key]) => period[key] > 0 && h(`i.${key}`, { style: `height: ${(100 * period[key]) / top}%` })),
      index === drainAt && marker(position === undefined, index >= periods.length / 2 && periods.length > 6),
      index % labelEvery === 0 &&
        h('span.tick', { 'data-odd': index % (2 * labelEvery) > 0 }, periodLabel(period.name)),
    ),
  );
  return [
    h('div.head', {}, heading, h('ul.legend', {}, legend)),
    h('div.chart', {}, h('div.scale', { 'aria-hidden': 'true' }, ticks), h('div.plot', {}, columns)),
  ];
}

export function marker(isCaughtUp: boolean, opensLeft: boolean): View {
  const props = { 'data-end': isCaughtUp, 'data-left': opensLeft };
  return h('span.drain', props, h('span', {}, isCaughtUp ? 'Drain has read all' : 'Drain is here'));
}

/** An even, round number at or above the tallest bar. */
export function scaleTop(tallest: number): number {
  const power = 10 ** Math.floor(Math.log10(tallest));
  const tops = [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].map((step) => step * power);
  return tops.find((top) => top >= tallest && top % 2 === 0) ?? tallest;
}

export function periodLabel(name: string): string {
  const [date, hour, part] = name.split('/');
  const day = new Date(`${date}T00:00Z`).toLocaleDateString('en-US', {
    month: 'short',
    day: 'numeric',
    timeZone: 'UTC',
  });
  if (hour === undefined) return day;
  return Number(part) > 0 ? `${hour}:00 #${Number(part)}` : `${day} ${hour}:00`;
}

export function describe(period: Period): string {
  const counts = series().map(([key, label]) => `${number(period[key])} ${label.toLowerCase()}`);
  return `From ${period.name}: ${counts.join(', ')}`;
}
