// The Audit page, which searches and verifies the chain, and the Changes page, which shows operators' actions.

import { formatAddress, pickParameters } from "./address.js";
import { requestApi } from "./api.js";
import { APPROVER_SCOPE, renderAgent, renderNameFilters } from "./calls.js";
import {
  getCursor,
  renderBadge,
  renderCallLink,
  renderCursorPager,
  renderEmptyState,
  renderHeading,
  renderNotice,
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
import { formatCode, formatCount, formatQuantity, formatRelativeTime, TIME_ZONE } from "./format.js";
import { describeRecord, renderRecordBadge } from "./records.js";
import { getAction, readResource, runAction } from "./store.js";

const FILTER_NAMES = ["q", "agent", "tool", "person", "approver", "type", "outcome", "seq", "since", "until"];
const APPROVER_TYPES = { "": "Any record", parked: "Parked", verdict: "Verdicts", resolved: "Resolved outcomes" };
const TYPES = {
  ...APPROVER_TYPES,
  refused: "Refusals",
  started: "Started",
  finished: "Finished",
  replayed: "Replays",
  confirmation: "Confirmations",
  reconciliation: "Reconciliations",
  grant_issued: "Grants issued",
};
const APPROVER_OUTCOMES = { "": "Any outcome", UNKNOWN: "Unknown" };
const OUTCOMES = { ...APPROVER_OUTCOMES, OK: "Succeeded", DENIED: "Refused", ERROR: "Failed" };
const CHANGE_TYPES = {
  "": "Any change",
  policy_changed: "Policy",
  tenant_changed: "Caps, quota and roles",
  tools_changed: "Tools",
  settings_changed: "Settings",
  approver_added: "Approvers added",
  approver_removed: "Approvers removed",
  grant_revoked: "Grants revoked",
  agent_revoked: "Agents revoked",
  person_revoked: "People revoked",
  erased: "Erasures",
};

const renderActor = ({ actor }) =>
  actor ? [actor.user, h("span.muted.detail", ` as ${actor.credential}`)] : h("span.muted", "Not recorded");

function renderAuthor(record) {
  if (!record.call) return renderActor(record);
  const isVerdict = ["verdict", "resolved"].includes(record.type) && record.approver;
  return isVerdict ? [record.approver, h("span.muted.detail", " as approver")] : renderAgent(record);
}

function renderRecordTable({ records, erased }, isChangeList) {
  const renderDetail = (record) => [
    record.tool && h("strong.tool", record.tool),
    erased.includes(record.call) && renderBadge("Erased", "warn"),
    h("div.description", record.type === "grant_issued" && `To ${record.agent} · `, describeRecord(record)),
  ];
  const columns = [
    { title: "Record", style: "state", render: renderRecordBadge },
    { title: "Detail", style: "main", render: renderDetail },
    { title: "By", style: "agent", render: renderAuthor },
    { title: "Time", style: "time", render: (record) => renderTime(record.time) },
    !isChangeList && { title: "Call", style: "identifier", render: ({ call }) => call && renderCallLink(call) },
    { title: "No.", style: "number.sequence", render: (record) => formatCount(record.seq) },
  ];
  return renderTable("stacked.records", columns.filter(Boolean), records, (record) => record.seq);
}

function renderRecordList(filters, ...controls) {
  const renderRows = (page) => [
    page.records.length ? renderRecordTable(page, filters.changes) : renderEmptyState("No record matches."),
    renderCursorPager(page.next),
  ];
  return h(
    "section.card",
    renderFilterBar(
      renderTextFilter("q", "Search", "Search ids, names and content"),
      controls,
      renderPeriodFilter(),
      renderFilterChips({ seq: "Record" }),
    ),
    renderResource(readResource("audit", { ...filters, before: getCursor() }), renderRows),
  );
}

const getFilters = (parameters) => ({ ...pickParameters(parameters, FILTER_NAMES), tz: TIME_ZONE });

const renderExportButtons = (filters, name) => [
  renderExportButton("Export CSV", "export/records", { ...filters, format: "csv", payloads: true }, `${name}.csv`),
  renderExportButton("Export JSON Lines", "export/records", { ...filters, payloads: true }, `${name}.jsonl`),
];

export function renderAuditPage({ parameters }, user) {
  const [filters, isAuditor] = [getFilters(parameters), user.role === "auditor"];
  return [
    renderHeading(
      "Audit",
      isAuditor ? "Every record of the hash chain, newest first." : APPROVER_SCOPE,
      isAuditor && renderExportButtons(filters, `${user.tenant}-audit`),
    ),
    h("section.card", { key: "chain", "aria-label": "The chain" }, renderResource(readResource("chain"), renderChain)),
    renderRecordList(
      filters,
      renderNameFilters(),
      renderSelectFilter("type", "Record type", isAuditor ? TYPES : APPROVER_TYPES),
      renderSelectFilter("outcome", "Outcome", isAuditor ? OUTCOMES : APPROVER_OUTCOMES),
    ),
  ];
}

export function renderChangesPage({ parameters }, user) {
  const filters = { ...getFilters(parameters), changes: true };
  return [
    renderHeading(
      "Changes",
      "Who changed the configuration, with the old and new values.",
      renderExportButtons(filters, `${user.tenant}-changes`),
    ),
    renderRecordList(filters, renderSelectFilter("type", "Kind of change", CHANGE_TYPES)),
  ];
}

function renderChain({ head, problem, verification }) {
  const action = getAction("verify");
  const isRunning = action.isPending || verification.running;
  const report = !isRunning && !action.error && verification.report;
  const startVerification = () => runAction("verify", () => requestApi("chain", { method: "POST" }));
  function renderSummary() {
    if (isRunning) return h("span.muted", `Verifying: ${action.isPending ? 0 : Math.floor(verification.progress * 100)}%`);
    if (!report) return h("span.muted", "Not verified here yet");
    return [
      report.ok ? renderBadge("Verified", "ok") : renderBadge(`${formatQuantity(report.faults, "fault")} found`, "bad"),
      h("span.muted", `${formatQuantity(report.records, "record")}, ${formatRelativeTime(verification.finished)}`),
    ];
  }
  return [
    h(
      "div.chain",
      h("h2", head ? formatQuantity(head.seq, "record") : "The chain"),
      head && [renderBadge("Head signed", "ok"), h("code.muted", head.hash.slice(0, 16))],
      h("span.outcome", { role: "status" }, renderSummary()),
      h("button", { "aria-disabled": isRunning && "true", onclick: startVerification }, "Verify the chain"),
    ),
    [problem, action.error?.message, !isRunning && verification.error].map((text) => text && renderNotice("bad", text)),
    report && renderFindings(report),
  ];
}

function renderFindings({ ok, faults, findings, not_ruled_out: notRuledOut }) {
  if (ok) return notRuledOut.length > 0 && h("p.muted", `Not ruled out: ${notRuledOut.join("; ")}.`);
  const renderFinding = ({ seq, call, fault, explanation }) =>
    h(
      "li",
      h("a", { href: call ? `#call/${call}` : formatAddress("audit", { seq }) }, `Record ${formatCount(seq)}`),
      ` · ${formatCode(fault)}: ${explanation}`,
    );
  return [
    h("ul.findings", findings.map(renderFinding)),
    faults > findings.length && h("p.muted", `These are the first ${findings.length} of ${formatCount(faults)} faults.`),
  ];
}
