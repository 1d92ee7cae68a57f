/** Colours, type and controls. */
export const BASE = /* css */ `
:root {
  color-scheme: light dark;
  --page: light-dark(#f6f7f9, #0c0e13);
  --card: light-dark(#fff, #14171f);
  --sunken: light-dark(#f4f5f8, #1b1f2a);
  --line: light-dark(#e4e7ec, #262b38);
  --edge: light-dark(#cfd4dd, #384052);
  --text: light-dark(#141824, #e9ebf1);
  --muted: light-dark(#5d6678, #98a1b5);
  --accent: light-dark(#4f46e5, #8f8cff);
  --good: light-dark(#0b7549, #4cd394);
  --warn: light-dark(#9a5a00, #f2b44f);
  --bad: light-dark(#c0263c, #ff8592);
  --mono: ui-monospace, "SF Mono", Menlo, Consolas, "DejaVu Sans Mono", monospace;
}
* { box-sizing: border-box; margin: 0; }
body {
  background: var(--page);
  color: var(--text);
  font: 14px/1.5 Inter, system-ui, -apple-system, "Segoe UI", sans-serif;
  -webkit-font-smoothing: antialiased;
}
h1 { font-size: 24px; font-weight: 650; letter-spacing: -0.02em; }
h2 { font-size: 15px; font-weight: 600; }
strong { font-weight: 600; }
ul { padding: 0; list-style: none; }
a { color: inherit; text-decoration: none; }
code, pre, summary { font: 12.5px/1.6 var(--mono); }
bdi, h1 { overflow-wrap: anywhere; }
time { white-space: nowrap; }
:focus-visible { outline: 2px solid var(--accent); outline-offset: 2px; border-radius: 6px; }
main:focus-visible { outline: none; }

.muted, .hint, .zero { color: var(--muted); font-weight: 400; }
.good { color: var(--good); }
.warn { color: var(--warn); }
.bad { color: var(--bad); }
.info { color: var(--accent); }
.idle { color: var(--muted); }

button, .button, input {
  min-height: 32px;
  padding: 5px 12px;
  border: 1px solid var(--edge);
  border-radius: 7px;
  background: var(--card);
  color: var(--text);
  font: inherit;
}
button, .button { font-size: 13px; font-weight: 550; white-space: nowrap; cursor: pointer; }
button:hover, .button:hover { background: var(--sunken); }
button.primary { border-color: transparent; background: #4f46e5; color: #fff; }
button.primary:hover { background: #4338ca; }
button.quiet { border-color: transparent; background: none; color: var(--muted); }
button.quiet:hover { color: var(--text); }
button[aria-busy] { opacity: 0.55; cursor: progress; }
input { min-height: 36px; }
progress { width: min(320px, 55%); height: 8px; overflow: hidden; border: 0; border-radius: 4px; appearance: none; }
progress { background: var(--line); }
::-webkit-progress-bar { background: none; }
::-webkit-progress-value { background: var(--accent); }
::-moz-progress-bar { background: var(--accent); }

.pill, .member, .chip { padding: 2px 9px; font-size: 12px; font-weight: 550; letter-spacing: 0; }
.pill, .member { background: color-mix(in srgb, currentColor 11%, transparent); }
.pill { display: inline-block; border-radius: 99px; white-space: nowrap; }
.pill::before { display: inline-block; margin: 0 6px 1px 0; }
.pill::before, .live::before, .verdict::before {
  content: "";
  flex: none;
  width: 6px;
  height: 6px;
  border-radius: 50%;
  background: currentColor;
}
.member { border-radius: 6px; }
.chip { padding: 0 7px; border-radius: 99px; background: var(--line); color: var(--text); white-space: nowrap; }

@media (pointer: coarse) {
  button, .button, input { min-height: 42px; align-content: center; }
  input { font-size: 16px; }
}
`;
