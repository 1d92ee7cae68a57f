/** The frame of every page. */
export const LAYOUT = /* css */ `
.bar, main { padding-inline: max(24px, (100% - 1160px) / 2); }
.bar { display: flex; align-items: center; gap: 0 14px; border-bottom: 1px solid var(--line); background: var(--card); }
.brand { display: flex; align-items: center; gap: 9px; margin-right: 14px; font-size: 16px; font-weight: 650; }
.logo { display: flex; align-items: end; gap: 2px; width: 26px; height: 26px; padding: 6.5px; border-radius: 7px; background: #4f46e5; }
.logo i { flex: 1; height: 45%; border-radius: 2px; background: #fff; }
.logo i + i { height: 70%; }
.logo i + i + i { height: 100%; }
nav { display: flex; gap: 22px; overflow-x: auto; }
nav a {
  display: flex;
  align-items: center;
  gap: 7px;
  padding: 17px 0 15px;
  border-bottom: 2px solid transparent;
  color: var(--muted);
  font-weight: 550;
  white-space: nowrap;
}
nav a:hover, nav a[aria-current] { color: var(--text); }
nav a[aria-current] { border-color: var(--accent); }
nav a:focus-visible { outline-offset: -2px; }
.live { display: flex; align-items: center; gap: 7px; margin-left: auto; font-size: 13px; font-weight: 550; }

main { display: grid; grid-template-columns: minmax(0, 1fr); gap: 16px; padding-block: 24px 64px; }
.back { justify-self: start; margin-bottom: -12px; color: var(--muted); font-size: 13px; }
.back:hover, a.name:hover { color: var(--accent); }
.title, .head, .tools, .foot { display: flex; flex-wrap: wrap; align-items: center; gap: 8px; }
.title, .head { justify-content: space-between; }
.title h1, .head h2 { display: flex; flex-wrap: wrap; align-items: center; gap: 0 12px; }
.head { padding: 14px 20px; }
.head .muted { font-size: 13px; }
.foot { justify-content: end; padding: 12px 20px; border-top: 1px solid var(--line); }
.filter { width: 260px; }
.card {
  overflow: hidden;
  border: 1px solid var(--line);
  border-radius: 12px;
  background: var(--card);
  box-shadow: 0 1px 2px #1018280a;
}
.tabs { padding: 0 20px; border-bottom: 1px solid var(--line); }
.tabs a { padding: 14px 0 12px; }

.figures { display: grid; grid-template-columns: repeat(6, 1fr); gap: 1px; background: var(--line); }
.figures div { padding: 14px 20px; background: var(--card); }
.figures dt { color: var(--muted); font-size: 13px; white-space: nowrap; }
.figures dd { font-size: 24px; font-weight: 620; font-variant-numeric: tabular-nums; letter-spacing: -0.02em; }

.empty { padding: 44px 20px; text-align: center; }
.problem { padding: 10px 20px; background: color-mix(in srgb, currentColor 10%, transparent); color: var(--bad); }
main > .problem, form .problem { padding-inline: 14px; border-radius: 8px; }
.loading { height: 56px; margin: 16px; border-radius: 8px; background: var(--line); opacity: 0.5; }
.notices { position: fixed; inset: auto 16px 24px; display: flex; justify-content: center; pointer-events: none; }
.notice { padding: 10px 16px; border-radius: 9px; background: var(--text); color: var(--card); box-shadow: 0 8px 24px #0003; }
.notice.bad { background: var(--bad); }

.gate { min-height: 100dvh; place-items: center; }
.gate form { display: grid; gap: 12px; width: min(400px, 100%); padding: 32px; }
.gate h1 { font-size: 20px; }
.gate label { margin: 8px 0 -6px; font-weight: 550; }
.gate button { min-height: 38px; font-size: 14px; }
.hint { font-size: 12.5px; }

@media (max-width: 860px) {
  .bar, main { padding-inline: 14px; }
  .bar { flex-wrap: wrap; gap: 0 8px; padding-top: 8px; }
  .bar nav { order: 1; width: 100%; }
  .bar nav a { padding: 10px 0; }
  .head, .tabs, .foot { padding-inline: 14px; }
  .title .tools:has(.filter), .filter { width: 100%; }
  .title > :first-child, .head:has(button) h2 { flex: 1; }
  .tabs { flex-wrap: wrap; gap: 0 18px; }
  .figures { grid-template-columns: repeat(3, 1fr); }
  .figures div { padding: 10px 12px; }
  .figures dt { font-size: 12px; }
  .figures dd { font-size: 18px; }
}
`;
