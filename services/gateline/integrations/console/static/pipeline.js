// The Pipeline page: exact figures for a period. Each links to the calls that it counts.

import { changeAddress, formatAddress } from "./address.js";
import { STATES } from "./calls.js";
import { renderChart } from "./chart.js";
import {
  renderCard,
  renderEmptyState,
  renderHeading,
  renderMeter,
  renderOffsetPager,
  renderResource,
  renderTable,
} from "./components.js";
import { h } from "./dom.js";
import { renderPeriodFilter } from "./filters.js";
import { formatAmount, formatCode, formatCount, formatDuration, TIME_ZONE } from "./format.js";
import { renderAlerts, renderStageProblems, renderStages, renderViewWarning } from "./health.js";
import { readResource } from "./store.js";

const RANKING_PAGE_SIZE = 10;
const WINDOW_NAMES = { 60: "minute", 3600: "hour", 86400: "day" };
const CHART_STYLES = { succeeded: "ok", replayed: "neutral", running: "neutral", parked: "warn", unknown: "warn", failed: "bad", refused: "bad" };

/** An approver cannot list every call, so only the figures whose calls they can all see are links. */
const getFigureAddress = ({ value, filter }, user) =>
  Number(value) > 0 && (user.role === "auditor" || filter.state === "parked") && formatAddress("calls", filter);

function renderFigure(figure, user, unit = "") {
  const [text, href] = [formatAmount(String(figure.value)) + unit, getFigureAddress(figure, user)];
  return href ? h("a.figure", { href }, text) : h("span.figure", text);
}

export function renderPipelinePage({ parameters }, user) {
  const period = { since: parameters.since || "1h", until: parameters.until, tz: TIME_ZONE };
  const figures = readResource("figures", period);
  const lastMinute = readResource("figures", { since: "1m" }).data?.totals.calls;
  const meters = Object.keys(figures.data?.totals.spend ?? {});
  const renderOverview = (overview) => [
    renderTotals(overview.totals, user),
    renderCard("Gates", "Calls that passed each gate, in order", renderGates(overview.gates, user)),
    h(
      "div.columns",
      renderCard(`Calls per ${WINDOW_NAMES[overview.window_seconds] ?? formatDuration(overview.window_seconds * 1000)}`, renderLegend(), renderCallsChart(overview, user)),
      renderCard("Spend", null, renderSpend(overview, user)),
    ),
  ];
  return [
    renderHeading(
      "Pipeline",
      lastMinute ? [renderFigure(lastMinute, user), ` call${lastMinute.value === 1 ? "" : "s"} in the last minute`] : "\u00a0",
      renderPeriodFilter("1h"),
    ),
    renderStageProblems(),
    renderResource(figures, renderOverview),
    h("div.columns", { key: "limits" }, renderAlerts(parameters, user), renderCaps()),
    figures.data && [
      h(
        "div.columns",
        { key: "rankings" },
        renderRanking("agents", "No valid grant", period, meters, parameters, user),
        renderRanking("tools", "Unverified tool", period, meters, parameters, user),
      ),
    ],
    h("div.columns", { key: "stages" }, renderStages(), figures.data && renderCard("Refusals", null, renderRefusals(figures.data.refusals, user))),
  ];
}

function renderTotals({ calls, states }, user) {
  const renderTile = (name, figure, style = "") =>
    h(`div.tile.${figure.value ? style : "zero"}`, { key: name }, h("dt", name), h("dd", renderFigure(figure, user)));
  return h(
    "dl.tiles",
    renderTile("Calls", calls),
    Object.entries(STATES).map(([state, [name, style]]) => renderTile(name, states[state], style === "warn" ? style : "")),
  );
}

function renderGates(gates, user) {
  const stages = readResource("stages").data?.stages ?? [];
  function renderGate(gate) {
    const states = stages.filter(({ name }) => name.split(".")[0] === gate.name).map(({ state }) => state);
    const problem = ["stopped", "slow"].find((state) => states.includes(state));
    const renderExit = (field, label) => gate[field].value > 0 && h(`span.exit.${field}`, renderFigure(gate[field], user, label));
    return h(
      `li.gate.${problem ?? ""}`,
      { key: gate.name },
      h("span.name", formatCode(gate.name), problem && h("em", ` ${problem}`)),
      h("span.passed", renderFigure(gate.passed, user), h("span.hidden", " passed")),
      h("span.exits", renderExit("refused", " refused"), renderExit("replayed", " replayed"), renderExit("parked", " waiting")),
    );
  }
  return h("ol.gates", gates.map(renderGate));
}

const renderLegend = () =>
  h("span.legend", h("i.ok"), "succeeded", h("i.warn"), "open", h("i.bad"), "refused, failed", h("i.neutral"), "other");

const renderCallsChart = (overview, user) =>
  renderChart(overview, ({ states }) =>
    Object.entries(CHART_STYLES).map(([state, style]) => ({
      style,
      size: states[state].value,
      label: `${formatCount(states[state].value)} ${STATES[state][0].toLowerCase()}`,
      href: getFigureAddress(states[state], user),
    })),
  );

function renderSpend(overview, user) {
  const totals = Object.entries(overview.totals.spend);
  if (!totals.length) return renderEmptyState("Nothing was spent in this period.");
  return totals.map(([meter, total]) => {
    const listSegments = ({ spend }) =>
      Object.entries(spend)
        .filter(([name]) => name === meter)
        .map(([, amount]) => ({
          style: "ok",
          size: Number(amount.value),
          label: `${formatAmount(amount.value)} ${meter}`,
          href: getFigureAddress(amount, user),
        }));
    return [h("p.total", renderFigure(total, user, ` ${meter}`)), renderChart(overview, listSegments, "low")];
  });
}

function renderCaps() {
  const renderCap = (cap) =>
    h(
      "li",
      h(
        "p.between",
        h("span", h("strong", formatAmount(cap.used)), ` of ${formatAmount(cap.max)} ${cap.meter}`),
        h(
          "span.muted",
          Number(cap.reserved) > 0 && `${formatAmount(cap.reserved)} of it reserved · `,
          cap.by && `${cap.account ?? `each ${cap.by.replaceAll("_", " ")}`} · `,
          typeof cap.per === "string" ? `per ${cap.per}, ${cap.tz}` : `in any ${formatDuration(cap.per)}`,
        ),
      ),
      renderMeter(cap.used, cap.max),
    );
  const renderList = ({ caps }) =>
    caps?.length
      ? [h("ul", caps.map(renderCap)), caps.some(({ account }) => account) && h("p.muted", "A split cap lists its most used accounts.")]
      : renderEmptyState(caps ? "This tenant has no caps." : "The views have published nothing yet.");
  return renderCard("Caps", "Spent and reserved", renderViewWarning(), renderResource(readResource("view"), renderList));
}

function renderRefusals(refusals, user) {
  if (!refusals.length) return renderEmptyState("No call was refused in this period.");
  const columns = [
    { title: "Reason", render: ({ code }) => formatCode(code) },
    { title: "Gate", render: ({ gate }) => formatCode(gate) },
    { title: "Calls", style: "number", render: ({ calls }) => renderFigure(calls, user) },
  ];
  return renderTable("refusals", columns, refusals, ({ gate, code }) => `${gate} ${code}`);
}

function renderRanking(dimension, fallbackName, period, meters, parameters, user) {
  const [sortName, offsetName] = [`${dimension}_sort`, `${dimension}_offset`];
  const [sort, offset] = [parameters[sortName] || "calls", Number(parameters[offsetName]) || 0];
  const createColumn = (title, key, getFigure) => ({
    title: h("a", { href: changeAddress({ [sortName]: key, [offsetName]: "" }) }, title),
    style: "number",
    sort: key === sort && "descending",
    render: (row) => renderFigure(getFigure(row), user),
  });
  const getSpend = (meter) => (row) => (Object.hasOwn(row.spend, meter) ? row.spend[meter] : { value: 0 });
  const columns = [
    { title: "Name", render: ({ name }) => name ?? h("span.muted", fallbackName) },
    createColumn("Calls", "calls", (row) => row.calls),
    createColumn("Refused", "refusals", (row) => row.states.refused),
    ...meters.map((meter) => createColumn(`Spend, ${meter}`, `spend:${meter}`, getSpend(meter))),
  ];
  const resource = readResource(`figures/${dimension}`, { ...period, sort, offset, limit: RANKING_PAGE_SIZE });
  return renderCard(
    formatCode(dimension),
    null,
    renderResource(resource, ({ rows, total }) => [
      total ? h("div.wide", renderTable("ranking", columns, rows, ({ name }) => name)) : renderEmptyState("No calls in this period."),
      renderOffsetPager(offsetName, offset, RANKING_PAGE_SIZE, total),
    ]),
  );
}
