import type { Event } from '../history.ts';
import type { Violation } from './context.ts';

const LINES_SHOWN = 60;
const FAULTS_BEFORE_MS = 8000;

/** Describes a violation, with the lines of the history that name what it is about and the faults of that time. */
export function explain({ kind, text, about, t: foundAt }: Violation, history: Iterable<Event>): string {
  const names = new Set<unknown>(about);
  const shownCalls = new Set<string>();
  const lines: { t: number; fault: boolean; text: string }[] = [];
  let began: number | undefined;
  for (const { t, by, e, ...fields } of history) {
    began ??= t;
    const messages = 'messages' in fields ? fields.messages.filter(({ m }) => names.has(m)) : undefined;
    // The line that ends a run or a call may not name its message, so it is shown if the line that began it was.
    const begun = 'run' in fields ? `${by} ${fields.run}` : 'call' in fields ? fields.call : '';
    const values = Object.values(fields).flatMap((value) => value?.fanIn ?? value);
    const named = messages?.length || shownCalls.has(begun) || values.some((value) => names.has(value));
    if (begun && named) shownCalls.add(begun);
    const fault = !named && by === 'driver' && t <= foundAt;
    if (!named && !fault) continue;
    const shown = JSON.stringify({ ...fields, messages });
    lines.push({ t, fault, text: `${((t - began) / 1000).toFixed(3).padStart(9)} ${by.padEnd(12)} ${e} ${shown}` });
  }
  const from = (lines.find(({ fault }) => !fault)?.t ?? foundAt) - FAULTS_BEFORE_MS;
  const shown = lines.filter(({ t }) => t >= from).slice(-LINES_SHOWN);
  return [`${kind}: ${text}`, ...shown.map((line) => line.text)].join('\n');
}
