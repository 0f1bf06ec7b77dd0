// The Calls page, which lists the calls behind every figure, and an approver's own decisions.

import { pickParameters } from "./address.js";
import {
  getCursor,
  renderBadge,
  renderCallLink,
  renderCursorPager,
  renderEmptyState,
  renderHeading,
  renderPreview,
  renderResource,
  renderTable,
  renderTime,
} from "./components.js";
import { h } from "./dom.js";
import {
  renderExportButton,
  renderFilterBar,
  renderFilterChips,
  renderPeriodFilter,
  renderSelectFilter,
  renderTextFilter,
} from "./filters.js";
import { formatAmounts, formatCode, formatQuantity, TIME_ZONE } from "./format.js";
import { DECISIONS } from "./records.js";
import { readResource } from "./store.js";

export const STATES = {
  succeeded: ["Succeeded", "ok"],
  refused: ["Refused", "bad"],
  failed: ["Failed", "bad"],
  replayed: ["Replayed", ""],
  running: ["Running", "info"],
  parked: ["Waiting", "warn"],
  unknown: ["Unknown outcome", "warn"],
};
const STATE_OPTIONS = { "": "Any state", ...Object.fromEntries(Object.entries(STATES).map(([name, [text]]) => [name, text])) };
const CHIP_LABELS = { gate: "Gate", code: "Reason", passed: "Passed", meter: "Charged on", outcome: "Outcome", type: "Record" };
const FILTER_NAMES = ["q", "agent", "tool", "person", "approver", "state", "since", "until", ...Object.keys(CHIP_LABELS)];

export const APPROVER_SCOPE = "Only calls that were put to approvers. An auditor sees every call.";

export const renderNameFilters = () => ["agent", "tool", "person", "approver"].map((name) => renderTextFilter(name, formatCode(name)));

export const renderAgent = ({ agent, on_behalf_of: person }) => [
  agent ?? h("span.muted", "No valid grant"),
  person && h("span.muted.detail", ` for ${person}`),
];

const COLUMNS = [
  {
    title: "Call",
    style: "main",
    render: (call) => [
      h("a.tool", { href: `#call/${call.call}` }, call.tool ?? "Unverified tool"),
      call.count > 1 && renderBadge(formatQuantity(call.count, "identical call")),
      call.erased ? renderBadge("Erased", "warn") : renderPreview(call.preview),
    ],
  },
  {
    title: "State",
    style: "state",
    render: (call) => [
      renderBadge(...STATES[call.state]),
      call.code && call.state !== "unknown" && h("span.muted.detail", formatCode(call.code)),
      call.verdicts.map(({ decision, approver }) => h("span.muted.detail", `${DECISIONS[decision]} by ${approver}`)),
    ],
  },
  { title: "Agent", style: "agent", render: renderAgent },
  { title: "Spend", style: "number", render: (call) => formatAmounts(call.spend) },
  { title: "Time", style: "time", render: (call) => renderTime(call.time) },
  { title: "ID", style: "identifier", render: (call) => renderCallLink(call.call) },
];

const getFilters = (parameters) => ({ ...pickParameters(parameters, FILTER_NAMES), tz: TIME_ZONE });

function renderCallList(filters, ...controls) {
  const renderRows = ({ calls, next }) => [
    calls.length ? renderTable("stacked.calls", COLUMNS, calls, (call) => call.call) : renderEmptyState("No call matches."),
    renderCursorPager(next),
  ];
  return h(
    "section.card",
    renderFilterBar(
      renderTextFilter("q", "Search", "Search ids, names and arguments"),
      controls,
      renderSelectFilter("state", "State", STATE_OPTIONS),
      renderPeriodFilter(),
      renderFilterChips(CHIP_LABELS),
    ),
    renderResource(readResource("calls", { ...filters, before: getCursor() }), renderRows),
  );
}

export function renderCallsPage({ parameters }, user) {
  const [filters, isAuditor] = [getFilters(parameters), user.role === "auditor"];
  const exportFilters = { ...filters, before: parameters.before };
  return [
    renderHeading(
      "Calls",
      isAuditor ? "Each call once, in its current state, newest first." : APPROVER_SCOPE,
      isAuditor && renderExportButton("Export CSV", "export/calls", exportFilters, `${user.tenant}-calls.csv`),
    ),
    renderCallList(filters, renderNameFilters()),
  ];
}

export const renderHistoryPage = ({ parameters }, user) => [
  renderHeading("History", "The calls that you decided, and how each ended."),
  renderCallList({ ...getFilters(parameters), approver: user.name }),
];
