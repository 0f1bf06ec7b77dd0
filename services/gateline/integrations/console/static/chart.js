// A bar chart of the windows of `/figures`. Each segment can link to the calls that it counts.

import { h } from "./dom.js";
import { formatDateTime, formatShortTime } from "./format.js";

/** `listSegments(window)` returns `{style, size, label, href}` for each part of the window's bar. */
export function renderChart({ since, until, windows, window_seconds: windowSeconds }, listSegments, style = "") {
  const getIndex = (time) => (new Date(time) - new Date(since)) / (windowSeconds * 1000);
  const bars = Array.from({ length: Math.max(Math.ceil(getIndex(until)), 1) }, () => ({ segments: [], total: 0 }));
  for (const window of windows) {
    const segments = listSegments(window).filter(({ size }) => size > 0);
    const total = segments.reduce((sum, { size }) => sum + size, 0);
    bars[Math.floor(getIndex(window.since))] = { segments, total, time: formatDateTime(window.since) };
  }
  const peak = bars.reduce((highest, bar) => (bar.total > highest.total ? bar : highest));
  const describeBar = ({ time, segments }) => `${time}: ${segments.map(({ label }) => label).join(", ")}`;
  const renderBar = (bar) =>
    h(
      "div",
      { title: bar.total > 0 && describeBar(bar) },
      bar.segments.map(({ style, size, href }) => h(`a.${style}`, { href, tabindex: -1, size: size / peak.total })),
    );
  return [
    h("p.muted.peak", peak.total ? `Peak from ${describeBar(peak)}` : "Nothing in this period"),
    h(`div.chart.${style}`, { "aria-hidden": "true" }, bars.map(renderBar)),
    h("div.axis", h("span", formatShortTime(since)), h("span", formatShortTime(until))),
  ];
}
