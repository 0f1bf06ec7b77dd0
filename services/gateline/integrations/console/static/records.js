// Describes the audit chain's records. A type that is not listed here is shown with its own fields.

import { renderBadge } from "./components.js";
import { h } from "./dom.js";
import { formatAmounts, formatCode, formatDateTime, formatQuantity } from "./format.js";

export const DECISIONS = { approve: "Approved", reject: "Rejected", done: "Found done", not_done: "Found not done" };
const OUTCOMES = { done: "succeeded", not_done: "did not take effect", failed: "failed", unknown: "has an unknown outcome" };
const COMMON_FIELDS = new Set("v tenant seq prev hash type time actor changes payloads content record note".split(" "));
const CALL_FIELDS = new Set("call ref agent on_behalf_of grant tool trace span".split(" "));
const INLINE_CHANGE_COUNT = 4;

const joinParts = (...parts) => parts.filter(Boolean).join(" · ");

const describeOutcome = (record) =>
  joinParts(
    `The call ${OUTCOMES[record.outcome] ?? record.outcome}`,
    record.code && formatCode(record.code),
    record.reconciling && "the reconciler is being asked",
    record.reconciler_asked && "reported by the reconciler",
    record.contradicts && "this contradicts the resolution",
  );

const describeRetry = ({ of, code }) => joinParts(of ? `A retry of ${of.slice(-8)}` : "A retry", code && formatCode(code));

const DESCRIBERS = {
  refused: ({ code, count }) => joinParts(formatCode(code), count && formatQuantity(count, "call")),
  joined: describeRetry,
  replayed: describeRetry,
  parked: ({ decision }) =>
    joinParts(
      decision.confirmation && "Needs the person's confirmation",
      decision.approvers > 0 && `Needs ${formatQuantity(decision.approvers, "approver")}`,
      decision.role && `role ${decision.role}`,
    ) || "Needs approval",
  confirmation: (record) => `${record.accepted ? "Confirmed" : "Declined"} by ${record.on_behalf_of}`,
  verdict: ({ verdict, approver }) => `${DECISIONS[verdict]} by ${approver}`,
  resolved: ({ outcome, approver }) => `${DECISIONS[outcome]} by ${approver}`,
  started: ({ decision, cost, attempt }) =>
    joinParts(
      !decision ? "Not checked by the policy" : decision.effect === "ALLOW" ? "Allowed by the policy" : "With the approval it needs",
      formatAmounts(cost ?? {}),
      attempt > 1 && `attempt ${attempt}`,
    ),
  finished: describeOutcome,
  late: describeOutcome,
  postscript: describeOutcome,
  reconciliation: ({ answer, attempt, escalated }) =>
    joinParts(`The reconciler's answer: ${answer}`, `attempt ${attempt}`, escalated && "a person was asked"),
  erased: ({ calls, by }) => `The content of ${formatQuantity(calls.length, "call")}, selected by ${by}`,
  grant_issued: (record) =>
    joinParts(record.capabilities.join(", "), formatAmounts(record.budget ?? {}), `until ${formatDateTime(record.expires)}`),
  tenant_created: ({ tenant }) => `Tenant ${tenant}`,
};

function describeFields(record) {
  const isShown = ([name, value]) =>
    value != null && name !== "public" && !COMMON_FIELDS.has(name) && !(record.call && CALL_FIELDS.has(name));
  const formatField = ([name, value]) => `${formatCode(name)}: ${typeof value === "string" ? value : JSON.stringify(value)}`;
  return joinParts(...Object.entries(record).filter(isShown).map(formatField)) || `Tenant ${record.tenant}`;
}

function renderChanges(changes) {
  const renderChange = (change) =>
    h(
      "li",
      h("span.subject", joinParts(change.subject, change.key)),
      change.old != null && h("del", change.old),
      change.new != null && h("ins", change.new),
    );
  const remaining = changes.slice(INLINE_CHANGE_COUNT);
  return [
    h("ul.changes", changes.slice(0, INLINE_CHANGE_COUNT).map(renderChange)),
    remaining.length > 0 &&
      h("details", h("summary", formatQuantity(remaining.length, "more change")), h("ul.changes", remaining.map(renderChange))),
  ];
}

export function describeRecord(record) {
  if (record.changes?.length) return renderChanges(record.changes);
  return (Object.hasOwn(DESCRIBERS, record.type) ? DESCRIBERS[record.type] : describeFields)(record);
}

export function renderRecordBadge({ type, outcome, code }) {
  if (outcome === "unknown") return renderBadge("Unknown", "warn");
  if (type === "finished") return code ? renderBadge("Failed", "bad") : renderBadge("Finished", "ok");
  return renderBadge(formatCode(type), { refused: "bad", parked: "warn", verdict: "info", resolved: "info" }[type]);
}
