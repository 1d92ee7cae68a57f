export const CHART = /* css */ `
i.finished { background: light-dark(#d3d8e3, #394157); }
i.lagging { background: light-dark(#f0a020, #f2b44f); }
i.unread { background: light-dark(#6660ee, #7b77f5); }
.legend, .legend li { display: flex; flex-wrap: wrap; align-items: center; gap: 2px 18px; }
.legend li { gap: 6px; color: var(--muted); font-size: 13px; }
.legend strong { color: var(--text); font-variant-numeric: tabular-nums; }
.legend i { width: 10px; height: 10px; border-radius: 3px; }

.chart { display: flex; gap: 10px; height: 204px; padding: 26px 20px 38px; color: var(--muted); font-size: 11.5px; }
.scale { display: flex; flex-direction: column; justify-content: space-between; margin-block: -8px; text-align: right; }
.plot {
  display: flex;
  flex: 1;
  gap: 0.5%;
  min-width: 0;
  border-bottom: 1px solid var(--edge);
  background: linear-gradient(var(--line) 1px, transparent 0) 0 0 / 100% 50%;
}
.column { position: relative; display: flex; flex: 1; flex-direction: column-reverse; max-width: 96px; }
.column:hover { background: color-mix(in srgb, var(--accent) 9%, transparent); }
.column i { min-height: 3px; }
.column i:last-of-type { border-radius: 3px 3px 0 0; }
.tick { position: absolute; top: calc(100% + 7px); white-space: nowrap; }
.drain { position: absolute; z-index: 1; inset: -28px auto 0 -3px; border-left: 2px solid var(--text); }
.drain[data-end] { left: calc(100% + 1px); }
.drain span {
  position: absolute;
  left: -2px;
  padding: 2px 8px;
  border-radius: 0 5px 5px 0;
  background: var(--text);
  color: var(--card);
  font-weight: 600;
  white-space: nowrap;
}
.drain[data-left] span { left: auto; right: 0; border-radius: 5px 0 0 5px; }

@media (max-width: 860px) {
  .chart { padding-inline: 14px; }
  .tick[data-odd] { display: none; }
}
`;
