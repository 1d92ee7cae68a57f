/** Tables, causes and rounds. On a phone, each row of a table becomes a block of labelled cells. */
export const CONTENT = /* css */ `
table { width: 100%; border-collapse: collapse; }
th, td { padding: 11px 12px; text-align: left; vertical-align: baseline; }
th { padding-block: 9px; color: var(--muted); font-size: 12px; font-weight: 550; white-space: nowrap; }
td { border-top: 1px solid var(--line); }
td:not(.wide) > bdi { display: inline-block; width: max-content; max-width: 220px; }
tr > :first-child { padding-left: 20px; }
tr > :last-child { padding-right: 20px; }
tbody tr:hover { background: color-mix(in srgb, var(--sunken) 60%, transparent); }
.wide { width: 30%; max-width: 0; }
td.wide:has(details) { width: 38%; }
.figure, .actions { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
td.actions { padding-block: 6px; }
.actions button + button { margin-left: 6px; }
a.name { display: block; font-weight: 600; overflow-wrap: anywhere; }
td .bad, td .warn { font-weight: 550; }

summary { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; cursor: pointer; }
summary::marker { color: var(--muted); }
pre {
  max-height: 280px;
  margin: 8px 0;
  padding: 10px 12px;
  overflow: auto;
  border-radius: 8px;
  background: var(--sunken);
  white-space: pre-wrap;
  overflow-wrap: anywhere;
}
.error { color: var(--bad); font: 12.5px/1.6 var(--mono); }
.facts, .facts div { display: flex; flex-wrap: wrap; align-items: baseline; gap: 2px 20px; font-size: 13px; }
.facts div { gap: 0 6px; }
.facts dt { color: var(--muted); }

.verdict { display: flex; align-items: center; gap: 12px; padding: 14px 20px; }
.verdict { background: color-mix(in srgb, currentColor 7%, transparent); }
.verdict::before { width: 8px; height: 8px; box-shadow: 0 0 0 4px color-mix(in srgb, currentColor 20%, transparent); }
.cause, .round { padding: 14px 20px; border-top: 1px solid var(--line); }
.cause { display: grid; grid-template-columns: minmax(0, 1fr) auto; gap: 6px 16px; }
.cause > * { grid-column: 1; }
.cause .tools { grid-area: 1 / 2 / 3; align-self: start; }
.sentence { font-weight: 550; }
.command {
  display: flex;
  align-items: center;
  justify-self: start;
  gap: 4px;
  max-width: 100%;
  padding-left: 12px;
  border-radius: 8px;
  background: var(--sunken);
}
.command code { padding-block: 5px; overflow-wrap: anywhere; user-select: all; }
.round { display: grid; gap: 10px; }
.round p { display: flex; flex-wrap: wrap; align-items: center; gap: 6px 10px; }
.round time { color: var(--muted); }
.round .members { gap: 6px; }
.members > :first-child { width: 92px; }

@media (max-width: 860px) {
  thead { display: none; }
  table, tbody { display: block; }
  tr { display: grid; grid-template-columns: repeat(4, minmax(0, 1fr)); gap: 8px 10px; padding: 12px 14px; }
  tr + tr { border-top: 1px solid var(--line); }
  tr > td:is(*, :first-child) { padding: 0; border: 0; text-align: left; }
  tr:has(details) { grid-template-columns: repeat(4, auto); }
  tr:has(.error) { grid-template-columns: repeat(3, auto); grid-auto-flow: dense; }
  tr:has(.name) > .wide { grid-column: 1 / 4; }
  tr:has(.name) > :nth-child(2) { justify-self: end; }
  td:not(.wide) > bdi { width: auto; }
  td::before { content: attr(data-label); display: block; color: var(--muted); font-size: 11.5px; }
  td.wide, td.wide:has(details), td.actions { grid-column: 1 / -1; width: auto; max-width: none; contain: inline-size; }
  td.wide:first-child::before, tr:has(.name) > :nth-child(2)::before, td:empty, td:has(.zero) { display: none; }
  .verdict, .cause, .round { padding-inline: 14px; }
  .cause { grid-template-columns: minmax(0, 1fr); }
  .cause .tools { grid-area: auto; order: 1; }
}
`;
